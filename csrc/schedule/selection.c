#include "schedule/selection.h"

#include "base/tuning.h"
#include "schedule/shape.h"

static const char *const ALGORITHM_NAMES[PYC_ALGORITHM_COUNT] = {
    [PYC_ALGORITHM_AUTO] = "auto",
    [PYC_ALGORITHM_RING] = "ring",
    [PYC_ALGORITHM_RECURSIVE_DOUBLING] = "recursive_doubling",
    [PYC_ALGORITHM_DIRECT] = "direct",
    [PYC_ALGORITHM_ORDERED] = "ordered",
    [PYC_ALGORITHM_TREE] = "tree",
    [PYC_ALGORITHM_BRUCK] = "bruck",
    [PYC_ALGORITHM_HIERARCHICAL] = "hierarchical",
};

static uint64_t bytes_of(const pyc_call *call, uint64_t count) {
    return count * pyc_dtype_bytes(call->dtype);
}

/* Every algorithm but the direct one would round a half type at each hop. */
static bool needs_single_reduction(const pyc_call *call, const pyc_plan *plan) {
    return pyc_dtype_is_half(call->dtype) && plan->size > 2;
}

static pyc_algorithm choose_all_reduce(const pyc_call *call, const pyc_plan *plan) {
    int32_t hosts = plan->topology->host_count;
    if (needs_single_reduction(call, plan))
        return PYC_ALGORITHM_DIRECT;
    if (hosts > 1 && hosts < plan->size)
        return PYC_ALGORITHM_HIERARCHICAL;
    uint64_t limit = plan->size == 2 ? PYC_PAIR_DOUBLING_MAX_BYTES : PYC_DOUBLING_MAX_BYTES;
    return bytes_of(call, plan->count) <= limit ? PYC_ALGORITHM_RECURSIVE_DOUBLING
                                                : PYC_ALGORITHM_RING;
}

static pyc_algorithm choose_tree_or_ring(const pyc_call *call, const pyc_plan *plan) {
    bool is_small = bytes_of(call, plan->count) <= PYC_TREE_MAX_BYTES;
    return is_small || plan->size == 2 ? PYC_ALGORITHM_TREE : PYC_ALGORITHM_RING;
}

static pyc_algorithm choose_reduce(const pyc_call *call, const pyc_plan *plan) {
    return needs_single_reduction(call, plan) ? PYC_ALGORITHM_DIRECT
                                              : choose_tree_or_ring(call, plan);
}

static pyc_algorithm choose_all_gather(const pyc_call *call, const pyc_plan *plan) {
    bool is_small = bytes_of(call, plan->total_count) <= PYC_BRUCK_MAX_BYTES;
    return is_small ? PYC_ALGORITHM_BRUCK : PYC_ALGORITHM_RING;
}

/* The two take the same rounds, and the ring needs fewer links. */
static pyc_algorithm choose_reduce_scatter(const pyc_call *call, const pyc_plan *plan) {
    return needs_single_reduction(call, plan) ? PYC_ALGORITHM_DIRECT : PYC_ALGORITHM_RING;
}

typedef struct {
    const char *name;
    const pyc_schedule *alone;
    /* Where there is none, "auto" has one schedule, which is listed with the others. */
    pyc_algorithm (*choose)(const pyc_call *call, const pyc_plan *plan);
    const pyc_schedule *schedules[PYC_ALGORITHM_COUNT];
} collective_entry;

static const collective_entry COLLECTIVES[PYC_COLLECTIVE_COUNT] = {
    [PYC_COLLECTIVE_ALL_REDUCE] =
        {
            .name = "all_reduce",
            .alone = &pyc_alone_reduce,
            .choose = choose_all_reduce,
            .schedules = {[PYC_ALGORITHM_RING] = &pyc_all_reduce_ring,
                          [PYC_ALGORITHM_RECURSIVE_DOUBLING] = &pyc_all_reduce_recursive_doubling,
                          [PYC_ALGORITHM_DIRECT] = &pyc_all_reduce_direct,
                          [PYC_ALGORITHM_ORDERED] = &pyc_all_reduce_direct,
                          [PYC_ALGORITHM_HIERARCHICAL] = &pyc_all_reduce_hierarchical_ring},
        },
    [PYC_COLLECTIVE_BROADCAST] =
        {
            .name = "broadcast",
            .alone = &pyc_alone_idle,
            .choose = choose_tree_or_ring,
            .schedules = {[PYC_ALGORITHM_RING] = &pyc_broadcast_ring,
                          [PYC_ALGORITHM_TREE] = &pyc_broadcast_tree},
        },
    [PYC_COLLECTIVE_BARRIER] =
        {
            .name = "barrier",
            .alone = &pyc_alone_idle,
            .schedules = {[PYC_ALGORITHM_AUTO] = &pyc_barrier_dissemination},
        },
    [PYC_COLLECTIVE_REDUCE] =
        {
            .name = "reduce",
            .alone = &pyc_alone_reduce,
            .choose = choose_reduce,
            .schedules = {[PYC_ALGORITHM_RING] = &pyc_reduce_ring,
                          [PYC_ALGORITHM_DIRECT] = &pyc_reduce_direct,
                          [PYC_ALGORITHM_ORDERED] = &pyc_reduce_direct,
                          [PYC_ALGORITHM_TREE] = &pyc_reduce_tree},
        },
    [PYC_COLLECTIVE_ALL_GATHER] =
        {
            .name = "all_gather",
            .alone = &pyc_alone_copy,
            .choose = choose_all_gather,
            .schedules = {[PYC_ALGORITHM_RING] = &pyc_all_gather_ring,
                          [PYC_ALGORITHM_BRUCK] = &pyc_all_gather_bruck},
        },
    [PYC_COLLECTIVE_GATHER] =
        {
            .name = "gather",
            .alone = &pyc_alone_copy,
            .schedules = {[PYC_ALGORITHM_AUTO] = &pyc_gather_direct,
                          [PYC_ALGORITHM_DIRECT] = &pyc_gather_direct},
        },
    [PYC_COLLECTIVE_SCATTER] =
        {
            .name = "scatter",
            .alone = &pyc_alone_copy,
            .schedules = {[PYC_ALGORITHM_AUTO] = &pyc_scatter_direct,
                          [PYC_ALGORITHM_DIRECT] = &pyc_scatter_direct},
        },
    [PYC_COLLECTIVE_REDUCE_SCATTER] =
        {
            .name = "reduce_scatter",
            .alone = &pyc_alone_reduce_input,
            .choose = choose_reduce_scatter,
            .schedules = {[PYC_ALGORITHM_RING] = &pyc_reduce_scatter_ring,
                          [PYC_ALGORITHM_DIRECT] = &pyc_reduce_scatter_direct,
                          [PYC_ALGORITHM_ORDERED] = &pyc_reduce_scatter_direct},
        },
    [PYC_COLLECTIVE_ALL_TO_ALL] =
        {
            .name = "all_to_all",
            .alone = &pyc_alone_copy,
            .schedules = {[PYC_ALGORITHM_AUTO] = &pyc_all_to_all_direct,
                          [PYC_ALGORITHM_DIRECT] = &pyc_all_to_all_direct},
        },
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

static void measure_blocks(pyc_plan *plan, const pyc_part *parts) {
    if (!parts) {
        plan->total_count = plan->count * (uint64_t)plan->size;
        plan->largest_count = plan->count;
        return;
    }
    for (int32_t rank = 0; rank < plan->size; rank++) {
        plan->total_count += parts[rank].count;
        plan->largest_count = PYC_MAX(plan->largest_count, parts[rank].count);
    }
}

pyc_plan pyc_plan_for(const pyc_call *call, int32_t rank, int32_t size,
                      const pyc_topology *topology) {
    size_t element_bytes = pyc_dtype_bytes(call->dtype);
    pyc_plan plan = {.rank = rank,
                     .size = size,
                     .root = pyc_shape_of(call->collective)->has_root ? call->root : 0,
                     .topology = topology,
                     .count = call->count,
                     .input_parts = call->input_parts,
                     .data_parts = call->data_parts,
                     .chunk_count = PYC_CHUNK_BYTES / element_bytes,
                     .scratch_count = PYC_SCRATCH_BYTES / element_bytes};
    if (call->collective == PYC_COLLECTIVE_ALL_GATHER)
        measure_blocks(&plan, call->data_parts);
    else if (call->collective == PYC_COLLECTIVE_REDUCE_SCATTER)
        measure_blocks(&plan, call->input_parts);
    return plan;
}

const pyc_schedule *pyc_schedule_for(const pyc_call *call, const pyc_plan *plan) {
    const collective_entry *entry = &COLLECTIVES[call->collective];
    if (plan->size == 1)
        return entry->alone;
    pyc_algorithm algorithm = call->algorithm;
    if (!entry->schedules[algorithm])
        algorithm = entry->choose(call, plan);
    if (algorithm == PYC_ALGORITHM_HIERARCHICAL &&
        bytes_of(call, plan->count) <= PYC_HIERARCHICAL_DOUBLING_MAX_BYTES)
        return &pyc_all_reduce_hierarchical_doubling;
    return entry->schedules[algorithm];
}
