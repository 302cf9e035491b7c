/* Which schedule runs a call. The choice uses only values that all ranks share. */
#ifndef PYC_SCHEDULE_SELECTION_H
#define PYC_SCHEDULE_SELECTION_H

#include "schedule/schedule.h"

#define PYC_SCRATCH_BYTES (2 * PYC_MIB)
/* A block's length, padded to a whole element of any dtype. */
#define PYC_SLOT_HEADER_BYTES UINT64_C(16)

/* The call has passed its checks, and outlives the plan. */
pyc_plan pyc_plan_for(const pyc_call *call, int32_t rank, int32_t size,
                      const pyc_topology *topology);
/* The cheapest of the call's algorithm, for which the plan is then prepared. */
const pyc_schedule *pyc_schedule_for(const pyc_call *call, pyc_plan *plan);

typedef struct {
    pyc_algorithm algorithm;
    const pyc_schedule *schedule;
} pyc_candidate;

/* The list ends with one that has no schedule. */
const pyc_candidate *pyc_candidates_of(pyc_collective collective);
bool pyc_schedule_rounds_once(const pyc_schedule *schedule, const pyc_plan *plan);
/* The longest stripe of any call, as sums. */
size_t pyc_stripe_bytes(const pyc_topology *topology);

#endif
