/* Direct reduce. The root collects a slice from every rank and reduces them in rank order in one
 * pass, so half types round once, and the bits do not depend on how the array is cut.
 *
 * Limits: the root has a link to every rank, and receives everything.
 * Cost: P-1 rounds a slice at the root; the ranks send (P-1)n elements in all. */
#include "schedule/patterns.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    bool is_root = plan->rank == plan->root;
    uint64_t slice_count = pyc_direct_slice_count(plan);
    uint64_t rounds = is_root ? (uint64_t)plan->size - 1 : 1;
    if (index / rounds >= pyc_chunk_total(plan->count, slice_count))
        return false;

    pyc_range own = pyc_chunk(pyc_data_range(0, plan->count), slice_count, index / rounds);
    if (!is_root) {
        round->send = (pyc_transfer){plan->root, own};
        return true;
    }
    int32_t distance = (int32_t)(index % rounds) + 1;
    int32_t from = pyc_ring_step(plan->rank, distance, plan->size);
    round->receive = pyc_operand_from(plan, from, own.count);
    if (distance == plan->size - 1)
        round->reduce = pyc_reduce_in_rank_order(plan, own, own);
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    uint64_t others = (uint64_t)plan->size - 1, count = others * plan->count;
    uint64_t slices = pyc_chunk_total(plan->count, pyc_direct_slice_count(plan));
    return pyc_cost_with_copies(pyc_cost_of_ring(plan, others * slices, count), count);
}

const pyc_schedule pyc_reduce_direct = {
    .make_round = make_round, .links_to_all = true, .estimate = estimate};
