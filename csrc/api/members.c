/* What the members of a broken group can still learn of each other, over the control links. */
#include "api/checks.h"
#include "fault/membership.h"
#include "wireup/control.h"
#include "wireup/lifeline.h"

pyc_status pyc_group_retire(pyc_group *group, pyc_error *failure) {
    PYC_TRY(pyc_check_owner(group));
    pyc_context_lock(group->node);
    pyc_health_retire(group);
    *failure = group->health.failure.error;
    pyc_context_unlock(group->node);
    return PYC_OK;
}

static bool has_other_rank(const pyc_group *group, int32_t rank) {
    return rank >= 0 && rank < group->size && rank != group->rank &&
           group->fork_generation == pyc_fork_generation;
}

void pyc_group_post_note(pyc_group *group, int32_t rank, const pyc_note *note) {
    if (!has_other_rank(group, rank))
        return;
    pyc_message message = {.kind = PYC_MESSAGE_NOTE, .group_id = group->id, .note = *note};
    pyc_context_lock(group->node);
    pyc_control_send(group->node, group->members[rank].peer, &message);
    pyc_context_unlock(group->node);
}

void pyc_group_ping(pyc_group *group, int32_t rank) {
    if (!has_other_rank(group, rank))
        return;
    pyc_context_lock(group->node);
    pyc_health_probe(group, rank);
    pyc_context_unlock(group->node);
}

void pyc_group_member_state(pyc_group *group, int32_t rank, pyc_member_state *state) {
    *state = (pyc_member_state){0};
    if (!has_other_rank(group, rank))
        return;
    pyc_context_lock(group->node);
    const pyc_member *member = &group->members[rank];
    const pyc_remote *remote = &group->node->peers[member->peer];
    state->has_ended = member->farewell ? !member->has_retired
                                        : pyc_peer_has_surely_gone(group->node, member->peer);
    state->is_unreachable = remote->gone_ns || member->farewell;
    state->answered_ns = member->alive_ns;
    if (member->note)
        state->note = *member->note;
    pyc_context_unlock(group->node);
}
