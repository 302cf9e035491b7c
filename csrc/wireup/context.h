/* One process's end of a job: the peer table, the connections, and the service thread that makes
 * them and reads the control links. Wire-up knows nothing of what connections are for. Each belongs
 * to a scope, a number that the layers above choose, and they hear of it through their listeners.
 *
 * `lock` guards everything here that changes after the start, and the listeners' own state. The
 * service thread holds it except while it sleeps; nobody blocks while holding it. */
#ifndef PYC_WIREUP_CONTEXT_H
#define PYC_WIREUP_CONTEXT_H

#include "base/list.h"
#include "include/pyc10d.h"

#include <pthread.h>

/* The scope of what belongs to the process as a whole. Control links have the scope 0. */
#define PYC_PROCESS_SCOPE UINT64_MAX

typedef enum {
    PYC_CONTROL_OPENED,  /* the dialer has the verdict, so from now on it will not go unannounced */
    PYC_CONTROL_CLOSING, /* the end of the link that follows is no death */
    /* The rest are for the listeners of a scope. */
    PYC_CONTROL_NOTICE,
    PYC_CONTROL_QUERY, /* is answered even if the scope has no listener, and then with zeros */
    PYC_CONTROL_POLL,  /* a query that is repeated, and so may be dropped */
    PYC_CONTROL_ANSWER,
    PYC_CONTROL_KIND_COUNT,
} pyc_control_kind;

/* All messages have one size, so nothing is allocated by a length that a peer has chosen. */
typedef struct {
    uint32_t kind;
    uint32_t topic; /* the listeners' own; an answer has its query's */
    uint64_t scope;
    _Alignas(uint64_t) uint8_t body[PYC_NOTE_BYTES];
} pyc_control_message;

typedef struct pyc_listener pyc_listener;

/* All are called with the lock, and any may be NULL. */
typedef struct {
    /* A connection of the scope is ready to be claimed, or something else deserves a look. */
    void (*on_news)(pyc_listener *listener);
    /* A message of the scope. Fills in the body of any answer. False drops the link. */
    bool (*on_message)(pyc_listener *listener, int32_t peer, const pyc_control_message *message,
                       pyc_control_message *answer);
    void (*on_peer_gone)(pyc_listener *listener, int32_t peer, bool has_died);
    /* A control link was reset, and may have lost messages. */
    void (*on_reconnected)(pyc_listener *listener, int32_t peer);
    /* This process has run short of something, and cannot make its connections. */
    void (*on_failure)(pyc_listener *listener, const pyc_error *error);
    /* The time has come that some listener gave to pyc_context_set_timer. */
    void (*on_timer)(pyc_listener *listener);
} pyc_listener_methods;

struct pyc_listener {
    pyc_list node;
    const pyc_listener_methods *methods;
    uint64_t scope;
};

typedef struct pyc_connection pyc_connection;

typedef enum {
    PYC_DIAL_DUE,
    PYC_AWAITING_GREETING,
    PYC_AWAITING_VERDICT,
    PYC_AWAITING_REQUEST, /* accepted from anybody; it has no key yet */
    PYC_ESTABLISHED,
    PYC_CLAIMED, /* the entry stays so that the key is not used again */
    PYC_DOUBTED, /* it is claimed, but the peer has dialled for it again */
    PYC_ENDED,   /* the service thread frees it once no event can point to it */
    PYC_CONNECTION_STATE_COUNT,
} pyc_connection_state;

typedef struct {
    pyc_peer entry;
    pyc_connection *control; /* from when it is first wanted */
    char *outbox;            /* messages that the control link has not taken yet */
    size_t outbox_bytes;
    int64_t gone_ns;      /* when its control link ended or it refused a connection; else 0 */
    int dial_errno;       /* why the last attempt to connect failed */
    bool has_surely_gone; /* its own host has said so, and no firewall could have */
    int unanswered_polls;
    bool is_closing;
    bool was_reset;     /* its control link is being connected again */
    bool will_announce; /* an end of the control link without PYC_CONTROL_CLOSING is a death */
} pyc_remote;

typedef enum { PYC_UNIX_SOCKET, PYC_TCP_SOCKET, PYC_SOCKET_KIND_COUNT } pyc_socket_kind;

enum { PYC_MOST_ABANDONED_SCOPES = 64, PYC_CONNECTION_BUCKETS = 1024 };

struct pyc_context {
    uint64_t id;
    unsigned fork_generation;
    int listening_fds[PYC_SOCKET_KIND_COUNT];
    int32_t self, peer_count;
    bool has_room; /* peers may be added after the start */
    pyc_transport transport;
    int streams_per_link; /* that this process wants for large transfers to another host */
    /* A CPU quota is short, so a thread that polls takes time from the ranks that work. */
    _Atomic bool is_throttled;
    uint8_t key[PYC_KEY_BYTES];
    pthread_t thread;
    int epoll_fd, wake_fd;

    pthread_mutex_t lock;
    int references; /* the owner's, and one for each thing that is built on it */
    bool is_serving, is_closed;
    int64_t accept_again_ns; /* while out of descriptors; else 0 */
    pyc_remote *peers;
    pyc_list connections[PYC_CONNECTION_STATE_COUNT]; /* by state, the oldest first */
    pyc_connection *buckets[PYC_CONNECTION_BUCKETS];  /* those with a key, by its hash */
    int extra_stream_count;                           /* of those */
    int64_t timer_ns;                                 /* when `on_timer` is due; else 0 */
    pyc_list listeners;                               /* the oldest first */
    /* The latest scopes that this process could not set up, and the notice for whoever asks about
     * one. They are here because the cause is often a lack of memory. */
    uint64_t abandoned_scopes[PYC_MOST_ABANDONED_SCOPES], abandoned_count;
    pyc_control_message abandonment;
};

static inline void pyc_context_lock(pyc_context *context) {
    pthread_mutex_lock(&context->lock);
}

static inline void pyc_context_unlock(pyc_context *context) {
    pthread_mutex_unlock(&context->lock);
}

/* A table that was started with room has free places. Each is filled once, with the lock, and its
 * entry is constant from then on. */
static inline bool pyc_context_has_peer(const pyc_context *context, int32_t peer) {
    return !context->has_room || context->peers[peer].entry.id != 0;
}

static inline bool pyc_context_is_on_this_host(const pyc_context *context, int32_t peer) {
    return context->peers[peer].entry.host == context->peers[context->self].entry.host;
}

/* Whether the two may use Unix sockets and shared memory. */
static inline bool pyc_context_is_local(const pyc_context *context, int32_t peer) {
    return context->transport != PYC_TRANSPORT_TCP && pyc_context_is_on_this_host(context, peer);
}

/* This process is one of them. */
int32_t pyc_context_count_on_this_host(const pyc_context *context);

/* Without the lock. `pyc_context_init` sets up the lists and the lock. */
void pyc_context_init(pyc_context *context);
void pyc_context_retain(pyc_context *context);
void pyc_context_release(pyc_context *context);

/* With the lock, once the service thread runs. */
void pyc_context_set_peer(pyc_context *context, int32_t index, const pyc_peer *peer);

/* With the lock. An earlier time that has been set stays. */
void pyc_context_set_timer(pyc_context *context, int64_t due_ns);

/* These tell the listeners. With the lock. */
void pyc_context_report_news(pyc_context *context, uint64_t scope);
bool pyc_context_report_message(pyc_context *context, int32_t peer,
                                const pyc_control_message *message, pyc_control_message *answer);
void pyc_context_report_peer_gone(pyc_context *context, int32_t peer, bool has_died);
void pyc_context_report_reconnected(pyc_context *context, int32_t peer);
void pyc_context_report_timer(pyc_context *context);
/* For a system call that has just set errno. `action` completes "cannot ...". */
void pyc_context_report_errno(pyc_context *context, const char *action);

#endif
