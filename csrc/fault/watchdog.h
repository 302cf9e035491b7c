/* Decides whether a call can still succeed, and names the cause when it cannot. */
#ifndef PYC_FAULT_WATCHDOG_H
#define PYC_FAULT_WATCHDOG_H

#include "fault/describe.h"

/* A rank that has waited this long asks those it waits for whether their calls agree. */
#define PYC_FIRST_PROBE_NS (100 * PYC_MS)
/* How long a symptom waits for its cause to arrive, and a call for data that is under way. */
#define PYC_GRACE_NS (400 * PYC_MS)
/* The same when the rank that a call waits for is the one that died. */
#define PYC_SHORT_GRACE_NS (40 * PYC_MS)

/* What is remembered of one call. It starts out zeroed. */
typedef struct {
    int64_t probed_ns; /* the latest, as are the next two */
    pyc_roll_call roll_call, parent_roll_call;
    int64_t reported_idle_ns; /* how long the stall was when it was last logged */
} pyc_watchdog;

/* One look at a call that has not moved between two times. */
typedef struct {
    pyc_watchdog *watchdog;
    pyc_membership *membership;
    const pyc_signature *call;
    int64_t since_ns, now_ns;
    int64_t due_ns, timeout_ns; /* when it times out, and after how long the error says it did */
} pyc_inspection;

/* ---- Without the context's lock ---- */

/* Before a collective in a troubled group. One that `only_receives` may still get what a rank sent
 * before it died. */
pyc_status pyc_watchdog_admit(pyc_membership *membership, const pyc_signature *call,
                              bool only_receives);
pyc_status pyc_watchdog_check_collective(const pyc_inspection *inspection, const pyc_need *need);

/* ---- With it ---- */

void pyc_watchdog_fail_for_loss(pyc_membership *membership, const pyc_signature *call, int32_t rank,
                                pyc_loss loss);
/* Logs a long stall, and fails the group at the deadline. */
void pyc_watchdog_check_deadline(const pyc_inspection *inspection, int32_t awaited_rank);

#endif
