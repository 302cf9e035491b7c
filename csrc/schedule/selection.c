#include "schedule/selection.h"

/* The segment and the limit for a pair measured best on loopback TCP. The other two are estimates.
 */
#define SEGMENT_BYTES (512 * PYC_KIB)
#define PAIR_DOUBLING_MAX_BYTES (256 * PYC_KIB)
#define DOUBLING_MAX_BYTES (64 * PYC_KIB)
#define TREE_MAX_BYTES (256 * PYC_KIB)

static const char *const ALGORITHM_NAMES[PYC_ALGORITHM_COUNT] = {
    [PYC_ALGORITHM_AUTO] = "auto",
    [PYC_ALGORITHM_RING] = "ring",
    [PYC_ALGORITHM_RECURSIVE_DOUBLING] = "recursive_doubling",
    [PYC_ALGORITHM_DIRECT] = "direct",
    [PYC_ALGORITHM_ORDERED] = "ordered",
    [PYC_ALGORITHM_TREE] = "tree",
};

static const pyc_schedule *choose_all_reduce(const pyc_call *call, int32_t size, uint64_t bytes) {
    if (pyc_dtype_is_half(call->dtype) && size > 2)
        return &pyc_all_reduce_direct; /* the others would round at each hop */
    uint64_t limit = size == 2 ? PAIR_DOUBLING_MAX_BYTES : DOUBLING_MAX_BYTES;
    return bytes <= limit ? &pyc_all_reduce_recursive_doubling : &pyc_all_reduce_ring;
}

static const pyc_schedule *choose_broadcast(const pyc_call *call, int32_t size, uint64_t bytes) {
    (void)call;
    return bytes <= TREE_MAX_BYTES || size == 2 ? &pyc_broadcast_tree : &pyc_broadcast_ring;
}

static const struct {
    const char *name;
    /* Where there is none, "auto" has one schedule, which is listed with the others. */
    const pyc_schedule *(*choose)(const pyc_call *call, int32_t size, uint64_t bytes);
    const pyc_schedule *schedules[PYC_ALGORITHM_COUNT];
} COLLECTIVES[PYC_COLLECTIVE_COUNT] = {
    [PYC_COLLECTIVE_ALL_REDUCE] = {"all_reduce",
                                   choose_all_reduce,
                                   {
                                       [PYC_ALGORITHM_RING] = &pyc_all_reduce_ring,
                                       [PYC_ALGORITHM_RECURSIVE_DOUBLING] =
                                           &pyc_all_reduce_recursive_doubling,
                                       [PYC_ALGORITHM_DIRECT] = &pyc_all_reduce_direct,
                                       [PYC_ALGORITHM_ORDERED] = &pyc_all_reduce_direct,
                                   }},
    [PYC_COLLECTIVE_BROADCAST] = {"broadcast",
                                  choose_broadcast,
                                  {
                                      [PYC_ALGORITHM_RING] = &pyc_broadcast_ring,
                                      [PYC_ALGORITHM_TREE] = &pyc_broadcast_tree,
                                  }},
    [PYC_COLLECTIVE_BARRIER] = {"barrier",
                                NULL,
                                {[PYC_ALGORITHM_AUTO] = &pyc_barrier_dissemination}},
};

const char *pyc_algorithm_name(pyc_algorithm algorithm) {
    return (unsigned)algorithm < PYC_ALGORITHM_COUNT ? ALGORITHM_NAMES[algorithm] : "unknown";
}

const char *pyc_collective_name(pyc_collective collective) {
    return (unsigned)collective < PYC_COLLECTIVE_COUNT ? COLLECTIVES[collective].name : "unknown";
}

bool pyc_collective_has_algorithm(pyc_collective collective, pyc_algorithm algorithm) {
    if ((unsigned)collective >= PYC_COLLECTIVE_COUNT || (unsigned)algorithm >= PYC_ALGORITHM_COUNT)
        return false;
    return algorithm == PYC_ALGORITHM_AUTO || COLLECTIVES[collective].schedules[algorithm];
}

pyc_plan pyc_plan_for(const pyc_call *call, int32_t rank, int32_t size) {
    size_t element_bytes = pyc_dtype_bytes(call->dtype);
    return (pyc_plan){.rank = rank,
                      .size = size,
                      .root = call->root,
                      .count = call->count,
                      .segment_count = SEGMENT_BYTES / element_bytes,
                      .scratch_count = PYC_SCRATCH_BYTES / element_bytes};
}

const pyc_schedule *pyc_schedule_for(const pyc_call *call, int32_t size) {
    if (size == 1)
        return &pyc_alone;
    const pyc_schedule *named = COLLECTIVES[call->collective].schedules[call->algorithm];
    uint64_t bytes = call->count * pyc_dtype_bytes(call->dtype);
    return named ? named : COLLECTIVES[call->collective].choose(call, size, bytes);
}
