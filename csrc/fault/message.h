/* What travels on a control link. All messages have one size, so nothing is allocated by a length
 * that a peer has chosen. Ranks here are indices of the node's peer table. */
#ifndef PYC_ENGINE_MESSAGE_H
#define PYC_ENGINE_MESSAGE_H

#include "fault/recorder.h"
#include "include/pyc10d.h"

typedef enum {
    PYC_MESSAGE_OPENED,  /* the dialer has the verdict, so from now on it will not go unannounced */
    PYC_MESSAGE_CLOSING, /* the end of the link that follows is no death */
    /* The rest are about a group. */
    PYC_MESSAGE_PROBE, /* excerpt: the sender is waiting; do our calls agree? */
    PYC_MESSAGE_ALIVE, /* calls, and rank unless it is the sender: whom it awaits in a transfer */
    PYC_MESSAGE_FAREWELL, /* excerpt: the sender makes no more calls */
    PYC_MESSAGE_NOTED,    /* the answer to a farewell, after any failure that it brought to light */
    PYC_MESSAGE_DEATH,    /* rank; passed on once by each member */
    PYC_MESSAGE_FAILURE,  /* failure; passed on once by each member */
    PYC_MESSAGE_NOTE,     /* note; kept for a layer above */
    PYC_MESSAGE_RETIRED,  /* before a farewell: the sender may be going on in another group */
    PYC_MESSAGE_CAUSE,    /* failure; before a farewell: what it last suffered in another group */
    PYC_MESSAGE_KIND_COUNT,
} pyc_message_kind;

typedef struct {
    uint64_t sequence; /* the first call that cannot succeed */
    pyc_error error;
} pyc_failure;

typedef struct {
    uint32_t kind;
    int32_t rank;
    uint64_t group_id;
    union {
        pyc_note note; /* the largest comes first, so that an initializer zeroes all */
        pyc_failure failure;
        pyc_excerpt excerpt;
        uint64_t calls;
    };
} pyc_message;

_Static_assert(sizeof(pyc_note) >= sizeof(pyc_failure) && sizeof(pyc_note) >= sizeof(pyc_excerpt),
               "stack contents would be sent");

/* Whether a received message is safe to act on. */
bool pyc_message_is_valid(const pyc_message *message, int32_t peer_count);

#endif
