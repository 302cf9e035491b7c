/* What the requests of all protocols start with, and the completion queues that report their ends.
 * A request is one allocation. It changes under its worker's lock until it is done. */
#ifndef PYC_MSG_REQUEST_H
#define PYC_MSG_REQUEST_H

#include "msg/worker.h"

typedef enum {
    PYC_REQUEST_COLLECTIVE,
    PYC_REQUEST_TRANSFER,
    PYC_REQUEST_ACTIVE_MESSAGE
} pyc_request_kind;

struct pyc_work {
    pyc_worker *worker;
    pyc_group *group; /* for the API; NULL for an active message */
    pyc_request_kind kind;
    bool is_background;
    bool is_detached;   /* its owner has let go of it, so it is freed when it ends */
    bool announces_end; /* a thread has waited for it together with other workers' requests */
    _Atomic bool is_done;
    /* Runs just before that, if there is one. */
    void (*on_end)(pyc_work *work, bool has_succeeded);
    pyc_status status;
    int32_t peer;     /* the other end of a transfer */
    pyc_error *error; /* NULL if there was none, or no memory for it */
    pyc_completion_queue *completion_queue;
    pyc_work *next_completed; /* with that queue's lock */
};

static inline bool pyc_request_is_done(const pyc_work *work) {
    return atomic_load_explicit(&work->is_done, memory_order_acquire);
}

/* An index, or -1. Entries may be NULL. */
static inline int32_t pyc_request_first_done(pyc_work *const *works, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        if (works[i] && pyc_request_is_done(works[i]))
            return i;
    }
    return -1;
}

/* ---- With the worker's lock ---- */

static inline void pyc_request_begin(pyc_work *work, pyc_worker *worker) {
    work->worker = worker;
    worker->background_count += work->is_background;
}

/* Keeps the first error that it is given. */
void pyc_request_note_error(pyc_work *work, const pyc_error *error);
/* `error` is NULL for success. The owner may free the request at any time after this begins. */
void pyc_request_finish(pyc_work *work, const pyc_error *error);
/* For one that is done, the lock is not needed. */
void pyc_request_watch(pyc_work *work, pyc_completion_queue *queue);

/* ---- Without it ---- */

/* Of one that is done; sets the thread's last error. */
pyc_status pyc_request_outcome(const pyc_work *work);
void pyc_request_free(pyc_work *work);

/* One count for the whole process, which each end that is announced raises. */
uint64_t pyc_request_announcements(void);
void pyc_request_announce(void);
void pyc_request_await_announcement(uint64_t seen, int64_t timeout_ns);

struct pyc_completion_queue {
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    pyc_work *first, **end;
    unsigned fork_generation;
};

#endif
