#include "wireup/connection.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "fault/membership.h"
#include "transport/socket.h"
#include "wireup/control.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>

/* Strangers can hold this many sockets, for this long. A rank that is dropped dials again. */
enum { MAX_UNPROVEN = 256 };
#define UNPROVEN_NS (10 * PYC_SECOND)
#define REDIAL_NS (100 * PYC_MS)

static pyc_connection *add(pyc_context *node, pyc_connection initial) {
    pyc_connection *connection = malloc(sizeof *connection);
    if (!connection) {
        pyc_fail_errno("allocate a connection");
        pyc_health_fail_node(node, pyc_last_error());
        return NULL;
    }
    *connection = initial;
    connection->next = node->connections;
    return node->connections = connection;
}

static pyc_connection *find(const pyc_context *node, pyc_route route) {
    for (pyc_connection *each = node->connections; each; each = each->next) {
        if (each->state != PYC_AWAITING_REQUEST && each->state != PYC_ENDED &&
            each->route.group_id == route.group_id && each->route.peer == route.peer &&
            each->route.channel == route.channel)
            return each;
    }
    return NULL;
}

/* Closing alone would not do: a child between vfork and exec keeps the socket in the epoll set. */
static void unwatch(const pyc_context *node, const pyc_connection *connection) {
    epoll_ctl(node->epoll_fd, EPOLL_CTL_DEL, connection->fd, NULL);
}

static bool watch(const pyc_context *node, pyc_connection *connection) {
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = connection};
    return epoll_ctl(node->epoll_fd, EPOLL_CTL_ADD, connection->fd, &event) == 0;
}

static void close_socket(const pyc_context *node, pyc_connection *connection) {
    if (connection->fd >= 0)
        unwatch(node, connection);
    pyc_descriptor_close(&connection->fd);
    connection->received_bytes = 0;
}

void pyc_connection_end(pyc_context *node, pyc_connection *connection) {
    close_socket(node, connection);
    if (node->peers[connection->route.peer].control == connection)
        node->peers[connection->route.peer].control = NULL;
    connection->state = PYC_ENDED;
}

/* A lifeline that the network has reset can prove nothing, so it makes way for a new one. */
static pyc_connection *find_usable(pyc_context *node, pyc_route route) {
    pyc_connection *connection = find(node, route);
    if (connection && connection->state == PYC_ESTABLISHED &&
        route.channel == PYC_CHANNEL_LIFELINE &&
        poll(&(struct pollfd){.fd = connection->fd}, 1, 0) == 1) {
        pyc_connection_end(node, connection);
        return NULL;
    }
    return connection;
}

static pyc_connection *want(pyc_context *node, pyc_route route, bool is_unix) {
    pyc_connection *connection = find_usable(node, route);
    if (connection || !node->is_serving || node->peers[route.peer].gone_ns)
        return connection;
    pyc_event_signal(node->wake_fd);
    return add(node, (pyc_connection){
                         .state = PYC_DIAL_DUE, .route = route, .is_unix = is_unix, .fd = -1});
}

void pyc_connection_want_control(pyc_context *node, int32_t peer) {
    pyc_remote *remote = &node->peers[peer];
    if (!remote->control && peer != node->self)
        remote->control = want(node, (pyc_route){.peer = peer}, pyc_context_is_local(node, peer));
}

void pyc_connection_want(pyc_context *node, pyc_route route, bool is_unix) {
    want(node, route, is_unix);
}

void pyc_connection_replace(pyc_context *node, pyc_route route) {
    pyc_connection *claimed = find(node, route);
    if (claimed)
        pyc_connection_end(node, claimed);
    want(node, route, false);
}

static int take_socket(pyc_connection *connection) {
    int fd = connection->fd;
    connection->fd = -1;
    connection->state = PYC_CLAIMED;
    return fd;
}

int pyc_connection_claim(pyc_context *node, pyc_route route, bool is_unix) {
    pyc_connection_want_control(node, route.peer);
    pyc_connection *connection = want(node, route, is_unix);
    return connection && connection->state == PYC_ESTABLISHED ? take_socket(connection) : -1;
}

int pyc_connection_claim_any(pyc_context *node, uint64_t group_id, pyc_channel channel,
                             const int32_t *rank_of_peer, int32_t *peer) {
    for (pyc_connection *each = node->connections; each; each = each->next) {
        if (each->state == PYC_ESTABLISHED && each->route.group_id == group_id &&
            each->route.channel == channel && rank_of_peer[each->route.peer] >= 0) {
            *peer = each->route.peer;
            pyc_connection_want_control(node, *peer);
            return take_socket(each);
        }
    }
    return -1;
}

void pyc_connections_forget_group(pyc_context *node, uint64_t group_id) {
    for (pyc_connection *each = node->connections; each; each = each->next) {
        if (each->route.group_id == group_id)
            pyc_connection_end(node, each);
    }
}

static void free_ended(pyc_context *node) {
    for (pyc_connection **place = &node->connections; *place;) {
        pyc_connection *connection = *place;
        if (connection->state != PYC_ENDED) {
            place = &connection->next;
            continue;
        }
        *place = connection->next;
        free(connection->inbox);
        free(connection);
    }
}

void pyc_connections_close_all(pyc_context *node) {
    for (pyc_connection *each = node->connections; each; each = each->next) {
        if (each->state == PYC_ESTABLISHED && each->route.channel == PYC_CHANNEL_CONTROL)
            pyc_control_announce_closing(node, each);
        pyc_connection_end(node, each);
    }
    free_ended(node);
}

static void become_open(pyc_context *node, pyc_connection *connection, bool has_dialled) {
    connection->state = PYC_ESTABLISHED;
    node->peers[connection->route.peer].dial_errno = 0;
    if (connection->route.channel == PYC_CHANNEL_CONTROL) {
        pyc_control_open(node, connection, has_dialled);
    } else {
        unwatch(node, connection);
        pyc_health_wake(node, connection->route.group_id);
    }
}

/* ---- The dialer's side ---- */

static void redial_later(pyc_context *node, pyc_connection *connection) {
    close_socket(node, connection);
    connection->state = PYC_DIAL_DUE;
    connection->due_ns = pyc_now_ns() + REDIAL_NS;
}

/* A refusal means that the peer no longer listens. Anything else may pass, and the deadline of
 * the call that wants the link bounds the attempts. */
static void dial_failed(pyc_context *node, pyc_connection *connection, int error_number) {
    pyc_remote *remote = &node->peers[connection->route.peer];
    remote->dial_errno = error_number;
    if (error_number != ECONNREFUSED ||
        (connection->route.channel == PYC_CHANNEL_PARCELS && remote->control)) {
        redial_later(node, connection);
        return;
    }
    pyc_connection_end(node, connection);
    /* An open control link will tell in its own time, after what is still to be read from it. */
    if (remote->control)
        return;
    remote->has_surely_gone |= connection->is_unix;
    pyc_health_peer_has_gone(node, connection->route.peer,
                             remote->was_reset && remote->will_announce);
}

static bool is_shortage(int error_number) {
    return error_number == EMFILE || error_number == ENFILE || error_number == ENOMEM ||
           error_number == ENOBUFS;
}

static void dial(pyc_context *node, pyc_connection *connection) {
    const pyc_peer *entry = &node->peers[connection->route.peer].entry;
    pyc_address address = pyc_unix_address(entry->id);
    if (!connection->is_unix && !pyc_tcp_address(entry->ip, entry->port, &address)) {
        dial_failed(node, connection, EDESTADDRREQ);
        return;
    }
    connection->fd = pyc_socket_dial(&address);
    if (connection->fd >= 0 && connection->is_unix &&
        !pyc_socket_peer_is_this_user(connection->fd)) {
        dial_failed(node, connection, ECONNREFUSED);
    } else if (connection->fd >= 0 && watch(node, connection)) {
        connection->state = PYC_AWAITING_GREETING;
    } else if (is_shortage(errno)) {
        pyc_fail_errno("open a socket");
        pyc_health_fail_node(node, pyc_last_error());
        pyc_connection_end(node, connection);
    } else {
        dial_failed(node, connection, errno);
    }
}

/* A new socket has room for a whole part, so a short write is a failure. */
static bool send_part(const pyc_connection *connection, const void *part, size_t bytes) {
    return send(connection->fd, part, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}

static void take_greeting(pyc_context *node, pyc_connection *connection) {
    pyc_handshake *handshake = &connection->handshake;
    if (!pyc_handshake_greeting_is_ours(handshake)) {
        dial_failed(node, connection, ECONNREFUSED); /* another program has the port now */
        return;
    }
    pyc_purpose purpose = {.from_id = node->id,
                           .to_id = node->peers[connection->route.peer].entry.id,
                           .group_id = connection->route.group_id,
                           .from_index = node->self,
                           .channel = connection->route.channel};
    pyc_handshake_request(handshake, node->key, purpose);
    if (send_part(connection, &handshake->request, sizeof handshake->request))
        connection->state = PYC_AWAITING_VERDICT;
    else
        redial_later(node, connection);
}

static void take_verdict(pyc_context *node, pyc_connection *connection) {
    pyc_answer answer = pyc_handshake_proven_answer(&connection->handshake, node->key);
    if (answer == PYC_ACCEPTED)
        become_open(node, connection, true);
    else if (answer == PYC_CROSSED)
        redial_later(node, connection); /* in case the peer dies before its connection arrives */
    else
        dial_failed(node, connection, ECONNREFUSED); /* another job has the port now */
}

/* ---- The listener's side ---- */

static bool request_is_acceptable(const pyc_context *node, const pyc_handshake *handshake) {
    const pyc_purpose *purpose = &handshake->request.purpose;
    return pyc_handshake_request_is_proven(handshake, node->key) && purpose->to_id == node->id &&
           purpose->from_index >= 0 && purpose->from_index < node->peer_count &&
           purpose->from_index != node->self &&
           purpose->from_id == node->peers[purpose->from_index].entry.id &&
           purpose->channel < PYC_CHANNEL_COUNT &&
           (purpose->channel == PYC_CHANNEL_CONTROL) == (purpose->group_id == 0);
}

/* When both ends dial, the connection made by the lower index is kept. */
static void take_request(pyc_context *node, pyc_connection *connection) {
    pyc_handshake *handshake = &connection->handshake;
    const pyc_purpose *purpose = &handshake->request.purpose;
    pyc_route route = {purpose->group_id, purpose->from_index, (pyc_channel)purpose->channel};
    pyc_answer answer = PYC_DENIED;
    pyc_connection *own = NULL;
    if (request_is_acceptable(node, handshake)) {
        own = find_usable(node, route);
        bool keeps_own = own && (own->state >= PYC_ESTABLISHED || node->self < route.peer);
        /* If only the dialer has seen a reset, writing makes this end see it too. */
        if (own && own->state == PYC_ESTABLISHED && route.channel == PYC_CHANNEL_CONTROL)
            pyc_control_send(node, route.peer, &(pyc_message){.kind = PYC_MESSAGE_OPENED});
        if (own && own->state == PYC_CLAIMED && route.channel == PYC_CHANNEL_PARCELS) {
            node->peers[route.peer].doubts_parcel_link = true;
            pyc_health_wake(node, route.group_id);
        }
        answer = keeps_own ? PYC_CROSSED : PYC_ACCEPTED;
    }
    pyc_handshake_answer(handshake, node->key, answer);
    bool is_told = send_part(connection, &handshake->verdict, sizeof handshake->verdict);
    if (!is_told || answer != PYC_ACCEPTED) {
        pyc_connection_end(node, connection);
        return;
    }
    if (own)
        pyc_connection_end(node, own);
    connection->route = route;
    become_open(node, connection, false);
}

/* Drops the oldest connection that has not proved itself, if there are `at_least` of them. */
static bool drop_unproven(pyc_context *node, int at_least) {
    pyc_connection *oldest = NULL;
    int count = 0;
    for (pyc_connection *each = node->connections; each; each = each->next) {
        if (each->state == PYC_AWAITING_REQUEST) {
            oldest = each;
            count++;
        }
    }
    if (count >= at_least)
        pyc_connection_end(node, oldest);
    return count >= at_least;
}

void pyc_connections_accept(pyc_context *node, pyc_listener listener) {
    int fd = pyc_socket_accept(node->listeners[listener]);
    if (fd < 0) {
        if (is_shortage(errno) && !drop_unproven(node, 1)) {
            pyc_fail_errno("accept a connection");
            pyc_health_fail_node(node, pyc_last_error());
            node->accept_again_ns = pyc_now_ns() + REDIAL_NS;
        }
        return;
    }
    drop_unproven(node, MAX_UNPROVEN);
    pyc_connection *connection =
        add(node, (pyc_connection){.state = PYC_AWAITING_REQUEST,
                                   .is_unix = listener == PYC_UNIX_LISTENER,
                                   .fd = fd,
                                   .due_ns = pyc_now_ns() + UNPROVEN_NS});
    if (!connection) {
        pyc_descriptor_close(&fd);
        return;
    }
    pyc_handshake *handshake = &connection->handshake;
    pyc_handshake_greet(handshake);
    if ((connection->is_unix && !pyc_socket_peer_is_this_user(fd)) || !watch(node, connection) ||
        !send_part(connection, &handshake->greeting, sizeof handshake->greeting))
        pyc_connection_end(node, connection);
}

/* ---- Both ---- */

/* Never reads past the part: what follows the verdict is the link's. */
static void read_part(pyc_context *node, pyc_connection *connection, void *part, size_t bytes,
                      void (*take)(pyc_context *, pyc_connection *)) {
    size_t had = connection->received_bytes;
    ssize_t result = recv(connection->fd, (char *)part + had, bytes - had, 0);
    if (pyc_socket_would_block(result))
        return;
    if (result <= 0 && connection->state == PYC_AWAITING_REQUEST) {
        pyc_connection_end(node, connection);
    } else if (result <= 0) {
        dial_failed(node, connection, result < 0 ? errno : ECONNRESET);
    } else if ((connection->received_bytes += (size_t)result) == bytes) {
        connection->received_bytes = 0;
        take(node, connection);
    }
}

void pyc_connection_serve(pyc_context *node, pyc_connection *connection) {
    pyc_handshake *parts = &connection->handshake;
    if (connection->state == PYC_AWAITING_GREETING)
        read_part(node, connection, &parts->greeting, sizeof parts->greeting, take_greeting);
    else if (connection->state == PYC_AWAITING_REQUEST)
        read_part(node, connection, &parts->request, sizeof parts->request, take_request);
    else if (connection->state == PYC_AWAITING_VERDICT)
        read_part(node, connection, &parts->verdict, sizeof parts->verdict, take_verdict);
    else if (connection->state == PYC_ESTABLISHED &&
             connection->route.channel == PYC_CHANNEL_CONTROL)
        pyc_control_serve(node, connection);
}

int64_t pyc_connections_tend(pyc_context *node) {
    int64_t now_ns = pyc_now_ns(), next_ns = INT64_MAX;
    for (pyc_connection *each = node->connections; each; each = each->next) {
        if (each->state == PYC_DIAL_DUE && each->due_ns <= now_ns)
            dial(node, each);
        else if (each->state == PYC_AWAITING_REQUEST && each->due_ns <= now_ns)
            pyc_connection_end(node, each);
        if (each->state == PYC_DIAL_DUE || each->state == PYC_AWAITING_REQUEST)
            next_ns = PYC_MIN(next_ns, each->due_ns);
    }
    free_ended(node);
    return next_ns;
}
