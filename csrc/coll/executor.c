#include "coll/executor.h"

#include "reduce/copy.h"
#include "schedule/selection.h"

/* So that a step is short, and the links are served between its copies. */
#define COPY_STEP_BYTES (256 * PYC_KIB)

static void open_frame(pyc_executor *executor, pyc_round_frame *own, pyc_transfer transfer) {
    own->endpoint = NULL;
    if (transfer.peer == PYC_NOBODY)
        return;
    own->endpoint = &executor->table->endpoints[transfer.peer];
    if (!own->endpoint->link)
        pyc_endpoints_activate(executor->table, transfer.peer, true);
    pyc_range range = transfer.range;
    own->bytes = pyc_spaces_bytes(&executor->spaces, range);
    own->header = (pyc_frame_header){.signature = *executor->signature, .bytes = own->bytes};
    pyc_frame frame = pyc_frame_of(own->parts, &own->header, sizeof own->header);
    for (uint64_t left = own->bytes; left; range.offset = 0) {
        struct iovec part = pyc_spaces_locate(&executor->spaces, range);
        size_t bytes = PYC_MIN(part.iov_len, left);
        pyc_frame_add(&frame, part.iov_base, bytes);
        left -= bytes;
        range.block = range.block + 1 == executor->spaces.plan.size ? 0 : range.block + 1;
    }
    *(own == &executor->outgoing ? &own->endpoint->outgoing : &own->endpoint->incoming) = frame;
}

static bool is_idle(const pyc_round *round) {
    return round->send.peer == PYC_NOBODY && round->receive.peer == PYC_NOBODY &&
           round->copy.target.count == 0 && round->reduce.target.count == 0;
}

static void open_next_round(pyc_executor *executor) {
    const pyc_spaces *spaces = &executor->spaces;
    executor->copied_bytes = 0;
    do {
        executor->round = PYC_IDLE_ROUND;
        executor->has_round =
            spaces->schedule->make_round(&spaces->plan, executor->next_round++, &executor->round);
    } while (executor->has_round && is_idle(&executor->round));
    if (executor->has_round) {
        open_frame(executor, &executor->outgoing, executor->round.send);
        open_frame(executor, &executor->incoming, executor->round.receive);
    }
}

/* It goes with the first barrier of a call. */
static const pyc_signature *signature_to_compare(const pyc_executor *executor) {
    return executor->spaces.plan.phase == 1 ? executor->signature : NULL;
}

static void open_phase(pyc_executor *executor) {
    pyc_spaces *spaces = &executor->spaces;
    executor->next_round = executor->next_step = 0;
    executor->has_steps = spaces->schedule->make_step != NULL;
    executor->has_met = !spaces->schedule->is_hierarchical || spaces->plan.phase == 0;
    if (executor->has_met)
        open_next_round(executor);
    else
        pyc_host_segment_arrive(&spaces->segment, signature_to_compare(executor));
}

void pyc_executor_begin(pyc_executor *executor, const pyc_topology *topology, const pyc_call *call,
                        const pyc_signature *signature) {
    const pyc_team *team = executor->table->team;
    pyc_spaces *spaces = &executor->spaces;
    spaces->call = call;
    spaces->plan = pyc_plan_for(call, team->rank, team->size, topology);
    spaces->schedule = pyc_schedule_for(call, &spaces->plan);
    executor->signature = signature;
    executor->has_disagreed = false;
    if (spaces->schedule->is_hierarchical)
        pyc_host_segment_begin_call(&spaces->segment);
    open_phase(executor);
}

void pyc_executor_abandon(pyc_executor *executor) {
    if (executor->outgoing.endpoint)
        executor->outgoing.endpoint->outgoing.left_bytes = 0;
    if (executor->incoming.endpoint)
        executor->incoming.endpoint->incoming.left_bytes = 0;
    executor->outgoing.endpoint = executor->incoming.endpoint = NULL;
}

static pyc_progress send_some(pyc_round_frame *frame) {
    pyc_progress progress = frame->endpoint ? pyc_stream_send(frame->endpoint) : PYC_BLOCKED;
    if (progress == PYC_DONE)
        frame->endpoint = NULL;
    return progress;
}

static pyc_progress receive_some(pyc_executor *executor) {
    pyc_round_frame *frame = &executor->incoming;
    pyc_progress progress = frame->endpoint ? pyc_stream_receive(frame->endpoint) : PYC_BLOCKED;
    if (progress != PYC_MOVED && progress != PYC_DONE)
        return progress;
    executor->has_disagreed =
        frame->endpoint->incoming.left_bytes <= frame->bytes &&
        (!pyc_signature_equal(&frame->header.signature, executor->signature) ||
         frame->header.bytes != frame->bytes);
    if (progress == PYC_DONE)
        frame->endpoint = NULL;
    return progress;
}

static bool copy_some(pyc_executor *executor) {
    const pyc_copy_step *step = &executor->round.copy;
    uint64_t done = executor->copied_bytes,
             bytes = pyc_spaces_bytes(&executor->spaces, step->target);
    if (done == bytes)
        return false;
    char *target = pyc_spaces_locate(&executor->spaces, step->target).iov_base;
    char *source = pyc_spaces_locate(&executor->spaces, step->source).iov_base;
    executor->copied_bytes = target == source ? bytes : PYC_MIN(bytes, done + COPY_STEP_BYTES);
    if (target != source)
        pyc_copy(target + done, source + done, executor->copied_bytes - done);
    return true;
}

static void describe_need(const pyc_executor *executor, pyc_need *need) {
    const pyc_endpoint *source = executor->incoming.endpoint, *target = executor->outgoing.endpoint;
    int32_t from = source ? executor->round.receive.peer : PYC_NOBODY;
    int32_t to = target ? executor->round.send.peer : PYC_NOBODY;
    bool cannot_receive = source && source->cannot_receive;
    bool cannot_send = target && target->cannot_send;
    bool sender_first = !cannot_receive && (cannot_send || !source);
    *need = PYC_NO_NEED;
    need->peers[0] = sender_first ? to : from;
    need->peers[1] = sender_first ? from : to;
    need->peer_hung_up = cannot_receive || cannot_send;
    need->is_receiving = source && pyc_stream_wants_to_receive(source);
    need->is_imminent = need->is_receiving || (target && pyc_stream_wants_to_send(target));
}

static pyc_progress run_round(pyc_executor *executor, pyc_need *need) {
    if (pyc_endpoints_have_news(executor->table) && pyc_endpoints_claim(executor->table) != PYC_OK)
        return PYC_FAILED;
    pyc_progress sent = send_some(&executor->outgoing);
    pyc_progress received = sent == PYC_FAILED ? sent : receive_some(executor);
    if (received == PYC_FAILED)
        return PYC_FAILED;
    if (executor->has_disagreed) {
        pyc_executor_abandon(executor);
        *need = PYC_NO_NEED;
        need->peers[0] = executor->round.receive.peer;
        need->their = &executor->incoming.header.signature;
        need->their_bytes = executor->incoming.header.bytes;
        need->own_bytes = executor->incoming.bytes;
        return PYC_DISAGREED;
    }
    bool is_moving = sent != PYC_BLOCKED || received != PYC_BLOCKED;
    bool has_transferred = !executor->outgoing.endpoint && !executor->incoming.endpoint;
    if ((has_transferred || !is_moving) && copy_some(executor))
        return PYC_MOVED;
    if (has_transferred) {
        pyc_spaces_reduce(&executor->spaces, &executor->round.reduce);
        open_next_round(executor);
        return PYC_MOVED;
    }
    if (is_moving)
        return PYC_MOVED;
    describe_need(executor, need);
    return PYC_BLOCKED;
}

static pyc_progress run_local_steps(pyc_executor *executor, pyc_need *need) {
    const pyc_spaces *spaces = &executor->spaces;
    pyc_local_step step;
    for (uint64_t bytes = 0; bytes < COPY_STEP_BYTES / 2; executor->next_step++) {
        if (!(executor->has_steps =
                  spaces->schedule->make_step(&spaces->plan, executor->next_step, &step)))
            break;
        if (!pyc_spaces_run_step(spaces, &step, need)) {
            need->their = executor->signature;
            return PYC_DISAGREED;
        }
        bytes += pyc_spaces_bytes(spaces, step.target);
    }
    return PYC_MOVED;
}

/* The links come first, since the kernel and the network then work while this rank does. */
pyc_progress pyc_executor_step(pyc_executor *executor, pyc_need *need) {
    pyc_spaces *spaces = &executor->spaces;
    if (!executor->has_met) {
        pyc_progress met =
            pyc_host_segment_meet(&spaces->segment, signature_to_compare(executor), need);
        if (met != PYC_DONE)
            return met;
        executor->has_met = true;
        open_next_round(executor);
    }
    pyc_progress progress = executor->has_round ? run_round(executor, need) : PYC_BLOCKED;
    if (progress == PYC_BLOCKED && executor->has_steps)
        progress = run_local_steps(executor, need);
    if (executor->has_round || executor->has_steps)
        return progress;
    if (++spaces->plan.phase == spaces->plan.phase_count)
        return PYC_DONE;
    open_phase(executor);
    return PYC_MOVED;
}
