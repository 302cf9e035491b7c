/* A real group on a context that has no thread and no sockets, so that a test supplies the links.
 */
#ifndef TESTS_OFFLINE_GROUP_H
#define TESTS_OFFLINE_GROUP_H

#include "api/group.h"
#include "job.h"

enum { OFFLINE_GROUP_ID = 1 };

/* `hosts` is by rank, or NULL for one host. The peer of rank r has index r and id r + 1. */
pyc_group *offline_group_create(int32_t rank, int32_t size, const int32_t *hosts);
void offline_group_free(pyc_group *group);

/* The link's `close` is called with the worker's. */
void offline_connect(pyc_worker *worker, int32_t rank, pyc_link *link);

#endif
