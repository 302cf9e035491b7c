/* The framed stream to one rank. A protocol says where the next frame's bytes lie, or are to go,
 * and the stream moves as many as the link takes. It never waits. */
#ifndef PYC_MSG_STREAM_H
#define PYC_MSG_STREAM_H

#include "base/progress.h"
#include "transport/link.h"

#include <stdint.h>

/* What is left of a frame. The parts are the protocol's, and are used up in place. */
typedef struct {
    struct iovec *parts;
    size_t part_count;
    uint64_t left_bytes;
} pyc_frame;

typedef struct {
    pyc_link *link; /* NULL until it is connected */
    pyc_frame outgoing, incoming;
    bool cannot_send, cannot_receive; /* the peer has closed the link */
    bool is_paused;                   /* the protocol does not want `incoming` for now */
    bool is_doubted;                  /* the peer has dialled again, as after a reset */
    bool is_active;                   /* its table lists it */
} pyc_endpoint;

/* The frame's parts have room for one more. Incoming bytes without a place are dropped. */
static inline void pyc_frame_add(pyc_frame *frame, void *place, size_t bytes) {
    if (bytes)
        frame->parts[frame->part_count++] = (struct iovec){place, bytes};
    frame->left_bytes += bytes;
}

static inline pyc_frame pyc_frame_of(struct iovec *parts, void *place, size_t bytes) {
    pyc_frame frame = {.parts = parts};
    pyc_frame_add(&frame, place, bytes);
    return frame;
}

static inline bool pyc_stream_wants_to_send(const pyc_endpoint *endpoint) {
    return endpoint->outgoing.left_bytes && endpoint->link && !endpoint->cannot_send;
}

static inline bool pyc_stream_wants_to_receive(const pyc_endpoint *endpoint) {
    return endpoint->incoming.left_bytes && endpoint->link && !endpoint->cannot_receive &&
           !endpoint->is_paused;
}

/* PYC_DONE just if this call moved the frame's last byte. */
pyc_progress pyc_stream_send(pyc_endpoint *endpoint);
pyc_progress pyc_stream_receive(pyc_endpoint *endpoint);

#endif
