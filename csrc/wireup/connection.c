#include "wireup/connection.h"

#include "base/descriptor.h"
#include "base/numbers.h"
#include "base/signature.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>

enum { NO_PEER = -1 };
/* A host's ranks divide the first among them, since their flows add up. Each can still fill the
 * links to both its neighbours in a ring. */
enum { EXTRA_STREAMS_PER_HOST = 64, LEAST_FULL_LINKS = 2, DESCRIPTORS_PER_EXTRA_STREAM = 8 };

pyc_connection *pyc_connection_add(pyc_context *context, pyc_connection_state state, bool is_unix,
                                   int fd) {
    pyc_connection *connection = malloc(sizeof *connection);
    if (!connection) {
        pyc_context_report_errno(context, "allocate a connection");
        return NULL;
    }
    *connection = (pyc_connection){
        .state = state, .key.peer = NO_PEER, .is_unix = is_unix, .fd = fd, .memory_fd = -1};
    pyc_list_insert_before(&context->connections[state], &connection->node);
    return connection;
}

bool pyc_connection_equip(pyc_context *context, pyc_connection *connection, pyc_channel channel) {
    if (channel != PYC_CHANNEL_CONTROL ||
        ((connection->inbox = malloc(sizeof *connection->inbox)) &&
         (connection->spare_outbox = malloc(sizeof *connection->inbox))))
        return true;
    pyc_context_report_errno(context, "allocate a connection");
    return false;
}

void pyc_connection_set_state(pyc_context *context, pyc_connection *connection,
                              pyc_connection_state state) {
    connection->state = state;
    pyc_list_remove(&connection->node);
    pyc_list_insert_before(&context->connections[state], &connection->node);
}

static size_t bucket_of(pyc_connection_key key) {
    uint64_t rest = (uint64_t)key.peer << 32 | (uint64_t)key.channel << 16 | key.stream;
    return pyc_hash_word(pyc_hash_word(0, key.scope), rest) % PYC_CONNECTION_BUCKETS;
}

void pyc_connection_set_key(pyc_context *context, pyc_connection *connection,
                            pyc_connection_key key) {
    connection->key = key;
    connection->next_in_bucket = context->buckets[bucket_of(key)];
    context->buckets[bucket_of(key)] = connection;
    context->extra_stream_count += key.stream > 0;
}

static void release_key(pyc_context *context, pyc_connection *connection) {
    pyc_connection **place = &context->buckets[bucket_of(connection->key)];
    while (*place != connection)
        place = &(*place)->next_in_bucket;
    *place = connection->next_in_bucket;
    context->extra_stream_count -= connection->key.stream > 0;
    if (context->peers[connection->key.peer].control == connection)
        context->peers[connection->key.peer].control = NULL;
}

bool pyc_connections_allow_extra_stream(const pyc_context *context) {
    int share = EXTRA_STREAMS_PER_HOST / pyc_context_count_on_this_host(context);
    int budget = PYC_MAX(share, LEAST_FULL_LINKS * (context->streams_per_link - 1));
    return context->streams_per_link > 1 &&
           context->extra_stream_count <
               PYC_MIN(budget, pyc_descriptor_limit() / DESCRIPTORS_PER_EXTRA_STREAM);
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
    pyc_descriptor_close(&connection->memory_fd);
    connection->received_bytes = 0;
}

void pyc_connection_end(pyc_context *context, pyc_connection *connection) {
    pyc_connection_close_socket(context, connection);
    if (connection->state != PYC_ENDED && connection->key.peer != NO_PEER)
        release_key(context, connection);
    pyc_connection_set_state(context, connection, PYC_ENDED);
}

pyc_connection *pyc_connection_look_up(const pyc_context *context, pyc_connection_key key) {
    pyc_connection *each = context->buckets[bucket_of(key)];
    while (each && (each->key.scope != key.scope || each->key.peer != key.peer ||
                    each->key.channel != key.channel || each->key.stream != key.stream))
        each = each->next_in_bucket;
    return each;
}

pyc_connection *pyc_connection_find(pyc_context *context, pyc_connection_key key) {
    pyc_connection *each = pyc_connection_look_up(context, key);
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
    if (key.stream && !pyc_connections_allow_extra_stream(context))
        return NULL;
    pyc_event_signal(context->wake_fd);
    if (!(connection = pyc_connection_add(context, PYC_DIAL_DUE, is_unix, -1)))
        return NULL;
    pyc_connection_set_key(context, connection, key);
    if (pyc_connection_equip(context, connection, key.channel))
        return connection;
    pyc_connection_end(context, connection);
    return NULL;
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
    pyc_connection_set_state(context, connection, PYC_CLAIMED);
    pyc_connection_want_control(context, connection->key.peer);
    return fd;
}

void pyc_connection_forget(pyc_context *context, pyc_connection_key key) {
    pyc_connection *claimed = pyc_connection_find(context, key);
    if (claimed)
        pyc_connection_end(context, claimed);
}

void pyc_connections_end_scope(pyc_context *context, uint64_t scope) {
    for (int state = 0; state < PYC_ENDED; state++) {
        PYC_LIST_FOR_EACH (node, &context->connections[state]) {
            if (pyc_connection_at(node)->key.scope == scope)
                pyc_connection_end(context, pyc_connection_at(node));
        }
    }
}

void pyc_connections_free_ended(pyc_context *context) {
    PYC_LIST_FOR_EACH (node, &context->connections[PYC_ENDED]) {
        pyc_connection *connection = pyc_connection_at(node);
        free(connection->inbox);
        free(connection->spare_outbox);
        free(connection);
    }
    pyc_list_init(&context->connections[PYC_ENDED]);
}
