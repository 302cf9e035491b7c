/* A group's point-to-point transfers, on links of their own.
 *
 * A small send is eager: its elements follow its header, and wait at the receiver as an unexpected
 * message if their receive has not been posted. A large one takes the rendezvous protocol, and so
 * is never buffered: RTS (ready to send), CTS (clear to send), and then the elements. Within a host
 * the RTS may say where the elements lie. The receiver then reads them in a single copy, and
 * answers with FIN; or with a CTS after all, if it cannot. */
#ifndef PYC_P2P_P2P_H
#define PYC_P2P_P2P_H

#include "fault/watchdog.h"
#include "msg/progress_thread.h"
#include "msg/request.h"
#include "p2p/match_table.h"
#include "reduce/table.h"
#include "transport/single_copy.h"

#define PYC_EAGER_MAX_BYTES (64 * PYC_KIB)
/* Past this, a link is left unread until a receive makes room, which slows its sender. */
#define PYC_UNEXPECTED_MAX_BYTES (64 * PYC_MIB)

typedef enum {
    PYC_P2P_EAGER,
    PYC_P2P_RTS,
    PYC_P2P_CTS,
    PYC_P2P_DECLINE, /* in place of a CTS: the receiver is leaving */
    PYC_P2P_READING, /* a single copy is getting on, which puts off the sender's deadline */
    PYC_P2P_FIN,
    PYC_P2P_DATA, /* the elements for the oldest CTS follow */
} pyc_p2p_kind;

/* Where a send's elements lie. Zeros if they cannot be read. */
typedef struct {
    pyc_exposure exposure;
    uint64_t address;
    int64_t pid;
} pyc_p2p_source;

typedef struct {
    uint16_t kind, dtype;
    uint32_t item_bytes; /* of an element that is moved as bytes, or 0 */
    int64_t tag;
    uint64_t count;
    uint64_t label;        /* of a dtype that is moved as bytes */
    uint64_t id;           /* of an RTS */
    pyc_p2p_source source; /* only an RTS carries it */
} pyc_p2p_header;

static inline size_t pyc_p2p_header_bytes(uint32_t kind) {
    return kind == PYC_P2P_RTS ? sizeof(pyc_p2p_header) : offsetof(pyc_p2p_header, source);
}

typedef enum { PYC_P2P_SEND, PYC_P2P_RECEIVE, PYC_P2P_UNEXPECTED } pyc_p2p_role;

/* How far a transfer had come when the watchdog last looked. */
typedef struct {
    pyc_watchdog watchdog;
    uint64_t moved_bytes;
    int64_t stalled_ns;
} pyc_p2p_deadline;

typedef struct pyc_p2p_request {
    pyc_work work;  /* an unexpected message uses only its peer */
    pyc_list all;   /* the pending requests, or the unexpected messages */
    pyc_list queue; /* of a peer's, or the probes */
    /* The second is for a send that a receive from any rank may take. */
    pyc_match_entry entries[2];
    pyc_p2p_role role;
    uint32_t flags;
    uint64_t number;       /* in the order of posting, or of arrival */
    pyc_p2p_header header; /* a receive's takes on its send's tag and length when they match */
    char *data;
    char *allocated; /* holds the elements of a receive that had no array, or too short a one */
    pyc_part room;   /* the latter's array, in bytes */
    /* The other half of a sendrecv, until that is freed. The receive is the work of both. */
    struct pyc_p2p_request *partner;
    bool has_ended;         /* such a receive, whose send has not */
    bool is_from_any;       /* as it was posted */
    _Atomic uint64_t token; /* of a send that is exposed */
    uint64_t read_bytes;    /* by a single copy */
    uint64_t moved_bytes;   /* over the link, with headers */
    int64_t posted_ns;      /* if the group is traced */
    pyc_p2p_deadline deadline;
} pyc_p2p_request;

/* All that concerns one other rank, beside its endpoint. */
typedef struct {
    int64_t pending;    /* sends to it and receives from it */
    int64_t lost_ns;    /* when it was first seen to be out of reach; else 0 */
    bool was_reported;  /* its death, by a receive from any rank */
    pyc_list unmatched; /* its sends that a receive of any tag may take, the oldest first */

    pyc_list outgoing; /* whose headers are to be written; the first may be under way */
    struct iovec outgoing_parts[2], incoming_part;

    pyc_list cleared; /* receives whose CTS has been written */
    pyc_list reading; /* receives that read their send's array */
    bool cannot_read, awaits_source;
    pyc_p2p_header arriving;
    pyc_p2p_request *filling; /* takes the elements that follow `arriving` */
    bool is_held;             /* `arriving` has no receive, and there is no room to keep it */
} pyc_p2p_peer;

typedef struct {
    pyc_worker worker;
    pyc_membership *membership;
    pyc_p2p_peer *peers; /* by rank; allocated by the first transfer */
    pyc_list requests, unexpected, probes;
    pyc_match_table posted_receives, posted_for_any_tag, unmatched_sends, awaiting_cts;
    int64_t pending_from_any;
    uint64_t unexpected_bytes, next_number;
    bool is_leaving, is_stopped;
    pyc_progress_thread thread;
    pyc_p2p_deadline thread_deadline;
} pyc_p2p;

static inline pyc_p2p *pyc_p2p_of(pyc_worker *worker) {
    return PYC_CONTAINER_OF(worker, pyc_p2p, worker);
}

static inline uint64_t pyc_p2p_bytes(const pyc_p2p_header *header) {
    return header->count * pyc_dtype_bytes((pyc_dtype)header->dtype);
}

/* Whether it is a receive or a probe that no send has matched yet. */
static inline bool pyc_p2p_is_unmatched(const pyc_p2p_request *request) {
    return request->role == PYC_P2P_RECEIVE && !pyc_request_is_done(&request->work) &&
           !request->has_ended && (request->entries[0].table || request->flags & PYC_RECEIVE_PROBE);
}

/* ---- post.c. These take the worker's lock themselves. ---- */

/* `p2p` is zeroed. Stop, close and destroy it, in this order. */
void pyc_p2p_init(pyc_p2p *p2p, pyc_membership *membership);
/* Ends all transfers, and takes no more. */
void pyc_p2p_stop(pyc_p2p *p2p);
void pyc_p2p_close(pyc_p2p *p2p);
void pyc_p2p_destroy(pyc_p2p *p2p);

void pyc_p2p_request_init(pyc_p2p_request *request, const pyc_p2p_op *op, bool is_background);
/* Makes one work of the two, which is the receive's. Post that. */
void pyc_p2p_pair(pyc_p2p_request *send, pyc_p2p_request *receive);
/* Takes over the request, and frees it if it fails. It may be done on return. */
pyc_status pyc_p2p_post(pyc_p2p *p2p, pyc_p2p_request *request);
bool pyc_p2p_try(pyc_p2p *p2p, pyc_work *work);
bool pyc_p2p_wait(pyc_p2p *p2p, pyc_work *work, pyc_wait *wait, int64_t until_ns);
/* Makes what progress there is to make now, and never spins. */
bool pyc_p2p_test(pyc_p2p *p2p, pyc_work *work);
/* Until one of these transfers is done, or that time. It gives none of them a deadline. */
void pyc_p2p_wait_any(pyc_p2p *p2p, pyc_work *const *works, int32_t count, pyc_wait *wait,
                      int64_t until_ns);
/* Ends a receive that no send has matched, and says whether it was one. */
bool pyc_p2p_withdraw(pyc_p2p *p2p, pyc_work *work);
void pyc_p2p_cancel(pyc_p2p *p2p, const pyc_error *error);
void pyc_p2p_stop_receiving(pyc_p2p *p2p);

/* ---- With the lock: progress.c and watchdog.c, which make up the protocol ---- */

pyc_progress pyc_p2p_progress(pyc_worker *worker);
void pyc_p2p_check(pyc_worker *worker, const pyc_waiter *waiter, int64_t since_ns, int64_t now_ns);
/* Before a transfer in a troubled group. */
pyc_status pyc_p2p_admit(pyc_p2p *p2p, const pyc_p2p_request *request);
/* Fails a receive that does not wait if a death stands in its way, or polling would never end. */
void pyc_p2p_check_poll(pyc_p2p *p2p, pyc_p2p_request *receive);

/* ---- With the lock: matching.c ---- */

/* As errors word it. Its sequence number is that of the group's next collective. */
pyc_signature pyc_p2p_signature(const pyc_p2p *p2p, const pyc_p2p_request *request);
/* Makes a new send or receive pending, and then matches or queues it. */
void pyc_p2p_enter(pyc_p2p *p2p, pyc_p2p_request *request);
void pyc_p2p_match(pyc_p2p *p2p, pyc_p2p_request *request);
/* Acts on the peer's whole `arriving` header, and sets `filling` or `is_held` if need be. */
void pyc_p2p_take_header(pyc_p2p *p2p, int32_t rank);
void pyc_p2p_was_filled(pyc_p2p *p2p, pyc_p2p_request *request);
void pyc_p2p_was_read(pyc_p2p *p2p, pyc_p2p_request *request, bool has_succeeded);
void pyc_p2p_was_written(pyc_p2p *p2p, pyc_p2p_request *request);
/* Ends a receive that no send has matched. Without an error, it has found nothing. */
void pyc_p2p_end_unmatched(pyc_p2p *p2p, pyc_p2p_request *receive, const pyc_error *error);
/* Ends the transfers with that rank, or the receives from PYC_ANY_RANK. What has arrived stays. */
void pyc_p2p_fail_peer(pyc_p2p *p2p, int32_t rank, const pyc_error *error);
/* Ends all transfers for good. */
void pyc_p2p_fail_all(pyc_p2p *p2p, const pyc_error *error);
/* The same with the group's failure, which is the thread's last error if it has none yet. */
void pyc_p2p_break_group(pyc_p2p *p2p);
/* Cancels the receives that no send has matched, and declines the sends that wait for one. */
void pyc_p2p_decline_all(pyc_p2p *p2p);

#endif
