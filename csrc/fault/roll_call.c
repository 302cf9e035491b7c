#include "fault/roll_call.h"

#include "base/clock.h"
#include "base/numbers.h"

/* Up to this size, the control links already join almost every pair. */
enum { MOST_RANKS_ALL_NEIGHBOURS = 8 };
/* How long a report waits for others to share its message. */
#define BATCH_NS (5 * PYC_MS)

bool pyc_roll_call_needs_reports(const pyc_team *team) {
    return team->size > MOST_RANKS_ALL_NEIGHBOURS;
}

static bool is_power_of_two(int32_t number) {
    return (number & (number - 1)) == 0;
}

bool pyc_roll_call_are_neighbours(const pyc_team *team, int32_t rank, int32_t other) {
    int32_t distance = rank < other ? other - rank : rank - other;
    return distance && (!pyc_roll_call_needs_reports(team) || is_power_of_two(distance) ||
                        is_power_of_two(team->size - distance));
}

void pyc_roll_call_keep(pyc_membership *membership, const pyc_report *report) {
    pyc_member *member = &membership->members[report->rank];
    /* What a rank says itself replaces what was said of it before it came. */
    if (report->roll_call < member->report.roll_call +
                                (report->activity.is_member <= member->report.activity.is_member))
        return;
    member->report = *report;
    if (member->alive_ns < membership->roll_call_ns) /* an answer to a probe is the fresher */
        member->activity = report->activity;
    member->heard_version = ++membership->report_version;
    membership->reported_ns = pyc_now_ns();
    pyc_context_set_timer(membership->team->context, membership->reported_ns + BATCH_NS);
}

bool pyc_roll_call_next_batch(const pyc_membership *membership, int32_t neighbour, int32_t *next,
                              pyc_reports *batch) {
    batch->count = 0;
    for (; *next < membership->team->size && batch->count < PYC_LENGTH(batch->each); ++*next) {
        const pyc_member *member = &membership->members[*next];
        if (member->heard_version > membership->members[neighbour].told_version)
            batch->each[batch->count++] = member->report;
    }
    return batch->count;
}

void pyc_roll_call_catch_up(pyc_membership *membership, int32_t neighbour) {
    if (membership->members[neighbour].told_version < membership->report_version &&
        pyc_roll_call_are_neighbours(membership->team, membership->team->rank, neighbour))
        pyc_context_set_timer(membership->team->context, pyc_now_ns() + BATCH_NS);
}

static bool has_taken_part(const pyc_membership *membership, pyc_roll_call roll_call,
                           int32_t rank) {
    const pyc_report *report = &membership->members[rank].report;
    return report->roll_call >= roll_call.number && report->activity.is_member;
}

pyc_roll_answer pyc_roll_call_answer_of(const pyc_membership *membership, pyc_roll_call roll_call,
                                        int32_t rank) {
    const pyc_team *team = membership->team;
    const pyc_member *member = &membership->members[rank];
    if (member->farewell || member->report.has_left)
        return PYC_ROLL_LEFT;
    if (rank == team->rank || member->alive_ns >= roll_call.asked_ns)
        return PYC_ROLL_ANSWERED;
    if (pyc_team_remote(team, rank)->gone_ns)
        return PYC_ROLL_LEFT;
    if (rank == roll_call.awaited_rank || pyc_roll_call_are_neighbours(team, team->rank, rank))
        return PYC_ROLL_SILENT;
    if (member->report.roll_call >= roll_call.number)
        return PYC_ROLL_ANSWERED;
    for (int64_t distance = 1; distance < team->size; distance *= 2) {
        if (has_taken_part(membership, roll_call, pyc_ring_step(rank, distance, team->size)) ||
            has_taken_part(membership, roll_call, pyc_ring_step(rank, -distance, team->size)))
            return PYC_ROLL_SILENT;
    }
    return PYC_ROLL_UNASKED;
}
