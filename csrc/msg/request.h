/* The handle of a call or a transfer that goes on in the background. */
#ifndef PYC_ENGINE_WORK_H
#define PYC_ENGINE_WORK_H

#include "include/pyc10d.h"

#include <stdatomic.h>

/* In rising order, so that a eventcount can wait for the last. */
enum { PYC_WORK_PENDING, PYC_WORK_WATCHED, PYC_WORK_DONE };

/* The start of one allocation. */
struct pyc_work {
    pyc_group *group;
    bool is_transfer;
    _Atomic uint64_t state;
    /* Written before the state becomes PYC_WORK_DONE. */
    pyc_status status;
    pyc_error *error; /* NULL if there was none, or no memory for it */
    int32_t peer;
    /* Written before it becomes PYC_WORK_WATCHED. */
    pyc_completion_queue *board;
    pyc_work *next_on_board; /* with the board's lock */
};

/* `error` is NULL for success. The owner may free the work at any time after this begins. */
void pyc_work_finish(pyc_work *work, const pyc_error *error);
/* Of a work that is done; sets the thread's last error. */
pyc_status pyc_work_outcome(const pyc_work *work);

#endif
