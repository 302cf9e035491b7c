/* Which send meets which receive, and what becomes of each request. No I/O happens here. */
#include "base/error.h"
#include "base/tuning.h"
#include "p2p/p2p.h"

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
    return call;
}

static uint64_t unexpected_bytes(const pyc_p2p_header *header) {
    return sizeof(pyc_p2p_request) + (header->kind == PYC_P2P_EAGER ? pyc_p2p_bytes(header) : 0);
}

static void count_pending(pyc_p2p *p2p, int32_t peer, int change) {
    *(peer == PYC_ANY_RANK ? &p2p->pending_from_any : &p2p->peers[peer].pending) += change;
}

static pyc_p2p_request *request_at(pyc_list *node) {
    return PYC_CONTAINER_OF(node, pyc_p2p_request, all);
}

static void unmatch(pyc_p2p_request *request) {
    pyc_match_remove(&request->entries[0]);
    pyc_match_remove(&request->entries[1]);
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
    if (p2p->membership->recorder.trace)
        pyc_trace_add_transfer(&p2p->membership->recorder,
                               &(pyc_recorded_call){pyc_p2p_signature(p2p, request),
                                                    request->posted_ns, pyc_now_ns(),
                                                    error ? (pyc_status)error->status : PYC_OK});
    pyc_request_finish(&request->work, error);
}

static void send_header(pyc_p2p *p2p, pyc_p2p_request *request, pyc_p2p_kind kind) {
    request->header.kind = kind;
    pyc_list_insert_before(&p2p->peers[request->work.peer].outgoing, &request->queue);
}

static void send_rts(pyc_p2p *p2p, pyc_p2p_request *send) {
    const pyc_team *team = p2p->worker.team;
    /* Two copies on two cores are quicker, if the sender has nothing else to do. */
    if (send->work.is_background && pyc_single_copy_is_allowed && team->uses_shared_memory &&
        pyc_team_is_local(team, send->work.peer) &&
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
        if (request_at(node)->work.peer == rank)
            end(p2p, request_at(node), error);
    }
    PYC_LIST_FOR_EACH (node, &p2p->unexpected) {
        if (request_at(node)->work.peer == rank && !request_at(node)->entries[0].table)
            end(p2p, request_at(node), error);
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

static pyc_p2p_request *take_receive(pyc_p2p *p2p, int32_t rank, int64_t tag) {
    pyc_match_entry *named = pyc_match_oldest(&p2p->posted_receives, rank, tag);
    pyc_match_entry *any =
        p2p->pending_from_any ? pyc_match_oldest(&p2p->posted_receives, PYC_ANY_RANK, tag) : NULL;
    return take(number_of(any) < number_of(named) ? any : named, 0);
}

/* Binds a receive to a send. If they disagree, all requests fail. */
static bool bind(pyc_p2p *p2p, pyc_p2p_request *receive, int32_t rank, const pyc_p2p_header *sent) {
    count_pending(p2p, receive->work.peer, -1);
    count_pending(p2p, receive->work.peer = rank, +1);
    const pyc_p2p_header *wanted = &receive->header;
    receive->header.id = sent->id;
    if (wanted->dtype == sent->dtype && wanted->count == sent->count &&
        wanted->label == sent->label)
        return true;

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

static void offer(pyc_p2p *p2p, pyc_p2p_request *sent) {
    pyc_p2p_request *receive = take_receive(p2p, sent->work.peer, sent->header.tag);
    if (receive) {
        deliver(p2p, receive, sent);
    } else if (p2p->is_leaving && sent->header.kind == PYC_P2P_RTS) {
        send_header(p2p, sent, PYC_P2P_DECLINE);
    } else {
        pyc_match_add(&p2p->unmatched_sends, &sent->entries[0], sent->work.peer, sent->header.tag);
        pyc_match_add(&p2p->unmatched_sends, &sent->entries[1], PYC_ANY_RANK, sent->header.tag);
    }
}

void pyc_p2p_match(pyc_p2p *p2p, pyc_p2p_request *request) {
    int32_t peer = request->work.peer;
    int64_t tag = request->header.tag;
    request->number = request->header.id = p2p->next_number++;
    pyc_list_insert_before(&p2p->requests, &request->all);
    count_pending(p2p, peer, +1);
    if (request->role == PYC_P2P_RECEIVE) {
        pyc_p2p_request *sent =
            take(pyc_match_oldest(&p2p->unmatched_sends, peer, tag), peer == PYC_ANY_RANK);
        if (sent)
            deliver(p2p, request, sent);
        else
            pyc_match_add(&p2p->posted_receives, &request->entries[0], peer, tag);
    } else if (peer == p2p->worker.team->rank) {
        offer(p2p, request);
    } else if (pyc_p2p_bytes(&request->header) <= PYC_EAGER_MAX_BYTES) {
        send_header(p2p, request, PYC_P2P_EAGER);
    } else {
        send_rts(p2p, request);
    }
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
    uint64_t bytes = unexpected_bytes(&peer->arriving);
    pyc_p2p_request *message =
        p2p->unexpected_bytes + bytes <= PYC_UNEXPECTED_MAX_BYTES ? malloc(bytes) : NULL;
    if ((peer->is_held = !message))
        return;
    p2p->unexpected_bytes += bytes;
    *message = (pyc_p2p_request){.work.peer = rank,
                                 .role = PYC_P2P_UNEXPECTED,
                                 .header = peer->arriving,
                                 .data = (char *)(message + 1)};
    pyc_list_init(&message->queue);
    pyc_list_insert_before(&p2p->unexpected, &message->all);
    if (peer->arriving.kind == PYC_P2P_EAGER)
        peer->filling = message;
    else
        offer(p2p, message);
}

static bool take_send(pyc_p2p *p2p, int32_t rank) {
    pyc_p2p_peer *peer = &p2p->peers[rank];
    const pyc_p2p_header *sent = &peer->arriving;
    bool is_eager = sent->kind == PYC_P2P_EAGER;
    if (sent->dtype >= PYC_DTYPE_COUNT || (is_eager && (sent->count > PYC_EAGER_MAX_BYTES ||
                                                        pyc_p2p_bytes(sent) > PYC_EAGER_MAX_BYTES)))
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
        const pyc_match_table *table = request_at(node)->entries[0].table;
        if (table == &p2p->posted_receives || table == &p2p->unmatched_sends)
            end(p2p, request_at(node), &pyc_destroyed_error);
    }
    PYC_LIST_FOR_EACH (node, &p2p->unexpected) {
        pyc_p2p_request *message = request_at(node);
        if (message->entries[0].table && message->header.kind == PYC_P2P_RTS) {
            unmatch(message);
            send_header(p2p, message, PYC_P2P_DECLINE);
        } else if (message->entries[0].table) {
            end(p2p, message, NULL);
        }
    }
}
