#include "wireup/connection.h"

#include "base/descriptor.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>

pyc_connection *pyc_connection_add(pyc_context *context, pyc_connection initial) {
    pyc_connection *connection = malloc(sizeof *connection);
    /* Now, since the peer would take the end of an established control link for a death. */
    initial.inbox = malloc(sizeof *initial.inbox);
    initial.spare_outbox = malloc(sizeof *initial.inbox);
    if (!connection || !initial.inbox || !initial.spare_outbox) {
        free(connection);
        free(initial.inbox);
        free(initial.spare_outbox);
        pyc_context_report_errno(context, "allocate a connection");
        return NULL;
    }
    *connection = initial;
    connection->next = context->connections;
    return context->connections = connection;
}

bool pyc_connection_watch(const pyc_context *context, pyc_connection *connection) {
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = connection};
    return epoll_ctl(context->epoll_fd, EPOLL_CTL_ADD, connection->fd, &event) == 0;
}

void pyc_connection_unwatch(const pyc_context *context, const pyc_connection *connection) {
    epoll_ctl(context->epoll_fd, EPOLL_CTL_DEL, connection->fd, NULL);
}

/* Closing alone would not do: a child between vfork and exec keeps the socket in the epoll set. */
void pyc_connection_close_socket(const pyc_context *context, pyc_connection *connection) {
    if (connection->fd >= 0)
        pyc_connection_unwatch(context, connection);
    pyc_descriptor_close(&connection->fd);
    connection->received_bytes = 0;
}

void pyc_connection_end(pyc_context *context, pyc_connection *connection) {
    pyc_connection_close_socket(context, connection);
    if (context->peers[connection->key.peer].control == connection)
        context->peers[connection->key.peer].control = NULL;
    connection->state = PYC_ENDED;
}

pyc_connection *pyc_connection_find(pyc_context *context, pyc_connection_key key) {
    pyc_connection *each = context->connections;
    while (each && (each->state == PYC_AWAITING_REQUEST || each->state == PYC_ENDED ||
                    each->key.scope != key.scope || each->key.peer != key.peer ||
                    each->key.channel != key.channel))
        each = each->next;
    /* A lifeline that the network has reset can prove nothing, so it makes way for a new one. */
    if (each && each->state == PYC_ESTABLISHED && key.channel == PYC_CHANNEL_LIFELINE &&
        poll(&(struct pollfd){.fd = each->fd}, 1, 0) == 1) {
        pyc_connection_end(context, each);
        return NULL;
    }
    return each;
}

pyc_connection *pyc_connection_want(pyc_context *context, pyc_connection_key key, bool is_unix) {
    pyc_connection *connection = pyc_connection_find(context, key);
    if (connection || !context->is_serving || context->peers[key.peer].gone_ns)
        return connection;
    pyc_event_signal(context->wake_fd);
    return pyc_connection_add(
        context, (pyc_connection){.state = PYC_DIAL_DUE, .key = key, .is_unix = is_unix, .fd = -1});
}

void pyc_connection_want_control(pyc_context *context, int32_t peer) {
    pyc_remote *remote = &context->peers[peer];
    if (!remote->control && peer != context->self)
        remote->control = pyc_connection_want(context, (pyc_connection_key){.peer = peer},
                                              pyc_context_is_local(context, peer));
}

int pyc_connection_claim(pyc_context *context, pyc_connection *connection) {
    if (!connection || connection->state != PYC_ESTABLISHED)
        return -1;
    int fd = connection->fd;
    connection->fd = -1;
    connection->state = PYC_CLAIMED;
    pyc_connection_want_control(context, connection->key.peer);
    return fd;
}

void pyc_connection_forget(pyc_context *context, pyc_connection_key key) {
    pyc_connection *claimed = pyc_connection_find(context, key);
    if (claimed)
        pyc_connection_end(context, claimed);
}

void pyc_connections_end_scope(pyc_context *context, uint64_t scope) {
    for (pyc_connection *each = context->connections; each; each = each->next) {
        if (each->key.scope == scope)
            pyc_connection_end(context, each);
    }
}

void pyc_connections_free_ended(pyc_context *context) {
    for (pyc_connection **place = &context->connections; *place;) {
        pyc_connection *connection = *place;
        if (connection->state != PYC_ENDED) {
            place = &connection->next;
            continue;
        }
        *place = connection->next;
        free(connection->inbox);
        free(connection->spare_outbox);
        free(connection);
    }
}
