/* What the one-host collectives are made of. */
#ifndef PYC_HOST_STEPS_H
#define PYC_HOST_STEPS_H

#include "host/host_call.h"

/* Each readies what must be in place before the signature is posted, and sets `proceed`. */
void pyc_host_prepare_all_reduce(pyc_host_call *host);
void pyc_host_prepare_broadcast(pyc_host_call *host);

static inline bool pyc_host_fits_slot(const pyc_host_call *host) {
    return host->bytes <= host->segment->payload_bytes;
}

static inline void pyc_host_cut_into_chunks(pyc_host_call *host, size_t chunk_bytes) {
    pyc_segment *segment = host->segment;
    host->chunk_bytes = chunk_bytes;
    host->first_chunk = segment->chunks;
    host->next_staged = host->next_served = host->next_finished = segment->chunks;
    host->end_chunk = segment->chunks += pyc_divide_up(host->bytes, chunk_bytes);
}

typedef struct {
    char *data;
    size_t bytes;
} pyc_span;

/* The part of the caller's array that a chunk covers. */
static inline pyc_span pyc_host_chunk(const pyc_host_call *host, uint64_t chunk) {
    size_t offset = (chunk - host->first_chunk) * host->chunk_bytes;
    return (pyc_span){(char *)host->call->data + offset,
                      PYC_MIN(host->chunk_bytes, host->bytes - offset)};
}

static inline pyc_region *pyc_host_own_region(const pyc_host_call *host) {
    return pyc_region_of(host->segment, host->segment->rank);
}

/* Release: whoever sees the value sees this rank's earlier writes, and may overwrite what it read.
 */
static inline void pyc_host_publish(pyc_host_call *host, _Atomic uint64_t *flag, uint64_t value) {
    atomic_store_explicit(flag, value, memory_order_release);
    pyc_bell_ring(&pyc_host_own_region(host)->bell);
}

/* The acquiring side of pyc_host_publish. Notes what to wait for if the answer is no. */
static inline bool pyc_host_has_reached(pyc_host_call *host, int32_t rank,
                                        const _Atomic uint64_t *flag, uint64_t value) {
    if (atomic_load_explicit(flag, memory_order_acquire) >= value)
        return true;
    host->awaited_rank = rank;
    host->awaited_flag = flag;
    host->awaited_value = value;
    return false;
}

/* The first chunk is staged before the signature is posted, so the meeting has vouched for it. */
static inline bool pyc_host_has_staged(pyc_host_call *host, int32_t rank, uint64_t chunk) {
    return chunk == host->first_chunk ||
           pyc_host_has_reached(host, rank, &pyc_region_of(host->segment, rank)->staged, chunk + 1);
}

static inline bool pyc_host_others_have_served(pyc_host_call *host, uint64_t chunk) {
    const pyc_segment *segment = host->segment;
    for (int32_t rank = 0; rank < segment->size; rank++) {
        if (rank != segment->rank &&
            !pyc_host_has_reached(host, rank, &pyc_region_of(segment, rank)->served, chunk + 1))
            return false;
    }
    return true;
}

static inline void pyc_host_mark_staged(pyc_host_call *host) {
    if (host->next_staged++ != host->first_chunk)
        pyc_host_publish(host, &pyc_host_own_region(host)->staged, host->next_staged);
}

static inline void pyc_host_mark_served(pyc_host_call *host) {
    pyc_host_publish(host, &pyc_host_own_region(host)->served, ++host->next_served);
}

static inline bool pyc_host_may_stage(const pyc_host_call *host) {
    return host->next_staged < host->end_chunk &&
           host->next_staged < host->next_finished + PYC_STAGING_BUFFERS;
}

static inline pyc_progress pyc_host_mark_finished(pyc_host_call *host) {
    return ++host->next_finished == host->end_chunk ? PYC_DONE : PYC_MOVED;
}

#endif
