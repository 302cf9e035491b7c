/* Lets a peer over TCP outlive a reset: every message still arrives once, and in order.
 *
 * Messages are numbered, and each header acknowledges what has come the other way. The sender keeps
 * a copy until then, and starts a new link with those copies; the receiver skips what it has had.
 * Copying a large message would cost as much as sending it, so only a stub of that is kept. */
#include "am/am.h"

#include <stdlib.h>

enum { MOST_UNACKNOWLEDGED = 32 };

static pyc_am_unsent *stub_of(pyc_am_header header, const pyc_am_message *message) {
    bool keeps_last = header.kind & PYC_AM_KEEP_LAST;
    pyc_part last = keeps_last ? message->parts[message->part_count - 1] : (pyc_part){0};
    if (header.part_count > keeps_last)
        header.kind |= PYC_AM_TOO_LARGE | PYC_AM_RESET;
    header.part_count = keeps_last;
    header.next_bytes = last.count;
    struct iovec parts[2];
    pyc_frame frame = pyc_frame_of(parts, &header, sizeof header);
    pyc_frame_add(&frame, last.data, last.count);
    return pyc_am_copy(&frame);
}

bool pyc_am_keep(pyc_am_peer *peer, pyc_am_request *request) {
    const pyc_frame *frame = &request->unsent.frame;
    request->header.sequence = ++peer->sent;
    request->header.acknowledged = peer->acknowledged = peer->received;
    pyc_am_unsent *copy = frame->left_bytes <= PYC_AM_SMALL_BYTES
                              ? pyc_am_copy(frame)
                              : stub_of(request->header, &request->message);
    if (copy)
        pyc_list_insert_before(&peer->kept, &copy->node);
    return copy;
}

void pyc_am_forget(pyc_am_peer *peer, uint64_t first, uint64_t last) {
    PYC_LIST_FOR_EACH (node, &peer->kept) {
        pyc_am_unsent *copy = pyc_am_unsent_at(node);
        uint64_t sequence = ((const pyc_am_header *)copy->frame.parts->iov_base)->sequence;
        if (sequence > last)
            return;
        if (sequence >= first) {
            pyc_list_remove(node);
            free(copy);
        }
    }
}

static bool enqueue_copy(pyc_am *am, int32_t rank, const pyc_frame *frame) {
    pyc_am_unsent *copy = pyc_am_copy(frame);
    if (copy)
        pyc_am_enqueue(am, rank, copy);
    return copy;
}

void pyc_am_acknowledge(pyc_am *am, int32_t rank) {
    pyc_am_peer *peer = &am->peers[rank];
    pyc_am_header header = {
        .queue = PYC_AM_REPLIES, .kind = PYC_AM_ACKNOWLEDGEMENT, .acknowledged = peer->received};
    struct iovec part;
    pyc_frame frame = pyc_frame_of(&part, &header, sizeof header);
    /* Without memory, the next message in either direction makes up for it. */
    if (enqueue_copy(am, rank, &frame))
        peer->acknowledged = peer->received;
}

bool pyc_am_is_new(pyc_am *am, int32_t rank) {
    pyc_am_peer *peer = &am->peers[rank];
    pyc_am_forget(peer, 0, peer->header.acknowledged);
    if (peer->header.sequence <= peer->received)
        return false;
    peer->received = peer->header.sequence;
    if (peer->received - peer->acknowledged >= MOST_UNACKNOWLEDGED)
        pyc_am_acknowledge(am, rank);
    return true;
}

bool pyc_am_reconnect(pyc_am *am, int32_t rank) {
    /* For a sender that still waits, its stub goes instead. */
    PYC_LIST_FOR_EACH (node, &am->peers[rank].unsent)
        pyc_am_unsent_at(node)->frame.left_bytes = 0;
    pyc_am_drop_link(am, rank);
    PYC_LIST_FOR_EACH (node, &am->peers[rank].kept) {
        if (!enqueue_copy(am, rank, &pyc_am_unsent_at(node)->frame))
            return false;
    }
    pyc_endpoints_reconnect(&am->worker.table, rank);
    return true;
}
