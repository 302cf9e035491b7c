#include "wireup/context.h"

#include "base/descriptor.h"
#include "base/error.h"
#include "transport/socket.h"
#include "wireup/connection.h"
#include "wireup/lifeline.h"

#include <errno.h>
#include <stdlib.h>

pyc_status pyc_context_create(pyc_context **result) {
    pyc_context *node = malloc(sizeof *node);
    if (!node)
        return pyc_fail_errno("allocate a node");
    *node = (pyc_context){
        .listeners = {-1, -1}, .epoll_fd = -1, .wake_fd = -1, .news_fd = -1, .references = 1};
    pyc_random_bytes(&node->id, sizeof node->id);
    pyc_address address = pyc_unix_address(node->id);
    node->listeners[PYC_UNIX_LISTENER] = pyc_socket_listen(&address);
    if (node->listeners[PYC_UNIX_LISTENER] < 0) {
        pyc_status status = pyc_fail_errno("listen on a Unix socket");
        free(node);
        return status;
    }
    node->fork_generation = pyc_fork_generation;
    pthread_mutex_init(&node->lock, NULL);
    *result = node;
    return PYC_OK;
}

uint64_t pyc_context_id(const pyc_context *node) {
    return node->id;
}

bool pyc_context_is_near(uint64_t id) {
    pyc_address address = pyc_unix_address(id);
    int fd = pyc_socket_dial(&address);
    /* A full backlog shows that the socket is there. */
    bool is_near = fd >= 0 ? pyc_socket_peer_is_this_user(fd) : errno == EAGAIN;
    pyc_descriptor_close(&fd);
    return is_near;
}

pyc_status pyc_context_listen(pyc_context *node, const char *ip, uint16_t first_port,
                              uint16_t last_port, uint16_t *port) {
    int *listener = &node->listeners[PYC_TCP_LISTENER];
    if (*listener >= 0 || node->peers)
        return pyc_fail(PYC_ERROR_STATE, "a node listens once, before it is started");
    uint32_t candidate = first_port;
    do {
        pyc_address address;
        if (!pyc_tcp_address(ip, (uint16_t)candidate, &address))
            return pyc_fail(PYC_ERROR_VALUE, "'%s' is not a numeric IP address", ip);
        *listener = pyc_socket_listen(&address);
    } while (*listener < 0 && errno == EADDRINUSE && first_port && ++candidate <= last_port);

    if (*listener >= 0) {
        *port = pyc_socket_port(*listener);
        return PYC_OK;
    }
    if (errno == EADDRINUSE && first_port)
        return pyc_fail(PYC_ERROR_NETWORK,
                        "every port from %u to %u is taken on %s. Each rank of a host needs one: "
                        "widen PYC10D_PORT_RANGE.",
                        first_port, last_port, ip);
    return pyc_fail(PYC_ERROR_NETWORK, "cannot listen on %s: %s", ip, strerror(errno));
}

pyc_status pyc_context_start(pyc_context *node, const pyc_peer *peers, int32_t peer_count,
                             int32_t self, pyc_transport transport, const uint8_t *key) {
    if (node->peers || node->is_closed)
        return pyc_fail(PYC_ERROR_STATE, "a node is started only once");
    if (self < 0 || self >= peer_count || peers[self].id != node->id)
        return pyc_fail(PYC_ERROR_VALUE, "entry %d of the peer table is not this node's", self);
    node->peers = calloc((size_t)peer_count, sizeof *node->peers);
    if (!node->peers)
        return pyc_fail_errno("allocate the peer table");
    for (int32_t i = 0; i < peer_count; i++) {
        pyc_peer *entry = &node->peers[i].entry;
        *entry = peers[i];
        entry->ip[sizeof entry->ip - 1] = entry->label[sizeof entry->label - 1] = 0;
    }
    node->peer_count = peer_count;
    node->self = self;
    node->transport = transport;
    memcpy(node->key, key, sizeof node->key);
    return peer_count > 1 ? pyc_service_start(node) : PYC_OK;
}

void pyc_context_close(pyc_context *node) {
    if (node->fork_generation != pyc_fork_generation)
        return;
    pyc_service_stop(node);
    pyc_context_lock(node);
    pyc_lifelines_announce_closing(node);
    pyc_connections_close_all(node);
    for (int i = 0; i < PYC_LISTENER_COUNT; i++)
        pyc_descriptor_close(&node->listeners[i]);
    pyc_descriptor_close(&node->epoll_fd);
    pyc_descriptor_close(&node->wake_fd);
    node->is_closed = true;
    pyc_context_unlock(node);
}

void pyc_context_release(pyc_context *node) {
    pyc_context_lock(node);
    bool is_last = --node->references == 0;
    pyc_context_unlock(node);
    if (!is_last)
        return;
    for (int32_t i = 0; i < node->peer_count; i++)
        free(node->peers[i].outbox);
    free(node->peers);
    pthread_mutex_destroy(&node->lock);
    free(node);
}

void pyc_context_free(pyc_context *node) {
    /* A forked child leaves the memory alone: the lock may have been held at the fork. */
    if (!node || node->fork_generation != pyc_fork_generation)
        return;
    pyc_context_close(node);
    pyc_context_release(node);
}
