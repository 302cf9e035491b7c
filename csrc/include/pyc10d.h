/* The C API of pyc10d.
 *
 * Most programs start with pyc_unique_id_create and pyc_group_create_from_id. Otherwise a process
 * makes a context, trades its pyc_peer entry with the other processes by any means, starts the
 * context with the whole table, and creates groups on it. A function that returns a pyc_status
 * other than PYC_OK has described the cause in pyc_last_error().
 *
 * cffi reads the text between the two markers, so that part holds declarations only. */
#ifndef PYC10D_H
#define PYC10D_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* cdef: begin */

enum {
    PYC_PROTOCOL_VERSION = 3,
    PYC_KEY_BYTES = 32,
    PYC_ANY_RANK = -1,
    PYC_MAX_RECORDS = 2048,
    PYC_NOTE_BYTES = 1560,
    PYC_ERROR_MAX_RANKS = 64,
    PYC_ERROR_MESSAGE_BYTES = 1024,
};

typedef enum {
    PYC_OK,
    /* The call was refused before anything was sent, and the group stays usable. */
    PYC_ERROR_TYPE,
    PYC_ERROR_VALUE,
    /* The group is closed, or belongs to the parent process. */
    PYC_ERROR_STATE,
    /* These break the group: every later call fails with the same error. */
    PYC_ERROR_MISMATCH,
    PYC_ERROR_PEER_LOST,
    PYC_ERROR_TIMEOUT,
    PYC_ERROR_NETWORK,
    PYC_ERROR_SYSTEM,
    /* The interrupt check asked to stop. Later calls, on every rank, see a lost peer. */
    PYC_ERROR_INTERRUPTED,
    /* The call would wait for its own thread. It counts as refused, and the group stays usable. */
    PYC_ERROR_DEADLOCK,
    /* A send was longer than its receive had room for. The group stays usable. */
    PYC_ERROR_TRUNCATED,
} pyc_status;

typedef struct {
    int32_t status;
    int32_t rank_count;
    int32_t ranks[PYC_ERROR_MAX_RANKS]; /* the ranks at fault, by their names in the group */
    char message[PYC_ERROR_MESSAGE_BYTES];
    int32_t group_survives; /* not 0 if, whatever the status, only this transfer has failed */
} pyc_error;

/* The calling thread's latest error. */
const pyc_error *pyc_last_error(void);

/* A waiting call runs `check` every 50 ms, on its own thread, and gives up if that returns true.
 * No lock is held meanwhile, so `check`, like `report` below, may use or close the group. */
void pyc_set_interrupt_check(bool (*check)(void));

/* A call that has stalled for `period_ns` runs `report` on a thread that waits, and again after
 * twice as long. The text says who is missing. */
void pyc_set_stall_report(void (*report)(const char *text), int64_t period_ns);

/* ---- Element types, ops and algorithms ---- */

typedef enum {
    PYC_DTYPE_BOOL,
    PYC_DTYPE_INT8,
    PYC_DTYPE_INT16,
    PYC_DTYPE_INT32,
    PYC_DTYPE_INT64,
    PYC_DTYPE_UINT8,
    PYC_DTYPE_UINT16,
    PYC_DTYPE_UINT32,
    PYC_DTYPE_UINT64,
    PYC_DTYPE_FLOAT16,
    PYC_DTYPE_BFLOAT16,
    PYC_DTYPE_FLOAT32,
    PYC_DTYPE_FLOAT64,
    PYC_DTYPE_COMPLEX64,
    PYC_DTYPE_COMPLEX128,
    PYC_DTYPE_BYTES, /* moved, never reduced */
    PYC_DTYPE_COUNT,
} pyc_dtype;

/* The values are those of torch's RedOpType. */
typedef enum {
    PYC_OP_SUM,
    PYC_OP_AVG,
    PYC_OP_PRODUCT,
    PYC_OP_MIN,
    PYC_OP_MAX,
    PYC_OP_BAND,
    PYC_OP_BOR,
    PYC_OP_BXOR,
    PYC_OP_PREMUL_SUM,
    PYC_OP_COUNT,
} pyc_op;

typedef enum {
    PYC_ALGORITHM_AUTO,
    PYC_ALGORITHM_RING,
    PYC_ALGORITHM_RECURSIVE_DOUBLING,
    PYC_ALGORITHM_DIRECT,
    PYC_ALGORITHM_ORDERED,
    PYC_ALGORITHM_TREE,
    PYC_ALGORITHM_BRUCK,
    PYC_ALGORITHM_HIERARCHICAL,
    PYC_ALGORITHM_COUNT,
} pyc_algorithm;

typedef enum {
    PYC_COLLECTIVE_ALL_REDUCE,
    PYC_COLLECTIVE_BROADCAST,
    PYC_COLLECTIVE_BARRIER,
    PYC_COLLECTIVE_REDUCE,
    PYC_COLLECTIVE_ALL_GATHER,
    PYC_COLLECTIVE_GATHER,
    PYC_COLLECTIVE_SCATTER,
    PYC_COLLECTIVE_REDUCE_SCATTER,
    PYC_COLLECTIVE_ALL_TO_ALL,
    PYC_COLLECTIVE_SCAN,
    PYC_COLLECTIVE_EXSCAN,
    PYC_COLLECTIVE_COUNT,
} pyc_collective;

const char *pyc_dtype_name(pyc_dtype dtype);
const char *pyc_op_name(pyc_op op);
bool pyc_op_supports(pyc_op op, pyc_dtype dtype);
const char *pyc_algorithm_name(pyc_algorithm algorithm);
const char *pyc_collective_name(pyc_collective collective);
bool pyc_collective_has_algorithm(pyc_collective collective, pyc_algorithm algorithm);

/* The instruction set whose reduction kernels this process runs. */
const char *pyc_isa_name(void);

/* ---- Contexts: one process's end of a job ---- */

typedef struct pyc_context pyc_context;

typedef struct {
    uint64_t id;    /* from pyc_context_id */
    int32_t host;   /* equal for the peers that pyc_context_is_near finds near each other */
    uint16_t port;  /* from pyc_context_listen */
    char ip[64];    /* numeric, IPv4 or IPv6 */
    char label[96]; /* says in messages where the process runs */
} pyc_peer;

typedef enum {
    PYC_TRANSPORT_AUTO, /* shared memory within a host, TCP between hosts or without it */
    PYC_TRANSPORT_SHM,
    PYC_TRANSPORT_TCP,
} pyc_transport;

pyc_status pyc_context_create(pyc_context **context);
uint64_t pyc_context_id(const pyc_context *context);
/* Whether the context with that id can share memory with this process. */
bool pyc_context_is_near(uint64_t id);
/* Listens on a free TCP port of the range, or on any if `first_port` is 0. */
pyc_status pyc_context_listen(pyc_context *context, const char *ip, uint16_t first_port,
                              uint16_t last_port, uint16_t *port);
/* Starts the service thread. Only holders of `key` (PYC_KEY_BYTES long) can connect. */
pyc_status pyc_context_start(pyc_context *context, const pyc_peer *peers, int32_t peer_count,
                             int32_t self, pyc_transport transport, const uint8_t *key);
/* Stops the thread and closes the sockets. Close the context's groups first. */
void pyc_context_close(pyc_context *context);
/* Closes the context if need be. Its memory goes with the last of its groups. */
void pyc_context_free(pyc_context *context);

/* ---- Groups ---- */

typedef struct pyc_group pyc_group;

typedef struct {
    uint64_t id;            /* not 0; equal on all members and never used again on the context */
    const int32_t *members; /* indices of the peer table, in the order of the group's ranks */
    int32_t size;
    int64_t timeout_ns; /* how long a call may wait without any progress */
    union {
        bool oversubscribed; /* this host has more ranks than CPUs for them, so spinning would harm
                              */
        bool crowded;        /* its earlier name */
    };
    bool is_traced;              /* its records have times, and include transfers */
    const int32_t *names;        /* by rank, what errors call the members; if NULL, `members` */
    int64_t creation_timeout_ns; /* in place of `timeout_ns` until the group exists, unless 0 */
    /* A lost rank fails only the transfers with it, and its death one receive from any rank. A
     * collective still breaks the group. */
    bool keeps_going;
} pyc_group_options;

/* Collective among the members. */
pyc_status pyc_group_create(pyc_context *context, const pyc_group_options *options,
                            pyc_group **group);

/* One line of text, without spaces. It holds a key: whoever has it can join the group. */
typedef struct {
    char text[512];
} pyc_unique_id;

/* Where the ranks may be, seen from the process that makes the id. */
typedef enum { PYC_REACH_THIS_HOST, PYC_REACH_ANY_HOST } pyc_reach;

/* Starts a thread through which the ranks meet, once. This process need not be one of them, but it
 * must live until their group exists. */
pyc_status pyc_unique_id_create(pyc_reach reach, pyc_unique_id *id);
/* Collective among the `size` processes that have the id's text. The timeout bounds the wait for
 * them, and is then the group's. The group has a context of its own, which is freed with it. */
pyc_status pyc_group_create_from_id(const char *id, int32_t rank, int32_t size, int64_t timeout_ns,
                                    pyc_group **group);

int32_t pyc_group_rank(const pyc_group *group);
int32_t pyc_group_size(const pyc_group *group);
bool pyc_group_uses_shared_memory(const pyc_group *group);
/* Says goodbye, ends any work in progress and releases the links. Fails if the ranks' last calls
 * disagreed and no call has reported that yet. */
pyc_status pyc_group_close(pyc_group *group);
/* Closes the group if need be. No thread may still be using it. */
void pyc_group_free(pyc_group *group);

typedef struct {
    void *data;
    uint64_t count;
} pyc_part;

/* What a layer above makes a call for. It must agree like the rest, and words the errors. */
typedef enum {
    PYC_INTENT_PLAIN,
    PYC_INTENT_OBJECTS,
    PYC_INTENT_CUSTOM_OP,
    PYC_INTENT_NEW_GROUP,
    PYC_INTENT_SHARED_ARRAY,
    PYC_INTENT_COUNT,
} pyc_intent;

/* Fields that a collective has no use for are zero. A block is `count` contiguous elements.
 *
 *                            input                      data
 *   all_reduce, broadcast                               one block, read and written
 *   reduce                                              one block, written at the root only
 *   all_gather               one block                  a block per rank
 *   gather                   one block                  at the root, a block per rank
 *   scatter                  at the root, a block per rank  one block
 *   reduce_scatter           a block per rank           one block
 *   all_to_all               a block per rank           a block per rank
 *   scan, exscan             one block                  one block; exscan leaves rank 0's alone
 *
 * A side with a block per rank may be given as a table of parts instead, of any places and lengths.
 * Input and data do not overlap, except that a rank's own block may be the same memory in both. */
typedef struct {
    pyc_collective collective;
    pyc_algorithm algorithm;
    pyc_dtype dtype;
    pyc_op op;
    int32_t root; /* a rank of the group */
    pyc_intent intent;
    void *data;
    uint64_t count;
    const void *input;
    const pyc_part *input_parts, *data_parts;
    double factor;      /* of PYC_OP_PREMUL_SUM */
    char type_label[8]; /* what the elements stand for, as with PYC_DTYPE_BYTES; must agree too */
    int64_t timeout_ns; /* in place of the group's */
} pyc_call;

/* Runs one collective to its end. Calls from several threads run in the order of their arrival. */
pyc_status pyc_group_call(pyc_group *group, const pyc_call *call);
/* The same, for a caller that holds a lock which is dear to let go of. Unless the call ends within
 * some microseconds, `on_delay` runs once, on this thread, before anything that may take longer. */
pyc_status pyc_group_call_promptly(pyc_group *group, const pyc_call *call,
                                   void (*on_delay)(void *context), void *context);
/* Counts a call that a layer above refused, so that ranks which went ahead with it are told. */
pyc_status pyc_group_refuse(pyc_group *group, pyc_collective collective);

/* Whether this thread is in the interrupt check of a call on the group. */
bool pyc_group_is_interrupted_here(const pyc_group *group);
/* Replaces the timeout of this rank's calls, also of those in progress. */
pyc_status pyc_group_set_timeout(pyc_group *group, int64_t timeout_ns);
/* Breaks the group on all ranks, blaming this one, and ends the work in progress. */
void pyc_group_abort(pyc_group *group, pyc_status status, const char *message);
/* Says that somebody has waited `waited_ns` and has no more patience: a collective that stalls
 * times out at once. 0 takes that back. */
void pyc_group_hurry(pyc_group *group, int64_t waited_ns);

/* ---- Arrays that a group's collectives use in place ---- */

typedef struct pyc_shared_array pyc_shared_array;

/* Collective; the sizes may differ. Each host's ranks share the memory, under any transport. *array
 * is NULL in a group of one, and on all ranks if one cannot have that memory.
 * A failed call on the array, or a fork in the child, leaves a private copy at its address. */
pyc_status pyc_group_share_array(pyc_group *group, uint64_t bytes, pyc_shared_array **array);
void *pyc_shared_array_data(const pyc_shared_array *array);
/* A forked child then finds zeros, and the fork copies nothing. */
void pyc_shared_array_leave_out_of_forks(pyc_shared_array *array);

/* A mapping of this host's parts of a shared array, which outlasts the array. */
typedef struct {
    uint64_t id; /* of the array; equal on all ranks */
    char *data;
    uint64_t stride, bytes;   /* a rank's part starts at its local rank times the stride */
    int32_t host, local_rank; /* this rank's; a host's ranks are numbered in their order */
} pyc_shared_parts;

/* False if the array has become private, or memory is short. A rank's part keeps its contents after
 * pyc_shared_array_free only if that rank has called this too. */
bool pyc_shared_array_map_parts(pyc_shared_array *array, pyc_shared_parts *parts);
void pyc_shared_parts_unmap(const pyc_shared_parts *parts);
/* Not collective. The array may outlive its group. */
void pyc_shared_array_free(pyc_shared_array *array);

/* ---- Point to point ---- */

/* Flags of a transfer. Each side ignores the other's. */
enum {
    /* `count` is the room that there is. A longer send fails the receive alone, as truncated. */
    PYC_RECEIVE_SHORTER = 1,
    PYC_RECEIVE_UNTYPED = 2,  /* the lengths in bytes are compared, and the dtypes are not */
    PYC_RECEIVE_ALLOCATE = 4, /* it has no array, and takes any length; see pyc_work_take_data */
    PYC_RECEIVE_PROBE = 8,    /* it has no array, and leaves the send for a later receive */
    /* If no send matches at once, it succeeds with PYC_ANY_RANK for its peer. */
    PYC_RECEIVE_IF_READY = 16,
    PYC_SEND_SYNCHRONOUS = 32, /* however small, it waits for its receive */
    PYC_SEND_BUFFER_SELF = 64, /* to this very rank, it is copied if there is no receive yet */
    PYC_RECEIVE_ANY_TAG = 128, /* it matches all tags that are not negative */
};

/* A receive takes the oldest send of its peer with its tag, whose dtype and count must then agree.
 * Transfers take no turn among the collectives. */
typedef struct {
    bool is_send;
    int32_t peer; /* a rank of the group; for a receive also PYC_ANY_RANK */
    int64_t tag;
    pyc_dtype dtype;
    void *data;
    uint64_t count;
    char type_label[8];
    uint32_t flags;
} pyc_p2p_op;

/* What was sent, even if the receive had no room for it. */
typedef struct {
    int32_t peer;
    pyc_dtype dtype;
    int64_t tag;
    uint64_t count, bytes;
} pyc_envelope;

/* Runs one transfer to its end, and gives the rank at its other end. */
pyc_status pyc_group_transfer(pyc_group *group, const pyc_p2p_op *op, int32_t *peer);
/* Runs a send and a receive side by side, on memory that does not overlap. Either may be NULL, and
 * so may the place for the receive's envelope. */
pyc_status pyc_group_sendrecv(pyc_group *group, const pyc_p2p_op *send, const pyc_p2p_op *receive,
                              pyc_envelope *envelope);
/* Before a close that lets the sends finish: cancels the receives that no send has matched, and
 * turns away the sends that wait for one. */
void pyc_group_stop_receiving(pyc_group *group);

/* ---- Work that goes on in the background ---- */

typedef struct pyc_work pyc_work;

/* Each copies its argument. The arrays must stay until the work is done. */
pyc_status pyc_group_start_call(pyc_group *group, const pyc_call *call, pyc_work **work);
pyc_status pyc_group_start_transfer(pyc_group *group, const pyc_p2p_op *op, pyc_work **work);

/* A work of no group that has succeeded already, to hold a place in a completion queue. */
pyc_status pyc_work_create_done(pyc_work **work);

bool pyc_work_is_done(const pyc_work *work);
/* The same, after making what progress there is to make without waiting. */
bool pyc_work_test(pyc_work *work);
/* Returns once the work is done, with its outcome. A stall past the group's timeout, or past
 * `timeout_ns` from now unless that is 0, breaks the group. The group has not been freed. */
pyc_status pyc_work_wait(pyc_work *work, int64_t timeout_ns);
/* Gives the index of the first of the works that is done, or -1 if none is after `timeout_ns`.
 * Neither that nor an interruption breaks a group. Entries that are NULL are skipped. */
pyc_status pyc_work_wait_any(pyc_work *const *works, int32_t count, int64_t timeout_ns,
                             int32_t *index);
/* If it is a receive that no send has matched, ends it with PYC_ERROR_STATE and returns true. */
bool pyc_work_cancel(pyc_work *work);
/* The rank at the other end of a transfer that is done, and its whole envelope. */
int32_t pyc_work_peer(const pyc_work *work);
pyc_envelope pyc_work_envelope(const pyc_work *work);
/* The memory that PYC_RECEIVE_ALLOCATE has filled, for the caller to free(); then NULL. */
void *pyc_work_take_data(pyc_work *work);
/* The work is done, and is in no completion queue. */
void pyc_work_free(pyc_work *work);

/* A completion queue lets one thread learn of the ends of many works, of any groups. */
typedef struct pyc_completion_queue pyc_completion_queue;

pyc_status pyc_completion_queue_create(pyc_completion_queue **queue);
/* No work is still watched, and no thread waits. */
void pyc_completion_queue_free(pyc_completion_queue *queue);
/* At most once a work. A watched transfer has a deadline, as if somebody waited for it. */
void pyc_completion_queue_watch(pyc_completion_queue *queue, pyc_work *work);
/* Takes off the watched work that ended first, or gives NULL after the timeout. */
pyc_work *pyc_completion_queue_take(pyc_completion_queue *queue, int64_t timeout_ns);

/* ---- The flight recorder ---- */

typedef struct {
    bool is_transfer;
    uint64_t sequence;        /* of a collective; creating the group is call 0 */
    uint64_t digest, history; /* equal on ranks that agree on this call, and on all before it */
    int64_t start_ns, end_ns; /* CLOCK_MONOTONIC; 0 if the group is not traced, or not yet */
    pyc_status status;
    char text[192];
} pyc_record;

/* The latest collectives and then the latest transfers that have ended, each the oldest first.
 * `records` has room for PYC_MAX_RECORDS. Any thread may ask, also after the close. */
size_t pyc_group_records(pyc_group *group, pyc_record *records);

/* ---- Agreeing on who is left ---- */

/* Ends the group's use on all ranks after the calls that this one has made. Gives its first
 * failure. */
pyc_status pyc_group_retire(pyc_group *group, pyc_error *failure);

typedef struct {
    uint8_t bytes[PYC_NOTE_BYTES];
} pyc_note;

typedef struct {
    bool has_ended; /* for certain: it left without retiring the group, or its host says that it
                       died */
    bool is_unreachable; /* it has left, or refuses connections as a firewall might too */
    int64_t answered_ns; /* CLOCK_MONOTONIC of its latest answer to a ping, or 0 */
    pyc_note note;       /* its latest, or zeros; never older than `has_ended` */
} pyc_member_state;

/* None of these blocks. A note replaces the one before it, and may be lost if a link is reset. */
void pyc_group_post_note(pyc_group *group, int32_t rank, const pyc_note *note);
void pyc_group_ping(pyc_group *group, int32_t rank);
void pyc_group_member_state(pyc_group *group, int32_t rank, pyc_member_state *state);

/* ---- Active messages: of any size, between the peers of a context, outside any group ---- */

typedef struct pyc_am pyc_am;

/* The receive queues. */
typedef enum {
    PYC_AM_REQUESTS, /* past a limit, its senders are slowed */
    PYC_AM_REPLIES,  /* one whose id a call is waiting for goes to that call instead */
    PYC_AM_QUEUE_COUNT,
} pyc_am_queue;

/* Kinds that the core makes itself, for PYC_AM_REPLIES. The others mean nothing to it. */
enum {
    PYC_AM_LOST,      /* the last from that peer; its id counts the earlier ones that were marked */
    PYC_AM_TOO_LARGE, /* added to the kind of one that there was no memory for; it has no parts */
    PYC_AM_MARKED,    /* a bit that a sender may add */
    PYC_AM_FIRST_KIND = 4,
    /* A bit that a sender may add: the last part comes even when the others cannot. */
    PYC_AM_KEEP_LAST = 0x20000000,
    /* Added beside PYC_AM_TOO_LARGE if the cause was a reset of the TCP connection. That is made
     * again, and messages of up to 64 KiB come whole. Each message comes once, and in order. */
    PYC_AM_RESET = 0x40000000,
};

typedef struct {
    int32_t peer;
    union {
        pyc_am_queue queue;
        pyc_am_queue tray; /* its earlier name */
    };
    uint32_t kind;
    uint32_t part_count;
    uint64_t id;
    pyc_part *parts; /* counts are bytes. Those of a received message may be taken for free(). */
} pyc_am_message;

/* One per context. `shares_memory` is equal on all peers. A peer that is lost harms no other. */
pyc_status pyc_am_create(pyc_context *context, bool shares_memory, pyc_am **am);
/* Ends all waits, after trying for that long to deliver what has been sent. */
void pyc_am_close(pyc_am *am, int64_t timeout_ns);
/* No thread may still be using it. */
void pyc_am_free(pyc_am *am);
/* Sees to it that the peer's loss is noticed, as it is for any that has been sent to. */
void pyc_am_watch(pyc_am *am, int32_t peer);

/* Returns once the parts are no longer needed, and sets *was_sent whatever the outcome. A request
 * waits for room; a reply never does, or two busy peers could wait for each other. A timeout of 0
 * gives PYC_ERROR_TIMEOUT unless the message is small and need not wait. PYC_ERROR_NETWORK says
 * that this process has had to give up its link to the peer. */
pyc_status pyc_am_send(pyc_am *am, const pyc_am_message *message, int64_t timeout_ns,
                       bool *was_sent);
/* Sends, and waits for the reply with the message's id. */
pyc_status pyc_am_call(pyc_am *am, const pyc_am_message *message, int64_t timeout_ns,
                       bool *was_sent, pyc_am_message **reply);
/* *message is NULL after the timeout. Messages move only while some thread is in these calls. */
pyc_status pyc_am_take(pyc_am *am, pyc_am_queue queue, int64_t timeout_ns,
                       pyc_am_message **message);
/* Says that this thread will not be back soon, so that another need not wait to find that out. */
void pyc_am_hand_over(pyc_am *am);
void pyc_am_message_free(pyc_am_message *message);

/* cdef: end */

/* ---- Earlier names, which keep working ---- */

#define pyc_node pyc_context
#define pyc_node_create pyc_context_create
#define pyc_node_id pyc_context_id
#define pyc_node_is_near pyc_context_is_near
#define pyc_node_listen pyc_context_listen
#define pyc_node_start pyc_context_start
#define pyc_node_close pyc_context_close
#define pyc_node_free pyc_context_free
#define pyc_mail pyc_p2p_op
#define pyc_board pyc_completion_queue
#define pyc_board_create pyc_completion_queue_create
#define pyc_board_free pyc_completion_queue_free
#define pyc_board_watch pyc_completion_queue_watch
#define pyc_board_take pyc_completion_queue_take
#define pyc_courier pyc_am
#define pyc_courier_create pyc_am_create
#define pyc_courier_close pyc_am_close
#define pyc_courier_free pyc_am_free
#define pyc_courier_watch pyc_am_watch
#define pyc_courier_send pyc_am_send
#define pyc_courier_call pyc_am_call
#define pyc_courier_take pyc_am_take
#define pyc_courier_hand_over pyc_am_hand_over
#define pyc_parcel pyc_am_message
#define pyc_parcel_free pyc_am_message_free
#define pyc_tray pyc_am_queue
#define PYC_TRAY_REQUESTS PYC_AM_REQUESTS
#define PYC_TRAY_REPLIES PYC_AM_REPLIES
#define PYC_TRAY_COUNT PYC_AM_QUEUE_COUNT
#define PYC_PARCEL_LOST PYC_AM_LOST
#define PYC_PARCEL_TOO_LARGE PYC_AM_TOO_LARGE
#define PYC_PARCEL_MARKED PYC_AM_MARKED
#define PYC_PARCEL_FIRST_KIND PYC_AM_FIRST_KIND

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
