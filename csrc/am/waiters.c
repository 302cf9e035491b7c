/* Which thread moves the parcels. Waking a thread costs more than a small call, so one that is in
 * the courier anyway does it, and one that has just left with a parcel is expected back. If it is
 * not back soon, the standby takes over. When all is quiet, one thread polls and the rest sleep. */
#include "am/am.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/thread.h"
#include "base/wait.h"
#include "coll/turn.h"

#include <sched.h>

#define EXPECTED_BACK_NS (1 * PYC_MS)
/* How long a thread yields before it sleeps, if it has reason to expect something. */
#define ALERT_NS (1 * PYC_MS)
/* Longer than the turn of a thread that only polls, as some other libraries keep one. */
#define LEAST_REQUEST_NS (15 * PYC_US)
#define SHORT_TICK_NS (5 * PYC_MS)

void pyc_waiter_enter(pyc_am *courier, pyc_waiter *waiter) {
    pyc_steady_condition_init(&waiter->wake);
    waiter->next = courier->waiters;
    courier->waiters = waiter;
}

void pyc_waiter_wake(pyc_am *courier, pyc_waiter *waiter) {
    if (waiter == courier->poller)
        pyc_event_signal(courier->wake_fd);
    else
        pthread_cond_signal(&waiter->wake);
}

void pyc_waiter_wake_poller(pyc_am *courier) {
    if (courier->poller)
        pyc_event_signal(courier->wake_fd);
}

static void wake_takers(pyc_am *courier, const pyc_waiter *spared) {
    for (pyc_am_queue tray = 0; tray < PYC_AM_QUEUE_COUNT; tray++) {
        if (!courier->trays[tray].first || (spared && spared->tray == tray))
            continue;
        pyc_waiter *taker = courier->waiters;
        while (taker && taker->tray != tray)
            taker = taker->next;
        if (taker)
            pyc_waiter_wake(courier, taker);
    }
}

void pyc_waiter_leave(pyc_am *courier, pyc_waiter *waiter) {
    pyc_waiter **place = &courier->waiters;
    while (*place != waiter)
        place = &(*place)->next;
    *place = waiter->next;
    pthread_cond_destroy(&waiter->wake);
    wake_takers(courier, NULL);
    pyc_waiter *successor = courier->waiters;
    while (successor && successor->is_in_handler)
        successor = successor->next;
    if (!courier->poller && !courier->standby && successor)
        pyc_waiter_wake(courier, successor);
}

void pyc_am_hand_over(pyc_am *courier) {
    if (courier->fork_generation != pyc_fork_generation)
        return;
    pthread_mutex_lock(&courier->lock);
    if (courier->busy_until_ns && pthread_equal(courier->busy_thread, pthread_self())) {
        courier->busy_until_ns = 0;
        if (courier->standby)
            pyc_waiter_wake(courier, courier->standby);
    }
    pthread_mutex_unlock(&courier->lock);
}

static bool is_served(const pyc_am *courier, const pyc_waiter *waiter) {
    if (waiter->tray < PYC_AM_QUEUE_COUNT)
        return courier->trays[waiter->tray].first;
    if (waiter->awaits_room)
        return courier->routes[waiter->peer].owned_bytes < PYC_UNSENT_MAX_BYTES;
    if (waiter->sending)
        return waiter->sending->left_bytes == 0;
    return waiter->awaits_reply ? waiter->reply != NULL
                                : !courier->routes[waiter->peer].first_unsent;
}

static void poll_links(pyc_am *courier, pyc_waiter *waiter, int64_t timeout_ns) {
    bool needs_tick = false;
    size_t count = pyc_am_arm(courier, &needs_tick);
    if (count == 0)
        return;
    courier->poller = waiter;
    pthread_mutex_unlock(&courier->lock);
    struct timespec timeout =
        pyc_timespec(needs_tick ? PYC_MIN(timeout_ns, SHORT_TICK_NS) : timeout_ns);
    if (ppoll(courier->events, count, &timeout, NULL) > 0 && courier->events[0].revents)
        pyc_event_clear(courier->wake_fd);
    pthread_mutex_lock(&courier->lock);
    courier->poller = NULL;
}

static void doze(pyc_am *courier, pyc_waiter *waiter, int64_t until_ns) {
    if (!courier->poller && !courier->standby) {
        courier->standby = waiter;
        until_ns = PYC_MIN(until_ns, courier->busy_until_ns);
    }
    struct timespec until = pyc_timespec(until_ns);
    pthread_cond_timedwait(&waiter->wake, &courier->lock, &until);
    if (courier->standby == waiter)
        courier->standby = NULL;
}

static bool is_left_to_another(const pyc_am *courier, int64_t now_ns) {
    return courier->poller || (now_ns < courier->busy_until_ns &&
                               !pthread_equal(courier->busy_thread, pthread_self()));
}

static void note_busy(pyc_am *courier, int64_t now_ns) {
    courier->busy_thread = pthread_self();
    courier->busy_until_ns = now_ns + EXPECTED_BACK_NS;
}

static bool is_interrupted(pyc_am *courier) {
    /* A handler may take long, and a taker never runs one. */
    for (pyc_waiter *each = courier->waiters; each && !courier->poller && !courier->standby;
         each = each->next) {
        if (each->tray < PYC_AM_QUEUE_COUNT) {
            pyc_waiter_wake(courier, each);
            break;
        }
    }
    pthread_mutex_unlock(&courier->lock);
    bool should_stop = pyc_should_stop();
    if (courier->fork_generation != pyc_fork_generation)
        return true;
    pthread_mutex_lock(&courier->lock);
    return should_stop;
}

pyc_status pyc_waiter_wait(pyc_am *courier, pyc_waiter *waiter, int64_t deadline_ns) {
    bool is_caller = waiter->tray == PYC_AM_QUEUE_COUNT;
    int64_t now_ns = pyc_now_ns(), checked_ns = now_ns;
    /* Two threads that took requests in turn would only fight over the GIL. */
    bool is_serving =
        waiter->tray == PYC_AM_REQUESTS && pthread_equal(courier->serving_thread, pthread_self());
    int64_t alert_until_ns = now_ns + (is_caller || is_serving ? ALERT_NS : 0);
    for (bool has_tried = false;; has_tried = true, now_ns = pyc_now_ns()) {
        if (courier->is_closed)
            return pyc_fail(PYC_ERROR_STATE, "RPC has been shut down");
        if (is_served(courier, waiter))
            return PYC_OK;
        if (is_caller && courier->routes[waiter->peer].is_lost)
            return pyc_fail(PYC_ERROR_PEER_LOST, "the peer is lost");
        if (has_tried && now_ns >= deadline_ns)
            return PYC_ERROR_TIMEOUT;
        if (is_caller && now_ns - checked_ns >= PYC_TICK_NS / 2) {
            checked_ns = now_ns;
            waiter->is_in_handler = true;
            if (is_interrupted(courier))
                return pyc_fail_with(&pyc_interrupted_error);
            waiter->is_in_handler = false;
            continue;
        }

        int64_t until_ns = is_caller ? PYC_MIN(deadline_ns, now_ns + PYC_TICK_NS) : deadline_ns;
        bool is_alert = now_ns < alert_until_ns || (!has_tried && (is_caller || is_serving)),
             is_midway = false;
        if (!is_alert && is_left_to_another(courier, now_ns)) {
            if (now_ns < deadline_ns)
                doze(courier, waiter, until_ns);
            continue;
        }
        bool has_moved = pyc_am_pump(courier, &is_midway);
        wake_takers(courier, waiter);
        if (is_midway)
            alert_until_ns = now_ns + ALERT_NS;
        if (now_ns < alert_until_ns || is_served(courier, waiter))
            note_busy(courier, now_ns);
        if (is_served(courier, waiter) || now_ns >= deadline_ns || (has_moved && !is_midway))
            continue;
        if (now_ns < alert_until_ns) {
            pthread_mutex_unlock(&courier->lock);
            if (!has_moved && is_caller)
                pyc_yield_or_move(LEAST_REQUEST_NS);
            else if (!has_moved)
                sched_yield();
            pthread_mutex_lock(&courier->lock);
        } else if (!courier->poller) {
            poll_links(courier, waiter, until_ns - now_ns);
        }
    }
}
