#include "wireup/control.h"

#include "base/numbers.h"
#include "transport/socket.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

/* So that one talkative peer cannot keep the service thread from the others. */
enum { MESSAGES_PER_TURN = 32 };
enum { MOST_UNANSWERED_POLLS = 16 };

/* A shortage of buffers passes, and says nothing about the peer. */
static bool should_retry(ssize_t result) {
    return pyc_socket_would_block(result) || (result < 0 && pyc_socket_is_shortage(errno));
}

/* Returns how many of the bytes need not be sent again. */
static size_t write_some(pyc_connection *connection, const void *data, size_t bytes) {
    ssize_t sent = send(connection->fd, data, bytes, MSG_NOSIGNAL);
    if (sent >= 0 || should_retry(sent))
        return (size_t)PYC_MAX(sent, 0);
    /* The error is left for the reading side to find, after the peer's last messages. It will see
     * a plain end, which only EPIPE bears out. */
    connection->has_failed_to_send |= errno != EPIPE;
    return bytes;
}

static void flush(pyc_context *context, pyc_remote *remote) {
    pyc_connection *connection = remote->control;
    if (connection->state != PYC_ESTABLISHED)
        return;
    if (remote->outbox_bytes) {
        size_t sent = write_some(connection, remote->outbox, remote->outbox_bytes);
        remote->outbox_bytes -= sent;
        memmove(remote->outbox, remote->outbox + sent, remote->outbox_bytes);
    }
    if (connection->awaits_room != (remote->outbox_bytes > 0)) {
        connection->awaits_room = remote->outbox_bytes > 0;
        struct epoll_event event = {.events = EPOLLIN | (connection->awaits_room ? EPOLLOUT : 0),
                                    .data.ptr = connection};
        epoll_ctl(context->epoll_fd, EPOLL_CTL_MOD, connection->fd, &event);
    }
}

void pyc_control_send(pyc_context *context, int32_t peer, const pyc_control_message *message) {
    pyc_remote *remote = &context->peers[peer];
    pyc_connection_want_control(context, peer);
    /* Polls would fill a frozen peer's socket ahead of the news that matters. */
    bool is_poll = message->kind == PYC_CONTROL_POLL;
    if (!remote->control || (is_poll && remote->unanswered_polls >= MOST_UNANSWERED_POLLS))
        return;
    remote->unanswered_polls += is_poll;
    /* An open link always has room for one message, so that a process that is out of memory can
     * still say so. Any other is then lost, and the peer's own deadlines take its place. */
    char *outbox = remote->outbox && !remote->outbox_bytes
                       ? remote->outbox
                       : realloc(remote->outbox, remote->outbox_bytes + sizeof *message);
    if (!outbox)
        return;
    memcpy(outbox + remote->outbox_bytes, message, sizeof *message);
    remote->outbox = outbox;
    remote->outbox_bytes += sizeof *message;
    flush(context, remote);
}

void pyc_control_abandon_scope(pyc_context *context, const pyc_control_message *notice) {
    context->abandoned_scopes[context->abandoned_count++ % PYC_MOST_ABANDONED_SCOPES] =
        notice->scope;
    context->abandonment = *notice;
}

/* The network can reset a TCP link between live processes, so only a refusal will tell. */
static void hang_up(pyc_context *context, pyc_connection *connection, ssize_t result) {
    int32_t peer = connection->key.peer;
    pyc_remote *remote = &context->peers[peer];
    bool is_reset = (result < 0 || connection->has_failed_to_send) && !connection->is_unix;
    pyc_connection_end(context, connection);
    remote->outbox_bytes = 0;
    remote->unanswered_polls = 0;
    if (is_reset && !remote->is_closing) {
        remote->was_reset = true;
        pyc_connection_want_control(context, peer);
        return;
    }
    remote->has_surely_gone = result <= 0 && (remote->will_announce || connection->is_unix);
    pyc_context_report_peer_gone(context, peer, remote->will_announce);
}

void pyc_control_open(pyc_context *context, pyc_connection *connection, bool has_dialled) {
    pyc_remote *remote = &context->peers[connection->key.peer];
    if (!remote->outbox) {
        remote->outbox = connection->spare_outbox;
        connection->spare_outbox = NULL;
    }
    remote->control = connection;
    remote->will_announce = has_dialled;
    if (has_dialled)
        pyc_control_send(context, connection->key.peer,
                         &(pyc_control_message){.kind = PYC_CONTROL_OPENED});
    if (remote->was_reset)
        pyc_context_report_reconnected(context, connection->key.peer);
    remote->was_reset = false;
    flush(context, remote);
}

static void tell_if_abandoned(pyc_context *context, int32_t peer, uint64_t scope) {
    for (uint64_t i = 0; i < PYC_MIN(context->abandoned_count, PYC_MOST_ABANDONED_SCOPES); i++) {
        if (context->abandoned_scopes[i] == scope) {
            context->abandonment.scope = scope;
            pyc_control_send(context, peer, &context->abandonment);
        }
    }
}

/* False if the message makes no sense. */
static bool dispatch(pyc_context *context, int32_t peer, const pyc_control_message *message) {
    pyc_remote *remote = &context->peers[peer];
    if (message->kind <= PYC_CONTROL_CLOSING) {
        remote->is_closing |= message->kind == PYC_CONTROL_CLOSING;
        remote->will_announce = message->kind == PYC_CONTROL_OPENED;
        return true;
    }
    if (message->kind == PYC_CONTROL_ANSWER)
        remote->unanswered_polls = 0;
    pyc_control_message answer = {
        .kind = PYC_CONTROL_ANSWER, .topic = message->topic, .scope = message->scope};
    if (message->kind >= PYC_CONTROL_KIND_COUNT ||
        !pyc_context_report_message(context, peer, message, &answer))
        return false;
    if (message->kind == PYC_CONTROL_QUERY || message->kind == PYC_CONTROL_POLL) {
        tell_if_abandoned(context, peer, message->scope);
        pyc_control_send(context, peer, &answer);
    }
    return true;
}

void pyc_control_serve(pyc_context *context, pyc_connection *connection) {
    flush(context, &context->peers[connection->key.peer]);
    for (int turn = 0; turn < MESSAGES_PER_TURN && connection->state == PYC_ESTABLISHED; turn++) {
        size_t had = connection->received_bytes, bytes = sizeof *connection->inbox;
        ssize_t result = recv(connection->fd, (char *)connection->inbox + had, bytes - had, 0);
        if (should_retry(result))
            return;
        if (result > 0 && (connection->received_bytes += (size_t)result) < bytes)
            continue;
        connection->received_bytes = 0;
        if (result <= 0 || !dispatch(context, connection->key.peer, connection->inbox))
            hang_up(context, connection, result);
    }
}

void pyc_control_announce_closing(pyc_context *context, pyc_connection *connection) {
    pyc_control_send(context, connection->key.peer,
                     &(pyc_control_message){.kind = PYC_CONTROL_CLOSING});
    shutdown(connection->fd, SHUT_WR);
    /* Closing with unread bytes would send a reset, which drops what is still queued here. */
    while (recv(connection->fd, connection->inbox, sizeof *connection->inbox, 0) > 0) {
    }
}
