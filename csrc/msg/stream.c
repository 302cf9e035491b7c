#include "msg/stream.h"

#include "base/numbers.h"

enum { MOST_PARTS = 64 };

static pyc_progress advance(pyc_frame *frame, ssize_t moved, bool *is_closed) {
    if (moved == PYC_LINK_FAILED)
        return PYC_FAILED;
    *is_closed = moved == PYC_LINK_CLOSED;
    if (moved <= 0)
        return PYC_BLOCKED;
    size_t bytes = (size_t)moved;
    if ((frame->left_bytes -= bytes) == 0)
        return PYC_DONE;
    for (; bytes >= frame->parts->iov_len; frame->part_count--)
        bytes -= frame->parts++->iov_len;
    if (frame->parts->iov_base)
        frame->parts->iov_base = (char *)frame->parts->iov_base + bytes;
    frame->parts->iov_len -= bytes;
    return PYC_MOVED;
}

pyc_progress pyc_stream_send(pyc_endpoint *endpoint) {
    if (!pyc_stream_wants_to_send(endpoint))
        return PYC_BLOCKED;
    pyc_frame *frame = &endpoint->outgoing;
    pyc_link *link = endpoint->link;
    int count = (int)PYC_MIN(frame->part_count, MOST_PARTS);
    return advance(frame, link->methods->send(link, frame->parts, count), &endpoint->cannot_send);
}

static ssize_t drop(pyc_link *link, size_t bytes) {
    char dropped[4096];
    return link->methods->receive(link, &(struct iovec){dropped, PYC_MIN(bytes, sizeof dropped)},
                                  1);
}

pyc_progress pyc_stream_receive(pyc_endpoint *endpoint) {
    if (!pyc_stream_wants_to_receive(endpoint))
        return PYC_BLOCKED;
    pyc_frame *frame = &endpoint->incoming;
    pyc_link *link = endpoint->link;
    int count = (int)PYC_MIN(frame->part_count, MOST_PARTS);
    ssize_t moved = frame->parts->iov_base ? link->methods->receive(link, frame->parts, count)
                                           : drop(link, frame->parts->iov_len);
    return advance(frame, moved, &endpoint->cannot_receive);
}
