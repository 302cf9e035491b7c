#include "msg/worker.h"

#include "base/descriptor.h"
#include "msg/request.h"

#include <sched.h>

/* A shorter wait is ordinary, and not worth the lock that the watchdog takes. */
#define UNCHECKED_NS (1 * PYC_MS)
/* A yield that finds no other task is quicker. */
#define LONE_YIELD_NS (3 * PYC_US)

void pyc_worker_init(pyc_worker *worker, const pyc_protocol *protocol, const pyc_team *team) {
    *worker = (pyc_worker){.protocol = protocol, .team = team, .need = PYC_NO_NEED};
    pthread_mutex_init(&worker->lock, NULL);
}

void pyc_worker_destroy(pyc_worker *worker) {
    pthread_mutex_destroy(&worker->lock);
}

/* ---- Waking ---- */

void pyc_worker_wake_poller(pyc_worker *worker) {
    if (!worker->poller || !worker->poller->is_asleep)
        return;
    worker->poller->is_asleep = false;
    if (worker->polled_eventcount)
        pyc_eventcount_wake(worker->polled_eventcount);
    else
        pyc_event_signal(worker->table.wake_fd);
}

static void wake(pyc_worker *worker, pyc_waiter *waiter) {
    if (waiter == worker->poller) {
        pyc_worker_wake_poller(worker);
    } else if (waiter->is_asleep) {
        waiter->is_asleep = false;
        waiter->wakes++;
        pyc_eventcount_wake(&waiter->eventcount);
    }
}

/* Of rivals, only the first. `served` has the bits of those for whom one is awake already. */
static void wake_served(pyc_worker *worker, unsigned served) {
    for (pyc_waiter *each = worker->waiters; each; each = each->next) {
        if (!(each->rivals & served) && each->is_served(worker, each)) {
            wake(worker, each);
            served |= each->rivals;
        }
    }
}

static void note_attendance(pyc_worker *worker) {
    bool is_unattended = worker->background_count && !worker->caller_count;
    uint64_t attendance = atomic_load_explicit(&worker->attendance, memory_order_relaxed);
    if (is_unattended == attendance % 2)
        return;
    atomic_store_explicit(&worker->attendance, attendance + 1, memory_order_relaxed);
    if (is_unattended)
        pyc_eventcount_notify(&worker->attendance_changed);
}

void pyc_worker_unlock(pyc_worker *worker) {
    if (worker->waiters) {
        wake_served(worker, 0);
        if (!worker->poller && !worker->standby)
            wake(worker, worker->waiters); /* somebody has to look after the links */
    }
    note_attendance(worker);
    pthread_mutex_unlock(&worker->lock);
}

void pyc_worker_hand_over(pyc_worker *worker) {
    if (!worker->expected_until_ns || !pthread_equal(worker->expected_thread, pthread_self()))
        return;
    worker->expected_until_ns = 0;
    if (worker->standby)
        wake(worker, worker->standby);
}

/* ---- Progress ---- */

pyc_progress pyc_worker_step(pyc_worker *worker) {
    pyc_progress progress = worker->protocol->progress(worker);
    bool has_moved = progress == PYC_MOVED || progress == PYC_DONE;
    worker->has_moved |= has_moved;
    if (worker->poller && (pyc_endpoints_need_rearming(&worker->table) || has_moved))
        pyc_worker_wake_poller(worker);
    return progress;
}

void pyc_worker_try(pyc_worker *worker, const pyc_work *work, bool may_spin) {
    enum { MOST_MOVES = 8, MOST_PAUSES = 64 };
    const pyc_need *need = &worker->need;
    int pauses = may_spin && !worker->team->is_oversubscribed ? 0 : MOST_PAUSES;
    for (int moves = 0; moves < MOST_MOVES;) {
        pyc_progress progress = pyc_worker_step(worker);
        if (pyc_request_is_done(work))
            return;
        if (progress == PYC_MOVED) {
            moves++;
            continue;
        }
        if (progress != PYC_BLOCKED || pauses >= MOST_PAUSES || !need->is_imminent ||
            (!need->flag && worker->table.has_sockets))
            return;
        pyc_wait_spin(need->flag, need->flag_value);
        pauses += need->flag ? MOST_PAUSES : 1;
    }
}

pyc_wait_policy pyc_worker_caller_policy(const pyc_worker *worker) {
    return worker->team->is_oversubscribed
               ? (pyc_wait_policy){.yield_ns = PYC_YIELD_NS}
               : (pyc_wait_policy){PYC_SPIN_NS, PYC_YIELD_NS, LONE_YIELD_NS};
}

/* ---- Waiting ---- */

static void yield(pyc_worker *worker, int64_t taken_ns) {
    pthread_mutex_unlock(&worker->lock);
    pyc_wait_yield(taken_ns);
    pyc_worker_lock(worker);
}

static void sleep_as_poller(pyc_worker *worker, pyc_waiter *waiter, int64_t timeout_ns) {
    pyc_need need = worker->need;
    struct pollfd *events = worker->table.events;
    size_t count = need.flag ? 0 : pyc_endpoints_arm(&worker->table);
    if (!need.flag && count == 0)
        return;
    if (need.has_socket)
        events[count++] = (struct pollfd){.fd = need.socket_fd, .events = POLLIN};
    if (need.longest_sleep_ns)
        timeout_ns = PYC_MIN(timeout_ns, need.longest_sleep_ns);
    worker->poller = waiter;
    worker->polled_eventcount = need.eventcount;
    /* With the lock, since a thread of this process wakes the poller without raising the flag. */
    uint32_t epoch = need.flag ? need.eventcount->epoch : 0;
    waiter->is_asleep = true;
    pthread_mutex_unlock(&worker->lock);
    struct timespec timeout = pyc_timespec(timeout_ns);
    if (need.flag)
        pyc_eventcount_wait_since(need.eventcount, need.flag, need.flag_value, epoch, timeout_ns);
    else if (ppoll(events, count, &timeout, NULL) > 0 && events[0].revents)
        pyc_event_clear(events[0].fd);
    pyc_worker_lock(worker);
    waiter->is_asleep = false;
    worker->poller = NULL;
}

static void sleep_until_woken(pyc_worker *worker, pyc_waiter *waiter, int64_t now_ns,
                              int64_t until_ns) {
    if (!worker->poller && !worker->standby) {
        worker->standby = waiter;
        if (worker->expected_until_ns > now_ns)
            until_ns = PYC_MIN(until_ns, worker->expected_until_ns);
    }
    uint64_t wakes = waiter->wakes;
    waiter->is_asleep = true;
    pthread_mutex_unlock(&worker->lock);
    pyc_eventcount_wait(&waiter->eventcount, &waiter->wakes, wakes + 1, until_ns - now_ns);
    pyc_worker_lock(worker);
    waiter->is_asleep = false;
    if (worker->standby == waiter)
        worker->standby = NULL;
}

static bool is_left_to_another(const pyc_worker *worker, int64_t now_ns) {
    return worker->poller || worker->is_closed ||
           (now_ns < worker->expected_until_ns &&
            !pthread_equal(worker->expected_thread, pthread_self()));
}

static void check(pyc_worker *worker, pyc_waiter *waiter, pyc_progress progress, int64_t now_ns) {
    int64_t since_ns =
        worker->has_moved ? now_ns : PYC_MAX(worker->moved_ns, waiter->wait->start_ns);
    if (progress != PYC_DISAGREED && now_ns - since_ns < UNCHECKED_NS &&
        now_ns - waiter->checked_ns < PYC_TICK_NS / 2)
        return;
    waiter->checked_ns = now_ns;
    if (worker->has_moved)
        worker->need = PYC_NO_NEED;
    worker->protocol->check(worker, waiter, since_ns, now_ns);
}

/* One step, and the wait after it. Returns whether the waiter should stay alert. The clock is read
 * before the step: if this process is descheduled after it, the time lost is not taken for a peer's
 * silence. */
static bool take_turn(pyc_worker *worker, pyc_waiter *waiter, int64_t now_ns, int64_t until_ns) {
    const pyc_protocol *protocol = worker->protocol;
    const pyc_wait_policy *policy = &waiter->policy;
    bool had_moved = worker->has_moved; /* perhaps by this thread, before it came to wait */
    if (had_moved)
        worker->moved_ns = now_ns;
    worker->has_moved = false;
    int64_t idle_ns = now_ns - waiter->wait->alert_ns;
    int64_t yield_ns =
        worker->team->context->is_throttled ? PYC_THROTTLED_YIELD_NS : policy->yield_ns;
    bool is_alert = idle_ns < yield_ns, is_left = is_left_to_another(worker, now_ns);

    /* A watchdog must not judge by what another thread saw long ago. */
    pyc_progress progress =
        is_alert || !is_left || protocol->check ? pyc_worker_step(worker) : PYC_BLOCKED;
    if (protocol->check && !waiter->is_served(worker, waiter))
        check(worker, waiter, progress, now_ns);
    bool has_moved = worker->has_moved;
    if (has_moved || had_moved)
        wake_served(worker, waiter->rivals);
    bool is_served = waiter->is_served(worker, waiter);
    if (protocol->expected_back_ns && (is_alert || is_served || progress == PYC_MOVED)) {
        worker->expected_thread = pthread_self();
        worker->expected_until_ns = now_ns + protocol->expected_back_ns;
    }
    if (is_served || now_ns >= until_ns)
        return progress == PYC_MOVED;

    const pyc_need *need = &worker->need;
    if (has_moved || (is_alert && need->is_imminent)) {
        if (!has_moved && !pyc_wait_should_spin(policy, idle_ns, need->cpus))
            yield(worker, need->may_move ? policy->taken_ns : 0);
        else if (worker->contenders) /* or they would get the lock only when this thread sleeps */
            yield(worker, 0);
        else if (!has_moved)
            pyc_wait_spin(need->flag, need->flag_value);
    } else if (is_left) {
        sleep_until_woken(worker, waiter, now_ns, until_ns);
    } else {
        sleep_as_poller(worker, waiter, until_ns - now_ns);
    }
    return progress == PYC_MOVED;
}

bool pyc_worker_wait(pyc_worker *worker, pyc_waiter *waiter, int64_t until_ns) {
    waiter->next = worker->waiters;
    worker->waiters = waiter;
    worker->caller_count += waiter->work != NULL;
    note_attendance(worker);

    int64_t now_ns = waiter->checked_ns = pyc_now_ns();
    bool is_served = waiter->is_served(worker, waiter);
    for (bool is_last = false; !is_served && !is_last;) {
        is_last = now_ns >= until_ns;
        bool stays_alert = take_turn(worker, waiter, now_ns, until_ns);
        if ((is_served = waiter->is_served(worker, waiter)))
            break;
        now_ns = pyc_now_ns();
        if (stays_alert)
            waiter->wait->alert_ns = now_ns;
    }

    worker->caller_count -= waiter->work != NULL;
    pyc_waiter **place = &worker->waiters;
    while (*place != waiter)
        place = &(*place)->next;
    *place = waiter->next;
    return is_served;
}

void pyc_worker_close(pyc_worker *worker) {
    worker->is_closed = true;
    worker->need = PYC_NO_NEED;
    while (worker->poller) {
        pyc_worker_wake_poller(worker);
        yield(worker, 0);
    }
    pyc_endpoints_close(&worker->table);
}
