/* Pipelined ring broadcast, for large arrays. From the root on, host after host, each rank passes
 * one segment to the next while it receives the following one.
 *
 * Cost: S + 1 rounds for S segments, and S + P - 2 one after another; the ranks send (P-1)n
 * elements in all, (H-1)n of them between hosts, and none more than n. */
#include "schedule/routes.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    uint64_t segments = pyc_piece_total(plan->count, plan->segment_count);
    pyc_range all = pyc_data_range(0, plan->count);
    pyc_chain_link link = pyc_chain_link_of(plan);
    if (index > 0 && link.outward != PYC_NOBODY)
        round->send = (pyc_transfer){link.outward, pyc_piece(all, plan->segment_count, index - 1)};
    if (index < segments && link.inward != PYC_NOBODY)
        round->receive = (pyc_transfer){link.inward, pyc_piece(all, plan->segment_count, index)};
    return index <= segments;
}

const pyc_schedule pyc_broadcast_ring = {.make_round = make_round};
