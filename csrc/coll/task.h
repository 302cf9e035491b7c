/* The one thing that a group's collectives are doing: a call on the host's segment, a schedule over
 * the links, or the passing of a descriptor. With the lock of their worker. */
#ifndef PYC_COLL_TASK_H
#define PYC_COLL_TASK_H

#include "coll/executor.h"
#include "coll/fd_broadcast.h"
#include "fault/watchdog.h"
#include "intranode/call.h"

typedef enum {
    PYC_TASK_NONE,
    PYC_TASK_INTRANODE,
    PYC_TASK_SCHEDULE,
    PYC_TASK_DESCRIPTOR
} pyc_task_kind;

typedef struct {
    pyc_membership *membership;
    pyc_endpoint_table *table;
    pyc_segment segment; /* without memory unless all ranks share a host and a segment */
    pyc_topology topology;
    int32_t *topology_words;

    pyc_task_kind kind;
    pyc_signature signature; /* of the latest call that was recorded */
    bool is_traced;          /* that call's end is still to be */
    const pyc_call *call;
    pyc_watchdog watchdog;
    pyc_intranode_call intranode;
    pyc_executor executor;
    pyc_fd_broadcast fd_broadcast;
} pyc_task;

/* `task` is zeroed. Release it whatever the outcome. */
pyc_status pyc_task_init(pyc_task *task, pyc_membership *membership, pyc_endpoint_table *table);
void pyc_task_drop_segment(pyc_task *task);
void pyc_task_release(pyc_task *task);

/* Counts a call. Its `signature` has been filled in but for the sequence number and the history. */
void pyc_task_record(pyc_task *task);
/* Begins a part of the call that was counted last. `call` outlives the task. */
void pyc_task_begin(pyc_task *task, const pyc_call *call);
void pyc_task_begin_descriptor(pyc_task *task, const pyc_call *call, int *fd);
/* Counts the call, and begins it unless the group is broken. */
pyc_status pyc_task_begin_recorded(pyc_task *task, const pyc_call *call);
/* The same for a call that has passed its checks, under its own signature. */
pyc_status pyc_task_begin_call(pyc_task *task, const pyc_call *call);

pyc_progress pyc_task_step(pyc_task *task, pyc_need *need);
/* The call that was counted last is over. After a failure, it lets go of its arrays. */
void pyc_task_end_call(pyc_task *task, pyc_status status);

#endif
