/* A group's point-to-point transfers, on links of their own.
 *
 * Whoever holds the lock moves all of them: a thread that posts or waits, or else the mailbox's own
 * thread while any is pending. Of the threads that sleep, one polls the links and the others wait
 * for its eventcount. The node's lock may be taken with this one, and never the other way round. */
#ifndef PYC_ENGINE_MAIL_MAILBOX_H
#define PYC_ENGINE_MAIL_MAILBOX_H

#include "base/eventcount.h"
#include "base/numbers.h"
#include "p2p/match_table.h"
#include "transport/link.h"

#include <pthread.h>

/* Past this, a link is left unread until a receive makes room, which slows its sender. */
#define PYC_UNMATCHED_MAX_BYTES (64 * PYC_MIB)

/* All that concerns one other rank. */
typedef struct {
    pyc_link *link;
    bool is_listed, cannot_send, cannot_receive;
    bool is_held;    /* `arriving` has no receive, and there is no room to keep it */
    int64_t pending; /* sends to it and receives from it */
    int64_t lost_ns; /* when it was first seen to be out of reach; else 0 */

    pyc_letters outgoing; /* whose envelopes are to be written */
    uint64_t sent_bytes;  /* of the first, counting its envelope */

    pyc_letters granted;
    pyc_envelope arriving;
    pyc_letter *filling;     /* takes the elements that follow `arriving` */
    uint64_t received_bytes; /* counting the envelope */
} pyc_mail_route;

typedef struct {
    pyc_letter_table posted, unmatched; /* by tag */
    pyc_letter_table asking;            /* by id */
} pyc_mail_tables;

typedef struct {
    pthread_mutex_t lock;
    /* Allocated by the first transfer. */
    pyc_mail_tables *tables;
    pyc_mail_route *routes; /* by rank */
    int32_t *listed;        /* the ranks whose routes have been used */
    struct pollfd *events;  /* the poller's */
    int32_t listed_count;

    int64_t pending, pending_from_any;
    uint64_t unmatched_bytes, next_id, connections_seen;
    bool is_leaving, is_stopped;

    bool has_poller, has_thread;
    int waiters;
    pthread_t thread;
    pthread_cond_t needs_thread;
    pyc_eventcount eventcount;
    _Atomic uint64_t changes;     /* a letter has ended, or the poller has woken */
    _Atomic int64_t watched;      /* pending transfers on a board */
    _Atomic uint64_t connections; /* raised by the service thread when one may be parked */
    int wake_fd;                  /* set with both locks */
} pyc_mailbox;

/* ---- Without the lock; in mail_wait.c ---- */

void pyc_mailbox_init(pyc_mailbox *mailbox);
/* `is_waited` spares the mailbox's thread, for a caller that waits at once. */
pyc_status pyc_mailbox_post(pyc_group *group, const pyc_p2p_op *mail, bool is_waited,
                            pyc_work **work);
pyc_status pyc_mailbox_wait(pyc_work *work, int64_t timeout_ns);
/* Fails what is pending, and releases the thread and the links. */
void pyc_mailbox_stop(pyc_group *group);
void pyc_mailbox_destroy(pyc_mailbox *mailbox);

/* ---- With the lock; matching.c ---- */

pyc_status pyc_mail_open(pyc_group *group);
void pyc_mail_release(pyc_group *group);
/* Matches or queues a new send or receive. */
void pyc_mail_enter(pyc_group *group, pyc_letter *letter);
/* Acts on the route's whole `arriving` envelope, and sets `filling` or `is_held` if need be. */
void pyc_mail_take_envelope(pyc_group *group, int32_t rank);
void pyc_mail_was_filled(pyc_group *group, pyc_letter *letter);
void pyc_mail_was_written(pyc_group *group, pyc_letter *letter);
/* Ends the transfers with that rank, or the receives from PYC_ANY_RANK. What has arrived stays. */
void pyc_mail_fail_peer(pyc_group *group, int32_t rank, const pyc_error *error);
/* Ends all transfers for good. */
void pyc_mail_fail_all(pyc_group *group, const pyc_error *error);
/* The same with the group's failure, which is `error`, blamed on this rank, if it has none yet. */
void pyc_mail_break_group(pyc_group *group, const pyc_error *error);
void pyc_mail_stop_receiving(pyc_group *group);

static inline void pyc_mail_note_change(pyc_mailbox *mailbox) {
    atomic_fetch_add(&mailbox->changes, 1);
    pyc_eventcount_notify(&mailbox->eventcount);
}

/* ---- With the lock; pump.c ---- */

void pyc_mail_list_route(pyc_mailbox *mailbox, int32_t rank);
/* Moves what can move now, a bounded amount on each link. Returns whether anything did. */
bool pyc_mail_pump(pyc_group *group);
/* Fills in the mailbox's events and returns their number, or 0 if something can move now. */
size_t pyc_mail_arm(pyc_group *group);

#endif
