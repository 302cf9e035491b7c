/* Judges whether a call can still succeed, and names the cause when it cannot. */
#ifndef PYC_ENGINE_WATCH_H
#define PYC_ENGINE_WATCH_H

#include "fault/describe.h"

/* A rank that has waited this long asks those it waits for whether their calls agree. */
#define PYC_FIRST_PROBE_NS (100 * PYC_MS)
/* How long a symptom waits for its cause to arrive, and a call for data that is under way. */
#define PYC_GRACE_NS (400 * PYC_MS)
/* The same when the rank that a call waits for is the one that died. */
#define PYC_SHORT_GRACE_NS (40 * PYC_MS)

typedef struct {
    pyc_group *group;
    const pyc_signature *signature;
    int64_t timeout_ns;
    int64_t probed_ns, census_ns, interrupt_checked_ns; /* the latest of each, or 0 */
    int64_t reported_idle_ns; /* how long the stall was when it was last reported */
    bool has_report;          /* it is in the thread's last error */
} pyc_watch;

/* Before a call in a troubled group. A call that `only_receives` may still get what a rank sent
 * before it died. */
pyc_status pyc_watch_admit(pyc_group *group, const pyc_signature *signature, bool only_receives);
/* The `judge` of a pyc_runtime; its context is a pyc_watch. */
pyc_status pyc_watch_judge(void *context, const pyc_need *need, int64_t since_ns, int64_t now_ns);

/* Its parts, for the mailbox. The first is called without the node's lock, the others with it. */
bool pyc_watch_is_interrupted(pyc_watch *watch, int64_t since_ns, int64_t now_ns);
void pyc_watch_fail_for_loss(pyc_group *group, const pyc_signature *call, int32_t rank,
                             pyc_loss loss);
void pyc_watch_check_deadline(pyc_watch *watch, int32_t awaited_rank, int64_t since_ns,
                              int64_t now_ns);
/* Passes on a report that the check has left. Without any lock. */
void pyc_watch_report_stall(pyc_watch *watch);

#endif
