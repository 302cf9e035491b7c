/* Waiting for work of any kind. A wait comes back every tick with no lock held, and only then do a
 * C program's callbacks run, or a binding's signal handlers. */
#include "api/work.h"

#include "am/am.h"
#include "base/stall_log.h"
#include "base/thread.h"

#include <stdlib.h>

static const pyc_error interrupted_error = {.status = PYC_ERROR_INTERRUPTED,
                                            .message = "the call was interrupted"};

static bool (*_Atomic interrupt_check)(void);
/* The group of the innermost wait that this thread has left and will come back to. */
static _Thread_local const pyc_group *suspended_group;

void pyc_set_interrupt_check(bool (*check)(void)) {
    interrupt_check = check;
}

void pyc_set_stall_report(void (*report)(const char *text), int64_t period_ns) {
    pyc_stall_log_configure(report, report ? pyc_bounded_ns(period_ns) : 0);
}

void pyc_keep_stall_reports(int64_t period_ns) {
    pyc_stall_log_configure(NULL, pyc_bounded_ns(period_ns));
}

bool pyc_take_stall_report(char *text) {
    return pyc_stall_log_take(text);
}

bool pyc_group_is_interrupted_here(const pyc_group *group) {
    return suspended_group == group;
}

void pyc_group_hurry(pyc_group *group, int64_t waited_ns) {
    group->coll.hurried_ns = pyc_now_ns();
    group->coll.hurry_waited_ns = waited_ns;
}

/* ---- One work ---- */

bool pyc_work_is_done(const pyc_work *work) {
    return pyc_request_is_done(work);
}

int32_t pyc_work_peer(const pyc_work *work) {
    return work->peer;
}

pyc_envelope pyc_work_envelope(const pyc_work *work) {
    if (work->kind != PYC_REQUEST_TRANSFER)
        return (pyc_envelope){.peer = PYC_ANY_RANK};
    const pyc_p2p_header *header = &((const pyc_p2p_request *)work)->header;
    return (pyc_envelope){work->peer, (pyc_dtype)header->dtype, header->tag,
                          header->item_bytes ? header->count / header->item_bytes : header->count,
                          pyc_p2p_bytes(header)};
}

void *pyc_work_take_data(pyc_work *work) {
    if (work->kind != PYC_REQUEST_TRANSFER || !pyc_request_is_done(work))
        return NULL;
    void *data = ((pyc_p2p_request *)work)->allocated;
    ((pyc_p2p_request *)work)->allocated = NULL;
    return data;
}

pyc_work_kind pyc_work_role(const pyc_work *work) {
    if (work->kind == PYC_REQUEST_TRANSFER &&
        ((const pyc_p2p_request *)work)->role == PYC_P2P_RECEIVE)
        return PYC_WORK_RECEIVE;
    return work->kind == PYC_REQUEST_COLLECTIVE && !((const pyc_coll_request *)work)->resume
               ? PYC_WORK_RESERVATION
               : PYC_WORK_OTHER;
}

bool pyc_work_is_background(const pyc_work *work) {
    return work->is_background;
}

pyc_status pyc_work_status(const pyc_work *work) {
    return pyc_request_outcome(work);
}

/* Whether this thread may take the lock of a pending work's worker. */
static bool is_ours(const pyc_work *work) {
    return pyc_team_is_ours(work->worker->team);
}

bool pyc_work_try(pyc_work *work) {
    if (pyc_request_is_done(work) || !is_ours(work))
        return pyc_request_is_done(work);
    return work->kind == PYC_REQUEST_TRANSFER
               ? pyc_p2p_try(&work->group->p2p, work)
               : work->kind == PYC_REQUEST_COLLECTIVE && pyc_coll_try(&work->group->coll, work);
}

bool pyc_work_test(pyc_work *work) {
    if (pyc_request_is_done(work) || !is_ours(work))
        return pyc_request_is_done(work);
    return work->kind == PYC_REQUEST_TRANSFER ? pyc_p2p_test(&work->group->p2p, work)
                                              : pyc_work_try(work);
}

bool pyc_work_cancel(pyc_work *work) {
    return work->kind == PYC_REQUEST_TRANSFER && !pyc_request_is_done(work) && is_ours(work) &&
           pyc_p2p_withdraw(&work->group->p2p, work);
}

static pyc_wait_result wait_one_tick(pyc_work *work, pyc_wait *wait) {
    if (pyc_request_is_done(work))
        return PYC_WAIT_DONE;
    if (pyc_team_check_owner(work->worker->team) != PYC_OK)
        return PYC_WAIT_REFUSED;
    int64_t now_ns = pyc_now_ns();
    if (!wait->start_ns) {
        wait->start_ns = wait->alert_ns = now_ns;
        wait->timeout_ns = pyc_bounded_ns(wait->timeout_ns);
    }
    if (work->kind == PYC_REQUEST_COLLECTIVE)
        return pyc_coll_wait(&work->group->coll, work, wait, now_ns + PYC_TICK_NS);
    bool is_done =
        work->kind == PYC_REQUEST_TRANSFER
            ? pyc_p2p_wait(&work->group->p2p, work, wait, now_ns + PYC_TICK_NS)
            : pyc_am_request_wait((pyc_am_request *)work, wait, now_ns, now_ns + PYC_TICK_NS);
    return is_done ? PYC_WAIT_DONE : PYC_WAIT_AGAIN;
}

pyc_wait_result pyc_work_progress(pyc_work *work, pyc_wait *wait) {
    pyc_wait_result result = wait_one_tick(work, wait);
    if (wait->is_suspended)
        suspended_group = wait->outer;
    if ((wait->is_suspended = result == PYC_WAIT_AGAIN)) {
        wait->outer = suspended_group;
        suspended_group = work->group;
    }
    return result;
}

bool pyc_work_try_for(pyc_work *work, int64_t limit_ns) {
    if (!pyc_work_try(work) && limit_ns > 0 && work->kind == PYC_REQUEST_COLLECTIVE &&
        is_ours(work)) {
        int64_t now_ns = pyc_now_ns();
        pyc_wait wait = {.start_ns = now_ns, .alert_ns = now_ns};
        pyc_coll_wait(&work->group->coll, work, &wait, now_ns + limit_ns);
    }
    return pyc_request_is_done(work);
}

void pyc_work_interrupt(pyc_work *work, pyc_wait *wait) {
    if (work->group)
        pyc_group_abort(work->group, PYC_ERROR_PEER_LOST, "it was interrupted by a signal.");
    else if (!pyc_request_is_done(work) && is_ours(work))
        pyc_am_request_cancel((pyc_am_request *)work, &interrupted_error);
    /* Only a reservation outlasts that, until the thread that holds it has noticed. */
    while (pyc_work_progress(work, wait) == PYC_WAIT_AGAIN) {
    }
}

bool pyc_wait_is_interrupted(void) {
    pyc_stall_log_deliver();
    bool (*check)(void) = interrupt_check;
    return check && check();
}

pyc_status pyc_work_wait(pyc_work *work, int64_t timeout_ns) {
    pyc_wait wait = {.timeout_ns = timeout_ns};
    for (pyc_wait_result result; (result = pyc_work_progress(work, &wait)) != PYC_WAIT_DONE;) {
        if (result == PYC_WAIT_REFUSED)
            return (pyc_status)pyc_last_error()->status;
        if (pyc_wait_is_interrupted()) {
            pyc_work_interrupt(work, &wait);
            return pyc_fail_with(&interrupted_error);
        }
    }
    pyc_status status = pyc_request_outcome(work);
    if (status != PYC_OK && !pyc_last_error()->group_survives && work->group &&
        pyc_group_is_ours(work->group))
        pyc_membership_note_seen(&work->group->membership, pyc_last_error(),
                                 work->kind == PYC_REQUEST_TRANSFER);
    return status;
}

pyc_status pyc_work_create_done(pyc_work **work) {
    if (!(*work = malloc(sizeof **work)))
        return pyc_fail_errno("allocate a work");
    **work = (pyc_work){.is_done = true};
    return PYC_OK;
}

void pyc_work_free(pyc_work *work) {
    if (!work)
        return;
    bool is_done = pyc_request_is_done(work);
    if (!is_done && is_ours(work)) {
        pyc_worker *worker = work->worker;
        pyc_worker_lock(worker);
        is_done = pyc_request_is_done(work);
        work->is_detached = true;
        pyc_worker_unlock(worker);
    }
    if (!is_done)
        return;
    if (work->kind == PYC_REQUEST_TRANSFER && ((pyc_p2p_request *)work)->allocated)
        free(pyc_work_take_data(work));
    pyc_request_free(work);
}

pyc_status pyc_work_finish_call(pyc_work *work) {
    pyc_status status = pyc_work_wait(work, 0);
    pyc_work_free(work);
    return status;
}

/* ---- The first of several ---- */

/* The group whose transfers they all are, or NULL. */
static pyc_group *group_of_transfers(pyc_work *const *works, int32_t count) {
    pyc_group *group = NULL;
    for (int32_t i = 0; i < count; i++) {
        if (works[i] && (works[i]->kind != PYC_REQUEST_TRANSFER ||
                         (group && works[i]->group != group) || !is_ours(works[i])))
            return NULL;
        group = works[i] ? works[i]->group : group;
    }
    return group;
}

/* One thread cannot sleep on several workers' links, so it leaves them to their own threads. */
static void sleep_until_any(pyc_work *const *works, int32_t count, const pyc_any_wait *wait,
                            int64_t until_ns) {
    for (int32_t i = 0; i < count; i++) {
        if (!works[i] || pyc_work_test(works[i]) || !is_ours(works[i]))
            continue;
        pyc_worker_lock(works[i]->worker);
        works[i]->announces_end = true;
        pyc_worker_unlock(works[i]->worker);
    }
    for (int64_t now_ns; (now_ns = pyc_now_ns()) < until_ns;) {
        uint64_t seen = pyc_request_announcements(); /* before the look that it must not miss */
        if (pyc_request_first_done(works, count) >= 0 ||
            __atomic_load_n(&wait->is_woken, __ATOMIC_SEQ_CST))
            return;
        pyc_request_await_announcement(seen, until_ns - now_ns);
    }
}

int32_t pyc_work_progress_any(pyc_work *const *works, int32_t count, pyc_any_wait *any) {
    int32_t index = pyc_request_first_done(works, count);
    if (index >= 0)
        return index;
    pyc_wait *wait = &any->wait;
    int64_t now_ns = pyc_now_ns();
    if (!wait->start_ns)
        wait->start_ns = wait->alert_ns = now_ns;
    int64_t due_ns = wait->start_ns + pyc_bounded_ns(wait->timeout_ns);
    int64_t until_ns = PYC_MIN(now_ns + PYC_TICK_NS, due_ns);
    pyc_group *group = any->may_be_woken ? NULL : group_of_transfers(works, count);
    if (group)
        pyc_p2p_wait_any(&group->p2p, works, count, wait, until_ns);
    else
        sleep_until_any(works, count, any, until_ns);
    index = pyc_request_first_done(works, count);
    return index >= 0 ? index
           : __atomic_load_n(&any->is_woken, __ATOMIC_SEQ_CST) || pyc_now_ns() >= due_ns
               ? PYC_ANY_WAIT_OVER
               : PYC_ANY_WAIT_AGAIN;
}

void pyc_any_wait_wake(pyc_any_wait *wait) {
    __atomic_store_n(&wait->is_woken, true, __ATOMIC_SEQ_CST);
    pyc_request_announce();
}

pyc_status pyc_work_wait_any(pyc_work *const *works, int32_t count, int64_t timeout_ns,
                             int32_t *index) {
    pyc_any_wait wait = {.wait.timeout_ns = timeout_ns};
    while ((*index = pyc_work_progress_any(works, count, &wait)) == PYC_ANY_WAIT_AGAIN) {
        if (pyc_wait_is_interrupted()) {
            *index = -1;
            return pyc_fail_with(&interrupted_error);
        }
    }
    return PYC_OK;
}

/* ---- Completion queues ---- */

pyc_status pyc_completion_queue_create(pyc_completion_queue **result) {
    pyc_completion_queue *queue = calloc(1, sizeof *queue);
    if (!queue)
        return pyc_fail_errno("allocate a completion queue");
    pyc_steady_condition_init(&queue->has_work);
    pthread_mutex_init(&queue->lock, NULL);
    queue->end = &queue->first;
    queue->fork_generation = pyc_fork_generation;
    *result = queue;
    return PYC_OK;
}

void pyc_completion_queue_free(pyc_completion_queue *queue) {
    if (!queue || queue->fork_generation != pyc_fork_generation)
        return;
    pthread_cond_destroy(&queue->has_work);
    pthread_mutex_destroy(&queue->lock);
    free(queue);
}

void pyc_completion_queue_watch(pyc_completion_queue *queue, pyc_work *work) {
    if (pyc_request_is_done(work)) {
        pyc_request_watch(work, queue);
        return;
    }
    if (!is_ours(work))
        return;
    /* Once it is watched, another thread may take the work and free it. */
    pyc_worker *worker = work->worker;
    pyc_progress_thread *thread =
        work->kind == PYC_REQUEST_TRANSFER ? &work->group->p2p.thread : &work->group->coll.thread;
    pyc_worker_lock(worker);
    pyc_request_watch(work, queue);
    pyc_worker_unlock(worker);
    pyc_progress_thread_rouse(thread);
}

pyc_work *pyc_completion_queue_take(pyc_completion_queue *queue, int64_t timeout_ns) {
    struct timespec deadline = pyc_timespec(pyc_now_ns() + pyc_bounded_ns(timeout_ns));
    pthread_mutex_lock(&queue->lock);
    while (!queue->first &&
           pthread_cond_timedwait(&queue->has_work, &queue->lock, &deadline) == 0) {
    }
    pyc_work *work = queue->first;
    if (work && !(queue->first = work->next_completed))
        queue->end = &queue->first;
    pthread_mutex_unlock(&queue->lock);
    return work;
}
