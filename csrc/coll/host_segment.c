#include "coll/host_segment.h"

#include "base/memory.h"
#include "schedule/patterns.h"
#include "schedule/selection.h"

/* The segment has these for each local rank, then the sums and the results, and the staged blocks.
 */
typedef struct {
    _Alignas(PYC_APART_BYTES) pyc_eventcount eventcount;
    _Atomic int32_t cpu;
    _Alignas(PYC_APART_BYTES) _Atomic uint64_t arrivals;
    pyc_signature signatures[2];
} rank_flags;

pyc_host_segment pyc_host_segment_private(void) {
    return (pyc_host_segment){.stripe_bytes = PYC_CHUNK_BYTES, .size = 1};
}

pyc_host_segment pyc_host_segment_shared(const pyc_topology *topology, int32_t rank) {
    pyc_topology sharing = *topology;
    sharing.shares_memory = true;
    int32_t host = topology->host_of[rank];
    return (pyc_host_segment){.stripe_bytes = pyc_stripe_bytes(&sharing),
                              .ranks = topology->order + topology->host_start[host],
                              .local_rank = pyc_local_rank_of(topology, rank),
                              .size = pyc_host_size(topology, host)};
}

/* The operands of a reduction each lie a little further into a page, or they would compete for the
 * same few places in the cache. */
static size_t offset_of(const pyc_host_segment *segment, pyc_space space, int32_t block) {
    size_t sums = (size_t)segment->size * sizeof(rank_flags);
    size_t shared_bytes = PYC_SHARED_STRIPES * segment->stripe_bytes + PYC_APART_BYTES;
    size_t block_bytes = PYC_STAGED_STRIPES * segment->stripe_bytes + PYC_APART_BYTES;
    if (space == PYC_SPACE_STAGED)
        return sums + 2 * shared_bytes + (size_t)block * block_bytes;
    return (space == PYC_SPACE_SUMS) == segment->calls % 2 ? sums : sums + shared_bytes;
}

size_t pyc_host_segment_bytes(const pyc_host_segment *segment) {
    return offset_of(segment, PYC_SPACE_STAGED, segment->size > 1 ? segment->size : 0);
}

char *pyc_host_segment_space(const pyc_host_segment *segment, pyc_space space, int32_t block) {
    return segment->memory + offset_of(segment, space, block);
}

void pyc_host_segment_map(pyc_host_segment *segment, int fd) {
    int32_t own = segment->local_rank;
    size_t start = own ? offset_of(segment, PYC_SPACE_STAGED, own) : 0;
    if (pyc_shared_memory_reserve(fd, start, offset_of(segment, PYC_SPACE_STAGED, own + 1) - start))
        segment->memory = pyc_shared_memory_map(fd, pyc_host_segment_bytes(segment));
}

void pyc_host_segment_unmap(pyc_host_segment *segment) {
    pyc_memory_unmap(segment->memory, pyc_host_segment_bytes(segment));
    segment->memory = NULL;
}

static rank_flags *flags_of(const pyc_host_segment *segment, int32_t local_rank) {
    return (rank_flags *)segment->memory + local_rank;
}

void pyc_host_segment_arrive(pyc_host_segment *segment, const pyc_signature *signature) {
    if (segment->size == 1)
        return;
    rank_flags *own = flags_of(segment, segment->local_rank);
    if (signature)
        own->signatures[segment->calls % 2] = *signature;
    segment->met = 0;
    /* Release: whoever sees the count sees this rank's earlier writes, and may overwrite what it
     * has read. */
    atomic_store_explicit(&own->arrivals, ++segment->arrivals, memory_order_release);
    pyc_eventcount_notify(&own->eventcount);
}

pyc_progress pyc_host_segment_meet(pyc_host_segment *segment, const pyc_signature *signature,
                                   pyc_need *need) {
    for (; segment->size > 1 && segment->met < segment->size; segment->met++) {
        rank_flags *theirs = flags_of(segment, segment->met);
        const pyc_signature *posted = &theirs->signatures[segment->calls % 2];
        bool has_arrived =
            atomic_load_explicit(&theirs->arrivals, memory_order_acquire) >= segment->arrivals;
        if (has_arrived && (!signature || pyc_signature_equal(posted, signature)))
            continue;
        *need = PYC_NO_NEED;
        need->peers[0] = segment->ranks[segment->met];
        if (has_arrived) {
            need->their = posted;
            return PYC_DISAGREED;
        }
        need->is_imminent = true;
        need->eventcount = &theirs->eventcount;
        need->flag = &theirs->arrivals;
        need->flag_value = segment->arrivals;
        need->cpus = (pyc_cpu_hints){&flags_of(segment, segment->local_rank)->cpu, &theirs->cpu};
        return PYC_BLOCKED;
    }
    return PYC_DONE;
}
