/* The order of a group's collectives. */
#include "base/error.h"
#include "coll/coll.h"

#include <stdlib.h>

/* Holds a place in the queue. Its own calls go before it. */
typedef struct {
    pyc_coll_request request;
    uint64_t number; /* among the submissions */
    pthread_t holder;
    bool is_released, has_made_call;
    pyc_collective refused;
} reservation;

static pyc_coll *coll_of(pyc_worker *worker) {
    return PYC_CONTAINER_OF(worker, pyc_coll, worker);
}

static pyc_coll_request *request_at(pyc_list *node) {
    return PYC_CONTAINER_OF(node, pyc_coll_request, node);
}

static pyc_coll_request *first(pyc_coll *coll) {
    return pyc_list_is_empty(&coll->queue) ? NULL : request_at(coll->queue.next);
}

/* The request as a reservation that has not been released, or NULL. */
static reservation *held(pyc_coll_request *request) {
    reservation *place = request && !request->resume ? (reservation *)request : NULL;
    return place && !place->is_released ? place : NULL;
}

/* ---- Ending ---- */

static void finish(pyc_coll *coll, pyc_coll_request *request, const pyc_error *error) {
    if (request == first(coll))
        pyc_task_end_call(&coll->task, error ? (pyc_status)error->status : PYC_OK);
    if (error && request->reservation)
        pyc_request_note_error(&request->reservation->work, error);
    pyc_list_remove(&request->node);
    pyc_request_finish(&request->work, error);
}

static void finish_released(pyc_coll *coll) {
    for (pyc_coll_request *request;
         (request = first(coll)) && !request->resume && !held(request);) {
        const reservation *place = (reservation *)request;
        if (!place->has_made_call && place->refused != PYC_COLLECTIVE_COUNT && !coll->is_stopped) {
            coll->task.signature = (pyc_signature){
                .collective = (uint8_t)(place->refused | PYC_SIGNATURE_REFUSED_BIT)};
            pyc_task_record(&coll->task);
        }
        finish(coll, request, NULL);
    }
}

static void cancel(pyc_coll *coll, const pyc_error *error) {
    PYC_LIST_FOR_EACH (node, &coll->queue) {
        if (!held(request_at(node)))
            finish(coll, request_at(node), error);
    }
    pyc_worker_wake_poller(&coll->worker);
}

void pyc_coll_cancel(pyc_coll *coll, const pyc_error *error) {
    pyc_worker_lock(&coll->worker);
    cancel(coll, error);
    pyc_worker_unlock(&coll->worker);
}

/* ---- The protocol ---- */

static pyc_status resume(pyc_coll *coll, pyc_coll_request *request) {
    if (request->reservation)
        ((reservation *)request->reservation)->has_made_call = true;
    coll->worker.has_moved = true;
    pyc_status status = request->resume(request, &coll->task);
    request->stage++;
    return status;
}

static pyc_progress progress(pyc_worker *worker) {
    pyc_coll *coll = coll_of(worker);
    pyc_task *task = &coll->task;
    pyc_coll_request *request = first(coll);
    if (!request || !request->resume) {
        worker->need = PYC_NO_NEED;
        return PYC_BLOCKED;
    }
    pyc_status status = task->kind ? PYC_OK : resume(coll, request);
    if (task->kind) {
        pyc_progress step = pyc_task_step(task, &worker->need);
        if (step == PYC_FAILED) {
            pyc_error failure = pyc_membership_abort(task->membership, pyc_last_error());
            status = pyc_fail_with(&failure);
        } else if (step != PYC_DONE) {
            return step;
        } else if ((status = resume(coll, request)) == PYC_OK && task->kind) {
            return PYC_MOVED;
        }
    }
    finish(coll, request, status == PYC_OK ? NULL : pyc_last_error());
    finish_released(coll);
    return PYC_MOVED;
}

/* A holder that has lost its way must not keep the calls of a broken group from their error. */
static void check_reservation(pyc_coll *coll) {
    pyc_membership *membership = coll->task.membership;
    if (coll->is_stopped || !pyc_membership_is_troubled(membership))
        return;
    pyc_membership_lock(membership);
    bool is_over = membership->is_final && pyc_membership_conclude(membership) != PYC_OK;
    pyc_membership_unlock(membership);
    if (is_over)
        cancel(coll, pyc_last_error());
}

/* A waiter's own limit applies to whichever call is running. */
static void limit(pyc_inspection *look, int64_t due_ns, int64_t timeout_ns) {
    if (timeout_ns && due_ns < look->due_ns) {
        look->due_ns = PYC_MAX(look->since_ns, due_ns);
        look->timeout_ns = timeout_ns;
    }
}

static void check(pyc_worker *worker, const pyc_waiter *waiter, int64_t since_ns, int64_t now_ns) {
    pyc_coll *coll = coll_of(worker);
    pyc_task *task = &coll->task;
    if (!task->kind) {
        if (held(first(coll)))
            check_reservation(coll);
        return;
    }
    since_ns = worker->has_moved ? now_ns : worker->moved_ns; /* whenever this waiter came */
    int64_t timeout_ns =
        task->call->timeout_ns ? pyc_bounded_ns(task->call->timeout_ns) : worker->team->timeout_ns;
    pyc_inspection look = {&task->watchdog, task->membership,      &task->signature, since_ns,
                           now_ns,          since_ns + timeout_ns, timeout_ns};
    limit(&look, waiter->wait->start_ns + waiter->wait->timeout_ns, waiter->wait->timeout_ns);
    limit(&look, coll->hurried_ns, coll->hurry_waited_ns);
    if (pyc_watchdog_check_collective(&look, &worker->need) != PYC_OK) {
        finish(coll, first(coll), pyc_last_error());
        finish_released(coll);
    }
}

pyc_status pyc_coll_init(pyc_coll *coll, pyc_membership *membership) {
    static const pyc_protocol protocol = {progress, check, 0};
    const pyc_team *team = membership->team;
    pyc_worker_init(&coll->worker, &protocol, team);
    pyc_list_init(&coll->queue);
    PYC_TRY(pyc_task_init(&coll->task, membership, &coll->worker.table));
    return pyc_endpoints_open(&coll->worker.table, team, PYC_CHANNEL_SETUP,
                              pyc_endpoints_ring_bytes(team));
}

/* Calls that have not begun are not counted, or this rank's farewell would claim them. */
void pyc_coll_stop(pyc_coll *coll) {
    static const pyc_error leaving = {
        .status = PYC_ERROR_PEER_LOST,
        .message = "it exited or destroyed the group in the middle of a call."};
    pyc_worker_lock(&coll->worker);
    coll->is_stopped = true;
    if (coll->task.kind) {
        pyc_error failure = pyc_membership_abort(coll->task.membership, &leaving);
        finish(coll, first(coll), &failure);
    }
    cancel(coll, &pyc_destroyed_error);
    pyc_worker_unlock(&coll->worker);
}

void pyc_coll_close(pyc_coll *coll) {
    pyc_progress_thread_stop(&coll->thread, &coll->worker);
    pyc_worker_lock(&coll->worker);
    pyc_worker_close(&coll->worker);
    pyc_task_release(&coll->task);
    pyc_worker_unlock(&coll->worker);
}

void pyc_coll_destroy(pyc_coll *coll) {
    while (first(coll))
        finish(coll, first(coll), &pyc_destroyed_error);
    pyc_worker_destroy(&coll->worker);
}

/* ---- Submitting and waiting ---- */

/* With the lock. */
static pyc_status enqueue(pyc_coll *coll, pyc_coll_request *request) {
    if (coll->is_stopped || (request->reservation && !held(request->reservation)))
        return pyc_fail_with(&pyc_destroyed_error);
    if (request->work.is_background)
        PYC_TRY(pyc_progress_thread_start(&coll->thread, &coll->worker, "pyc10d calls"));
    pyc_request_begin(&request->work, &coll->worker);
    pyc_list_insert_before(request->reservation ? &request->reservation->node : &coll->queue,
                           &request->node);
    /* A reservation's calls are part of that one submission. They may come from another thread at
     * any time, and must not pass for the call that the program is making. */
    uint64_t submissions = atomic_load_explicit(&coll->submissions, memory_order_relaxed);
    atomic_store_explicit(&coll->submissions, submissions + !request->reservation,
                          memory_order_relaxed);
    return PYC_OK;
}

pyc_status pyc_coll_submit(pyc_coll *coll, pyc_coll_request *request) {
    pyc_worker *worker = &coll->worker;
    pyc_worker_lock(worker);
    pyc_status status = enqueue(coll, request);
    if (status == PYC_OK && request == first(coll)) {
        if (worker->poller)
            pyc_worker_wake_poller(worker);
        if (request->is_small)
            pyc_worker_try(worker, &request->work, !request->work.is_background);
    }
    pyc_worker_unlock(worker);
    if (status != PYC_OK) {
        if (request->work.on_end)
            request->work.on_end(&request->work, false);
        free(request);
    }
    return status;
}

bool pyc_coll_try(pyc_coll *coll, pyc_work *work) {
    pyc_worker_lock(&coll->worker);
    pyc_coll_request *request = first(coll);
    if (request && &request->work == work && request->is_small)
        pyc_worker_try(&coll->worker, work, true);
    pyc_worker_unlock(&coll->worker);
    return pyc_request_is_done(work);
}

static reservation *new_reservation(void) {
    reservation *place = malloc(sizeof *place);
    if (place)
        *place = (reservation){.holder = pthread_self()};
    else
        pyc_fail_errno("allocate a call");
    return place;
}

/* Ends a request that has not begun, and leaves a refusal in its place. With the lock. */
static void withdraw(pyc_coll *coll, pyc_coll_request *request, const pyc_error *error) {
    reservation *refusal = request->reservation ? NULL : new_reservation();
    if (refusal) {
        refusal->is_released = refusal->request.work.is_detached = true;
        refusal->refused = request->call.collective;
        pyc_request_begin(&refusal->request.work, &coll->worker);
        pyc_list_insert_before(&request->node, &refusal->request.node);
    } else if (!request->reservation && !coll->is_stopped) {
        pyc_membership_abort(coll->task.membership, pyc_last_error());
    }
    finish(coll, request, error);
}

typedef struct {
    pyc_waiter waiter;
    pthread_t thread;
} caller;

static bool is_done_or_deadlocked(pyc_worker *worker, const pyc_waiter *waiter) {
    const reservation *place = held(first(coll_of(worker)));
    return pyc_request_is_done(waiter->work) ||
           (place && pthread_equal(place->holder, ((const caller *)waiter)->thread));
}

pyc_wait_result pyc_coll_wait(pyc_coll *coll, pyc_work *work, pyc_wait *wait, int64_t until_ns) {
    static const pyc_error reentered = {
        .status = PYC_ERROR_DEADLOCK,
        .message =
            "a signal handler, a finalizer or a custom op waited for a call on a group while "
            "interrupting another call on it. Set a flag there, and make the call afterwards."};
    pyc_worker *worker = &coll->worker;
    caller self = {{.is_served = is_done_or_deadlocked,
                    .work = work,
                    .policy = pyc_worker_caller_policy(worker),
                    .wait = wait},
                   pthread_self()};
    pyc_coll_request *request = (pyc_coll_request *)work;
    pyc_worker_lock(worker);
    pyc_wait_result result =
        pyc_worker_wait(worker, &self.waiter, until_ns) ? PYC_WAIT_DONE : PYC_WAIT_AGAIN;
    if (result == PYC_WAIT_DONE && !pyc_request_is_done(work)) {
        if (work->is_background || !request->resume) {
            pyc_fail_with(&reentered);
            result = PYC_WAIT_REFUSED;
        } else {
            withdraw(coll, request, &reentered);
        }
    }
    pyc_worker_unlock(worker);
    return result;
}

/* ---- Reservations ---- */

pyc_status pyc_coll_reserve(pyc_coll *coll, pyc_work **work) {
    reservation *place = new_reservation();
    if (!place)
        return PYC_ERROR_SYSTEM;
    pyc_worker_lock(&coll->worker);
    pyc_status status = enqueue(coll, &place->request);
    place->number = coll->submissions;
    pyc_worker_unlock(&coll->worker);
    if (status == PYC_OK)
        *work = &place->request.work;
    else
        free(place);
    return status;
}

void pyc_coll_pass(pyc_work *work, pthread_t holder) {
    pyc_worker_lock(work->worker);
    ((reservation *)work)->holder = holder;
    pyc_worker_unlock(work->worker);
}

static void release(pyc_work *work, pyc_collective refused, bool detaches) {
    pyc_worker *worker = work->worker;
    pyc_coll *coll = coll_of(worker);
    pyc_worker_lock(worker);
    reservation *place = held((pyc_coll_request *)work);
    if (place) {
        place->is_released = true;
        place->refused = refused;
        work->is_detached |= detaches;
        finish_released(coll);
        pyc_worker_wake_poller(worker);
    }
    if (coll->is_stopped)
        cancel(coll, &pyc_destroyed_error);
    pyc_worker_unlock(worker);
}

void pyc_coll_release(pyc_work *work, pyc_collective refused) {
    release(work, refused, false);
}

pyc_status pyc_coll_refuse(pyc_coll *coll, pyc_collective collective) {
    pyc_work *place;
    PYC_TRY(pyc_coll_reserve(coll, &place));
    release(place, collective, true);
    return PYC_OK;
}

bool pyc_coll_holds_reservation(pyc_coll *coll, uint64_t mark) {
    bool holds = false;
    pyc_worker_lock(&coll->worker);
    uint64_t later = coll->submissions - mark;
    for (pyc_list *node = coll->queue.previous; node != &coll->queue && later;
         node = node->previous) {
        later -= !request_at(node)->reservation;
        const reservation *place = held(request_at(node));
        holds |= place && place->number > mark && pthread_equal(place->holder, pthread_self());
    }
    pyc_worker_unlock(&coll->worker);
    return holds;
}
