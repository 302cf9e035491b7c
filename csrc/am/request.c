/* Sends and calls. A message is written from its sender's memory as long as the link takes it. What
 * is left is then copied, so a frame is never cut short and a slow peer holds up nobody. */
#include "am/am.h"
#include "base/error.h"
#include "reduce/copy.h"

#include <stdlib.h>

#define STALL_NS (50 * PYC_MS)
/* Longer than the turn of a thread that only polls, as some other libraries keep one. */
#define TAKEN_YIELD_NS (15 * PYC_US)

pyc_am_request *pyc_am_request_create(pyc_am *am, const pyc_am_message *message, bool is_call,
                                      int64_t timeout_ns) {
    uint32_t part_count = message ? message->part_count : 0;
    pyc_am_request *request = malloc(sizeof *request + (2 * part_count + 1) * sizeof(struct iovec));
    if (!request)
        return NULL;
    *request = (pyc_am_request){.work = {.worker = &am->worker, .kind = PYC_REQUEST_ACTIVE_MESSAGE},
                                .stage = message ? PYC_AM_AWAITING_ROOM : PYC_AM_FLUSHING,
                                .is_call = is_call,
                                .timeout_ns = pyc_bounded_ns(timeout_ns)};
    pyc_list_init(&request->node);
    pyc_list_init(&request->unsent.node);
    if (!message)
        return request;
    request->message = *message;
    request->header = (pyc_am_header){.queue = message->queue,
                                      .kind = message->kind,
                                      .id = message->id,
                                      .part_count = part_count,
                                      .next_bytes = part_count ? message->parts[0].count : 0};
    pyc_frame *frame = &request->unsent.frame;
    *frame = pyc_frame_of(request->parts, &request->header, sizeof request->header);
    for (uint32_t i = 0; i < part_count; i++) {
        pyc_frame_add(frame, &message->parts[i].count, i ? sizeof(uint64_t) : 0);
        pyc_frame_add(frame, message->parts[i].data, message->parts[i].count);
    }
    return request;
}

/* ---- The stages ---- */

static pyc_status out_of_memory(void) {
    return pyc_fail(PYC_ERROR_SYSTEM,
                    "there is no memory to hold a message until its peer reads it");
}

static pyc_status fail_for_loss(const pyc_am *am, int32_t rank) {
    if (!am->peers[rank].was_given_up)
        return pyc_fail(PYC_ERROR_PEER_LOST, "the peer is lost");
    return pyc_fail(PYC_ERROR_NETWORK, "this process had to give up its link to rank %d: %.900s",
                    rank, am->link_error.message);
}

static pyc_status send_to_self(pyc_am *am, pyc_am_request *request) {
    pyc_am_received *received = pyc_am_received_create(am->team.rank, &request->header);
    for (uint32_t i = 0; received && i < request->message.part_count; i++) {
        const pyc_part *part = &request->message.parts[i];
        received->parts[i] = (pyc_part){pyc_am_allocate_part(part->count), part->count};
        received->bytes += part->count;
        if (!received->parts[i].data) {
            pyc_am_received_free(received);
            received = NULL;
        } else if (part->count) {
            pyc_copy(received->parts[i].data, part->data, part->count);
        }
    }
    if (!(request->was_sent = received))
        return pyc_fail(PYC_ERROR_SYSTEM, "there is no memory to copy a message");
    pyc_am_deliver(am, received);
    return PYC_OK;
}

/* Lets go of the sender's parts. */
static pyc_status stop_writing(pyc_am *am, pyc_am_request *request) {
    int32_t rank = request->message.peer;
    pyc_am_unsent *unsent = &request->unsent;
    request->stage = PYC_AM_AWAITING_REPLY;
    if ((request->was_sent = !unsent->frame.left_bytes))
        return PYC_OK;
    if (am->peers[rank].is_lost)
        return fail_for_loss(am, rank);
    pyc_am_unsent *copy = pyc_am_copy(&unsent->frame);
    pyc_am_replace(am, rank, unsent, copy);
    if ((request->was_sent = copy))
        return PYC_OK;
    pyc_am_forget(&am->peers[rank], request->header.sequence, request->header.sequence);
    pyc_status status = out_of_memory();
    if (unsent->has_begun) { /* the frame cannot be finished */
        am->link_error = *pyc_last_error();
        pyc_am_give_up(am, rank);
        pyc_worker_wake_poller(&am->worker);
    }
    return status;
}

static bool is_small(const pyc_am_request *request) {
    return request->unsent.frame.left_bytes <= PYC_AM_SMALL_BYTES;
}

static pyc_status start_writing(pyc_am *am, pyc_am_request *request) {
    int32_t rank = request->message.peer;
    pyc_am_peer *peer = &am->peers[rank];
    request->stage = PYC_AM_AWAITING_REPLY;
    if (request->is_call)
        pyc_list_insert_before(am->calls.next, &request->node);
    if (rank == am->team.rank)
        return send_to_self(am, request);
    if (peer->is_lost)
        return fail_for_loss(am, rank);
    pyc_am_activate(am, rank);
    if (peer->is_tcp && !pyc_am_keep(peer, request))
        return out_of_memory();
    bool was_small = is_small(request);
    request->stage = PYC_AM_WRITING;
    pyc_am_enqueue(am, rank, &request->unsent);
    pyc_am_write(am, rank);
    pyc_endpoint *endpoint = &am->worker.table.endpoints[rank];
    if (endpoint->outgoing.left_bytes)
        pyc_worker_wake_poller(&am->worker);
    return was_small ? stop_writing(am, request) : PYC_OK;
}

static bool is_stage_over(const pyc_am *am, const pyc_am_request *request) {
    const pyc_endpoint_table *table = &am->worker.table;
    const pyc_am_peer *peer = &am->peers[request->message.peer];
    if (am->worker.is_closed)
        return true;
    switch (request->stage) {
    case PYC_AM_AWAITING_ROOM:
        return request->message.queue != PYC_AM_REQUESTS ||
               peer->owned_bytes < PYC_AM_UNSENT_MAX_BYTES;
    case PYC_AM_WRITING:
        return !request->unsent.frame.left_bytes || peer->is_lost;
    case PYC_AM_AWAITING_REPLY:
        return !request->is_call || request->reply || peer->is_lost;
    case PYC_AM_FLUSHING:
        break;
    }
    for (int32_t i = 0; i < table->active_count; i++) {
        if (!pyc_list_is_empty(&am->peers[table->active[i]].unsent))
            return false;
    }
    return true;
}

/* `error` is NULL for success. */
static void end(pyc_am *am, pyc_am_request *request, const pyc_error *error) {
    if (error)
        pyc_request_note_error(&request->work, error);
    if (request->stage == PYC_AM_WRITING)
        stop_writing(am, request);
    pyc_list_remove(&request->node);
    if (error && request->reply) {
        if (am->worker.is_closed)
            pyc_am_received_free(request->reply);
        else
            pyc_am_deliver(am, request->reply); /* as if it had come late */
        request->reply = NULL;
    }
    pyc_request_finish(&request->work, NULL);
}

static void end_with(pyc_am *am, pyc_am_request *request, pyc_status status) {
    end(am, request, status == PYC_OK ? NULL : pyc_last_error());
}

/* Takes the request as far as it goes without waiting. */
static void advance(pyc_am *am, pyc_am_request *request) {
    while (!pyc_request_is_done(&request->work) && is_stage_over(am, request)) {
        pyc_status status = PYC_OK;
        if (am->worker.is_closed)
            status = pyc_fail_with(&pyc_am_closed_error);
        else if (request->stage == PYC_AM_AWAITING_ROOM)
            status = start_writing(am, request);
        else if (request->stage == PYC_AM_WRITING)
            status = stop_writing(am, request);
        else if (request->is_call && !request->reply)
            status = fail_for_loss(am, request->message.peer);
        else
            end(am, request, NULL);
        if (status != PYC_OK)
            end_with(am, request, status);
    }
}

/* ---- Waiting ---- */

void pyc_am_request_try(pyc_am_request *request) {
    pyc_am *am = pyc_am_of(request->work.worker);
    int32_t rank = request->message.peer;
    pyc_worker_lock(&am->worker);
    if (is_small(request) || rank == am->team.rank || am->peers[rank].is_lost ||
        am->worker.is_closed)
        advance(am, request);
    if (!pyc_request_is_done(&request->work) && request->timeout_ns == 0)
        end_with(am, request, pyc_fail(PYC_ERROR_TIMEOUT, "timed out"));
    pyc_worker_unlock(&am->worker);
}

static bool can_advance(pyc_worker *worker, const pyc_waiter *waiter) {
    return is_stage_over(pyc_am_of(worker), (const pyc_am_request *)waiter->work);
}

/* When its stage ends at the latest. Writing goes on for as long as the link takes more. */
static int64_t deadline_of(pyc_am_request *request, const pyc_wait *wait, int64_t now_ns) {
    if (request->stage != PYC_AM_WRITING)
        return wait->start_ns + request->timeout_ns;
    if (request->left_bytes != request->unsent.frame.left_bytes)
        request->written_ns = now_ns;
    request->left_bytes = request->unsent.frame.left_bytes;
    return request->written_ns + STALL_NS;
}

bool pyc_am_request_wait(pyc_am_request *request, pyc_wait *wait, int64_t now_ns,
                         int64_t until_ns) {
    pyc_worker *worker = request->work.worker;
    pyc_am *am = pyc_am_of(worker);
    pyc_waiter waiter = {.is_served = can_advance,
                         .work = &request->work,
                         .policy = {.yield_ns = PYC_YIELD_NS, .taken_ns = TAKEN_YIELD_NS},
                         .wait = wait};
    pyc_worker_lock(worker);
    advance(am, request);
    while (!pyc_request_is_done(&request->work) && now_ns < until_ns) {
        pyc_am_stage stage = request->stage;
        int64_t deadline_ns = deadline_of(request, wait, now_ns);
        if (!pyc_worker_wait(worker, &waiter, PYC_MIN(deadline_ns, until_ns))) {
            now_ns = pyc_now_ns();
            if (now_ns < deadline_of(request, wait, now_ns))
                continue;
            pyc_status status = stage == PYC_AM_WRITING ? stop_writing(am, request)
                                                        : pyc_fail(PYC_ERROR_TIMEOUT, "timed out");
            if (status != PYC_OK)
                end_with(am, request, status);
        }
        advance(am, request);
        if (!pyc_request_is_done(&request->work))
            wait->alert_ns = now_ns = pyc_now_ns();
    }
    pyc_worker_unlock(worker);
    return pyc_request_is_done(&request->work);
}

void pyc_am_request_cancel(pyc_am_request *request, const pyc_error *error) {
    pyc_worker *worker = request->work.worker;
    pyc_worker_lock(worker);
    end(pyc_am_of(worker), request, error);
    pyc_worker_unlock(worker);
}
