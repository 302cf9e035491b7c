/* Hierarchical allgather. The ranks of a host put a stripe of their blocks on its segment, the
 * hosts double what they hold as in Bruck's allgather, and every rank copies all of it out.
 *
 * Limits: every block crosses, and counts in n, as if it were the longest.
 * Cost: ceil(log2 H) rounds a stripe; (H-1)n elements go between hosts, for blocks of n together,
 * and none over a link within one. */
#include "schedule/hierarchy.h"

enum { COPY_IN, CROSS, COPY_OUT, STAGES };

static void prepare(pyc_plan *plan) {
    pyc_pipeline_prepare(plan, (pyc_pipeline){.has_blocks = true, .stages = STAGES, .buffers = 3});
}

static bool make_step(const pyc_plan *plan, uint64_t index, pyc_local_step *step) {
    pyc_step_search search = {plan, index, step, .is_rotated = true};
    return pyc_copy_lanes_out(&search, COPY_OUT) || pyc_copy_own_block_in(&search, COPY_IN);
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    pyc_lane lane;
    if (index >= (uint64_t)pyc_log2_up(plan->striping.host_count) ||
        !pyc_own_lane(plan, CROSS, &lane))
        return false;
    pyc_doubling_round(plan, &lane, (int32_t)index, round);
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    return pyc_halving_cost(plan, false);
}

const pyc_schedule pyc_all_gather_hierarchical = {.make_round = make_round,
                                                  .is_hierarchical = true,
                                                  .prepare = prepare,
                                                  .make_step = make_step,
                                                  .estimate = estimate};
