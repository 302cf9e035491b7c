/* The real clock and wait for a task of a group. */
#ifndef PYC_ENGINE_WAITING_H
#define PYC_ENGINE_WAITING_H

#include "engine/group.h"

/* Runs the task in this thread, whose turn it is. A failure breaks the group. */
pyc_status pyc_group_drive(pyc_group *group, const pyc_signature *signature, pyc_task_step *step,
                           void *task);

#endif
