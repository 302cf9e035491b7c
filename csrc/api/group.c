/* A group's life, from its allocation to its farewell. None of this waits for a call. */
#include "api/group.h"

#include <stdio.h>
#include <stdlib.h>

/* ---- Starting requests ---- */

pyc_status pyc_group_check_owner(const pyc_group *group) {
    return pyc_team_check_owner(&group->team);
}

pyc_status pyc_group_fail_to_start(pyc_group *group) {
    pyc_error cause = *pyc_last_error();
    if (cause.status == PYC_ERROR_SYSTEM)
        pyc_group_abort(group, PYC_ERROR_SYSTEM, cause.message);
    else if (cause.status == PYC_ERROR_MISMATCH)
        pyc_membership_note_seen(&group->membership, &cause, false);
    return pyc_fail_with(&cause);
}

static pyc_status started(pyc_group *group, pyc_work *request, pyc_status status, pyc_work **work) {
    if (status != PYC_OK)
        return pyc_group_fail_to_start(group);
    *work = request;
    return PYC_OK;
}

pyc_status pyc_group_start_collective(pyc_group *group, pyc_coll_request *request,
                                      pyc_work **work) {
    if (!request)
        return started(group, NULL, pyc_fail_errno("allocate a call"), work);
    request->work.group = group;
    return started(group, &request->work, pyc_coll_submit(&group->coll, request), work);
}

pyc_status pyc_group_post(pyc_group *group, pyc_p2p_request *request, pyc_work **work) {
    if (!request)
        return started(group, NULL, pyc_fail_errno("allocate a transfer"), work);
    request->work.group = group;
    return started(group, &request->work, pyc_p2p_post(&group->p2p, request), work);
}

pyc_status pyc_group_post_pair(pyc_group *group, pyc_p2p_request *send, pyc_p2p_request *receive,
                               pyc_work **work) {
    if (send && receive) {
        pyc_p2p_pair(send, receive);
        return pyc_group_post(group, receive, work);
    }
    free(send);
    free(receive);
    return pyc_group_post(group, NULL, work);
}

pyc_status pyc_group_start_share_array(pyc_group *group, uint64_t bytes, pyc_work *reservation,
                                       pyc_shared_array **array, pyc_work **work) {
    *array = NULL;
    PYC_TRY(pyc_group_check_owner(group));
    return pyc_group_start_collective(
        group, pyc_coll_request_shared_array(bytes, reservation, array), work);
}

pyc_status pyc_group_reserve(pyc_group *group, pyc_work **reservation) {
    PYC_TRY(pyc_group_check_owner(group));
    if (pyc_coll_reserve(&group->coll, reservation) != PYC_OK)
        return pyc_group_fail_to_start(group);
    (*reservation)->group = group;
    return PYC_OK;
}

void pyc_reservation_pass(pyc_work *reservation, uint64_t thread) {
    if (pyc_group_is_ours(reservation->group))
        pyc_coll_pass(reservation, (pthread_t)thread);
}

void pyc_reservation_release(pyc_work *reservation, pyc_collective refused) {
    if (pyc_group_is_ours(reservation->group))
        pyc_coll_release(reservation, refused);
}

pyc_status pyc_group_set_timeout(pyc_group *group, int64_t timeout_ns) {
    PYC_TRY(pyc_group_check_owner(group));
    if (timeout_ns <= 0)
        return pyc_fail(PYC_ERROR_VALUE, "a group's timeout must be longer than zero");
    group->team.timeout_ns = pyc_bounded_ns(timeout_ns);
    return PYC_OK;
}

/* ---- Calls that fail ---- */

static pyc_error error_of(pyc_status status, const char *message) {
    bool breaks = status >= PYC_ERROR_MISMATCH && status <= PYC_ERROR_SYSTEM;
    pyc_error error = {.status = breaks ? status : PYC_ERROR_PEER_LOST};
    snprintf(error.message, sizeof error.message, "%s", message);
    return error;
}

void pyc_group_abort(pyc_group *group, pyc_status status, const char *message) {
    if (!pyc_group_is_ours(group) || group->membership.is_closed)
        return;
    pyc_error cause = error_of(status, message);
    pyc_error failure = pyc_membership_abort(&group->membership, &cause);
    pyc_membership_note_seen(&group->membership, &failure, false);
    pyc_coll_cancel(&group->coll, &failure);
    pyc_p2p_cancel(&group->p2p, &failure);
}

pyc_status pyc_group_refuse(pyc_group *group, pyc_collective collective) {
    PYC_TRY(pyc_group_check_owner(group));
    /* Whatever a C caller has passed, it counts as a call. */
    collective =
        (unsigned)collective < PYC_COLLECTIVE_COUNT ? collective : PYC_COLLECTIVE_COUNT + 1;
    return pyc_coll_refuse(&group->coll, collective) == PYC_OK ? PYC_OK
                                                               : pyc_group_fail_to_start(group);
}

uint64_t pyc_group_mark(const pyc_group *group) {
    return atomic_load_explicit(&group->coll.submissions, memory_order_relaxed);
}

void pyc_group_unwind(pyc_group *group, uint64_t mark, pyc_collective collective, pyc_status status,
                      const char *reason) {
    if (!pyc_group_is_ours(group))
        return;
    pyc_error kept = *pyc_last_error();
    if (reason)
        pyc_group_abort(group, status, reason);
    else if (pyc_coll_holds_reservation(&group->coll, mark))
        pyc_group_abort(group, PYC_ERROR_PEER_LOST, "it was interrupted in the middle of a call.");
    else if (collective != PYC_COLLECTIVE_COUNT && pyc_group_mark(group) == mark)
        pyc_group_refuse(group, collective);
    pyc_fail_with(&kept);
}

/* ---- Creating ---- */

pyc_status pyc_group_allocate(pyc_context *context, const pyc_group_options *options,
                              pyc_group **result) {
    pyc_group *group = calloc(1, sizeof *group);
    if (!group)
        return pyc_fail_errno("allocate a group");
    group->membership.keeps_going = options->keeps_going;
    pyc_status status = pyc_team_init(&group->team, context, options);
    if (status == PYC_OK && (status = pyc_membership_join(&group->membership, &group->team,
                                                          options->is_traced)) != PYC_OK)
        pyc_membership_destroy(&group->membership);
    if (status != PYC_OK) {
        pyc_team_destroy(&group->team);
        free(group);
        return status;
    }
    *result = group;
    pyc_p2p_init(&group->p2p, &group->membership);
    return pyc_coll_init(&group->coll, &group->membership) == PYC_OK
               ? PYC_OK
               : pyc_group_fail_to_start(group);
}

void pyc_context_abandon_group(pyc_context *context, uint64_t id, int32_t name, pyc_status status,
                               const char *reason) {
    if (context->fork_generation != pyc_fork_generation || !context->peers)
        return;
    pyc_error cause = error_of(status, reason),
              error = pyc_describe_own_failure(context, name, &cause);
    pyc_membership_abandon(context, id, &error);
}

static int32_t own_name(const pyc_context *context, const pyc_group_options *options) {
    for (int32_t rank = 0; options->names && rank < options->size; rank++) {
        if (options->members[rank] == context->self)
            return options->names[rank];
    }
    return context->self;
}

pyc_status pyc_group_start_create(pyc_context *context, const pyc_group_options *options,
                                  pyc_group **group, pyc_work **work) {
    *group = NULL;
    if (context->fork_generation != pyc_fork_generation || !context->peers || context->is_closed)
        return pyc_fail(PYC_ERROR_STATE,
                        "a group needs a context that this process has started and not closed");
    if (options->id == 0 || options->id == PYC_PROCESS_SCOPE || !options->members ||
        options->size < 1 || options->timeout_ns <= 0 || options->creation_timeout_ns < 0)
        return pyc_fail(PYC_ERROR_VALUE, "a group's id, size and timeout must be positive");
    pyc_status status = pyc_group_allocate(context, options, group);
    if (status == PYC_ERROR_SYSTEM && !*group)
        pyc_context_abandon_group(context, options->id, own_name(context, options), status,
                                  pyc_last_error()->message);
    PYC_TRY(status);
    return pyc_group_start_collective(
        *group, pyc_coll_request_creation(&(*group)->team, options->creation_timeout_ns), work);
}

int32_t pyc_group_rank(const pyc_group *group) {
    return group->team.rank;
}

int32_t pyc_group_size(const pyc_group *group) {
    return group->team.size;
}

bool pyc_group_uses_shared_memory(const pyc_group *group) {
    return group->team.uses_shared_memory;
}

bool pyc_group_has_segment(const pyc_group *group) {
    return group->coll.task.segment.memory != NULL;
}

bool pyc_group_has_single_copy(const pyc_group *group) {
    const pyc_segment *segment = &group->coll.task.segment;
    return segment->memory && !pyc_region_of(segment, segment->rank)->cannot_read;
}

pyc_shared_array *pyc_group_find_shared_array(const pyc_group *group, const void *address) {
    return pyc_shared_array_find(&group->coll.task.segment, address, 0);
}

/* ---- Agreeing on who is left ---- */

pyc_status pyc_group_retire(pyc_group *group, pyc_error *failure) {
    PYC_TRY(pyc_group_check_owner(group));
    *failure = pyc_membership_retire(&group->membership);
    return PYC_OK;
}

static bool has_other_rank(const pyc_group *group, int32_t rank) {
    return rank >= 0 && rank < group->team.size && rank != group->team.rank &&
           pyc_group_is_ours(group);
}

void pyc_group_post_note(pyc_group *group, int32_t rank, const pyc_note *note) {
    if (has_other_rank(group, rank))
        pyc_membership_post_note(&group->membership, rank, note);
}

void pyc_group_ping(pyc_group *group, int32_t rank) {
    if (!has_other_rank(group, rank))
        return;
    pyc_membership_lock(&group->membership);
    pyc_membership_probe(&group->membership, rank);
    pyc_membership_unlock(&group->membership);
}

int32_t pyc_group_note_senders(pyc_group *group, int32_t *ranks) {
    return pyc_group_is_ours(group) ? pyc_membership_note_senders(&group->membership, ranks) : 0;
}

void pyc_group_member_state(pyc_group *group, int32_t rank, pyc_member_state *state) {
    *state = has_other_rank(group, rank) ? pyc_membership_state_of(&group->membership, rank)
                                         : (pyc_member_state){0};
}

/* ---- Leaving ---- */

void pyc_group_stop_receiving(pyc_group *group) {
    if (pyc_group_is_ours(group))
        pyc_p2p_stop_receiving(&group->p2p);
}

pyc_status pyc_group_close(pyc_group *group) {
    if (!pyc_group_is_ours(group) || pyc_membership_close(&group->membership))
        return PYC_OK;
    pyc_p2p_stop(&group->p2p);
    pyc_coll_stop(&group->coll);
    /* The links stay open until the farewell has been heard, or their end would look like a loss.
     */
    pyc_status status = pyc_membership_leave(&group->membership);
    pyc_p2p_close(&group->p2p);
    pyc_coll_close(&group->coll);
    return status;
}

void pyc_group_free(pyc_group *group) {
    if (!group || !pyc_group_is_ours(group))
        return;
    pyc_group_close(group);
    /* Either thread may still be closing the whole group, from a stall report. */
    pyc_progress_thread_stop(&group->p2p.thread, &group->p2p.worker);
    pyc_progress_thread_stop(&group->coll.thread, &group->coll.worker);
    pyc_p2p_destroy(&group->p2p);
    pyc_coll_destroy(&group->coll);
    pyc_membership_destroy(&group->membership);
    pyc_team_destroy(&group->team);
    pyc_context_free(group->own_context);
    free(group);
}
