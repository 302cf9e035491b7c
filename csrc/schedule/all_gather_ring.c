/* Ring allgather, for large arrays. In each lap one segment of every piece travels round the ring,
 * host after host, so what a rank passes on is still in its cache.
 *
 * Cost: P-1 rounds for each segment of the longest piece; the ranks send (P-1)n elements in all,
 * for pieces of n together; 2 neighbours; H of the links join two hosts, if there are several. */
#include "schedule/routes.h"

static pyc_range segment_of(const pyc_plan *plan, int64_t steps_back, uint64_t lap) {
    pyc_range piece = pyc_piece_of(plan, PYC_SPACE_DATA, pyc_ring_neighbour(plan, -steps_back));
    return pyc_piece(piece, plan->segment_count, lap);
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    uint64_t hops = (uint64_t)plan->size - 1, lap = index / hops;
    if (lap >= pyc_piece_total(plan->largest_count, plan->segment_count))
        return false;

    int64_t hop = (int64_t)(index % hops);
    round->send = (pyc_transfer){pyc_ring_neighbour(plan, 1), segment_of(plan, hop, lap)};
    round->receive = (pyc_transfer){pyc_ring_neighbour(plan, -1), segment_of(plan, hop + 1, lap)};
    if (hop == 0) {
        pyc_range own = round->send.range;
        round->send.range = pyc_input_range(own.offset, own.count);
        round->copy = (pyc_copy_step){.target = own, .source = round->send.range};
    }
    return true;
}

const pyc_schedule pyc_all_gather_ring = {.make_round = make_round};
