/* Ring reduce-scatter. In each lap one chunk of every block travels round the ring, host after
 * host, and collects the sum on its way to its owner. Two places in the scratch space take the
 * partial sums in turn, so the input is only read.
 *
 * Limits: partial sums are stored in the array's dtype, and each block starts at another rank.
 * Cost: P-1 rounds for each chunk of the longest block; the ranks send (P-1)n elements in all,
 * for blocks of n together; 2 neighbours; H of the links join two hosts, if there are several. */
#include "schedule/patterns.h"

static pyc_range chunk_of(const pyc_plan *plan, int64_t steps_back, uint64_t lap) {
    pyc_range block = pyc_block_of(plan, PYC_SPACE_INPUT, pyc_ring_neighbour(plan, -steps_back));
    return pyc_chunk(block, plan->chunk_count, lap);
}

static pyc_range partial_sum(const pyc_plan *plan, int64_t hop, uint64_t count) {
    return pyc_scratch_range((uint64_t)hop % 2 * plan->chunk_count, count);
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    uint64_t hops = (uint64_t)plan->size - 1, lap = index / hops;
    if (lap >= pyc_chunk_total(plan->largest_count, plan->chunk_count))
        return false;

    int64_t hop = (int64_t)(index % hops);
    bool is_last = hop == plan->size - 2;
    pyc_range leaving = chunk_of(plan, hop + 1, lap), own = chunk_of(plan, hop + 2, lap);
    pyc_range arriving = partial_sum(plan, hop, own.count);
    if (hop > 0)
        leaving = partial_sum(plan, hop - 1, leaving.count);
    round->send = (pyc_transfer){pyc_ring_neighbour(plan, 1), leaving};
    round->receive = (pyc_transfer){pyc_ring_neighbour(plan, -1), arriving};
    round->reduce = (pyc_reduce_step){
        .target = is_last ? pyc_data_range(own.offset, own.count) : arriving,
        .own = own,
        .received_offset = arriving.offset,
        .received_count = 1,
        .stage = {.first_is_fresh = true, .rest_are_fresh = hop == 0, .is_final = is_last},
    };
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    uint64_t hops = (uint64_t)plan->size - 1;
    uint64_t laps = pyc_chunk_total(plan->largest_count, plan->chunk_count);
    uint64_t count = plan->total_count - plan->total_count / (uint64_t)plan->size;
    return pyc_cost_with_copies(pyc_cost_of_ring(plan, hops * laps, count), count);
}

const pyc_schedule pyc_reduce_scatter_ring = {
    .make_round = make_round, .stores_partials = true, .estimate = estimate};
