#include "msg/waiting.h"

#include "base/descriptor.h"
#include "base/wait.h"
#include "fault/membership.h"
#include "fault/watchdog.h"

#include <sched.h>

enum { SPINS_A_CLOCK_READING = 64 };
/* A yield that finds no other task is quicker. */
#define LONE_YIELD_NS (3 * PYC_US)
#define USUAL_WAIT_NS (1 * PYC_US)

static _Thread_local bool is_in_background;

void pyc_waiting_enter_background(void) {
    is_in_background = true;
}

int64_t pyc_read_clock(void *context) {
    (void)context;
    return pyc_now_ns();
}

static void spin(const pyc_need *need) {
    /* Relaxed: the task reads the flag again, with acquire. */
    for (int i = 0; need->flag && i < SPINS_A_CLOCK_READING; i++) {
        if (atomic_load_explicit(need->flag, memory_order_relaxed) >= need->flag_value)
            return;
        pyc_cpu_relax();
    }
}

static void sleep_on_descriptors(const pyc_group *group, const pyc_need *need) {
    struct pollfd events[] = {{.fd = group->wake_fd, .events = POLLIN},
                              {.fd = need->readable_fd, .events = POLLIN},
                              {.fd = -1},
                              {.fd = -1}};
    pyc_link *receiving = need->receiving, *sending = need->sending;
    short wanted = sending == receiving ? POLLIN | POLLOUT : POLLIN;
    if (receiving && !receiving->methods->arm(receiving, wanted, &events[2]))
        return;
    if (sending && sending != receiving && !sending->methods->arm(sending, POLLOUT, &events[3]))
        return;
    struct timespec timeout = pyc_timespec(PYC_TICK_NS);
    if (ppoll(events, PYC_LENGTH(events), &timeout, NULL) > 0 && events[0].revents)
        pyc_event_clear(group->wake_fd);
}

/* Beside other programs, two ranks may be on one CPU although each could have its own. */
static bool shares_cpu_with_awaited(const pyc_group *group, const pyc_need *need) {
    if (!group->segment.memory || need->peers[0] == PYC_NOBODY)
        return false;
    int32_t cpu = sched_getcpu() + 1;
    _Atomic int32_t *own = &pyc_region_of(&group->segment, group->rank)->cpu;
    if (atomic_load_explicit(own, memory_order_relaxed) != cpu)
        atomic_store_explicit(own, cpu, memory_order_relaxed);
    return cpu == atomic_load_explicit(&pyc_region_of(&group->segment, need->peers[0])->cpu,
                                       memory_order_relaxed);
}

static bool should_spin(const pyc_group *group, const pyc_need *need, int64_t idle_ns) {
    return idle_ns < PYC_SPIN_NS && !group->is_crowded && !is_in_background &&
           (idle_ns < USUAL_WAIT_NS || !shares_cpu_with_awaited(group, need));
}

static void yield(const pyc_group *group, const pyc_need *need) {
    if (!group->is_crowded && !is_in_background && group->rank > need->peers[0])
        pyc_yield_or_move(LONE_YIELD_NS);
    else
        sched_yield();
}

static void wait_for(void *context, const pyc_need *need, int64_t idle_ns) {
    const pyc_group *group = ((pyc_watch *)context)->group;
    bool peer_can_end_it = need->flag || need->receiving || need->sending;
    if (peer_can_end_it && should_spin(group, need, idle_ns))
        spin(need);
    else if (peer_can_end_it && idle_ns < (is_in_background ? PYC_SPIN_NS : PYC_YIELD_NS))
        yield(group, need);
    else if (need->flag)
        pyc_eventcount_wait(need->eventcount, need->flag, need->flag_value, PYC_TICK_NS);
    else
        sleep_on_descriptors(group, need);
}

/* The driver first asks after one short spin. */
static int64_t read_clock_for(void *context) {
    pyc_group_note_delay(((pyc_watch *)context)->group);
    return pyc_now_ns();
}

pyc_status pyc_group_drive(pyc_group *group, const pyc_signature *signature, int64_t timeout_ns,
                           pyc_task_step *step, void *task) {
    static const pyc_runtime runtime = {read_clock_for, wait_for, pyc_watch_judge};
    pyc_watch watch = {.group = group,
                       .signature = signature,
                       .timeout_ns = timeout_ns ? timeout_ns : group->timeout_ns};
    pyc_status status = pyc_drive(step, task, &runtime, &watch);
    if (status == PYC_ERROR_SYSTEM) { /* perhaps the task's own, which nobody else knows of yet */
        pyc_context_lock(group->node);
        pyc_health_fail_here(group, pyc_last_error());
        status = pyc_health_report(group);
        pyc_context_unlock(group->node);
    }
    return status;
}
