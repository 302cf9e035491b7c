/* One process's end of a job: the peer table, the connections, and the service thread that makes
 * them and listens to the control links. That thread never enters Python.
 *
 * `lock` guards everything here that changes after the start, and the health of every group. The
 * service thread holds it except while it sleeps; nobody blocks while holding it. */
#ifndef PYC_ENGINE_NODE_H
#define PYC_ENGINE_NODE_H

#include "fault/message.h"

#include <pthread.h>

typedef struct pyc_connection pyc_connection;

typedef struct {
    pyc_peer entry;
    pyc_connection *control; /* from when it is first wanted */
    char *outbox;            /* messages that the control link has not taken yet */
    size_t outbox_bytes;
    int64_t gone_ns;      /* when its control link ended or it refused a connection; else 0 */
    int dial_errno;       /* why the last attempt to connect failed */
    bool has_surely_gone; /* its own host has said so, and no firewall could have */
    int unanswered_probes;
    bool is_closing;
    bool doubts_parcel_link; /* it has dialled for one while the courier has one */
    bool was_reset;          /* its control link is being connected again */
    bool will_announce;      /* an end of the control link without PYC_MESSAGE_CLOSING is a death */
} pyc_remote;

typedef enum { PYC_UNIX_LISTENER, PYC_TCP_LISTENER, PYC_LISTENER_COUNT } pyc_listener;

struct pyc_context {
    uint64_t id;
    unsigned fork_generation;
    int listeners[PYC_LISTENER_COUNT];
    int32_t self, peer_count;
    pyc_transport transport;
    uint8_t key[PYC_KEY_BYTES];
    pthread_t thread;
    int epoll_fd, wake_fd;

    pthread_mutex_t lock;
    int references; /* the owner's and one a group */
    bool is_serving, is_closed;
    int64_t accept_again_ns; /* while out of descriptors; else 0 */
    pyc_remote *peers;
    pyc_connection *connections;
    pyc_group *groups;
    /* For the courier: raised, and signalled, when a connection is parked or a peer has gone. */
    _Atomic uint64_t news;
    int news_fd;
};

static inline void pyc_context_lock(pyc_context *node) {
    pthread_mutex_lock(&node->lock);
}

static inline void pyc_context_unlock(pyc_context *node) {
    pthread_mutex_unlock(&node->lock);
}

/* Whether the two may use Unix sockets and shared memory. */
static inline bool pyc_context_is_local(const pyc_context *node, int32_t peer) {
    return node->transport != PYC_TRANSPORT_TCP &&
           node->peers[peer].entry.host == node->peers[node->self].entry.host;
}

/* Drops a reference. Without the lock. */
void pyc_context_release(pyc_context *node);

/* The service thread, in service.c. Without the lock. */
pyc_status pyc_service_start(pyc_context *node);
void pyc_service_stop(pyc_context *node);

#endif
