/* Moves headers and elements over the links, a bounded amount on each, and never waits. */
#include "base/tuning.h"
#include "p2p/p2p.h"

/* Whether the stream moved. */
static bool account(pyc_p2p *p2p, pyc_progress progress) {
    if (progress == PYC_FAILED)
        pyc_p2p_break_group(p2p);
    return progress == PYC_MOVED || progress == PYC_DONE;
}

static bool write_some(pyc_p2p *p2p, pyc_p2p_peer *peer, pyc_endpoint *endpoint) {
    pyc_p2p_request *request = PYC_CONTAINER_OF(peer->outgoing.next, pyc_p2p_request, queue);
    pyc_p2p_header *header = &request->header;
    if (!endpoint->outgoing.left_bytes) {
        endpoint->outgoing =
            pyc_frame_of(peer->outgoing_parts, header, pyc_p2p_header_bytes(header->kind));
        if (header->kind == PYC_P2P_EAGER || header->kind == PYC_P2P_DATA)
            pyc_frame_add(&endpoint->outgoing, request->data, pyc_p2p_bytes(header));
    }
    uint64_t left_bytes = endpoint->outgoing.left_bytes;
    pyc_progress progress = pyc_stream_send(endpoint);
    request->moved_bytes += left_bytes - endpoint->outgoing.left_bytes;
    if (progress == PYC_DONE)
        pyc_p2p_was_written(p2p, request);
    return account(p2p, progress);
}

static bool read_elements(pyc_p2p *p2p, pyc_p2p_peer *peer, pyc_endpoint *endpoint) {
    pyc_p2p_request *request = peer->filling;
    uint64_t left_bytes = endpoint->incoming.left_bytes;
    pyc_progress progress = left_bytes ? pyc_stream_receive(endpoint) : PYC_DONE;
    request->moved_bytes += left_bytes - endpoint->incoming.left_bytes;
    if (progress == PYC_DONE) {
        peer->filling = NULL;
        pyc_p2p_was_filled(p2p, request);
    }
    return account(p2p, progress);
}

static bool read_some(pyc_p2p *p2p, int32_t rank, pyc_endpoint *endpoint) {
    pyc_p2p_peer *peer = &p2p->peers[rank];
    if (peer->filling)
        return read_elements(p2p, peer, endpoint);
    bool was_held = peer->is_held;
    if (!was_held) {
        if (!endpoint->incoming.left_bytes)
            endpoint->incoming = pyc_frame_of(&peer->incoming_part, &peer->arriving,
                                              pyc_p2p_header_bytes(PYC_P2P_EAGER));
        pyc_progress progress = pyc_stream_receive(endpoint);
        if (progress == PYC_DONE && peer->arriving.kind == PYC_P2P_RTS &&
            (peer->awaits_source ^= true)) {
            endpoint->incoming = pyc_frame_of(&peer->incoming_part, &peer->arriving.source,
                                              sizeof peer->arriving.source);
            return true;
        }
        if (progress != PYC_DONE)
            return account(p2p, progress);
    }
    pyc_p2p_take_header(p2p, rank);
    if (peer->filling) {
        endpoint->incoming = pyc_frame_of(&peer->incoming_part, peer->filling->data,
                                          pyc_p2p_bytes(&peer->filling->header));
        read_elements(p2p, peer, endpoint);
    }
    return !was_held || !peer->is_held;
}

static void read_directly(pyc_p2p *p2p, pyc_p2p_peer *peer) {
    pyc_p2p_request *request = PYC_CONTAINER_OF(peer->reading.next, pyc_p2p_request, queue);
    const pyc_p2p_source *source = &request->header.source;
    uint64_t done = request->read_bytes;
    size_t bytes = PYC_MIN(pyc_p2p_bytes(&request->header) - done, PYC_SINGLE_COPY_STEP_BYTES);
    request->read_bytes += bytes;
    pyc_p2p_was_read(p2p, request,
                     pyc_single_copy_read((int32_t)source->pid, source->exposure,
                                          request->data + done, source->address + done, bytes));
}

pyc_progress pyc_p2p_progress(pyc_worker *worker) {
    pyc_p2p *p2p = pyc_p2p_of(worker);
    pyc_endpoint_table *table = &worker->table;
    if (p2p->is_stopped)
        return PYC_BLOCKED;
    /* Senders dial, so a receiver finds its links parked. */
    if (pyc_endpoints_have_news(table) && pyc_endpoints_claim(table) != PYC_OK)
        pyc_p2p_break_group(p2p);
    bool has_moved = false;
    for (int32_t i = 0; i < table->active_count; i++) {
        int32_t rank = table->active[i];
        pyc_p2p_peer *peer = &p2p->peers[rank];
        pyc_endpoint *endpoint = &table->endpoints[rank];
        if (!pyc_list_is_empty(&peer->reading) && pyc_list_is_empty(&peer->outgoing)) {
            read_directly(p2p, peer);
            has_moved = true;
        }
        if (!pyc_list_is_empty(&peer->outgoing))
            has_moved |= write_some(p2p, peer, endpoint);
        endpoint->is_paused = !peer->pending && !p2p->pending_from_any && !p2p->is_leaving;
        if (!endpoint->is_paused)
            has_moved |= read_some(p2p, rank, endpoint);
    }
    if (has_moved)
        return PYC_MOVED;
    worker->need.is_imminent = true;
    return PYC_BLOCKED;
}
