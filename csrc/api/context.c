/* A context's life, from its sockets to its peer table. */
#include "base/descriptor.h"
#include "base/error.h"
#include "base/settings.h"
#include "base/wait.h"
#include "include/pyc10d_binding.h"
#include "transport/addresses.h"
#include "transport/link.h"
#include "transport/single_copy.h"
#include "transport/socket.h"
#include "wireup/lifeline.h"
#include "wireup/service.h"

#include <stdlib.h>
#include <string.h>

enum { DEFAULT_STREAMS = 4 };

pyc_status pyc_context_create(pyc_context **result) {
    PYC_TRY(pyc_single_copy_configure());
    PYC_TRY(pyc_wait_configure());
    int streams = DEFAULT_STREAMS;
    PYC_TRY(pyc_setting_number("PYC10D_TCP_STREAMS", 1, PYC_MOST_STREAMS, &streams));
    pyc_context *context = malloc(sizeof *context);
    if (!context)
        return pyc_fail_errno("allocate a context");
    *context = (pyc_context){.listening_fds = {-1, -1},
                             .epoll_fd = -1,
                             .wake_fd = -1,
                             .streams_per_link = streams,
                             .references = 1};
    pyc_random_bytes(&context->id, sizeof context->id);
    pyc_address address = pyc_unix_address(context->id);
    context->listening_fds[PYC_UNIX_SOCKET] = pyc_socket_listen(&address);
    if (context->listening_fds[PYC_UNIX_SOCKET] < 0) {
        pyc_status status = pyc_fail_errno("listen on a Unix socket");
        free(context);
        return status;
    }
    context->fork_generation = pyc_fork_generation;
    pyc_context_init(context);
    *result = context;
    return PYC_OK;
}

uint64_t pyc_context_id(const pyc_context *context) {
    return context->id;
}

bool pyc_context_is_near(uint64_t id) {
    return pyc_peer_listens_here(id);
}

pyc_status pyc_context_listen(pyc_context *context, const char *ip, uint16_t first_port,
                              uint16_t last_port, uint16_t *port) {
    int *listener = &context->listening_fds[PYC_TCP_SOCKET];
    if (*listener >= 0 || context->peers)
        return pyc_fail(PYC_ERROR_STATE, "a context listens once, before it is started");
    PYC_TRY(pyc_listen_in_range(ip, first_port, last_port, listener));
    *port = pyc_socket_port(*listener);
    return PYC_OK;
}

/* Without `indices`, the peers fill the table in their order. */
static pyc_status start(pyc_context *context, const pyc_peer *peers, const int32_t *indices,
                        int32_t count, int32_t capacity, int32_t self, pyc_transport transport,
                        const uint8_t *key) {
    if (context->peers || context->is_closed)
        return pyc_fail(PYC_ERROR_STATE, "a context is started only once");
    bool lists_self = false;
    for (int32_t i = 0; i < count; i++) {
        int32_t index = indices ? indices[i] : i;
        if (index < 0 || index >= capacity)
            return pyc_fail(PYC_ERROR_VALUE, "the peer table has no entry %d", index);
        lists_self |= index == self && peers[i].id == context->id;
    }
    if (!lists_self)
        return pyc_fail(PYC_ERROR_VALUE, "entry %d of the peer table is not this context's", self);
    context->peers = calloc((size_t)capacity, sizeof *context->peers);
    if (!context->peers)
        return pyc_fail_errno("allocate the peer table");
    for (int32_t i = 0; i < count; i++)
        pyc_context_set_peer(context, indices ? indices[i] : i, &peers[i]);
    context->peer_count = capacity;
    context->has_room = count < capacity;
    context->self = self;
    context->transport = transport;
    memcpy(context->key, key, sizeof context->key);
    return capacity > 1 ? pyc_service_start(context) : PYC_OK;
}

pyc_status pyc_context_start(pyc_context *context, const pyc_peer *peers, int32_t peer_count,
                             int32_t self, pyc_transport transport, const uint8_t *key) {
    return start(context, peers, NULL, peer_count, peer_count, self, transport, key);
}

pyc_status pyc_context_start_with_room(pyc_context *context, const pyc_peer *peers,
                                       const int32_t *indices, int32_t count, int32_t capacity,
                                       int32_t self, pyc_transport transport, const uint8_t *key) {
    return start(context, peers, indices, count, capacity, self, transport, key);
}

void pyc_context_note_throttling(pyc_context *context) {
    context->is_throttled = true;
}

void pyc_context_close(pyc_context *context) {
    if (context->fork_generation == pyc_fork_generation)
        pyc_service_stop(context);
}

void pyc_context_free(pyc_context *context) {
    /* A forked child leaves the memory alone: the lock may have been held at the fork. */
    if (!context || context->fork_generation != pyc_fork_generation)
        return;
    pyc_context_close(context);
    pyc_context_release(context);
}
