#include "schedule/cost.h"

__extension__ typedef unsigned __int128 wide_integer;

static wide_integer transfer_ns(const pyc_plan *plan, pyc_network network, uint64_t rounds,
                                uint64_t count) {
    wide_integer ns = (wide_integer)rounds * network.latency_ns;
    return count ? ns + (wide_integer)count * plan->element_bytes * 1000000 / network.bytes_per_ms
                 : ns;
}

uint64_t pyc_cost_ns(const pyc_plan *plan, pyc_cost cost) {
    pyc_network far = plan->topology->network;
    pyc_network memory = {PYC_MEMORY_LATENCY_NS, PYC_MEMORY_BYTES_PER_MS};
    /* A ring in shared memory takes a copy in and a copy out. */
    pyc_network ring = {memory.latency_ns, memory.bytes_per_ms / 2};
    pyc_network near = plan->topology->shares_memory ? ring : far;
    /* A barrier takes a signal each way: unlike a message, it holds up the rank that is ahead. */
    uint64_t signals = 2 * cost.barriers;
    wide_integer ns = transfer_ns(plan, far, cost.far_rounds, cost.far_count) +
                      transfer_ns(plan, near, cost.near_rounds, cost.near_count) +
                      transfer_ns(plan, memory, signals, cost.copied_count);
    return (uint64_t)PYC_MIN(ns, UINT64_MAX);
}

pyc_cost pyc_cost_of_ring(const pyc_plan *plan, uint64_t rounds, uint64_t count) {
    if (plan->topology->host_count == 1)
        return (pyc_cost){.near_rounds = rounds, .near_count = count};
    return (pyc_cost){.far_rounds = rounds,
                      .far_count = count,
                      .near_count = plan->topology->fullest > 1 ? count : 0};
}

pyc_cost pyc_cost_of_exchange(const pyc_plan *plan, uint64_t rounds, uint64_t count) {
    pyc_cost cost = pyc_cost_of_ring(plan, rounds, count);
    cost.far_count *= (uint64_t)plan->topology->fullest;
    return cost;
}

pyc_cost pyc_cost_of_pairwise(const pyc_plan *plan, uint64_t rounds, uint64_t count) {
    pyc_cost cost = pyc_cost_of_exchange(plan, rounds, count);
    uint64_t far_peers = (uint64_t)(plan->size - plan->topology->fullest);
    cost.far_count = cost.far_count * far_peers / ((uint64_t)plan->size - 1);
    return cost;
}

pyc_cost pyc_cost_of_chain(const pyc_plan *plan) {
    uint64_t chunks = pyc_chunk_total(plan->count, plan->chunk_count);
    uint64_t first_count = PYC_MIN(plan->count, plan->chunk_count);
    pyc_cost cost = pyc_cost_of_ring(plan, chunks - 1, plan->count - first_count);
    uint64_t far_hops = (uint64_t)plan->topology->host_count - 1;
    uint64_t near_hops = (uint64_t)plan->size - 1 - far_hops;
    cost.far_rounds += far_hops;
    cost.far_count += far_hops * first_count;
    cost.near_rounds += near_hops;
    cost.near_count += near_hops * first_count;
    return cost;
}

pyc_cost pyc_cost_of_tree(const pyc_plan *plan, uint64_t chunks) {
    uint64_t far_levels = (uint64_t)pyc_log2_up(plan->topology->host_count);
    uint64_t near_levels = (uint64_t)pyc_log2_up(plan->topology->fullest);
    return (pyc_cost){.far_rounds = far_levels * chunks,
                      .far_count = far_levels * plan->count,
                      .near_rounds = near_levels * chunks,
                      .near_count = near_levels * plan->count};
}
