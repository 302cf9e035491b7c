/* The processes that talk to each other under one scope: a group's members, or all of a context's
 * peers. A "rank" counts within the team, and a "peer" is an index of the context's peer table.
 * Constant once its members have agreed on the transport. */
#ifndef PYC_MSG_TEAM_H
#define PYC_MSG_TEAM_H

#include "base/descriptor.h"
#include "schedule/schedule.h"
#include "wireup/context.h"

typedef struct {
    pyc_context *context;
    uint64_t scope;
    int32_t rank, size;
    int32_t *peers, *names;     /* by rank; a name is its rank in messages for people */
    int32_t *rank_of_peer;      /* PYC_NOBODY for those outside */
    _Atomic int64_t timeout_ns; /* the one exception: any thread may replace it */
    bool is_oversubscribed, uses_shared_memory;
} pyc_team;

/* Without `members`, they are the first peers. Destroy the team whatever the outcome. */
pyc_status pyc_team_init(pyc_team *team, pyc_context *context, const pyc_group_options *options);
void pyc_team_destroy(pyc_team *team);

/* False in a forked child, which must take no lock of the core. Only the API's entries need to ask,
 * since nothing that could fork runs below them. */
static inline bool pyc_team_is_ours(const pyc_team *team) {
    return team->context->fork_generation == pyc_fork_generation;
}

/* The same, as an error. */
pyc_status pyc_team_check_owner(const pyc_team *team);

static inline bool pyc_team_is_local(const pyc_team *team, int32_t rank) {
    return pyc_context_is_local(team->context, team->peers[rank]);
}

/* With the context's lock, for all but its `entry`. */
static inline pyc_remote *pyc_team_remote(const pyc_team *team, int32_t rank) {
    return &team->context->peers[team->peers[rank]];
}

#endif
