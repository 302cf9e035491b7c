/* Lets a TCP route outlive a reset: every parcel still arrives once, and in order.
 *
 * Parcels are numbered, and each head acknowledges what has come the other way. The sender keeps a
 * copy until then, and starts a new link with those copies; the receiver skips what it has had.
 * Copying a large parcel would cost as much as sending it, so only a stub of that is kept. */
#include "am/am.h"
#include "wireup/connection.h"

#include <stdlib.h>

static uint64_t sequence_of(const pyc_unsent *kept) {
    return ((const pyc_parcel_head *)kept->vectors->iov_base)->sequence;
}

static pyc_unsent *stub_of(pyc_parcel_head head, const pyc_am_message *parcel) {
    bool keeps_last = head.kind & PYC_AM_KEEP_LAST;
    pyc_part last = keeps_last ? parcel->parts[parcel->part_count - 1] : (pyc_part){0};
    if (head.part_count > keeps_last)
        head.kind |= PYC_AM_TOO_LARGE | PYC_AM_RESET;
    head.part_count = keeps_last;
    head.next_bytes = last.count;
    struct iovec vectors[] = {{&head, sizeof head}, {last.data, last.count}};
    return pyc_unsent_copy(&(pyc_unsent){
        .vectors = vectors, .vector_count = 2, .left_bytes = sizeof head + last.count});
}

bool pyc_resend_keep(pyc_am_route *route, pyc_parcel_head *head, const pyc_am_message *parcel,
                     const pyc_unsent *whole) {
    head->sequence = ++route->sent;
    head->acknowledged = route->acknowledged = route->received;
    pyc_unsent *kept = whole->left_bytes <= PYC_SMALL_PARCEL_BYTES ? pyc_unsent_copy(whole)
                                                                   : stub_of(*head, parcel);
    if (!kept)
        return false;
    *(route->first_kept ? &route->last_kept->next : &route->first_kept) = kept;
    route->last_kept = kept;
    return true;
}

void pyc_resend_cancel(pyc_am_route *route, uint64_t sequence) {
    route->last_kept = NULL;
    for (pyc_unsent **place = &route->first_kept, *each; (each = *place);) {
        if (sequence_of(each) == sequence) {
            *place = each->next;
            free(each);
        } else {
            route->last_kept = each;
            place = &each->next;
        }
    }
}

void pyc_resend_release(pyc_am_route *route, uint64_t acknowledged) {
    for (pyc_unsent *each; (each = route->first_kept) && sequence_of(each) <= acknowledged;) {
        route->first_kept = each->next;
        free(each);
    }
}

static bool append_copy(pyc_am_route *route, const pyc_unsent *unsent) {
    pyc_unsent *copy = pyc_unsent_copy(unsent);
    if (copy)
        pyc_unsent_append(route, copy);
    return copy;
}

void pyc_resend_acknowledge(pyc_am *courier, pyc_am_route *route) {
    pyc_parcel_head head = {
        .tray = PYC_AM_REPLIES, .kind = PYC_AM_ACKNOWLEDGEMENT, .acknowledged = route->received};
    struct iovec vector = {&head, sizeof head};
    /* Without memory, the next parcel in either direction makes up for it. */
    if (append_copy(
            route, &(pyc_unsent){.vectors = &vector, .vector_count = 1, .left_bytes = sizeof head}))
        route->acknowledged = route->received;
    pyc_waiter_wake_poller(courier);
}

bool pyc_resend_reconnect(pyc_am *courier, pyc_am_route *route) {
    for (pyc_unsent *each = route->first_unsent; each; each = each->next)
        each->left_bytes = 0; /* for a sender that still waits: its stub goes instead */
    pyc_am_drop_link(courier, route);
    for (const pyc_unsent *each = route->first_kept; each; each = each->next) {
        if (!append_copy(route, each))
            return false;
    }
    pyc_context_lock(courier->node);
    pyc_connection_replace(
        courier->node,
        (pyc_route){PYC_NO_GROUP, (int32_t)(route - courier->routes), PYC_CHANNEL_PARCELS});
    pyc_context_unlock(courier->node);
    pyc_waiter_wake_poller(courier);
    return true;
}
