/* Hierarchical reduce. Each host reduces a stripe on its segment, and adds its children's sums
 * while it sends the stripe before to its parent. The hosts form a chain, for large arrays, or a
 * binomial tree. Half types are summed in float32, and rounded once.
 *
 * Cost: for S stripes, S + H - 2 rounds one after another on the chain, and S ceil(log2 H) on the
 * tree; (H-1)n elements go between hosts, and none over a link within one. */
#include "schedule/hierarchy.h"

enum { STAGE, REDUCE, COLLECT, PASS_ON, COPY_OUT, STAGES };

static bool make_step(const pyc_plan *plan, uint64_t index, pyc_local_step *step) {
    pyc_step_search search = {plan, index, step, .is_rotated = false};
    return (plan->rank == plan->root && pyc_copy_lanes_out(&search, COPY_OUT)) ||
           pyc_reduce_on_host(&search, PYC_SPACE_DATA, STAGE);
}

/* Child k is 2^k hosts further on. The root's host has no parent, which is a distance of 0. */
static bool make_round(const pyc_plan *plan, int32_t parent_distance, int32_t children,
                       uint64_t index, pyc_round *round) {
    pyc_lane lane;
    if (index == 0 && parent_distance && pyc_own_lane(plan, PASS_ON, &lane))
        round->send = (pyc_transfer){pyc_lane_peer(plan, -parent_distance),
                                     pyc_lane_range(plan, &lane, PYC_SPACE_SUMS)};
    if (index >= (uint64_t)children || !pyc_own_lane(plan, COLLECT, &lane))
        return index == 0;
    bool is_final = !parent_distance && index == (uint64_t)children - 1;
    pyc_receive_sums(pyc_lane_peer(plan, 1 << index), pyc_lane_range(plan, &lane, PYC_SPACE_SUMS),
                     pyc_lane_range(plan, &lane, is_final ? PYC_SPACE_RESULTS : PYC_SPACE_SUMS),
                     round);
    return true;
}

static pyc_cost cost_of_rounds(const pyc_plan *plan, uint64_t rounds) {
    const pyc_striping *cut = &plan->striping;
    uint64_t lane_count = rounds * cut->chunk_count;
    pyc_cost cost =
        pyc_pipeline_cost(plan, rounds, pyc_sums_count(plan, lane_count * (uint64_t)cut->lanes));
    return pyc_cost_with_copies(cost, 2 * plan->count + lane_count);
}

/* ---- The chain ---- */

static void prepare_chain(pyc_plan *plan) {
    pyc_pipeline_prepare(plan,
                         (pyc_pipeline){.stages = STAGES, .buffers = 3, .follows_chain = true});
}

static bool make_chain_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    int32_t place = pyc_host_place(plan);
    return make_round(plan, place > 0, place < plan->striping.host_count - 1, index, round);
}

static pyc_cost estimate_chain(const pyc_plan *plan) {
    return cost_of_rounds(plan, plan->striping.stripes + (uint64_t)plan->striping.host_count - 2);
}

const pyc_schedule pyc_reduce_hierarchical_chain = {.make_round = make_chain_round,
                                                    .stores_partials = true,
                                                    .is_hierarchical = true,
                                                    .prepare = prepare_chain,
                                                    .make_step = make_step,
                                                    .estimate = estimate_chain};

/* ---- The tree ---- */

static void prepare_tree(pyc_plan *plan) {
    pyc_pipeline_prepare(plan, (pyc_pipeline){.stages = STAGES, .buffers = 3});
}

static bool make_tree_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    int32_t place = pyc_host_place(plan);
    return make_round(plan, place - pyc_binomial_parent(place),
                      pyc_binomial_children(place, plan->striping.host_count), index, round);
}

static pyc_cost estimate_tree(const pyc_plan *plan) {
    return cost_of_rounds(plan, plan->striping.stripes *
                                    (uint64_t)pyc_log2_up(plan->striping.host_count));
}

const pyc_schedule pyc_reduce_hierarchical_tree = {.make_round = make_tree_round,
                                                   .stores_partials = true,
                                                   .is_hierarchical = true,
                                                   .prepare = prepare_tree,
                                                   .make_step = make_step,
                                                   .estimate = estimate_tree};
