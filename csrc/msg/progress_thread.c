/* A caller that waits at once makes progress sooner than this thread could, so it gets a moment to
 * come. Even waking the thread costs more than a small call. So while callers do come, the thread
 * is not woken: it looks every millisecond, and finds any request that has been left alone. */
#include "msg/progress_thread.h"

#include "base/stall_log.h"
#include "base/thread.h"

#include <sys/prctl.h>

#define GRACE_NS (25 * PYC_US)
#define LOOK_PERIOD_NS (1 * PYC_MS)
enum { PROMPT_WAITS_BEFORE_LOOKING = 4, MOST_QUIET_LOOKS = 20 };

static bool is_relieved(pyc_worker *worker, const pyc_waiter *waiter) {
    (void)waiter;
    return !worker->background_count || worker->caller_count;
}

static void make_progress(pyc_worker *worker) {
    int64_t now_ns = pyc_now_ns();
    pyc_wait wait = {.start_ns = now_ns, .alert_ns = now_ns};
    for (bool is_over = false; !is_over; pyc_stall_log_deliver()) {
        /* It sleeps early, since the program's own threads want the CPU. */
        pyc_waiter waiter = {
            .is_served = is_relieved, .policy.yield_ns = PYC_SPIN_NS, .wait = &wait};
        pyc_worker_lock(worker);
        is_over = pyc_worker_wait(worker, &waiter, pyc_now_ns() + PYC_TICK_NS);
        pyc_worker_unlock(worker);
    }
}

static void *serve(void *argument) {
    pyc_progress_thread *self = argument;
    pyc_worker *worker = self->worker;
    prctl(PR_SET_TIMERSLACK, (unsigned long)(GRACE_NS / 4));
    int prompt_waits = 0, quiet_looks = 0;
    for (uint64_t before = 0;;) {
        /* In this order: whoever stops or rouses the thread counts that last. */
        uint64_t rousings = self->rousings, attendance = worker->attendance;
        if (self->is_stopped)
            return NULL;
        if (attendance % 2) {
            pyc_eventcount_wait(&self->roused, &self->rousings, UINT64_MAX, GRACE_NS);
            if (worker->attendance == attendance) {
                make_progress(worker);
                prompt_waits = 0;
                before = worker->attendance;
                continue;
            }
        }
        quiet_looks = attendance == before ? PYC_MIN(quiet_looks + 1, MOST_QUIET_LOOKS) : 0;
        prompt_waits = PYC_MIN(prompt_waits + (attendance != before), PROMPT_WAITS_BEFORE_LOOKING);
        before = attendance;
        if (prompt_waits == PROMPT_WAITS_BEFORE_LOOKING && quiet_looks < MOST_QUIET_LOOKS)
            pyc_eventcount_wait(&self->roused, &self->rousings, rousings + 1, LOOK_PERIOD_NS);
        else
            pyc_eventcount_wait(&worker->attendance_changed, &worker->attendance, attendance + 1,
                                PYC_FOREVER_NS);
    }
}

pyc_status pyc_progress_thread_start(pyc_progress_thread *thread, pyc_worker *worker,
                                     const char *name) {
    if (thread->worker)
        return PYC_OK;
    thread->worker = worker;
    pyc_status status = pyc_thread_start(name, serve, thread, &thread->thread);
    if (status != PYC_OK)
        thread->worker = NULL;
    return status;
}

void pyc_progress_thread_rouse(pyc_progress_thread *thread) {
    thread->rousings++;
    pyc_eventcount_notify(&thread->roused);
}

void pyc_progress_thread_stop(pyc_progress_thread *thread, pyc_worker *worker) {
    pyc_worker_lock(worker);
    bool must_join =
        thread->worker && !thread->has_ended && !pthread_equal(thread->thread, pthread_self());
    thread->has_ended |= must_join;
    thread->is_stopped = true;
    worker->attendance += 2;
    pyc_worker_unlock(worker);
    pyc_eventcount_notify(&worker->attendance_changed);
    pyc_progress_thread_rouse(thread);
    if (must_join)
        pthread_join(thread->thread, NULL);
}
