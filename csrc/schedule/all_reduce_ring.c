/* Ring allreduce. Each slice travels once round the ring collecting the sum, and once more handing
 * it out. The array is taken in stripes of one chunk a rank, which stay in cache for both laps.
 *
 * Limits: partial sums are stored in the array's dtype, and each slice starts at another rank.
 * Cost: 2(P-1) rounds a stripe; the ranks send 2(P-1)n elements in all; 2 neighbours; H of
 * the links join two hosts, if there are several. */
#include "schedule/patterns.h"

bool pyc_plain_ring_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    int32_t rank = plan->rank, size = plan->size, lap = size - 1;
    uint64_t stripe_count = plan->chunk_count * (uint64_t)size;
    uint64_t stripe_index = index / (2 * (uint64_t)lap);
    if (stripe_index >= pyc_chunk_total(plan->count, stripe_count))
        return false;

    pyc_range stripe = pyc_chunk(pyc_data_range(0, plan->count), stripe_count, stripe_index);
    int64_t hop = (int64_t)(index % (2 * (uint64_t)lap));
    pyc_range leaving = pyc_slice(stripe, size, pyc_ring_step(rank, -hop, size));
    pyc_range arriving = pyc_slice(stripe, size, pyc_ring_step(rank, -hop - 1, size));
    round->send = (pyc_transfer){pyc_ring_step(rank, 1, size), leaving};
    round->receive = (pyc_transfer){pyc_ring_step(rank, -1, size), arriving};
    if (hop < lap) {
        round->receive.range = pyc_scratch_range(0, arriving.count);
        round->reduce = (pyc_reduce_step){
            .target = arriving,
            .own = arriving,
            .received_count = 1,
            .own_position = 1,
            .stage = {.first_is_fresh = hop == 0,
                      .rest_are_fresh = true,
                      .is_final = hop == lap - 1},
        };
    }
    return true;
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    const pyc_topology *topology = plan->topology;
    pyc_plan by_position = *plan;
    by_position.rank = topology->position[plan->rank];
    if (!pyc_plain_ring_round(&by_position, index, round))
        return false;
    round->send.peer = topology->order[round->send.peer];
    round->receive.peer = topology->order[round->receive.peer];
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    uint64_t size = (uint64_t)plan->size, count = plan->count - plan->count / size;
    uint64_t rounds = 2 * (size - 1) * pyc_chunk_total(plan->count, plan->chunk_count * size);
    return pyc_cost_with_copies(pyc_cost_of_ring(plan, rounds, 2 * count), count);
}

const pyc_schedule pyc_all_reduce_ring = {
    .make_round = make_round, .stores_partials = true, .estimate = estimate};
