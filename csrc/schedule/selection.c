#include "schedule/selection.h"

#include "schedule/cost.h"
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

enum { MOST_CANDIDATES = 8 };

typedef struct {
    const char *name;
    const pyc_schedule *alone;
    pyc_candidate candidates[MOST_CANDIDATES + 1]; /* of equal costs, the first is chosen */
} collective_entry;

#define BY(algorithm, schedule) {PYC_ALGORITHM_##algorithm, &pyc_##schedule}

static const collective_entry COLLECTIVES[PYC_COLLECTIVE_COUNT] = {
    [PYC_COLLECTIVE_ALL_REDUCE] = {"all_reduce",
                                   &pyc_alone_reduce,
                                   {BY(RECURSIVE_DOUBLING, all_reduce_recursive_doubling),
                                    BY(RING, all_reduce_ring),
                                    BY(HIERARCHICAL, all_reduce_hierarchical_doubling),
                                    BY(HIERARCHICAL, all_reduce_hierarchical_halving),
                                    BY(HIERARCHICAL, all_reduce_hierarchical_ring),
                                    BY(DIRECT, all_reduce_direct), BY(ORDERED, all_reduce_direct)}},
    [PYC_COLLECTIVE_BROADCAST] = {"broadcast",
                                  &pyc_alone_idle,
                                  {BY(TREE, broadcast_tree), BY(RING, broadcast_ring),
                                   BY(HIERARCHICAL, broadcast_hierarchical_chain)}},
    [PYC_COLLECTIVE_BARRIER] = {"barrier", &pyc_alone_idle, {BY(AUTO, barrier_dissemination)}},
    [PYC_COLLECTIVE_REDUCE] = {"reduce",
                               &pyc_alone_reduce,
                               {BY(TREE, reduce_tree), BY(RING, reduce_ring),
                                BY(HIERARCHICAL, reduce_hierarchical_tree),
                                BY(HIERARCHICAL, reduce_hierarchical_chain),
                                BY(DIRECT, reduce_direct), BY(ORDERED, reduce_direct)}},
    [PYC_COLLECTIVE_ALL_GATHER] = {"all_gather",
                                   &pyc_alone_copy,
                                   {BY(BRUCK, all_gather_bruck), BY(RING, all_gather_ring),
                                    BY(HIERARCHICAL, all_gather_hierarchical)}},
    [PYC_COLLECTIVE_GATHER] = {"gather",
                               &pyc_alone_copy,
                               {BY(DIRECT, gather_direct), BY(TREE, gather_tree)}},
    [PYC_COLLECTIVE_SCATTER] = {"scatter",
                                &pyc_alone_copy,
                                {BY(DIRECT, scatter_direct), BY(TREE, scatter_tree)}},
    [PYC_COLLECTIVE_REDUCE_SCATTER] = {"reduce_scatter",
                                       &pyc_alone_reduce_input,
                                       {BY(RING, reduce_scatter_ring),
                                        BY(HIERARCHICAL, reduce_scatter_hierarchical),
                                        BY(DIRECT, reduce_scatter_direct),
                                        BY(ORDERED, reduce_scatter_direct)}},
    [PYC_COLLECTIVE_ALL_TO_ALL] = {"all_to_all",
                                   &pyc_alone_copy,
                                   {BY(DIRECT, all_to_all_direct), BY(BRUCK, all_to_all_bruck)}},
    [PYC_COLLECTIVE_SCAN] = {"scan",
                             &pyc_alone_reduce_input,
                             {BY(RECURSIVE_DOUBLING, scan_recursive_doubling),
                              BY(DIRECT, scan_direct), BY(ORDERED, scan_direct)}},
    [PYC_COLLECTIVE_EXSCAN] = {"exscan",
                               &pyc_alone_idle,
                               {BY(RECURSIVE_DOUBLING, exscan_recursive_doubling),
                                BY(DIRECT, exscan_direct), BY(ORDERED, exscan_direct)}},
};

const pyc_candidate *pyc_candidates_of(pyc_collective collective) {
    return COLLECTIVES[collective].candidates;
}

const char *pyc_algorithm_name(pyc_algorithm algorithm) {
    return (unsigned)algorithm < PYC_ALGORITHM_COUNT ? ALGORITHM_NAMES[algorithm] : "unknown";
}

const char *pyc_collective_name(pyc_collective collective) {
    return (unsigned)collective < PYC_COLLECTIVE_COUNT ? COLLECTIVES[collective].name : "unknown";
}

bool pyc_collective_has_algorithm(pyc_collective collective, pyc_algorithm algorithm) {
    if ((unsigned)collective >= PYC_COLLECTIVE_COUNT || (unsigned)algorithm >= PYC_ALGORITHM_COUNT)
        return false;
    const pyc_candidate *each = pyc_candidates_of(collective);
    while (each->schedule && each->algorithm != algorithm)
        each++;
    return algorithm == PYC_ALGORITHM_AUTO || each->schedule;
}

static void measure_blocks(pyc_plan *plan, const pyc_part *parts) {
    plan->total_count = parts ? 0 : plan->count * (uint64_t)plan->size;
    plan->largest_count = parts ? 0 : plan->count;
    for (int32_t rank = 0; parts && rank < plan->size; rank++) {
        plan->total_count += parts[rank].count;
        plan->largest_count = PYC_MAX(plan->largest_count, parts[rank].count);
    }
}

static uint64_t most_lanes(const pyc_topology *topology) {
    int32_t ranks = pyc_topology_has_segments(topology) ? topology->lanes : 1;
    return (uint64_t)PYC_MAX(ranks / PYC_RANKS_A_LANE, 1);
}

size_t pyc_stripe_bytes(const pyc_topology *topology) {
    return PYC_MIN(most_lanes(topology) * PYC_CHUNK_BYTES, PYC_STRIPE_MAX_BYTES);
}

pyc_plan pyc_plan_for(const pyc_call *call, int32_t rank, int32_t size,
                      const pyc_topology *topology) {
    const pyc_shape *shape = pyc_shape_of(call->collective);
    bool has_wide_sums = shape->reduces && pyc_dtype_is_half(call->dtype);
    /* Every size is a power of two, and a shift is far quicker than a division. */
    int shift = __builtin_ctzll(pyc_dtype_bytes(call->dtype)), sum_shift = shift + has_wide_sums;
    uint64_t slot_bytes = PYC_MIN(PYC_SLOT_HEADER_BYTES + PYC_SLOT_BLOCK_BYTES,
                                  PYC_SCRATCH_BYTES / 2 / (uint64_t)size);
    pyc_plan plan = {.rank = rank,
                     .size = size,
                     .root = shape->has_root ? call->root : 0,
                     .topology = topology,
                     .count = call->count,
                     .input_parts = call->input_parts,
                     .data_parts = call->data_parts,
                     .total_count = call->count,
                     .largest_count = call->count,
                     .chunk_count = PYC_CHUNK_BYTES >> shift,
                     .scratch_count = PYC_SCRATCH_BYTES >> shift,
                     .element_bytes = pyc_dtype_bytes(call->dtype),
                     .has_wide_sums = has_wide_sums,
                     .most_lanes = most_lanes(topology),
                     .least_lane_count = PYC_LANE_MIN_BYTES >> sum_shift,
                     .lane_count = PYC_CHUNK_BYTES >> sum_shift,
                     .stripe_count = pyc_stripe_bytes(topology) >> sum_shift,
                     .slot_count = slot_bytes >> shift,
                     .slot_header_count = PYC_SLOT_HEADER_BYTES >> shift};
    if (call->collective == PYC_COLLECTIVE_ALL_GATHER)
        measure_blocks(&plan, call->data_parts);
    else if (call->collective == PYC_COLLECTIVE_REDUCE_SCATTER)
        measure_blocks(&plan, call->input_parts);
    return plan;
}

bool pyc_schedule_rounds_once(const pyc_schedule *schedule, const pyc_plan *plan) {
    /* Between two ranks every reduction is final. */
    return !plan->has_wide_sums || !schedule->stores_partials || schedule->is_hierarchical ||
           plan->size == 2;
}

/* The cheapest schedule of that algorithm that fits the call, or NULL. */
static const pyc_schedule *choose(pyc_collective collective, pyc_algorithm algorithm,
                                  pyc_plan *plan) {
    bool is_auto = algorithm == PYC_ALGORITHM_AUTO;
    bool must_round_once = is_auto || algorithm == PYC_ALGORITHM_HIERARCHICAL;
    const pyc_schedule *best = NULL;
    uint64_t best_ns = UINT64_MAX;
    for (const pyc_candidate *each = pyc_candidates_of(collective); each->schedule; each++) {
        const pyc_schedule *schedule = each->schedule;
        if ((is_auto ? each->algorithm == PYC_ALGORITHM_ORDERED : each->algorithm != algorithm) ||
            (must_round_once && !pyc_schedule_rounds_once(schedule, plan)))
            continue;
        pyc_schedule_prepare(schedule, plan);
        pyc_cost cost = schedule->estimate ? schedule->estimate(plan) : (pyc_cost){0};
        /* Its sockets stay open for the group's life, which no one call's time makes up for. */
        bool is_last_resort = schedule->links_to_all && plan->size > PYC_DIRECT_MAX_RANKS;
        uint64_t ns = is_last_resort ? UINT64_MAX : pyc_cost_ns(plan, cost);
        if (!cost.is_unfit && (!best || ns < best_ns)) {
            best = schedule;
            best_ns = ns;
        }
    }
    return best;
}

const pyc_schedule *pyc_schedule_for(const pyc_call *call, pyc_plan *plan) {
    const pyc_schedule *schedule = plan->size == 1
                                       ? COLLECTIVES[call->collective].alone
                                       : choose(call->collective, call->algorithm, plan);
    if (!schedule)
        schedule = choose(call->collective, PYC_ALGORITHM_AUTO, plan);
    pyc_schedule_prepare(schedule, plan);
    return schedule;
}
