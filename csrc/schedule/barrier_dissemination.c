/* Dissemination barrier. In round k each rank signals the one 2^k further on, so that after the
 * last round it has heard, at first or second hand, from all.
 *
 * Cost: ceil(log2 P) rounds of one empty message a rank. */
#include "schedule/schedule.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    if (index >= (uint64_t)pyc_log2_up(plan->size))
        return false;
    int64_t distance = INT64_C(1) << index;
    round->send.peer = pyc_ring_step(plan->rank, distance, plan->size);
    round->receive.peer = pyc_ring_step(plan->rank, -distance, plan->size);
    return true;
}

const pyc_schedule pyc_barrier_dissemination = {.make_round = make_round};
