#include "host/steps.h"

/* The meeting is itself a barrier. */
static pyc_progress finish(pyc_host_call *host) {
    (void)host;
    return PYC_DONE;
}

void pyc_host_begin(pyc_host_call *host, pyc_segment *segment, const pyc_call *call,
                    const pyc_signature *signature) {
    host->segment = segment;
    host->call = call;
    host->signature = signature;
    host->proceed = finish;
    host->bytes = call->count * pyc_dtype_bytes(call->dtype);
    host->met = 0;
    segment->calls++;
    if (host->bytes && call->collective == PYC_COLLECTIVE_ALL_REDUCE)
        pyc_host_prepare_all_reduce(host);
    else if (host->bytes && call->collective == PYC_COLLECTIVE_BROADCAST)
        pyc_host_prepare_broadcast(host);

    pyc_slot *slot = pyc_slot_of(segment, segment->rank);
    slot->signature = *signature;
    pyc_host_publish(host, &slot->stamp, segment->calls);
}

pyc_progress pyc_host_advance(pyc_host_call *host) {
    const pyc_segment *segment = host->segment;
    for (; host->met < segment->size; host->met++) {
        if (host->met == segment->rank)
            continue;
        const pyc_slot *slot = pyc_slot_of(segment, host->met);
        if (!pyc_host_has_reached(host, host->met, &slot->stamp, segment->calls))
            return PYC_BLOCKED;
        if (!pyc_signature_equal(&slot->signature, host->signature)) {
            host->awaited_rank = host->met;
            return PYC_DISAGREED;
        }
    }
    return host->proceed(host);
}
