/* Judges whether a mailbox's transfers can still succeed, and ends those that cannot. */
#ifndef PYC_ENGINE_MAIL_MAIL_WATCH_H
#define PYC_ENGINE_MAIL_MAIL_WATCH_H

#include "fault/watchdog.h"

typedef struct {
    pyc_watch watch;
    pyc_letter *letter; /* the one waited for; NULL in the mailbox's own thread */
    uint64_t moved_bytes;
    int64_t stalled_ns; /* from when the deadline counts */
} pyc_mail_watch;

/* Before a transfer; connects what it needs. With the mailbox's lock. */
pyc_status pyc_mail_admit(pyc_group *group, const pyc_letter *letter);
/* The `judge` of a pyc_runtime; its context is a pyc_mail_watch. It fails only when interrupted. */
pyc_status pyc_mail_judge(void *context, const pyc_need *need, int64_t since_ns, int64_t now_ns);

#endif
