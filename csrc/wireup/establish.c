#include "wireup/establish.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "transport/link.h"
#include "transport/socket.h"
#include "wireup/control.h"

#include <errno.h>

/* Strangers can hold so many sockets, and so large a share of the process's descriptors, for this
 * long. A rank that is dropped dials again. */
enum { MOST_UNPROVEN = 256, DESCRIPTORS_PER_UNPROVEN = 16 };
#define UNPROVEN_NS (10 * PYC_SECOND)
#define REDIAL_NS (100 * PYC_MS)

static int most_unproven(void) {
    return PYC_MIN(pyc_descriptor_limit() / DESCRIPTORS_PER_UNPROVEN + 1, MOST_UNPROVEN);
}

/* Drops the oldest connection that has not proved itself, if there are `at_least` of them. */
static bool drop_unproven(pyc_context *context, int at_least) {
    pyc_list *unproven = &context->connections[PYC_AWAITING_REQUEST];
    int count = 0;
    PYC_LIST_FOR_EACH (node, unproven)
        count++;
    if (count >= at_least)
        pyc_connection_end(context, pyc_connection_at(unproven->next));
    return count >= at_least;
}

/* The memory for a link's rings comes with the verdict, which the dialer's service thread reads at
 * once. The kernel limits the descriptors that one user's processes have sent and not yet received,
 * so they must not wait for the program to use the link. */
static bool has_rings(const pyc_connection *connection, pyc_channel channel) {
    return connection->is_unix &&
           (channel == PYC_CHANNEL_COLLECTIVES || channel == PYC_CHANNEL_P2P ||
            channel == PYC_CHANNEL_ACTIVE_MESSAGES);
}

static void become_open(pyc_context *context, pyc_connection *connection, bool has_dialled) {
    pyc_connection_set_state(context, connection, PYC_ESTABLISHED);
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
    pyc_connection_set_state(context, connection, PYC_DIAL_DUE);
    connection->due_ns = pyc_now_ns() + REDIAL_NS;
}

/* A refusal means that the peer no longer listens. Anything else may pass, and the deadline of
 * the call that wants the link bounds the attempts. */
static void dial_failed(pyc_context *context, pyc_connection *connection, int error_number) {
    pyc_remote *remote = &context->peers[connection->key.peer];
    if (connection->key.stream) { /* its link does without it */
        pyc_connection_end(context, connection);
        return;
    }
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
        pyc_connection_set_state(context, connection, PYC_AWAITING_GREETING);
    } else if (pyc_socket_is_shortage(errno) && !connection->key.stream &&
               !drop_unproven(context, 1)) {
        pyc_context_report_errno(context, "open a socket");
        pyc_connection_end(context, connection);
    } else {
        dial_failed(context, connection, errno);
    }
}

/* A new socket has room for a whole part, so a short write is a failure. */
static bool send_part(const pyc_connection *connection, const void *part, size_t bytes) {
    return pyc_socket_send_with(connection->fd, part, bytes, connection->memory_fd) ==
           (ssize_t)bytes;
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
                           .channel = (uint16_t)connection->key.channel,
                           .stream = connection->key.stream};
    pyc_handshake_request(handshake, context->key, purpose);
    if (send_part(connection, &handshake->request, sizeof handshake->request))
        pyc_connection_set_state(context, connection, PYC_AWAITING_VERDICT);
    else
        redial_later(context, connection);
}

static void take_verdict(pyc_context *context, pyc_connection *connection) {
    pyc_answer answer = pyc_handshake_proven_answer(&connection->handshake, context->key);
    if (answer == PYC_CROSSED) {
        redial_later(context, connection); /* in case the peer dies before its connection arrives */
    } else if (answer != PYC_ACCEPTED) {
        dial_failed(context, connection, ECONNREFUSED); /* another job has the port now */
    } else if (has_rings(connection, connection->key.channel) && connection->memory_fd < 0) {
        errno = EMFILE; /* why the kernel drops a descriptor */
        pyc_context_report_errno(context, "receive a peer's shared memory");
        pyc_connection_end(context, connection);
    } else {
        become_open(context, connection, true);
    }
}

/* ---- The listener's side ---- */

static bool request_is_acceptable(const pyc_context *context, const pyc_handshake *handshake) {
    const pyc_purpose *purpose = &handshake->request.purpose;
    return pyc_handshake_request_is_proven(handshake, context->key) &&
           purpose->to_id == context->id && purpose->from_index >= 0 &&
           purpose->from_index < context->peer_count && purpose->from_index != context->self &&
           purpose->from_id == context->peers[purpose->from_index].entry.id &&
           purpose->channel < PYC_CHANNEL_COUNT &&
           purpose->stream < (pyc_channel_is_striped(purpose->channel) ? PYC_MOST_STREAMS : 1) &&
           (purpose->channel == PYC_CHANNEL_CONTROL) == (purpose->scope == 0);
}

/* A member that this process has yet to hear of. Without a verdict it dials again. */
static bool is_early(const pyc_context *context, const pyc_handshake *handshake) {
    int32_t peer = handshake->request.purpose.from_index;
    return handshake->request.purpose.to_id == context->id && peer >= 0 &&
           peer < context->peer_count && !pyc_context_has_peer(context, peer);
}

static bool equip(pyc_context *context, pyc_connection *connection, pyc_channel channel) {
    if (!has_rings(connection, channel))
        return pyc_connection_equip(context, connection, channel);
    connection->memory_fd = pyc_shared_memory_create_unreserved(0);
    if (connection->memory_fd < 0)
        pyc_context_report_errno(context,
                                 "share memory with a peer (PYC10D_TRANSPORT=tcp needs none)");
    return connection->memory_fd >= 0;
}

/* Its link may have ended with its group while the request was on its way. Nobody would then claim
 * the stream, or close it. */
static bool has_use_for_stream(const pyc_context *context, pyc_connection_key key) {
    key.stream = 0;
    return pyc_connection_look_up(context, key) && pyc_connections_allow_extra_stream(context);
}

/* When both ends dial, the connection made by the lower index is kept. */
static void take_request(pyc_context *context, pyc_connection *connection) {
    pyc_handshake *handshake = &connection->handshake;
    const pyc_purpose *purpose = &handshake->request.purpose;
    pyc_connection_key key = {purpose->scope, purpose->from_index, (pyc_channel)purpose->channel,
                              purpose->stream};
    pyc_answer answer = PYC_DENIED;
    pyc_connection *own = NULL;
    if (is_early(context, handshake)) {
        pyc_connection_end(context, connection);
        return;
    }
    if (request_is_acceptable(context, handshake)) {
        own = pyc_connection_find(context, key);
        bool keeps_own = own && (own->state >= PYC_ESTABLISHED || context->self < key.peer);
        /* If only the dialer has seen a reset, writing makes this end see it too. */
        if (own && own->state == PYC_ESTABLISHED && key.channel == PYC_CHANNEL_CONTROL)
            pyc_control_send(context, key.peer, &(pyc_control_message){.kind = PYC_CONTROL_OPENED});
        if (own && own->state == PYC_CLAIMED) {
            pyc_connection_set_state(context, own, PYC_DOUBTED);
            pyc_context_report_news(context, key.scope);
        }
        if (own || !key.stream || has_use_for_stream(context, key))
            answer = keeps_own ? PYC_CROSSED : PYC_ACCEPTED;
    }
    pyc_handshake_answer(handshake, context->key, answer);
    /* Without a verdict the peer dials again, so too many descriptors in flight only delay it. */
    bool is_told = (answer != PYC_ACCEPTED || equip(context, connection, key.channel)) &&
                   send_part(connection, &handshake->verdict, sizeof handshake->verdict);
    if (!is_told || answer != PYC_ACCEPTED) {
        pyc_connection_end(context, connection);
        return;
    }
    if (own)
        pyc_connection_end(context, own);
    pyc_connection_set_key(context, connection, key);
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
        pyc_connection_add(context, PYC_AWAITING_REQUEST, kind == PYC_UNIX_SOCKET, fd);
    if (!connection) {
        pyc_descriptor_close(&fd);
        return;
    }
    connection->due_ns = pyc_now_ns() + UNPROVEN_NS;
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
    bool brings_memory = connection->state == PYC_AWAITING_VERDICT && !had &&
                         has_rings(connection, connection->key.channel);
    ssize_t result =
        brings_memory ? pyc_socket_receive_with(connection->fd, part, bytes, &connection->memory_fd)
                      : recv(connection->fd, (char *)part + had, bytes - had, 0);
    if (pyc_socket_would_block(result) || (result < 0 && pyc_socket_is_shortage(errno)))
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
    /* A dial that fails goes to the end of the list, and its listeners may add others there. */
    pyc_list *dials = &context->connections[PYC_DIAL_DUE], due;
    pyc_list_init(&due);
    PYC_LIST_FOR_EACH (node, dials) {
        if (pyc_connection_at(node)->due_ns <= now_ns) {
            pyc_list_remove(node);
            pyc_list_insert_before(&due, node);
        }
    }
    while (!pyc_list_is_empty(&due))
        dial(context, pyc_connection_at(due.next));
    PYC_LIST_FOR_EACH (node, dials)
        next_ns = PYC_MIN(next_ns, pyc_connection_at(node)->due_ns);
    PYC_LIST_FOR_EACH (node, &context->connections[PYC_AWAITING_REQUEST]) {
        if (pyc_connection_at(node)->due_ns <= now_ns)
            pyc_connection_end(context, pyc_connection_at(node));
        else
            next_ns = PYC_MIN(next_ns, pyc_connection_at(node)->due_ns);
    }
    return next_ns;
}
