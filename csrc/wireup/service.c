#include "wireup/service.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/thread.h"
#include "wireup/control.h"
#include "wireup/establish.h"
#include "wireup/lifeline.h"

#include <sys/epoll.h>

/* An event's pointer is a connection, or the field of the context that holds the descriptor. */
static int watch(pyc_context *context, int operation, int *fd, uint32_t events) {
    struct epoll_event event = {.events = events, .data.ptr = fd};
    return *fd < 0 ? 0 : epoll_ctl(context->epoll_fd, operation, *fd, &event);
}

static int watch_listeners(pyc_context *context, int operation, uint32_t events) {
    return watch(context, operation, &context->listening_fds[PYC_UNIX_SOCKET], events) |
           watch(context, operation, &context->listening_fds[PYC_TCP_SOCKET], events);
}

static void accept_from(pyc_context *context, pyc_socket_kind kind) {
    pyc_establish_accept(context, kind);
    if (context->accept_again_ns)
        watch_listeners(context, EPOLL_CTL_MOD, 0);
}

static bool is_open_control_link(const pyc_connection *connection) {
    return connection->state == PYC_ESTABLISHED && connection->key.channel == PYC_CHANNEL_CONTROL;
}

static void handle(pyc_context *context, void *source) {
    if (source == &context->wake_fd)
        pyc_event_clear(context->wake_fd);
    else if (source == &context->listening_fds[PYC_UNIX_SOCKET])
        accept_from(context, PYC_UNIX_SOCKET);
    else if (source == &context->listening_fds[PYC_TCP_SOCKET])
        accept_from(context, PYC_TCP_SOCKET);
    else if (is_open_control_link(source))
        pyc_control_serve(context, source);
    else
        pyc_establish_serve(context, source);
}

/* Does what is due, and returns how long epoll may sleep. */
static int tend(pyc_context *context) {
    if (context->timer_ns && context->timer_ns <= pyc_now_ns())
        pyc_context_report_timer(context);
    int64_t next_ns = pyc_establish_tend(context), now_ns = pyc_now_ns();
    pyc_connections_free_ended(context);
    if (context->accept_again_ns && context->accept_again_ns <= now_ns) {
        context->accept_again_ns = 0;
        watch_listeners(context, EPOLL_CTL_MOD, EPOLLIN);
    }
    if (context->accept_again_ns)
        next_ns = PYC_MIN(next_ns, context->accept_again_ns);
    if (context->timer_ns)
        next_ns = PYC_MIN(next_ns, context->timer_ns);
    return next_ns == INT64_MAX ? -1 : (int)(PYC_MAX(next_ns - now_ns, 0) / PYC_MS + 1);
}

static void *serve(void *argument) {
    pyc_context *context = argument;
    pyc_context_lock(context);
    while (context->is_serving) {
        struct epoll_event events[32];
        int timeout_ms = tend(context);
        pyc_context_unlock(context);
        int count = epoll_wait(context->epoll_fd, events, PYC_LENGTH(events), timeout_ms);
        pyc_context_lock(context);
        for (int i = 0; i < count; i++)
            handle(context, events[i].data.ptr);
    }
    pyc_context_unlock(context);
    return NULL;
}

pyc_status pyc_service_start(pyc_context *context) {
    context->epoll_fd = PYC_OPEN(epoll_create1(EPOLL_CLOEXEC));
    context->wake_fd = context->epoll_fd < 0 ? -1 : pyc_event_open();
    if (context->wake_fd < 0 || watch(context, EPOLL_CTL_ADD, &context->wake_fd, EPOLLIN) != 0 ||
        watch_listeners(context, EPOLL_CTL_ADD, EPOLLIN) != 0)
        return pyc_fail_errno("set up the service thread");

    context->is_serving = true;
    pyc_status status = pyc_thread_start("pyc10d service", serve, context, &context->thread);
    if (status != PYC_OK)
        context->is_serving = false;
    return status;
}

void pyc_service_stop(pyc_context *context) {
    pyc_context_lock(context);
    bool was_serving = context->is_serving;
    context->is_serving = false;
    if (was_serving)
        pyc_event_signal(context->wake_fd);
    pyc_context_unlock(context);
    if (was_serving)
        pthread_join(context->thread, NULL);

    pyc_context_lock(context);
    pyc_lifelines_announce_closing(context);
    for (int state = 0; state < PYC_ENDED; state++) {
        PYC_LIST_FOR_EACH (node, &context->connections[state]) {
            if (is_open_control_link(pyc_connection_at(node)))
                pyc_control_announce_closing(context, pyc_connection_at(node));
            pyc_connection_end(context, pyc_connection_at(node));
        }
    }
    pyc_connections_free_ended(context);
    for (int kind = 0; kind < PYC_SOCKET_KIND_COUNT; kind++)
        pyc_descriptor_close(&context->listening_fds[kind]);
    pyc_descriptor_close(&context->epoll_fd);
    pyc_descriptor_close(&context->wake_fd);
    context->is_closed = true;
    pyc_context_unlock(context);
}
