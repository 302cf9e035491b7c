/* Connections are made on first use, by either end, and authenticated by the service thread. A
 * control link stays with that thread; any other is parked until a group claims its socket.
 * Everything here is called with the node's lock. */
#ifndef PYC_ENGINE_CONNECTION_H
#define PYC_ENGINE_CONNECTION_H

#include "transport/handshake.h"
#include "wireup/context.h"

typedef enum {
    PYC_CHANNEL_CONTROL, /* one for two processes; its group id is 0 */
    PYC_CHANNEL_SEGMENT, /* passes a new group's shared memory */
    PYC_CHANNEL_SETUP,   /* lets a new group agree on its transport */
    PYC_CHANNEL_COLLECTIVES,
    PYC_CHANNEL_MAIL,
    PYC_CHANNEL_LIFELINE,
    PYC_CHANNEL_PARCELS,
    PYC_CHANNEL_ARRAYS, /* passes the memory of shared arrays */
    PYC_CHANNEL_COUNT,
} pyc_channel;

/* There is at most one connection for each of these. */
typedef struct {
    uint64_t group_id;
    int32_t peer;
    pyc_channel channel;
} pyc_route;

typedef enum {
    PYC_DIAL_DUE,
    PYC_AWAITING_GREETING,
    PYC_AWAITING_VERDICT,
    PYC_AWAITING_REQUEST, /* accepted from anybody; it has no route yet */
    PYC_ESTABLISHED,
    PYC_CLAIMED, /* its socket is a group's; the entry stays so that the route is not used again */
    PYC_ENDED,   /* the service thread frees it once no event can point to it */
} pyc_connection_state;

struct pyc_connection {
    pyc_connection *next;
    pyc_connection_state state;
    pyc_route route;
    bool is_unix;
    int fd;
    int64_t due_ns;        /* when to dial, or to stop awaiting a request */
    size_t received_bytes; /* of the handshake's next part, or of `inbox` */
    pyc_handshake handshake;
    pyc_message *inbox;      /* an open control link's */
    bool has_failed_to_send; /* which took the reset that a read would have seen */
    bool awaits_room;        /* epoll reports when it can be written */
};

/* The route's socket, which the caller then owns, or -1 if the route is not open yet; the group is
 * woken when it is. */
int pyc_connection_claim(pyc_context *node, pyc_route route, bool is_unix);
/* Starts connecting the route, and leaves it parked. */
void pyc_connection_want(pyc_context *node, pyc_route route, bool is_unix);
/* Connects a claimed TCP route again, after a reset. */
void pyc_connection_replace(pyc_context *node, pyc_route route);
/* The socket of any parked route of that group and channel to a peer whose rank is not negative. */
int pyc_connection_claim_any(pyc_context *node, uint64_t group_id, pyc_channel channel,
                             const int32_t *rank_of_peer, int32_t *peer);
/* Starts connecting the control link, unless there is one or the peer has gone. */
void pyc_connection_want_control(pyc_context *node, int32_t peer);
void pyc_connections_forget_group(pyc_context *node, uint64_t group_id);
void pyc_connections_close_all(pyc_context *node);

/* For the service thread. */
void pyc_connections_accept(pyc_context *node, pyc_listener listener);
void pyc_connection_serve(pyc_context *node, pyc_connection *connection);
/* Dials, expires and frees what is due. Returns when to call again, or INT64_MAX. */
int64_t pyc_connections_tend(pyc_context *node);

/* For control.c. */
void pyc_connection_end(pyc_context *node, pyc_connection *connection);

#endif
