#ifndef PYC_API_WORK_H
#define PYC_API_WORK_H

#include "api/group.h"

/* The second half of a blocking call: waits for the work, and frees it. */
pyc_status pyc_work_finish_call(pyc_work *work);
/* Runs the program's stall report and interrupt check. Without any lock. */
bool pyc_wait_is_interrupted(void);

#endif
