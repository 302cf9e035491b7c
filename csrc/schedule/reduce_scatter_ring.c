/* Ring reduce-scatter. In each lap one segment of every piece travels round the ring, host after
 * host, and collects the sum on its way to its owner. Two places in the scratch space take the
 * partial sums in turn, so the input is only read.
 *
 * Limits: partial sums are stored in the array's dtype, and each piece starts at another rank.
 * Cost: P-1 rounds for each segment of the longest piece; the ranks send (P-1)n elements in all,
 * for pieces of n together; 2 neighbours; H of the links join two hosts, if there are several. */
#include "schedule/routes.h"

static pyc_range segment_of(const pyc_plan *plan, int64_t steps_back, uint64_t lap) {
    pyc_range piece = pyc_piece_of(plan, PYC_SPACE_INPUT, pyc_ring_neighbour(plan, -steps_back));
    return pyc_piece(piece, plan->segment_count, lap);
}

static pyc_range partial_sum(const pyc_plan *plan, int64_t hop, uint64_t count) {
    return pyc_scratch_range((uint64_t)hop % 2 * plan->segment_count, count);
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    uint64_t hops = (uint64_t)plan->size - 1, lap = index / hops;
    if (lap >= pyc_piece_total(plan->largest_count, plan->segment_count))
        return false;

    int64_t hop = (int64_t)(index % hops);
    bool is_last = hop == plan->size - 2;
    pyc_range leaving = segment_of(plan, hop + 1, lap), own = segment_of(plan, hop + 2, lap);
    pyc_range arriving = partial_sum(plan, hop, own.count);
    if (hop > 0)
        leaving = partial_sum(plan, hop - 1, leaving.count);
    round->send = (pyc_transfer){pyc_ring_neighbour(plan, 1), leaving};
    round->receive = (pyc_transfer){pyc_ring_neighbour(plan, -1), arriving};
    round->fold = (pyc_fold_step){
        .target = is_last ? pyc_data_range(own.offset, own.count) : arriving,
        .own = own,
        .arrivals_offset = arriving.offset,
        .arrivals = 1,
        .stage = {.first_is_fresh = true, .rest_are_fresh = hop == 0, .is_final = is_last},
    };
    return true;
}

const pyc_schedule pyc_reduce_scatter_ring = {.make_round = make_round, .stores_partials = true};
