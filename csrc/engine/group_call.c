/* The path of one call through a group. */
#include "base/descriptor.h"
#include "engine/turn.h"
#include "engine/waiting.h"
#include "engine/watch.h"
#include "host/host_call.h"
#include "schedule/selection.h"

static pyc_progress step_on_host(void *task, pyc_need *need) {
    pyc_host_call *host = task;
    pyc_progress progress = pyc_host_advance(host);
    if (progress == PYC_DONE || progress == PYC_MOVED)
        return progress;
    *need = PYC_NO_NEED;
    need->peers[0] = host->awaited_rank;
    if (progress == PYC_DISAGREED) {
        need->their = &pyc_slot_of(host->segment, host->awaited_rank)->signature;
    } else {
        need->bell = &pyc_region_of(host->segment, host->awaited_rank)->bell;
        need->flag = host->awaited_flag;
        need->flag_value = host->awaited_value;
    }
    return progress;
}

pyc_status pyc_group_execute(pyc_group *group, const pyc_call *call,
                             const pyc_signature *signature) {
    if (group->segment.memory && group->channel == PYC_CHANNEL_COLLECTIVES && pyc_host_runs(call)) {
        pyc_host_call host;
        pyc_host_begin(&host, &group->segment, call, signature);
        return pyc_group_drive(group, signature, step_on_host, &host);
    }
    pyc_executor executor;
    pyc_executor_begin(&executor, &group->workspace, pyc_schedule_for(call, group->size),
                       pyc_plan_for(call, group->rank, group->size), call, signature);
    return pyc_group_drive(group, signature, pyc_executor_step, &executor);
}

/* A call that this rank will not take part in is not recorded, or its farewell would claim it. */
static pyc_status check_open(pyc_group *group) {
    pyc_node_lock(group->node);
    bool is_closed = group->health.is_closed;
    pyc_node_unlock(group->node);
    if (is_closed)
        return pyc_fail(PYC_ERROR_STATE, "this process group has been destroyed; create a new one");
    return PYC_OK;
}

static pyc_status run_in_turn(pyc_group *group, const pyc_call *call, pyc_signature *signature) {
    bool is_troubled = atomic_load_explicit(&group->is_troubled, memory_order_relaxed);
    if (is_troubled)
        PYC_TRY(check_open(group));
    pyc_recorder_add(&group->recorder, signature);
    if (!call)
        return PYC_OK;
    if (is_troubled) {
        bool only_receives =
            call->collective == PYC_COLLECTIVE_BROADCAST && call->root != group->rank;
        PYC_TRY(pyc_watch_admit(group, signature, only_receives));
    }
    return pyc_group_execute(group, call, signature);
}

pyc_status pyc_group_submit(pyc_group *group, const pyc_call *call, pyc_signature *signature) {
    if (group->fork_generation != pyc_fork_generation)
        return pyc_fail(PYC_ERROR_STATE,
                        "this process was forked from the one that created the group, and is no "
                        "rank of it. Make the call in the parent.");
    PYC_TRY(pyc_turn_take(group));
    pyc_status status = run_in_turn(group, call, signature);
    pyc_turn_pass(group);
    return status;
}
