/* A group's calls in the background. They take their turns among the blocking ones, on a thread of
 * the group's own, so a slow group holds up no other. A waiter runs a call that has not begun. */
#ifndef PYC_ENGINE_QUEUE_H
#define PYC_ENGINE_QUEUE_H

#include "base/eventcount.h"
#include "base/signature.h"
#include "msg/request.h"

#include <pthread.h>

typedef struct pyc_queued_call pyc_queued_call;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t has_call;
    pyc_queued_call *first, *last; /* in the order of their tickets */
    bool has_thread, is_stopped;
    pthread_t thread;
    int64_t added_ns; /* of the latest call */
    int prompt_waits; /* how many of the latest calls were waited for as soon as they were added */
    bool is_dozing;   /* the thread will look again by itself */

    pyc_eventcount finished;
    /* A waiter's own limit, which applies to whichever call is running; 0 for none. */
    _Atomic int64_t deadline_ns, patience_ns;
} pyc_queue;

void pyc_queue_init(pyc_queue *queue);
pyc_status pyc_queue_add(pyc_group *group, const pyc_call *call, const pyc_signature *signature,
                         pyc_work **work);
/* Somebody depends on the calls without waiting for them here, so the thread must not doze. */
void pyc_queue_rouse(pyc_queue *queue);
pyc_status pyc_queue_wait(pyc_work *work, int64_t timeout_ns);
/* Takes no more calls, and waits until the thread has ended those that it has. Not in turn. */
void pyc_queue_stop(pyc_queue *queue);
void pyc_queue_destroy(pyc_queue *queue);

#endif
