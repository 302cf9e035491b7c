#include "p2p/watchdog.h"

#include "base/descriptor.h"
#include "base/error.h"
#include "fault/describe.h"
#include "fault/membership.h"

/* How long a receive waits behind a full backlog for another thread to make room. */
#define BACKLOG_NS (1 * PYC_SECOND)

static pyc_signature signature_of(const pyc_group *group, const pyc_letter *letter) {
    pyc_signature call = {.collective = PYC_SIGNATURE_TRANSFERS};
    if (letter)
        call = pyc_transfer_signature(letter->role == PYC_LETTER_SEND, letter->work.peer,
                                      &letter->envelope);
    call.sequence = pyc_recorder_calls(&group->recorder);
    return call;
}

pyc_status pyc_mail_admit(pyc_group *group, const pyc_letter *letter) {
    int32_t rank = letter->work.peer;
    bool is_send = letter->role == PYC_LETTER_SEND,
         is_remote = rank != PYC_ANY_RANK && rank != group->rank;
    bool needs_link = is_remote && !group->mailbox.routes[rank].link;
    if (!needs_link && !atomic_load_explicit(&group->is_troubled, memory_order_relaxed))
        return PYC_OK;

    pyc_context_lock(group->node);
    if (needs_link) {
        pyc_mail_list_route(&group->mailbox, rank);
        pyc_connection_want_control(group->node, group->members[rank].peer);
        if (is_send)
            pyc_connection_want(group->node,
                                (pyc_route){group->id, group->members[rank].peer, PYC_CHANNEL_MAIL},
                                pyc_group_shares_memory_with(group, rank));
    }
    /* A receive may still get what a rank sent before it went. */
    if (is_send && (group->health.dead_rank != PYC_NOBODY || group->members[rank].farewell)) {
        pyc_signature call = signature_of(group, letter);
        pyc_watch_fail_for_loss(group, &call, rank, PYC_LOSS_LEFT);
    }
    pyc_status status = group->health.has_failed ? pyc_health_report(group) : PYC_OK;
    pyc_context_unlock(group->node);
    return status;
}

/* Whether nothing more can come from the rank, and how it went. With both locks. */
static bool is_lost(pyc_group *group, int32_t rank, int64_t now_ns, pyc_loss *loss) {
    pyc_mail_route *route = &group->mailbox.routes[rank];
    const pyc_member *member = &group->members[rank];
    bool has_gone = member->farewell || group->node->peers[member->peer].gone_ns;
    if (route->link ? !route->cannot_receive && !(route->cannot_send && route->is_held)
                    : !has_gone) {
        route->lost_ns = 0;
        return false;
    }
    if (!route->lost_ns)
        route->lost_ns = now_ns;
    *loss = member->farewell ? PYC_LOSS_LEFT
            : route->link    ? PYC_LOSS_LINK_CLOSED
                             : PYC_LOSS_UNREACHABLE;
    /* Otherwise its link, or the news of its death, may be under way. */
    return (member->farewell && route->link) || now_ns - route->lost_ns >= PYC_GRACE_NS;
}

/* Finds a rank, or PYC_ANY_RANK, whose transfers cannot succeed. A rank that has left breaks the
 * group only for a waiter: a receive that is posted just in case harms nobody. */
static bool find_hopeless(pyc_mail_watch *watch, int64_t idle_ns, int64_t now_ns, int32_t *hopeless,
                          pyc_error *error) {
    pyc_group *group = watch->watch.group;
    pyc_mailbox *mailbox = &group->mailbox;
    int32_t lost = 0, last_lost = PYC_NOBODY;
    pyc_loss loss = PYC_LOSS_LEFT;
    for (int32_t rank = 0; rank < group->size; rank++) {
        bool is_needed = mailbox->routes[rank].pending > 0;
        if (rank == group->rank || !(is_needed || mailbox->pending_from_any))
            continue;
        if (idle_ns >= PYC_FIRST_PROBE_NS)
            pyc_connection_want_control(group->node, group->members[rank].peer);
        if (!is_lost(group, rank, now_ns, &loss))
            continue;
        last_lost = rank;
        if (!is_needed && ++lost < group->size - 1)
            continue;
        *hopeless = is_needed ? rank : PYC_ANY_RANK;
        bool is_waited = watch->letter && watch->letter->work.peer == *hopeless;
        pyc_signature call = signature_of(group, is_waited ? watch->letter : NULL);
        if (is_waited || loss != PYC_LOSS_LEFT || group->health.dead_rank != PYC_NOBODY)
            pyc_watch_fail_for_loss(group, &call, last_lost, loss);
        *error = pyc_describe_loss(group, &call, last_lost, loss);
        return true;
    }
    return false;
}

static int32_t awaited_rank(const pyc_mail_watch *watch) {
    const pyc_group *group = watch->watch.group;
    for (int32_t rank = 0; !watch->letter && rank < group->size; rank++) {
        if (group->mailbox.routes[rank].pending)
            return rank;
    }
    return watch->letter ? watch->letter->work.peer : PYC_ANY_RANK;
}

/* With both locks. */
static void check_stall(pyc_mail_watch *watch, int64_t since_ns, int64_t now_ns) {
    pyc_group *group = watch->watch.group;
    const pyc_letter *letter = watch->letter;
    pyc_signature call = signature_of(group, letter);
    int32_t rank = awaited_rank(watch);
    if (letter && rank != PYC_ANY_RANK) {
        group->health.awaited_rank = rank;
        group->health.awaited_ns = now_ns;
    }
    if (group->health.dead_rank != PYC_NOBODY &&
        now_ns - PYC_MAX(since_ns, group->health.death_ns) >= PYC_GRACE_NS)
        pyc_watch_fail_for_loss(group, &call, group->health.dead_rank, PYC_LOSS_DIED);

    if (letter && letter->role == PYC_LETTER_RECEIVE && rank != PYC_ANY_RANK &&
        group->mailbox.routes[rank].is_held && now_ns - since_ns >= BACKLOG_NS) {
        pyc_error error = pyc_describe_backlog(group, &call, rank);
        pyc_health_fail(group, call.sequence, &error);
    }

    /* Other traffic does not put off a waiter's deadline. A transfer that nobody awaits has none.
     */
    if (letter ? letter->moved_bytes != watch->moved_bytes
               : atomic_load(&group->mailbox.watched) <= 0)
        watch->stalled_ns = now_ns;
    watch->moved_bytes = letter ? letter->moved_bytes : 0;
    watch->watch.signature = &call;
    pyc_watch_check_deadline(&watch->watch, rank,
                             letter ? watch->stalled_ns : PYC_MAX(watch->stalled_ns, since_ns),
                             now_ns);
    watch->watch.signature = NULL;
}

pyc_status pyc_mail_judge(void *context, const pyc_need *need, int64_t since_ns, int64_t now_ns) {
    (void)need;
    pyc_mail_watch *watch = context;
    pyc_group *group = watch->watch.group;
    pyc_mailbox *mailbox = &group->mailbox;
    bool is_interrupted =
        watch->letter && pyc_watch_is_interrupted(&watch->watch, since_ns, now_ns);
    if (group->fork_generation != pyc_fork_generation)
        return pyc_fail_with(&pyc_interrupted_error);

    pthread_mutex_lock(&mailbox->lock);
    bool is_pending =
        watch->letter ? !pyc_work_is_done(&watch->letter->work) : mailbox->pending > 0;
    if (is_pending) {
        pyc_error error;
        int32_t hopeless;
        pyc_context_lock(group->node);
        bool has_loss = find_hopeless(watch, now_ns - since_ns, now_ns, &hopeless, &error);
        if (!has_loss)
            check_stall(watch, since_ns, now_ns);
        const pyc_health *health = &group->health;
        bool is_over = health->has_failed && (health->was_reported || has_loss ||
                                              now_ns - since_ns >= PYC_SHORT_GRACE_NS);
        if (is_over && watch->letter)
            pyc_health_report(group);
        if (is_over)
            error = health->failure.error;
        pyc_context_unlock(group->node);
        if (is_over)
            pyc_mail_fail_all(group, &error);
        else if (has_loss)
            pyc_mail_fail_peer(group, hopeless, &error);
    }
    pthread_mutex_unlock(&mailbox->lock);
    pyc_watch_report_stall(&watch->watch);
    return is_interrupted ? pyc_fail_with(&pyc_interrupted_error) : PYC_OK;
}
