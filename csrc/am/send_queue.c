/* What is to be written to each peer. The endpoint's outgoing frame is always the first of that. */
#include "am/am.h"

#include <stdlib.h>
#include <string.h>

pyc_am_unsent *pyc_am_copy(const pyc_frame *frame) {
    size_t bytes = sizeof(pyc_am_unsent) + sizeof(struct iovec) + frame->left_bytes;
    pyc_am_unsent *copy = malloc(bytes);
    if (!copy)
        return NULL;
    struct iovec *part = (struct iovec *)(copy + 1);
    char *end = (char *)(part + 1);
    *copy =
        (pyc_am_unsent){.frame = pyc_frame_of(part, end, frame->left_bytes), .owned_bytes = bytes};
    for (size_t i = 0; i < frame->part_count; i++)
        end = mempcpy(end, frame->parts[i].iov_base, frame->parts[i].iov_len);
    return copy;
}

static void offer_first(pyc_am *am, int32_t rank) {
    pyc_list *queue = &am->peers[rank].unsent;
    am->worker.table.endpoints[rank].outgoing =
        pyc_list_is_empty(queue) ? (pyc_frame){0} : pyc_am_unsent_at(queue->next)->frame;
}

void pyc_am_enqueue(pyc_am *am, int32_t rank, pyc_am_unsent *unsent) {
    pyc_list_insert_before(&am->peers[rank].unsent, &unsent->node);
    am->peers[rank].owned_bytes += unsent->owned_bytes;
    pyc_am_resume(am, rank);
    offer_first(am, rank);
}

void pyc_am_replace(pyc_am *am, int32_t rank, pyc_am_unsent *unsent, pyc_am_unsent *copy) {
    if (copy) {
        pyc_list_insert_before(&unsent->node, &copy->node);
        am->peers[rank].owned_bytes += copy->owned_bytes;
    }
    pyc_list_remove(&unsent->node);
    am->peers[rank].owned_bytes -= unsent->owned_bytes;
    if (unsent->owned_bytes)
        free(unsent);
    offer_first(am, rank);
}

pyc_progress pyc_am_write(pyc_am *am, int32_t rank) {
    pyc_endpoint *endpoint = &am->worker.table.endpoints[rank];
    pyc_progress progress = pyc_stream_send(endpoint);
    if (progress != PYC_MOVED && progress != PYC_DONE)
        return progress;
    pyc_am_unsent *first = pyc_am_unsent_at(am->peers[rank].unsent.next);
    first->frame = endpoint->outgoing;
    first->has_begun = am->worker.has_moved = true;
    if (progress == PYC_DONE)
        pyc_am_replace(am, rank, first, NULL);
    return endpoint->outgoing.left_bytes ? PYC_MOVED : PYC_DONE;
}

void pyc_am_drop_link(pyc_am *am, int32_t rank) {
    pyc_am_peer *peer = &am->peers[rank];
    PYC_LIST_FOR_EACH (node, &peer->unsent)
        pyc_am_replace(am, rank, pyc_am_unsent_at(node), NULL);
    pyc_am_received_free(peer->filling);
    peer->filling = NULL;
    peer->is_held = false;
    peer->failing_ns = 0;
    pyc_endpoints_close_link(&am->worker.table, rank);
}
