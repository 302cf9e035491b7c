/* A real group on a node that has no thread and no sockets, so that a test supplies the links. */
#ifndef TESTS_OFFLINE_GROUP_H
#define TESTS_OFFLINE_GROUP_H

#include "api/group.h"
#include "job.h"

enum { OFFLINE_GROUP_ID = 1 };

/* `hosts` is by rank, or NULL for one host. The peer of rank r has index r and id r + 1. */
pyc_group *offline_group_create(int32_t rank, int32_t size, const int32_t *hosts);
void offline_group_free(pyc_group *group);

/* A test that is linked with --wrap=pyc_group_drive defines this, and so runs each call's task. */
pyc_status __wrap_pyc_group_drive(pyc_group *group, const pyc_signature *signature,
                                  int64_t timeout_ns, pyc_task_step *step, void *task);

#endif
