/* Decides whether a group's transfers can still succeed, and ends those that cannot. */
#include "base/error.h"
#include "p2p/p2p.h"

/* How long a receive waits behind a full backlog for another thread to make room. */
#define BACKLOG_NS (1 * PYC_SECOND)

/* In a group that keeps going, a loss ends the transfers with that rank and no others. */
static pyc_error describe_loss(pyc_p2p *p2p, const pyc_p2p_request *request, int32_t rank,
                               pyc_loss loss) {
    pyc_signature call = pyc_p2p_signature(p2p, request);
    pyc_error error = pyc_describe_loss(p2p->membership, &call, rank, loss);
    error.group_survives = p2p->membership->keeps_going;
    return error;
}

pyc_status pyc_p2p_admit(pyc_p2p *p2p, const pyc_p2p_request *request) {
    pyc_membership *membership = p2p->membership;
    pyc_status status = PYC_OK;
    pyc_membership_lock(membership);
    /* A receive may still get what a rank sent before it went. */
    if (request->role == PYC_P2P_SEND) {
        int32_t rank = request->work.peer;
        const pyc_member *member = &membership->members[rank];
        if (membership->keeps_going && (member->has_died || member->farewell)) {
            pyc_error error =
                describe_loss(p2p, request, rank, member->farewell ? PYC_LOSS_LEFT : PYC_LOSS_DIED);
            status = pyc_fail_with(&error);
        } else if (!membership->keeps_going &&
                   (membership->dead_rank != PYC_NOBODY || member->farewell)) {
            pyc_signature call = pyc_p2p_signature(p2p, request);
            pyc_watchdog_fail_for_loss(membership, &call, rank, PYC_LOSS_LEFT);
        }
    }
    if (membership->has_failed)
        status = pyc_membership_conclude(membership);
    pyc_membership_unlock(membership);
    return status;
}

/* Whether nothing more can come from the rank, and how it went. */
static bool is_lost(pyc_p2p *p2p, int32_t rank, int64_t now_ns, pyc_loss *loss) {
    pyc_p2p_peer *peer = &p2p->peers[rank];
    const pyc_endpoint *endpoint = &p2p->worker.table.endpoints[rank];
    const pyc_member *member = &p2p->membership->members[rank];
    bool has_left = member->farewell, has_died = member->has_died && p2p->membership->keeps_going;
    bool is_cut_off = endpoint->link
                          ? endpoint->cannot_receive || (endpoint->cannot_send && peer->is_held)
                          : has_left || pyc_team_remote(p2p->worker.team, rank)->gone_ns;
    if (!is_cut_off && !has_died) {
        peer->lost_ns = 0;
        return false;
    }
    if (!peer->lost_ns)
        peer->lost_ns = now_ns;
    *loss = has_left         ? PYC_LOSS_LEFT
            : has_died       ? PYC_LOSS_DIED
            : endpoint->link ? PYC_LOSS_LINK_CLOSED
                             : PYC_LOSS_UNREACHABLE;
    /* Otherwise its link, what it sent, or the news of its death may be under way. */
    return ((has_left || has_died) && endpoint->link && is_cut_off) ||
           now_ns - peer->lost_ns >= PYC_GRACE_NS;
}

/* Gives a rank whose death no receive from any rank has reported, or PYC_NOBODY. A transfer with it
 * that is pending ends first, since that may be such a receive, which has met its send. */
static int32_t take_death(pyc_p2p *p2p, const pyc_p2p_request *receive, int64_t now_ns,
                          pyc_error *error) {
    pyc_loss loss;
    for (int32_t rank = 0; rank < p2p->worker.team->size; rank++) {
        if (p2p->membership->members[rank].has_died && !p2p->peers[rank].was_reported &&
            !p2p->peers[rank].pending && is_lost(p2p, rank, now_ns, &loss)) {
            p2p->peers[rank].was_reported = true;
            *error = describe_loss(p2p, receive, rank, loss);
            return rank;
        }
    }
    return PYC_NOBODY;
}

/* The dead rank's sends that await a CTS go too, or each would report the death again. */
static void end_with_death(pyc_p2p *p2p, pyc_p2p_request *receive, int32_t dead,
                           const pyc_error *error) {
    pyc_p2p_end_unmatched(p2p, receive, error);
    pyc_p2p_fail_peer(p2p, dead, error);
}

void pyc_p2p_check_poll(pyc_p2p *p2p, pyc_p2p_request *receive) {
    pyc_membership *membership = p2p->membership;
    int64_t now_ns = pyc_now_ns();
    int32_t rank = receive->work.peer;
    pyc_error error;
    pyc_loss loss;
    int32_t dead = PYC_NOBODY;
    pyc_membership_lock(membership);
    if (!membership->keeps_going) {
        pyc_signature call = pyc_p2p_signature(p2p, receive);
        if (membership->dead_rank != PYC_NOBODY && now_ns - membership->death_ns >= PYC_GRACE_NS)
            pyc_watchdog_fail_for_loss(membership, &call, membership->dead_rank, PYC_LOSS_DIED);
    } else if (rank == PYC_ANY_RANK) {
        dead = take_death(p2p, receive, now_ns, &error);
    } else if (membership->members[rank].has_died && is_lost(p2p, rank, now_ns, &loss)) {
        dead = rank;
        error = describe_loss(p2p, receive, rank, loss);
    }
    bool is_over = membership->has_failed && pyc_membership_conclude(membership) != PYC_OK;
    pyc_membership_unlock(membership);
    if (is_over)
        pyc_p2p_fail_all(p2p, pyc_last_error());
    else if (dead != PYC_NOBODY)
        end_with_death(p2p, receive, dead, &error);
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
    /* A receive from any rank has hope while the next rank is there, and so need not ask all. */
    int32_t next = pyc_ring_step(team->rank, 1, team->size);
    const pyc_member *member = &p2p->membership->members[next];
    bool asks_all = member->farewell || member->has_died || pyc_team_remote(team, next)->gone_ns;
    for (int32_t rank = 0, lost = 0; rank < team->size; rank++) {
        bool is_needed = p2p->peers[rank].pending > 0;
        if (rank == team->rank || !(is_needed || p2p->pending_from_any))
            continue;
        if (idle_ns >= PYC_FIRST_PROBE_NS && (is_needed || asks_all))
            pyc_connection_want_control(team->context, team->peers[rank]);
        if (!is_lost(p2p, rank, now_ns, &loss) || (!is_needed && ++lost < team->size - 1))
            continue;
        *hopeless = is_needed ? rank : PYC_ANY_RANK;
        if (waited && waited->work.peer != *hopeless && waited->role == PYC_P2P_RECEIVE)
            waited = waited->partner;
        bool is_waited = waited && waited->work.peer == *hopeless;
        pyc_p2p_request *named = is_waited ? waited : oldest_request(p2p, *hopeless, false);
        pyc_signature call = pyc_p2p_signature(p2p, named);
        if (!p2p->membership->keeps_going &&
            (is_waited || loss != PYC_LOSS_LEFT || p2p->membership->dead_rank != PYC_NOBODY))
            pyc_watchdog_fail_for_loss(p2p->membership, &call, rank, loss);
        *error = describe_loss(p2p, named, rank, loss);
        return true;
    }
    return false;
}

/* Other traffic does not put off a waiter's deadline. */
static void check_deadline(pyc_p2p *p2p, const pyc_waiter *waiter, pyc_p2p_request *request,
                           int64_t since_ns, int64_t now_ns) {
    pyc_p2p_deadline *deadline = waiter->work ? &request->deadline : &p2p->thread_deadline;
    uint64_t moved_bytes =
        request->moved_bytes + (request->partner ? request->partner->moved_bytes : 0);
    if (waiter->work && moved_bytes != deadline->moved_bytes)
        deadline->stalled_ns = now_ns;
    deadline->moved_bytes = moved_bytes;
    since_ns = PYC_MAX(deadline->stalled_ns, waiter->work ? waiter->wait->start_ns : since_ns);
    int64_t timeout_ns =
        waiter->wait->timeout_ns ? waiter->wait->timeout_ns : p2p->worker.team->timeout_ns;
    pyc_signature call = pyc_p2p_signature(p2p, request);
    pyc_watchdog_check_deadline(&(pyc_inspection){&deadline->watchdog, p2p->membership, &call,
                                                  since_ns, now_ns, since_ns + timeout_ns,
                                                  timeout_ns},
                                request->work.peer);
}

/* Of a sendrecv, the receive and then the send. */
static pyc_p2p_request *waited_request(const pyc_waiter *waiter) {
    pyc_p2p_request *request = (pyc_p2p_request *)waiter->work;
    return request && request->has_ended ? request->partner : request;
}

/* In a group that keeps going. Returns whether a receive from any rank has ended with a death. */
static bool report_death(pyc_p2p *p2p, pyc_p2p_request *waited, int64_t now_ns) {
    pyc_p2p_request *receive = waited && waited->work.peer == PYC_ANY_RANK
                                   ? waited
                                   : oldest_request(p2p, PYC_ANY_RANK, false);
    pyc_error error;
    pyc_membership_lock(p2p->membership);
    int32_t dead =
        p2p->membership->has_failed ? PYC_NOBODY : take_death(p2p, receive, now_ns, &error);
    pyc_membership_unlock(p2p->membership);
    if (dead != PYC_NOBODY)
        end_with_death(p2p, receive, dead, &error);
    return dead != PYC_NOBODY;
}

static void check_stall(pyc_p2p *p2p, const pyc_waiter *waiter, int64_t since_ns, int64_t now_ns) {
    pyc_membership *membership = p2p->membership;
    pyc_p2p_request *awaited = waiter->work                ? waited_request(waiter)
                               : p2p->worker.watched_count ? oldest_request(p2p, 0, true)
                                                           : NULL;
    pyc_p2p_request *named =
        awaited ? awaited : PYC_CONTAINER_OF(p2p->requests.next, pyc_p2p_request, all);
    pyc_signature call = pyc_p2p_signature(p2p, named);
    int32_t rank = named->work.peer;
    if (membership->dead_rank != PYC_NOBODY && !membership->keeps_going &&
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
    if (membership->keeps_going && p2p->pending_from_any &&
        report_death(p2p, waited_request(waiter), now_ns))
        return;
    pyc_membership_lock(membership);
    bool has_loss =
        find_hopeless(p2p, waited_request(waiter), now_ns - since_ns, now_ns, &hopeless, &error);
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
