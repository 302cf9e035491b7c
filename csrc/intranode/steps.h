/* What the one-host collectives are made of. */
#ifndef PYC_INTRANODE_STEPS_H
#define PYC_INTRANODE_STEPS_H

#include "base/tuning.h"
#include "intranode/flags.h"
#include "schedule/shape.h"

/* Each readies what must be in place before the signature is posted, and sets `proceed`. */
void pyc_intranode_prepare_all_reduce(pyc_intranode_call *host);
void pyc_intranode_prepare_broadcast(pyc_intranode_call *host);
void pyc_intranode_prepare_blocks(pyc_intranode_call *host);
void pyc_intranode_prepare_scan(pyc_intranode_call *host);
void pyc_intranode_prepare_exchange(pyc_intranode_call *host);
/* Of an exchange: fills the time in which the rank would wait. False if nothing was left. */
bool pyc_intranode_keep_own_block(pyc_intranode_call *host);

static inline bool pyc_intranode_fits_slot(const pyc_intranode_call *host) {
    return host->bytes <= host->segment->payload_bytes;
}

static inline void pyc_intranode_join_run(const pyc_intranode_call *host, pyc_staging staging) {
    pyc_segment *segment = host->segment;
    if (segment->staging != staging) {
        segment->staging = staging;
        segment->run_first_chunk = segment->chunks;
        segment->run_first_giver = pyc_only_receives(host->call, 0);
        segment->run_calls = 0;
    }
    segment->run_calls++;
}

/* For a call in which no rank reads what it has staged itself. */
static inline pyc_staging pyc_intranode_staging_of(const pyc_intranode_call *host) {
    bool is_one_way = host->segment->size == 2 && pyc_shape_of(host->call->collective)->has_root;
    return is_one_way ? PYC_STAGING_ONE_WAY : PYC_STAGING_OWN;
}

/* Where that rank stages in such a call. */
static inline char *pyc_intranode_buffers_of(const pyc_segment *segment, int32_t giver) {
    return pyc_buffer_of(
        segment, segment->staging == PYC_STAGING_ONE_WAY ? segment->run_first_giver : giver, 0);
}

static inline void pyc_intranode_cut_into_chunks(pyc_intranode_call *host, size_t chunk_bytes,
                                                 pyc_staging staging) {
    pyc_segment *segment = host->segment;
    pyc_intranode_join_run(host, staging);
    host->chunk_bytes = chunk_bytes;
    host->most_staged = PYC_STAGING_BUFFERS;
    host->scans[PYC_STAGED].value = host->scans[PYC_SERVED].value = 0;
    host->next_staged = host->next_served = host->next_finished = segment->chunks;
    host->end_chunk = segment->chunks += pyc_divide_up(host->bytes, chunk_bytes);
}

static inline void pyc_intranode_expect_output(pyc_intranode_call *host, size_t bytes) {
    if (bytes >= PYC_NON_TEMPORAL_MIN_BYTES)
        host->copy_out = pyc_copy_to_memory;
}

static inline void pyc_intranode_copy_in(const pyc_intranode_call *host, void *buffer,
                                         const void *source, size_t bytes) {
    pyc_stage(&host->segment->stagers[host->segment->staging], buffer, source, bytes);
}

static inline pyc_preface *pyc_intranode_preface_of(const pyc_intranode_call *host, int32_t rank) {
    return (pyc_preface *)pyc_slot_of(host->segment, rank)->payload;
}

/* Says in the slot whether that range is of a shared array. If not, the caller stages the first
 * chunk at once. */
static inline bool pyc_intranode_expose(pyc_intranode_call *host, const void *data, size_t bytes) {
    pyc_shared_array *array = host->exposed = pyc_shared_array_find(host->segment, data, bytes);
    host->exposed_bytes = bytes;
    *pyc_intranode_preface_of(host, host->segment->rank) =
        array ? (pyc_preface){.array_id = array->id,
                              .offset = (uint64_t)((const char *)data - array->own)}
              : (pyc_preface){0};
    return array != NULL;
}

static inline char *pyc_intranode_exposed_by(const pyc_intranode_call *host, int32_t rank) {
    return host->exposed->mapping + (size_t)rank * host->exposed->stride +
           pyc_intranode_preface_of(host, rank)->offset;
}

typedef struct {
    size_t offset, bytes;
} pyc_span;

/* The part of a block that a chunk covers. The end goes first: programs write and read arrays from
 * the start, so the end is in the cache now, and the start will be wanted next. */
static inline pyc_span pyc_intranode_chunk(const pyc_intranode_call *host, uint64_t chunk) {
    size_t offset = (host->end_chunk - 1 - chunk) * host->chunk_bytes;
    return (pyc_span){offset, PYC_MIN(host->chunk_bytes, host->bytes - offset)};
}

/* Of the segment's `sources`, into the first of its `targets`. */
static inline void pyc_intranode_reduce(const pyc_intranode_call *host, size_t bytes,
                                        int32_t target_count) {
    const pyc_segment *segment = host->segment;
    pyc_reduction reduction = pyc_reduction_for(host->call, segment->size, false);
    pyc_reduce_args args = {.sources = segment->sources,
                            .targets = segment->targets,
                            .source_count = segment->size,
                            .target_count = target_count,
                            .second_is_distant = segment->rank == 0,
                            .count = bytes / pyc_dtype_bytes(host->call->dtype)};
    pyc_reduce(&reduction, PYC_WHOLE_REDUCTION, &args);
}

/* A rank that exposes nothing has staged its first chunk before its signature, which vouches for
 * it. */
static inline bool pyc_intranode_has_staged(pyc_intranode_call *host, int32_t rank,
                                            uint64_t chunk) {
    return host->is_in_place ||
           (chunk == host->first_chunk && !pyc_intranode_preface_of(host, rank)->array_id) ||
           pyc_intranode_has_raised(host, rank, PYC_STAGED, chunk + 1);
}

static inline bool pyc_intranode_may_serve(pyc_intranode_call *host) {
    if (host->next_served == host->next_staged)
        return false;
    if (!host->is_in_place && host->next_served != host->first_chunk)
        return pyc_intranode_others_have_reached(host, PYC_STAGED, host->next_served + 1);
    for (int32_t rank = 0; rank < host->segment->size; rank++) {
        if (rank != host->segment->rank && !pyc_intranode_has_staged(host, rank, host->next_served))
            return false;
    }
    return true;
}

static inline bool pyc_intranode_others_have_served(pyc_intranode_call *host, uint64_t chunk) {
    return pyc_intranode_others_have_reached(host, PYC_SERVED, chunk + 1);
}

/* For a rank that only gives, and has staged all. Its next call waits for the readers instead. */
static inline pyc_progress pyc_intranode_leave_unread(const pyc_intranode_call *host) {
    pyc_segment *segment = host->segment;
    bool is_root = segment->rank == host->call->root;
    segment->next_reader = is_root ? 0 : host->call->root;
    segment->end_reader = is_root ? segment->size : host->call->root + 1;
    return PYC_DONE;
}

static inline void pyc_intranode_mark_staged(pyc_intranode_call *host) {
    if (host->next_staged++ != host->first_chunk || host->exposed)
        pyc_intranode_raise(host, PYC_STAGED, host->next_staged);
}

static inline void pyc_intranode_mark_served(pyc_intranode_call *host) {
    pyc_intranode_raise(host, PYC_SERVED, ++host->next_served);
}

static inline bool pyc_intranode_may_stage(const pyc_intranode_call *host) {
    return host->next_staged < host->end_chunk &&
           host->next_staged < host->next_finished + host->most_staged;
}

/* Ask this last. If nothing can move, the flag noted last is then the oldest chunk's, which every
 * rank will set without hearing from this one again. So it is safe to sleep on that flag alone. */
static inline bool pyc_intranode_may_finish(pyc_intranode_call *host) {
    return host->next_finished < host->next_served &&
           pyc_intranode_others_have_served(host, host->next_finished);
}

/* The last step of a call in place. What was read from a rank that has revoked may be anything, so
 * this waits for its error. */
static inline pyc_progress pyc_intranode_check_revocations(pyc_intranode_call *host) {
    atomic_thread_fence(memory_order_acquire); /* after the reads of the arrays */
    for (int32_t rank = 0; rank < host->segment->size; rank++) {
        if (pyc_region_of(host->segment, rank)->has_revoked &&
            !pyc_intranode_has_raised(host, rank, PYC_SERVED, UINT64_MAX))
            return PYC_BLOCKED;
    }
    return PYC_DONE;
}

static inline pyc_progress pyc_intranode_mark_finished(pyc_intranode_call *host) {
    if (++host->next_finished < host->end_chunk)
        return PYC_MOVED;
    if (!host->is_in_place)
        return PYC_DONE;
    host->proceed = pyc_intranode_check_revocations;
    return pyc_intranode_check_revocations(host);
}

#endif
