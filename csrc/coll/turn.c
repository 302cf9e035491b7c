#include "coll/turn.h"

#include "base/descriptor.h"
#include "base/error.h"
#include "fault/membership.h"

typedef struct interruption {
    const pyc_group *group;
    const struct interruption *outer;
} interruption;

static _Thread_local const interruption *innermost;
static bool (*_Atomic interrupt_check)(void);

void pyc_set_interrupt_check(bool (*check)(void)) {
    interrupt_check = check;
}

bool pyc_should_stop(void) {
    bool (*check)(void) = interrupt_check;
    return check && check();
}

bool pyc_turn_should_stop(pyc_group *group) {
    interruption this_one = {group, innermost};
    innermost = &this_one;
    group->turns.interruptions++;
    bool should_stop = pyc_should_stop();
    group->turns.interruptions--;
    innermost = this_one.outer;
    /* A handler that forked has left this copy of the call without sockets or shared memory. */
    if (group->fork_generation != pyc_fork_generation)
        return true;
    if (should_stop) {
        pyc_context_lock(group->node);
        pyc_health_fail_here(group, &(pyc_error){.status = PYC_ERROR_PEER_LOST,
                                                 .message = "it was interrupted by a signal."});
        group->health.was_reported = true;
        pyc_context_unlock(group->node);
    }
    return should_stop;
}

bool pyc_group_is_interrupted_here(const pyc_group *group) {
    for (const interruption *each = innermost; each; each = each->outer) {
        if (each->group == group)
            return true;
    }
    return false;
}

/* No deadline of its own: each call ahead has one. */
static bool sleep_one_tick(pyc_turns *turns, uint64_t ticket) {
    pyc_eventcount_wait(&turns->eventcount, &turns->serving, ticket, PYC_TICK_NS);
    return atomic_load_explicit(&turns->serving, memory_order_acquire) == ticket;
}

void pyc_turn_await_uninterrupted(pyc_group *group, uint64_t ticket) {
    while (!pyc_turn_has_come(group, ticket))
        sleep_one_tick(&group->turns, ticket);
}

pyc_status pyc_turn_await(pyc_group *group, uint64_t ticket) {
    pyc_queue_rouse(&group->queue);
    for (int64_t checked_ns = pyc_now_ns(); !sleep_one_tick(&group->turns, ticket);) {
        if (pyc_now_ns() - checked_ns < PYC_TICK_NS)
            continue;
        checked_ns = pyc_now_ns();
        if (!pyc_turn_should_stop(group))
            continue;
        if (group->fork_generation == pyc_fork_generation) {
            /* The group is broken now, so the calls ahead end within a tick. */
            pyc_turn_await_uninterrupted(group, ticket);
            pyc_turn_pass(group);
        }
        return pyc_fail_with(&pyc_interrupted_error);
    }
    return PYC_OK;
}
