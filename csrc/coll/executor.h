/* Runs any schedule over any links, one bounded step at a time, and never waits. Each transfer is
 * one frame: a header, checked before the call can go on, and then the elements. */
#ifndef PYC_ENGINE_EXECUTOR_H
#define PYC_ENGINE_EXECUTOR_H

#include "msg/worker.h"

typedef struct {
    pyc_signature signature;
    uint64_t bytes;
} pyc_frame_header;

/* What an executor borrows from its owner. */
typedef struct {
    /* Leaves *link NULL while the link is being connected. */
    pyc_status (*link_to)(void *context, int32_t peer, pyc_link **link);
    void *context;
    char *scratch;
    const void **sources; /* room for one pointer a rank */
} pyc_workspace;

typedef struct {
    pyc_frame_header header;
    pyc_link *link;
    pyc_range range;
    uint64_t total_bytes, done_bytes; /* both count the header */
    bool is_closed;
} pyc_frame;

typedef struct {
    const pyc_workspace *workspace;
    const pyc_schedule *schedule;
    const pyc_call *call;
    const pyc_signature *signature;
    pyc_plan plan;
    uint64_t next_round;
    pyc_round round;
    pyc_frame outgoing, incoming;
    uint64_t copied_bytes;
    bool has_ended, has_disagreed;
} pyc_executor;

/* The plan is copied, and the other arguments outlive the executor. */
void pyc_executor_begin(pyc_executor *executor, const pyc_workspace *workspace,
                        const pyc_schedule *schedule, const pyc_plan *plan, const pyc_call *call,
                        const pyc_signature *signature);
pyc_task_step pyc_executor_step;

#endif
