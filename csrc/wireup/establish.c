#include "wireup/establish.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/numbers.h"
#include "transport/socket.h"
#include "wireup/control.h"

#include <errno.h>
#include <sys/resource.h>

/* Strangers can hold so many sockets, and so large a share of the process's descriptors, for this
 * long. A rank that is dropped dials again. */
enum { MOST_UNPROVEN = 256, DESCRIPTORS_PER_UNPROVEN = 16 };
#define UNPROVEN_NS (10 * PYC_SECOND)
#define REDIAL_NS (100 * PYC_MS)

static int most_unproven(void) {
    struct rlimit files = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    return (int)PYC_MIN(files.rlim_cur / DESCRIPTORS_PER_UNPROVEN + 1, MOST_UNPROVEN);
}

/* Drops the oldest connection that has not proved itself, if there are `at_least` of them. */
static bool drop_unproven(pyc_context *context, int at_least) {
    pyc_connection *oldest = NULL;
    int count = 0;
    for (pyc_connection *each = context->connections; each; each = each->next) {
        if (each->state == PYC_AWAITING_REQUEST) {
            oldest = each;
            count++;
        }
    }
    if (count >= at_least)
        pyc_connection_end(context, oldest);
    return count >= at_least;
}

static void become_open(pyc_context *context, pyc_connection *connection, bool has_dialled) {
    connection->state = PYC_ESTABLISHED;
    context->peers[connection->key.peer].dial_errno = 0;
    if (connection->key.channel == PYC_CHANNEL_CONTROL) {
        pyc_control_open(context, connection, has_dialled);
    } else {
        pyc_connection_unwatch(context, connection);
        pyc_context_report_news(context, connection->key.scope);
    }
}

/* ---- The dialer's side ---- */

static void redial_later(pyc_context *context, pyc_connection *connection) {
    pyc_connection_close_socket(context, connection);
    connection->state = PYC_DIAL_DUE;
    connection->due_ns = pyc_now_ns() + REDIAL_NS;
}

/* A refusal means that the peer no longer listens. Anything else may pass, and the deadline of
 * the call that wants the link bounds the attempts. */
static void dial_failed(pyc_context *context, pyc_connection *connection, int error_number) {
    pyc_remote *remote = &context->peers[connection->key.peer];
    remote->dial_errno = error_number;
    if (error_number != ECONNREFUSED || (connection->is_persistent && remote->control)) {
        redial_later(context, connection);
        return;
    }
    pyc_connection_end(context, connection);
    /* An open control link will tell in its own time, after what is still to be read from it. */
    if (remote->control)
        return;
    remote->has_surely_gone |= connection->is_unix;
    pyc_context_report_peer_gone(context, connection->key.peer,
                                 remote->was_reset && remote->will_announce);
}

static void dial(pyc_context *context, pyc_connection *connection) {
    const pyc_peer *entry = &context->peers[connection->key.peer].entry;
    pyc_address address = pyc_unix_address(entry->id);
    if (!connection->is_unix && !pyc_tcp_address(entry->ip, entry->port, &address)) {
        dial_failed(context, connection, EDESTADDRREQ);
        return;
    }
    connection->fd = pyc_socket_dial(&address);
    if (connection->fd >= 0 && connection->is_unix &&
        !pyc_socket_peer_is_this_user(connection->fd)) {
        dial_failed(context, connection, ECONNREFUSED);
    } else if (connection->fd >= 0 && pyc_connection_watch(context, connection)) {
        connection->state = PYC_AWAITING_GREETING;
    } else if (pyc_socket_is_shortage(errno) && !drop_unproven(context, 1)) {
        pyc_context_report_errno(context, "open a socket");
        pyc_connection_end(context, connection);
    } else {
        dial_failed(context, connection, errno);
    }
}

/* A new socket has room for a whole part, so a short write is a failure. */
static bool send_part(const pyc_connection *connection, const void *part, size_t bytes) {
    return send(connection->fd, part, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}

static void take_greeting(pyc_context *context, pyc_connection *connection) {
    pyc_handshake *handshake = &connection->handshake;
    if (!pyc_handshake_greeting_is_ours(handshake)) {
        dial_failed(context, connection, ECONNREFUSED); /* another program has the port now */
        return;
    }
    pyc_purpose purpose = {.from_id = context->id,
                           .to_id = context->peers[connection->key.peer].entry.id,
                           .scope = connection->key.scope,
                           .from_index = context->self,
                           .channel = connection->key.channel};
    pyc_handshake_request(handshake, context->key, purpose);
    if (send_part(connection, &handshake->request, sizeof handshake->request))
        connection->state = PYC_AWAITING_VERDICT;
    else
        redial_later(context, connection);
}

static void take_verdict(pyc_context *context, pyc_connection *connection) {
    pyc_answer answer = pyc_handshake_proven_answer(&connection->handshake, context->key);
    if (answer == PYC_ACCEPTED)
        become_open(context, connection, true);
    else if (answer == PYC_CROSSED)
        redial_later(context, connection); /* in case the peer dies before its connection arrives */
    else
        dial_failed(context, connection, ECONNREFUSED); /* another job has the port now */
}

/* ---- The listener's side ---- */

static bool request_is_acceptable(const pyc_context *context, const pyc_handshake *handshake) {
    const pyc_purpose *purpose = &handshake->request.purpose;
    return pyc_handshake_request_is_proven(handshake, context->key) &&
           purpose->to_id == context->id && purpose->from_index >= 0 &&
           purpose->from_index < context->peer_count && purpose->from_index != context->self &&
           purpose->from_id == context->peers[purpose->from_index].entry.id &&
           purpose->channel < PYC_CHANNEL_COUNT &&
           (purpose->channel == PYC_CHANNEL_CONTROL) == (purpose->scope == 0);
}

/* When both ends dial, the connection made by the lower index is kept. */
static void take_request(pyc_context *context, pyc_connection *connection) {
    pyc_handshake *handshake = &connection->handshake;
    const pyc_purpose *purpose = &handshake->request.purpose;
    pyc_connection_key key = {purpose->scope, purpose->from_index, (pyc_channel)purpose->channel};
    pyc_answer answer = PYC_DENIED;
    pyc_connection *own = NULL;
    if (request_is_acceptable(context, handshake)) {
        own = pyc_connection_find(context, key);
        bool keeps_own = own && (own->state >= PYC_ESTABLISHED || context->self < key.peer);
        /* If only the dialer has seen a reset, writing makes this end see it too. */
        if (own && own->state == PYC_ESTABLISHED && key.channel == PYC_CHANNEL_CONTROL)
            pyc_control_send(context, key.peer, &(pyc_control_message){.kind = PYC_CONTROL_OPENED});
        if (own && own->state == PYC_CLAIMED) {
            own->is_doubted = true;
            pyc_context_report_news(context, key.scope);
        }
        answer = keeps_own ? PYC_CROSSED : PYC_ACCEPTED;
    }
    pyc_handshake_answer(handshake, context->key, answer);
    bool is_told = send_part(connection, &handshake->verdict, sizeof handshake->verdict);
    if (!is_told || answer != PYC_ACCEPTED) {
        pyc_connection_end(context, connection);
        return;
    }
    if (own)
        pyc_connection_end(context, own);
    connection->key = key;
    become_open(context, connection, false);
}

void pyc_establish_accept(pyc_context *context, pyc_socket_kind kind) {
    int fd = pyc_socket_accept(context->listening_fds[kind]);
    if (fd < 0) {
        if (pyc_socket_is_shortage(errno) && !drop_unproven(context, 1)) {
            pyc_context_report_errno(context, "accept a connection");
            context->accept_again_ns = pyc_now_ns() + REDIAL_NS;
        }
        return;
    }
    drop_unproven(context, most_unproven());
    pyc_connection *connection =
        pyc_connection_add(context, (pyc_connection){.state = PYC_AWAITING_REQUEST,
                                                     .is_unix = kind == PYC_UNIX_SOCKET,
                                                     .fd = fd,
                                                     .due_ns = pyc_now_ns() + UNPROVEN_NS});
    if (!connection) {
        pyc_descriptor_close(&fd);
        return;
    }
    pyc_handshake *handshake = &connection->handshake;
    pyc_handshake_greet(handshake);
    if ((connection->is_unix && !pyc_socket_peer_is_this_user(fd)) ||
        !pyc_connection_watch(context, connection) ||
        !send_part(connection, &handshake->greeting, sizeof handshake->greeting))
        pyc_connection_end(context, connection);
}

/* ---- Both ---- */

/* Never reads past the part: what follows the verdict is the link's. */
static void read_part(pyc_context *context, pyc_connection *connection, void *part, size_t bytes,
                      void (*take)(pyc_context *, pyc_connection *)) {
    size_t had = connection->received_bytes;
    ssize_t result = recv(connection->fd, (char *)part + had, bytes - had, 0);
    if (pyc_socket_would_block(result))
        return;
    if (result <= 0 && connection->state == PYC_AWAITING_REQUEST) {
        pyc_connection_end(context, connection);
    } else if (result <= 0) {
        dial_failed(context, connection, result < 0 ? errno : ECONNRESET);
    } else if ((connection->received_bytes += (size_t)result) == bytes) {
        connection->received_bytes = 0;
        take(context, connection);
    }
}

void pyc_establish_serve(pyc_context *context, pyc_connection *connection) {
    pyc_handshake *parts = &connection->handshake;
    if (connection->state == PYC_AWAITING_GREETING)
        read_part(context, connection, &parts->greeting, sizeof parts->greeting, take_greeting);
    else if (connection->state == PYC_AWAITING_REQUEST)
        read_part(context, connection, &parts->request, sizeof parts->request, take_request);
    else if (connection->state == PYC_AWAITING_VERDICT)
        read_part(context, connection, &parts->verdict, sizeof parts->verdict, take_verdict);
}

int64_t pyc_establish_tend(pyc_context *context) {
    int64_t now_ns = pyc_now_ns(), next_ns = INT64_MAX;
    for (pyc_connection *each = context->connections; each; each = each->next) {
        if (each->state == PYC_DIAL_DUE && each->due_ns <= now_ns)
            dial(context, each);
        else if (each->state == PYC_AWAITING_REQUEST && each->due_ns <= now_ns)
            pyc_connection_end(context, each);
        if (each->state == PYC_DIAL_DUE || each->state == PYC_AWAITING_REQUEST)
            next_ns = PYC_MIN(next_ns, each->due_ns);
    }
    return next_ns;
}
