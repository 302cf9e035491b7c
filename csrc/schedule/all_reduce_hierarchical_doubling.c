/* Hierarchical allreduce, for small arrays. Each host sums up a binomial tree to its lowest rank,
 * those ranks run recursive doubling, and the result goes back down the trees.
 *
 * Limits: partial sums are stored in the array's dtype.
 * Cost: 2 ceil(log2 L) rounds a chunk, besides those of recursive doubling among H ranks; the
 * ranks send 2(P-H)n elements within hosts, and between hosts what those H ranks would. */
#include "schedule/patterns.h"

static void collect(const pyc_plan *plan, pyc_tree_node node, int32_t index, pyc_range chunk,
                    pyc_round *round) {
    pyc_tree_child child = pyc_tree_child_of(plan, node, index);
    round->receive = (pyc_transfer){child.rank, pyc_scratch_range(0, chunk.count)};
    round->reduce = (pyc_reduce_step){
        .target = chunk,
        .own = chunk,
        .received_count = 1,
        .stage = {.first_is_fresh = index == 0,
                  .rest_are_fresh = child.is_leaf,
                  .is_final = node.is_leader && index == node.near_children - 1 &&
                              plan->topology->host_count == 1},
    };
}

/* An allreduce's root is 0, so every leader has the first local rank of its host. */
static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    pyc_tree_node node = pyc_tree_node_of(plan);
    int32_t children = node.near_children;
    int32_t upper_rounds = node.is_leader ? pyc_doubling_rounds(plan->topology->host_count) : 2;
    int32_t rounds = 2 * children + upper_rounds;
    uint64_t chunk_index = index / (uint64_t)rounds;
    if (chunk_index >= pyc_chunk_total(plan->count, plan->chunk_count))
        return false;

    pyc_range chunk = pyc_chunk(pyc_data_range(0, plan->count), plan->chunk_count, chunk_index);
    int32_t step = (int32_t)(index % (uint64_t)rounds);
    if (step < children) {
        collect(plan, node, step, chunk, round);
    } else if (step >= children + upper_rounds) {
        int32_t child = pyc_tree_child_of(plan, node, rounds - 1 - step).rank;
        round->send = (pyc_transfer){child, chunk};
    } else if (node.is_leader) {
        pyc_plan among_hosts = pyc_plan_among_hosts(plan, chunk);
        pyc_all_reduce_recursive_doubling.make_round(&among_hosts, (uint64_t)(step - children),
                                                     round);
        pyc_lift_host_round(plan, 0, chunk, round);
    } else if (step == children) {
        round->send = (pyc_transfer){node.parent, chunk};
    } else {
        round->receive = (pyc_transfer){node.parent, chunk};
    }
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    uint64_t chunks = pyc_chunk_total(plan->count, plan->chunk_count);
    uint64_t far_levels = (uint64_t)pyc_doubling_rounds(plan->topology->host_count);
    uint64_t near_levels = (uint64_t)pyc_log2_up(plan->topology->fullest);
    return (pyc_cost){.far_rounds = far_levels * chunks,
                      .far_count = far_levels * plan->count,
                      .near_rounds = 2 * near_levels * chunks,
                      .near_count = 2 * near_levels * plan->count,
                      .copied_count = (far_levels + near_levels) * plan->count};
}

const pyc_schedule pyc_all_reduce_hierarchical_doubling = {
    .make_round = make_round, .stores_partials = true, .estimate = estimate};
