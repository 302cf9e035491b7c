/* Moves envelopes and elements over the mailbox's links, and never waits. */
#include "api/group.h"
#include "base/error.h"

void pyc_mail_list_route(pyc_mailbox *mailbox, int32_t rank) {
    if (!mailbox->routes[rank].is_listed)
        mailbox->listed[mailbox->listed_count++] = rank;
    mailbox->routes[rank].is_listed = true;
}

/* Senders dial, so a receiver finds its links parked. */
static bool claim_links(pyc_group *group) {
    pyc_mailbox *mailbox = &group->mailbox;
    uint64_t connections = atomic_load(&mailbox->connections);
    if (connections == mailbox->connections_seen)
        return false;
    mailbox->connections_seen = connections;
    for (bool has_claimed = false;; has_claimed = true) {
        int32_t peer;
        pyc_context_lock(group->node);
        int fd = pyc_connection_claim_any(group->node, group->id, PYC_CHANNEL_MAIL,
                                          group->rank_of_peer, &peer);
        pyc_context_unlock(group->node);
        if (fd < 0)
            return has_claimed;
        int32_t rank = group->rank_of_peer[peer];
        pyc_mail_list_route(mailbox, rank);
        if (pyc_group_open_link(group, rank, fd, &mailbox->routes[rank].link) != PYC_OK)
            pyc_mail_break_group(group, pyc_last_error());
    }
}

static uint64_t element_bytes(const pyc_letter *letter) {
    return letter->envelope.count * pyc_dtype_bytes((pyc_dtype)letter->envelope.dtype);
}

/* Turns a link's result into the number of bytes moved. */
static uint64_t moved_by(pyc_group *group, ssize_t result, bool *is_closed) {
    if (result == PYC_LINK_FAILED)
        pyc_mail_break_group(group, pyc_last_error());
    else if (result == PYC_LINK_CLOSED)
        *is_closed = true;
    return result > 0 ? (uint64_t)result : 0;
}

static bool wants_to_send(const pyc_mail_route *route) {
    return route->link && route->outgoing.first && !route->cannot_send;
}

static bool wants_to_receive(const pyc_mailbox *mailbox, const pyc_mail_route *route) {
    return route->link && !route->cannot_receive &&
           (route->pending || mailbox->pending_from_any || mailbox->is_leaving);
}

static bool write_some(pyc_group *group, pyc_mail_route *route) {
    pyc_letter *letter = route->outgoing.first;
    uint32_t kind = letter->envelope.kind;
    uint64_t head = sizeof letter->envelope, done = route->sent_bytes;
    uint64_t total =
        head +
        (kind == PYC_ENVELOPE_EAGER || kind == PYC_ENVELOPE_DATA ? element_bytes(letter) : 0);
    struct iovec parts[2];
    int part_count = 0;
    if (done < head)
        parts[part_count++] = (struct iovec){(char *)&letter->envelope + done, head - done};
    if (total > (done = PYC_MAX(done, head)))
        parts[part_count++] = (struct iovec){letter->data + (done - head), total - done};
    uint64_t moved = moved_by(group, route->link->methods->send(route->link, parts, part_count),
                              &route->cannot_send);
    if (!moved)
        return false;
    letter->moved_bytes += moved;
    if ((route->sent_bytes += moved) == total) {
        route->sent_bytes = 0;
        pyc_letters_remove(&route->outgoing, letter);
        pyc_mail_was_written(group, letter);
    }
    return true;
}

static uint64_t read_into(pyc_group *group, pyc_mail_route *route, void *place, uint64_t bytes) {
    ssize_t result = route->link->methods->receive(route->link, &(struct iovec){place, bytes}, 1);
    uint64_t moved = moved_by(group, result, &route->cannot_receive);
    route->received_bytes += moved;
    return moved;
}

static bool read_some(pyc_group *group, int32_t rank) {
    pyc_mail_route *route = &group->mailbox.routes[rank];
    uint64_t head = sizeof route->arriving, done = route->received_bytes;
    bool has_moved =
        done < head && read_into(group, route, (char *)&route->arriving + done, head - done);
    if (route->received_bytes < head)
        return has_moved;
    if (!route->filling) {
        pyc_mail_take_envelope(group, rank);
        if (route->is_held)
            return has_moved;
        has_moved = true;
    }
    pyc_letter *letter = route->filling;
    done = route->received_bytes - head;
    uint64_t left = letter ? element_bytes(letter) - done : 0;
    if (left) {
        uint64_t moved = read_into(group, route, letter->data + done, left);
        if (!moved)
            return has_moved;
        letter->moved_bytes += moved;
        if (moved < left)
            return true;
    }
    route->received_bytes = 0;
    route->filling = NULL;
    if (letter)
        pyc_mail_was_filled(group, letter);
    return true;
}

bool pyc_mail_pump(pyc_group *group) {
    pyc_mailbox *mailbox = &group->mailbox;
    if (mailbox->is_stopped || !mailbox->tables)
        return false;
    bool has_moved = claim_links(group);
    for (int32_t i = 0; i < mailbox->listed_count; i++) {
        pyc_mail_route *route = &mailbox->routes[mailbox->listed[i]];
        if (wants_to_send(route))
            has_moved |= write_some(group, route);
        if (wants_to_receive(mailbox, route))
            has_moved |= read_some(group, mailbox->listed[i]);
        has_moved |= pyc_link_needs_rearming(route->link); /* a move wakes the poller */
    }
    return has_moved;
}

size_t pyc_mail_arm(pyc_group *group) {
    pyc_mailbox *mailbox = &group->mailbox;
    size_t count = 0;
    mailbox->events[count++] = (struct pollfd){.fd = mailbox->wake_fd, .events = POLLIN};
    for (int32_t i = 0; i < mailbox->listed_count; i++) {
        pyc_mail_route *route = &mailbox->routes[mailbox->listed[i]];
        short wanted = (wants_to_send(route) ? POLLOUT : 0) |
                       (wants_to_receive(mailbox, route) && !route->is_held ? POLLIN : 0);
        if (wanted && !route->link->methods->arm(route->link, wanted, &mailbox->events[count++]))
            return 0;
    }
    return count;
}
