/* Allreduce on one host, and a large reduce among many ranks. Every element is reduced in rank
 * order, in one pass.
 *
 * Small: each rank posts its array in its slot, and reduces all the slots.
 *
 * Large: each chunk is cut into one slice per rank. A rank stages the slices of the others; reduces
 * its own slice from their buffers and writes the result back over the lines that it has just read;
 * and finishes by copying the other slices' results out of its own buffer. So a line moves between
 * two caches only, there and back. With shared arrays the reduction alone is left. */
#include "intranode/steps.h"

static pyc_progress reduce_slots(pyc_intranode_call *host) {
    pyc_segment *segment = host->segment;
    for (int32_t rank = 0; rank < segment->size; rank++)
        segment->sources[rank] = pyc_slot_of(segment, rank)->payload;
    segment->sources[segment->rank] = segment->targets[0] = host->call->data;
    pyc_intranode_reduce(host, host->bytes, 1);
    return PYC_DONE;
}

typedef struct {
    size_t start, end;
} slice;

/* Slices start on cache lines of the buffer, so that no line has two writers. */
static slice own_slice(const pyc_segment *segment, size_t chunk_bytes) {
    size_t bytes = pyc_round_up(pyc_divide_up(chunk_bytes, (size_t)segment->size), PYC_APART_BYTES);
    size_t start = PYC_MIN(bytes * (size_t)segment->rank, chunk_bytes);
    return (slice){start, PYC_MIN(start + bytes, chunk_bytes)};
}

static void copy_other_slices(const pyc_segment *segment, char *target, const char *source,
                              size_t chunk_bytes) {
    slice own = own_slice(segment, chunk_bytes);
    pyc_copy(target, source, own.start);
    pyc_copy(target + own.end, source + own.end, chunk_bytes - own.end);
}

static void stage(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    pyc_span chunk = pyc_intranode_chunk(host, host->next_staged);
    char *buffer = pyc_buffer_of(segment, segment->rank, host->next_staged);
    copy_other_slices(segment, buffer, (char *)host->call->data + chunk.offset, chunk.bytes);
    pyc_intranode_mark_staged(host);
}

static void serve(pyc_intranode_call *host) {
    pyc_segment *segment = host->segment;
    pyc_span chunk = pyc_intranode_chunk(host, host->next_served);
    slice own = own_slice(segment, chunk.bytes);
    for (int32_t rank = 0; rank < segment->size; rank++) {
        char *input = rank == segment->rank ? (char *)host->call->data + chunk.offset
                      : host->is_in_place   ? pyc_intranode_exposed_by(host, rank) + chunk.offset
                                            : pyc_buffer_of(segment, rank, host->next_served);
        segment->sources[rank] = segment->targets[rank] = input + own.start;
    }
    bool has_root = host->call->collective == PYC_COLLECTIVE_REDUCE;
    if (has_root)
        segment->targets[0] = segment->targets[host->call->root];
    pyc_intranode_reduce(host, own.end - own.start, has_root ? 1 : segment->size);
    pyc_intranode_mark_served(host);
}

static pyc_progress finish(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    pyc_span chunk = pyc_intranode_chunk(host, host->next_finished);
    const char *buffer = pyc_buffer_of(segment, segment->rank, host->next_finished);
    if (!host->is_in_place &&
        (host->call->collective != PYC_COLLECTIVE_REDUCE || host->call->root == segment->rank))
        copy_other_slices(segment, (char *)host->call->data + chunk.offset, buffer, chunk.bytes);
    return pyc_intranode_mark_finished(host);
}

static pyc_progress move_chunks(pyc_intranode_call *host) {
    if (pyc_intranode_may_serve(host))
        serve(host);
    else if (pyc_intranode_may_stage(host))
        stage(host);
    else if (pyc_intranode_may_finish(host))
        return finish(host);
    else
        return PYC_BLOCKED;
    return PYC_MOVED;
}

void pyc_intranode_prepare_all_reduce(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    if (pyc_intranode_fits_slot(host)) {
        pyc_copy(pyc_slot_of(segment, segment->rank)->payload, host->call->data, host->bytes);
        host->proceed = reduce_slots;
    } else {
        pyc_intranode_cut_into_chunks(host, segment->buffer_bytes, PYC_STAGING_OWN);
        if (!pyc_intranode_expose(host, host->call->data, host->bytes))
            stage(host);
        host->proceed = move_chunks;
    }
}
