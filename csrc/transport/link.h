/* A link is a non-blocking byte stream in both directions between two ranks. One thread at a time
 * uses it. */
#ifndef PYC_TRANSPORT_LINK_H
#define PYC_TRANSPORT_LINK_H

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>
#include <sys/uio.h>

/* Results of a transfer other than the number of bytes moved, which is 0 if it would block. */
enum {
    PYC_LINK_CLOSED = -1, /* by the peer, and all that it sent has been received */
    PYC_LINK_FAILED = -2, /* for a local reason, described in pyc_last_error() */
};

typedef struct pyc_link pyc_link;

typedef struct {
    /* The parts hold at least one byte. */
    ssize_t (*send)(pyc_link *link, const struct iovec *parts, int part_count);
    ssize_t (*receive)(pyc_link *link, const struct iovec *parts, int part_count);
    /* Says what to poll to learn that the link can move in one of the wanted directions (POLLIN,
     * POLLOUT), or returns false if it can now. */
    bool (*arm)(pyc_link *link, short wanted, struct pollfd *event);
    /* What was sent still arrives. Frees the link. */
    void (*close)(pyc_link *link);
} pyc_link_methods;

struct pyc_link {
    const pyc_link_methods *methods;
    /* A transfer has undone the latest `arm`, whose event may now never come. */
    bool is_disarmed;
    /* It has closed by an error of the network, so the peer may be alive and bytes may be lost. */
    bool was_reset;
};

/* For a thread that moves bytes while another may sleep on the link: true if it must wake that one,
 * to arm the link again. */
static inline bool pyc_link_needs_rearming(pyc_link *link) {
    bool was_disarmed = link && link->is_disarmed;
    if (was_disarmed)
        link->is_disarmed = false;
    return was_disarmed;
}

/* Each takes over a connected socket, and closes it if it has to return NULL for lack of memory. */
pyc_link *pyc_tcp_link_open(int fd);
/* `fd` is a Unix socket. `ring_bytes`, a power of two, is equal at both ends. */
pyc_link *pyc_shm_link_open(int fd, size_t ring_bytes);

#endif
