/* A link over a stream socket. */
#include "base/descriptor.h"
#include "base/error.h"
#include "base/tuning.h"
#include "transport/link.h"
#include "transport/socket.h"

#include <errno.h>
#include <stdlib.h>

typedef struct {
    pyc_link base;
    int fd;
    bool was_empty;
} tcp_link;

static ssize_t outcome(pyc_link *link, ssize_t result) {
    if (result > 0 || pyc_socket_would_block(result))
        return PYC_MAX(result, 0);
    if (pyc_socket_failed_locally(result)) {
        pyc_fail_errno("use a socket");
        return PYC_LINK_FAILED;
    }
    /* Only one call on a socket sees its error, and EPIPE follows an orderly close. */
    link->was_reset |= result < 0 && errno != EPIPE;
    return PYC_LINK_CLOSED;
}

/* The kernel handles no acknowledgement during a send, so a long one stalls its own stream. */
static ssize_t send_parts(pyc_link *base, const struct iovec *parts, int part_count) {
    struct iovec first_parts[64];
    struct msghdr message = {.msg_iov = first_parts};
    size_t most_parts = PYC_MIN((size_t)part_count, PYC_LENGTH(first_parts));
    for (size_t room = PYC_LONGEST_SEND_BYTES; room && message.msg_iovlen < most_parts;) {
        struct iovec part = parts[message.msg_iovlen];
        room -= part.iov_len = PYC_MIN(part.iov_len, room);
        first_parts[message.msg_iovlen++] = part;
    }
    return outcome(base, sendmsg(((tcp_link *)base)->fd, &message, MSG_NOSIGNAL));
}

/* A read locks the socket even if it finds nothing, which holds up a stream that is coming in. */
static ssize_t receive_parts(pyc_link *base, const struct iovec *parts, int part_count) {
    tcp_link *link = (tcp_link *)base;
    bool is_stream = PYC_MAX(parts[0].iov_len, parts[part_count - 1].iov_len) > PYC_CHUNK_BYTES;
    if (is_stream && link->was_empty &&
        poll(&(struct pollfd){.fd = link->fd, .events = POLLIN}, 1, 0) == 0)
        return 0;
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = (size_t)part_count};
    ssize_t moved = outcome(base, recvmsg(link->fd, &message, 0));
    link->was_empty = moved == 0;
    return moved;
}

static bool arm(pyc_link *base, short wanted, struct pollfd *event) {
    *event = (struct pollfd){.fd = ((tcp_link *)base)->fd, .events = wanted};
    return true;
}

/* The kernel goes on sending after a close, unless bytes lie unread. */
static void close_link(pyc_link *base) {
    enum { MOST_READS = 256 };
    char unread[65536];
    for (int i = 0; i < MOST_READS && recv(((tcp_link *)base)->fd, unread, sizeof unread, 0) > 0;
         i++) {
    }
    pyc_descriptor_close(&((tcp_link *)base)->fd);
    free(base);
}

pyc_link *pyc_tcp_link_open(int fd) {
    static const pyc_link_methods methods = {send_parts, receive_parts, arm, close_link};
    tcp_link *link = malloc(sizeof *link);
    if (!link) {
        pyc_descriptor_close(&fd);
        return NULL;
    }
    pyc_socket_unpace_if_local(fd);
    *link = (tcp_link){.base.methods = &methods, .fd = fd};
    return &link->base;
}
