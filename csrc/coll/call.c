/* The path of one call through a group. */
#include "intranode/call.h"
#include "base/descriptor.h"
#include "coll/turn.h"
#include "fault/watchdog.h"
#include "msg/waiting.h"
#include "schedule/selection.h"
#include "schedule/shape.h"

static pyc_progress step_on_host(void *task, pyc_need *need) {
    pyc_intranode_call *host = task;
    pyc_progress progress = pyc_intranode_advance(host);
    if (progress == PYC_DONE || progress == PYC_MOVED)
        return progress;
    *need = PYC_NO_NEED;
    need->peers[0] = host->awaited_rank;
    if (progress == PYC_DISAGREED) {
        need->their = &pyc_slot_of(host->segment, host->awaited_rank)->signature;
    } else {
        need->eventcount = &pyc_region_of(host->segment, host->awaited_rank)->eventcount;
        need->flag = host->awaited_flag;
        need->flag_value = host->awaited_value;
    }
    return progress;
}

pyc_status pyc_group_execute(pyc_group *group, const pyc_call *call,
                             const pyc_signature *signature) {
    if (group->segment.memory && group->channel == PYC_CHANNEL_COLLECTIVES &&
        pyc_intranode_runs(&group->segment, call)) {
        pyc_intranode_call host;
        pyc_intranode_begin(&host, &group->segment, call, signature);
        pyc_status status =
            pyc_group_drive(group, signature, call->timeout_ns, step_on_host, &host);
        if (status != PYC_OK && group->fork_generation == pyc_fork_generation)
            pyc_intranode_abandon(&host);
        if (status != PYC_OK || !host.has_declined)
            return status;
    }
    pyc_group_note_delay(group);
    pyc_executor executor;
    pyc_plan plan = pyc_plan_for(call, group->rank, group->size, &group->topology);
    pyc_executor_begin(&executor, &group->workspace, pyc_schedule_for(call, &plan), &plan, call,
                       signature);
    return pyc_group_drive(group, signature, call->timeout_ns, pyc_executor_step, &executor);
}

/* A call that this rank will not take part in is not recorded, or its farewell would claim it. */
static pyc_status check_open(pyc_group *group) {
    pyc_context_lock(group->node);
    bool is_closed = group->health.is_closed;
    pyc_context_unlock(group->node);
    return is_closed ? pyc_fail_with(&pyc_destroyed_error) : PYC_OK;
}

static bool only_receives(const pyc_group *group, const pyc_call *call) {
    bool spreads =
        call->collective == PYC_COLLECTIVE_BROADCAST || call->collective == PYC_COLLECTIVE_SCATTER;
    return pyc_shape_of(call->collective)->has_root && spreads != (call->root == group->rank);
}

static pyc_status admit_and_execute(pyc_group *group, const pyc_call *call,
                                    const pyc_signature *signature, bool is_troubled) {
    if (!call)
        return PYC_OK;
    if (is_troubled)
        PYC_TRY(pyc_watch_admit(group, signature, only_receives(group, call)));
    return pyc_group_execute(group, call, signature);
}

pyc_status pyc_group_run_in_turn(pyc_group *group, const pyc_call *call, pyc_signature *signature) {
    bool is_troubled = atomic_load_explicit(&group->is_troubled, memory_order_relaxed);
    if (is_troubled) {
        pyc_group_note_delay(group);
        PYC_TRY(check_open(group));
    }
    if (group->journal)
        pyc_journal_begin_call(group, pyc_recorder_calls(&group->recorder));
    pyc_recorder_add(&group->recorder, signature);
    pyc_status status = admit_and_execute(group, call, signature, is_troubled);
    if (group->journal)
        pyc_journal_end_call(group, signature->sequence, status);
    return status;
}

pyc_status pyc_group_submit(pyc_group *group, const pyc_call *call, pyc_signature *signature) {
    PYC_TRY(pyc_turn_take(group));
    pyc_status status = pyc_group_run_in_turn(group, call, signature);
    pyc_turn_pass(group);
    return status;
}
