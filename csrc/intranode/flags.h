/* How the ranks of a host tell each other how far they have got.
 *
 * Among many ranks, reading every flag for every chunk would cost more than the chunk. So flags are
 * gathered in two levels: neighbouring ranks, which launchers put on neighbouring cores, keep a
 * summary of theirs. Whoever raises a flag last raises the summary, so no rank has to forward
 * anything. A summary only saves reads: a rank always waits for one rank's own flag. */
#ifndef PYC_INTRANODE_FLAGS_H
#define PYC_INTRANODE_FLAGS_H

#include "base/tuning.h"
#include "intranode/call.h"

static inline pyc_region *pyc_intranode_own_region(const pyc_intranode_call *host) {
    return pyc_region_of(host->segment, host->segment->rank);
}

/* Release: whoever sees the value sees this rank's earlier writes, and may overwrite what it read.
 */
static inline void pyc_intranode_publish(pyc_intranode_call *host, _Atomic uint64_t *flag,
                                         uint64_t value) {
    atomic_store_explicit(flag, value, memory_order_release);
    pyc_eventcount_notify(&pyc_intranode_own_region(host)->eventcount);
}

/* The acquiring side of pyc_intranode_publish. */
static inline bool pyc_intranode_shows(pyc_segment *segment, const _Atomic uint64_t *flag,
                                       uint64_t value) {
    bool shows = atomic_load_explicit(flag, memory_order_acquire) >= value;
    segment->flag_reads += shows;
    return shows;
}

/* Notes what to wait for if the answer is no. */
static inline bool pyc_intranode_has_reached(pyc_intranode_call *host, int32_t rank,
                                             const _Atomic uint64_t *flag, uint64_t value) {
    if (pyc_intranode_shows(host->segment, flag, value))
        return true;
    host->awaited_rank = rank;
    host->awaited_flag = flag;
    host->awaited_value = value;
    return false;
}

static inline bool pyc_intranode_has_raised(pyc_intranode_call *host, int32_t rank,
                                            pyc_flag_kind kind, uint64_t value) {
    return pyc_intranode_has_reached(host, rank, pyc_flag_of(host->segment, rank, kind), value);
}

/* The fence in pyc_intranode_publish comes before these reads, so of two ranks that raise their
 * flags at once, one sees both. Acquiring them and releasing the summary passes on what they
 * order. */
static inline void pyc_intranode_summarise(pyc_segment *segment, pyc_flag_kind kind,
                                           uint64_t value) {
    int32_t first = segment->rank - segment->rank % PYC_RANKS_PER_SUMMARY;
    for (int32_t rank = first; rank < PYC_MIN(first + PYC_RANKS_PER_SUMMARY, segment->size);
         rank++) {
        if (rank != segment->rank &&
            !pyc_intranode_shows(segment, pyc_flag_of(segment, rank, kind), value))
            return;
    }
    _Atomic uint64_t *summary = &pyc_region_of(segment, first)->summaries[kind].value;
    for (uint64_t old = 0; old < value && !atomic_compare_exchange_weak(summary, &old, value);) {
    }
}

static inline void pyc_intranode_raise(pyc_intranode_call *host, pyc_flag_kind kind,
                                       uint64_t value) {
    pyc_segment *segment = host->segment;
    pyc_intranode_publish(host, pyc_flag_of(segment, segment->rank, kind), value);
    if (segment->size >= PYC_SUMMARY_MIN_RANKS)
        pyc_intranode_summarise(segment, kind, value);
}

static inline bool pyc_intranode_others_have_reached(pyc_intranode_call *host, pyc_flag_kind kind,
                                                     uint64_t value) {
    pyc_segment *segment = host->segment;
    pyc_flag_scan *scan = &host->scans[kind];
    if (scan->value != value)
        *scan = (pyc_flag_scan){.value = value};
    while (scan->next < segment->size) {
        int32_t rank = scan->next, first = rank - rank % PYC_RANKS_PER_SUMMARY;
        if (segment->size >= PYC_SUMMARY_MIN_RANKS &&
            pyc_intranode_shows(segment, &pyc_region_of(segment, first)->summaries[kind].value,
                                value))
            scan->next = first + PYC_RANKS_PER_SUMMARY;
        else if (rank == segment->rank || pyc_intranode_has_raised(host, rank, kind, value))
            scan->next++;
        else
            return false;
    }
    return true;
}

#endif
