/* Pipelined chain that ends at the root, for large arrays. Each rank adds its input to one segment
 * while it passes the one before on. Two places in the scratch space take the segments in turn.
 *
 * Limits: partial sums are stored in the array's dtype.
 * Cost: S + 1 rounds for S segments, and S + P - 2 one after another; the ranks send (P-1)n
 * elements in all, (H-1)n of them between hosts, and none more than n. */
#include "schedule/routes.h"

static pyc_range own_segment(const pyc_plan *plan, uint64_t index) {
    return pyc_piece(pyc_data_range(0, plan->count), plan->segment_count, index);
}

static pyc_range partial_sum(const pyc_plan *plan, uint64_t index) {
    return pyc_scratch_range(index % 2 * plan->segment_count, own_segment(plan, index).count);
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    uint64_t segments = pyc_piece_total(plan->count, plan->segment_count);
    pyc_chain_link link = pyc_chain_link_of(plan);
    bool is_root = link.inward == PYC_NOBODY, is_far_end = link.outward == PYC_NOBODY;
    if (index > 0 && !is_root) {
        pyc_range leaving =
            is_far_end ? own_segment(plan, index - 1) : partial_sum(plan, index - 1);
        round->send = (pyc_transfer){link.inward, leaving};
    }
    if (index < segments && !is_far_end) {
        pyc_range own = own_segment(plan, index), arriving = partial_sum(plan, index);
        round->receive = (pyc_transfer){link.outward, arriving};
        round->fold = (pyc_fold_step){
            .target = is_root ? own : arriving,
            .own = own,
            .arrivals_offset = arriving.offset,
            .arrivals = 1,
            .stage = {.first_is_fresh = true,
                      .rest_are_fresh = link.ranks_beyond == 1,
                      .is_final = is_root},
        };
    }
    return index <= segments;
}

const pyc_schedule pyc_reduce_ring = {.make_round = make_round, .stores_partials = true};
