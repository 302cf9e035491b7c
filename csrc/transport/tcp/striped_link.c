/* A link over several TCP streams, for networks that cap the rate of each flow.
 *
 * Each direction is cut into stripes of one length, wherever its messages begin and end. A stripe
 * is followed by one byte that names the stream of the next. So a sender takes a new stream into
 * use without asking, and a small message has no header and takes one system call. The streams run
 * side by side out of their sockets' buffers. */
#include "base/error.h"
#include "base/tuning.h"
#include "transport/link.h"

#include <stdlib.h>

/* Small enough that one chunk of a pipeline spreads over four streams. It also fits two of the
 * kernel's largest segments, which hold a little under 64 KiB; 128 KiB would need a third. */
#define STRIPE_BYTES (120 * PYC_KIB)
/* A link asks for more streams when it has sent this much in sends of a stripe or more. */
#define BULK_BYTES (1 * PYC_MIB)
enum { MOST_PARTS = 64 };

/* Where one direction stands. */
typedef struct {
    uint8_t stream, next_stream;
    size_t left_bytes; /* of the stripe, without the byte after it */
} cursor;

typedef struct {
    pyc_link base;
    cursor sending, receiving;
    pyc_link *streams[PYC_MOST_STREAMS];
    uint64_t bulk_bytes;
    pyc_stream_source source;
} striped_link;

static size_t total_bytes(const struct iovec *parts, int part_count) {
    size_t bytes = 0;
    for (int i = 0; i < part_count; i++)
        bytes += parts[i].iov_len;
    return bytes;
}

static uint8_t stream_after(const striped_link *link, uint8_t stream) {
    do
        stream = (stream + 1) % PYC_MOST_STREAMS;
    while (!link->streams[stream]);
    return stream;
}

/* The parts up to the end of the stripe, and then the byte that follows it. */
static int cut(cursor *at, const struct iovec *parts, int part_count, struct iovec *stripe) {
    int count = 0;
    size_t room = at->left_bytes;
    for (; room && count < PYC_MIN(part_count, MOST_PARTS - 1); count++) {
        stripe[count] = (struct iovec){parts[count].iov_base, PYC_MIN(parts[count].iov_len, room)};
        room -= stripe[count].iov_len;
    }
    if (!room)
        stripe[count++] = (struct iovec){&at->next_stream, 1};
    return count;
}

/* Moves bytes of one stripe. */
static ssize_t move(striped_link *link, cursor *at, const struct iovec *parts, int part_count) {
    pyc_link *stream = link->streams[at->stream];
    if (!stream)
        return 0; /* the peer has it already, so it is about to be added */
    bool is_send = at == &link->sending;
    struct iovec stripe[MOST_PARTS];
    int count = cut(at, parts, part_count, stripe);
    if (is_send && stripe[count - 1].iov_base == &at->next_stream)
        at->next_stream = stream_after(link, at->stream);
    ssize_t moved =
        (is_send ? stream->methods->send : stream->methods->receive)(stream, stripe, count);
    link->base.was_reset |= stream->was_reset;
    if (moved <= (ssize_t)at->left_bytes) {
        at->left_bytes -= (size_t)PYC_MAX(moved, 0);
        return moved;
    }
    if (at->next_stream >= PYC_MOST_STREAMS) {
        pyc_fail(PYC_ERROR_NETWORK, "a peer named a TCP stream that cannot exist.");
        return PYC_LINK_FAILED;
    }
    link->base.is_disarmed |= at->next_stream != at->stream;
    *at = (cursor){.stream = at->next_stream, .left_bytes = STRIPE_BYTES};
    return moved > 1 ? moved - 1 : move(link, at, parts, part_count);
}

static ssize_t send_parts(pyc_link *base, const struct iovec *parts, int part_count) {
    striped_link *link = (striped_link *)base;
    ssize_t moved = move(link, &link->sending, parts, part_count);
    if (moved > 0 && link->bulk_bytes < BULK_BYTES &&
        total_bytes(parts, part_count) >= STRIPE_BYTES &&
        (link->bulk_bytes += (size_t)moved) >= BULK_BYTES)
        link->source.ask(link->source.owner, link->source.rank);
    return moved;
}

static ssize_t receive_parts(pyc_link *base, const struct iovec *parts, int part_count) {
    striped_link *link = (striped_link *)base;
    return move(link, &link->receiving, parts, part_count);
}

/* The owner wakes whoever waits for a stream to be added. */
static bool arm(pyc_link *base, short wanted, struct pollfd *event) {
    striped_link *link = (striped_link *)base;
    pyc_link *stream = link->streams[(wanted == POLLOUT ? link->sending : link->receiving).stream];
    *event = (struct pollfd){.fd = -1};
    return !stream || stream->methods->arm(stream, wanted, event);
}

static void close_link(pyc_link *base) {
    striped_link *link = (striped_link *)base;
    for (int i = 0; i < PYC_MOST_STREAMS; i++) {
        if (link->streams[i])
            link->streams[i]->methods->close(link->streams[i]);
    }
    free(link);
}

pyc_link *pyc_striped_link_open(int fd, pyc_stream_source source) {
    static const pyc_link_methods methods = {send_parts, receive_parts, arm, close_link};
    pyc_link *first = pyc_tcp_link_open(fd);
    striped_link *link = first ? malloc(sizeof *link) : NULL;
    if (!link) {
        if (first)
            first->methods->close(first);
        return NULL;
    }
    *link = (striped_link){.base = {.methods = &methods, .arms_each_direction = true},
                           .sending.left_bytes = STRIPE_BYTES,
                           .receiving.left_bytes = STRIPE_BYTES,
                           .streams = {first},
                           .source = source};
    return &link->base;
}

bool pyc_striped_link_add(pyc_link *base, int stream, int fd) {
    base->is_disarmed = true;
    return (((striped_link *)base)->streams[stream] = pyc_tcp_link_open(fd));
}
