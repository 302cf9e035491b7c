/* A group is made of parts that only their own folders open. */
#ifndef PYC_API_GROUP_H
#define PYC_API_GROUP_H

#include "base/descriptor.h"
#include "base/error.h"
#include "coll/coll.h"
#include "p2p/p2p.h"

struct pyc_group {
    pyc_team team;
    pyc_membership membership;
    pyc_coll coll;
    pyc_p2p p2p;
    pyc_context *own_context; /* of one made from a unique id, which frees it; else NULL */
};

static inline bool pyc_group_is_ours(const pyc_group *group) {
    return pyc_team_is_ours(&group->team);
}

/* A group that its context knows, but that has not yet met its members. */
pyc_status pyc_group_allocate(pyc_context *context, const pyc_group_options *options,
                              pyc_group **group);

/* For what has kept a request from starting. If the cause is a shortage, the others are told at
 * once, since they may have started theirs. Returns the status of the thread's last error. */
pyc_status pyc_group_fail_to_start(pyc_group *group);
/* Each takes over the request, which may be NULL for lack of memory. */
pyc_status pyc_group_start_collective(pyc_group *group, pyc_coll_request *request, pyc_work **work);
pyc_status pyc_group_post(pyc_group *group, pyc_p2p_request *request, pyc_work **work);
pyc_status pyc_group_post_pair(pyc_group *group, pyc_p2p_request *send, pyc_p2p_request *receive,
                               pyc_work **work);

#endif
