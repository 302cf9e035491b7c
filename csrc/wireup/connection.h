/* The table of connections. They are made on first use, by either end. A control link stays with
 * the service thread; any other is parked until its socket is claimed. All with the context's lock.
 */
#ifndef PYC_WIREUP_CONNECTION_H
#define PYC_WIREUP_CONNECTION_H

#include "transport/handshake.h"
#include "wireup/context.h"

typedef enum {
    PYC_CHANNEL_CONTROL,
    PYC_CHANNEL_SEGMENT,       /* passes shared memory */
    PYC_CHANNEL_SHARED_ARRAYS, /* likewise */
    PYC_CHANNEL_SETUP,         /* lets ranks agree on their transport */
    PYC_CHANNEL_COLLECTIVES,
    PYC_CHANNEL_P2P,
    PYC_CHANNEL_LIFELINE,
    PYC_CHANNEL_ACTIVE_MESSAGES,
    PYC_CHANNEL_COUNT,
} pyc_channel;

/* Whether its links between hosts may have extra streams. Not so those of active messages, which
 * are made anew after a reset, and could then meet a stream of the link before. */
static inline bool pyc_channel_is_striped(pyc_channel channel) {
    return channel == PYC_CHANNEL_COLLECTIVES || channel == PYC_CHANNEL_P2P;
}

/* There is at most one connection for each of these. */
typedef struct {
    uint64_t scope;
    int32_t peer;
    pyc_channel channel;
    uint16_t stream; /* 0, but for the extra streams of a link between hosts */
} pyc_connection_key;

struct pyc_connection {
    pyc_list node; /* of those in its state */
    pyc_connection *next_in_bucket;
    pyc_connection_state state;
    pyc_connection_key key;
    bool is_unix;
    bool is_persistent; /* a refused dial is repeated for as long as the peer has a control link */
    int fd;
    int memory_fd;  /* for the rings of a link within the host, until that takes it; else -1 */
    int64_t due_ns; /* when to dial, or to stop awaiting a request */
    size_t received_bytes; /* of the handshake's next part, or of `inbox` */
    pyc_handshake handshake;
    pyc_control_message *inbox; /* for a control link */
    char *spare_outbox;         /* room for one message, until its peer takes it over */
    bool has_failed_to_send;    /* which took the reset that a read would have seen */
    bool awaits_room;           /* epoll reports when it can be written */
};

static inline pyc_connection *pyc_connection_at(pyc_list *node) {
    return PYC_CONTAINER_OF(node, pyc_connection, node);
}

/* Starts connecting, unless there is a connection or the peer has gone. An extra stream is made
 * only if both ends can spare a descriptor, and nobody is told if they cannot. */
pyc_connection *pyc_connection_want(pyc_context *context, pyc_connection_key key, bool is_unix);
void pyc_connection_want_control(pyc_context *context, int32_t peer);
/* The socket, which the caller then owns, or -1 if it is not parked; there is news when it is. */
int pyc_connection_claim(pyc_context *context, pyc_connection *connection);
/* Frees the key of a claimed connection for a new one. */
void pyc_connection_forget(pyc_context *context, pyc_connection_key key);
void pyc_connection_set_state(pyc_context *context, pyc_connection *connection,
                              pyc_connection_state state);
void pyc_connections_end_scope(pyc_context *context, uint64_t scope);

/* ---- For the rest of wire-up ---- */

/* It has no key yet. Without memory, the listeners are told. */
pyc_connection *pyc_connection_add(pyc_context *context, pyc_connection_state state, bool is_unix,
                                   int fd);
/* Allocates what a connection on that channel needs, or tells the listeners. This comes before the
 * verdict, since the peer would take the end of an established control link for a death. */
bool pyc_connection_equip(pyc_context *context, pyc_connection *connection, pyc_channel channel);
void pyc_connection_set_key(pyc_context *context, pyc_connection *connection,
                            pyc_connection_key key);
bool pyc_connections_allow_extra_stream(const pyc_context *context);
/* Whatever its condition. */
pyc_connection *pyc_connection_look_up(const pyc_context *context, pyc_connection_key key);
pyc_connection *pyc_connection_find(pyc_context *context, pyc_connection_key key);
/* Whether the service thread's epoll reports it. */
bool pyc_connection_watch(const pyc_context *context, pyc_connection *connection);
void pyc_connection_unwatch(const pyc_context *context, const pyc_connection *connection);
void pyc_connection_close_socket(const pyc_context *context, pyc_connection *connection);
void pyc_connection_end(pyc_context *context, pyc_connection *connection);
void pyc_connections_free_ended(pyc_context *context);

#endif
