/* Which send meets which receive, and what becomes of each letter. No I/O happens here. */
#include "base/descriptor.h"
#include "base/error.h"
#include "base/memory.h"
#include "fault/describe.h"
#include "fault/membership.h"

#include <stdlib.h>

pyc_status pyc_mail_open(pyc_group *group) {
    pyc_mailbox *mailbox = &group->mailbox;
    if (mailbox->tables)
        return PYC_OK;
    size_t size = (size_t)group->size;
    mailbox->routes = calloc(size, sizeof *mailbox->routes);
    mailbox->listed = calloc(size, sizeof *mailbox->listed);
    mailbox->events = calloc(size + 1, sizeof *mailbox->events);
    pyc_context_lock(group->node);
    mailbox->wake_fd = pyc_event_open();
    pyc_context_unlock(group->node);
    if (mailbox->routes && mailbox->listed && mailbox->events && mailbox->wake_fd >= 0)
        mailbox->tables = pyc_private_memory_map(sizeof *mailbox->tables);
    if (mailbox->tables)
        return PYC_OK;
    pyc_status status = pyc_fail_errno("set up point-to-point transfers");
    pyc_mail_release(group);
    return status;
}

void pyc_mail_release(pyc_group *group) {
    pyc_mailbox *mailbox = &group->mailbox;
    for (; mailbox->listed_count; mailbox->listed_count--) {
        pyc_link *link = mailbox->routes[mailbox->listed[mailbox->listed_count - 1]].link;
        if (link)
            link->methods->close(link);
    }
    pyc_memory_unmap(mailbox->tables, sizeof *mailbox->tables);
    free(mailbox->routes);
    free(mailbox->listed);
    free(mailbox->events);
    mailbox->tables = NULL;
    mailbox->routes = NULL;
    mailbox->listed = NULL;
    mailbox->events = NULL;
    pyc_context_lock(group->node);
    pyc_descriptor_close(&mailbox->wake_fd);
    pyc_context_unlock(group->node);
}

static uint64_t element_bytes(const pyc_envelope *envelope) {
    return envelope->count * pyc_dtype_bytes((pyc_dtype)envelope->dtype);
}

static uint64_t arrival_bytes(const pyc_envelope *envelope) {
    return sizeof(pyc_letter) +
           (envelope->kind == PYC_ENVELOPE_EAGER ? element_bytes(envelope) : 0);
}

static void count_pending(pyc_mailbox *mailbox, int32_t peer, int change) {
    mailbox->pending += change;
    *(peer == PYC_ANY_RANK ? &mailbox->pending_from_any : &mailbox->routes[peer].pending) += change;
}

/* The letter is on no list. */
static void end(pyc_mailbox *mailbox, pyc_letter *letter, const pyc_error *error) {
    if (letter->role == PYC_LETTER_ARRIVAL) {
        mailbox->unmatched_bytes -= arrival_bytes(&letter->envelope);
        free(letter);
        return;
    }
    count_pending(mailbox, letter->work.peer, -1);
    if (letter->work.group->journal) {
        pyc_signature signature = pyc_transfer_signature(letter->role == PYC_LETTER_SEND,
                                                         letter->work.peer, &letter->envelope);
        pyc_journal_add_transfer(letter->work.group, &signature, letter->posted_ns,
                                 error ? (pyc_status)error->status : PYC_OK);
    }
    pyc_work_finish(&letter->work, error);
    pyc_mail_note_change(mailbox);
}

static void send_envelope(pyc_mailbox *mailbox, pyc_letter *letter, pyc_envelope_kind kind) {
    letter->envelope.kind = kind;
    pyc_letters_append(&mailbox->routes[letter->work.peer].outgoing, letter);
}

/* ---- Failing ---- */

enum { EVERY_RANK = -2 };

static void fail_list(pyc_mailbox *mailbox, pyc_letters *letters, int32_t rank, bool keeps_arrivals,
                      const pyc_error *error) {
    for (pyc_letter *letter = letters->first, *next; letter; letter = next) {
        next = letter->next;
        if ((rank == EVERY_RANK || letter->work.peer == rank) &&
            !(keeps_arrivals && letter->role == PYC_LETTER_ARRIVAL)) {
            pyc_letters_remove(letters, letter);
            end(mailbox, letter, error);
        }
    }
}

static void fail_table(pyc_mailbox *mailbox, pyc_letter_table *table, int32_t rank,
                       const pyc_error *error) {
    for (size_t i = 0; i < PYC_LENGTH(table->buckets); i++)
        fail_list(mailbox, &table->buckets[i], rank, rank != EVERY_RANK, error);
}

static void fail_route(pyc_mailbox *mailbox, pyc_mail_route *route, const pyc_error *error) {
    fail_list(mailbox, &route->outgoing, EVERY_RANK, false, error);
    fail_list(mailbox, &route->granted, EVERY_RANK, false, error);
    if (route->filling)
        end(mailbox, route->filling, error);
    route->filling = NULL;
    route->is_held = false;
    route->cannot_send = route->cannot_receive = true;
}

static void fail_tables(pyc_mailbox *mailbox, int32_t rank, const pyc_error *error) {
    fail_table(mailbox, &mailbox->tables->posted, rank, error);
    fail_table(mailbox, &mailbox->tables->unmatched, rank, error);
    fail_table(mailbox, &mailbox->tables->asking, rank, error);
}

void pyc_mail_fail_peer(pyc_group *group, int32_t rank, const pyc_error *error) {
    if (rank != PYC_ANY_RANK)
        fail_route(&group->mailbox, &group->mailbox.routes[rank], error);
    fail_tables(&group->mailbox, rank, error);
}

void pyc_mail_fail_all(pyc_group *group, const pyc_error *error) {
    if (!group->mailbox.tables)
        return;
    for (int32_t rank = 0; rank < group->size; rank++)
        fail_route(&group->mailbox, &group->mailbox.routes[rank], error);
    fail_tables(&group->mailbox, EVERY_RANK, error);
}

void pyc_mail_break_group(pyc_group *group, const pyc_error *error) {
    pyc_error cause = *error;
    pyc_context_lock(group->node);
    pyc_health_fail_here(group, &cause);
    cause = group->health.failure.error;
    pyc_context_unlock(group->node);
    pyc_mail_fail_all(group, &cause);
}

/* ---- Matching ---- */

/* Binds a receive to a send. If they disagree, all letters on lists fail, and the receive too. */
static bool bind(pyc_group *group, pyc_letter *receive, int32_t rank, const pyc_envelope *sent) {
    pyc_mailbox *mailbox = &group->mailbox;
    count_pending(mailbox, receive->work.peer, -1);
    count_pending(mailbox, receive->work.peer = rank, +1);
    const pyc_envelope *wanted = &receive->envelope;
    receive->envelope.id = sent->id;
    if (wanted->dtype == sent->dtype && wanted->count == sent->count &&
        wanted->label == sent->label)
        return true;

    pyc_context_lock(group->node);
    pyc_signature own = pyc_transfer_signature(false, rank, wanted);
    pyc_signature their = pyc_transfer_signature(true, group->rank, sent);
    pyc_error error = pyc_describe_transfer_mismatch(group, &own, &their);
    pyc_health_fail(group, pyc_recorder_calls(&group->recorder), &error);
    pyc_health_report(group);
    pyc_context_unlock(group->node);
    end(mailbox, receive, pyc_last_error());
    pyc_mail_fail_all(group, pyc_last_error());
    return false;
}

/* `sent` is an arrival, or a send to this very rank. Neither letter is on a list. */
static void deliver(pyc_group *group, pyc_letter *receive, pyc_letter *sent) {
    pyc_mailbox *mailbox = &group->mailbox;
    if (!bind(group, receive, sent->work.peer, &sent->envelope)) {
        end(mailbox, sent, pyc_last_error());
        return;
    }
    if (sent->envelope.kind == PYC_ENVELOPE_ASK) {
        send_envelope(mailbox, receive, PYC_ENVELOPE_GRANT);
    } else {
        if (sent->envelope.count)
            memmove(receive->data, sent->data, element_bytes(&sent->envelope));
        end(mailbox, receive, NULL);
    }
    end(mailbox, sent, NULL);
}

static void offer(pyc_group *group, pyc_letter *sent) {
    pyc_mailbox *mailbox = &group->mailbox;
    uint64_t tag = (uint64_t)sent->envelope.tag;
    pyc_letter *receive = pyc_table_take(&mailbox->tables->posted, tag, sent->work.peer);
    if (receive)
        deliver(group, receive, sent);
    else if (mailbox->is_leaving && sent->envelope.kind == PYC_ENVELOPE_ASK)
        send_envelope(mailbox, sent, PYC_ENVELOPE_DECLINE);
    else
        pyc_table_add(&mailbox->tables->unmatched, tag, sent);
}

void pyc_mail_enter(pyc_group *group, pyc_letter *letter) {
    pyc_mailbox *mailbox = &group->mailbox;
    int32_t peer = letter->work.peer;
    uint64_t tag = (uint64_t)letter->envelope.tag;
    count_pending(mailbox, peer, +1);
    if (letter->role == PYC_LETTER_RECEIVE) {
        pyc_letter *sent = pyc_table_take(&mailbox->tables->unmatched, tag, peer);
        if (sent)
            deliver(group, letter, sent);
        else
            pyc_table_add(&mailbox->tables->posted, tag, letter);
    } else if (peer == group->rank) {
        offer(group, letter);
    } else {
        bool is_small = element_bytes(&letter->envelope) <= PYC_EAGER_MAX_BYTES;
        letter->envelope.id = mailbox->next_id++;
        send_envelope(mailbox, letter, is_small ? PYC_ENVELOPE_EAGER : PYC_ENVELOPE_ASK);
    }
}

void pyc_mail_was_written(pyc_group *group, pyc_letter *letter) {
    pyc_mailbox *mailbox = &group->mailbox;
    if (letter->envelope.kind == PYC_ENVELOPE_ASK)
        pyc_table_add(&mailbox->tables->asking, letter->envelope.id, letter);
    else if (letter->envelope.kind == PYC_ENVELOPE_GRANT)
        pyc_letters_append(&mailbox->routes[letter->work.peer].granted, letter);
    else
        end(mailbox, letter, NULL);
}

void pyc_mail_was_filled(pyc_group *group, pyc_letter *letter) {
    if (letter->role == PYC_LETTER_ARRIVAL)
        offer(group, letter); /* its receive may have been posted meanwhile */
    else
        end(&group->mailbox, letter, NULL);
}

/* ---- Envelopes that arrive ---- */

static void keep_unmatched(pyc_group *group, int32_t rank) {
    pyc_mailbox *mailbox = &group->mailbox;
    pyc_mail_route *route = &mailbox->routes[rank];
    uint64_t bytes = arrival_bytes(&route->arriving);
    pyc_letter *arrival =
        mailbox->unmatched_bytes + bytes <= PYC_UNMATCHED_MAX_BYTES ? malloc(bytes) : NULL;
    route->is_held = !arrival;
    if (!arrival)
        return;
    mailbox->unmatched_bytes += bytes;
    *arrival = (pyc_letter){.work.peer = rank,
                            .role = PYC_LETTER_ARRIVAL,
                            .envelope = route->arriving,
                            .data = (char *)(arrival + 1)};
    if (route->arriving.kind == PYC_ENVELOPE_EAGER)
        route->filling = arrival;
    else
        offer(group, arrival);
}

static bool take_send(pyc_group *group, int32_t rank) {
    pyc_mailbox *mailbox = &group->mailbox;
    pyc_mail_route *route = &mailbox->routes[rank];
    const pyc_envelope *sent = &route->arriving;
    bool is_eager = sent->kind == PYC_ENVELOPE_EAGER;
    if (sent->dtype >= PYC_DTYPE_COUNT ||
        (is_eager && sent->count > PYC_EAGER_MAX_BYTES / pyc_dtype_bytes((pyc_dtype)sent->dtype)))
        return false;
    pyc_letter *receive = pyc_table_take(&mailbox->tables->posted, (uint64_t)sent->tag, rank);
    if (!receive)
        keep_unmatched(group, rank);
    else if (!bind(group, receive, rank, sent))
        return true;
    else if (is_eager)
        route->filling = receive;
    else
        send_envelope(mailbox, receive, PYC_ENVELOPE_GRANT);
    return true;
}

static bool take_answer(pyc_group *group, int32_t rank) {
    pyc_mailbox *mailbox = &group->mailbox;
    const pyc_envelope *answer = &mailbox->routes[rank].arriving;
    pyc_letter *send = pyc_table_take(&mailbox->tables->asking, answer->id, rank);
    if (send && answer->kind == PYC_ENVELOPE_GRANT) {
        send_envelope(mailbox, send, PYC_ENVELOPE_DATA);
    } else if (send) {
        pyc_signature call = pyc_transfer_signature(true, rank, &send->envelope);
        pyc_error error = pyc_describe_loss(group, &call, rank, PYC_LOSS_LEFT);
        end(mailbox, send, &error);
    }
    return send;
}

static bool take_data(pyc_mail_route *route) {
    route->filling = route->granted.first;
    if (route->filling)
        pyc_letters_remove(&route->granted, route->filling);
    return route->filling;
}

void pyc_mail_take_envelope(pyc_group *group, int32_t rank) {
    pyc_mail_route *route = &group->mailbox.routes[rank];
    uint32_t kind = route->arriving.kind;
    route->is_held = false;
    bool is_valid = kind <= PYC_ENVELOPE_ASK       ? take_send(group, rank)
                    : kind <= PYC_ENVELOPE_DECLINE ? take_answer(group, rank)
                                                   : kind == PYC_ENVELOPE_DATA && take_data(route);
    if (!is_valid) {
        pyc_fail(PYC_ERROR_NETWORK, "rank %d sent a point-to-point frame that makes no sense.",
                 group->members[rank].name);
        pyc_mail_break_group(group, pyc_last_error());
    }
}

void pyc_mail_stop_receiving(pyc_group *group) {
    pyc_mailbox *mailbox = &group->mailbox;
    mailbox->is_leaving = true;
    if (!mailbox->tables)
        return;
    fail_table(mailbox, &mailbox->tables->posted, EVERY_RANK, &pyc_destroyed_error);
    for (size_t i = 0; i < PYC_LENGTH(mailbox->tables->unmatched.buckets); i++) {
        pyc_letters *bucket = &mailbox->tables->unmatched.buckets[i];
        for (pyc_letter *letter; (letter = bucket->first);) {
            pyc_letters_remove(bucket, letter);
            if (letter->envelope.kind == PYC_ENVELOPE_ASK)
                send_envelope(mailbox, letter, PYC_ENVELOPE_DECLINE);
            else
                end(mailbox, letter, &pyc_destroyed_error);
        }
    }
}
