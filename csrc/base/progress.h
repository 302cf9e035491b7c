#ifndef PYC_BASE_PROGRESS_H
#define PYC_BASE_PROGRESS_H

/* What one step of a resumable state machine achieved. A step never waits, and does a bounded
 * amount of work. */
typedef enum {
    PYC_DONE,
    PYC_MOVED,
    PYC_BLOCKED,
    PYC_DISAGREED, /* a peer's signature differs; its data was not used, and no step will move */
    PYC_FAILED,    /* a local error, described in pyc_last_error() */
} pyc_progress;

#endif
