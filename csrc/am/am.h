/* Parcels between a node's peers. One lock guards everything here, and whoever holds it may move
 * any parcel. The node's lock may be taken with it, and never the other way round. */
#ifndef PYC_ENGINE_COURIER_COURIER_H
#define PYC_ENGINE_COURIER_COURIER_H

#include "base/numbers.h"
#include "transport/link.h"
#include "wireup/context.h"

/* No group has this id. */
#define PYC_NO_GROUP UINT64_MAX
#define PYC_MAX_PARCEL_PARTS (1u << 20)
/* Copying this much costs less than waiting for a link. */
#define PYC_SMALL_PARCEL_BYTES (64 * PYC_KIB)
/* The kind of a head that only acknowledges. It is neither numbered nor delivered. */
#define PYC_AM_ACKNOWLEDGEMENT 0
/* Past these, requests are left unread, and further requests to that peer wait. */
#define PYC_REQUESTS_MAX_BYTES (256 * PYC_MIB)
#define PYC_UNSENT_MAX_BYTES (16 * PYC_MIB)

/* On a link, each part then follows its length. The head holds the first one's. */
typedef struct {
    uint32_t tray, kind;
    uint64_t id, part_count, next_bytes;
    uint64_t sequence, acknowledged; /* over TCP; see resend.c */
} pyc_parcel_head;

typedef struct pyc_arrival {
    pyc_am_message parcel;
    struct pyc_arrival *next;
    uint64_t bytes;
    pyc_part parts[];
} pyc_arrival;

/* What is left to write of one parcel. It is its sender's while it points into the sender's parts.
 */
typedef struct pyc_unsent {
    struct pyc_unsent *next;
    struct iovec *vectors;
    size_t vector_count;
    uint64_t left_bytes;
    uint64_t owned_bytes;      /* 0 while it is the sender's */
    struct pyc_waiter *sender; /* else NULL */
    bool has_begun;
} pyc_unsent;

typedef struct {
    pyc_link *link;
    bool is_wanted, is_lost, cannot_send, is_held;
    int64_t gone_ns; /* as the node last said */
    uint64_t marked;

    pyc_unsent *first_unsent, *last_unsent;
    uint64_t owned_bytes;

    pyc_parcel_head head;
    pyc_arrival *arriving; /* NULL until the head is whole */
    uint64_t part_index, done_bytes;
    bool reads_length;

    bool is_tcp, was_reset;
    uint64_t sent, received, acknowledged; /* the latest sequence numbers */
    pyc_unsent *first_kept, *last_kept;    /* until the peer acknowledges them */
} pyc_am_route;

/* A thread in the courier. It waits for a parcel in a tray, for a reply, or for room to send. */
typedef struct pyc_waiter {
    struct pyc_waiter *next;
    pthread_cond_t wake;
    pyc_am_queue tray; /* or PYC_AM_QUEUE_COUNT */
    int32_t peer;      /* or -1 */
    bool awaits_reply, awaits_room;
    bool is_in_handler; /* which may take long, and may enter the courier again */
    uint64_t id;
    pyc_arrival *reply;
    const pyc_unsent *sending;
} pyc_waiter;

typedef struct {
    pyc_arrival *first, *last;
    uint64_t bytes;
} pyc_arrivals;

struct pyc_am {
    pyc_context *node;
    unsigned fork_generation;
    bool shares_memory;
    int wake_fd; /* the poller's; also the node's `news_fd` */

    pthread_mutex_t lock;
    bool is_closed;
    uint64_t news_seen;
    pyc_am_route *routes; /* by peer */
    int32_t *any_rank;    /* zeros: every peer may connect */
    int32_t *wanted, wanted_count;
    struct pollfd *events;
    pyc_arrivals trays[PYC_AM_QUEUE_COUNT];

    pyc_waiter *waiters; /* the latest first */
    pyc_waiter *poller, *standby;
    pthread_t busy_thread; /* moved parcels lately, and is expected back until then */
    int64_t busy_until_ns;
    pthread_t serving_thread; /* took the latest request */
};

/* ---- With the lock; routes.c ---- */

void pyc_am_want(pyc_am *courier, int32_t peer);
/* Moves a bounded amount on each link. Returns whether anything moved. */
bool pyc_am_pump(pyc_am *courier, bool *is_midway);
bool pyc_am_write(pyc_am *courier, pyc_am_route *route);
/* Fills in the events and returns their number, or 0 if something can move now. */
size_t pyc_am_arm(pyc_am *courier, bool *needs_tick);
pyc_arrival *pyc_arrival_create(int32_t peer, const pyc_parcel_head *head);
/* Memory for a part, or NULL. */
void *pyc_part_allocate(uint64_t bytes);
void pyc_am_deliver(pyc_am *courier, pyc_arrival *arrival);
/* With what was half read from it, or is queued for it. */
void pyc_am_drop_link(pyc_am *courier, pyc_am_route *route);
void pyc_am_drop_route(pyc_am *courier, pyc_am_route *route);

/* What is left of it, in one piece that the courier owns, or NULL. */
pyc_unsent *pyc_unsent_copy(const pyc_unsent *unsent);
void pyc_unsent_append(pyc_am_route *route, pyc_unsent *unsent);

/* ---- With the lock, for TCP routes; resend.c. False means that there is no memory. ---- */

/* Numbers the head, to which `whole` points, and keeps what a reset would have to repeat. */
bool pyc_resend_keep(pyc_am_route *route, pyc_parcel_head *head, const pyc_am_message *parcel,
                     const pyc_unsent *whole);
/* For one that was not sent after all. */
void pyc_resend_cancel(pyc_am_route *route, uint64_t sequence);
void pyc_resend_release(pyc_am_route *route, uint64_t acknowledged);
void pyc_resend_acknowledge(pyc_am *courier, pyc_am_route *route);
bool pyc_resend_reconnect(pyc_am *courier, pyc_am_route *route);

/* ---- With the lock; waiters.c ---- */

void pyc_waiter_enter(pyc_am *courier, pyc_waiter *waiter);
void pyc_waiter_leave(pyc_am *courier, pyc_waiter *waiter);
void pyc_waiter_wake(pyc_am *courier, pyc_waiter *waiter);
/* Wakes whoever would poll the links, because what to poll for has changed. */
void pyc_waiter_wake_poller(pyc_am *courier);
/* Moves parcels until the waiter has what it came for, or its peer is lost. It drops the lock while
 * it sleeps; a forked child returns without it. */
pyc_status pyc_waiter_wait(pyc_am *courier, pyc_waiter *waiter, int64_t deadline_ns);

#endif
