#include "fault/watchdog.h"

#include "base/error.h"
#include "coll/turn.h"
#include "fault/describe.h"
#include "fault/membership.h"

#define PROBE_PERIOD_NS (400 * PYC_MS)
/* How long the members get to answer when the deadline has passed. */
#define CENSUS_NS (500 * PYC_MS)

void pyc_watch_fail_for_loss(pyc_group *group, const pyc_signature *call, int32_t rank,
                             pyc_loss loss) {
    if (group->health.dead_rank != PYC_NOBODY) { /* whatever came later, this came first */
        rank = group->health.dead_rank;
        loss = PYC_LOSS_DIED;
    }
    pyc_error error = pyc_describe_loss(group, call, rank, loss);
    pyc_health_fail(group, call->sequence, &error);
}

static void check_departures(pyc_group *group, const pyc_signature *call) {
    for (int32_t rank = 0; rank < group->size; rank++) {
        if (group->members[rank].farewell)
            pyc_health_compare(group, rank, group->members[rank].farewell);
    }
    for (int32_t rank = 0; rank < group->size && !group->health.has_failed; rank++) {
        const pyc_excerpt *farewell = group->members[rank].farewell;
        if (farewell && farewell->calls <= call->sequence)
            pyc_watch_fail_for_loss(group, call, rank, PYC_LOSS_LEFT);
    }
}

/* A failure in a later call does not stop this one, as long as it moves. */
static pyc_status verdict(pyc_group *group, const pyc_signature *call, int64_t idle_ns) {
    const pyc_health *health = &group->health;
    bool is_over = health->has_failed &&
                   (health->was_reported || health->is_closed || idle_ns >= PYC_GRACE_NS ||
                    health->failure.sequence <= call->sequence);
    return is_over ? pyc_health_report(group) : PYC_OK;
}

pyc_status pyc_watch_admit(pyc_group *group, const pyc_signature *call, bool only_receives) {
    pyc_context_lock(group->node);
    check_departures(group, call);
    if (group->health.dead_rank != PYC_NOBODY && !only_receives)
        pyc_watch_fail_for_loss(group, call, group->health.dead_rank, PYC_LOSS_DIED);
    pyc_status status = verdict(group, call, 0);
    pyc_context_unlock(group->node);
    return status;
}

static void probe_awaited(pyc_watch *watch, const pyc_need *need, int64_t now_ns) {
    if (watch->probed_ns && now_ns - watch->probed_ns < PROBE_PERIOD_NS)
        return;
    watch->probed_ns = now_ns;
    for (size_t i = 0; i < PYC_LENGTH(need->peers); i++) {
        if (need->peers[i] != PYC_NOBODY)
            pyc_health_probe(watch->group, need->peers[i]);
    }
}

/* If the calls in hand are not the first that differ, the peer can say which were. */
static void check_disagreement(pyc_watch *watch, const pyc_need *need, int64_t since_ns,
                               int64_t now_ns) {
    pyc_group *group = watch->group;
    if (pyc_signature_equal(watch->signature, need->their)) {
        pyc_error error = pyc_describe_piece_mismatch(group, watch->signature, need);
        pyc_health_fail(group, watch->signature->sequence, &error);
        return;
    }
    pyc_signature own;
    bool is_first = pyc_recorder_find(&group->recorder, need->their->sequence, &own) &&
                    own.history == need->their->history;
    if (!is_first && now_ns - since_ns < PYC_GRACE_NS) {
        probe_awaited(watch, need, now_ns);
        return;
    }
    if (!is_first)
        own = *watch->signature;
    pyc_error error = pyc_describe_mismatch(group, &own, need->peers[0], need->their);
    pyc_health_fail(group, PYC_MIN(own.sequence, watch->signature->sequence), &error);
}

static void check_losses(const pyc_watch *watch, const pyc_need *need, int64_t since_ns,
                         int64_t now_ns) {
    pyc_group *group = watch->group;
    const pyc_health *health = &group->health;
    if (health->dead_rank != PYC_NOBODY) {
        bool is_awaited = need->peers[0] == health->dead_rank && (need->peer_hung_up || need->flag);
        if (now_ns - PYC_MAX(since_ns, health->death_ns) >=
            (is_awaited ? PYC_SHORT_GRACE_NS : PYC_GRACE_NS))
            pyc_watch_fail_for_loss(group, watch->signature, health->dead_rank, PYC_LOSS_DIED);
    }
    if (need->peer_hung_up && now_ns - since_ns >= PYC_GRACE_NS)
        pyc_watch_fail_for_loss(group, watch->signature, need->peers[0], PYC_LOSS_LINK_CLOSED);

    for (size_t i = 0; i < PYC_LENGTH(need->peers); i++) {
        int32_t rank = need->peers[i];
        if (rank == PYC_NOBODY)
            continue;
        /* What a rank sent before its farewell may take long to arrive; its link's end will tell.
         */
        bool may_be_under_way = i == 0 && need->receiving && group->members[rank].farewell;
        int64_t gone_ns = group->node->peers[group->members[rank].peer].gone_ns;
        if (gone_ns && !may_be_under_way && now_ns - PYC_MAX(since_ns, gone_ns) >= PYC_GRACE_NS)
            pyc_watch_fail_for_loss(group, watch->signature, rank, PYC_LOSS_UNREACHABLE);
    }
}

/* A member for which new_group() has failed in the parent will never come. */
static void check_creation(const pyc_watch *watch, int64_t idle_ns) {
    if (watch->signature->collective != PYC_SIGNATURE_CREATE || idle_ns < PYC_GRACE_NS)
        return;
    const pyc_group *parent = pyc_health_parent(watch->group);
    pyc_signature last;
    if (parent && parent->health.has_failed &&
        pyc_recorder_find(&parent->recorder, pyc_recorder_calls(&parent->recorder) - 1, &last) &&
        last.intent == PYC_INTENT_NEW_GROUP)
        pyc_health_fail(watch->group, 0, &parent->health.failure.error);
}

static bool all_have_answered(const pyc_group *group, int64_t since_ns) {
    for (int32_t rank = 0; rank < group->size; rank++) {
        if (rank != group->rank && group->members[rank].alive_ns < since_ns)
            return false;
    }
    return true;
}

/* The rank that this one waits for may only be waiting for another, even outside the group, so all
 * are asked. Returns whether the answers are in. */
static bool take_census(pyc_watch *watch, int64_t due_ns, int64_t now_ns) {
    pyc_group *group = watch->group, *parent = pyc_health_parent(group);
    /* Answers that came while this process was frozen may not have been read yet. */
    if (watch->census_ns > due_ns && now_ns - watch->census_ns < 4 * CENSUS_NS)
        return (all_have_answered(group, watch->census_ns) &&
                (!parent || all_have_answered(parent, watch->census_ns))) ||
               now_ns - watch->census_ns >= CENSUS_NS;
    watch->census_ns = pyc_now_ns();
    for (int32_t rank = 0; rank < group->size; rank++)
        pyc_health_probe(group, rank);
    for (int32_t rank = 0; parent && rank < parent->size; rank++)
        pyc_health_probe(parent, rank);
    return false;
}

static void (*_Atomic stall_report)(const char *text);
static _Atomic int64_t stall_period_ns;

void pyc_set_stall_report(void (*report)(const char *text), int64_t period_ns) {
    stall_period_ns = report ? period_ns : 0;
    stall_report = report;
}

static void check_stall(pyc_watch *watch, int32_t awaited_rank, int64_t since_ns, int64_t now_ns) {
    if (now_ns - since_ns < watch->reported_idle_ns)
        watch->reported_idle_ns = 0; /* it has moved since */
    int64_t period_ns = stall_period_ns, idle_ns = PYC_MAX(period_ns, 2 * watch->reported_idle_ns);
    if (period_ns <= 0 || now_ns - since_ns < idle_ns ||
        !take_census(watch, since_ns + idle_ns, now_ns))
        return;
    pyc_error report = pyc_describe_wait(watch->group, watch->signature, "still waiting", idle_ns,
                                         awaited_rank, watch->census_ns);
    pyc_fail_with(&report);
    watch->reported_idle_ns = idle_ns;
    watch->has_report = true;
}

void pyc_watch_report_stall(pyc_watch *watch) {
    void (*report)(const char *text) = stall_report;
    if (watch->has_report && report) {
        pyc_error kept = *pyc_last_error();
        report(kept.message);
        pyc_fail_with(&kept);
    }
    watch->has_report = false;
}

void pyc_watch_check_deadline(pyc_watch *watch, int32_t awaited_rank, int64_t since_ns,
                              int64_t now_ns) {
    pyc_group *group = watch->group;
    int64_t timeout_ns = watch->timeout_ns, due_ns = since_ns + timeout_ns;
    int64_t waiter_deadline_ns = group->queue.deadline_ns;
    if (waiter_deadline_ns && waiter_deadline_ns < due_ns &&
        !pyc_signature_is_transfer(watch->signature)) {
        timeout_ns = group->queue.patience_ns;
        due_ns = PYC_MAX(since_ns, waiter_deadline_ns);
    }
    if (now_ns < due_ns) {
        check_stall(watch, awaited_rank, since_ns, now_ns);
    } else if (take_census(watch, due_ns, now_ns)) {
        pyc_error error = pyc_describe_wait(group, watch->signature, "timed out", timeout_ns,
                                            awaited_rank, watch->census_ns);
        pyc_health_fail(group, watch->signature->sequence, &error);
    }
}

bool pyc_watch_is_interrupted(pyc_watch *watch, int64_t since_ns, int64_t now_ns) {
    if (!watch->interrupt_checked_ns)
        watch->interrupt_checked_ns = since_ns;
    /* Sleeps end a little early or late, so half a tick counts as one. */
    if (now_ns - watch->interrupt_checked_ns < PYC_TICK_NS / 2)
        return false;
    watch->interrupt_checked_ns = now_ns;
    return pyc_turn_should_stop(watch->group);
}

pyc_status pyc_watch_judge(void *context, const pyc_need *need, int64_t since_ns, int64_t now_ns) {
    pyc_watch *watch = context;
    pyc_group *group = watch->group;
    if (pyc_watch_is_interrupted(watch, since_ns, now_ns))
        return pyc_fail_with(&pyc_interrupted_error);

    pyc_context_lock(group->node);
    if (group->health.is_closed)
        pyc_health_abandon_call(group);
    if (need->their)
        check_disagreement(watch, need, since_ns, now_ns);
    else if (now_ns - since_ns >= PYC_FIRST_PROBE_NS)
        probe_awaited(watch, need, now_ns);
    if (!group->health.has_failed) {
        check_departures(group, watch->signature);
        check_losses(watch, need, since_ns, now_ns);
        check_creation(watch, now_ns - since_ns);
        pyc_watch_check_deadline(watch, need->peers[0], since_ns, now_ns);
    }
    pyc_status status = verdict(group, watch->signature, now_ns - since_ns);
    pyc_context_unlock(group->node);
    pyc_watch_report_stall(watch);
    return status;
}
