/* A link over two rings of shared memory. The Unix socket only wakes a sleeping peer, and its
 * closing says that the peer has gone. A ring's pages are reserved as its writer first comes to
 * them, so a link that carries little costs little.
 *
 * A ring is made of pieces. Writing to lines that the other core has just read means taking each
 * back from its cache. So an end that has read a piece swaps it for the next one that it will write
 * to, and an answer then goes into lines that are in its own cache. */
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

enum { LEAST_SLOTS = 4, MOST_SLOTS = 128 }; /* a byte can number the pieces of both rings */

typedef struct {
    _Alignas(PYC_APART_BYTES) _Atomic uint64_t position; /* bytes ever moved by this end */
    _Alignas(PYC_APART_BYTES) _Atomic bool is_asleep;
} ring_end;

/* The memory starts with these for each ring, and the rings' bytes follow. */
typedef struct {
    ring_end ends[2]; /* by ring_direction */
    /* For each slot of the ring, the number of its piece, XORed with that of its first piece so
     * that zeroed memory is right. An entry is the sender's while its slot is free, and the
     * receiver's once the slot is full. The positions order the accesses. */
    _Alignas(PYC_APART_BYTES) _Atomic uint8_t pieces[MOST_SLOTS];
} ring;

typedef struct {
    pyc_link base;
    int fd, memory_fd; /* the second until it is mapped, on first use */
    bool writes_first_ring;
    size_t ring_bytes, piece_bytes;
    unsigned piece_shift;
    ring *memory;
    ring *rings[2]; /* by ring_direction, as are the next two */
    unsigned first_piece[2];
    uint64_t limit[2];       /* how far this end is known to be free to move */
    uint64_t reserved_bytes; /* of the ring that it writes */
    uint64_t swapped_end;    /* the position in that ring up to which slots have been swapped */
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
        link->first_piece[direction] = (unsigned)(index * link->ring_bytes >> link->piece_shift);
    }
    link->memory = memory;
    pyc_descriptor_close(&link->memory_fd);
    return true;
}

static char *address_of(const shm_link *link, unsigned piece) {
    return (char *)&link->memory[2] +
           (((size_t)piece << link->piece_shift) & (2 * link->ring_bytes - 1));
}

static unsigned slot_at(const shm_link *link, uint64_t position) {
    return (unsigned)((position & (link->ring_bytes - 1)) >> link->piece_shift);
}

static unsigned piece_at(const shm_link *link, ring_direction direction, uint64_t position) {
    unsigned slot = slot_at(link, position);
    return atomic_load_explicit(&link->rings[direction]->pieces[slot], memory_order_relaxed) ^
           (link->first_piece[direction] + slot);
}

static void set_piece(shm_link *link, ring_direction direction, uint64_t position, unsigned piece) {
    unsigned slot = slot_at(link, position);
    atomic_store_explicit(&link->rings[direction]->pieces[slot],
                          (uint8_t)(piece ^ (link->first_piece[direction] + slot)),
                          memory_order_relaxed);
}

static size_t offset_in_piece(const shm_link *link, uint64_t position) {
    return position & (link->piece_bytes - 1);
}

static char *bytes_at(const shm_link *link, ring_direction direction, uint64_t position) {
    return address_of(link, piece_at(link, direction, position)) + offset_in_piece(link, position);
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
    if (!pyc_shared_memory_populate(address_of(link, link->first_piece[SENDING]) +
                                        link->reserved_bytes,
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
    size_t bytes = PYC_MIN(ready + 2 * PYC_CACHE_LINE_BYTES,
                           link->piece_bytes - offset_in_piece(link, position));
    const char *next = bytes_at(link, RECEIVING, position);
    for (size_t ahead = 0; ahead < bytes; ahead += PYC_CACHE_LINE_BYTES)
        __builtin_prefetch(next + ahead);
}

/* Acquire: the other end has finished with the bytes and the entries before its position. A slot
 * is free only once all of it has been read, since its piece may change then. */
static void read_limit(shm_link *link, ring_direction direction) {
    uint64_t other = atomic_load_explicit(&link->rings[direction]->ends[!direction].position,
                                          memory_order_acquire);
    link->limit[direction] =
        direction == SENDING ? other - offset_in_piece(link, other) + link->ring_bytes : other;
}

/* How many bytes this end may move. Reads the other end's line only when it has to. */
static uint64_t room(shm_link *link, ring_direction direction) {
    ring_end *ends = link->rings[direction]->ends;
    uint64_t position = atomic_load_explicit(&ends[direction].position, memory_order_relaxed);
    if (link->limit[direction] == position) {
        read_limit(link, direction);
        if (direction == RECEIVING)
            prefetch_incoming(link, position);
    }
    return link->limit[direction] - position;
}

/* For the piece at that position, which has just been read to its end. Only an end whose ring is
 * wholly reserved swaps, so no piece that has changed places is ever short of memory. */
static void swap_piece(shm_link *link, uint64_t read) {
    if (link->reserved_bytes < link->ring_bytes)
        return;
    uint64_t written =
        atomic_load_explicit(&link->rings[SENDING]->ends[SENDING].position, memory_order_relaxed);
    uint64_t next = PYC_MAX(link->swapped_end, written + offset_in_piece(link, -written));
    if (next >= link->limit[SENDING])
        read_limit(link, SENDING);
    if (next >= link->limit[SENDING])
        return;
    unsigned piece = piece_at(link, RECEIVING, read);
    set_piece(link, RECEIVING, read, piece_at(link, SENDING, next));
    set_piece(link, SENDING, next, piece);
    link->swapped_end = next + link->piece_bytes;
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
            size_t left_in_piece = link->piece_bytes - offset_in_piece(link, position);
            size_t bytes = PYC_MIN(part->iov_len - done, PYC_MIN(end - position, left_in_piece));
            char *own = (char *)part->iov_base + done,
                 *shared = bytes_at(link, direction, position);
            if (direction == SENDING) {
                /* So that the receiver copies one piece out while the next goes in. */
                if (done)
                    atomic_store_explicit(&ring->ends[SENDING].position, position,
                                          memory_order_release);
                pyc_stage(&link->stager, shared, own, bytes);
            } else {
                pyc_copy(own, shared, bytes);
                if (bytes == left_in_piece)
                    swap_piece(link, position);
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
    size_t piece_bytes =
        PYC_MAX(PYC_MIN(PYC_RING_PIECE_BYTES, ring_bytes / LEAST_SLOTS), ring_bytes / MOST_SLOTS);
    *link = (shm_link){.base.methods = &methods,
                       .fd = fd,
                       .memory_fd = memory_fd,
                       .writes_first_ring = is_first,
                       .ring_bytes = ring_bytes,
                       .piece_bytes = piece_bytes,
                       .piece_shift = (unsigned)__builtin_ctzll(piece_bytes)};
    return &link->base;
}
