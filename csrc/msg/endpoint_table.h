/* A protocol's endpoints, one per rank of its team, on a channel of their own. They connect on
 * first use. With the lock of the table's worker, and without the context's. */
#ifndef PYC_MSG_ENDPOINT_TABLE_H
#define PYC_MSG_ENDPOINT_TABLE_H

#include "msg/stream.h"
#include "msg/team.h"
#include "wireup/connection.h"

#include <stdatomic.h>

typedef struct {
    pyc_listener listener;
    const pyc_team *team;
    pyc_channel channel;
    size_t ring_bytes;
    pyc_endpoint *endpoints; /* by rank; NULL unless the table is open */
    int32_t *active;         /* the ranks whose endpoints have been used */
    int32_t active_count;
    bool has_sockets;      /* some link is not in shared memory */
    struct pollfd *events; /* of the thread that sleeps on the links */
    /* Both are also the service thread's, which raises the first before it signals the second. */
    _Atomic bool has_news;
    int wake_fd;
} pyc_endpoint_table;

pyc_status pyc_endpoints_open(pyc_endpoint_table *table, const pyc_team *team, pyc_channel channel,
                              size_t ring_bytes);
/* Closes the links, and goes on with another channel. */
void pyc_endpoints_switch(pyc_endpoint_table *table, pyc_channel channel);
/* No thread sleeps on the links. Does nothing to a table that is zeroed or closed. */
void pyc_endpoints_close(pyc_endpoint_table *table);
/* For the rings of a group, of which a rank may use one for every other on its host. */
size_t pyc_endpoints_ring_bytes(const pyc_team *team);

/* Sees to it that the rank's loss is noticed. Either end may dial, and the other need not. */
void pyc_endpoints_activate(pyc_endpoint_table *table, int32_t rank, bool dials);
void pyc_endpoints_close_link(pyc_endpoint_table *table, int32_t rank);
/* Dials again for a link that was reset, and has been closed. */
void pyc_endpoints_reconnect(pyc_endpoint_table *table, int32_t rank);

/* Whether a connection has been parked, or a peer has gone, since the last claim. */
static inline bool pyc_endpoints_have_news(const pyc_endpoint_table *table) {
    return atomic_load_explicit(&table->has_news, memory_order_relaxed);
}

/* Turns the parked connections into links. If that fails, the endpoint is closed and has none. */
pyc_status pyc_endpoints_claim(pyc_endpoint_table *table);

/* Fills in `events`, the first for `wake_fd`, and returns their number; or 0 if a link can move
 * now. There is room for one more. */
size_t pyc_endpoints_arm(pyc_endpoint_table *table);
/* Whether a thread that sleeps on those events may now miss one. */
bool pyc_endpoints_need_rearming(pyc_endpoint_table *table);

#endif
