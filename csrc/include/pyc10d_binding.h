/* What a binding for another language needs beyond pyc10d.h: calls on that language's arrays, and
 * waits that come back to it, so that none of its code ever runs inside the core. This header is
 * not installed, and may change in any release.
 *
 * cffi reads the text between the two markers, so that part holds declarations only. */
#ifndef PYC10D_BINDING_H
#define PYC10D_BINDING_H

#include "pyc10d.h"

/* cdef: begin */

/* ---- The call table ---- */

/* How a call's input or output is given. A block is the part that concerns one rank. */
typedef enum {
    PYC_LAYOUT_NONE,
    PYC_LAYOUT_ARRAY,     /* one array, which is one block */
    PYC_LAYOUT_LIST,      /* an array per rank */
    PYC_LAYOUT_STACKED,   /* one array of equal blocks */
    PYC_LAYOUT_SPLIT,     /* one array that is cut along its first axis, evenly or by `splits` */
    PYC_LAYOUT_COALESCED, /* any number of arrays of any dtypes, each a call's worth */
} pyc_layout;

typedef struct {
    const char *parameter; /* its name in the binding, and in errors */
    pyc_layout layout;
} pyc_operand_spec;

typedef enum { PYC_WRITTEN_EVERYWHERE, PYC_WRITTEN_AT_ROOT, PYC_WRITTEN_OFF_ROOT } pyc_writers;

typedef struct {
    const char *name;
    pyc_collective collective;      /* PYC_COLLECTIVE_COUNT for a transfer */
    pyc_operand_spec output, input; /* a call without an input works in place */
    pyc_writers writers;            /* of the output */
    const char *peer;               /* the parameter for its root or its other end, or NULL */
    bool peer_defaults_to_zero;     /* counted in the default group */
    bool is_background;             /* always */
    const char *source; /* of a call that sends to `peer` and also receives; else NULL */
    uint32_t flags;     /* that a transfer always has */
} pyc_call_spec;

/* The table's row, or NULL past its end. */
const pyc_call_spec *pyc_call_spec_at(int32_t index);
bool pyc_call_spec_writes(const pyc_call_spec *spec, bool is_root);

/* ---- Calls on arrays ---- */

enum { PYC_FLIP_SIGN = 0x40000000 };

/* An element type that a pyc_dtype does not describe in full. */
typedef struct {
    const char *name;
    char label[8]; /* stands for the name in a signature */
    /* If not NULL: for each byte of an element as the core needs it, which byte of the stored one
     * it is, plus PYC_FLIP_SIGN if its top bit differs. The same must lead back. */
    const uint32_t *byte_map;
} pyc_element;

typedef struct {
    char *data;
    uint64_t count;      /* of elements */
    uint64_t item_bytes; /* of one */
    uint64_t rows;       /* the length of the first axis, or 1 if there is none */
    pyc_dtype dtype;
    bool is_read_only;
    int32_t axes;                   /* 0 if the elements lie side by side in index order */
    const int64_t *shape, *strides; /* in bytes */
    const pyc_element
        *element; /* or NULL, unless it is moved as bytes. It stays as the data does. */
} pyc_array;

typedef struct {
    const pyc_array *arrays;
    int64_t count;
    const int64_t *splits; /* rows per rank, or NULL */
    int64_t split_count;
} pyc_operand;

/* Fields that a call has no use for are zero. */
typedef struct {
    const pyc_call_spec *spec;
    pyc_operand output, input;
    int32_t peer; /* a rank of the group, or PYC_ANY_RANK */
    pyc_op op;    /* for a check alone, PYC_OP_COUNT stands for one of the binding's own */
    double factor;
    pyc_algorithm algorithm;
    pyc_intent intent;
    int64_t tag;
    int32_t source; /* with the next, for the receive of a call that also sends */
    int64_t receive_tag;
    uint32_t flags; /* of a transfer, beside those of its row */
    int64_t timeout_ns;
    char label[8]; /* must agree, in place of the elements' own */
    bool is_background;
    pyc_work *reservation; /* that the call is part of */
} pyc_arguments;

/* Arrays may have any strides, and may overlap: the result is that of separate arrays. */
pyc_status pyc_group_check(pyc_group *group, const pyc_arguments *arguments);
/* Checks and starts a call, and takes some microseconds to finish a small one if it can. Unless the
 * call is in the background, wait for it at once. After an error, call pyc_group_unwind. */
pyc_status pyc_group_submit(pyc_group *group, const pyc_arguments *arguments, pyc_work **work);
/* The same for a send, a receive or both, on contiguous memory. Both make one work. */
pyc_status pyc_group_submit_transfers(pyc_group *group, const pyc_p2p_op *send,
                                      const pyc_p2p_op *receive, bool is_background,
                                      pyc_work **work);

/* Sorts arrays into buckets of one kind each, which end on reaching `limit_bytes`. One of more than
 * `largest_bytes` is a bucket by itself. Gives each array's bucket, numbered in the order in which
 * they end, and returns how many there are. Kinds are below `count`; `scratch` has 2 `count`. */
int64_t pyc_assign_buckets(int64_t count, const int64_t *kinds, const int64_t *bytes,
                           int64_t limit_bytes, int64_t largest_bytes, int64_t *buckets,
                           int64_t *scratch);

/* Fails in a forked child. */
pyc_status pyc_group_check_owner(const pyc_group *group);

/* Whether all its ranks work on one segment, where collectives use shared arrays in place. */
bool pyc_group_has_segment(const pyc_group *group);
/* Whether this rank can read the processes of all the others. False if the group has no segment. */
bool pyc_group_has_single_copy(const pyc_group *group);
/* The group's shared array whose own part holds that address, or NULL. */
pyc_shared_array *pyc_group_find_shared_array(const pyc_group *group, const void *address);

/* ---- Collectives on objects, whose lengths only their senders know ---- */

enum { PYC_OBJECT_HEAD_BYTES = 512 };

/* An object as the binding has serialised it. The parts count bytes. */
typedef struct {
    pyc_part *parts;
    int64_t count;
} pyc_object;

/* Starts an all_gather, a gather, a broadcast or a scatter; wait for it at once. `objects` are
 * those that this rank gives: none, one, or one for each rank. Their bytes stay until it is done.
 */
pyc_status pyc_group_start_objects(pyc_group *group, pyc_collective collective, int32_t root,
                                   const pyc_object *objects, int32_t count, pyc_work **work);
/* Of one that is done: the objects that came, in rank order, and past them no parts. A part of more
 * than PYC_OBJECT_HEAD_BYTES may be taken over: set its `data` to NULL, and free() it later. */
pyc_object pyc_work_object(const pyc_work *work, int32_t index);
/* Before the work is freed. */
void pyc_work_release_objects(pyc_work *work);

/* ---- Counting the calls that fail ---- */

/* Take a mark before a call does anything that can fail. */
uint64_t pyc_group_mark(const pyc_group *group);
/* Says that the call has failed, so that ranks which went ahead with it never pair it with the
 * next. With a `reason` it breaks the group, and the group's calls let go of their arrays. Without,
 * it counts a collective as refused unless something has been submitted since the mark. Keeps the
 * thread's last error. */
void pyc_group_unwind(pyc_group *group, uint64_t mark, pyc_collective collective, pyc_status status,
                      const char *reason);

/* A place in the group's order, for several calls with the binding's code between them. Later calls
 * wait for its release. It is done once that and its own calls are, with their first error. */
pyc_status pyc_group_reserve(pyc_group *group, pyc_work **reservation);
/* Names the thread that will release it, at first its maker. That one cannot wait behind it. */
void pyc_reservation_pass(pyc_work *reservation, uint64_t thread);
/* If it has made no call, it counts as that collective, refused; or with PYC_COLLECTIVE_COUNT, as
 * nothing. Only the first release counts. */
void pyc_reservation_release(pyc_work *reservation, pyc_collective refused);

/* ---- Waits that come back ---- */

/* Zeroed but for the timeout, which is as for pyc_work_wait, and kept from one turn to the next. */
typedef struct {
    int64_t timeout_ns;
    int64_t start_ns, alert_ns;
    bool is_suspended;
    const pyc_group *outer;
} pyc_wait;

typedef enum {
    PYC_WAIT_DONE,
    PYC_WAIT_AGAIN,   /* after 50 ms: see to signals and the stall log, and call again */
    PYC_WAIT_REFUSED, /* this thread cannot wait for it; pyc_last_error() says why */
} pyc_wait_result;

typedef enum { PYC_WORK_OTHER, PYC_WORK_RECEIVE, PYC_WORK_RESERVATION } pyc_work_kind;

pyc_work_kind pyc_work_role(const pyc_work *work);
bool pyc_work_is_background(const pyc_work *work);
/* As pyc_work_try, but this thread also works on a collective for up to `limit_ns`. */
bool pyc_work_try_for(pyc_work *work, int64_t limit_ns);
/* Whether it is done after some microseconds at most. */
bool pyc_work_try(pyc_work *work);
pyc_wait_result pyc_work_progress(pyc_work *work, pyc_wait *wait);
/* Gives up the wait, and returns once the work has let go of its arrays. It breaks a group. */
void pyc_work_interrupt(pyc_work *work, pyc_wait *wait);
/* Of one that is done. Unlike pyc_work_wait, it does not take the error as seen. */
pyc_status pyc_work_status(const pyc_work *work);

/* For pyc_work_wait_any. Zeroed but for the timeout, in which 0 is no time, and the first flag. */
typedef struct {
    pyc_wait wait;
    bool may_be_woken, is_woken;
} pyc_any_wait;

enum { PYC_ANY_WAIT_OVER = -1, PYC_ANY_WAIT_AGAIN = -2 };

/* Gives an index, or one of those two. */
int32_t pyc_work_progress_any(pyc_work *const *works, int32_t count, pyc_any_wait *wait);
/* From any thread, ends a wait that `may_be_woken`. */
void pyc_any_wait_wake(pyc_any_wait *wait);

/* In place of pyc_set_stall_report: the warnings wait until they are taken. `text` has room for
 * PYC_ERROR_MESSAGE_BYTES. */
void pyc_keep_stall_reports(int64_t period_ns);
bool pyc_take_stall_report(char *text);

/* These are the calls of pyc10d.h, without their waits. After an error, free the group. */
pyc_status pyc_group_start_create(pyc_context *context, const pyc_group_options *options,
                                  pyc_group **group, pyc_work **work);
/* `array` stays until the work is done. */
pyc_status pyc_group_start_share_array(pyc_group *group, uint64_t bytes, pyc_work *reservation,
                                       pyc_shared_array **array, pyc_work **work);
/* Tells the members that wait for this process in a group's creation that it will not come. */
void pyc_context_abandon_group(pyc_context *context, uint64_t id, int32_t name, pyc_status status,
                               const char *reason);

/* As pyc_context_start, for active messages among peers that come and go. The table has `capacity`
 * entries, of which `peers` fill those at `indices`. A message to any other fails as to a lost
 * peer. */
pyc_status pyc_context_start_with_room(pyc_context *context, const pyc_peer *peers,
                                       const int32_t *indices, int32_t count, int32_t capacity,
                                       int32_t self, pyc_transport transport, const uint8_t *key);
/* Fills a free entry for good, and watches that peer. */
pyc_status pyc_am_add_peer(pyc_am *am, int32_t index, const pyc_peer *peer);

/* Says that a CPU quota gives this process less than a CPU, so that its waits sleep early. */
void pyc_context_note_throttling(pyc_context *context);
/* Lists the ranks from which a note has come, and returns their number. There is room for all. */
int32_t pyc_group_note_senders(pyc_group *group, int32_t *ranks);

/* Active messages without their waits. The parts stay until the work is done. It moves on only
 * while its thread waits for it, but a small send is done on return unless it has to wait for room.
 */
pyc_status pyc_am_start_send(pyc_am *am, const pyc_am_message *message, int64_t timeout_ns,
                             pyc_work **work);
pyc_status pyc_am_start_call(pyc_am *am, const pyc_am_message *message, int64_t timeout_ns,
                             pyc_work **work);
/* What pyc_am_close waits for. */
pyc_status pyc_am_start_flush(pyc_am *am, int64_t timeout_ns, pyc_work **work);
/* After the wait, however it ended: gives the outcome, and frees the work. Only a call has a reply;
 * for the others, `reply` may be NULL. */
pyc_status pyc_am_finish(pyc_work *work, bool *was_sent, pyc_am_message **reply);

/* cdef: end */

/* In this header's calls, a receive with this tag has PYC_RECEIVE_ANY_TAG. */
#define PYC_ANY_TAG INT64_MIN

#endif
