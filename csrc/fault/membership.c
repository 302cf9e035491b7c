#include "fault/membership.h"

#include "base/descriptor.h"
#include "base/error.h"
#include "fault/describe.h"
#include "wireup/control.h"
#include "wireup/lifeline.h"

#include <stdlib.h>

static pyc_group *find_group(const pyc_context *node, uint64_t id) {
    pyc_group *group = node->groups;
    while (group && group->id != id)
        group = group->next;
    return group;
}

static void wake(const pyc_group *group) {
    if (group && group->wake_fd >= 0)
        pyc_event_signal(group->wake_fd);
    if (group && group->mailbox.wake_fd >= 0)
        pyc_event_signal(group->mailbox.wake_fd);
}

static void tell_courier(pyc_context *node) {
    atomic_fetch_add(&node->news, 1);
    if (node->news_fd >= 0)
        pyc_event_signal(node->news_fd);
}

void pyc_health_wake(pyc_context *node, uint64_t group_id) {
    tell_courier(node);
    pyc_group *group = find_group(node, group_id);
    if (group)
        atomic_fetch_add(&group->mailbox.connections, 1);
    wake(group);
}

static void raise_alarm(pyc_group *group) {
    /* Relaxed: it only sends readers to the lock. */
    atomic_store_explicit(&group->is_troubled, true, memory_order_relaxed);
    wake(group);
}

static bool is_neighbour(const pyc_group *group, int32_t rank) {
    return group->node->peers[group->members[rank].peer].control != NULL;
}

static void tell_neighbours(pyc_group *group, pyc_message *message) {
    message->group_id = group->id;
    for (int32_t rank = 0; rank < group->size; rank++) {
        if (is_neighbour(group, rank))
            pyc_control_send(group->node, group->members[rank].peer, message);
    }
}

void pyc_health_join(pyc_group *group) {
    group->next = group->node->groups;
    group->node->groups = group;
    for (int64_t distance = 1; distance < group->size; distance *= 2) {
        int32_t ahead = pyc_ring_step(group->rank, distance, group->size);
        int32_t behind = pyc_ring_step(group->rank, -distance, group->size);
        pyc_connection_want_control(group->node, group->members[ahead].peer);
        pyc_connection_want_control(group->node, group->members[behind].peer);
    }
}

/* ---- Failures ---- */

void pyc_health_fail(pyc_group *group, uint64_t sequence, const pyc_error *error) {
    pyc_health *health = &group->health;
    if (health->has_failed)
        return;
    health->has_failed = true;
    health->failure = (pyc_failure){.sequence = sequence, .error = *error};
    tell_neighbours(group, &(pyc_message){.kind = PYC_MESSAGE_FAILURE, .failure = health->failure});
    pyc_lifelines_connect(group); /* the cause may have reset them, and a shrink will need them */
    raise_alarm(group);
}

void pyc_health_fail_here(pyc_group *group, const pyc_error *error) {
    pyc_error named = pyc_describe_own_failure(group, error);
    uint64_t calls = pyc_recorder_calls(&group->recorder);
    pyc_health_fail(group, calls ? calls - 1 : 0, &named);
}

void pyc_health_fail_node(pyc_context *node, const pyc_error *error) {
    pyc_error cause = *error; /* telling the neighbours can overwrite the thread's last error */
    for (pyc_group *group = node->groups; group; group = group->next)
        pyc_health_fail_here(group, &cause);
}

static bool is_loss(const pyc_error *error) {
    return error->status == PYC_ERROR_PEER_LOST || error->status == PYC_ERROR_TIMEOUT;
}

void pyc_health_retire(pyc_group *group) {
    pyc_health *health = &group->health;
    health->is_retired = true;
    pyc_error reason = health->loss_elsewhere;
    if (!is_loss(&reason))
        reason = pyc_describe_own_failure(
            group, &(pyc_error){.status = PYC_ERROR_PEER_LOST,
                                .message = "it called shrink_group(). Call that too, to go on."});
    pyc_health_fail(group, pyc_recorder_calls(&group->recorder), &reason);
    health->was_reported = true;
}

pyc_group *pyc_health_parent(const pyc_group *group) {
    pyc_group *oldest = group->node->groups;
    while (oldest && oldest->next)
        oldest = oldest->next;
    return oldest && oldest != group && !oldest->health.was_reported ? oldest : NULL;
}

pyc_status pyc_health_report(pyc_group *group) {
    if (!group->health.was_reported && is_loss(&group->health.failure.error)) {
        for (pyc_group *each = group->node->groups; each; each = each->next)
            each->health.loss_elsewhere = group->health.failure.error;
    }
    group->health.was_reported = true;
    return pyc_fail_with(&group->health.failure.error);
}

static void note_death(pyc_group *group, int32_t peer) {
    int32_t rank = group->rank_of_peer[peer];
    if (rank == PYC_NOBODY || group->members[rank].farewell ||
        group->health.dead_rank != PYC_NOBODY)
        return;
    group->health.dead_rank = rank;
    group->health.death_ns = pyc_now_ns();
    tell_neighbours(group, &(pyc_message){.kind = PYC_MESSAGE_DEATH, .rank = peer});
    raise_alarm(group);
}

void pyc_health_peer_has_gone(pyc_context *node, int32_t peer, bool has_died) {
    if (!node->peers[peer].gone_ns)
        node->peers[peer].gone_ns = pyc_now_ns();
    tell_courier(node);
    for (pyc_group *group = node->groups; group; group = group->next) {
        if (has_died)
            note_death(group, peer);
        wake(group);
    }
}

/* ---- Comparing calls ---- */

void pyc_health_probe(pyc_group *group, int32_t rank) {
    pyc_message probe = {.kind = PYC_MESSAGE_PROBE, .group_id = group->id};
    pyc_recorder_excerpt(&group->recorder, &probe.excerpt);
    pyc_control_send(group->node, group->members[rank].peer, &probe);
}

void pyc_health_compare(pyc_group *group, int32_t rank, const pyc_excerpt *excerpt) {
    pyc_signature own, their;
    if (!group->health.has_failed &&
        pyc_recorder_first_difference(&group->recorder, excerpt, &own, &their)) {
        pyc_error error = pyc_describe_mismatch(group, &own, rank, &their);
        pyc_health_fail(group, own.sequence, &error);
    }
}

/* ---- Leaving ---- */

bool pyc_health_close(pyc_group *group) {
    bool was_closed = group->health.is_closed;
    group->health.is_closed = true;
    raise_alarm(group);
    return was_closed;
}

void pyc_health_abandon_call(pyc_group *group) {
    pyc_health_fail_here(
        group,
        &(pyc_error){.status = PYC_ERROR_PEER_LOST,
                     .message = "it exited or destroyed the group in the middle of a call."});
}

void pyc_health_say_farewell(pyc_group *group) {
    for (int32_t rank = 0; rank < group->size; rank++) {
        pyc_member *member = &group->members[rank];
        if (member->farewell)
            pyc_health_compare(group, rank, member->farewell);
        member->owes_answer = is_neighbour(group, rank);
    }
    const pyc_health *health = &group->health;
    if (health->is_retired)
        tell_neighbours(group, &(pyc_message){.kind = PYC_MESSAGE_RETIRED});
    else if (!health->has_failed && is_loss(&health->loss_elsewhere))
        tell_neighbours(group, &(pyc_message){.kind = PYC_MESSAGE_CAUSE,
                                              .failure.error = health->loss_elsewhere});
    pyc_message farewell = {.kind = PYC_MESSAGE_FAREWELL};
    pyc_recorder_excerpt(&group->recorder, &farewell.excerpt);
    tell_neighbours(group, &farewell);
}

bool pyc_health_farewell_is_noted(const pyc_group *group) {
    for (int32_t rank = 0; rank < group->size; rank++) {
        if (group->members[rank].owes_answer && is_neighbour(group, rank))
            return false;
    }
    return true;
}

/* A rank that only sends can finish a call that `other` never makes. */
static void check_surplus(pyc_group *group, int32_t rank, const pyc_excerpt *excerpt, int32_t other,
                          uint64_t other_calls) {
    for (uint64_t i = 0; i < pyc_excerpt_length(excerpt) && !group->health.has_failed; i++) {
        const pyc_signature *call = &excerpt->latest[i];
        if (call->sequence >= other_calls && !(call->collective & PYC_SIGNATURE_REFUSED_BIT)) {
            pyc_error error = pyc_describe_surplus(group, rank, call, other);
            pyc_health_fail(group, call->sequence, &error);
        }
    }
}

pyc_status pyc_health_leave(pyc_group *group) {
    pyc_excerpt own;
    pyc_recorder_excerpt(&group->recorder, &own);
    for (int32_t rank = 0; rank < group->size; rank++) {
        const pyc_excerpt *their = group->members[rank].farewell;
        if (their) {
            check_surplus(group, group->rank, &own, rank, their->calls);
            check_surplus(group, rank, their, group->rank, own.calls);
        }
    }
    pyc_group **place = &group->node->groups;
    while (*place != group)
        place = &(*place)->next;
    *place = group->next;
    pyc_connections_forget_group(group->node, group->id);
    const pyc_health *health = &group->health;
    bool is_news = health->has_failed && !health->was_reported &&
                   health->failure.error.status == PYC_ERROR_MISMATCH;
    return is_news ? pyc_health_report(group) : PYC_OK;
}

/* ---- Messages ---- */

static void note_farewell(pyc_group *group, int32_t rank, const pyc_excerpt *excerpt) {
    pyc_member *member = &group->members[rank];
    /* Without memory this rank learns of the departure later, as a link that has closed. */
    if (!member->farewell && (member->farewell = malloc(sizeof *member->farewell)))
        *member->farewell = *excerpt;
    raise_alarm(group);
}

static void repeat_news(pyc_group *group, int32_t peer) {
    const pyc_health *health = &group->health;
    if (health->dead_rank != PYC_NOBODY)
        pyc_control_send(group->node, peer,
                         &(pyc_message){.kind = PYC_MESSAGE_DEATH,
                                        .rank = group->members[health->dead_rank].peer,
                                        .group_id = group->id});
    if (health->has_failed)
        pyc_control_send(group->node, peer,
                         &(pyc_message){.kind = PYC_MESSAGE_FAILURE,
                                        .group_id = group->id,
                                        .failure = health->failure});
}

void pyc_health_repeat_news(pyc_context *node, int32_t peer) {
    for (pyc_group *group = node->groups; group; group = group->next) {
        if (group->rank_of_peer[peer] != PYC_NOBODY)
            repeat_news(group, peer);
        pyc_lifelines_connect(group);
    }
}

static void hear_from_member(pyc_group *group, int32_t rank, const pyc_message *message) {
    pyc_member *member = &group->members[rank];
    switch (message->kind) {
    case PYC_MESSAGE_FAREWELL:
    case PYC_MESSAGE_PROBE:
        /* Its control link may be younger than the news. */
        repeat_news(group, member->peer);
        pyc_health_compare(group, rank, &message->excerpt);
        if (message->kind == PYC_MESSAGE_FAREWELL)
            note_farewell(group, rank, &message->excerpt);
        break;
    case PYC_MESSAGE_ALIVE:
        member->alive_ns = pyc_now_ns();
        member->alive_calls = message->calls;
        member->awaited_rank = group->rank_of_peer[message->rank] == PYC_NOBODY
                                   ? rank
                                   : group->rank_of_peer[message->rank];
        break;
    case PYC_MESSAGE_NOTED:
        member->owes_answer = false;
        wake(group);
        break;
    case PYC_MESSAGE_RETIRED:
        member->has_retired = true;
        break;
    case PYC_MESSAGE_CAUSE:
        if (member->cause || (member->cause = malloc(sizeof *member->cause)))
            *member->cause = message->failure.error;
        break;
    case PYC_MESSAGE_NOTE:
        if (member->note || (member->note = malloc(sizeof *member->note)))
            *member->note = message->note;
        break;
    case PYC_MESSAGE_DEATH:
        note_death(group, message->rank);
        break;
    case PYC_MESSAGE_FAILURE:
        pyc_health_fail(group, message->failure.sequence, &message->failure.error);
        break;
    }
}

void pyc_health_hear(pyc_context *node, int32_t peer, const pyc_message *message) {
    pyc_group *group = find_group(node, message->group_id);
    if (group && group->rank_of_peer[peer] != PYC_NOBODY)
        hear_from_member(group, group->rank_of_peer[peer], message);

    /* These are answered even for a group that is not yet, or no longer, here. */
    if (message->kind == PYC_MESSAGE_PROBE || message->kind == PYC_MESSAGE_FAREWELL) {
        bool is_probe = message->kind == PYC_MESSAGE_PROBE;
        pyc_message answer = {.kind = is_probe ? PYC_MESSAGE_ALIVE : PYC_MESSAGE_NOTED,
                              .group_id = message->group_id};
        bool awaits = group && pyc_now_ns() - group->health.awaited_ns < 4 * PYC_TICK_NS;
        answer.rank = awaits ? group->members[group->health.awaited_rank].peer : node->self;
        answer.calls = group ? pyc_recorder_calls(&group->recorder) : 0;
        pyc_control_send(node, peer, &answer);
    }
}
