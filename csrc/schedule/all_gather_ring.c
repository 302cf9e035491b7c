/* Ring allgather, for large arrays. In each lap one chunk of every block travels round the ring,
 * host after host, so what a rank passes on is still in its cache.
 *
 * Cost: P-1 rounds for each chunk of the longest block; the ranks send (P-1)n elements in all,
 * for blocks of n together; 2 neighbours; H of the links join two hosts, if there are several. */
#include "schedule/patterns.h"

static pyc_range chunk_of(const pyc_plan *plan, int64_t steps_back, uint64_t lap) {
    pyc_range block = pyc_block_of(plan, PYC_SPACE_DATA, pyc_ring_neighbour(plan, -steps_back));
    return pyc_chunk(block, plan->chunk_count, lap);
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    uint64_t hops = (uint64_t)plan->size - 1, lap = index / hops;
    if (lap >= pyc_chunk_total(plan->largest_count, plan->chunk_count))
        return false;

    int64_t hop = (int64_t)(index % hops);
    round->send = (pyc_transfer){pyc_ring_neighbour(plan, 1), chunk_of(plan, hop, lap)};
    round->receive = (pyc_transfer){pyc_ring_neighbour(plan, -1), chunk_of(plan, hop + 1, lap)};
    if (hop == 0) {
        pyc_range own = round->send.range;
        round->send.range = pyc_input_range(own.offset, own.count);
        round->copy = (pyc_copy_step){.target = own, .source = round->send.range};
    }
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    uint64_t hops = (uint64_t)plan->size - 1;
    uint64_t laps = pyc_chunk_total(plan->largest_count, plan->chunk_count);
    uint64_t count = plan->total_count - plan->total_count / (uint64_t)plan->size;
    return pyc_cost_of_ring(plan, hops * laps, count);
}

const pyc_schedule pyc_all_gather_ring = {.make_round = make_round, .estimate = estimate};
