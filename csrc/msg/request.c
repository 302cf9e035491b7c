#include "msg/request.h"

#include "base/error.h"

#include <stdlib.h>

static _Atomic uint64_t announcements;
static pyc_eventcount announced;

uint64_t pyc_request_announcements(void) {
    return announcements;
}

void pyc_request_announce(void) {
    announcements++;
    pyc_eventcount_notify(&announced);
}

void pyc_request_await_announcement(uint64_t seen, int64_t timeout_ns) {
    pyc_eventcount_wait(&announced, &announcements, seen + 1, timeout_ns);
}

static void append(pyc_completion_queue *queue, pyc_work *work) {
    pthread_mutex_lock(&queue->lock);
    *queue->end = work;
    queue->end = &work->next_completed;
    pthread_cond_signal(&queue->has_work);
    pthread_mutex_unlock(&queue->lock);
}

void pyc_request_watch(pyc_work *work, pyc_completion_queue *queue) {
    work->completion_queue = queue;
    if (pyc_request_is_done(work))
        append(queue, work);
    else
        work->worker->watched_count++;
}

void pyc_request_note_error(pyc_work *work, const pyc_error *error) {
    if (work->status != PYC_OK)
        return;
    work->status = (pyc_status)error->status;
    if ((work->error = malloc(sizeof *error)))
        *work->error = *error;
}

void pyc_request_finish(pyc_work *work, const pyc_error *error) {
    if (error)
        pyc_request_note_error(work, error);
    if (work->on_end)
        work->on_end(work, work->status == PYC_OK);
    pyc_completion_queue *queue = work->completion_queue;
    work->worker->has_moved = true;
    work->worker->background_count -= work->is_background;
    work->worker->watched_count -= queue != NULL;
    if (work->is_detached) {
        pyc_request_free(work);
        return;
    }
    bool announces_end = work->announces_end;
    /* Releases the outcome and the arrays. A watched request lives until its queue gives it out. */
    atomic_store_explicit(&work->is_done, true, memory_order_release);
    if (queue)
        append(queue, work);
    if (announces_end)
        pyc_request_announce();
}

pyc_status pyc_request_outcome(const pyc_work *work) {
    if (work->status == PYC_OK)
        return PYC_OK;
    return work->error
               ? pyc_fail_with(work->error)
               : pyc_fail(work->status, "the call failed, and there was no memory to say why");
}

void pyc_request_free(pyc_work *work) {
    if (work->error)
        free(work->error);
    free(work);
}
