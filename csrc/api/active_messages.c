/* The calls of active messages. */
#include "am/am.h"
#include "api/work.h"

#include <stdlib.h>

#define RING_BYTES (512 * PYC_KIB)

static bool has_active_messages(pyc_context *context) {
    bool has_them = false;
    pyc_context_lock(context);
    PYC_LIST_FOR_EACH (node, &context->listeners)
        has_them |= PYC_CONTAINER_OF(node, pyc_listener, node)->scope == PYC_PROCESS_SCOPE;
    pyc_context_unlock(context);
    return has_them;
}

static void destroy(pyc_am *am) {
    pyc_worker_destroy(&am->worker);
    pyc_team_destroy(&am->team);
    free(am);
}

static void list_peer(pyc_am *am, int32_t rank) {
    pyc_am_peer *peer = &am->peers[rank];
    peer->is_tcp = !am->team.uses_shared_memory || !pyc_team_is_local(&am->team, rank);
    pyc_list_init(&peer->unsent);
    pyc_list_init(&peer->kept);
    peer->is_listed = true;
}

pyc_status pyc_am_create(pyc_context *context, bool shares_memory, pyc_am **result) {
    static const pyc_protocol protocol = {.progress = pyc_am_progress, .expected_back_ns = PYC_MS};
    if (context->fork_generation != pyc_fork_generation || !context->peers || context->is_closed ||
        has_active_messages(context))
        return pyc_fail(PYC_ERROR_STATE,
                        "active messages need a started context that has none yet");
    pyc_am *am = calloc(1, sizeof *am + (size_t)context->peer_count * sizeof(pyc_am_peer));
    if (!am)
        return pyc_fail_errno("set up active messages");
    am->idle_epoll_fd = -1;
    pyc_worker_init(&am->worker, &protocol, &am->team);
    pyc_status status =
        pyc_team_init(&am->team, context,
                      &(pyc_group_options){.id = PYC_PROCESS_SCOPE, .size = context->peer_count});
    am->team.uses_shared_memory = shares_memory;
    if (status == PYC_OK)
        status = pyc_endpoints_open(&am->worker.table, &am->team, PYC_CHANNEL_ACTIVE_MESSAGES,
                                    RING_BYTES);
    if (status != PYC_OK) {
        destroy(am);
        return status;
    }
    for (int32_t rank = 0; rank < am->team.size; rank++) {
        if (pyc_context_has_peer(context, rank))
            list_peer(am, rank);
    }
    for (pyc_am_queue queue = 0; queue < PYC_AM_QUEUE_COUNT; queue++)
        pyc_list_init(&am->queues[queue].messages);
    pyc_list_init(&am->calls);
    *result = am;
    return PYC_OK;
}

void pyc_am_close(pyc_am *am, int64_t timeout_ns) {
    pyc_work *flush = NULL;
    if (pyc_am_start_flush(am, timeout_ns, &flush) == PYC_OK)
        pyc_work_finish_call(flush);
    if (pyc_team_check_owner(&am->team) != PYC_OK)
        return;
    pyc_worker_lock(&am->worker);
    if (!am->worker.is_closed)
        pyc_am_shut_down(am);
    pyc_worker_unlock(&am->worker);
}

void pyc_am_free(pyc_am *am) {
    if (!am || !pyc_team_is_ours(&am->team))
        return;
    pyc_am_close(am, 0);
    destroy(am);
}

pyc_status pyc_am_add_peer(pyc_am *am, int32_t index, const pyc_peer *peer) {
    PYC_TRY(pyc_team_check_owner(&am->team));
    /* The worker's lock keeps a connection of the new peer parked until it is listed here. */
    pyc_worker_lock(&am->worker);
    bool is_free = index >= 0 && index < am->team.size && !am->peers[index].is_listed;
    if (is_free && !am->worker.is_closed) {
        pyc_context_lock(am->team.context);
        pyc_context_set_peer(am->team.context, index, peer);
        pyc_context_unlock(am->team.context);
        list_peer(am, index);
        pyc_am_activate(am, index);
    }
    pyc_worker_unlock(&am->worker);
    return is_free ? PYC_OK
                   : pyc_fail(PYC_ERROR_VALUE, "entry %d of the peer table is not free", index);
}

void pyc_am_watch(pyc_am *am, int32_t peer) {
    if (peer < 0 || peer >= am->team.size || !am->peers[peer].is_listed ||
        !pyc_team_is_ours(&am->team))
        return;
    pyc_worker_lock(&am->worker);
    if (!am->worker.is_closed)
        pyc_am_activate(am, peer);
    pyc_worker_unlock(&am->worker);
}

/* ---- Sending ---- */

static pyc_status check(const pyc_am *am, const pyc_am_message *message) {
    if (message->part_count > PYC_AM_MAX_PARTS)
        return pyc_fail(PYC_ERROR_VALUE,
                        "a message holds at most %u large arrays; stack some of them",
                        PYC_AM_MAX_PARTS);
    if (message->peer < 0 || message->peer >= am->team.size ||
        (unsigned)message->queue >= PYC_AM_QUEUE_COUNT || message->kind < PYC_AM_FIRST_KIND ||
        message->kind & (PYC_AM_TOO_LARGE | PYC_AM_RESET) ||
        (message->kind & PYC_AM_KEEP_LAST && !message->part_count))
        return pyc_fail(PYC_ERROR_VALUE, "the message's peer, queue or kind is out of range");
    if (!am->peers[message->peer].is_listed)
        return pyc_fail(PYC_ERROR_PEER_LOST, "the peer went before this process came");
    return PYC_OK;
}

static pyc_status start(pyc_am *am, const pyc_am_message *message, bool is_call, int64_t timeout_ns,
                        pyc_work **work) {
    PYC_TRY(message ? check(am, message) : PYC_OK);
    PYC_TRY(pyc_team_check_owner(&am->team));
    pyc_am_request *request = pyc_am_request_create(am, message, is_call, timeout_ns);
    if (!request)
        return pyc_fail_errno("allocate a message");
    *work = &request->work;
    if (message && !is_call)
        pyc_am_request_try(request);
    return PYC_OK;
}

pyc_status pyc_am_start_send(pyc_am *am, const pyc_am_message *message, int64_t timeout_ns,
                             pyc_work **work) {
    return start(am, message, false, timeout_ns, work);
}

pyc_status pyc_am_start_call(pyc_am *am, const pyc_am_message *message, int64_t timeout_ns,
                             pyc_work **work) {
    return start(am, message, true, timeout_ns, work);
}

pyc_status pyc_am_start_flush(pyc_am *am, int64_t timeout_ns, pyc_work **work) {
    return start(am, NULL, false, timeout_ns, work);
}

pyc_status pyc_am_finish(pyc_work *work, bool *was_sent, pyc_am_message **reply) {
    pyc_am_request *request = (pyc_am_request *)work;
    bool is_done = pyc_request_is_done(work);
    pyc_status status =
        is_done ? pyc_request_outcome(work) : pyc_team_check_owner(work->worker->team);
    *was_sent = request->was_sent;
    if (reply)
        *reply = is_done ? (pyc_am_message *)request->reply : NULL;
    pyc_work_free(work);
    return status;
}

pyc_status pyc_am_send(pyc_am *am, const pyc_am_message *message, int64_t timeout_ns,
                       bool *was_sent) {
    pyc_work *work = NULL;
    *was_sent = false;
    PYC_TRY(pyc_am_start_send(am, message, timeout_ns, &work));
    pyc_work_wait(work, 0);
    return pyc_am_finish(work, was_sent, NULL);
}

pyc_status pyc_am_call(pyc_am *am, const pyc_am_message *message, int64_t timeout_ns,
                       bool *was_sent, pyc_am_message **reply) {
    pyc_work *work = NULL;
    *was_sent = false;
    *reply = NULL;
    PYC_TRY(pyc_am_start_call(am, message, timeout_ns, &work));
    pyc_work_wait(work, 0);
    return pyc_am_finish(work, was_sent, reply);
}

/* ---- Receiving ---- */

pyc_status pyc_am_take(pyc_am *am, pyc_am_queue queue, int64_t timeout_ns,
                       pyc_am_message **message) {
    *message = NULL;
    if ((unsigned)queue >= PYC_AM_QUEUE_COUNT)
        return pyc_fail(PYC_ERROR_VALUE, "there is no such receive queue");
    PYC_TRY(pyc_team_check_owner(&am->team));
    pyc_worker_lock(&am->worker);
    *message = (pyc_am_message *)pyc_am_receive(am, queue, timeout_ns);
    bool is_closed = am->worker.is_closed;
    pyc_worker_unlock(&am->worker);
    return is_closed ? pyc_fail_with(&pyc_am_closed_error) : PYC_OK;
}

void pyc_am_hand_over(pyc_am *am) {
    if (!pyc_team_is_ours(&am->team))
        return;
    pyc_worker_lock(&am->worker);
    pyc_worker_hand_over(&am->worker);
    pyc_worker_unlock(&am->worker);
}

void pyc_am_message_free(pyc_am_message *message) {
    pyc_am_received_free((pyc_am_received *)message);
}
