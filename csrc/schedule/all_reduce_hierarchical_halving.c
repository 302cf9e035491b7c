/* Hierarchical allreduce by recursive halving and doubling. Each host reduces a stripe on its
 * segment, the hosts reduce-scatter it and allgather the results, and every rank copies them out.
 * Half types are summed in float32, and rounded once, before the allgather.
 *
 * Cost: 2 ceil(log2 H) rounds a stripe; 2(H-1)n elements go between hosts, and none over a link
 * within one. */
#include "schedule/hierarchy.h"

enum { STAGE, REDUCE, CROSS, COPY_OUT, STAGES };

static void prepare(pyc_plan *plan) {
    pyc_pipeline_prepare(plan, (pyc_pipeline){.stages = STAGES, .buffers = 2});
}

static bool make_step(const pyc_plan *plan, uint64_t index, pyc_local_step *step) {
    pyc_step_search search = {plan, index, step, .is_rotated = true};
    return pyc_copy_lanes_out(&search, COPY_OUT) ||
           pyc_reduce_on_host(&search, PYC_SPACE_DATA, STAGE);
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    int32_t levels = pyc_log2_up(plan->striping.host_count);
    pyc_lane lane;
    if (index >= 2 * (uint64_t)levels || !pyc_own_lane(plan, CROSS, &lane))
        return false;
    if (index < (uint64_t)levels)
        pyc_halving_round(plan, &lane, (int32_t)index, round);
    else
        pyc_doubling_round(plan, &lane, (int32_t)index - levels, round);
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    pyc_cost cost = pyc_halving_cost(plan, true), doubling = pyc_halving_cost(plan, false);
    cost.far_rounds += doubling.far_rounds;
    cost.far_count += doubling.far_count;
    cost.near_rounds += doubling.near_rounds;
    cost.near_count += doubling.near_count;
    return pyc_cost_with_copies(cost, doubling.copied_count);
}

const pyc_schedule pyc_all_reduce_hierarchical_halving = {.make_round = make_round,
                                                          .stores_partials = true,
                                                          .is_hierarchical = true,
                                                          .prepare = prepare,
                                                          .make_step = make_step,
                                                          .estimate = estimate};
