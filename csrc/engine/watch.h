/* Judges whether a call can still succeed, and names the cause when it cannot. */
#ifndef PYC_ENGINE_WATCH_H
#define PYC_ENGINE_WATCH_H

#include "engine/group.h"

typedef struct {
    pyc_group *group;
    const pyc_signature *signature;
    int64_t probed_ns, census_ns, interrupt_checked_ns; /* the latest of each, or 0 */
} pyc_watch;

/* Before a call in a troubled group. A call that `only_receives` may still get what a rank sent
 * before it died. */
pyc_status pyc_watch_admit(pyc_group *group, const pyc_signature *signature, bool only_receives);
/* The `judge` of a pyc_runtime; its context is a pyc_watch. */
pyc_status pyc_watch_judge(void *context, const pyc_need *need, int64_t since_ns, int64_t now_ns);

#endif
