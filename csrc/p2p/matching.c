/* Which send meets which receive, and what becomes of each request. No I/O happens here. */
#include "base/error.h"
#include "base/memory.h"
#include "base/tuning.h"
#include "p2p/p2p.h"
#include "reduce/copy.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

static pyc_signature signature_of(bool is_send, int32_t rank, const pyc_p2p_header *header) {
    return (pyc_signature){.tag = header->tag,
                           .count = header->count,
                           .detail = header->label,
                           .root = rank,
                           .collective = is_send ? PYC_SIGNATURE_SEND : PYC_SIGNATURE_RECEIVE,
                           .dtype = (uint8_t)header->dtype};
}

pyc_signature pyc_p2p_signature(const pyc_p2p *p2p, const pyc_p2p_request *request) {
    pyc_signature call =
        signature_of(request->role == PYC_P2P_SEND, request->work.peer, &request->header);
    call.sequence = pyc_recorder_calls(&p2p->membership->recorder);
    if (request->role == PYC_P2P_RECEIVE)
        call.op = request->flags & PYC_RECEIVE_PROBE ? PYC_SIGNATURE_PROBES
                  : request->flags & PYC_RECEIVE_ALLOCATE && !request->allocated
                      ? PYC_SIGNATURE_ANY_COUNT
                      : 0;
    return call;
}

static uint64_t unexpected_bytes(const pyc_p2p_header *header) {
    return sizeof(pyc_p2p_request) + (header->kind == PYC_P2P_EAGER ? pyc_p2p_bytes(header) : 0);
}

static void count_pending(pyc_p2p *p2p, int32_t peer, int change) {
    *(peer == PYC_ANY_RANK ? &p2p->pending_from_any : &p2p->peers[peer].pending) += change;
}

static void set_peer(pyc_p2p *p2p, pyc_p2p_request *receive, int32_t rank) {
    count_pending(p2p, receive->work.peer, -1);
    count_pending(p2p, receive->work.peer = rank, +1);
}

static pyc_p2p_request *request_at(pyc_list *node) {
    return PYC_CONTAINER_OF(node, pyc_p2p_request, all);
}

static void unmatch(pyc_p2p_request *request) {
    if (!request->entries[0].table) /* as for most, which meet their match at once */
        return;
    pyc_match_remove(&request->entries[0]);
    pyc_match_remove(&request->entries[1]);
}

/* Gives the array what it has room for. */
static void note_truncation(const pyc_p2p *p2p, pyc_p2p_request *receive) {
    const pyc_team *team = p2p->worker.team;
    if (receive->room.count)
        pyc_copy(receive->room.data, receive->allocated, receive->room.count);
    pyc_error error = {.status = PYC_ERROR_TRUNCATED, .group_survives = true};
    pyc_error_append(&error,
                     "rank %d sent %" PRIu64 " bytes with tag %" PRId64
                     ", but the receive on rank %d has room for %" PRIu64
                     ", so the rest is lost. Give it a larger array; probe tells the size.",
                     team->names[receive->work.peer], pyc_p2p_bytes(&receive->header),
                     receive->header.tag, team->names[team->rank], receive->room.count);
    pyc_error_blame(&error, team->names[receive->work.peer]);
    pyc_request_note_error(&receive->work, &error);
}

/* Only a sendrecv's second half to end finishes its work. */
static void finish(pyc_p2p_request *request, const pyc_error *error) {
    pyc_p2p_request *partner = request->partner;
    if (partner) {
        pyc_p2p_request *receive = request->role == PYC_P2P_SEND ? partner : request;
        if (error)
            pyc_request_note_error(&receive->work, error);
        if (receive == request) {
            receive->has_ended = true;
            return;
        }
        receive->partner = NULL;
        pyc_request_finish(&request->work, NULL);
        if (!(request = receive)->has_ended)
            return;
    }
    if (request->allocated && (error || request->work.status || request->work.is_detached)) {
        free(request->allocated);
        request->allocated = NULL;
    }
    pyc_request_finish(&request->work, error);
}

static void end(pyc_p2p *p2p, pyc_p2p_request *request, const pyc_error *error) {
    unmatch(request);
    pyc_list_remove(&request->queue);
    pyc_list_remove(&request->all);
    if (request->role == PYC_P2P_UNEXPECTED) {
        p2p->unexpected_bytes -= unexpected_bytes(&request->header);
        free(request);
        return;
    }
    pyc_revoke(&request->token);
    count_pending(p2p, request->work.peer, -1);
    if (request->allocated && !error && !(request->flags & PYC_RECEIVE_ALLOCATE))
        note_truncation(p2p, request);
    if (request->posted_ns)
        pyc_trace_add_transfer(&p2p->membership->recorder,
                               &(pyc_recorded_call){pyc_p2p_signature(p2p, request),
                                                    request->posted_ns, pyc_now_ns(),
                                                    error ? (pyc_status)error->status : PYC_OK});
    finish(request, error);
}

void pyc_p2p_end_unmatched(pyc_p2p *p2p, pyc_p2p_request *receive, const pyc_error *error) {
    if (!error) {
        receive->posted_ns = 0; /* a loop that polls would flood the trace */
        set_peer(p2p, receive, PYC_ANY_RANK);
    }
    end(p2p, receive, error);
}

static void send_header(pyc_p2p *p2p, pyc_p2p_request *request, pyc_p2p_kind kind) {
    request->header.kind = (uint16_t)kind;
    pyc_list_insert_before(&p2p->peers[request->work.peer].outgoing, &request->queue);
}

static void send_rts(pyc_p2p *p2p, pyc_p2p_request *send) {
    const pyc_team *team = p2p->worker.team;
    /* Two copies on two cores are quicker, if the sender has nothing else to do. */
    if ((send->work.is_background || send->partner) && pyc_single_copy_is_allowed &&
        team->uses_shared_memory && pyc_team_is_local(team, send->work.peer) &&
        pyc_p2p_bytes(&send->header) >= PYC_SINGLE_COPY_MIN_BYTES)
        send->header.source =
            (pyc_p2p_source){pyc_expose(&send->token), (uintptr_t)send->data, getpid()};
    send_header(p2p, send, PYC_P2P_RTS);
}

static void answer_rts(pyc_p2p *p2p, pyc_p2p_request *receive, const pyc_p2p_header *rts) {
    pyc_p2p_peer *peer = &p2p->peers[receive->work.peer];
    receive->header.source = rts->source;
    if (rts->source.pid && !peer->cannot_read &&
        pyc_team_is_local(p2p->worker.team, receive->work.peer))
        pyc_list_insert_before(&peer->reading, &receive->queue);
    else
        send_header(p2p, receive, PYC_P2P_CTS);
}

/* ---- Failing ---- */

static void disconnect(pyc_p2p *p2p, int32_t rank) {
    pyc_endpoint *endpoint = &p2p->worker.table.endpoints[rank];
    endpoint->cannot_send = endpoint->cannot_receive = true;
    endpoint->outgoing = endpoint->incoming = (pyc_frame){0};
    p2p->peers[rank].filling = NULL;
    p2p->peers[rank].is_held = p2p->peers[rank].awaits_source = false;
}

void pyc_p2p_fail_peer(pyc_p2p *p2p, int32_t rank, const pyc_error *error) {
    if (rank != PYC_ANY_RANK)
        disconnect(p2p, rank);
    PYC_LIST_FOR_EACH (node, &p2p->requests) {
        if (request_at(node)->work.peer != rank)
            continue;
        if (rank != PYC_ANY_RANK)
            p2p->peers[rank].was_reported |= request_at(node)->is_from_any;
        end(p2p, request_at(node), error);
    }
    PYC_LIST_FOR_EACH (node, &p2p->unexpected) {
        pyc_p2p_request *message = request_at(node);
        bool has_arrived = message->entries[0].table && message->header.kind == PYC_P2P_EAGER;
        if (message->work.peer == rank && !has_arrived)
            end(p2p, message, error);
    }
}

void pyc_p2p_fail_all(pyc_p2p *p2p, const pyc_error *error) {
    for (int32_t rank = 0; p2p->peers && rank < p2p->worker.team->size; rank++)
        disconnect(p2p, rank);
    PYC_LIST_FOR_EACH (node, &p2p->requests)
        end(p2p, request_at(node), error);
    PYC_LIST_FOR_EACH (node, &p2p->unexpected)
        end(p2p, request_at(node), error);
}

void pyc_p2p_break_group(pyc_p2p *p2p) {
    pyc_error failure = pyc_membership_abort(p2p->membership, pyc_last_error());
    pyc_p2p_fail_all(p2p, &failure);
}

/* ---- Matching ---- */

static pyc_p2p_request *take(pyc_match_entry *entry, size_t index) {
    if (!entry)
        return NULL;
    pyc_p2p_request *request = PYC_CONTAINER_OF(entry - index, pyc_p2p_request, entries);
    unmatch(request);
    return request;
}

static uint64_t number_of(pyc_match_entry *entry) {
    return entry ? PYC_CONTAINER_OF(entry, pyc_p2p_request, entries)->number : UINT64_MAX;
}

static pyc_match_entry *older(pyc_match_entry *a, pyc_match_entry *b) {
    return number_of(a) < number_of(b) ? a : b;
}

static pyc_match_entry *oldest_posted(const pyc_p2p *p2p, pyc_match_table *table, int32_t rank,
                                      int64_t tag) {
    pyc_match_entry *named = pyc_match_oldest(table, rank, tag);
    return p2p->pending_from_any ? older(pyc_match_oldest(table, PYC_ANY_RANK, tag), named) : named;
}

static pyc_p2p_request *take_receive(pyc_p2p *p2p, int32_t rank, int64_t tag) {
    pyc_match_entry *oldest = oldest_posted(p2p, &p2p->posted_receives, rank, tag);
    if (p2p->posted_for_any_tag.key_count && tag >= 0)
        oldest = older(oldest_posted(p2p, &p2p->posted_for_any_tag, rank, PYC_ANY_TAG), oldest);
    return take(oldest, 0);
}

static pyc_match_entry *oldest_of_any_tag(pyc_p2p *p2p, int32_t rank) {
    pyc_list *sends = &p2p->peers[rank].unmatched;
    return pyc_list_is_empty(sends)
               ? NULL
               : PYC_CONTAINER_OF(sends->next, pyc_p2p_request, queue)->entries;
}

/* The oldest unmatched send that a receive would take. */
static pyc_p2p_request *find_send(pyc_p2p *p2p, const pyc_p2p_request *receive) {
    int32_t peer = receive->work.peer;
    const pyc_endpoint_table *table = &p2p->worker.table;
    pyc_match_entry *oldest;
    if (!(receive->flags & PYC_RECEIVE_ANY_TAG)) {
        if ((oldest = pyc_match_oldest(&p2p->unmatched_sends, peer, receive->header.tag)))
            oldest -= peer == PYC_ANY_RANK;
    } else {
        oldest = oldest_of_any_tag(p2p, peer == PYC_ANY_RANK ? p2p->worker.team->rank : peer);
        for (int32_t i = 0; peer == PYC_ANY_RANK && i < table->active_count; i++)
            oldest = older(oldest_of_any_tag(p2p, table->active[i]), oldest);
    }
    return oldest ? PYC_CONTAINER_OF(oldest, pyc_p2p_request, entries) : NULL;
}

static void take_envelope(pyc_p2p_request *receive, const pyc_p2p_header *sent) {
    memcpy(&receive->header, sent, offsetof(pyc_p2p_header, source));
}

static bool fits(const pyc_p2p_request *receive, const pyc_p2p_header *sent) {
    const pyc_p2p_header *wanted = &receive->header;
    return (receive->flags & PYC_RECEIVE_UNTYPED ||
            (wanted->dtype == sent->dtype && wanted->label == sent->label)) &&
           (receive->flags & (PYC_RECEIVE_SHORTER | PYC_RECEIVE_ALLOCATE) ||
            pyc_p2p_bytes(wanted) == pyc_p2p_bytes(sent));
}

/* A send that is too long is taken whole too, so that its sender and its link go on as usual. */
static bool make_room(pyc_p2p *p2p, pyc_p2p_request *receive, uint64_t bytes) {
    uint64_t room_bytes = pyc_p2p_bytes(&receive->header);
    if (bytes <= room_bytes && !(receive->flags & PYC_RECEIVE_ALLOCATE))
        return true;
    receive->room = (pyc_part){receive->data, room_bytes};
    if ((receive->data = receive->allocated = pyc_array_memory_allocate(bytes)))
        return true;
    pyc_fail_errno("allocate a message that has come");
    pyc_p2p_break_group(p2p);
    return false;
}

/* Binds a receive to a send. If they disagree, or memory is short, all requests fail. */
static bool bind(pyc_p2p *p2p, pyc_p2p_request *receive, int32_t rank, const pyc_p2p_header *sent) {
    set_peer(p2p, receive, rank);
    if (fits(receive, sent)) {
        if (receive->flags && !make_room(p2p, receive, pyc_p2p_bytes(sent)))
            return false;
        take_envelope(receive, sent);
        return true;
    }

    const pyc_team *team = p2p->worker.team;
    pyc_signature own = pyc_p2p_signature(p2p, receive),
                  their = signature_of(true, team->rank, sent);
    pyc_error error = pyc_describe_transfer_mismatch(team, &own, &their);
    pyc_membership_lock(p2p->membership);
    pyc_membership_fail(p2p->membership, own.sequence, &error);
    pyc_membership_conclude(p2p->membership);
    pyc_membership_unlock(p2p->membership);
    pyc_p2p_fail_all(p2p, pyc_last_error());
    return false;
}

/* `sent` is an unexpected message, or a send to this very rank. */
static void deliver(pyc_p2p *p2p, pyc_p2p_request *receive, pyc_p2p_request *sent) {
    if (!bind(p2p, receive, sent->work.peer, &sent->header))
        return;
    if (sent->header.kind == PYC_P2P_RTS) {
        answer_rts(p2p, receive, &sent->header);
    } else {
        if (sent->header.count)
            memmove(receive->data, sent->data, pyc_p2p_bytes(&sent->header));
        end(p2p, receive, NULL);
    }
    end(p2p, sent, NULL);
}

static void answer_probe(pyc_p2p *p2p, pyc_p2p_request *probe, const pyc_p2p_request *sent) {
    set_peer(p2p, probe, sent->work.peer);
    take_envelope(probe, &sent->header);
    end(p2p, probe, NULL);
}

static void keep_unmatched(pyc_p2p *p2p, pyc_p2p_request *sent) {
    int32_t rank = sent->work.peer;
    int64_t tag = sent->header.tag;
    sent->number = p2p->next_number++;
    pyc_match_add(&p2p->unmatched_sends, &sent->entries[0], rank, tag);
    pyc_match_add(&p2p->unmatched_sends, &sent->entries[1], PYC_ANY_RANK, tag);
    if (tag >= 0)
        pyc_list_insert_before(&p2p->peers[rank].unmatched, &sent->queue);
    PYC_LIST_FOR_EACH (node, &p2p->probes) {
        pyc_p2p_request *probe = PYC_CONTAINER_OF(node, pyc_p2p_request, queue);
        if ((probe->work.peer == rank || probe->work.peer == PYC_ANY_RANK) &&
            (probe->flags & PYC_RECEIVE_ANY_TAG ? tag >= 0 : probe->header.tag == tag))
            answer_probe(p2p, probe, sent);
    }
}

static void offer(pyc_p2p *p2p, pyc_p2p_request *sent) {
    pyc_p2p_request *receive = take_receive(p2p, sent->work.peer, sent->header.tag);
    if (receive)
        deliver(p2p, receive, sent);
    else if (p2p->is_leaving && sent->header.kind == PYC_P2P_RTS)
        send_header(p2p, sent, PYC_P2P_DECLINE);
    else
        keep_unmatched(p2p, sent);
}

/* NULL if there is no room for it. */
static pyc_p2p_request *new_unexpected(pyc_p2p *p2p, int32_t rank, const pyc_p2p_header *header) {
    uint64_t bytes = unexpected_bytes(header);
    pyc_p2p_request *message =
        p2p->unexpected_bytes + bytes <= PYC_UNEXPECTED_MAX_BYTES ? malloc(bytes) : NULL;
    if (!message)
        return NULL;
    p2p->unexpected_bytes += bytes;
    *message = (pyc_p2p_request){.work.peer = rank,
                                 .role = PYC_P2P_UNEXPECTED,
                                 .header = *header,
                                 .data = (char *)(message + 1)};
    pyc_list_init(&message->queue);
    pyc_list_insert_before(&p2p->unexpected, &message->all);
    return message;
}

static void send_to_self(pyc_p2p *p2p, pyc_p2p_request *send) {
    uint64_t bytes = pyc_p2p_bytes(&send->header);
    pyc_p2p_request *receive = take_receive(p2p, send->work.peer, send->header.tag), *copy;
    bool may_copy =
        (send->flags & (PYC_SEND_BUFFER_SELF | PYC_SEND_SYNCHRONOUS)) == PYC_SEND_BUFFER_SELF &&
        (!send->work.is_background || bytes <= PYC_EAGER_MAX_BYTES);
    if (receive) {
        deliver(p2p, receive, send);
    } else if (may_copy && (copy = new_unexpected(p2p, send->work.peer, &send->header))) {
        if (bytes)
            pyc_copy(copy->data, send->data, bytes);
        keep_unmatched(p2p, copy);
        end(p2p, send, NULL);
    } else {
        keep_unmatched(p2p, send);
    }
}

static void match_receive(pyc_p2p *p2p, pyc_p2p_request *receive) {
    pyc_p2p_request *sent = find_send(p2p, receive);
    bool is_probe = receive->flags & PYC_RECEIVE_PROBE;
    if (sent && is_probe)
        answer_probe(p2p, receive, sent);
    else if (sent)
        deliver(p2p, receive, sent);
    else if (is_probe)
        pyc_list_insert_before(&p2p->probes, &receive->queue);
    else
        pyc_match_add(receive->flags & PYC_RECEIVE_ANY_TAG ? &p2p->posted_for_any_tag
                                                           : &p2p->posted_receives,
                      &receive->entries[0], receive->work.peer, receive->header.tag);
}

void pyc_p2p_enter(pyc_p2p *p2p, pyc_p2p_request *request) {
    pyc_request_begin(&request->work, &p2p->worker);
    request->number = request->header.id = p2p->next_number++;
    pyc_list_insert_before(&p2p->requests, &request->all);
    count_pending(p2p, request->work.peer, +1);
}

void pyc_p2p_match(pyc_p2p *p2p, pyc_p2p_request *request) {
    if (request->role == PYC_P2P_RECEIVE)
        match_receive(p2p, request);
    else if (request->work.peer == p2p->worker.team->rank)
        send_to_self(p2p, request);
    else if (pyc_p2p_bytes(&request->header) <= PYC_EAGER_MAX_BYTES &&
             !(request->flags & PYC_SEND_SYNCHRONOUS))
        send_header(p2p, request, PYC_P2P_EAGER);
    else
        send_rts(p2p, request);
}

void pyc_p2p_was_written(pyc_p2p *p2p, pyc_p2p_request *request) {
    int32_t peer = request->work.peer;
    pyc_list_remove(&request->queue);
    if (request->header.kind == PYC_P2P_RTS)
        pyc_match_add(&p2p->awaiting_cts, &request->entries[0], peer, (int64_t)request->header.id);
    else if (request->header.kind == PYC_P2P_CTS)
        pyc_list_insert_before(&p2p->peers[peer].cleared, &request->queue);
    else if (request->header.kind == PYC_P2P_READING)
        pyc_list_insert_before(&p2p->peers[peer].reading, &request->queue);
    else
        end(p2p, request, NULL);
}

void pyc_p2p_was_read(pyc_p2p *p2p, pyc_p2p_request *request, bool has_succeeded) {
    pyc_list_remove(&request->queue);
    p2p->peers[request->work.peer].cannot_read |= !has_succeeded;
    bool is_whole = request->read_bytes == pyc_p2p_bytes(&request->header);
    send_header(p2p, request,
                !has_succeeded ? PYC_P2P_CTS
                : is_whole     ? PYC_P2P_FIN
                               : PYC_P2P_READING);
}

void pyc_p2p_was_filled(pyc_p2p *p2p, pyc_p2p_request *request) {
    if (request->role == PYC_P2P_UNEXPECTED)
        offer(p2p, request); /* its receive may have been posted meanwhile */
    else
        end(p2p, request, NULL);
}

/* ---- Headers that arrive. Each function gives false if the header makes no sense. ---- */

static void keep_unexpected(pyc_p2p *p2p, int32_t rank) {
    pyc_p2p_peer *peer = &p2p->peers[rank];
    pyc_p2p_request *message = new_unexpected(p2p, rank, &peer->arriving);
    if ((peer->is_held = !message))
        return;
    if (peer->arriving.kind == PYC_P2P_EAGER)
        peer->filling = message;
    else
        offer(p2p, message);
}

static bool take_send(pyc_p2p *p2p, int32_t rank) {
    pyc_p2p_peer *peer = &p2p->peers[rank];
    const pyc_p2p_header *sent = &peer->arriving;
    bool is_eager = sent->kind == PYC_P2P_EAGER;
    uint64_t bytes;
    if (sent->dtype >= PYC_DTYPE_COUNT ||
        __builtin_mul_overflow(sent->count, pyc_dtype_bytes((pyc_dtype)sent->dtype), &bytes) ||
        (is_eager && bytes > PYC_EAGER_MAX_BYTES))
        return false;
    pyc_p2p_request *receive = take_receive(p2p, rank, sent->tag);
    if (!receive)
        keep_unexpected(p2p, rank);
    else if (!bind(p2p, receive, rank, sent))
        return true;
    else if (is_eager)
        peer->filling = receive;
    else
        answer_rts(p2p, receive, sent);
    return true;
}

static bool take_answer(pyc_p2p *p2p, int32_t rank) {
    const pyc_p2p_header *answer = &p2p->peers[rank].arriving;
    pyc_match_entry *entry = pyc_match_oldest(&p2p->awaiting_cts, rank, (int64_t)answer->id);
    if (!entry)
        return false;
    if (answer->kind == PYC_P2P_READING) {
        PYC_CONTAINER_OF(entry, pyc_p2p_request, entries)->moved_bytes +=
            PYC_SINGLE_COPY_STEP_BYTES;
        return true;
    }
    pyc_p2p_request *send = take(entry, 0);
    if (answer->kind == PYC_P2P_FIN) {
        end(p2p, send, NULL);
        return true;
    }
    if (answer->kind == PYC_P2P_CTS) {
        send_header(p2p, send, PYC_P2P_DATA);
        return true;
    }
    pyc_signature call = pyc_p2p_signature(p2p, send);
    pyc_membership_lock(p2p->membership);
    pyc_error error = pyc_describe_loss(p2p->membership, &call, rank, PYC_LOSS_LEFT);
    error.group_survives = p2p->membership->keeps_going;
    pyc_membership_unlock(p2p->membership);
    end(p2p, send, &error);
    return true;
}

static bool take_data(pyc_p2p_peer *peer) {
    if (pyc_list_is_empty(&peer->cleared))
        return false;
    peer->filling = PYC_CONTAINER_OF(peer->cleared.next, pyc_p2p_request, queue);
    pyc_list_remove(&peer->filling->queue);
    return true;
}

void pyc_p2p_take_header(pyc_p2p *p2p, int32_t rank) {
    pyc_p2p_peer *peer = &p2p->peers[rank];
    uint32_t kind = peer->arriving.kind;
    if (!peer->is_held)
        peer->lost_ns = 0; /* what a dead rank has sent comes before the news of its death */
    peer->is_held = false;
    bool is_valid = kind <= PYC_P2P_RTS   ? take_send(p2p, rank)
                    : kind <= PYC_P2P_FIN ? take_answer(p2p, rank)
                                          : kind == PYC_P2P_DATA && take_data(peer);
    if (!is_valid) {
        pyc_fail(PYC_ERROR_NETWORK, "rank %d sent a point-to-point frame that makes no sense.",
                 p2p->worker.team->names[rank]);
        pyc_p2p_break_group(p2p);
    }
}

void pyc_p2p_decline_all(pyc_p2p *p2p) {
    p2p->is_leaving = true;
    PYC_LIST_FOR_EACH (node, &p2p->requests) {
        if (pyc_p2p_is_unmatched(request_at(node)) ||
            request_at(node)->entries[0].table == &p2p->unmatched_sends)
            end(p2p, request_at(node), &pyc_destroyed_error);
    }
    PYC_LIST_FOR_EACH (node, &p2p->unexpected) {
        pyc_p2p_request *message = request_at(node);
        if (message->entries[0].table && message->header.kind == PYC_P2P_RTS) {
            unmatch(message);
            pyc_list_remove(&message->queue);
            send_header(p2p, message, PYC_P2P_DECLINE);
        } else if (message->entries[0].table) {
            end(p2p, message, NULL);
        }
    }
}
