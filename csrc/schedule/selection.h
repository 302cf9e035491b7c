/* Which schedule runs a call. The choice uses only values that all ranks share. */
#ifndef PYC_SCHEDULE_SELECTION_H
#define PYC_SCHEDULE_SELECTION_H

#include "schedule/schedule.h"

#define PYC_SCRATCH_BYTES (2 * PYC_MIB)

pyc_plan pyc_plan_for(const pyc_call *call, int32_t rank, int32_t size);
/* The call has passed its checks. */
const pyc_schedule *pyc_schedule_for(const pyc_call *call, int32_t size);

static inline bool pyc_collective_reduces(pyc_collective collective) {
    return collective == PYC_COLLECTIVE_ALL_REDUCE;
}

static inline bool pyc_collective_has_root(pyc_collective collective) {
    return collective == PYC_COLLECTIVE_BROADCAST;
}

#endif
