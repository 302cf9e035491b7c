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

/* There is at most one connection for each of these. */
typedef struct {
    uint64_t scope;
    int32_t peer;
    pyc_channel channel;
} pyc_connection_key;

typedef enum {
    PYC_DIAL_DUE,
    PYC_AWAITING_GREETING,
    PYC_AWAITING_VERDICT,
    PYC_AWAITING_REQUEST, /* accepted from anybody; it has no key yet */
    PYC_ESTABLISHED,
    PYC_CLAIMED, /* the entry stays so that the key is not used again */
    PYC_ENDED,   /* the service thread frees it once no event can point to it */
} pyc_connection_state;

struct pyc_connection {
    pyc_connection *next;
    pyc_connection_state state;
    pyc_connection_key key;
    bool is_unix;
    bool is_persistent; /* a refused dial is repeated for as long as the peer has a control link */
    bool is_doubted;    /* the peer has dialled for it although it is claimed */
    int fd;
    int64_t due_ns;        /* when to dial, or to stop awaiting a request */
    size_t received_bytes; /* of the handshake's next part, or of `inbox` */
    pyc_handshake handshake;
    pyc_control_message *inbox; /* for a control link */
    char *spare_outbox;         /* room for one message, until its peer takes it over */
    bool has_failed_to_send;    /* which took the reset that a read would have seen */
    bool awaits_room;           /* epoll reports when it can be written */
};

/* Starts connecting, unless there is a connection or the peer has gone. */
pyc_connection *pyc_connection_want(pyc_context *context, pyc_connection_key key, bool is_unix);
void pyc_connection_want_control(pyc_context *context, int32_t peer);
/* The socket, which the caller then owns, or -1 if it is not parked; there is news when it is. */
int pyc_connection_claim(pyc_context *context, pyc_connection *connection);
/* Frees the key of a claimed connection for a new one. */
void pyc_connection_forget(pyc_context *context, pyc_connection_key key);
void pyc_connections_end_scope(pyc_context *context, uint64_t scope);

/* ---- For the rest of wire-up ---- */

pyc_connection *pyc_connection_add(pyc_context *context, pyc_connection initial);
pyc_connection *pyc_connection_find(pyc_context *context, pyc_connection_key key);
/* Whether the service thread's epoll reports it. */
bool pyc_connection_watch(const pyc_context *context, pyc_connection *connection);
void pyc_connection_unwatch(const pyc_context *context, const pyc_connection *connection);
void pyc_connection_close_socket(const pyc_context *context, pyc_connection *connection);
void pyc_connection_end(pyc_context *context, pyc_connection *connection);
void pyc_connections_free_ended(pyc_context *context);

#endif
