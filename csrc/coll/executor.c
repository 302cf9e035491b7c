#include "coll/executor.h"

#include "schedule/selection.h"
#include "schedule/shape.h"

/* So that a step is short, and the links are served between its copies. */
#define COPY_STEP_BYTES (256 * PYC_KIB)

/* From the range's start to the end of its first block, in bytes. */
static struct iovec locate(const pyc_executor *executor, pyc_range range) {
    const pyc_call *call = executor->call;
    size_t element_bytes = pyc_dtype_bytes(call->dtype), offset = range.offset * element_bytes;
    if (range.space == PYC_SPACE_SCRATCH)
        return (struct iovec){executor->scratch + offset, range.count * element_bytes};
    bool is_input = range.space == PYC_SPACE_INPUT;
    const pyc_part *parts = is_input ? call->input_parts : call->data_parts;
    size_t bytes = (parts ? parts[range.block].count : call->count) * element_bytes;
    if (bytes == 0)
        return (struct iovec){0};
    char *start = parts
                      ? parts[range.block].data
                      : (char *)(is_input ? call->input : call->data) + (size_t)range.block * bytes;
    return (struct iovec){start + offset, bytes - offset};
}

static char *address_of(const pyc_executor *executor, pyc_range range) {
    return locate(executor, range).iov_base;
}

static void open_frame(pyc_executor *executor, pyc_round_frame *own, pyc_transfer transfer) {
    own->endpoint = NULL;
    if (transfer.peer == PYC_NOBODY)
        return;
    own->endpoint = &executor->table->endpoints[transfer.peer];
    if (!own->endpoint->link)
        pyc_endpoints_activate(executor->table, transfer.peer, true);
    pyc_range range = transfer.range;
    own->bytes = range.count * pyc_dtype_bytes(executor->call->dtype);
    own->header = (pyc_frame_header){*executor->signature, own->bytes};
    pyc_frame frame = pyc_frame_of(own->parts, &own->header, sizeof own->header);
    for (uint64_t left = own->bytes; left; range.offset = 0) {
        struct iovec part = locate(executor, range);
        size_t bytes = PYC_MIN(part.iov_len, left);
        pyc_frame_add(&frame, part.iov_base, bytes);
        left -= bytes;
        range.block = range.block + 1 == executor->plan.size ? 0 : range.block + 1;
    }
    *(own == &executor->outgoing ? &own->endpoint->outgoing : &own->endpoint->incoming) = frame;
}

static void open_next_round(pyc_executor *executor) {
    executor->round = PYC_IDLE_ROUND;
    executor->copied_bytes = 0;
    executor->has_ended =
        !executor->schedule->make_round(&executor->plan, executor->next_round++, &executor->round);
    if (!executor->has_ended) {
        open_frame(executor, &executor->outgoing, executor->round.send);
        open_frame(executor, &executor->incoming, executor->round.receive);
    }
}

void pyc_executor_begin(pyc_executor *executor, const pyc_topology *topology, const pyc_call *call,
                        const pyc_signature *signature) {
    const pyc_team *team = executor->table->team;
    executor->call = call;
    executor->signature = signature;
    executor->plan = pyc_plan_for(call, team->rank, team->size, topology);
    executor->schedule = pyc_schedule_for(call, &executor->plan);
    executor->next_round = 0;
    executor->has_disagreed = false;
    open_next_round(executor);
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
             bytes = step->target.count * pyc_dtype_bytes(executor->call->dtype);
    if (done == bytes)
        return false;
    char *target = address_of(executor, step->target), *source = address_of(executor, step->source);
    executor->copied_bytes = target == source ? bytes : PYC_MIN(bytes, done + COPY_STEP_BYTES);
    if (target != source)
        memcpy(target + done, source + done, executor->copied_bytes - done);
    return true;
}

static void reduce(const pyc_executor *executor) {
    const pyc_reduce_step *step = &executor->round.reduce;
    if (step->target.count == 0 || !pyc_shape_of(executor->call->collective)->reduces)
        return;
    const void **sources = executor->sources;
    for (int32_t operand = 0; operand < step->received_count; operand++) {
        pyc_range range = pyc_scratch_range(
            step->received_offset + (uint64_t)operand * step->own.count, step->own.count);
        sources[operand + (operand >= step->own_position)] = address_of(executor, range);
    }
    sources[step->own_position] = address_of(executor, step->own);
    void *target = address_of(executor, step->target);
    pyc_reduce_args args = {.sources = sources,
                            .targets = &target,
                            .source_count = step->received_count + 1,
                            .target_count = 1,
                            .count = step->target.count};
    /* Between two ranks every reduction is final. */
    bool stores_partials = executor->schedule->stores_partials && executor->plan.size > 2;
    pyc_reduction reduction =
        pyc_reduction_for(executor->call, executor->plan.size, stores_partials);
    pyc_reduce(&reduction, step->stage, &args);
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

pyc_progress pyc_executor_step(pyc_executor *executor, pyc_need *need) {
    if (executor->has_ended)
        return PYC_DONE;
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
        reduce(executor);
        open_next_round(executor);
        return executor->has_ended ? PYC_DONE : PYC_MOVED;
    }
    if (is_moving)
        return PYC_MOVED;
    describe_need(executor, need);
    return PYC_BLOCKED;
}
