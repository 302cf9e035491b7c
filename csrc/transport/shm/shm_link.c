/* A link over two rings of shared memory. The Unix socket only wakes a sleeping peer, and its
 * closing says that the peer has gone. A ring's pages are reserved as its writer first comes to
 * them, so a link that carries little costs little. */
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

/* The memory starts with these for each ring, and the rings' bytes follow. */
typedef struct {
    ring_end ends[2]; /* by ring_direction */
} ring;

typedef struct {
    pyc_link base;
    int fd, memory_fd; /* the second until it is mapped, on first use */
    bool writes_first_ring;
    size_t ring_bytes;
    ring *memory;
    ring *rings[2]; /* by ring_direction, as are the next two */
    char *bytes[2];
    uint64_t limit[2];       /* how far this end is known to be free to move */
    uint64_t reserved_bytes; /* of the ring that it writes */
    pyc_stager stager;
    bool peer_has_gone;
} shm_link;

static size_t mapped_bytes(const shm_link *link) {
    return 2 * (sizeof(ring) + link->ring_bytes);
}

static ssize_t report_shortage(void) {
    pyc_fail_errno("share memory with a peer (PYC10D_TRANSPORT=tcp needs none)");
    return PYC_LINK_FAILED;
}

static bool map(shm_link *link) {
    size_t bytes = mapped_bytes(link);
    ring *memory = pyc_shared_memory_resize(link->memory_fd, bytes)
                       ? pyc_shared_memory_map(link->memory_fd, bytes)
                       : NULL;
    if (!memory)
        return false;
    if (!pyc_shared_memory_populate(memory, 2 * sizeof(ring))) {
        if (errno == ENOMEM || !pyc_shared_memory_reserve(link->memory_fd, 0, bytes)) {
            pyc_memory_unmap(memory, bytes);
            return false;
        }
        link->reserved_bytes = link->ring_bytes;
    }
    for (ring_direction direction = RECEIVING; direction <= SENDING; direction++) {
        size_t index = (direction == SENDING) != link->writes_first_ring;
        link->rings[direction] = &memory[index];
        link->bytes[direction] = (char *)&memory[2] + index * link->ring_bytes;
    }
    link->memory = memory;
    pyc_descriptor_close(&link->memory_fd);
    return true;
}

/* Twice what the parts need, so that a ring takes few system calls to fill. */
static bool reserve(shm_link *link, const struct iovec *parts, int part_count) {
    uint64_t end =
        atomic_load_explicit(&link->rings[SENDING]->ends[SENDING].position, memory_order_relaxed);
    for (int i = 0; i < part_count; i++)
        end += parts[i].iov_len;
    if (end <= link->reserved_bytes)
        return true;
    end = PYC_MIN(pyc_round_up(2 * end, PYC_KIB), link->ring_bytes);
    if (!pyc_shared_memory_populate(link->bytes[SENDING] + link->reserved_bytes,
                                    end - link->reserved_bytes))
        return false;
    link->reserved_bytes = end;
    return true;
}

/* Takes wake-ups and the end of the stream from the socket. */
static void read_socket(shm_link *link) {
    while (!link->peer_has_gone) {
        char wake_ups[16];
        ssize_t result = recv(link->fd, wake_ups, sizeof wake_ups, 0);
        if (pyc_socket_would_block(result) || pyc_socket_failed_locally(result))
            return;
        link->peer_has_gone = result <= 0;
    }
}

/* The other end's position, a frame's header and its payload would otherwise be three cache misses,
 * one after the other. So a receiver asks for the next lines even before they are known to be
 * written. A prefetch never faults, not even on a page that is not reserved yet. */
static void prefetch_incoming(const shm_link *link, uint64_t position) {
    uint64_t ready = PYC_MIN(link->limit[RECEIVING] - position, PYC_RING_PREFETCH_BYTES);
    for (uint64_t ahead = 0; ahead < ready + 2 * PYC_CACHE_LINE_BYTES;
         ahead += PYC_CACHE_LINE_BYTES)
        __builtin_prefetch(link->bytes[RECEIVING] + ((position + ahead) & (link->ring_bytes - 1)));
}

/* How many bytes this end may move. Reads the other end's line only when it has to. */
static uint64_t room(shm_link *link, ring_direction direction) {
    ring_end *ends = link->rings[direction]->ends;
    uint64_t position = atomic_load_explicit(&ends[direction].position, memory_order_relaxed);
    if (link->limit[direction] == position) {
        /* Acquire: the other end has finished with the bytes before its position. */
        link->limit[direction] =
            atomic_load_explicit(&ends[!direction].position, memory_order_acquire);
        if (direction == SENDING)
            link->limit[direction] += link->ring_bytes;
        else
            prefetch_incoming(link, position);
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
            char *own = (char *)part->iov_base + done, *shared = link->bytes[direction] + offset;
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
    if (link->reserved_bytes < link->ring_bytes &&
        !((link->memory || map(link)) &&
          (link->reserved_bytes == link->ring_bytes || reserve(link, parts, part_count))))
        return report_shortage();
    return move(link, SENDING, parts, part_count);
}

static ssize_t receive_parts(pyc_link *base, const struct iovec *parts, int part_count) {
    shm_link *link = (shm_link *)base;
    return link->memory || map(link) ? move(link, RECEIVING, parts, part_count) : report_shortage();
}

static bool announce_sleep(shm_link *link, ring_direction direction) {
    atomic_store(&link->rings[direction]->ends[direction].is_asleep, true);
    atomic_thread_fence(memory_order_seq_cst); /* see `move` */
    return room(link, direction) == 0;
}

static bool arm(pyc_link *base, short wanted, struct pollfd *event) {
    shm_link *link = (shm_link *)base;
    *event = (struct pollfd){.fd = link->fd, .events = POLLIN};
    read_socket(link);
    return !link->peer_has_gone && (link->memory || map(link)) &&
           (!(wanted & POLLIN) || announce_sleep(link, RECEIVING)) &&
           (!(wanted & POLLOUT) || announce_sleep(link, SENDING));
}

/* The peer's mapping or descriptor keeps what was sent. */
static void close_link(pyc_link *base) {
    shm_link *link = (shm_link *)base;
    pyc_memory_unmap(link->memory, mapped_bytes(link));
    pyc_descriptor_close(&link->memory_fd);
    pyc_descriptor_close(&link->fd);
    free(link);
}

pyc_link *pyc_shm_link_open(int fd, int memory_fd, size_t ring_bytes, bool is_first) {
    static const pyc_link_methods methods = {send_parts, receive_parts, arm, close_link};
    shm_link *link = malloc(sizeof *link);
    if (!link) {
        pyc_descriptor_close(&fd);
        pyc_descriptor_close(&memory_fd);
        return NULL;
    }
    *link = (shm_link){.base.methods = &methods,
                       .fd = fd,
                       .memory_fd = memory_fd,
                       .writes_first_ring = is_first,
                       .ring_bytes = ring_bytes};
    return &link->base;
}
