/* The thread that makes a worker's progress while no caller does. Each worker has its own, started
 * on first need, so that a slow group holds up no other. */
#ifndef PYC_MSG_PROGRESS_THREAD_H
#define PYC_MSG_PROGRESS_THREAD_H

#include "msg/worker.h"

/* Starts out zeroed. */
typedef struct {
    pyc_worker *worker; /* set with its lock, once the thread runs */
    pthread_t thread;
    bool has_ended; /* or is being joined; with the lock */
    _Atomic bool is_stopped;
    _Atomic uint64_t rousings;
    pyc_eventcount roused;
} pyc_progress_thread;

/* With the worker's lock. Does nothing if it runs already. */
pyc_status pyc_progress_thread_start(pyc_progress_thread *thread, pyc_worker *worker,
                                     const char *name);
/* Somebody depends on the requests without waiting for them, so the thread must look at once. */
void pyc_progress_thread_rouse(pyc_progress_thread *thread);
/* Without the lock, once the protocol takes no more requests. Waits for the thread's end, unless
 * this is that thread; a second call then does. */
void pyc_progress_thread_stop(pyc_progress_thread *thread, pyc_worker *worker);

#endif
