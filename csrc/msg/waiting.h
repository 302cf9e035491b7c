/* The real clock and wait for a task of a group. */
#ifndef PYC_ENGINE_WAITING_H
#define PYC_ENGINE_WAITING_H

#include "api/group.h"

/* Spinning answers in a fraction of a microsecond, and being woken takes some tens. Yielding lies
 * between, and lets a rank that shares the CPU run. */
#define PYC_SPIN_NS (50 * PYC_US)
#define PYC_YIELD_NS (1 * PYC_MS)

int64_t pyc_read_clock(void *context);
/* From now on this thread sleeps early, since the program's own threads want the CPU. */
void pyc_waiting_enter_background(void);

/* Runs the task in this thread, whose turn it is. A failure breaks the group. A timeout of 0 is
 * the group's. */
pyc_status pyc_group_drive(pyc_group *group, const pyc_signature *signature, int64_t timeout_ns,
                           pyc_task_step *step, void *task);

#endif
