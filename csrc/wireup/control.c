#include "wireup/control.h"

#include "base/error.h"
#include "fault/membership.h"
#include "transport/socket.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

/* So that one talkative peer cannot keep the service thread from the others. */
enum { MESSAGES_A_TURN = 32 };
enum { MOST_UNANSWERED_PROBES = 16 };

static void flush(pyc_context *node, pyc_remote *remote) {
    pyc_connection *connection = remote->control;
    if (connection->state != PYC_ESTABLISHED)
        return;
    if (remote->outbox_bytes) {
        ssize_t sent = send(connection->fd, remote->outbox, remote->outbox_bytes, MSG_NOSIGNAL);
        /* An error is left for the reading side to find, after the peer's last messages. It will
         * see a plain end, which only EPIPE bears out. */
        connection->has_failed_to_send |=
            sent < 0 && !pyc_socket_would_block(sent) && errno != EPIPE;
        if (sent < 0)
            sent = pyc_socket_would_block(sent) ? 0 : (ssize_t)remote->outbox_bytes;
        remote->outbox_bytes -= (size_t)sent;
        memmove(remote->outbox, remote->outbox + sent, remote->outbox_bytes);
    }
    if (connection->awaits_room != (remote->outbox_bytes > 0)) {
        connection->awaits_room = remote->outbox_bytes > 0;
        struct epoll_event event = {.events = EPOLLIN | (connection->awaits_room ? EPOLLOUT : 0),
                                    .data.ptr = connection};
        epoll_ctl(node->epoll_fd, EPOLL_CTL_MOD, connection->fd, &event);
    }
}

void pyc_control_send(pyc_context *node, int32_t peer, const pyc_message *message) {
    pyc_remote *remote = &node->peers[peer];
    pyc_connection_want_control(node, peer);
    /* Probes are repeated, and would fill a frozen peer's socket ahead of the news that matters. */
    if (!remote->control ||
        (message->kind == PYC_MESSAGE_PROBE && remote->unanswered_probes >= MOST_UNANSWERED_PROBES))
        return;
    remote->unanswered_probes += message->kind == PYC_MESSAGE_PROBE;
    /* Without memory the message is lost, and the peer's own deadlines take its place. */
    char *outbox = realloc(remote->outbox, remote->outbox_bytes + sizeof *message);
    if (!outbox)
        return;
    memcpy(outbox + remote->outbox_bytes, message, sizeof *message);
    remote->outbox = outbox;
    remote->outbox_bytes += sizeof *message;
    flush(node, remote);
}

/* The network can reset a TCP link between live processes, so only a refusal will tell. */
static void hang_up(pyc_context *node, pyc_connection *connection, ssize_t result) {
    int32_t peer = connection->route.peer;
    pyc_remote *remote = &node->peers[peer];
    bool is_reset = (result < 0 || connection->has_failed_to_send) && !connection->is_unix;
    pyc_connection_end(node, connection);
    remote->outbox_bytes = 0;
    remote->unanswered_probes = 0;
    if (is_reset && !remote->is_closing) {
        remote->was_reset = true;
        pyc_connection_want_control(node, peer);
        return;
    }
    remote->has_surely_gone = result <= 0 && (remote->will_announce || connection->is_unix);
    pyc_health_peer_has_gone(node, peer, remote->will_announce);
}

void pyc_control_open(pyc_context *node, pyc_connection *connection, bool has_dialled) {
    pyc_remote *remote = &node->peers[connection->route.peer];
    connection->inbox = malloc(sizeof *connection->inbox);
    if (!connection->inbox) {
        pyc_fail_errno("allocate a control link");
        pyc_health_fail_node(node, pyc_last_error());
        pyc_connection_end(node, connection);
        return;
    }
    remote->control = connection;
    remote->will_announce = has_dialled;
    if (has_dialled)
        pyc_control_send(node, connection->route.peer, &(pyc_message){.kind = PYC_MESSAGE_OPENED});
    if (remote->was_reset)
        pyc_health_repeat_news(node, connection->route.peer);
    remote->was_reset = false;
    flush(node, remote);
}

static void dispatch(pyc_context *node, int32_t peer, const pyc_message *message) {
    if (message->kind == PYC_MESSAGE_ALIVE)
        node->peers[peer].unanswered_probes = 0;
    node->peers[peer].is_closing |= message->kind == PYC_MESSAGE_CLOSING;
    if (message->kind == PYC_MESSAGE_OPENED || message->kind == PYC_MESSAGE_CLOSING)
        node->peers[peer].will_announce = message->kind == PYC_MESSAGE_OPENED;
    else
        pyc_health_hear(node, peer, message);
}

void pyc_control_serve(pyc_context *node, pyc_connection *connection) {
    flush(node, &node->peers[connection->route.peer]);
    for (int turn = 0; turn < MESSAGES_A_TURN && connection->state == PYC_ESTABLISHED; turn++) {
        size_t had = connection->received_bytes, bytes = sizeof *connection->inbox;
        ssize_t result = recv(connection->fd, (char *)connection->inbox + had, bytes - had, 0);
        if (pyc_socket_would_block(result))
            return;
        if (result > 0 && (connection->received_bytes += (size_t)result) < bytes)
            continue;
        connection->received_bytes = 0;
        if (result > 0 && pyc_message_is_valid(connection->inbox, node->peer_count))
            dispatch(node, connection->route.peer, connection->inbox);
        else
            hang_up(node, connection, result);
    }
}

void pyc_control_announce_closing(pyc_context *node, pyc_connection *connection) {
    pyc_control_send(node, connection->route.peer, &(pyc_message){.kind = PYC_MESSAGE_CLOSING});
    shutdown(connection->fd, SHUT_WR);
    /* Closing with unread bytes would send a reset, which drops what is still queued here. */
    while (recv(connection->fd, connection->inbox, sizeof *connection->inbox, 0) > 0) {
    }
}
