/* What the hierarchical schedules are made of. A call is cut into stripes, which pass through a
 * pipeline, one stage a phase: so while one stripe crosses the network, the next is reduced on the
 * segment and the last is copied out. A stage's `delay` is the phase in which it gets stripe 0.
 *
 * A stripe has lanes, each with one chunk of the array, or of every rank's block. Local rank k of
 * each host takes lane k across the network. All local ranks share the work on the segment.
 *
 * Where the hosts have no segments, each rank acts as a host of its own. */
#ifndef PYC_SCHEDULE_HIERARCHY_H
#define PYC_SCHEDULE_HIERARCHY_H

#include "schedule/patterns.h"

typedef struct {
    bool has_blocks;    /* one for each rank; in a lane, all are padded to the longest */
    uint64_t stages;    /* 1 more than the longest delay */
    uint64_t buffers;   /* the most phases for which a sum or a result is kept */
    bool follows_chain; /* then short stripes fill the pipeline sooner */
} pyc_pipeline;

void pyc_pipeline_prepare(pyc_plan *plan, pyc_pipeline pipeline);
/* The cost of that many rounds and elements between hosts, and of the phases. The plan has been
 * prepared. */
pyc_cost pyc_pipeline_cost(const pyc_plan *plan, uint64_t rounds, uint64_t count);

/* How many elements of the call's dtype are as long as that many sums. */
static inline uint64_t pyc_sums_count(const pyc_plan *plan, uint64_t count) {
    return plan->has_wide_sums ? 2 * count : count;
}

/* ---- On the segment ----
 *
 * Each makes step `index` of its stage in this phase. If the stage has fewer, it takes their number
 * off `index` and returns false. Without a root, a lane is rotated to start with this host's part.
 */

typedef struct {
    const pyc_plan *plan;
    uint64_t index;
    pyc_local_step *step;
    bool is_rotated;
} pyc_step_search;

/* Inputs into the sums, in the stages `delay` and `delay + 1`. */
bool pyc_reduce_on_host(pyc_step_search *search, pyc_space input, uint64_t delay);
/* Between a rank's arrays and the results: the whole of each lane, or only the rank's own block. */
bool pyc_copy_lanes_in(pyc_step_search *search, uint64_t delay);
bool pyc_copy_lanes_out(pyc_step_search *search, uint64_t delay);
bool pyc_copy_own_block_in(pyc_step_search *search, uint64_t delay);
bool pyc_copy_own_block_out(pyc_step_search *search, uint64_t delay);

/* ---- Between hosts ---- */

typedef struct {
    int32_t number;
    uint64_t stripe;
    pyc_range chunk; /* of a block */
    uint64_t count;  /* of all blocks */
} pyc_lane;

/* False if the stage has no stripe in this phase, or this rank takes no lane across. */
bool pyc_own_lane(const pyc_plan *plan, uint64_t delay, pyc_lane *lane);
/* All of the lane, in the sums or the results. */
pyc_range pyc_lane_range(const pyc_plan *plan, const pyc_lane *lane, pyc_space space);
/* The rank that has this rank's lane, on the host that many further on. */
int32_t pyc_lane_peer(const pyc_plan *plan, int32_t distance);
/* This host's distance from the root's. */
int32_t pyc_host_place(const pyc_plan *plan);
/* Adds what `peer` sends to `sums`. The total goes to `target`, which is final if it is a result.
 */
void pyc_receive_sums(int32_t peer, pyc_range sums, pyc_range target, pyc_round *round);

/* Each takes ceil(log2 H) rounds for any H, with peers at distances 1, 2, 4, ... Halving turns the
 * sums into this host's part of the results, and doubling collects the other hosts' parts. */
void pyc_halving_round(const pyc_plan *plan, const pyc_lane *lane, int32_t index, pyc_round *round);
void pyc_doubling_round(const pyc_plan *plan, const pyc_lane *lane, int32_t index,
                        pyc_round *round);
/* The cost of either, with a copy of every element besides. */
pyc_cost pyc_halving_cost(const pyc_plan *plan, bool moves_sums);

#endif
