#include "msg/team.h"

#include "base/clock.h"
#include "base/error.h"

#include <stdlib.h>

pyc_status pyc_team_init(pyc_team *team, pyc_context *context, const pyc_group_options *options) {
    pyc_context_retain(context);
    size_t size = (size_t)options->size;
    *team = (pyc_team){.context = context,
                       .scope = options->id,
                       .size = options->size,
                       .peers = calloc(2 * size + (size_t)context->peer_count, sizeof(int32_t)),
                       .timeout_ns = pyc_bounded_ns(options->timeout_ns),
                       .is_oversubscribed = options->oversubscribed};
    if (!team->peers)
        return pyc_fail_errno("allocate a group");
    team->names = team->peers + size;
    team->rank_of_peer = team->names + size;
    for (int32_t peer = 0; peer < context->peer_count; peer++)
        team->rank_of_peer[peer] = PYC_NOBODY;
    for (int32_t rank = 0; rank < team->size; rank++) {
        int32_t peer = team->peers[rank] = options->members ? options->members[rank] : rank;
        if (peer < 0 || peer >= context->peer_count || team->rank_of_peer[peer] != PYC_NOBODY)
            return pyc_fail(PYC_ERROR_VALUE, "rank %d is listed twice, or is not from 0 to %d",
                            peer, context->peer_count - 1);
        team->names[rank] = options->names ? options->names[rank] : peer;
        team->rank_of_peer[peer] = rank;
    }
    team->rank = team->rank_of_peer[context->self];
    if (team->rank == PYC_NOBODY)
        return pyc_fail(PYC_ERROR_VALUE, "rank %d is not a member of the group", context->self);
    return PYC_OK;
}

void pyc_team_destroy(pyc_team *team) {
    free(team->peers);
    pyc_context_release(team->context);
}

pyc_status pyc_team_check_owner(const pyc_team *team) {
    if (pyc_team_is_ours(team))
        return PYC_OK;
    return pyc_fail(
        PYC_ERROR_STATE, "this process was forked from %s. Make the call in the parent.",
        team->scope == PYC_PROCESS_SCOPE ? "an RPC worker, and is none"
                                         : "the one that created the group, and is no rank of it");
}
