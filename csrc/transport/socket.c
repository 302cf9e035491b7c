#include "transport/socket.h"

#include "base/descriptor.h"

#include <errno.h>
#include <inttypes.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

enum { SOCKET_FLAGS = SOCK_CLOEXEC | SOCK_NONBLOCK };
/* Gateways and firewalls forget a connection that has been idle for a few minutes. The kernel ends
 * one only after an hour without an answer: before that, the calls' own timeouts decide. */
enum { KEEPALIVE_IDLE_S = 60, KEEPALIVE_INTERVAL_S = 30, KEEPALIVE_PROBES = 120 };

pyc_address pyc_unix_address(uint64_t context_id) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    int length =
        snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "pyc10d/%016" PRIx64, context_id);
    pyc_address address = {.bytes =
                               (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length)};
    memcpy(&address.storage, &name, sizeof name);
    return address;
}

bool pyc_tcp_address(const char *ip, uint16_t port, pyc_address *address) {
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,
                             .ai_socktype = SOCK_STREAM};
    struct addrinfo *found;
    if (getaddrinfo(ip, service, &hints, &found) != 0)
        return false;
    *address = (pyc_address){.bytes = found->ai_addrlen};
    memcpy(&address->storage, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return true;
}

static void set(int fd, int level, int option, int value) {
    setsockopt(fd, level, option, &value, sizeof value);
}

/* Accepted sockets inherit the options from their listener. */
static int open_socket(const pyc_address *address) {
    int fd = PYC_OPEN(socket(address->storage.ss_family, SOCK_STREAM | SOCKET_FLAGS, 0));
    if (fd >= 0 && address->storage.ss_family != AF_UNIX) {
        set(fd, IPPROTO_TCP, TCP_NODELAY, true);
        set(fd, SOL_SOCKET, SO_REUSEADDR, true);
        set(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_S);
        set(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_S);
        set(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
        set(fd, SOL_SOCKET, SO_KEEPALIVE, true);
    }
    return fd;
}

int pyc_socket_listen(const pyc_address *address) {
    int fd = open_socket(address);
    if (fd >= 0 && (bind(fd, (const struct sockaddr *)&address->storage, address->bytes) != 0 ||
                    listen(fd, SOMAXCONN) != 0))
        pyc_descriptor_close(&fd);
    return fd;
}

uint16_t pyc_socket_port(int fd) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } name = {.v6 = {0}};
    socklen_t bytes = sizeof name;
    getsockname(fd, &name.any, &bytes);
    return ntohs(name.any.sa_family == AF_INET ? name.v4.sin_port : name.v6.sin6_port);
}

void pyc_socket_unpace_if_local(int fd) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } own = {.v6 = {0}}, other = {.v6 = {0}};
    if (getsockname(fd, &own.any, &(socklen_t){sizeof own}) != 0 ||
        getpeername(fd, &other.any, &(socklen_t){sizeof other}) != 0)
        return;
    own.v4.sin_port = other.v4.sin_port = 0; /* at the same place in both families */
    if (memcmp(&own, &other, sizeof own) == 0)
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
}

int pyc_socket_accept(int listener) {
    return PYC_OPEN(accept4(listener, NULL, NULL, SOCKET_FLAGS));
}

int pyc_socket_dial(const pyc_address *address) {
    int fd = open_socket(address);
    if (fd >= 0 && connect(fd, (const struct sockaddr *)&address->storage, address->bytes) != 0 &&
        errno != EINPROGRESS)
        pyc_descriptor_close(&fd);
    return fd;
}

bool pyc_socket_peer_is_this_user(int fd) {
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0 && peer.uid == geteuid();
}

typedef struct {
    struct iovec part;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
} fd_message;

static struct msghdr message_in(fd_message *storage) {
    return (struct msghdr){.msg_iov = &storage->part,
                           .msg_iovlen = 1,
                           .msg_control = storage->control,
                           .msg_controllen = CMSG_LEN(sizeof(int))};
}

ssize_t pyc_socket_send_with(int fd, const void *data, size_t bytes, int passed_fd) {
    fd_message storage = {.part = {(void *)data, bytes}};
    struct msghdr message = message_in(&storage);
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof passed_fd);
    memcpy(CMSG_DATA(header), &passed_fd, sizeof passed_fd);
    if (passed_fd < 0)
        message.msg_controllen = 0;
    return sendmsg(fd, &message, MSG_NOSIGNAL);
}

ssize_t pyc_socket_receive_with(int fd, void *data, size_t bytes, int *passed_fd) {
    fd_message storage = {.part = {data, bytes}};
    struct msghdr message = message_in(&storage);
    int received_fd = -1;
    pyc_descriptor_begin_open();
    ssize_t result = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
    struct cmsghdr *header = result > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    if (header && header->cmsg_type == SCM_RIGHTS)
        memcpy(&received_fd, CMSG_DATA(header), sizeof received_fd);
    else if (result > 0 && message.msg_flags & MSG_CTRUNC)
        errno = EMFILE;
    *passed_fd = pyc_descriptor_end_open(received_fd);
    return result;
}

bool pyc_socket_would_block(ssize_t result) {
    return result < 0 && (errno == EAGAIN || errno == EINTR);
}

bool pyc_socket_is_shortage(int error_number) {
    return error_number == EMFILE || error_number == ENFILE || error_number == ENOMEM ||
           error_number == ENOBUFS;
}

bool pyc_socket_failed_locally(ssize_t result) {
    return result < 0 && (pyc_socket_is_shortage(errno) || errno == EFAULT || errno == EINVAL ||
                          errno == EBADF || errno == ENOTSOCK || errno == EMSGSIZE);
}
