/* The service thread. It sleeps in epoll, and runs only to connect or to hear a control message. */
#include "base/clock.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/thread.h"
#include "wireup/connection.h"

#include <sys/epoll.h>

/* An event's pointer is a connection, or the field of the node that holds the descriptor. */
static int watch(pyc_context *node, int operation, int *fd, uint32_t events) {
    struct epoll_event event = {.events = events, .data.ptr = fd};
    return *fd < 0 ? 0 : epoll_ctl(node->epoll_fd, operation, *fd, &event);
}

static int watch_listeners(pyc_context *node, int operation, uint32_t events) {
    return watch(node, operation, &node->listeners[PYC_UNIX_LISTENER], events) |
           watch(node, operation, &node->listeners[PYC_TCP_LISTENER], events);
}

static void accept_from(pyc_context *node, pyc_listener listener) {
    pyc_connections_accept(node, listener);
    if (node->accept_again_ns)
        watch_listeners(node, EPOLL_CTL_MOD, 0);
}

static void handle(pyc_context *node, void *source) {
    if (source == &node->wake_fd)
        pyc_event_clear(node->wake_fd);
    else if (source == &node->listeners[PYC_UNIX_LISTENER])
        accept_from(node, PYC_UNIX_LISTENER);
    else if (source == &node->listeners[PYC_TCP_LISTENER])
        accept_from(node, PYC_TCP_LISTENER);
    else
        pyc_connection_serve(node, source);
}

/* Does what is due, and returns how long epoll may sleep. */
static int tend(pyc_context *node) {
    int64_t next_ns = pyc_connections_tend(node), now_ns = pyc_now_ns();
    if (node->accept_again_ns && node->accept_again_ns <= now_ns) {
        node->accept_again_ns = 0;
        watch_listeners(node, EPOLL_CTL_MOD, EPOLLIN);
    }
    if (node->accept_again_ns)
        next_ns = PYC_MIN(next_ns, node->accept_again_ns);
    return next_ns == INT64_MAX ? -1 : (int)(PYC_MAX(next_ns - now_ns, 0) / PYC_MS + 1);
}

static void *serve(void *argument) {
    pyc_context *node = argument;
    pyc_context_lock(node);
    while (node->is_serving) {
        struct epoll_event events[32];
        int timeout_ms = tend(node);
        pyc_context_unlock(node);
        int count = epoll_wait(node->epoll_fd, events, PYC_LENGTH(events), timeout_ms);
        pyc_context_lock(node);
        for (int i = 0; i < count; i++)
            handle(node, events[i].data.ptr);
    }
    pyc_context_unlock(node);
    return NULL;
}

pyc_status pyc_service_start(pyc_context *node) {
    node->epoll_fd = PYC_OPEN(epoll_create1(EPOLL_CLOEXEC));
    node->wake_fd = node->epoll_fd < 0 ? -1 : pyc_event_open();
    if (node->wake_fd < 0 || watch(node, EPOLL_CTL_ADD, &node->wake_fd, EPOLLIN) != 0 ||
        watch_listeners(node, EPOLL_CTL_ADD, EPOLLIN) != 0)
        return pyc_fail_errno("set up the service thread");

    node->is_serving = true;
    pyc_status status = pyc_thread_start("pyc10d service", serve, node, &node->thread);
    if (status != PYC_OK)
        node->is_serving = false;
    return status;
}

void pyc_service_stop(pyc_context *node) {
    pyc_context_lock(node);
    bool was_serving = node->is_serving;
    node->is_serving = false;
    if (was_serving)
        pyc_event_signal(node->wake_fd);
    pyc_context_unlock(node);
    if (was_serving)
        pthread_join(node->thread, NULL);
}
