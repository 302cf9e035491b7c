/* A group's collectives: a queue of requests that run one at a time, in the order of their making,
 * whether their makers wait for them or not. All functions take the worker's lock themselves. */
#ifndef PYC_COLL_COLL_H
#define PYC_COLL_COLL_H

#include "coll/task.h"
#include "msg/progress_thread.h"
#include "msg/request.h"

typedef struct pyc_coll_request pyc_coll_request;

struct pyc_coll_request {
    pyc_work work;
    pyc_list node;
    /* Runs when the request's turn has come, and again after each task that it has begun. The
     * request is over when this begins none. NULL for a reservation. */
    pyc_status (*resume)(pyc_coll_request *request, pyc_task *task);
    int64_t stage; /* how often it has run */
    pyc_coll_request *reservation;
    bool is_small; /* it takes microseconds once all ranks are there */
    pyc_call call;
};

typedef struct {
    pyc_worker worker;
    pyc_list queue;
    bool is_stopped;
    _Atomic uint64_t submissions;
    _Atomic int64_t hurried_ns, hurry_waited_ns; /* see pyc_group_hurry */
    pyc_task task;
    pyc_progress_thread thread;
} pyc_coll;

/* `coll` is zeroed. Whatever the outcome, stop, close and destroy it, in this order. */
pyc_status pyc_coll_init(pyc_coll *coll, pyc_membership *membership);
/* Ends all requests, and takes no more. */
void pyc_coll_stop(pyc_coll *coll);
void pyc_coll_close(pyc_coll *coll);
void pyc_coll_destroy(pyc_coll *coll);

/* Fills in all but the call. */
static inline void pyc_coll_request_init(pyc_coll_request *request,
                                         pyc_status (*resume)(pyc_coll_request *, pyc_task *),
                                         bool is_background, pyc_work *reservation) {
    request->work = (pyc_work){.kind = PYC_REQUEST_COLLECTIVE, .is_background = is_background};
    request->resume = resume;
    request->stage = 0;
    request->reservation = (pyc_coll_request *)reservation;
    request->is_small = false;
}

/* Takes over the request, and frees it if it fails. It may be done on return. */
pyc_status pyc_coll_submit(pyc_coll *coll, pyc_coll_request *request);
bool pyc_coll_try(pyc_coll *coll, pyc_work *work);
pyc_wait_result pyc_coll_wait(pyc_coll *coll, pyc_work *work, pyc_wait *wait, int64_t until_ns);
/* Ends all requests with the error, but for reservations that are still held. */
void pyc_coll_cancel(pyc_coll *coll, const pyc_error *error);

/* As in pyc10d_binding.h. */
pyc_status pyc_coll_reserve(pyc_coll *coll, pyc_work **reservation);
void pyc_coll_pass(pyc_work *reservation, pthread_t holder);
void pyc_coll_release(pyc_work *reservation, pyc_collective refused);
pyc_status pyc_coll_refuse(pyc_coll *coll, pyc_collective collective);
/* Whether this thread holds one that was made since `submissions` had that value. */
bool pyc_coll_holds_reservation(pyc_coll *coll, uint64_t mark);

/* In setup.c. These make requests, or give NULL for lack of memory. The first is call 0, in which
 * the members agree on their transport. */
pyc_coll_request *pyc_coll_request_creation(pyc_team *team, int64_t timeout_ns);
pyc_coll_request *pyc_coll_request_shared_array(uint64_t bytes, pyc_work *reservation,
                                                pyc_shared_array **array);

#endif
