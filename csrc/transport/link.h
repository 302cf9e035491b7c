/* A link is a non-blocking byte stream in both directions between two ranks. One thread at a time
 * uses it. */
#ifndef PYC_TRANSPORT_LINK_H
#define PYC_TRANSPORT_LINK_H

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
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
    /* Its two directions may wait on different descriptors, so `arm` takes one at a time. */
    bool arms_each_direction;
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
/* `fd` is a Unix socket. Both ends have `memory_fd`, which starts out empty and is taken over too,
 * and the same `ring_bytes`, a power of two. One of them `is_first`. */
pyc_link *pyc_shm_link_open(int fd, int memory_fd, size_t ring_bytes, bool is_first);

enum { PYC_MOST_STREAMS = 16 };

/* How a striped link asks its owner for more streams. It does so once, after a large send. */
typedef struct {
    void (*ask)(void *owner, int32_t rank);
    void *owner;
    int32_t rank;
} pyc_stream_source;

/* A link over one TCP connection at first, its stream 0. */
pyc_link *pyc_striped_link_open(int fd, pyc_stream_source source);
/* Takes over the socket, which the other end adds under the same number. False without memory. */
bool pyc_striped_link_add(pyc_link *link, int stream, int fd);

#endif
