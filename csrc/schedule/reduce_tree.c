/* Binomial-tree reduce, for small arrays: first within each host, then across the hosts. All but
 * the root keep their partial sums in the scratch space.
 *
 * Limits: partial sums are stored in the array's dtype.
 * Cost: ceil(log2 L) + ceil(log2 H) rounds a chunk; the ranks send (P-1)n elements in all,
 * (H-1)n of them between hosts. */
#include "schedule/patterns.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    pyc_tree_node node = pyc_tree_node_of(plan);
    bool is_root = node.parent == PYC_NOBODY;
    int32_t children = node.near_children + node.far_children;
    uint64_t rounds = (uint64_t)children + !is_root;
    if (index / rounds >= pyc_chunk_total(plan->count, plan->chunk_count))
        return false;

    pyc_range own = pyc_chunk(pyc_data_range(0, plan->count), plan->chunk_count, index / rounds);
    pyc_range sum = is_root ? own : pyc_scratch_range(own.count, own.count);
    int32_t step = (int32_t)(index % rounds);
    pyc_range so_far = step == 0 ? own : sum;
    if (step == children) {
        round->send = (pyc_transfer){node.parent, so_far};
        return true;
    }
    pyc_tree_child child = pyc_tree_child_of(plan, node, step);
    round->receive = (pyc_transfer){child.rank, pyc_scratch_range(0, own.count)};
    round->reduce = (pyc_reduce_step){
        .target = sum,
        .own = so_far,
        .received_count = 1,
        .stage = {.first_is_fresh = step == 0,
                  .rest_are_fresh = child.is_leaf,
                  .is_final = is_root && step == children - 1},
    };
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    pyc_cost cost = pyc_cost_of_tree(plan, pyc_chunk_total(plan->count, plan->chunk_count));
    return pyc_cost_with_copies(cost, cost.far_count + cost.near_count);
}

const pyc_schedule pyc_reduce_tree = {
    .make_round = make_round, .stores_partials = true, .estimate = estimate};
