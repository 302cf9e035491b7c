/* Binomial-tree broadcast, for small arrays. The ranks that hold the data double in each round.
 *
 * Cost: ceil(log2 P) rounds; the ranks send (P-1)n elements in all, the root n in each round. */
#include "schedule/schedule.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    if (index >= (uint64_t)pyc_log2_up(plan->size))
        return false;
    int64_t holders = INT64_C(1) << index;
    int32_t position = pyc_ring_step(plan->rank, -plan->root, plan->size);
    pyc_range all = pyc_data_range(0, plan->count);
    if (position < holders && position + holders < plan->size)
        round->send = (pyc_transfer){pyc_ring_step(plan->rank, holders, plan->size), all};
    else if (position >= holders && position < 2 * holders)
        round->receive = (pyc_transfer){pyc_ring_step(plan->rank, -holders, plan->size), all};
    return true;
}

const pyc_schedule pyc_broadcast_tree = {.make_round = make_round};
