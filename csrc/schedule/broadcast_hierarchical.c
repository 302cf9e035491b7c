/* Hierarchical broadcast, along a chain of the hosts. Each host receives a stripe into its segment
 * while it passes the one before on, and while its ranks copy that one out.
 *
 * Cost: S + 1 rounds for S stripes, and S + H - 2 one after another; (H-1)n elements go between
 * hosts, and none over a link within one. */
#include "schedule/hierarchy.h"

enum { ARRIVE, PASS_ON, STAGES };

static void prepare(pyc_plan *plan) {
    pyc_pipeline_prepare(plan,
                         (pyc_pipeline){.stages = STAGES, .buffers = 2, .follows_chain = true});
}

static bool make_step(const pyc_plan *plan, uint64_t index, pyc_local_step *step) {
    pyc_step_search search = {plan, index, step, .is_rotated = false};
    return plan->rank == plan->root ? pyc_copy_lanes_in(&search, ARRIVE)
                                    : pyc_copy_lanes_out(&search, PASS_ON);
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    int32_t place = pyc_host_place(plan);
    pyc_lane lane;
    if (place > 0 && pyc_own_lane(plan, ARRIVE, &lane))
        round->receive =
            (pyc_transfer){pyc_lane_peer(plan, -1), pyc_lane_range(plan, &lane, PYC_SPACE_RESULTS)};
    if (place < plan->striping.host_count - 1 && pyc_own_lane(plan, PASS_ON, &lane))
        round->send =
            (pyc_transfer){pyc_lane_peer(plan, 1), pyc_lane_range(plan, &lane, PYC_SPACE_RESULTS)};
    return index == 0;
}

static pyc_cost estimate(const pyc_plan *plan) {
    const pyc_striping *cut = &plan->striping;
    uint64_t rounds = cut->stripes + (uint64_t)cut->host_count - 2;
    uint64_t count = rounds * cut->chunk_count * (uint64_t)cut->lanes;
    return pyc_cost_with_copies(pyc_pipeline_cost(plan, rounds, count), plan->count);
}

const pyc_schedule pyc_broadcast_hierarchical_chain = {.make_round = make_round,
                                                       .is_hierarchical = true,
                                                       .prepare = prepare,
                                                       .make_step = make_step,
                                                       .estimate = estimate};
