/* Pipelined ring broadcast, for large arrays. From the root on, each rank passes one segment to
 * the next while it receives the following one.
 *
 * Cost: S + 1 rounds for S segments, and S + P - 2 one after another; the ranks send (P-1)n
 * elements in all, and none more than n. */
#include "schedule/schedule.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    uint64_t segments = pyc_piece_total(plan->count, plan->segment_count);
    pyc_range all = pyc_data_range(0, plan->count);
    int32_t next = pyc_ring_step(plan->rank, 1, plan->size);
    int32_t previous = pyc_ring_step(plan->rank, -1, plan->size);
    if (index > 0 && next != plan->root)
        round->send = (pyc_transfer){next, pyc_piece(all, plan->segment_count, index - 1)};
    if (index < segments && plan->rank != plan->root)
        round->receive = (pyc_transfer){previous, pyc_piece(all, plan->segment_count, index)};
    return index <= segments;
}

const pyc_schedule pyc_broadcast_ring = {.make_round = make_round};
