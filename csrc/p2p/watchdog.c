/* Decides whether a group's transfers can still succeed, and ends those that cannot. */
#include "base/error.h"
#include "p2p/p2p.h"

/* How long a receive waits behind a full backlog for another thread to make room. */
#define BACKLOG_NS (1 * PYC_SECOND)

pyc_status pyc_p2p_admit(pyc_p2p *p2p, const pyc_p2p_request *request) {
    pyc_membership *membership = p2p->membership;
    int32_t rank = request->work.peer;
    pyc_membership_lock(membership);
    /* A receive may still get what a rank sent before it went. */
    if (request->role == PYC_P2P_SEND &&
        (membership->dead_rank != PYC_NOBODY || membership->members[rank].farewell)) {
        pyc_signature call = pyc_p2p_signature(p2p, request);
        pyc_watchdog_fail_for_loss(membership, &call, rank, PYC_LOSS_LEFT);
    }
    pyc_status status = membership->has_failed ? pyc_membership_conclude(membership) : PYC_OK;
    pyc_membership_unlock(membership);
    return status;
}

/* Whether nothing more can come from the rank, and how it went. */
static bool is_lost(pyc_p2p *p2p, int32_t rank, int64_t now_ns, pyc_loss *loss) {
    pyc_p2p_peer *peer = &p2p->peers[rank];
    const pyc_endpoint *endpoint = &p2p->worker.table.endpoints[rank];
    bool has_left = p2p->membership->members[rank].farewell;
    if (endpoint->link ? !endpoint->cannot_receive && !(endpoint->cannot_send && peer->is_held)
                       : !has_left && !pyc_team_remote(p2p->worker.team, rank)->gone_ns) {
        peer->lost_ns = 0;
        return false;
    }
    if (!peer->lost_ns)
        peer->lost_ns = now_ns;
    *loss = has_left ? PYC_LOSS_LEFT : endpoint->link ? PYC_LOSS_LINK_CLOSED : PYC_LOSS_UNREACHABLE;
    /* Otherwise its link, or the news of its death, may be under way. */
    return (has_left && endpoint->link) || now_ns - peer->lost_ns >= PYC_GRACE_NS;
}

/* Of the requests with that peer, or with `is_watched` of those in completion queues. */
static pyc_p2p_request *oldest_request(pyc_p2p *p2p, int32_t peer, bool is_watched) {
    PYC_LIST_FOR_EACH (node, &p2p->requests) {
        pyc_p2p_request *request = PYC_CONTAINER_OF(node, pyc_p2p_request, all);
        if (is_watched ? request->work.completion_queue != NULL : request->work.peer == peer)
            return request;
    }
    return NULL;
}

/* Finds a rank, or PYC_ANY_RANK, whose transfers cannot succeed. A rank that has left breaks the
 * group only for a waiter: a receive that is posted just in case harms nobody. */
static bool find_hopeless(pyc_p2p *p2p, pyc_p2p_request *waited, int64_t idle_ns, int64_t now_ns,
                          int32_t *hopeless, pyc_error *error) {
    const pyc_team *team = p2p->worker.team;
    pyc_loss loss = PYC_LOSS_LEFT;
    for (int32_t rank = 0, lost = 0; rank < team->size; rank++) {
        bool is_needed = p2p->peers[rank].pending > 0;
        if (rank == team->rank || !(is_needed || p2p->pending_from_any))
            continue;
        if (idle_ns >= PYC_FIRST_PROBE_NS)
            pyc_connection_want_control(team->context, team->peers[rank]);
        if (!is_lost(p2p, rank, now_ns, &loss) || (!is_needed && ++lost < team->size - 1))
            continue;
        *hopeless = is_needed ? rank : PYC_ANY_RANK;
        bool is_waited = waited && waited->work.peer == *hopeless;
        pyc_signature call =
            pyc_p2p_signature(p2p, is_waited ? waited : oldest_request(p2p, *hopeless, false));
        if (is_waited || loss != PYC_LOSS_LEFT || p2p->membership->dead_rank != PYC_NOBODY)
            pyc_watchdog_fail_for_loss(p2p->membership, &call, rank, loss);
        *error = pyc_describe_loss(p2p->membership, &call, rank, loss);
        return true;
    }
    return false;
}

/* Other traffic does not put off a waiter's deadline. */
static void check_deadline(pyc_p2p *p2p, const pyc_waiter *waiter, pyc_p2p_request *request,
                           int64_t since_ns, int64_t now_ns) {
    pyc_p2p_deadline *deadline = waiter->work ? &request->deadline : &p2p->thread_deadline;
    if (waiter->work && request->moved_bytes != deadline->moved_bytes)
        deadline->stalled_ns = now_ns;
    deadline->moved_bytes = request->moved_bytes;
    since_ns = PYC_MAX(deadline->stalled_ns, waiter->work ? waiter->wait->start_ns : since_ns);
    int64_t timeout_ns =
        waiter->wait->timeout_ns ? waiter->wait->timeout_ns : p2p->worker.team->timeout_ns;
    pyc_signature call = pyc_p2p_signature(p2p, request);
    pyc_watchdog_check_deadline(&(pyc_inspection){&deadline->watchdog, p2p->membership, &call,
                                                  since_ns, now_ns, since_ns + timeout_ns,
                                                  timeout_ns},
                                request->work.peer);
}

static void check_stall(pyc_p2p *p2p, const pyc_waiter *waiter, int64_t since_ns, int64_t now_ns) {
    pyc_membership *membership = p2p->membership;
    pyc_p2p_request *awaited = waiter->work                ? (pyc_p2p_request *)waiter->work
                               : p2p->worker.watched_count ? oldest_request(p2p, 0, true)
                                                           : NULL;
    pyc_p2p_request *named =
        awaited ? awaited : PYC_CONTAINER_OF(p2p->requests.next, pyc_p2p_request, all);
    pyc_signature call = pyc_p2p_signature(p2p, named);
    int32_t rank = named->work.peer;
    if (membership->dead_rank != PYC_NOBODY &&
        now_ns - PYC_MAX(since_ns, membership->death_ns) >= PYC_GRACE_NS)
        pyc_watchdog_fail_for_loss(membership, &call, membership->dead_rank, PYC_LOSS_DIED);

    if (waiter->work && named->role == PYC_P2P_RECEIVE && rank != PYC_ANY_RANK &&
        p2p->peers[rank].is_held && now_ns - since_ns >= BACKLOG_NS) {
        pyc_error error =
            pyc_describe_backlog(membership->team, &call, rank, PYC_UNEXPECTED_MAX_BYTES);
        pyc_membership_fail(membership, call.sequence, &error);
    }
    if (awaited)
        check_deadline(p2p, waiter, awaited, since_ns, now_ns);
    else /* a transfer that nobody awaits has no deadline */
        p2p->thread_deadline.stalled_ns = now_ns;
}

void pyc_p2p_check(pyc_worker *worker, const pyc_waiter *waiter, int64_t since_ns, int64_t now_ns) {
    pyc_p2p *p2p = pyc_p2p_of(worker);
    pyc_membership *membership = p2p->membership;
    pyc_error error;
    int32_t hopeless;
    pyc_membership_lock(membership);
    bool has_loss = find_hopeless(p2p, (pyc_p2p_request *)waiter->work, now_ns - since_ns, now_ns,
                                  &hopeless, &error);
    if (!has_loss)
        check_stall(p2p, waiter, since_ns, now_ns);
    bool is_over = membership->has_failed &&
                   (membership->is_final || has_loss || now_ns - since_ns >= PYC_SHORT_GRACE_NS);
    if (is_over && waiter->work)
        pyc_membership_conclude(membership);
    if (is_over)
        error = membership->failure.error;
    pyc_membership_unlock(membership);
    if (is_over)
        pyc_p2p_fail_all(p2p, &error);
    else if (has_loss)
        pyc_p2p_fail_peer(p2p, hopeless, &error);
}
