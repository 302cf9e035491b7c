/* Hierarchical reduce-scatter by recursive halving. Each host reduces a stripe on its segment, the
 * hosts halve it until each has the blocks of its own ranks, and those copy them out. Half types
 * are summed in float32, and rounded once.
 *
 * Limits: every block crosses, and counts in n, as if it were the longest.
 * Cost: ceil(log2 H) rounds a stripe; (H-1)n elements go between hosts, for blocks of n together,
 * and none over a link within one. */
#include "schedule/hierarchy.h"

enum { STAGE, REDUCE, CROSS, COPY_OUT, STAGES };

static void prepare(pyc_plan *plan) {
    pyc_pipeline_prepare(plan, (pyc_pipeline){.has_blocks = true, .stages = STAGES, .buffers = 2});
}

static bool make_step(const pyc_plan *plan, uint64_t index, pyc_local_step *step) {
    pyc_step_search search = {plan, index, step, .is_rotated = true};
    return pyc_copy_own_block_out(&search, COPY_OUT) ||
           pyc_reduce_on_host(&search, PYC_SPACE_INPUT, STAGE);
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    pyc_lane lane;
    if (index >= (uint64_t)pyc_log2_up(plan->striping.host_count) ||
        !pyc_own_lane(plan, CROSS, &lane))
        return false;
    pyc_halving_round(plan, &lane, (int32_t)index, round);
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    return pyc_cost_with_copies(pyc_halving_cost(plan, true), plan->largest_count);
}

const pyc_schedule pyc_reduce_scatter_hierarchical = {.make_round = make_round,
                                                      .stores_partials = true,
                                                      .is_hierarchical = true,
                                                      .prepare = prepare,
                                                      .make_step = make_step,
                                                      .estimate = estimate};
