/* The progress loop. A worker is one protocol's endpoints and requests, and the threads that wait
 * for them: a group's collectives, its transfers, or a context's active messages.
 *
 * Whoever holds the worker's lock makes progress on all of its requests, one bounded step at a
 * time, and keeps no state of them. So a thread may leave a wait and come back, and any other may
 * carry on meanwhile. Of the threads that sleep, one polls and the others wait to be woken.
 *
 * The context's lock may be taken with a worker's, and never the other way round. */
#ifndef PYC_MSG_WORKER_H
#define PYC_MSG_WORKER_H

#include "base/eventcount.h"
#include "base/signature.h"
#include "base/wait.h"
#include "include/pyc10d_binding.h"
#include "msg/endpoint_table.h"

/* What a protocol that did not move is waiting for. */
typedef struct {
    /* For the watchdog. */
    int32_t peers[2];                /* ranks, or PYC_NOBODY */
    bool peer_hung_up;               /* the link of peers[0] has closed */
    bool is_receiving;               /* on a link that is open */
    const pyc_signature *their;      /* after PYC_DISAGREED: that of peers[0] */
    uint64_t their_bytes, own_bytes; /* of the frame, if only they disagreed */

    /* For the wait. It ends with a flag if there is one, and else with the links or the socket. */
    bool is_imminent; /* a peer can end it at any moment, so the thread does not sleep at once */
    bool may_move;    /* this is the one of the two ranks that may change its CPU */
    bool has_socket;
    int socket_fd;
    pyc_eventcount *eventcount;
    const _Atomic uint64_t *flag;
    uint64_t flag_value;
    pyc_cpu_hints cpus;
    int64_t longest_sleep_ns; /* or 0 */
} pyc_need;

#define PYC_NO_NEED ((pyc_need){.peers = {PYC_NOBODY, PYC_NOBODY}})

typedef struct pyc_worker pyc_worker;
typedef struct pyc_waiter pyc_waiter;

/* A thread in the loop. */
struct pyc_waiter {
    /* Has no side effect, and may be asked by any thread that holds the lock. */
    bool (*is_served)(pyc_worker *worker, const pyc_waiter *waiter);
    pyc_work *work;  /* if it waits for one */
    unsigned rivals; /* a bit that it shares with those who wait for the same thing, or 0 */
    pyc_wait_policy policy;
    pyc_wait *wait;

    /* The loop's own. */
    pyc_waiter *next;
    int64_t checked_ns;
    bool is_asleep;
    pyc_eventcount eventcount;
    _Atomic uint64_t wakes;
};

typedef struct {
    /* One step, which fills in `need` if it is blocked. PYC_MOVED says that more is about to
     * follow, and PYC_DONE that something has moved but nothing more is expected. */
    pyc_progress (*progress)(pyc_worker *worker);
    /* The watchdog, if there is one: ends the requests that cannot succeed. Nothing has moved
     * between the two times. */
    void (*check)(pyc_worker *worker, const pyc_waiter *waiter, int64_t since_ns, int64_t now_ns);
    /* Waking a thread costs more than a small call. So for this long, a thread that has just been
     * served is expected back, and the others leave the links to it. */
    int64_t expected_back_ns;
} pyc_protocol;

struct pyc_worker {
    const pyc_protocol *protocol;
    const pyc_team *team;
    pthread_mutex_t lock;
    _Atomic int contenders;

    pyc_endpoint_table table;
    bool is_closed;
    pyc_need need;
    bool has_moved; /* since the clock was last read for `moved_ns` */
    int64_t moved_ns;

    pyc_waiter *waiters; /* the latest first */
    pyc_waiter *poller;
    pyc_eventcount *polled_eventcount; /* if the poller sleeps on a flag */
    pyc_waiter *standby;               /* takes over if the thread that is expected is not back */
    pthread_t expected_thread;
    int64_t expected_until_ns;

    int64_t caller_count;     /* waiters other than the progress thread */
    int64_t background_count; /* pending requests that their makers do not wait for at once */
    int64_t watched_count;    /* pending requests of completion queues */
    /* Odd while there are such requests and no caller. The progress thread reads it unlocked. */
    _Atomic uint64_t attendance;
    pyc_eventcount attendance_changed;
};

void pyc_worker_init(pyc_worker *worker, const pyc_protocol *protocol, const pyc_team *team);
void pyc_worker_destroy(pyc_worker *worker);

static inline void pyc_worker_lock(pyc_worker *worker) {
    if (pthread_mutex_trylock(&worker->lock) == 0)
        return;
    worker->contenders++;
    pthread_mutex_lock(&worker->lock);
    worker->contenders--;
}

/* Also wakes the threads that what has happened under the lock concerns. */
void pyc_worker_unlock(pyc_worker *worker);

/* ---- With the lock ---- */

pyc_progress pyc_worker_step(pyc_worker *worker);
/* For a change in what there is to poll for. */
void pyc_worker_wake_poller(pyc_worker *worker);
/* This thread is no longer expected back. */
void pyc_worker_hand_over(pyc_worker *worker);
/* Makes progress for some microseconds at most, until the work is done. Reads no clock. */
void pyc_worker_try(pyc_worker *worker, const pyc_work *work, bool may_spin);
/* How a thread of the program waits for a group's requests. */
pyc_wait_policy pyc_worker_caller_policy(const pyc_worker *worker);
/* Makes progress until the waiter is served, which it returns, or until that time. It drops the
 * lock while it yields or sleeps. */
bool pyc_worker_wait(pyc_worker *worker, pyc_waiter *waiter, int64_t until_ns);
/* Closes the endpoints, once the poller has let go of them. The protocol wants nothing of them. */
void pyc_worker_close(pyc_worker *worker);

#endif
