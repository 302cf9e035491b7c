/* The courier's calls. A parcel is written from its sender's memory as long as the link takes it.
 * What is left is then copied, so a frame is never cut short and a slow peer holds up nobody. */
#include "am/am.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/error.h"

#include <stdlib.h>

#define STALL_NS (50 * PYC_MS)
enum { FEW_PARTS = 8 };

static void free_memory(pyc_am *courier) {
    free(courier->routes);
    free(courier->any_rank);
    free(courier->wanted);
    free(courier->events);
    free(courier);
}

pyc_status pyc_am_create(pyc_context *node, bool shares_memory, pyc_am **result) {
    if (node->fork_generation != pyc_fork_generation || !node->peers || node->is_closed ||
        node->news_fd >= 0)
        return pyc_fail(PYC_ERROR_STATE, "a courier needs a started node that has none yet");
    pyc_am *courier = malloc(sizeof *courier);
    if (!courier)
        return pyc_fail_errno("allocate a courier");
    size_t peers = (size_t)node->peer_count;
    *courier = (pyc_am){.node = node,
                        .fork_generation = node->fork_generation,
                        .shares_memory = shares_memory,
                        .news_seen = UINT64_MAX,
                        .routes = calloc(peers, sizeof *courier->routes),
                        .any_rank = calloc(peers, sizeof *courier->any_rank),
                        .wanted = calloc(peers, sizeof *courier->wanted),
                        .events = calloc(peers + 1, sizeof *courier->events)};
    if (!courier->routes || !courier->any_rank || !courier->wanted || !courier->events ||
        (courier->wake_fd = pyc_event_open()) < 0) {
        pyc_status status = pyc_fail_errno("allocate a courier");
        free_memory(courier);
        return status;
    }
    pthread_mutex_init(&courier->lock, NULL);
    pyc_context_lock(node);
    node->references++;
    node->news_fd = courier->wake_fd;
    pyc_context_unlock(node);
    *result = courier;
    return PYC_OK;
}

static pyc_status lock(pyc_am *courier) {
    if (courier->fork_generation != pyc_fork_generation)
        return pyc_fail(PYC_ERROR_STATE, "this process was forked from an RPC worker, and is none. "
                                         "Make the call in the parent.");
    pthread_mutex_lock(&courier->lock);
    if (!courier->is_closed)
        return PYC_OK;
    pthread_mutex_unlock(&courier->lock);
    return pyc_fail(PYC_ERROR_STATE, "RPC has been shut down");
}

static void leave(pyc_am *courier, pyc_waiter *waiter) {
    if (courier->fork_generation != pyc_fork_generation)
        return;
    pyc_waiter_leave(courier, waiter);
    pthread_mutex_unlock(&courier->lock);
}

static int64_t deadline_after(int64_t timeout_ns) {
    return pyc_now_ns() + PYC_MIN(timeout_ns, INT64_MAX / 2);
}

void pyc_am_close(pyc_am *courier, int64_t timeout_ns) {
    if (lock(courier) != PYC_OK)
        return;
    pyc_waiter waiter = {.tray = PYC_AM_QUEUE_COUNT, .peer = -1};
    pyc_waiter_enter(courier, &waiter);
    int64_t deadline_ns = deadline_after(timeout_ns);
    for (int32_t i = 0; i < courier->wanted_count; i++) {
        waiter.peer = courier->wanted[i];
        if (pyc_waiter_wait(courier, &waiter, deadline_ns) == PYC_ERROR_INTERRUPTED)
            break;
    }
    if (courier->fork_generation != pyc_fork_generation)
        return;
    courier->is_closed = true;
    for (pyc_waiter *each = courier->waiters; each; each = each->next)
        pyc_waiter_wake(courier, each);
    while (courier->poller) { /* it is using the descriptors */
        struct timespec until = pyc_timespec(pyc_now_ns() + PYC_MS);
        pthread_cond_timedwait(&waiter.wake, &courier->lock, &until);
    }
    for (int32_t i = 0; i < courier->wanted_count; i++)
        pyc_am_drop_route(courier, &courier->routes[courier->wanted[i]]);
    for (pyc_arrivals *tray = courier->trays; tray < courier->trays + PYC_AM_QUEUE_COUNT; tray++) {
        for (pyc_arrival *each; (each = tray->first);) {
            tray->first = each->next;
            pyc_am_message_free(&each->parcel);
        }
    }
    pyc_context_lock(courier->node);
    courier->node->news_fd = -1;
    pyc_context_unlock(courier->node);
    pyc_descriptor_close(&courier->wake_fd);
    leave(courier, &waiter);
}

void pyc_am_free(pyc_am *courier) {
    if (!courier || courier->fork_generation != pyc_fork_generation)
        return;
    pyc_am_close(courier, 0);
    pyc_context_release(courier->node);
    pthread_mutex_destroy(&courier->lock);
    free_memory(courier);
}

void pyc_am_watch(pyc_am *courier, int32_t peer) {
    if (peer < 0 || peer >= courier->node->peer_count || lock(courier) != PYC_OK)
        return;
    pyc_am_want(courier, peer);
    pthread_mutex_unlock(&courier->lock);
}

static pyc_parcel_head head_of(const pyc_am_message *parcel) {
    return (pyc_parcel_head){.tray = parcel->tray,
                             .kind = parcel->kind,
                             .id = parcel->id,
                             .part_count = parcel->part_count,
                             .next_bytes = parcel->part_count ? parcel->parts[0].count : 0};
}

static pyc_status send_to_self(pyc_am *courier, const pyc_am_message *parcel) {
    pyc_parcel_head head = head_of(parcel);
    pyc_arrival *arrival = pyc_arrival_create(parcel->peer, &head);
    for (uint32_t i = 0; arrival && i < parcel->part_count; i++) {
        const pyc_part *part = &parcel->parts[i];
        arrival->parts[i] = (pyc_part){pyc_part_allocate(part->count), part->count};
        arrival->bytes += part->count;
        if (!arrival->parts[i].data) {
            pyc_am_message_free(&arrival->parcel);
            arrival = NULL;
        } else if (part->count) {
            memcpy(arrival->parts[i].data, part->data, part->count);
        }
    }
    if (!arrival)
        return pyc_fail(PYC_ERROR_SYSTEM, "there is no memory to copy a message");
    pyc_am_deliver(courier, arrival);
    return PYC_OK;
}

/* Puts `successor`, which may be NULL, in the place of one that is still queued. */
static void replace(pyc_am_route *route, const pyc_unsent *unsent, pyc_unsent *successor) {
    pyc_unsent **place = &route->first_unsent, *previous = NULL;
    for (; *place != unsent; place = &previous->next)
        previous = *place;
    *place = successor ? successor : unsent->next;
    if (route->last_unsent == unsent)
        route->last_unsent = successor ? successor : previous;
}

static pyc_status out_of_memory(void) {
    return pyc_fail(PYC_ERROR_SYSTEM,
                    "there is no memory to hold a message until its peer reads it");
}

static pyc_status write_out(pyc_am *courier, pyc_waiter *waiter, pyc_unsent *unsent,
                            bool *was_sent) {
    pyc_am_route *route = &courier->routes[waiter->peer];
    bool is_small = unsent->left_bytes <= PYC_SMALL_PARCEL_BYTES;
    if (is_small && route->first_unsent) { /* appending the copy spares a walk along the queue */
        pyc_unsent *copy = pyc_unsent_copy(unsent);
        if (!(*was_sent = copy))
            return out_of_memory();
        pyc_unsent_append(route, copy);
        pyc_am_write(courier, route);
        return PYC_OK;
    }
    pyc_unsent_append(route, unsent);
    pyc_am_write(courier, route);
    pyc_status status = PYC_OK;
    waiter->sending = unsent;
    for (uint64_t before = UINT64_MAX; !is_small && unsent->left_bytes &&
                                       unsent->left_bytes < before &&
                                       (status == PYC_OK || status == PYC_ERROR_TIMEOUT);) {
        before = unsent->left_bytes;
        pyc_waiter_wake_poller(courier);
        status = pyc_waiter_wait(courier, waiter, pyc_now_ns() + STALL_NS);
    }
    waiter->sending = NULL;
    status = status == PYC_ERROR_TIMEOUT ? PYC_OK : status;
    *was_sent = unsent->left_bytes == 0;
    if (*was_sent || courier->fork_generation != pyc_fork_generation)
        return status;
    if (route->is_lost)
        return status == PYC_OK ? pyc_fail(PYC_ERROR_PEER_LOST, "the peer is lost") : status;

    pyc_unsent *copy = courier->is_closed ? NULL : pyc_unsent_copy(unsent);
    replace(route, unsent, copy);
    pyc_waiter_wake_poller(courier);
    if ((*was_sent = copy)) {
        route->owned_bytes += copy->owned_bytes;
        return status;
    }
    if (unsent->has_begun) { /* the frame cannot be finished */
        route->cannot_send = true;
        route->gone_ns = pyc_now_ns();
    }
    return status == PYC_OK ? out_of_memory() : status;
}

static pyc_status send(pyc_am *courier, pyc_waiter *waiter, const pyc_am_message *parcel,
                       int64_t timeout_ns, bool *was_sent) {
    if (parcel->peer == courier->node->self) {
        PYC_TRY(send_to_self(courier, parcel));
        *was_sent = true;
        return PYC_OK;
    }
    pyc_am_route *route = &courier->routes[parcel->peer];
    pyc_am_want(courier, parcel->peer);
    if (route->is_lost)
        return pyc_fail(PYC_ERROR_PEER_LOST, "the peer is lost");
    pyc_parcel_head head = head_of(parcel);
    pyc_unsent unsent = {.left_bytes = sizeof head, .sender = waiter};
    for (uint32_t i = 0; i < parcel->part_count; i++)
        unsent.left_bytes += parcel->parts[i].count + (i ? sizeof head.next_bytes : 0);
    bool needs_room = parcel->tray == PYC_AM_REQUESTS && route->owned_bytes >= PYC_UNSENT_MAX_BYTES;
    if (timeout_ns == 0 && (unsent.left_bytes > PYC_SMALL_PARCEL_BYTES || needs_room))
        return PYC_ERROR_TIMEOUT;
    if (needs_room) {
        waiter->awaits_room = true;
        pyc_status status = pyc_waiter_wait(courier, waiter, deadline_after(timeout_ns));
        waiter->awaits_room = false;
        PYC_TRY(status);
        if (route->is_lost)
            return pyc_fail(PYC_ERROR_PEER_LOST, "the peer is lost");
    }

    struct iovec few[2 * FEW_PARTS],
        *vectors = parcel->part_count <= FEW_PARTS
                       ? few
                       : malloc(2 * parcel->part_count * sizeof *vectors);
    if (!(unsent.vectors = vectors))
        return out_of_memory();
    vectors[unsent.vector_count++] = (struct iovec){&head, sizeof head};
    for (uint32_t i = 0; i < parcel->part_count; i++) {
        if (i)
            vectors[unsent.vector_count++] =
                (struct iovec){&parcel->parts[i].count, sizeof head.next_bytes};
        vectors[unsent.vector_count++] =
            (struct iovec){parcel->parts[i].data, parcel->parts[i].count};
    }
    pyc_status status = !route->is_tcp || pyc_resend_keep(route, &head, parcel, &unsent)
                            ? write_out(courier, waiter, &unsent, was_sent)
                            : out_of_memory();
    if (!*was_sent && courier->fork_generation == pyc_fork_generation)
        pyc_resend_cancel(route, head.sequence);
    if (vectors != few)
        free(vectors);
    return status;
}

static pyc_status check(const pyc_am *courier, const pyc_am_message *parcel) {
    if (parcel->part_count > PYC_MAX_PARCEL_PARTS)
        return pyc_fail(PYC_ERROR_VALUE,
                        "a message holds at most %u large arrays; stack some of them",
                        PYC_MAX_PARCEL_PARTS);
    if (parcel->peer < 0 || parcel->peer >= courier->node->peer_count ||
        (unsigned)parcel->tray >= PYC_AM_QUEUE_COUNT || parcel->kind < PYC_AM_FIRST_KIND ||
        parcel->kind & (PYC_AM_TOO_LARGE | PYC_AM_RESET) ||
        (parcel->kind & PYC_AM_KEEP_LAST && !parcel->part_count))
        return pyc_fail(PYC_ERROR_VALUE, "the parcel's peer, tray or kind is out of range");
    return PYC_OK;
}

static pyc_status worded(pyc_status status) {
    return status == PYC_ERROR_TIMEOUT ? pyc_fail(status, "timed out") : status;
}

pyc_status pyc_am_send(pyc_am *courier, const pyc_am_message *parcel, int64_t timeout_ns,
                       bool *was_sent) {
    *was_sent = false;
    PYC_TRY(check(courier, parcel));
    PYC_TRY(lock(courier));
    pyc_waiter waiter = {.tray = PYC_AM_QUEUE_COUNT, .peer = parcel->peer};
    pyc_waiter_enter(courier, &waiter);
    pyc_status status = send(courier, &waiter, parcel, timeout_ns, was_sent);
    leave(courier, &waiter);
    return worded(status);
}

pyc_status pyc_am_call(pyc_am *courier, const pyc_am_message *parcel, int64_t timeout_ns,
                       bool *was_sent, pyc_am_message **reply) {
    *was_sent = false;
    *reply = NULL;
    PYC_TRY(check(courier, parcel));
    PYC_TRY(lock(courier));
    int64_t deadline_ns = deadline_after(timeout_ns);
    pyc_waiter waiter = {
        .tray = PYC_AM_QUEUE_COUNT, .peer = parcel->peer, .awaits_reply = true, .id = parcel->id};
    pyc_waiter_enter(courier, &waiter);
    pyc_status status = send(courier, &waiter, parcel, PYC_MAX(timeout_ns, 1), was_sent);
    if (status == PYC_OK)
        status = pyc_waiter_wait(courier, &waiter, deadline_ns);
    waiter.awaits_reply = false;
    if (status == PYC_OK)
        *reply = &waiter.reply->parcel;
    else if (waiter.reply && courier->fork_generation == pyc_fork_generation && !courier->is_closed)
        pyc_am_deliver(courier, waiter.reply); /* as if it had come late */
    else if (waiter.reply)
        pyc_am_message_free(&waiter.reply->parcel);
    leave(courier, &waiter);
    return worded(status);
}

pyc_status pyc_am_take(pyc_am *courier, pyc_am_queue tray, int64_t timeout_ns,
                       pyc_am_message **parcel) {
    *parcel = NULL;
    if ((unsigned)tray >= PYC_AM_QUEUE_COUNT)
        return pyc_fail(PYC_ERROR_VALUE, "there is no such tray");
    PYC_TRY(lock(courier));
    pyc_waiter waiter = {.tray = tray, .peer = -1};
    pyc_waiter_enter(courier, &waiter);
    pyc_status status = pyc_waiter_wait(courier, &waiter, deadline_after(timeout_ns));
    if (status == PYC_OK) {
        pyc_arrival *arrival = courier->trays[tray].first;
        courier->trays[tray].first = arrival->next;
        courier->trays[tray].bytes -= arrival->bytes;
        *parcel = &arrival->parcel;
        if (tray == PYC_AM_REQUESTS)
            courier->serving_thread = pthread_self();
    }
    leave(courier, &waiter);
    return status == PYC_ERROR_TIMEOUT ? PYC_OK : status;
}
