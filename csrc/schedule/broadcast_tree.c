/* Binomial-tree broadcast, for small arrays. The hosts that hold the data double in each round,
 * and then the ranks that hold it on each host.
 *
 * Cost: ceil(log2 H) + ceil(log2 L) rounds; the ranks send (P-1)n elements in all, (H-1)n of them
 * between hosts, and the root n in each of its rounds. */
#include "schedule/patterns.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    pyc_tree_node node = pyc_tree_node_of(plan);
    bool has_parent = node.parent != PYC_NOBODY;
    int32_t rounds = has_parent + node.near_children + node.far_children;
    if (index >= (uint64_t)rounds)
        return false;

    pyc_range all = pyc_data_range(0, plan->count);
    if (index == 0 && has_parent) {
        round->receive = (pyc_transfer){node.parent, all};
    } else {
        int32_t child = pyc_tree_child_of(plan, node, rounds - 1 - (int32_t)index).rank;
        round->send = (pyc_transfer){child, all};
    }
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    return pyc_cost_of_tree(plan, 1);
}

const pyc_schedule pyc_broadcast_tree = {.make_round = make_round, .estimate = estimate};
