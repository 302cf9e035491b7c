/* Moves messages over the links, a bounded amount on each, and never waits. */
#include "am/am.h"
#include "base/error.h"

#include <stdlib.h>

/* How long what a peer sent before it went may still be under way, and a shortage may last. */
#define GRACE_NS (400 * PYC_MS)
/* How often to look at what no event will report. */
#define SHORT_TICK_NS (5 * PYC_MS)

void pyc_am_activate(pyc_am *am, int32_t rank) {
    pyc_endpoint_table *table = &am->worker.table;
    if (table->endpoints[rank].is_active || rank == am->team.rank || am->peers[rank].is_lost)
        return;
    pyc_endpoints_activate(table, rank, true);
    table->has_news = true; /* it may have gone already */
    pyc_worker_wake_poller(&am->worker);
}

/* ---- Losing a peer ---- */

static void drop_peer(pyc_am *am, int32_t rank) {
    pyc_am_drop_link(am, rank);
    pyc_am_forget(&am->peers[rank], 0, UINT64_MAX);
    am->peers[rank].is_lost = true;
}

static void lose(pyc_am *am, int32_t rank) {
    pyc_am_header header = {
        .queue = PYC_AM_REPLIES, .kind = PYC_AM_LOST, .id = am->peers[rank].marked};
    drop_peer(am, rank);
    /* Without memory for this, the calls' own deadlines take its place. */
    pyc_am_received *notice = pyc_am_received_create(rank, &header);
    if (notice)
        pyc_am_deliver(am, notice);
}

void pyc_am_give_up(pyc_am *am, int32_t rank) {
    am->peers[rank].was_given_up = true;
    lose(am, rank);
}

void pyc_am_shut_down(pyc_am *am) {
    pyc_endpoint_table *table = &am->worker.table;
    for (int32_t i = 0; i < table->active_count; i++)
        drop_peer(am, table->active[i]);
    for (pyc_am_queue queue = 0; queue < PYC_AM_QUEUE_COUNT; queue++) {
        while (!pyc_list_is_empty(&am->queues[queue].messages))
            pyc_am_received_free(pyc_am_receive(am, queue, 0));
    }
    pyc_worker_close(&am->worker);
    pyc_descriptor_close(&am->idle_epoll_fd);
}

/* ---- Reading. PYC_DISAGREED stands for bytes that make no sense. ---- */

static void finish_message(pyc_am *am, int32_t rank) {
    pyc_am_peer *peer = &am->peers[rank];
    pyc_am_received *received = peer->filling;
    pyc_am_message *message = &received->message;
    peer->filling = NULL;
    if (peer->is_tcp && !pyc_am_is_new(am, rank)) {
        pyc_am_received_free(received);
        return;
    }
    if (message->kind & PYC_AM_TOO_LARGE) {
        pyc_part last = {0};
        if (message->kind & PYC_AM_KEEP_LAST && message->part_count)
            last = message->parts[--message->part_count];
        while (message->part_count)
            free(message->parts[--message->part_count].data);
        if (last.data)
            message->parts[message->part_count++] = last;
        received->bytes = sizeof *received;
    }
    peer->marked += (message->kind & PYC_AM_MARKED) != 0;
    pyc_am_deliver(am, received);
}

/* A part with the length of the next. Without memory for it, it is dropped. */
static pyc_frame frame_for_part(pyc_am_peer *peer) {
    pyc_am_received *received = peer->filling;
    uint32_t *kind = &received->message.kind;
    bool is_last = peer->part_index + 1 == peer->header.part_count;
    pyc_part *part = &received->parts[peer->part_index++];
    part->count = peer->header.next_bytes;
    if ((!(*kind & PYC_AM_TOO_LARGE) || (is_last && *kind & PYC_AM_KEEP_LAST)) &&
        (part->data = pyc_am_allocate_part(part->count)))
        received->bytes += part->count;
    else
        *kind |= PYC_AM_TOO_LARGE;
    pyc_frame frame = pyc_frame_of(peer->incoming_parts, part->data, part->count);
    pyc_frame_add(&frame, &peer->header.next_bytes, is_last ? 0 : sizeof(uint64_t));
    return frame;
}

static void expect_header(pyc_am_peer *peer, pyc_endpoint *endpoint) {
    endpoint->incoming = pyc_frame_of(peer->incoming_parts, &peer->header, sizeof peer->header);
}

static pyc_progress read_header(pyc_am *am, int32_t rank, pyc_endpoint *endpoint) {
    pyc_am_peer *peer = &am->peers[rank];
    const pyc_am_header *header = &peer->header;
    if (!peer->is_held && !endpoint->incoming.left_bytes)
        expect_header(peer, endpoint);
    pyc_progress progress = peer->is_held ? PYC_DONE : pyc_stream_receive(endpoint);
    if (progress != PYC_DONE)
        return progress;
    bool only_acknowledges =
        peer->is_tcp && header->kind == PYC_AM_ACKNOWLEDGEMENT && !header->sequence;
    if (header->queue >= PYC_AM_QUEUE_COUNT || header->part_count > PYC_AM_MAX_PARTS ||
        (header->kind < PYC_AM_FIRST_KIND && !only_acknowledges))
        return PYC_DISAGREED;
    bool is_full = header->queue == PYC_AM_REQUESTS && !peer->gone_ns && !endpoint->cannot_send &&
                   am->queues[PYC_AM_REQUESTS].bytes >= PYC_AM_REQUESTS_MAX_BYTES;
    peer->filling = is_full ? NULL : pyc_am_received_create(rank, header);
    peer->part_index = 0;
    peer->is_held = !peer->filling;
    return peer->is_held ? PYC_BLOCKED : PYC_DONE;
}

/* Reads on to the end of one message at most. */
static pyc_progress read_some(pyc_am *am, int32_t rank, pyc_endpoint *endpoint) {
    pyc_am_peer *peer = &am->peers[rank];
    bool has_moved = !peer->filling;
    pyc_progress progress =
        peer->filling ? pyc_stream_receive(endpoint) : read_header(am, rank, endpoint);
    if (!peer->filling)
        return progress;
    while (progress == PYC_DONE && peer->part_index < peer->header.part_count) {
        if (peer->header.next_bytes > INT64_MAX)
            return PYC_DISAGREED;
        has_moved = true;
        endpoint->incoming = frame_for_part(peer);
        progress = endpoint->incoming.left_bytes ? pyc_stream_receive(endpoint) : PYC_DONE;
    }
    if (progress == PYC_DONE) {
        finish_message(am, rank);
        expect_header(peer, endpoint);
    }
    return progress == PYC_BLOCKED && has_moved ? PYC_MOVED : progress;
}

/* ---- One step ---- */

static void read_news(pyc_am *am) {
    pyc_endpoint_table *table = &am->worker.table;
    if (pyc_endpoints_claim(table) != PYC_OK)
        am->link_error = *pyc_last_error();
    pyc_context_lock(am->team.context);
    for (int32_t i = 0; i < table->active_count; i++) {
        int32_t rank = table->active[i];
        pyc_am_peer *peer = &am->peers[rank];
        pyc_endpoint *endpoint = &table->endpoints[rank];
        if (!peer->gone_ns)
            peer->gone_ns = pyc_team_remote(&am->team, rank)->gone_ns;
        if (peer->gone_ns)
            pyc_am_resume(am, rank);
        if (peer->is_lost)
            pyc_endpoints_close_link(table, rank);
        else if (endpoint->cannot_receive && !endpoint->link)
            pyc_am_give_up(am, rank);
        else if (endpoint->is_doubted && peer->is_tcp && endpoint->link)
            pyc_am_acknowledge(am, rank); /* writing shows a reset that only the peer has seen */
        endpoint->is_doubted = false;
    }
    pyc_context_unlock(am->team.context);
}

/* Arming is how a link over shared memory learns that its peer has gone. */
static bool has_ended_in_silence(pyc_am_peer *peer, pyc_link *link, bool was_heard) {
    if (was_heard)
        peer->gone_ns = pyc_now_ns();
    else if (link)
        link->methods->arm(link, POLLIN, &(struct pollfd){0});
    return pyc_now_ns() - peer->gone_ns >= (link ? GRACE_NS : GRACE_NS / 20);
}

/* A shortage in this process says nothing about the peer, and may pass. */
static bool keeps_failing(pyc_am *am, pyc_am_peer *peer) {
    am->link_error = *pyc_last_error();
    if (!peer->failing_ns)
        peer->failing_ns = pyc_now_ns();
    return pyc_now_ns() - peer->failing_ns >= GRACE_NS;
}

static pyc_progress serve_peer(pyc_am *am, int32_t rank) {
    pyc_am_peer *peer = &am->peers[rank];
    pyc_endpoint *endpoint = &am->worker.table.endpoints[rank];
    pyc_progress written = pyc_am_write(am, rank), read = read_some(am, rank, endpoint);
    bool was_heard = read == PYC_MOVED || read == PYC_DONE;
    if (written != PYC_FAILED && read != PYC_FAILED) {
        peer->failing_ns = 0;
    } else if (keeps_failing(am, peer)) {
        pyc_am_give_up(am, rank);
        return PYC_DONE;
    }
    if (endpoint->cannot_receive || read == PYC_DISAGREED ||
        (peer->gone_ns && has_ended_in_silence(peer, endpoint->link, was_heard))) {
        /* The control link tells a death from a reset by the network. */
        if (peer->gone_ns || !endpoint->link->was_reset) {
            lose(am, rank);
        } else if (!pyc_am_reconnect(am, rank)) {
            pyc_fail_errno("repeat messages after a reset");
            am->link_error = *pyc_last_error();
            pyc_am_give_up(am, rank);
        }
        return PYC_DONE;
    }
    if (peer->gone_ns || peer->is_held || peer->failing_ns)
        am->worker.need.longest_sleep_ns = SHORT_TICK_NS;
    else if (was_heard || peer->filling || !pyc_list_is_empty(&peer->unsent))
        peer->used_ns = am->worker.moved_ns;
    else
        pyc_am_pause_if_idle(am, rank);
    return written == PYC_MOVED || read == PYC_MOVED ? PYC_MOVED
           : written == PYC_DONE || was_heard        ? PYC_DONE
                                                     : PYC_BLOCKED;
}

/* Where peers come and go, the lost ones would otherwise slow every step for good. */
static void unlist_lost(pyc_am *am) {
    pyc_endpoint_table *table = &am->worker.table;
    int32_t kept = 0;
    for (int32_t i = 0; i < table->active_count; i++) {
        int32_t rank = table->active[i];
        if (am->peers[rank].is_lost && !table->endpoints[rank].link)
            table->endpoints[rank].is_active = false;
        else
            table->active[kept++] = rank;
    }
    table->active_count = kept;
}

pyc_progress pyc_am_progress(pyc_worker *worker) {
    pyc_am *am = pyc_am_of(worker);
    pyc_endpoint_table *table = &worker->table;
    pyc_progress result = pyc_endpoints_have_news(table) ? PYC_DONE : PYC_BLOCKED;
    if (result == PYC_DONE) {
        read_news(am);
        unlist_lost(am);
    }
    if (pyc_am_resume_ready(am))
        result = PYC_DONE;
    worker->need.is_imminent = worker->need.may_move = true;
    worker->need.longest_sleep_ns = 0;
    for (int32_t i = 0; i < table->active_count; i++) {
        int32_t rank = table->active[i];
        if (table->endpoints[rank].is_paused || am->peers[rank].is_lost)
            continue;
        pyc_progress progress = serve_peer(am, rank);
        if (result != PYC_MOVED && progress != PYC_BLOCKED)
            result = progress;
    }
    return result;
}
