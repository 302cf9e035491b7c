/* A link over two rings of shared memory. Each end makes the ring that it writes, on its first
 * send, and passes it over the Unix socket. After that the socket only wakes a sleeping peer, and
 * its closing says that the peer has gone. */
#include "base/descriptor.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/tuning.h"
#include "reduce/copy.h"
#include "transport/link.h"
#include "transport/socket.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

typedef enum { RECEIVING, SENDING } ring_direction;

typedef struct {
    _Alignas(PYC_APART_BYTES) _Atomic uint64_t position; /* bytes ever moved by this end */
    _Alignas(PYC_APART_BYTES) _Atomic bool is_asleep;
} ring_end;

typedef struct {
    ring_end ends[2]; /* by ring_direction */
    char bytes[];
} ring;

typedef struct {
    pyc_link base;
    int fd;
    size_t ring_bytes;
    ring *rings[2];    /* by ring_direction; NULL until first used */
    uint64_t limit[2]; /* how far this end is known to be free to move */
    pyc_stager stager;
    bool peer_has_gone;
    int map_errno; /* why the peer's ring could not be received or used */
} shm_link;

static size_t mapped_bytes(const shm_link *link) {
    return sizeof(ring) + link->ring_bytes;
}

/* Takes wake-ups, the peer's ring and the end of the stream from the socket. */
static void read_socket(shm_link *link) {
    while (!link->peer_has_gone) {
        int ring_fd;
        errno = 0;
        ssize_t result = pyc_socket_receive_descriptor(link->fd, &ring_fd);
        if (pyc_socket_would_block(result))
            return;
        if (pyc_socket_failed_locally(result)) {
            link->map_errno = errno;
            return;
        }
        link->base.is_disarmed = true;
        link->peer_has_gone = result <= 0;
        if (result > 0 && !link->rings[RECEIVING]) {
            if (ring_fd >= 0)
                link->rings[RECEIVING] = pyc_shared_memory_map(ring_fd, mapped_bytes(link));
            if (!link->rings[RECEIVING] && errno)
                link->map_errno = errno;
        }
        pyc_descriptor_close(&ring_fd);
    }
}

static ssize_t report_lost_ring(const shm_link *link) {
    errno = link->map_errno;
    pyc_fail_errno("map a peer's shared memory");
    return PYC_LINK_FAILED;
}

static ssize_t open_outgoing_ring(shm_link *link) {
    int ring_fd = pyc_shared_memory_create(mapped_bytes(link));
    ring *outgoing = ring_fd < 0 ? NULL : pyc_shared_memory_map(ring_fd, mapped_bytes(link));
    ssize_t sent = outgoing ? pyc_socket_send_descriptor(link->fd, ring_fd) : -1;
    pyc_descriptor_close(&ring_fd);
    if (sent > 0) {
        link->rings[SENDING] = outgoing;
        return 0;
    }
    bool is_closed = errno == EPIPE || errno == ECONNRESET;
    if (!is_closed)
        pyc_fail_errno("share memory with a peer (PYC10D_TRANSPORT=tcp needs none)");
    pyc_memory_unmap(outgoing, mapped_bytes(link));
    return is_closed ? PYC_LINK_CLOSED : PYC_LINK_FAILED;
}

/* How many bytes this end may move. Reads the other end's line only when it has to. */
static uint64_t room(shm_link *link, ring_direction direction) {
    ring_end *ends = link->rings[direction]->ends;
    uint64_t position = atomic_load_explicit(&ends[direction].position, memory_order_relaxed);
    if (link->limit[direction] == position) {
        /* Acquire: the other end has finished with the bytes before its position. */
        link->limit[direction] =
            atomic_load_explicit(&ends[!direction].position, memory_order_acquire);
        link->limit[direction] += direction == SENDING ? link->ring_bytes : 0;
    }
    return link->limit[direction] - position;
}

static ssize_t move(shm_link *link, ring_direction direction, const struct iovec *parts,
                    int part_count) {

    ring *ring = link->rings[direction];
    /* A quarter at a time lets the two ends copy side by side. */
    uint64_t allowed = room(link, direction);
    allowed = PYC_MIN(allowed, link->ring_bytes / 4);
    if (allowed == 0)
        return link->peer_has_gone ? PYC_LINK_CLOSED : 0;

    uint64_t start = atomic_load_explicit(&ring->ends[direction].position, memory_order_relaxed);
    uint64_t position = start, end = start + allowed;
    for (const struct iovec *part = parts; part < parts + part_count; part++) {
        for (size_t done = 0; done < part->iov_len && position < end;) {
            size_t offset = position & (link->ring_bytes - 1);
            size_t bytes =
                PYC_MIN(part->iov_len - done, PYC_MIN(end - position, link->ring_bytes - offset));
            char *own = (char *)part->iov_base + done, *shared = ring->bytes + offset;
            if (direction == SENDING) {
                /* So that the receiver copies one piece out while the next goes in. */
                if (done)
                    atomic_store_explicit(&ring->ends[SENDING].position, position,
                                          memory_order_release);
                pyc_stage(&link->stager, shared, own, bytes = PYC_MIN(bytes, PYC_RING_PIECE_BYTES));
            } else {
                pyc_copy(own, shared, bytes);
            }
            done += bytes;
            position += bytes;
        }
    }
    /* Releases the bytes. Sequentially consistent, like `announce_sleep`: either the other end
     * sees this position, or this end sees that it sleeps. */
    atomic_store(&ring->ends[direction].position, position);
    _Atomic bool *is_asleep = &ring->ends[!direction].is_asleep;
    if (atomic_load(is_asleep) && atomic_exchange(is_asleep, false))
        pyc_socket_send_descriptor(link->fd, -1);
    return (ssize_t)(position - start);
}

static ssize_t send_parts(pyc_link *base, const struct iovec *parts, int part_count) {
    shm_link *link = (shm_link *)base;
    if (link->map_errno)
        return report_lost_ring(link);
    ssize_t trouble = link->rings[SENDING] ? 0 : open_outgoing_ring(link);
    return trouble ? trouble : move(link, SENDING, parts, part_count);
}

static ssize_t receive_parts(pyc_link *base, const struct iovec *parts, int part_count) {
    shm_link *link = (shm_link *)base;
    if (!link->rings[RECEIVING])
        read_socket(link);
    if (link->map_errno)
        return report_lost_ring(link);
    if (!link->rings[RECEIVING])
        return link->peer_has_gone ? PYC_LINK_CLOSED : 0;
    return move(link, RECEIVING, parts, part_count);
}

static bool announce_sleep(shm_link *link, ring_direction direction) {
    if (!link->rings[direction])
        return true;
    atomic_store(&link->rings[direction]->ends[direction].is_asleep, true);
    atomic_thread_fence(memory_order_seq_cst); /* see `move` */
    return room(link, direction) == 0;
}

static bool arm(pyc_link *base, short wanted, struct pollfd *event) {
    shm_link *link = (shm_link *)base;
    *event = (struct pollfd){.fd = link->fd, .events = POLLIN};
    read_socket(link);
    base->is_disarmed = false;
    return !link->peer_has_gone && !link->map_errno &&
           (!(wanted & POLLIN) || announce_sleep(link, RECEIVING)) &&
           (!(wanted & POLLOUT) || announce_sleep(link, SENDING));
}

/* The peer's mapping, or the descriptor still in its socket, keeps what was sent. */
static void close_link(pyc_link *base) {
    shm_link *link = (shm_link *)base;
    pyc_memory_unmap(link->rings[RECEIVING], mapped_bytes(link));
    pyc_memory_unmap(link->rings[SENDING], mapped_bytes(link));
    pyc_descriptor_close(&link->fd);
    free(link);
}

pyc_link *pyc_shm_link_open(int fd, size_t ring_bytes) {
    static const pyc_link_methods methods = {send_parts, receive_parts, arm, close_link};
    shm_link *link = malloc(sizeof *link);
    if (!link) {
        pyc_descriptor_close(&fd);
        return NULL;
    }
    *link = (shm_link){.base.methods = &methods, .fd = fd, .ring_bytes = ring_bytes};
    return &link->base;
}
