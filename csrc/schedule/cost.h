/* The cost model: latency, plus bytes over bandwidth. The patterns that several schedules share
 * state their costs here. A host's ranks share its link. */
#ifndef PYC_SCHEDULE_COST_H
#define PYC_SCHEDULE_COST_H

#include "schedule/schedule.h"

uint64_t pyc_cost_ns(const pyc_plan *plan, pyc_cost cost);

/* Each rank passes `count` elements to one neighbour, and the ring or chain leaves each host once.
 */
pyc_cost pyc_cost_of_ring(const pyc_plan *plan, uint64_t rounds, uint64_t count);
/* Each rank sends `count` elements, with no regard to hosts. */
pyc_cost pyc_cost_of_exchange(const pyc_plan *plan, uint64_t rounds, uint64_t count);
/* The same, in equal parts to all the others. */
pyc_cost pyc_cost_of_pairwise(const pyc_plan *plan, uint64_t rounds, uint64_t count);
/* The whole array goes along a chain of all ranks, chunk by chunk. */
pyc_cost pyc_cost_of_chain(const pyc_plan *plan);
/* It goes over each level of the tree of patterns.h, in that many messages. */
pyc_cost pyc_cost_of_tree(const pyc_plan *plan, uint64_t chunks);

static inline pyc_cost pyc_cost_with_copies(pyc_cost cost, uint64_t count) {
    cost.copied_count += count;
    return cost;
}

#endif
