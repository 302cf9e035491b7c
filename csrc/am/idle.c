/* Leaves idle peers to epoll, so that a step makes one system call for all of them. */
#include "am/am.h"

#include <sys/epoll.h>

/* Pausing and resuming cost a few system calls, and reading this many links costs no more. */
enum { MOST_ALWAYS_READ = 4 };
#define IDLE_NS (10 * PYC_MS)

void pyc_am_pause_if_idle(pyc_am *am, int32_t rank) {
    pyc_worker *worker = &am->worker;
    pyc_endpoint *endpoint = &worker->table.endpoints[rank];
    struct pollfd armed;
    if (worker->table.active_count <= MOST_ALWAYS_READ ||
        worker->moved_ns - am->peers[rank].used_ns < IDLE_NS || !endpoint->link)
        return;
    if (!endpoint->link->methods->arm(endpoint->link, POLLIN, &armed)) {
        pyc_worker_wake_poller(worker); /* arming may have taken its wake-up */
        return;
    }
    if (am->idle_epoll_fd < 0)
        am->idle_epoll_fd = PYC_OPEN(epoll_create1(EPOLL_CLOEXEC));
    worker->need.has_socket = am->idle_epoll_fd >= 0;
    worker->need.socket_fd = am->idle_epoll_fd;
    /* The socket stays in the set when its peer is resumed, for a thread that sleeps on the set. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLONESHOT, .data.u32 = (uint32_t)rank};
    endpoint->is_paused = epoll_ctl(am->idle_epoll_fd, EPOLL_CTL_MOD, armed.fd, &event) == 0 ||
                          epoll_ctl(am->idle_epoll_fd, EPOLL_CTL_ADD, armed.fd, &event) == 0;
    am->peers[rank].used_ns = worker->moved_ns; /* after a shortage, not again at once */
}

bool pyc_am_resume_ready(pyc_am *am) {
    if (am->idle_epoll_fd < 0)
        return false;
    struct epoll_event events[32];
    int count = epoll_wait(am->idle_epoll_fd, events, PYC_LENGTH(events), 0);
    for (int i = 0; i < count; i++)
        pyc_am_resume(am, (int32_t)events[i].data.u32);
    return count > 0;
}
