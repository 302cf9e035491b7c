#include "coll/executor.h"

#include "schedule/shape.h"

enum { MOST_PARTS = 32 };
/* So that a step is short, and the links are served between its copies. */
#define COPY_STEP_BYTES (256 * PYC_KIB)

/* From the range's start to the end of its first piece, in bytes. */
static struct iovec locate(const pyc_executor *executor, pyc_range range) {
    const pyc_call *call = executor->call;
    size_t element_bytes = pyc_dtype_bytes(call->dtype), offset = range.offset * element_bytes;
    if (range.space == PYC_SPACE_SCRATCH)
        return (struct iovec){executor->workspace->scratch + offset, range.count * element_bytes};
    bool is_input = range.space == PYC_SPACE_INPUT;
    const pyc_part *parts = is_input ? call->input_parts : call->data_parts;
    size_t bytes = (parts ? parts[range.piece].count : call->count) * element_bytes;
    if (bytes == 0)
        return (struct iovec){0};
    char *start = parts
                      ? parts[range.piece].data
                      : (char *)(is_input ? call->input : call->data) + (size_t)range.piece * bytes;
    return (struct iovec){start + offset, bytes - offset};
}

static char *address_of(const pyc_executor *executor, pyc_range range) {
    return locate(executor, range).iov_base;
}

/* Adds the range's bytes from `skipped` on, as far as they fit. Returns the new number of parts. */
static int add_parts(const pyc_executor *executor, pyc_range range, uint64_t skipped,
                     struct iovec *parts, int part_count) {
    uint64_t left = range.count * pyc_dtype_bytes(executor->call->dtype);
    while (left && part_count < MOST_PARTS) {
        struct iovec part = locate(executor, range);
        size_t bytes = PYC_MIN(part.iov_len, left), skip = PYC_MIN(skipped, bytes);
        if (skip < bytes)
            parts[part_count++] = (struct iovec){(char *)part.iov_base + skip, bytes - skip};
        left -= bytes;
        skipped -= skip;
        range.piece = range.piece + 1 == executor->plan.size ? 0 : range.piece + 1;
        range.offset = 0;
    }
    return part_count;
}

static pyc_frame frame_for(const pyc_executor *executor, pyc_transfer transfer) {
    if (transfer.peer == PYC_NOBODY)
        return (pyc_frame){0};
    uint64_t bytes = transfer.range.count * pyc_dtype_bytes(executor->call->dtype);
    return (pyc_frame){.header = {*executor->signature, bytes},
                       .range = transfer.range,
                       .total_bytes = sizeof(pyc_frame_header) + bytes};
}

static void open_next_round(pyc_executor *executor) {
    executor->round = PYC_IDLE_ROUND;
    executor->copied_bytes = 0;
    executor->has_ended =
        !executor->schedule->make_round(&executor->plan, executor->next_round++, &executor->round);
    if (!executor->has_ended) {
        executor->outgoing = frame_for(executor, executor->round.send);
        executor->incoming = frame_for(executor, executor->round.receive);
    }
}

void pyc_executor_begin(pyc_executor *executor, const pyc_workspace *workspace,
                        const pyc_schedule *schedule, const pyc_plan *plan, const pyc_call *call,
                        const pyc_signature *signature) {
    executor->workspace = workspace;
    executor->schedule = schedule;
    executor->call = call;
    executor->signature = signature;
    executor->plan = *plan;
    executor->next_round = 0;
    executor->has_disagreed = false;
    open_next_round(executor);
}

static bool is_complete(const pyc_frame *frame) {
    return frame->done_bytes == frame->total_bytes;
}

static pyc_progress move_frame(pyc_executor *executor, pyc_frame *frame, int32_t peer) {
    const pyc_workspace *workspace = executor->workspace;
    if (is_complete(frame) || frame->is_closed)
        return PYC_BLOCKED;
    if (!frame->link && workspace->link_to(workspace->context, peer, &frame->link) != PYC_OK)
        return PYC_FAILED;
    if (!frame->link)
        return PYC_BLOCKED;

    struct iovec parts[MOST_PARTS];
    int part_count = 0;
    uint64_t done = frame->done_bytes, header_bytes = sizeof frame->header;
    if (done < header_bytes) {
        parts[part_count++] = (struct iovec){(char *)&frame->header + done, header_bytes - done};
        done = header_bytes;
    }
    part_count = add_parts(executor, frame->range, done - header_bytes, parts, part_count);

    const pyc_link_methods *methods = frame->link->methods;
    bool is_outgoing = frame == &executor->outgoing;
    ssize_t moved =
        (is_outgoing ? methods->send : methods->receive)(frame->link, parts, part_count);
    if (moved == PYC_LINK_FAILED)
        return PYC_FAILED;
    frame->is_closed = moved == PYC_LINK_CLOSED;
    if (moved <= 0)
        return PYC_BLOCKED;
    frame->done_bytes += (uint64_t)moved;
    return PYC_MOVED;
}

static bool header_is_odd(const pyc_executor *executor) {
    const pyc_frame *frame = &executor->incoming;
    return frame->done_bytes >= sizeof frame->header &&
           (!pyc_signature_equal(&frame->header.signature, executor->signature) ||
            frame->header.bytes != frame->total_bytes - sizeof frame->header);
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

static void run_fold(const pyc_executor *executor) {
    const pyc_fold_step *step = &executor->round.fold;
    if (step->target.count == 0 || !pyc_shape_of(executor->call->collective)->reduces)
        return;
    const void **sources = executor->workspace->sources;
    for (int32_t arrival = 0; arrival < step->arrivals; arrival++) {
        pyc_range range = pyc_scratch_range(
            step->arrivals_offset + (uint64_t)arrival * step->own.count, step->own.count);
        sources[arrival + (arrival >= step->own_position)] = address_of(executor, range);
    }
    sources[step->own_position] = address_of(executor, step->own);
    void *target = address_of(executor, step->target);
    pyc_fold fold = {.sources = sources,
                     .targets = &target,
                     .source_count = step->arrivals + 1,
                     .target_count = 1,
                     .count = step->target.count};
    /* Between two ranks every fold is final. */
    bool stores_partials = executor->schedule->stores_partials && executor->plan.size > 2;
    pyc_reduction reduction =
        pyc_reduction_for(executor->call, executor->plan.size, stores_partials);
    pyc_reduce(&reduction, step->stage, &fold);
}

static void describe_need(const pyc_executor *executor, pyc_need *need) {
    const pyc_frame *incoming = &executor->incoming, *outgoing = &executor->outgoing;
    int32_t from = is_complete(incoming) ? PYC_NOBODY : executor->round.receive.peer;
    int32_t to = is_complete(outgoing) ? PYC_NOBODY : executor->round.send.peer;
    bool sender_first = !incoming->is_closed && (outgoing->is_closed || from == PYC_NOBODY);
    *need = PYC_NO_NEED;
    need->peers[0] = sender_first ? to : from;
    need->peers[1] = sender_first ? from : to;
    need->peer_hung_up = incoming->is_closed || outgoing->is_closed;
    need->receiving = from == PYC_NOBODY || incoming->is_closed ? NULL : incoming->link;
    need->sending = to == PYC_NOBODY || outgoing->is_closed ? NULL : outgoing->link;
}

pyc_progress pyc_executor_step(void *task, pyc_need *need) {
    pyc_executor *executor = task;
    if (executor->has_ended)
        return PYC_DONE;

    pyc_progress sent = PYC_BLOCKED, received = PYC_BLOCKED;
    if (!executor->has_disagreed) {
        sent = move_frame(executor, &executor->outgoing, executor->round.send.peer);
        if (sent != PYC_FAILED)
            received = move_frame(executor, &executor->incoming, executor->round.receive.peer);
        if (sent == PYC_FAILED || received == PYC_FAILED)
            return PYC_FAILED;
        executor->has_disagreed = received == PYC_MOVED && header_is_odd(executor);
    }
    if (executor->has_disagreed) {
        *need = PYC_NO_NEED;
        need->peers[0] = executor->round.receive.peer;
        need->their = &executor->incoming.header.signature;
        need->their_bytes = executor->incoming.header.bytes;
        need->own_bytes = executor->incoming.total_bytes - sizeof(pyc_frame_header);
        return PYC_DISAGREED;
    }
    bool is_moving = sent == PYC_MOVED || received == PYC_MOVED;
    bool has_transferred = is_complete(&executor->outgoing) && is_complete(&executor->incoming);
    if ((has_transferred || !is_moving) && copy_some(executor))
        return PYC_MOVED;
    if (has_transferred) {
        run_fold(executor);
        open_next_round(executor);
        return executor->has_ended ? PYC_DONE : PYC_MOVED;
    }
    if (is_moving)
        return PYC_MOVED;
    describe_need(executor, need);
    return PYC_BLOCKED;
}
