/* Hierarchical allreduce, for large arrays where the hosts have no segments. The array is cut into
 * as many lanes as the emptiest host has ranks. On each host, the first ranks each collect one lane
 * from all the others, join the lane's ring across the hosts, and hand the result back. A stripe is
 * one chunk a lane and host.
 *
 * Limits: partial sums are stored in the array's dtype; each rank links to all owners on its host.
 * Cost: 2(L-1) rounds for each chunk of a lane and 2(H-1) a stripe; the ranks send 2(P-1)n
 * elements in all, 2(H-1)n of them between hosts. */
#include "schedule/patterns.h"

/* One step of the exchange within a host, in which `to` and `from` are local ranks. */
typedef struct {
    int32_t host, local_rank, to, from;
    bool is_first, is_last;
    pyc_range stripe;
    uint64_t chunk_index;
} local_step;

static local_step local_step_at(const pyc_plan *plan, pyc_range stripe, uint64_t index) {
    const pyc_topology *topology = plan->topology;
    int32_t host = topology->host_of[plan->rank],
            local_rank = pyc_local_rank_of(topology, plan->rank);
    int32_t local_ranks = pyc_host_size(topology, host);
    int32_t distance = (int32_t)(index % (uint64_t)(local_ranks - 1)) + 1;
    return (local_step){.host = host,
                        .local_rank = local_rank,
                        .to = pyc_ring_step(local_rank, distance, local_ranks),
                        .from = pyc_ring_step(local_rank, -distance, local_ranks),
                        .is_first = distance == 1,
                        .is_last = distance == local_ranks - 1,
                        .stripe = stripe,
                        .chunk_index = index / (uint64_t)(local_ranks - 1)};
}

static pyc_transfer lane_transfer(const pyc_plan *plan, const local_step *step,
                                  int32_t peer_local_rank, int32_t lane) {
    if (lane >= plan->topology->lanes)
        return (pyc_transfer){.peer = PYC_NOBODY};
    pyc_range whole = pyc_slice(step->stripe, plan->topology->lanes, lane);
    return (pyc_transfer){pyc_rank_on_host(plan->topology, step->host, peer_local_rank),
                          pyc_chunk(whole, plan->chunk_count, step->chunk_index)};
}

/* Each operand is reduced at once, so that the scratch space does not limit a host's ranks. */
static void collect(const pyc_plan *plan, local_step step, pyc_round *round) {
    round->send = lane_transfer(plan, &step, step.to, step.to);
    round->receive = lane_transfer(plan, &step, step.from, step.local_rank);
    if (round->receive.peer == PYC_NOBODY)
        return;
    pyc_range own = round->receive.range;
    round->receive.range = pyc_scratch_range(0, own.count);
    round->reduce = (pyc_reduce_step){
        .target = own,
        .own = own,
        .received_count = 1,
        .stage = {.first_is_fresh = step.is_first,
                  .rest_are_fresh = true,
                  .is_final = step.is_last && plan->topology->host_count == 1},
    };
}

static void hand_back(const pyc_plan *plan, local_step step, pyc_round *round) {
    round->send = lane_transfer(plan, &step, step.to, step.local_rank);
    round->receive = lane_transfer(plan, &step, step.from, step.from);
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    const pyc_topology *topology = plan->topology;
    int32_t local_rank = pyc_local_rank_of(topology, plan->rank), lanes = topology->lanes;
    uint64_t hosts = (uint64_t)topology->host_count;
    uint64_t neighbours = (uint64_t)pyc_host_size(topology, topology->host_of[plan->rank]) - 1;
    uint64_t ring_rounds = local_rank < lanes ? 2 * (hosts - 1) : 0;
    uint64_t stripe_count = plan->chunk_count * hosts * (uint64_t)lanes;
    uint64_t full_stripe_rounds = 2 * neighbours * hosts + ring_rounds;
    if (index / full_stripe_rounds >= pyc_chunk_total(plan->count, stripe_count))
        return false;

    pyc_range stripe =
        pyc_chunk(pyc_data_range(0, plan->count), stripe_count, index / full_stripe_rounds);
    uint64_t longest_lane = pyc_slice(stripe, lanes, 0).count, step = index % full_stripe_rounds;
    uint64_t local_rounds = neighbours * pyc_chunk_total(longest_lane, plan->chunk_count);
    if (step < local_rounds) {
        collect(plan, local_step_at(plan, stripe, step), round);
    } else if (step < local_rounds + ring_rounds) {
        pyc_range lane = pyc_slice(stripe, lanes, local_rank);
        pyc_plan among_hosts = pyc_plan_among_hosts(plan, lane);
        pyc_plain_ring_round(&among_hosts, step - local_rounds, round);
        pyc_lift_host_round(plan, local_rank, lane, round);
    } else if (step < 2 * local_rounds + ring_rounds) {
        hand_back(plan, local_step_at(plan, stripe, step - local_rounds - ring_rounds), round);
    } else {
        return false; /* a short stripe is the last */
    }
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    const pyc_topology *topology = plan->topology;
    uint64_t hosts = (uint64_t)topology->host_count, others = (uint64_t)topology->fullest - 1;
    uint64_t lane_count = pyc_divide_up(plan->count, (uint64_t)topology->lanes);
    uint64_t crossing_count = plan->count - plan->count / hosts;
    return (pyc_cost){
        .far_rounds = 2 * (hosts - 1) * pyc_chunk_total(lane_count, plan->chunk_count * hosts),
        .far_count = 2 * crossing_count,
        .near_rounds = 2 * others * pyc_chunk_total(lane_count, plan->chunk_count),
        .near_count = 2 * others * lane_count,
        .copied_count = others * lane_count + crossing_count / (uint64_t)topology->lanes,
        .is_unfit = hosts == 1 || others == 0 || pyc_topology_has_segments(topology)};
}

const pyc_schedule pyc_all_reduce_hierarchical_ring = {
    .make_round = make_round, .stores_partials = true, .estimate = estimate};
