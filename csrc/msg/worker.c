#include "msg/worker.h"

/* A shorter wait is ordinary, and not worth the lock that judging takes. */
#define UNJUDGED_NS (1 * PYC_MS)

pyc_status pyc_drive(pyc_task_step *step, void *task, const pyc_runtime *runtime, void *context) {
    pyc_need need;
    pyc_progress progress = step(task, &need);
    if (progress == PYC_BLOCKED && need.flag) { /* most waits end before the clock is needed */
        runtime->wait(context, &need, 0);
        progress = step(task, &need);
    }
    if (progress == PYC_DONE)
        return PYC_OK;

    int64_t now_ns = runtime->now_ns(context), since_ns = now_ns, judged_ns = now_ns;
    while (progress != PYC_DONE) {
        if (progress == PYC_FAILED)
            return (pyc_status)pyc_last_error()->status;
        bool moved = progress == PYC_MOVED;
        if (moved)
            need = PYC_NO_NEED;
        bool is_stuck = progress == PYC_DISAGREED || (!moved && now_ns - since_ns >= UNJUDGED_NS);
        if (is_stuck || now_ns - judged_ns >= PYC_TICK_NS) {
            judged_ns = now_ns;
            pyc_status status = runtime->judge(context, &need, moved ? now_ns : since_ns, now_ns);
            if (status != PYC_OK)
                return status;
        }
        if (!moved)
            runtime->wait(context, &need, now_ns - since_ns);
        /* Read before the step: if this process is descheduled after it, the time lost is not
         * taken for a peer's silence. */
        now_ns = runtime->now_ns(context);
        if (moved)
            since_ns = now_ns;
        progress = step(task, &need);
    }
    return PYC_OK;
}
