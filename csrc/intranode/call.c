#include "intranode/steps.h"

static bool is_even(const pyc_part *parts, int32_t size) {
    for (int32_t rank = 1; parts && rank < size; rank++) {
        if (parts[rank].count != parts[0].count)
            return false;
    }
    return true;
}

static bool has_even_blocks(const pyc_call *call, int32_t size) {
    return is_even(call->input_parts, size) && is_even(call->data_parts, size);
}

bool pyc_intranode_runs(const pyc_segment *segment, const pyc_call *call) {
    if (call->algorithm != PYC_ALGORITHM_AUTO)
        return false;
    if (call->collective == PYC_COLLECTIVE_ALL_GATHER ||
        call->collective == PYC_COLLECTIVE_REDUCE_SCATTER)
        return has_even_blocks(call, segment->size);
    return call->collective <= PYC_COLLECTIVE_BARRIER ||
           call->collective == PYC_COLLECTIVE_ALL_TO_ALL;
}

/* The exchange of signatures is itself a barrier. */
static pyc_progress finish(pyc_intranode_call *host) {
    (void)host;
    return PYC_DONE;
}

static void prepare(pyc_intranode_call *host) {
    const pyc_call *call = host->call;
    bool is_uneven = false;
    if (call->collective == PYC_COLLECTIVE_ALL_TO_ALL) {
        is_uneven = !has_even_blocks(call, host->segment->size);
        pyc_intranode_preface_of(host, host->segment->rank)->array_id = is_uneven ? PYC_UNEVEN : 0;
    }
    if (!host->bytes || is_uneven || call->collective == PYC_COLLECTIVE_BARRIER)
        return;
    if (call->collective == PYC_COLLECTIVE_ALL_REDUCE)
        pyc_intranode_prepare_all_reduce(host);
    else if (call->collective == PYC_COLLECTIVE_BROADCAST)
        pyc_intranode_prepare_broadcast(host);
    else
        pyc_intranode_prepare_blocks(host);
}

void pyc_intranode_begin(pyc_intranode_call *host, pyc_segment *segment, const pyc_call *call,
                         const pyc_signature *signature) {
    const pyc_part *parts = call->input_parts;
    host->segment = segment;
    host->call = call;
    host->signature = signature;
    host->proceed = finish;
    host->copy_out = pyc_copy;
    host->bytes = (parts ? parts[0].count : call->count) * pyc_dtype_bytes(call->dtype);
    host->met = 0;
    host->exposed = NULL;
    host->is_in_place = host->has_declined = false;
    host->first_chunk = segment->chunks;
    segment->calls++;
    prepare(host);

    pyc_slot *slot = pyc_slot_of(segment, segment->rank);
    slot->signature = *signature;
    pyc_intranode_publish(host, &slot->stamp, segment->calls);
}

/* Only now do the ranks of an all_to_all learn of each other's lengths. All see the same. */
static bool all_are_even(const pyc_intranode_call *host) {
    for (int32_t rank = 0; rank < host->segment->size; rank++) {
        if (pyc_intranode_preface_of(host, rank)->array_id == PYC_UNEVEN ||
            pyc_slot_of(host->segment, rank)->signature.count != host->signature->count)
            return false;
    }
    return true;
}

static bool all_expose_one_array(const pyc_intranode_call *host) {
    for (int32_t rank = 0; rank < host->segment->size; rank++) {
        if (pyc_intranode_preface_of(host, rank)->array_id != host->exposed->id)
            return false;
    }
    return true;
}

static void conclude_exchange(pyc_intranode_call *host) {
    if (host->call->collective == PYC_COLLECTIVE_ALL_TO_ALL && !all_are_even(host)) {
        host->segment->chunks = host->first_chunk;
        host->segment->staging = PYC_STAGING_OWN;
        host->has_declined = true;
        host->proceed = finish;
    } else if (host->exposed && all_expose_one_array(host)) {
        host->is_in_place = true;
        host->next_staged = host->end_chunk;
    }
}

void pyc_intranode_abandon(pyc_intranode_call *host) {
    uint64_t offset = pyc_intranode_preface_of(host, host->segment->rank)->offset;
    if (host->exposed && !pyc_shared_array_revoke(host->exposed, offset, host->exposed_bytes)) {
        pyc_intranode_own_region(host)->has_revoked = true;
        atomic_thread_fence(memory_order_seq_cst); /* before the caller writes to the array */
    }
}

pyc_progress pyc_intranode_advance(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    if (host->met == segment->size)
        return host->proceed(host);
    for (; host->met < segment->size; host->met++) {
        if (host->met == segment->rank)
            continue;
        const pyc_slot *slot = pyc_slot_of(segment, host->met);
        if (!pyc_intranode_has_reached(host, host->met, &slot->stamp, segment->calls))
            return PYC_BLOCKED;
        if (!pyc_signature_equal(&slot->signature, host->signature)) {
            host->awaited_rank = host->met;
            return PYC_DISAGREED;
        }
    }
    conclude_exchange(host);
    return host->proceed(host);
}
