/* What a group's threads do with its transfers: post them, wait for them, and end them. */
#include "base/error.h"
#include "p2p/p2p.h"

#include <sched.h>
#include <stdlib.h>

#define SEND_FLAGS (uint32_t)(PYC_SEND_SYNCHRONOUS | PYC_SEND_BUFFER_SELF)

void pyc_p2p_init(pyc_p2p *p2p, pyc_membership *membership) {
    static const pyc_protocol protocol = {pyc_p2p_progress, pyc_p2p_check, 0};
    pyc_worker_init(&p2p->worker, &protocol, membership->team);
    p2p->membership = membership;
    pyc_list_init(&p2p->requests);
    pyc_list_init(&p2p->unexpected);
    pyc_list_init(&p2p->probes);
}

static pyc_status open_peers(pyc_p2p *p2p) {
    const pyc_team *team = p2p->worker.team;
    pyc_p2p_peer *peers = calloc((size_t)team->size, sizeof *peers);
    pyc_status status = peers ? pyc_endpoints_open(&p2p->worker.table, team, PYC_CHANNEL_P2P,
                                                   pyc_endpoints_ring_bytes(team))
                              : pyc_fail_errno("set up point-to-point transfers");
    if (status != PYC_OK) {
        free(peers);
        return status;
    }
    for (int32_t rank = 0; rank < team->size; rank++) {
        pyc_list_init(&peers[rank].unmatched);
        pyc_list_init(&peers[rank].outgoing);
        pyc_list_init(&peers[rank].cleared);
        pyc_list_init(&peers[rank].reading);
    }
    p2p->peers = peers;
    return PYC_OK;
}

void pyc_p2p_request_init(pyc_p2p_request *request, const pyc_p2p_op *op, bool is_background) {
    request->work =
        (pyc_work){.kind = PYC_REQUEST_TRANSFER, .is_background = is_background, .peer = op->peer};
    pyc_list_init(&request->queue);
    request->entries[0].table = request->entries[1].table = NULL;
    request->role = op->is_send ? PYC_P2P_SEND : PYC_P2P_RECEIVE;
    request->flags = op->flags & (op->is_send ? SEND_FLAGS : ~SEND_FLAGS);
    request->allocated = NULL;
    request->partner = NULL;
    request->has_ended = false;
    request->is_from_any = op->peer == PYC_ANY_RANK;
    request->header =
        (pyc_p2p_header){.dtype = (uint16_t)op->dtype, .tag = op->tag, .count = op->count};
    if (request->flags & PYC_RECEIVE_ANY_TAG)
        request->header.tag = PYC_ANY_TAG;
    if (op->dtype == PYC_DTYPE_BYTES)
        memcpy(&request->header.label, op->type_label, sizeof request->header.label);
    request->data = op->data;
    atomic_init(&request->token, 0);
    request->read_bytes = request->moved_bytes = 0;
    request->deadline = (pyc_p2p_deadline){0};
}

void pyc_p2p_pair(pyc_p2p_request *send, pyc_p2p_request *receive) {
    send->work.is_detached = true;
    send->partner = receive;
    receive->partner = send;
}

static pyc_status admit(pyc_p2p *p2p, pyc_p2p_request *request) {
    pyc_worker *worker = &p2p->worker;
    if (p2p->is_stopped || p2p->is_leaving)
        return pyc_fail_with(&pyc_destroyed_error);
    if (!p2p->peers)
        PYC_TRY(open_peers(p2p));
    int32_t rank = request->work.peer;
    if (rank != PYC_ANY_RANK && rank != worker->team->rank && !worker->table.endpoints[rank].link)
        pyc_endpoints_activate(&worker->table, rank, request->role == PYC_P2P_SEND);
    if (pyc_membership_is_troubled(p2p->membership))
        PYC_TRY(pyc_p2p_admit(p2p, request));
    return request->work.is_background
               ? pyc_progress_thread_start(&p2p->thread, worker, "pyc10d p2p")
               : PYC_OK;
}

static bool is_small(const pyc_work *work) {
    const pyc_p2p_request *request = (const pyc_p2p_request *)work;
    /* A receive that may be shorter is not large until its send is known to be. */
    return (pyc_p2p_bytes(&request->header) <= PYC_EAGER_MAX_BYTES ||
            (request->flags & PYC_RECEIVE_SHORTER && request->entries[0].table)) &&
           (!request->partner || pyc_p2p_bytes(&request->partner->header) <= PYC_EAGER_MAX_BYTES);
}

static void step_while_moving(pyc_worker *worker, const pyc_work *work) {
    enum { MOST_STEPS = 16 };
    for (int steps = 0;
         steps < MOST_STEPS && !pyc_request_is_done(work) && pyc_worker_step(worker) == PYC_MOVED;
         steps++) {
    }
}

/* A program that polls in a loop must not keep the CPU from the rank that it polls for. */
static void yield_if_oversubscribed(const pyc_worker *worker) {
    if (worker->team->is_oversubscribed)
        sched_yield();
}

/* Returns whether it has found nothing. */
static bool poll_for_send(pyc_p2p *p2p, pyc_p2p_request *receive) {
    step_while_moving(&p2p->worker, &receive->work);
    if (pyc_p2p_is_unmatched(receive) && pyc_membership_is_troubled(p2p->membership))
        pyc_p2p_check_poll(p2p, receive);
    if (!pyc_p2p_is_unmatched(receive))
        return false;
    pyc_p2p_end_unmatched(p2p, receive, NULL);
    return true;
}

/* Both halves of a sendrecv are pending before either is matched, which may fail them all. */
static void begin(pyc_p2p *p2p, pyc_p2p_request *request) {
    pyc_p2p_enter(p2p, request);
    if (request->partner) {
        request->partner->posted_ns = request->posted_ns;
        pyc_p2p_enter(p2p, request->partner);
    }
    pyc_p2p_match(p2p, request);
    if (request->partner)
        pyc_p2p_match(p2p, request->partner);
}

pyc_status pyc_p2p_post(pyc_p2p *p2p, pyc_p2p_request *request) {
    pyc_worker *worker = &p2p->worker;
    pyc_work *work = &request->work;
    bool has_polled_in_vain = false;
    request->posted_ns = p2p->membership->recorder.trace ? pyc_now_ns() : 0;
    pyc_worker_lock(worker);
    pyc_status status = request->partner ? admit(p2p, request->partner) : PYC_OK;
    if (status == PYC_OK && (status = admit(p2p, request)) == PYC_OK) {
        begin(p2p, request);
        if (request->flags & PYC_RECEIVE_IF_READY)
            has_polled_in_vain = poll_for_send(p2p, request);
        else if (!work->is_background && !pyc_request_is_done(work) && is_small(work))
            pyc_worker_try(worker, work, true);
        else if (!pyc_request_is_done(work))
            pyc_worker_step(worker);
        if (!pyc_request_is_done(work))
            pyc_worker_wake_poller(worker);
    }
    pyc_worker_unlock(worker);
    if (has_polled_in_vain)
        yield_if_oversubscribed(worker);
    if (status != PYC_OK) {
        if (work->on_end)
            work->on_end(work, false);
        free(request->partner);
        free(request);
    }
    return status;
}

bool pyc_p2p_test(pyc_p2p *p2p, pyc_work *work) {
    pyc_worker_lock(&p2p->worker);
    step_while_moving(&p2p->worker, work);
    pyc_worker_unlock(&p2p->worker);
    if (!pyc_request_is_done(work))
        yield_if_oversubscribed(&p2p->worker);
    return pyc_request_is_done(work);
}

bool pyc_p2p_try(pyc_p2p *p2p, pyc_work *work) {
    pyc_worker_lock(&p2p->worker);
    if (!pyc_request_is_done(work) && is_small(work))
        pyc_worker_try(&p2p->worker, work, true);
    pyc_worker_unlock(&p2p->worker);
    return pyc_request_is_done(work);
}

static bool is_done(pyc_worker *worker, const pyc_waiter *waiter) {
    (void)worker;
    return pyc_request_is_done(waiter->work);
}

bool pyc_p2p_wait(pyc_p2p *p2p, pyc_work *work, pyc_wait *wait, int64_t until_ns) {
    pyc_worker *worker = &p2p->worker;
    pyc_waiter waiter = {.is_served = is_done,
                         .work = work,
                         .policy = pyc_worker_caller_policy(worker),
                         .wait = wait};
    pyc_worker_lock(worker);
    worker->need.may_move = worker->team->rank > work->peer;
    bool is_served = pyc_worker_wait(worker, &waiter, until_ns);
    pyc_worker_unlock(worker);
    return is_served;
}

typedef struct {
    pyc_waiter waiter;
    pyc_work *const *works;
    int32_t count;
} waiter_for_any;

static bool is_any_done(pyc_worker *worker, const pyc_waiter *waiter) {
    (void)worker;
    const waiter_for_any *self = (const waiter_for_any *)waiter;
    return pyc_request_first_done(self->works, self->count) >= 0;
}

void pyc_p2p_wait_any(pyc_p2p *p2p, pyc_work *const *works, int32_t count, pyc_wait *wait,
                      int64_t until_ns) {
    pyc_worker *worker = &p2p->worker;
    waiter_for_any self = {
        {.is_served = is_any_done, .policy = pyc_worker_caller_policy(worker), .wait = wait},
        works,
        count};
    pyc_worker_lock(worker);
    worker->caller_count++; /* or the progress thread would compete with this one */
    pyc_worker_wait(worker, &self.waiter, until_ns);
    worker->caller_count--;
    pyc_worker_unlock(worker);
}

bool pyc_p2p_withdraw(pyc_p2p *p2p, pyc_work *work) {
    static const pyc_error cancelled = {
        .status = PYC_ERROR_STATE, .message = "the receive was cancelled", .group_survives = true};
    pyc_p2p_request *request = (pyc_p2p_request *)work;
    pyc_worker_lock(&p2p->worker);
    bool can = pyc_p2p_is_unmatched(request) && !request->partner;
    if (can)
        pyc_p2p_end_unmatched(p2p, request, &cancelled);
    pyc_worker_unlock(&p2p->worker);
    return can;
}

void pyc_p2p_cancel(pyc_p2p *p2p, const pyc_error *error) {
    pyc_worker_lock(&p2p->worker);
    pyc_p2p_fail_all(p2p, error);
    pyc_worker_unlock(&p2p->worker);
}

void pyc_p2p_stop_receiving(pyc_p2p *p2p) {
    pyc_worker_lock(&p2p->worker);
    pyc_p2p_decline_all(p2p);
    pyc_worker_wake_poller(&p2p->worker);
    pyc_worker_unlock(&p2p->worker);
}

void pyc_p2p_stop(pyc_p2p *p2p) {
    pyc_worker_lock(&p2p->worker);
    p2p->is_stopped = true;
    pyc_p2p_fail_all(p2p, &pyc_destroyed_error);
    pyc_worker_unlock(&p2p->worker);
}

void pyc_p2p_close(pyc_p2p *p2p) {
    pyc_progress_thread_stop(&p2p->thread, &p2p->worker);
    pyc_worker_lock(&p2p->worker);
    free(p2p->peers);
    p2p->peers = NULL;
    pyc_worker_close(&p2p->worker);
    pyc_worker_unlock(&p2p->worker);
}

void pyc_p2p_destroy(pyc_p2p *p2p) {
    pyc_match_table_destroy(&p2p->posted_receives);
    pyc_match_table_destroy(&p2p->posted_for_any_tag);
    pyc_match_table_destroy(&p2p->unmatched_sends);
    pyc_match_table_destroy(&p2p->awaiting_cts);
    pyc_worker_destroy(&p2p->worker);
}
