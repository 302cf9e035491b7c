/* Runs a resumable task to its end. Time, waiting and judgement are passed in. */
#ifndef PYC_ENGINE_DRIVER_H
#define PYC_ENGINE_DRIVER_H

#include "base/clock.h"
#include "base/eventcount.h"
#include "base/progress.h"
#include "base/signature.h"
#include "schedule/schedule.h"
#include "transport/link.h"

/* No wait is longer, so signals and deadlines are seen this often. */
#define PYC_TICK_NS (50 * PYC_MS)

/* What a task that did not move is waiting for. */
typedef struct {
    int32_t peers[2];                /* ranks of the group, or PYC_NOBODY */
    bool peer_hung_up;               /* the data link of peers[0] has closed */
    const pyc_signature *their;      /* after PYC_DISAGREED: that of peers[0] */
    uint64_t their_bytes, own_bytes; /* of the frame, if only they disagreed */

    /* What ends the wait: a flag, links or a socket. With none, only the service thread can. */
    pyc_eventcount *eventcount;
    const _Atomic uint64_t *flag;
    uint64_t flag_value;
    pyc_link *receiving, *sending;
    int readable_fd;
} pyc_need;

#define PYC_NO_NEED ((pyc_need){.peers = {PYC_NOBODY, PYC_NOBODY}, .readable_fd = -1})

/* Fills in `need` when it returns PYC_BLOCKED or PYC_DISAGREED. */
typedef pyc_progress pyc_task_step(void *task, pyc_need *need);

typedef struct {
    int64_t (*now_ns)(void *context);
    /* Sleeps until the need is met, for a tick at most, or spins briefly while `idle_ns` is low. */
    void (*wait)(void *context, const pyc_need *need, int64_t idle_ns);
    /* Ends the task by returning an error. It has not moved between the two times. */
    pyc_status (*judge)(void *context, const pyc_need *need, int64_t since_ns, int64_t now_ns);
} pyc_runtime;

pyc_status pyc_drive(pyc_task_step *step, void *task, const pyc_runtime *runtime, void *context);

#endif
