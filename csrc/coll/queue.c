#include "coll/queue.h"

#include "base/descriptor.h"
#include "base/thread.h"
#include "coll/turn.h"
#include "msg/waiting.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/prctl.h>

/* A caller that waits at once runs its call sooner than the thread could, so it gets a moment to
 * come. Even waking the thread costs more than a small call. So while callers do come, the thread
 * dozes unwoken, and finds any other call when it looks. */
#define GRACE_NS (25 * PYC_US)
#define PROMPT_WAIT_NS (100 * PYC_US)
#define LONGEST_DOZING_NS (20 * PYC_MS)
#define DOZE_NS (1 * PYC_MS)
enum { PROMPT_WAITS_BEFORE_DOZING = 4 };

struct pyc_queued_call {
    pyc_work work;
    pyc_queued_call *next;
    uint64_t ticket;
    pyc_call call;
    pyc_signature signature;
    pyc_part parts[]; /* the call's tables */
};

void pyc_queue_init(pyc_queue *queue) {
    pthread_mutex_init(&queue->lock, NULL);
    pyc_steady_condition_init(&queue->has_call);
}

void pyc_queue_destroy(pyc_queue *queue) {
    pthread_cond_destroy(&queue->has_call);
    pthread_mutex_destroy(&queue->lock);
}

/* In turn. The work is finished first, so that works end in the order of their calls. */
static pyc_status run(pyc_group *group, pyc_queued_call *queued) {
    pyc_status status = pyc_group_run_in_turn(group, &queued->call, &queued->signature);
    if (group->fork_generation != pyc_fork_generation)
        return status;
    pyc_error error;
    if (status != PYC_OK)
        error = *pyc_last_error();
    if (status ==
        PYC_ERROR_INTERRUPTED) /* that is for this thread; other waiters see a lost rank */
        error.status = PYC_ERROR_PEER_LOST;
    pyc_work_finish(&queued->work, status == PYC_OK ? NULL : &error);
    pyc_turn_pass(group);
    pyc_eventcount_notify(&group->queue.finished);
    return status;
}

/* With the lock. */
static void sleep_until(pyc_queue *queue, int64_t until_ns) {
    struct timespec until = pyc_timespec(until_ns);
    pthread_cond_timedwait(&queue->has_call, &queue->lock, &until);
}

/* With the lock. Returns the time until which a new call is left to its caller. */
static int64_t await_call(pyc_queue *queue) {
    if (queue->prompt_waits < PROMPT_WAITS_BEFORE_DOZING ||
        pyc_now_ns() - queue->added_ns > LONGEST_DOZING_NS) {
        pthread_cond_wait(&queue->has_call, &queue->lock);
    } else {
        queue->is_dozing = true;
        sleep_until(queue, pyc_now_ns() + DOZE_NS);
        queue->is_dozing = false;
    }
    return pyc_now_ns() + GRACE_NS;
}

static void *serve(void *argument) {
    pyc_group *group = argument;
    pyc_queue *queue = &group->queue;
    pyc_waiting_enter_background();
    prctl(PR_SET_TIMERSLACK, (unsigned long)(GRACE_NS / 4));
    pthread_mutex_lock(&queue->lock);
    for (int64_t grace_until_ns = 0; queue->first || !queue->is_stopped;) {
        pyc_queued_call *queued = queue->first;
        if (!queued) {
            grace_until_ns = await_call(queue);
            continue;
        }
        if (pyc_now_ns() < grace_until_ns) {
            sleep_until(queue, grace_until_ns);
            continue;
        }
        queue->prompt_waits = 0;
        queue->first = queued->next;
        pthread_mutex_unlock(&queue->lock);
        pyc_turn_await_uninterrupted(group, queued->ticket);
        run(group, queued);
        pthread_mutex_lock(&queue->lock);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

static pyc_queued_call *copy_call(pyc_group *group, const pyc_call *call,
                                  const pyc_signature *signature) {
    size_t table_bytes = (size_t)group->size * sizeof(pyc_part);
    size_t tables = (call->input_parts != NULL) + (size_t)(call->data_parts != NULL);
    pyc_queued_call *queued = malloc(sizeof *queued + tables * table_bytes);
    if (!queued)
        return NULL;
    *queued = (pyc_queued_call){.work.group = group, .call = *call, .signature = *signature};
    if (call->input_parts)
        queued->call.input_parts = memcpy(queued->parts, call->input_parts, table_bytes);
    if (call->data_parts)
        queued->call.data_parts = memcpy(queued->parts + (call->input_parts ? group->size : 0),
                                         call->data_parts, table_bytes);
    return queued;
}

/* With the lock. */
static pyc_status append(pyc_group *group, pyc_queued_call *queued) {
    pyc_queue *queue = &group->queue;
    if (queue->is_stopped)
        return pyc_fail_with(&pyc_destroyed_error);
    if (!queue->has_thread)
        PYC_TRY(pyc_thread_start("pyc10d calls", serve, group, &queue->thread));
    queue->has_thread = true;
    queued->ticket = pyc_turn_draw(group);
    queue->added_ns = pyc_now_ns();
    *(queue->first ? &queue->last->next : &queue->first) = queued;
    queue->last = queued;
    return PYC_OK;
}

pyc_status pyc_queue_add(pyc_group *group, const pyc_call *call, const pyc_signature *signature,
                         pyc_work **work) {
    pyc_queued_call *queued = copy_call(group, call, signature);
    if (!queued)
        return pyc_fail_errno("allocate a call");
    pthread_mutex_lock(&group->queue.lock);
    bool needs_waking = !group->queue.is_dozing || group->queue.first;
    pyc_status status = append(group, queued);
    pthread_mutex_unlock(&group->queue.lock);
    if (status != PYC_OK) {
        free(queued);
        return status;
    }
    if (needs_waking)
        pthread_cond_signal(&group->queue.has_call);
    *work = &queued->work;
    return PYC_OK;
}

void pyc_queue_rouse(pyc_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    if (queue->first && queue->is_dozing)
        pthread_cond_signal(&queue->has_call);
    pthread_mutex_unlock(&queue->lock);
}

/* The first call, if its turn has come and the thread has not woken for it yet. */
static pyc_queued_call *take_over(pyc_group *group) {
    pyc_queue *queue = &group->queue;
    pthread_mutex_lock(&queue->lock);
    pyc_queued_call *queued = queue->first;
    if (queued && pyc_turn_has_come(group, queued->ticket))
        queue->first = queued->next;
    else
        queued = NULL;
    pthread_mutex_unlock(&queue->lock);
    return queued;
}

static void note_wait(pyc_queue *queue, const pyc_queued_call *awaited, int64_t now_ns) {
    pthread_mutex_lock(&queue->lock);
    bool is_prompt = now_ns - queue->added_ns < PROMPT_WAIT_NS && awaited == queue->last;
    queue->prompt_waits =
        is_prompt ? PYC_MIN(queue->prompt_waits + 1, PROMPT_WAITS_BEFORE_DOZING) : 0;
    pthread_mutex_unlock(&queue->lock);
}

static pyc_status await(pyc_group *group, pyc_work *work, int64_t timeout_ns) {
    pyc_queue *queue = &group->queue;
    int64_t start_ns = pyc_now_ns(), checked_ns = start_ns;
    note_wait(queue, (pyc_queued_call *)work, start_ns);
    while (!pyc_work_is_done(work)) {
        if (timeout_ns) {
            queue->patience_ns = timeout_ns;
            queue->deadline_ns = start_ns + timeout_ns;
        }
        pyc_queued_call *queued = take_over(group);
        int64_t now_ns = pyc_now_ns();
        if (queued) {
            if (run(group, queued) == PYC_ERROR_INTERRUPTED)
                return PYC_ERROR_INTERRUPTED;
        } else if (now_ns - start_ns < PYC_SPIN_NS) {
            sched_yield();
        } else if (now_ns - checked_ns < PYC_TICK_NS / 2) {
            pyc_eventcount_wait(&queue->finished, &work->state, PYC_WORK_DONE, PYC_TICK_NS);
        } else if (checked_ns = now_ns, pyc_turn_should_stop(group)) {
            return PYC_ERROR_INTERRUPTED;
        }
    }
    return PYC_OK;
}

pyc_status pyc_queue_wait(pyc_work *work, int64_t timeout_ns) {
    pyc_group *group = work->group;
    PYC_TRY(pyc_turn_check_reentry(group));
    pyc_status status = await(group, work, timeout_ns);
    if (timeout_ns)
        group->queue.deadline_ns = 0;
    if (status == PYC_OK)
        return pyc_work_outcome(work);
    /* The group is broken now, so the work lets go of its arrays within a tick. */
    while (group->fork_generation == pyc_fork_generation && !pyc_work_is_done(work))
        pyc_eventcount_wait(&group->queue.finished, &work->state, PYC_WORK_DONE, PYC_TICK_NS);
    return pyc_fail_with(&pyc_interrupted_error);
}

void pyc_queue_stop(pyc_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    bool had_thread = queue->has_thread;
    queue->has_thread = false;
    queue->is_stopped = true;
    pthread_cond_signal(&queue->has_call);
    pthread_mutex_unlock(&queue->lock);
    if (had_thread)
        pthread_join(queue->thread, NULL);
}
