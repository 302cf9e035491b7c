/* Active messages between a context's peers. The worker's lock guards everything here, and whoever
 * holds it may move any message. */
#ifndef PYC_AM_AM_H
#define PYC_AM_AM_H

#include "base/numbers.h"
#include "msg/request.h"

#define PYC_AM_MAX_PARTS (1u << 20)
/* Copying this much costs less than waiting for a link. */
#define PYC_AM_SMALL_BYTES (64 * PYC_KIB)
/* The kind of a header that only acknowledges. It is neither numbered nor delivered. */
#define PYC_AM_ACKNOWLEDGEMENT 0
/* Past these, requests are left unread, and further requests to that peer wait. */
#define PYC_AM_REQUESTS_MAX_BYTES (256 * PYC_MIB)
#define PYC_AM_UNSENT_MAX_BYTES (16 * PYC_MIB)

/* On a link, each part then follows its length. The header holds the first one's. */
typedef struct {
    uint32_t queue, kind;
    uint64_t id, part_count, next_bytes;
    uint64_t sequence, acknowledged; /* over TCP; see resend.c */
} pyc_am_header;

typedef struct {
    pyc_am_message message;
    pyc_list node;
    uint64_t bytes;
    pyc_part parts[];
} pyc_am_received;

typedef struct {
    pyc_list messages;
    uint64_t bytes;
} pyc_am_receive_queue;

/* What is left to write of one message. */
typedef struct {
    pyc_list node;
    pyc_frame frame;
    uint64_t owned_bytes; /* 0 while it is its sender's, and points into the sender's parts */
    bool has_begun;
} pyc_am_unsent;

/* All that concerns one peer, beside its endpoint. */
typedef struct {
    _Atomic bool is_listed; /* else nothing below is set up. It is read without the lock. */
    bool is_lost;
    bool was_given_up;  /* it is lost for a cause in this process */
    int64_t gone_ns;    /* when the context saw it go, or when it was last heard since; else 0 */
    int64_t failing_ns; /* since when its link fails for a cause in this process; else 0 */
    int64_t used_ns;    /* about when its link last moved */
    uint64_t marked;

    pyc_list unsent;
    uint64_t owned_bytes;

    pyc_am_header header;
    bool is_held;             /* `header` is whole, and there is no room for its message */
    pyc_am_received *filling; /* takes the parts that follow `header` */
    uint64_t part_index;
    struct iovec incoming_parts[2];

    bool is_tcp;
    uint64_t sent, received, acknowledged; /* the latest sequence numbers */
    pyc_list kept;                         /* copies, until the peer acknowledges them */
} pyc_am_peer;

typedef enum {
    PYC_AM_AWAITING_ROOM,
    PYC_AM_WRITING, /* from the sender's parts */
    PYC_AM_AWAITING_REPLY,
    PYC_AM_FLUSHING, /* it sends nothing, and waits until all that has been sent is written */
} pyc_am_stage;

/* A send, a call or a flush. Only the thread that waits for it takes it to its next stage. */
typedef struct {
    pyc_work work;
    pyc_list node; /* of the calls */
    pyc_am_stage stage;
    bool is_call, was_sent;
    int64_t timeout_ns;
    pyc_am_message message;
    pyc_am_received *reply;
    uint64_t left_bytes; /* when it was last seen to be written, at `written_ns` */
    int64_t written_ns;
    pyc_am_header header;
    pyc_am_unsent unsent;
    struct iovec parts[];
} pyc_am_request;

struct pyc_am {
    pyc_worker worker;
    pyc_team team;
    pyc_am_receive_queue queues[PYC_AM_QUEUE_COUNT];
    pyc_list calls;
    int idle_epoll_fd;        /* see idle.c; -1 until it is needed */
    pthread_t serving_thread; /* took the latest request */
    pyc_error link_error;     /* the latest cause in this process for a link's failure */
    pyc_am_peer peers[];
};

static inline pyc_am *pyc_am_of(pyc_worker *worker) {
    return PYC_CONTAINER_OF(worker, pyc_am, worker);
}

static inline pyc_am_unsent *pyc_am_unsent_at(pyc_list *node) {
    return PYC_CONTAINER_OF(node, pyc_am_unsent, node);
}

/* ---- request.c. Without the lock. ---- */

/* With NULL for a flush. Returns NULL without memory. */
pyc_am_request *pyc_am_request_create(pyc_am *am, const pyc_am_message *message, bool is_call,
                                      int64_t timeout_ns);
/* Ends a send that is small and need not wait, or that may not wait. */
void pyc_am_request_try(pyc_am_request *request);
bool pyc_am_request_wait(pyc_am_request *request, pyc_wait *wait, int64_t now_ns, int64_t until_ns);
void pyc_am_request_cancel(pyc_am_request *request, const pyc_error *error);

/* ---- receive_queue.c ---- */

extern const pyc_error pyc_am_closed_error;

/* These three need no lock. Two return NULL without memory. */
void *pyc_am_allocate_part(uint64_t bytes);
pyc_am_received *pyc_am_received_create(int32_t peer, const pyc_am_header *header);
void pyc_am_received_free(pyc_am_received *received);
/* To the call that waits for it, or else to its receive queue. */
void pyc_am_deliver(pyc_am *am, pyc_am_received *received);
/* The oldest message, or NULL after the timeout or the close. */
pyc_am_received *pyc_am_receive(pyc_am *am, pyc_am_queue queue, int64_t timeout_ns);

/* ---- send_queue.c ---- */

/* The rest of the frame in one allocation, for free(), or NULL. */
pyc_am_unsent *pyc_am_copy(const pyc_frame *frame);
void pyc_am_enqueue(pyc_am *am, int32_t rank, pyc_am_unsent *unsent);
/* Puts `copy`, which may be NULL, in the place of one that is queued. */
void pyc_am_replace(pyc_am *am, int32_t rank, pyc_am_unsent *unsent, pyc_am_unsent *copy);
/* Writes on to the end of one message at most. */
pyc_progress pyc_am_write(pyc_am *am, int32_t rank);
/* With what was half read from it, or is queued for it. */
void pyc_am_drop_link(pyc_am *am, int32_t rank);

/* ---- resend.c, for peers over TCP. False means that there is no memory. ---- */

/* Numbers the request's header, and keeps what a reset would have to repeat. */
bool pyc_am_keep(pyc_am_peer *peer, pyc_am_request *request);
/* Frees the copies with sequence numbers in that range. */
void pyc_am_forget(pyc_am_peer *peer, uint64_t first, uint64_t last);
void pyc_am_acknowledge(pyc_am *am, int32_t rank);
/* Whether the message that has come whole is neither a repeat nor only an acknowledgement. */
bool pyc_am_is_new(pyc_am *am, int32_t rank);
bool pyc_am_reconnect(pyc_am *am, int32_t rank);

/* ---- idle.c. An idle peer's endpoint is paused, and anybody may resume it. ---- */

/* For a peer with nothing under way. */
void pyc_am_pause_if_idle(pyc_am *am, int32_t rank);
/* Resumes those that have sent something, and returns whether there were any. */
bool pyc_am_resume_ready(pyc_am *am);

static inline void pyc_am_resume(pyc_am *am, int32_t rank) {
    am->worker.table.endpoints[rank].is_paused = false;
    am->peers[rank].used_ns = am->worker.moved_ns;
}

/* ---- progress.c ---- */

/* Connects to the peer, and sees to it that its loss is noticed. */
void pyc_am_activate(pyc_am *am, int32_t rank);
pyc_progress pyc_am_progress(pyc_worker *worker);
/* For a cause in this process, which is `link_error`. */
void pyc_am_give_up(pyc_am *am, int32_t rank);
/* Ends all waits, and frees all messages. */
void pyc_am_shut_down(pyc_am *am);

#endif
