#include "msg/request.h"

#include "api/group.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/thread.h"

#include <stdlib.h>

struct pyc_completion_queue {
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    pyc_work *first, **end;
    unsigned fork_generation;
};

pyc_status pyc_completion_queue_create(pyc_completion_queue **result) {
    pyc_completion_queue *board = calloc(1, sizeof *board);
    if (!board)
        return pyc_fail_errno("allocate a board");
    pyc_steady_condition_init(&board->has_work);
    pthread_mutex_init(&board->lock, NULL);
    board->end = &board->first;
    board->fork_generation = pyc_fork_generation;
    *result = board;
    return PYC_OK;
}

void pyc_completion_queue_free(pyc_completion_queue *board) {
    if (!board || board->fork_generation != pyc_fork_generation)
        return;
    pthread_cond_destroy(&board->has_work);
    pthread_mutex_destroy(&board->lock);
    free(board);
}

static void pin(pyc_work *work) {
    pyc_completion_queue *board = work->board;
    pthread_mutex_lock(&board->lock);
    *board->end = work;
    board->end = &work->next_on_board;
    pthread_cond_signal(&board->has_work);
    pthread_mutex_unlock(&board->lock);
}

void pyc_completion_queue_watch(pyc_completion_queue *board, pyc_work *work) {
    if (!work->is_transfer && !pyc_work_is_done(work))
        pyc_queue_rouse(&work->group->queue);
    work->board = board;
    /* Once it is watched, another thread may take the work off and free it. */
    _Atomic int64_t *watched = work->is_transfer ? &work->group->mailbox.watched : NULL;
    uint64_t pending = PYC_WORK_PENDING;
    if (!atomic_compare_exchange_strong(&work->state, &pending, PYC_WORK_WATCHED))
        pin(work);
    else if (watched)
        atomic_fetch_add(watched, 1);
}

pyc_work *pyc_completion_queue_take(pyc_completion_queue *board, int64_t timeout_ns) {
    struct timespec deadline = pyc_timespec(pyc_now_ns() + timeout_ns);
    pthread_mutex_lock(&board->lock);
    while (!board->first &&
           pthread_cond_timedwait(&board->has_work, &board->lock, &deadline) == 0) {
    }
    pyc_work *work = board->first;
    if (work && !(board->first = work->next_on_board))
        board->end = &board->first;
    pthread_mutex_unlock(&board->lock);
    return work;
}

void pyc_work_finish(pyc_work *work, const pyc_error *error) {
    work->status = error ? (pyc_status)error->status : PYC_OK;
    if (error && (work->error = malloc(sizeof *error)))
        *work->error = *error;
    /* Releases the outcome and the arrays. A watched work lives until it is taken off its board. */
    if (atomic_exchange(&work->state, PYC_WORK_DONE) != PYC_WORK_WATCHED)
        return;
    if (work->is_transfer)
        atomic_fetch_sub(&work->group->mailbox.watched, 1);
    pin(work);
}

pyc_status pyc_work_create_done(pyc_work **work) {
    if (!(*work = malloc(sizeof **work)))
        return pyc_fail_errno("allocate a work");
    **work = (pyc_work){.state = PYC_WORK_DONE};
    return PYC_OK;
}

bool pyc_work_is_done(const pyc_work *work) {
    return atomic_load_explicit(&work->state, memory_order_acquire) == PYC_WORK_DONE;
}

pyc_status pyc_work_outcome(const pyc_work *work) {
    if (work->status == PYC_OK)
        return PYC_OK;
    return work->error
               ? pyc_fail_with(work->error)
               : pyc_fail(work->status, "the call failed, and there was no memory to say why");
}

int32_t pyc_work_peer(const pyc_work *work) {
    return work->peer;
}

void pyc_work_free(pyc_work *work) {
    /* Only a forked child can get here with one that is not done. */
    if (!work || !pyc_work_is_done(work))
        return;
    free(work->error);
    free(work);
}
