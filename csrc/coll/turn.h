/* Whose turn it is to use a group, and the signal handlers that may run in the middle of one. */
#ifndef PYC_ENGINE_TURN_H
#define PYC_ENGINE_TURN_H

#include "api/group.h"
#include "base/error.h"

/* Runs the interrupt check, if there is one. */
bool pyc_should_stop(void);
/* Runs it for a thread that holds or awaits a turn. */
bool pyc_turn_should_stop(pyc_group *group);

/* The ticket is not being served yet. On PYC_OK it is; otherwise its turn has been passed on. */
pyc_status pyc_turn_await(pyc_group *group, uint64_t ticket);
void pyc_turn_await_uninterrupted(pyc_group *group, uint64_t ticket);

static inline pyc_status pyc_turn_check_reentry(const pyc_group *group) {
    if (atomic_load_explicit(&group->turns.interruptions, memory_order_relaxed) &&
        pyc_group_is_interrupted_here(group))
        return pyc_fail(PYC_ERROR_STATE,
                        "a signal handler made a call on a group while interrupting another call "
                        "on it. Set a flag in the handler, and make the call afterwards.");
    return PYC_OK;
}

/* A ticket that has been drawn must be served and passed on. */
static inline uint64_t pyc_turn_draw(pyc_group *group) {
    return atomic_fetch_add_explicit(&group->turns.next_ticket, 1, memory_order_relaxed);
}

static inline bool pyc_turn_has_come(const pyc_group *group, uint64_t ticket) {
    /* Acquire: sees what the turn before did to the group. */
    return atomic_load_explicit(&group->turns.serving, memory_order_acquire) == ticket;
}

static inline pyc_status pyc_turn_take(pyc_group *group) {
    PYC_TRY(pyc_turn_check_reentry(group));
    uint64_t ticket = pyc_turn_draw(group);
    return pyc_turn_has_come(group, ticket) ? PYC_OK : pyc_turn_await(group, ticket);
}

/* Only if nobody holds or awaits one. */
static inline bool pyc_turn_try_take(pyc_group *group) {
    uint64_t ticket = atomic_load_explicit(&group->turns.serving, memory_order_acquire);
    return atomic_compare_exchange_strong(&group->turns.next_ticket, &ticket, ticket + 1);
}

static inline void pyc_turn_pass(pyc_group *group) {
    /* Sequentially consistent in place of pyc_eventcount_notify's fence. */
    atomic_fetch_add(&group->turns.serving, 1);
    if (atomic_load(&group->turns.eventcount.sleepers))
        pyc_eventcount_wake(&group->turns.eventcount);
}

#endif
