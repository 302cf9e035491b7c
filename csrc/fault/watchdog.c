#include "fault/watchdog.h"

#include "base/error.h"
#include "base/stall_log.h"

#define PROBE_PERIOD_NS (400 * PYC_MS)
/* How long the members get to answer when the deadline has passed; longer while reports come. */
#define ROLL_CALL_NS (500 * PYC_MS)

void pyc_watchdog_fail_for_loss(pyc_membership *membership, const pyc_signature *call, int32_t rank,
                                pyc_loss loss) {
    if (membership->dead_rank != PYC_NOBODY) { /* whatever came later, this came first */
        rank = membership->dead_rank;
        loss = PYC_LOSS_DIED;
    }
    pyc_error error = pyc_describe_loss(membership, call, rank, loss);
    pyc_membership_fail(membership, call->sequence, &error);
}

/* ---- Deadlines ---- */

static bool is_over(const pyc_membership *membership, pyc_roll_call roll_call, int64_t now_ns) {
    if (!membership || now_ns - roll_call.asked_ns >= 3 * ROLL_CALL_NS ||
        now_ns - PYC_MAX(roll_call.asked_ns, membership->reported_ns) >= ROLL_CALL_NS)
        return true;
    for (int32_t rank = 0; rank < membership->team->size; rank++) {
        /* That a rank has left is no reason to hurry: the cause may be on its way. */
        if (pyc_roll_call_answer_of(membership, roll_call, rank) != PYC_ROLL_ANSWERED)
            return false;
    }
    return true;
}

static pyc_roll_call call_roll(pyc_membership *membership, int32_t awaited_rank) {
    if (awaited_rank != PYC_NOBODY && !pyc_team_remote(membership->team, awaited_rank)->control)
        awaited_rank = PYC_NOBODY;
    pyc_roll_call roll_call = {.asked_ns = pyc_now_ns(), .awaited_rank = awaited_rank};
    if (membership)
        roll_call.number = pyc_membership_call_roll(membership);
    if (awaited_rank != PYC_NOBODY)
        pyc_membership_probe(membership, awaited_rank);
    return roll_call;
}

/* The rank that this one waits for may only be waiting for another, even outside the group, so all
 * are asked. Returns whether the answers are in. */
static bool take_roll_call(const pyc_inspection *look, int32_t awaited_rank, int64_t due_ns) {
    pyc_membership *membership = look->membership, *parent = pyc_membership_parent(membership);
    pyc_watchdog *watchdog = look->watchdog;
    int64_t asked_ns = watchdog->roll_call.asked_ns;
    /* Answers that came while this process was frozen may not have been read yet. */
    if (asked_ns > due_ns && look->now_ns - asked_ns < 4 * ROLL_CALL_NS)
        return is_over(membership, watchdog->roll_call, look->now_ns) &&
               is_over(parent, watchdog->parent_roll_call, look->now_ns);
    watchdog->roll_call = call_roll(membership, awaited_rank);
    watchdog->parent_roll_call = call_roll(parent, PYC_NOBODY);
    return false;
}

static pyc_error describe(const pyc_inspection *look, int32_t awaited_rank, int64_t idle_ns,
                          const char *outcome) {
    return pyc_describe_stall((pyc_stall){look->membership, pyc_membership_parent(look->membership),
                                          look->call, awaited_rank, idle_ns,
                                          look->watchdog->roll_call,
                                          look->watchdog->parent_roll_call},
                              outcome);
}

static void log_if_long(const pyc_inspection *look, int32_t awaited_rank) {
    int64_t *reported_ns = &look->watchdog->reported_idle_ns, period_ns = pyc_stall_log_period_ns();
    if (look->now_ns - look->since_ns < *reported_ns)
        *reported_ns = 0; /* it has moved since */
    int64_t idle_ns = PYC_MAX(period_ns, 2 * *reported_ns);
    if (period_ns <= 0 || look->now_ns - look->since_ns < idle_ns ||
        !take_roll_call(look, awaited_rank, look->since_ns + idle_ns))
        return;
    pyc_error warning = describe(look, awaited_rank, idle_ns, "still waiting");
    pyc_stall_log_add(warning.message);
    *reported_ns = idle_ns;
}

void pyc_watchdog_check_deadline(const pyc_inspection *look, int32_t awaited_rank) {
    pyc_membership *membership = look->membership;
    /* A transfer is the better clue, since the others can tell which collective is under way. */
    if (pyc_signature_is_transfer(look->call) ||
        !pyc_signature_is_transfer(&membership->blocked_in) ||
        look->now_ns - membership->blocked_ns > 2 * PYC_TICK_NS) {
        membership->blocked_in = *look->call;
        membership->blocked_ns = look->now_ns;
        membership->awaited_rank = awaited_rank;
    }
    if (look->now_ns < look->due_ns) {
        log_if_long(look, awaited_rank);
    } else if (take_roll_call(look, awaited_rank, look->due_ns)) {
        pyc_error error = describe(look, awaited_rank, look->timeout_ns, "timed out");
        pyc_membership_fail(membership, look->call->sequence, &error);
    }
}

/* ---- Collectives ---- */

static void check_departures(pyc_membership *membership, const pyc_signature *call) {
    for (int32_t rank = 0; rank < membership->team->size; rank++) {
        if (membership->members[rank].farewell)
            pyc_membership_compare(membership, rank, membership->members[rank].farewell);
    }
    for (int32_t rank = 0; rank < membership->team->size && !membership->has_failed; rank++) {
        const pyc_excerpt *farewell = membership->members[rank].farewell;
        /* One that could not even begin to create the group says why when it is probed. */
        if (farewell && farewell->calls && farewell->calls <= call->sequence)
            pyc_watchdog_fail_for_loss(membership, call, rank, PYC_LOSS_LEFT);
    }
}

/* A failure in a later call does not stop this one, as long as it moves. */
static pyc_status verdict(pyc_membership *membership, const pyc_signature *call, int64_t idle_ns) {
    bool is_over = membership->has_failed && (membership->is_final || idle_ns >= PYC_GRACE_NS ||
                                              membership->failure.sequence <= call->sequence);
    return is_over ? pyc_membership_conclude(membership) : PYC_OK;
}

pyc_status pyc_watchdog_admit(pyc_membership *membership, const pyc_signature *call,
                              bool only_receives) {
    pyc_membership_lock(membership);
    check_departures(membership, call);
    if (membership->dead_rank != PYC_NOBODY && !only_receives)
        pyc_watchdog_fail_for_loss(membership, call, membership->dead_rank, PYC_LOSS_DIED);
    pyc_status status = verdict(membership, call, 0);
    pyc_membership_unlock(membership);
    return status;
}

/* All of a host's ranks may wait for one on their segment, and it should not get a control link
 * from each. So a rank that has none first probes the neighbour that is next on the way, and leaves
 * the matter to that one for as long as it is late itself, or waits for the same rank. */
static int32_t whom_to_probe(const pyc_inspection *look, int32_t awaited, int64_t last_ns) {
    const pyc_team *team = look->membership->team;
    if (awaited == team->rank || pyc_team_remote(team, awaited)->control ||
        pyc_roll_call_are_neighbours(team, team->rank, awaited))
        return awaited;
    int32_t distance = pyc_ring_step(awaited, -team->rank, team->size);
    int32_t next = pyc_ring_step(team->rank, INT64_C(1) << (pyc_log2_up(distance) - 1), team->size);
    const pyc_member *member = &look->membership->members[next];
    const pyc_activity *activity = &member->activity;
    bool is_late = member->alive_ns < last_ns || activity->calls <= look->call->sequence;
    bool waits_too = activity->is_blocked && activity->awaited_rank == awaited &&
                     !pyc_signature_is_transfer(&activity->blocked_in);
    bool has_left = member->farewell || pyc_team_remote(team, next)->gone_ns;
    return !has_left && (last_ns < look->since_ns || is_late || waits_too) ? next : awaited;
}

static void probe_awaited(const pyc_inspection *look, const pyc_need *need) {
    int64_t last_ns = look->watchdog->probed_ns;
    if (last_ns && look->now_ns - last_ns < PROBE_PERIOD_NS)
        return;
    look->watchdog->probed_ns = look->now_ns;
    for (size_t i = 0; i < PYC_LENGTH(need->peers); i++) {
        int32_t rank = need->peers[i];
        if (rank != PYC_NOBODY)
            pyc_membership_probe(look->membership,
                                 need->their ? rank : whom_to_probe(look, rank, last_ns));
    }
}

/* If the calls in hand are not the first that differ, the peer can say which were. */
static void check_disagreement(const pyc_inspection *look, const pyc_need *need) {
    pyc_membership *membership = look->membership;
    if (pyc_signature_equal(look->call, need->their)) {
        pyc_error error = pyc_describe_block_mismatch(membership->team, look->call, need);
        pyc_membership_fail(membership, look->call->sequence, &error);
        return;
    }
    pyc_signature own;
    bool is_first = pyc_recorder_find(&membership->recorder, need->their->sequence, &own) &&
                    own.history == need->their->history;
    if (!is_first && look->now_ns - look->since_ns < PYC_GRACE_NS) {
        probe_awaited(look, need);
        return;
    }
    if (!is_first)
        own = *look->call;
    pyc_error error = pyc_describe_mismatch(membership->team, &own, need->peers[0], need->their);
    pyc_membership_fail(membership, PYC_MIN(own.sequence, look->call->sequence), &error);
}

static void check_losses(const pyc_inspection *look, const pyc_need *need) {
    pyc_membership *membership = look->membership;
    int64_t since_ns = look->since_ns, now_ns = look->now_ns;
    if (membership->dead_rank != PYC_NOBODY) {
        bool is_awaited =
            need->peers[0] == membership->dead_rank && (need->peer_hung_up || need->flag);
        if (now_ns - PYC_MAX(since_ns, membership->death_ns) >=
            (is_awaited ? PYC_SHORT_GRACE_NS : PYC_GRACE_NS))
            pyc_watchdog_fail_for_loss(membership, look->call, membership->dead_rank,
                                       PYC_LOSS_DIED);
    }
    if (need->peer_hung_up && now_ns - since_ns >= PYC_GRACE_NS)
        pyc_watchdog_fail_for_loss(membership, look->call, need->peers[0], PYC_LOSS_LINK_CLOSED);

    for (size_t i = 0; i < PYC_LENGTH(need->peers); i++) {
        int32_t rank = need->peers[i];
        if (rank == PYC_NOBODY)
            continue;
        /* What it sent before its farewell may take long to arrive; its link's end will tell. */
        bool may_be_under_way = i == 0 && need->is_receiving && membership->members[rank].farewell;
        int64_t gone_ns = pyc_team_remote(membership->team, rank)->gone_ns;
        if (gone_ns && !may_be_under_way && now_ns - PYC_MAX(since_ns, gone_ns) >= PYC_GRACE_NS)
            pyc_watchdog_fail_for_loss(membership, look->call, rank, PYC_LOSS_UNREACHABLE);
    }
}

/* A member for which new_group() has failed in the parent will never come. */
static void check_creation(const pyc_inspection *look) {
    if (look->call->collective != PYC_SIGNATURE_CREATE ||
        look->now_ns - look->since_ns < PYC_GRACE_NS)
        return;
    const pyc_membership *parent = pyc_membership_parent(look->membership);
    pyc_signature last;
    if (parent && parent->has_failed &&
        pyc_recorder_find(&parent->recorder, pyc_recorder_calls(&parent->recorder) - 1, &last) &&
        last.intent == PYC_INTENT_NEW_GROUP)
        pyc_membership_fail(look->membership, 0, &parent->failure.error);
}

pyc_status pyc_watchdog_check_collective(const pyc_inspection *look, const pyc_need *need) {
    pyc_membership *membership = look->membership;
    int64_t idle_ns = look->now_ns - look->since_ns;
    pyc_membership_lock(membership);
    if (need->their)
        check_disagreement(look, need);
    else if (idle_ns >= PYC_FIRST_PROBE_NS)
        probe_awaited(look, need);
    if (!membership->has_failed) {
        check_departures(membership, look->call);
        check_losses(look, need);
        check_creation(look);
        pyc_watchdog_check_deadline(look, need->peers[0]);
    }
    pyc_status status = verdict(membership, look->call, idle_ns);
    pyc_membership_unlock(membership);
    return status;
}
