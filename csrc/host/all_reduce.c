/* Allreduce on one host. Every element is folded in rank order, in one pass.
 *
 * Small: each rank posts its array in its slot, and folds all the slots.
 *
 * Large: each chunk is cut into one slice a rank. A rank stages the slices of the others; folds its
 * own slice from their buffers and writes the result back over the lines that it has just read;
 * and finishes by copying the other slices' results out of its own buffer. So a line moves between
 * two caches only, there and back. */
#include "host/steps.h"

static void reduce(const pyc_host_call *host, size_t bytes, int32_t target_count) {
    const pyc_segment *segment = host->segment;
    pyc_reduction reduction = pyc_reduction_for(host->call, segment->size, false);
    pyc_fold fold = {.sources = segment->sources,
                     .targets = segment->targets,
                     .source_count = segment->size,
                     .target_count = target_count,
                     .count = bytes / pyc_dtype_bytes(host->call->dtype)};
    pyc_reduce(&reduction, PYC_WHOLE_FOLD, &fold);
}

static pyc_progress fold_slots(pyc_host_call *host) {
    pyc_segment *segment = host->segment;
    for (int32_t rank = 0; rank < segment->size; rank++)
        segment->sources[rank] = pyc_slot_of(segment, rank)->payload;
    segment->sources[segment->rank] = segment->targets[0] = host->call->data;
    reduce(host, host->bytes, 1);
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
    pyc_best_kernels->copy(target, source, own.start);
    pyc_best_kernels->copy(target + own.end, source + own.end, chunk_bytes - own.end);
}

static void stage(pyc_host_call *host) {
    const pyc_segment *segment = host->segment;
    pyc_span chunk = pyc_host_chunk(host, host->next_staged);
    char *buffer = pyc_buffer_of(segment, segment->rank, host->next_staged);
    copy_other_slices(segment, buffer, chunk.data, chunk.bytes);
    pyc_host_mark_staged(host);
}

static bool may_serve(pyc_host_call *host) {
    if (host->next_served == host->next_staged)
        return false;
    for (int32_t rank = 0; rank < host->segment->size; rank++) {
        if (rank != host->segment->rank && !pyc_host_has_staged(host, rank, host->next_served))
            return false;
    }
    return true;
}

static void serve(pyc_host_call *host) {
    pyc_segment *segment = host->segment;
    pyc_span chunk = pyc_host_chunk(host, host->next_served);
    slice own = own_slice(segment, chunk.bytes);
    for (int32_t rank = 0; rank < segment->size; rank++) {
        bool is_own = rank == segment->rank;
        char *input = is_own ? chunk.data : pyc_buffer_of(segment, rank, host->next_served);
        segment->sources[rank] = segment->targets[rank] = input + own.start;
    }
    reduce(host, own.end - own.start, segment->size);
    pyc_host_mark_served(host);
}

static pyc_progress finish(pyc_host_call *host) {
    const pyc_segment *segment = host->segment;
    pyc_span chunk = pyc_host_chunk(host, host->next_finished);
    const char *buffer = pyc_buffer_of(segment, segment->rank, host->next_finished);
    copy_other_slices(segment, chunk.data, buffer, chunk.bytes);
    return pyc_host_mark_finished(host);
}

/* If nothing can move, the flag noted last is the oldest chunk's, which every rank will set
 * without hearing from this one again. So it is safe to sleep on that flag alone. */
static pyc_progress move_chunks(pyc_host_call *host) {
    if (may_serve(host))
        serve(host);
    else if (pyc_host_may_stage(host))
        stage(host);
    else if (host->next_finished < host->next_served &&
             pyc_host_others_have_served(host, host->next_finished))
        return finish(host);
    else
        return PYC_BLOCKED;
    return PYC_MOVED;
}

void pyc_host_prepare_all_reduce(pyc_host_call *host) {
    const pyc_segment *segment = host->segment;
    if (pyc_host_fits_slot(host)) {
        pyc_best_kernels->copy(pyc_slot_of(segment, segment->rank)->payload, host->call->data,
                               host->bytes);
        host->proceed = fold_slots;
    } else {
        pyc_host_cut_into_chunks(host, segment->buffer_bytes);
        stage(host);
        host->proceed = move_chunks;
    }
}
