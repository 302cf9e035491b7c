#include "coll/task.h"

#include "base/error.h"
#include "base/memory.h"
#include "schedule/selection.h"
#include "schedule/shape.h"

#include <stdlib.h>

pyc_status pyc_task_init(pyc_task *task, pyc_membership *membership, pyc_endpoint_table *table) {
    const pyc_team *team = membership->team;
    size_t size = (size_t)team->size;
    task->membership = membership;
    task->table = table;
    pyc_fd_broadcast_init(&task->fd_broadcast, team, &task->topology, PYC_CHANNEL_SEGMENT);
    task->topology_words = calloc(pyc_topology_words(team->size), sizeof *task->topology_words);
    task->segment = pyc_segment_layout(team->rank, team->size);

    task->segment.sources = calloc(size, sizeof *task->segment.sources);
    task->segment.targets = calloc(size, sizeof *task->segment.targets);
    task->executor = (pyc_executor){.table = table,
                                    .spaces = {.scratch = pyc_private_memory_map(PYC_SCRATCH_BYTES),
                                               .sources = task->segment.sources,
                                               .segment = pyc_host_segment_private()},
                                    .outgoing.parts = calloc(size + 2, sizeof(struct iovec)),
                                    .incoming.parts = calloc(size + 2, sizeof(struct iovec))};
    pyc_spaces *spaces = &task->executor.spaces;
    spaces->segment.memory = pyc_private_memory_map(pyc_host_segment_bytes(&spaces->segment));
    if (!task->topology_words || !task->segment.sources || !task->segment.targets ||
        !spaces->scratch || !spaces->segment.memory || !task->executor.outgoing.parts ||
        !task->executor.incoming.parts)
        return pyc_fail_errno("allocate a group");
    for (int32_t rank = 0; rank < team->size; rank++)
        task->topology_words[rank] = pyc_team_remote(team, rank)->entry.host;
    task->topology = pyc_topology_build(team->size, task->topology_words);
    return PYC_OK;
}

void pyc_task_drop_segment(pyc_task *task) {
    pyc_memory_unmap(task->segment.memory, pyc_segment_bytes(&task->segment));
    task->segment.memory = NULL;
}

void pyc_task_release(pyc_task *task) {
    if (!task->membership)
        return;
    pyc_fd_broadcast_close(&task->fd_broadcast);
    pyc_task_drop_segment(task);
    pyc_host_segment_unmap(&task->executor.spaces.segment);
    pyc_memory_unmap(task->executor.spaces.scratch, PYC_SCRATCH_BYTES);
    free(task->executor.outgoing.parts);
    free(task->executor.incoming.parts);
    free(task->segment.sources);
    free(task->segment.targets);
    free(task->topology_words);
    task->membership = NULL;
}

/* ---- Signing and counting ---- */

/* Even blocks sign the same with a table as without. */
static void sign_blocks(const pyc_part *parts, int32_t size, pyc_signature *signature) {
    uint64_t total = 0, hash = 0;
    bool is_even = true;
    for (int32_t rank = 0; rank < size; rank++) {
        total += parts[rank].count;
        hash = pyc_hash_word(hash + 1, parts[rank].count);
        is_even &= parts[rank].count == parts[0].count;
    }
    signature->count = is_even ? parts[0].count : total;
    signature->unevenness = is_even ? 0 : (uint32_t)(hash >> 32) | 1;
}

static void sign(const pyc_team *team, const pyc_call *call, pyc_signature *signature) {
    const pyc_shape *shape = pyc_shape_of(call->collective);
    *signature = (pyc_signature){.count = call->input_parts ? call->input_parts[team->rank].count
                                                            : call->count,
                                 .root = call->root,
                                 .collective = (uint8_t)call->collective,
                                 .op = call->op,
                                 .intent = call->intent,
                                 .count_is_local = shape->counts_by_pair,
                                 .dtype = (uint8_t)call->dtype,
                                 .algorithm = (uint8_t)call->algorithm};
    const pyc_part *parts = call->input_parts ? call->input_parts : call->data_parts;
    if (parts && !shape->counts_by_pair)
        sign_blocks(parts, team->size, signature);
    memcpy(&signature->detail, call->type_label, sizeof signature->detail);
    if (call->op == PYC_OP_PREMUL_SUM) {
        signature->unevenness ^=
            shape->has_root ? 0 : (uint32_t)(pyc_hash_word(0, signature->detail) >> 32);
        memcpy(&signature->detail, &call->factor, sizeof signature->detail);
    }
}

void pyc_task_record(pyc_task *task) {
    pyc_recorder *recorder = &task->membership->recorder;
    if (recorder->trace) {
        pyc_task_end_call(task, PYC_OK);
        pyc_trace_begin_call(recorder);
        task->is_traced = true;
    }
    pyc_recorder_add(recorder, &task->signature);
}

/* ---- Running ---- */

void pyc_task_begin(pyc_task *task, const pyc_call *call) {
    task->call = call;
    task->watchdog = (pyc_watchdog){0};
    if (task->segment.memory && task->table->channel == PYC_CHANNEL_COLLECTIVES &&
        call->algorithm == PYC_ALGORITHM_AUTO) {
        task->kind = PYC_TASK_INTRANODE;
        pyc_intranode_begin(&task->intranode, &task->segment, call, &task->signature);
    } else {
        task->kind = PYC_TASK_SCHEDULE;
        pyc_executor_begin(&task->executor, &task->topology, call, &task->signature);
    }
}

void pyc_task_begin_descriptor(pyc_task *task, const pyc_call *call, int *fd) {
    task->call = call;
    task->watchdog = (pyc_watchdog){0};
    task->kind = PYC_TASK_DESCRIPTOR;
    pyc_fd_broadcast_begin(&task->fd_broadcast, fd);
}

pyc_status pyc_task_begin_recorded(pyc_task *task, const pyc_call *call) {
    pyc_membership *membership = task->membership;
    pyc_task_record(task);
    if (pyc_membership_is_troubled(membership))
        PYC_TRY(pyc_watchdog_admit(membership, &task->signature,
                                   pyc_only_receives(call, membership->team->rank)));
    pyc_task_begin(task, call);
    return PYC_OK;
}

pyc_status pyc_task_begin_call(pyc_task *task, const pyc_call *call) {
    sign(task->membership->team, call, &task->signature);
    return pyc_task_begin_recorded(task, call);
}

static pyc_progress step_on_segment(pyc_task *task, pyc_need *need) {
    pyc_intranode_call *host = &task->intranode;
    pyc_progress progress = pyc_intranode_advance(host);

    if (progress == PYC_DONE || progress == PYC_MOVED)
        return progress;
    const pyc_segment *segment = &task->segment;
    *need = PYC_NO_NEED;
    need->peers[0] = host->awaited_rank;
    if (progress == PYC_DISAGREED) {
        need->their = &pyc_slot_of(segment, host->awaited_rank)->signature;
        need->their_bytes = host->their_bytes;
        need->own_bytes = host->own_bytes;
    } else {
        need->is_imminent = true;
        need->eventcount = &pyc_region_of(segment, host->awaited_rank)->eventcount;
        need->flag = host->awaited_flag;
        need->flag_value = host->awaited_value;
    }
    return progress;
}

pyc_progress pyc_task_step(pyc_task *task, pyc_need *need) {
    pyc_progress progress = task->kind == PYC_TASK_INTRANODE ? step_on_segment(task, need)
                            : task->kind == PYC_TASK_SCHEDULE
                                ? pyc_executor_step(&task->executor, need)
                                : pyc_fd_broadcast_step(&task->fd_broadcast, need);
    const pyc_segment *segment = &task->segment;
    if (progress == PYC_DONE) {
        task->kind = PYC_TASK_NONE;
    } else if (progress == PYC_BLOCKED) {
        need->may_move = segment->rank > need->peers[0];
        if (segment->memory)
            need->cpus = (pyc_cpu_hints){&pyc_region_of(segment, segment->rank)->cpu,
                                         &pyc_region_of(segment, need->peers[0])->cpu};
    }
    return progress;
}

void pyc_task_end_call(pyc_task *task, pyc_status status) {
    if (task->kind == PYC_TASK_INTRANODE)
        pyc_intranode_abandon(&task->intranode);
    else if (task->kind == PYC_TASK_SCHEDULE)
        pyc_executor_abandon(&task->executor);
    task->kind = PYC_TASK_NONE;
    if (task->is_traced)
        pyc_trace_end_call(&task->membership->recorder, status);
    task->is_traced = false;
}
