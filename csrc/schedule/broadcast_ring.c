/* Pipelined ring broadcast, for large arrays. From the root on, host after host, each rank passes
 * one chunk to the next while it receives the following one.
 *
 * Cost: S + 1 rounds for S chunks, and S + P - 2 one after another; the ranks send (P-1)n
 * elements in all, (H-1)n of them between hosts, and none more than n. */
#include "schedule/patterns.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    uint64_t chunks = pyc_chunk_total(plan->count, plan->chunk_count);
    pyc_range all = pyc_data_range(0, plan->count);
    pyc_chain_link link = pyc_chain_link_of(plan);
    if (index > 0 && link.outward != PYC_NOBODY)
        round->send = (pyc_transfer){link.outward, pyc_chunk(all, plan->chunk_count, index - 1)};
    if (index < chunks && link.inward != PYC_NOBODY)
        round->receive = (pyc_transfer){link.inward, pyc_chunk(all, plan->chunk_count, index)};
    return index <= chunks;
}

static pyc_cost estimate(const pyc_plan *plan) {
    return pyc_cost_of_chain(plan);
}

const pyc_schedule pyc_broadcast_ring = {.make_round = make_round, .estimate = estimate};
