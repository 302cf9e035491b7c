#include "msg/endpoint_table.h"

#include "base/descriptor.h"
#include "base/error.h"

#include <stdlib.h>

/* The rings that a rank writes share this, even if it talks to every other rank of its host. */
#define ALL_RINGS_BYTES (4 * PYC_MIB)
/* Above a core's own cache, so that the reader has let go of a line before it is written again. */
#define LARGEST_RING_BYTES (2 * PYC_MIB)
/* But each holds an eager message with its header, or such a send would wait for its receive. */
#define SMALLEST_RING_BYTES (128 * PYC_KIB)

size_t pyc_endpoints_ring_bytes(const pyc_team *team) {
    int32_t local_count = 0;
    for (int32_t rank = 0; rank < team->size; rank++)
        local_count += pyc_context_is_on_this_host(team->context, team->peers[rank]);
    size_t share = ALL_RINGS_BYTES >> pyc_log2_up(local_count);
    return PYC_MAX(PYC_MIN(share, LARGEST_RING_BYTES), SMALLEST_RING_BYTES);
}

static void on_news(pyc_listener *listener) {
    pyc_endpoint_table *table = PYC_CONTAINER_OF(listener, pyc_endpoint_table, listener);
    table->has_news = true;
    pyc_event_signal(table->wake_fd);
}

static void on_peer_gone(pyc_listener *listener, int32_t peer, bool has_died) {
    (void)peer, (void)has_died;
    on_news(listener);
}

static void free_memory(pyc_endpoint_table *table) {
    free(table->endpoints);
    free(table->active);
    free(table->events);
    table->endpoints = NULL;
}

pyc_status pyc_endpoints_open(pyc_endpoint_table *table, const pyc_team *team, pyc_channel channel,
                              size_t ring_bytes) {
    static const pyc_listener_methods methods = {.on_news = on_news, .on_peer_gone = on_peer_gone};
    size_t size = (size_t)team->size;
    *table = (pyc_endpoint_table){.listener = {.methods = &methods, .scope = team->scope},
                                  .team = team,
                                  .channel = channel,
                                  .ring_bytes = ring_bytes,
                                  .endpoints = calloc(size, sizeof *table->endpoints),
                                  .active = calloc(size, sizeof *table->active),
                                  .events = calloc(2 * size + 2, sizeof *table->events),
                                  .has_news = true};
    if (!table->endpoints || !table->active || !table->events ||
        (table->wake_fd = pyc_event_open()) < 0) {
        pyc_status status = pyc_fail_errno("set up the links to other ranks");
        free_memory(table);
        return status;
    }
    pyc_context_lock(team->context);
    pyc_list_insert_before(&team->context->listeners, &table->listener.node);
    pyc_context_unlock(team->context);
    return PYC_OK;
}

void pyc_endpoints_close_link(pyc_endpoint_table *table, int32_t rank) {
    pyc_endpoint *endpoint = &table->endpoints[rank];
    if (endpoint->link)
        endpoint->link->methods->close(endpoint->link);
    *endpoint = (pyc_endpoint){.is_active = endpoint->is_active};
}

void pyc_endpoints_switch(pyc_endpoint_table *table, pyc_channel channel) {
    while (table->active_count) {
        int32_t rank = table->active[--table->active_count];
        table->endpoints[rank].is_active = false;
        pyc_endpoints_close_link(table, rank);
    }
    table->channel = channel;
    table->has_sockets = false;
    table->has_news = true;
}

void pyc_endpoints_close(pyc_endpoint_table *table) {
    if (!table->endpoints)
        return;
    pyc_context_lock(table->team->context);
    pyc_list_remove(&table->listener.node);
    pyc_context_unlock(table->team->context);
    pyc_endpoints_switch(table, table->channel);
    pyc_descriptor_close(&table->wake_fd);
    free_memory(table);
}

static bool shares_memory(const pyc_endpoint_table *table, int32_t rank) {
    return table->team->uses_shared_memory && pyc_team_is_local(table->team, rank);
}

static pyc_endpoint *list(pyc_endpoint_table *table, int32_t rank) {
    pyc_endpoint *endpoint = &table->endpoints[rank];
    if (!endpoint->is_active)
        table->active[table->active_count++] = rank;
    endpoint->is_active = true;
    return endpoint;
}

static pyc_connection_key key_of(const pyc_endpoint_table *table, int32_t rank) {
    return (pyc_connection_key){
        .scope = table->team->scope, .peer = table->team->peers[rank], .channel = table->channel};
}

void pyc_endpoints_activate(pyc_endpoint_table *table, int32_t rank, bool dials) {
    const pyc_team *team = table->team;
    list(table, rank);
    /* While it is open whether the ranks can share memory, a host's own still need no port. */
    bool is_unix = table->channel == PYC_CHANNEL_SETUP ? pyc_team_is_local(team, rank)
                                                       : shares_memory(table, rank);
    pyc_context_lock(team->context);
    pyc_connection_want_control(team->context, team->peers[rank]);
    pyc_connection *connection =
        dials ? pyc_connection_want(team->context, key_of(table, rank), is_unix) : NULL;
    if (connection) /* outside a group, no watchdog looks into a refusal */
        connection->is_persistent = team->scope == PYC_PROCESS_SCOPE;
    pyc_context_unlock(team->context);
}

void pyc_endpoints_reconnect(pyc_endpoint_table *table, int32_t rank) {
    pyc_context_lock(table->team->context);
    pyc_connection_forget(table->team->context, key_of(table, rank));
    pyc_context_unlock(table->team->context);
    pyc_endpoints_activate(table, rank, true);
}

static void want_streams(void *owner, int32_t rank) {
    pyc_endpoint_table *table = owner;
    pyc_context *context = table->team->context;
    pyc_connection_key key = key_of(table, rank);
    pyc_context_lock(context);
    while (++key.stream < context->streams_per_link)
        pyc_connection_want(context, key, false);
    pyc_context_unlock(context);
}

static bool is_striped(const pyc_endpoint_table *table, int32_t rank) {
    return pyc_channel_is_striped(table->channel) &&
           !pyc_context_is_on_this_host(table->team->context, table->team->peers[rank]);
}

/* PYC_NOBODY if the connection is not for this table. */
static int32_t rank_of(const pyc_endpoint_table *table, const pyc_connection *connection) {
    pyc_connection_key key = connection->key;
    bool is_ours = key.scope == table->team->scope && key.channel == table->channel;
    return is_ours ? table->team->rank_of_peer[key.peer] : PYC_NOBODY;
}

static bool open_link(pyc_endpoint_table *table, int32_t rank, pyc_connection *connection) {
    int fd = pyc_connection_claim(table->team->context, connection),
        memory_fd = connection->memory_fd;
    connection->memory_fd = -1;
    table->has_sockets |= memory_fd < 0;
    pyc_link **link = &list(table, rank)->link;
    if (memory_fd >= 0)
        *link = pyc_shm_link_open(fd, memory_fd, table->ring_bytes, table->team->rank < rank);
    else if (is_striped(table, rank))
        *link = pyc_striped_link_open(fd, (pyc_stream_source){want_streams, table, rank});
    else
        *link = pyc_tcp_link_open(fd);
    return *link;
}

/* The parked connections that begin a link, or else those that are extra streams of one. */
static pyc_status claim_parked(pyc_endpoint_table *table, bool are_extra) {
    pyc_context *context = table->team->context;
    pyc_status status = PYC_OK;
    PYC_LIST_FOR_EACH (node, &context->connections[PYC_ESTABLISHED]) {
        pyc_connection *each = pyc_connection_at(node);
        int32_t rank = rank_of(table, each);
        if (rank == PYC_NOBODY || (each->key.stream > 0) != are_extra)
            continue;
        pyc_endpoint *endpoint = &table->endpoints[rank];
        if (are_extra ? !endpoint->link || !is_striped(table, rank) : endpoint->link != NULL)
            continue;
        if (are_extra ? !pyc_striped_link_add(endpoint->link, each->key.stream,
                                              pyc_connection_claim(context, each))
                      : !open_link(table, rank, each)) {
            status = pyc_fail_errno("allocate a link");
            endpoint->cannot_send = endpoint->cannot_receive = true;
        }
    }
    return status;
}

pyc_status pyc_endpoints_claim(pyc_endpoint_table *table) {
    pyc_context *context = table->team->context;
    pyc_context_lock(context);
    table->has_news = false;
    PYC_LIST_FOR_EACH (node, &context->connections[PYC_DOUBTED]) {
        int32_t rank = rank_of(table, pyc_connection_at(node));
        if (rank != PYC_NOBODY) {
            table->endpoints[rank].is_doubted = true;
            pyc_connection_set_state(context, pyc_connection_at(node), PYC_CLAIMED);
        }
    }
    pyc_status status = claim_parked(table, false);
    if (status == PYC_OK)
        status = claim_parked(table, true);
    pyc_context_unlock(context);
    return status;
}

size_t pyc_endpoints_arm(pyc_endpoint_table *table) {
    size_t count = 0;
    table->events[count++] = (struct pollfd){.fd = table->wake_fd, .events = POLLIN};
    for (int32_t i = 0; i < table->active_count; i++) {
        pyc_endpoint *endpoint = &table->endpoints[table->active[i]];
        short wanted = (pyc_stream_wants_to_send(endpoint) ? POLLOUT : 0) |
                       (pyc_stream_wants_to_receive(endpoint) ? POLLIN : 0);
        pyc_link *link = endpoint->link;
        if (wanted == (POLLIN | POLLOUT) && link->arms_each_direction) {
            if (!link->methods->arm(link, POLLOUT, &table->events[count++]))
                return 0;
            wanted = POLLIN;
        }
        if (wanted && !link->methods->arm(link, wanted, &table->events[count++]))
            return 0;
    }
    return count;
}

bool pyc_endpoints_need_rearming(pyc_endpoint_table *table) {
    bool some_does = false;
    for (int32_t i = 0; i < table->active_count; i++)
        some_does |= pyc_link_needs_rearming(table->endpoints[table->active[i]].link);
    return some_does;
}
