/* Which schedule runs a call. The choice uses only values that all ranks share. */
#ifndef PYC_SCHEDULE_SELECTION_H
#define PYC_SCHEDULE_SELECTION_H

#include "schedule/schedule.h"

#define PYC_SCRATCH_BYTES (2 * PYC_MIB)

/* The call has passed its checks, and outlives the plan. */
pyc_plan pyc_plan_for(const pyc_call *call, int32_t rank, int32_t size,
                      const pyc_topology *topology);
const pyc_schedule *pyc_schedule_for(const pyc_call *call, const pyc_plan *plan);

#endif
