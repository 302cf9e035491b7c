/* Moves parcels over the links, and never waits. */
#include "am/am.h"
#include "base/clock.h"
#include "wireup/connection.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#define RING_BYTES (512 * PYC_KIB)
#define HUGE_PAGE_BYTES (2 * PYC_MIB)
/* How long what a peer sent before it went may still be under way. */
#define GRACE_NS (400 * PYC_MS)
enum { MOST_VECTORS = 64, MOST_UNACKNOWLEDGED = 32 };

static bool is_shared(const pyc_am *courier, int32_t peer) {
    return courier->shares_memory && pyc_context_is_local(courier->node, peer);
}

static void list(pyc_am *courier, int32_t peer) {
    if (!courier->routes[peer].is_wanted)
        courier->wanted[courier->wanted_count++] = peer;
    courier->routes[peer].is_wanted = true;
    courier->routes[peer].is_tcp = !is_shared(courier, peer);
}

void pyc_am_want(pyc_am *courier, int32_t peer) {
    if (courier->routes[peer].is_wanted || peer == courier->node->self)
        return;
    list(courier, peer);
    pyc_context_lock(courier->node);
    pyc_connection_want_control(courier->node, peer);
    pyc_connection_want(courier->node, (pyc_route){PYC_NO_GROUP, peer, PYC_CHANNEL_PARCELS},
                        is_shared(courier, peer));
    courier->routes[peer].gone_ns = courier->node->peers[peer].gone_ns;
    pyc_context_unlock(courier->node);
    if (courier->routes[peer].gone_ns)
        pyc_waiter_wake_poller(courier);
}

static bool read_news(pyc_am *courier) {
    pyc_context *node = courier->node;
    uint64_t news = atomic_load(&node->news);
    if (news == courier->news_seen)
        return false;
    courier->news_seen = news;
    pyc_context_lock(node);
    int32_t peer;
    for (int fd; (fd = pyc_connection_claim_any(node, PYC_NO_GROUP, PYC_CHANNEL_PARCELS,
                                                courier->any_rank, &peer)) >= 0;) {
        pyc_link *link =
            is_shared(courier, peer) ? pyc_shm_link_open(fd, RING_BYTES) : pyc_tcp_link_open(fd);
        list(courier, peer);
        if (link && courier->routes[peer].is_lost)
            link->methods->close(link);
        else
            courier->routes[peer].link = link;
    }
    for (int32_t i = 0; i < courier->wanted_count; i++) {
        pyc_am_route *route = &courier->routes[courier->wanted[i]];
        pyc_remote *remote = &node->peers[courier->wanted[i]];
        if (!route->gone_ns && !route->is_lost)
            route->gone_ns = remote->gone_ns;
        /* If only the peer has seen a reset, writing makes this end see it too. */
        if (remote->doubts_parcel_link && route->is_tcp && route->link)
            pyc_resend_acknowledge(courier, route);
        remote->doubts_parcel_link = false;
    }
    pyc_context_unlock(node);
    pyc_waiter_wake_poller(courier);
    return true;
}

/* ---- Arrivals ---- */

void pyc_am_message_free(pyc_am_message *parcel) {
    for (uint32_t i = 0; parcel && i < parcel->part_count; i++)
        free(parcel->parts[i].data);
    free(parcel);
}

pyc_arrival *pyc_arrival_create(int32_t peer, const pyc_parcel_head *head) {
    size_t bytes = sizeof(pyc_arrival) + head->part_count * sizeof(pyc_part);
    pyc_arrival *arrival = calloc(1, bytes);
    if (!arrival)
        return NULL;
    arrival->parcel = (pyc_am_message){peer,       (pyc_am_queue)head->tray,
                                       head->kind, (uint32_t)head->part_count,
                                       head->id,   arrival->parts};
    arrival->bytes = bytes;
    return arrival;
}

void *pyc_part_allocate(uint64_t bytes) {
    void *memory = NULL;
    if (bytes < 2 * HUGE_PAGE_BYTES)
        return malloc(PYC_MAX(bytes, 1));
    /* Faulting small pages in would cost more than filling them. */
    if (bytes <= INT64_MAX && posix_memalign(&memory, HUGE_PAGE_BYTES, bytes) == 0)
        madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

void pyc_am_deliver(pyc_am *courier, pyc_arrival *arrival) {
    const pyc_am_message *parcel = &arrival->parcel;
    for (pyc_waiter *each = courier->waiters;
         each && parcel->tray == PYC_AM_REPLIES && parcel->kind != PYC_AM_LOST; each = each->next) {
        if (each->awaits_reply && !each->reply && each->id == parcel->id &&
            each->peer == parcel->peer) {
            each->reply = arrival;
            pyc_waiter_wake(courier, each);
            return;
        }
    }
    pyc_arrivals *tray = &courier->trays[parcel->tray];
    *(tray->first ? &tray->last->next : &tray->first) = arrival;
    tray->last = arrival;
    tray->bytes += arrival->bytes;
}

static void finish_arrival(pyc_am *courier, pyc_am_route *route) {
    pyc_arrival *arrival = route->arriving;
    pyc_am_message *parcel = &arrival->parcel;
    route->arriving = NULL;
    if (route->is_tcp) {
        pyc_resend_release(route, route->head.acknowledged);
        if (route->head.sequence <= route->received) { /* a repeat, or only an acknowledgement */
            pyc_am_message_free(parcel);
            return;
        }
        route->received = route->head.sequence;
        if (route->received - route->acknowledged >= MOST_UNACKNOWLEDGED)
            pyc_resend_acknowledge(courier, route);
    }
    if (parcel->kind & PYC_AM_TOO_LARGE) {
        pyc_part last = {0};
        if (parcel->kind & PYC_AM_KEEP_LAST && parcel->part_count)
            last = parcel->parts[--parcel->part_count];
        while (parcel->part_count)
            free(parcel->parts[--parcel->part_count].data);
        if (last.data)
            parcel->parts[parcel->part_count++] = last;
        arrival->bytes = sizeof *arrival;
    }
    route->marked += (parcel->kind & PYC_AM_MARKED) != 0;
    pyc_am_deliver(courier, arrival);
}

void pyc_am_drop_link(pyc_am *courier, pyc_am_route *route) {
    if (route->link)
        route->link->methods->close(route->link);
    for (pyc_unsent *each = route->first_unsent, *next; each; each = next) {
        next = each->next;
        if (each->owned_bytes)
            free(each);
    }
    if (route->arriving)
        pyc_am_message_free(&route->arriving->parcel);
    route->link = NULL;
    route->first_unsent = NULL;
    route->arriving = NULL;
    route->owned_bytes = route->done_bytes = 0;
    route->cannot_send = route->is_held = route->was_reset = false;
    for (pyc_waiter *each = courier->waiters; each; each = each->next) {
        if (each->peer == route - courier->routes)
            pyc_waiter_wake(courier, each);
    }
}

void pyc_am_drop_route(pyc_am *courier, pyc_am_route *route) {
    pyc_am_drop_link(courier, route);
    pyc_resend_release(route, UINT64_MAX);
    route->is_lost = true;
    route->gone_ns = 0;
}

/* Only one call on a socket sees its error, and EPIPE follows an orderly close. */
static void note_reset(pyc_am_route *route, ssize_t moved) {
    route->was_reset |= moved < 0 && route->is_tcp && errno && errno != EPIPE;
}

static void lose(pyc_am *courier, pyc_am_route *route) {
    pyc_parcel_head head = {.tray = PYC_AM_REPLIES, .kind = PYC_AM_LOST, .id = route->marked};
    pyc_am_drop_route(courier, route);
    pyc_waiter_wake_poller(courier);
    /* Without memory for this, the calls' own deadlines take its place. */
    pyc_arrival *notice = pyc_arrival_create((int32_t)(route - courier->routes), &head);
    if (notice)
        pyc_am_deliver(courier, notice);
}

typedef enum { NOTHING, SOME, ALL, BROKEN } reading;

/* Without a place, the bytes are skipped. */
static reading read_into(pyc_am_route *route, char *place, uint64_t bytes) {
    char skipped[4096];
    uint64_t left = bytes - route->done_bytes;
    struct iovec vector = {place ? place + route->done_bytes : skipped,
                           place ? left : PYC_MIN(left, sizeof skipped)};
    errno = 0;
    ssize_t moved = left ? route->link->methods->receive(route->link, &vector, 1) : 0;
    note_reset(route, moved);
    if (moved < 0)
        return BROKEN;
    if ((route->done_bytes += (uint64_t)moved) < bytes)
        return moved ? SOME : NOTHING;
    route->done_bytes = 0;
    return ALL;
}

static void begin_part(pyc_am_route *route) {
    pyc_arrival *arrival = route->arriving;
    pyc_part *part = &arrival->parts[route->part_index];
    part->count = route->head.next_bytes;
    bool is_kept =
        arrival->parcel.kind & PYC_AM_KEEP_LAST && route->part_index + 1 == route->head.part_count;
    if ((is_kept || !(arrival->parcel.kind & PYC_AM_TOO_LARGE)) &&
        (part->data = pyc_part_allocate(part->count)))
        arrival->bytes += part->count;
    else
        arrival->parcel.kind |= PYC_AM_TOO_LARGE;
    route->reads_length = false;
}

static reading read_head(pyc_am *courier, pyc_am_route *route) {
    pyc_parcel_head *head = &route->head;
    reading result = route->is_held ? ALL : read_into(route, (char *)head, sizeof *head);
    if (result != ALL)
        return result;
    bool only_acknowledges =
        route->is_tcp && head->kind == PYC_AM_ACKNOWLEDGEMENT && !head->sequence;
    if (head->tray >= PYC_AM_QUEUE_COUNT ||
        (head->kind < PYC_AM_FIRST_KIND && !only_acknowledges) ||
        head->part_count > PYC_MAX_PARCEL_PARTS)
        return BROKEN;
    route->is_held = head->tray == PYC_AM_REQUESTS && !route->gone_ns && !route->cannot_send &&
                     courier->trays[PYC_AM_REQUESTS].bytes >= PYC_REQUESTS_MAX_BYTES;
    if (route->is_held)
        return NOTHING;
    if (!(route->arriving = pyc_arrival_create((int32_t)(route - courier->routes), head)))
        return BROKEN;
    route->part_index = 0;
    if (head->part_count)
        begin_part(route);
    return ALL;
}

/* Reads on to the end of one parcel at most. */
static reading read_some(pyc_am *courier, pyc_am_route *route) {
    bool has_moved = !route->arriving;
    reading result = route->arriving ? ALL : read_head(courier, route);
    if (result != ALL)
        return result;
    while (route->part_index < route->head.part_count) {
        pyc_part *part = &route->arriving->parts[route->part_index];
        result = route->reads_length ? read_into(route, (char *)&route->head.next_bytes,
                                                 sizeof route->head.next_bytes)
                                     : read_into(route, part->data, part->count);
        if (result != ALL)
            return result == NOTHING && has_moved ? SOME : result;
        has_moved = true;
        if (route->reads_length) {
            begin_part(route);
        } else {
            route->part_index++;
            route->reads_length = true;
        }
    }
    finish_arrival(courier, route);
    return ALL;
}

/* ---- Departures ---- */

pyc_unsent *pyc_unsent_copy(const pyc_unsent *unsent) {
    size_t bytes = sizeof *unsent + sizeof(struct iovec) + unsent->left_bytes;
    pyc_unsent *copy = malloc(bytes);
    if (!copy)
        return NULL;
    struct iovec *vector = (struct iovec *)(copy + 1);
    *vector = (struct iovec){vector + 1, 0};
    for (size_t i = 0; i < unsent->vector_count; i++) {
        if (unsent->vectors[i].iov_len)
            memcpy((char *)vector->iov_base + vector->iov_len, unsent->vectors[i].iov_base,
                   unsent->vectors[i].iov_len);
        vector->iov_len += unsent->vectors[i].iov_len;
    }
    *copy = (pyc_unsent){.next = unsent->next,
                         .vectors = vector,
                         .vector_count = 1,
                         .left_bytes = unsent->left_bytes,
                         .owned_bytes = bytes,
                         .has_begun = unsent->has_begun};
    return copy;
}

void pyc_unsent_append(pyc_am_route *route, pyc_unsent *unsent) {
    unsent->next = NULL;
    route->owned_bytes += unsent->owned_bytes;
    *(route->first_unsent ? &route->last_unsent->next : &route->first_unsent) = unsent;
    route->last_unsent = unsent;
}

static void advance(pyc_unsent *unsent, size_t bytes) {
    unsent->has_begun = true;
    unsent->left_bytes -= bytes;
    for (; unsent->vector_count && bytes >= unsent->vectors->iov_len; unsent->vector_count--)
        bytes -= unsent->vectors++->iov_len;
    if (unsent->vector_count)
        *unsent->vectors = (struct iovec){(char *)unsent->vectors->iov_base + bytes,
                                          unsent->vectors->iov_len - bytes};
}

static bool wants_to_write(const pyc_am_route *route) {
    return route->link && route->first_unsent && !route->cannot_send;
}

bool pyc_am_write(pyc_am *courier, pyc_am_route *route) {
    if (!wants_to_write(route))
        return false;
    pyc_unsent *unsent = route->first_unsent;
    ssize_t moved = route->link->methods->send(route->link, unsent->vectors,
                                               (int)PYC_MIN(unsent->vector_count, MOST_VECTORS));
    note_reset(route, moved);
    route->cannot_send = moved < 0; /* what it sent before is still to be read */
    if (moved == PYC_LINK_FAILED)
        lose(courier, route);
    if (moved <= 0)
        return false;
    advance(unsent, (size_t)moved);
    if (unsent->left_bytes)
        return true;
    route->first_unsent = unsent->next;
    if (unsent->sender) {
        pyc_waiter_wake(courier, unsent->sender);
        return true;
    }
    route->owned_bytes -= unsent->owned_bytes;
    if (unsent->owned_bytes)
        free(unsent);
    for (pyc_waiter *each = courier->waiters; each && route->owned_bytes < PYC_UNSENT_MAX_BYTES;
         each = each->next) {
        if (each->awaits_room)
            pyc_waiter_wake(courier, each);
    }
    return true;
}

/* ---- Both ---- */

/* Arming is how a link over shared memory learns that its peer has gone. */
static bool has_ended_in_silence(pyc_am_route *route) {
    if (route->link)
        route->link->methods->arm(route->link, POLLIN, &(struct pollfd){0});
    return pyc_now_ns() - route->gone_ns >= (route->link ? GRACE_NS : GRACE_NS / 20);
}

bool pyc_am_pump(pyc_am *courier, bool *is_midway) {
    bool has_moved = read_news(courier);
    for (int32_t i = 0; i < courier->wanted_count; i++) {
        pyc_am_route *route = &courier->routes[courier->wanted[i]];
        bool has_written = pyc_am_write(courier, route);
        reading result = route->link ? read_some(courier, route) : NOTHING;
        if (pyc_link_needs_rearming(route->link))
            pyc_waiter_wake_poller(courier);
        if (route->gone_ns && result != NOTHING)
            route->gone_ns = pyc_now_ns();
        else if (route->gone_ns && has_ended_in_silence(route))
            result = BROKEN;
        /* The control link tells a death from a reset by the network. */
        if (result == BROKEN &&
            (!route->was_reset || route->gone_ns || !pyc_resend_reconnect(courier, route)))
            lose(courier, route);
        has_moved |= has_written || result != NOTHING;
        *is_midway |= result == SOME || (has_written && route->first_unsent);
    }
    return has_moved;
}

size_t pyc_am_arm(pyc_am *courier, bool *needs_tick) {
    size_t count = 0;
    courier->events[count++] = (struct pollfd){.fd = courier->wake_fd, .events = POLLIN};
    for (int32_t i = 0; i < courier->wanted_count; i++) {
        pyc_am_route *route = &courier->routes[courier->wanted[i]];
        short wanted =
            (wants_to_write(route) ? POLLOUT : 0) | (route->link && !route->is_held ? POLLIN : 0);
        *needs_tick |= route->gone_ns || route->is_held;
        if (wanted && !route->link->methods->arm(route->link, wanted, &courier->events[count++]))
            return 0;
    }
    return count;
}
