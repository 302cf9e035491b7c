#include "intranode/steps.h"
#include "schedule/shape.h"

#include <unistd.h>

/* Above this many ranks, the root of a large reduce would do too much of the work. */
enum { MOST_RANKS_FOR_ONE_REDUCER = 4 };

/* ---- Set-up ---- */

void pyc_intranode_introduce(pyc_segment *segment) {
    pyc_region *own = pyc_region_of(segment, segment->rank);
    own->pid = getpid();
    own->probe = pyc_expose(&segment->probe_token);
}

void pyc_intranode_probe(pyc_segment *segment) {
    for (int32_t rank = 0; rank < segment->size; rank++) {
        const pyc_region *theirs = pyc_region_of(segment, rank);
        if (rank != segment->rank &&
            !pyc_single_copy_read(theirs->pid, theirs->probe, NULL, 0, 0)) {
            pyc_region_of(segment, segment->rank)->cannot_read = true;
            return;
        }
    }
}

/* ---- Choosing the method ---- */

static bool is_even(const pyc_part *parts, int32_t size) {
    for (int32_t rank = 1; parts && rank < size; rank++) {
        if (parts[rank].count != parts[0].count)
            return false;
    }
    return true;
}

/* Ranks with equal signatures choose alike, except in an all_to_all. */
static bool is_exchange(const pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    const pyc_call *call = host->call;
    switch (call->collective) {
    case PYC_COLLECTIVE_ALL_REDUCE:
    case PYC_COLLECTIVE_BROADCAST:
    case PYC_COLLECTIVE_BARRIER:
    case PYC_COLLECTIVE_SCAN:
    case PYC_COLLECTIVE_EXSCAN:
        return false;
    case PYC_COLLECTIVE_REDUCE:
        return pyc_intranode_fits_slot(host) || segment->size <= MOST_RANKS_FOR_ONE_REDUCER;
    case PYC_COLLECTIVE_ALL_TO_ALL:
    case PYC_COLLECTIVE_ALL_GATHER:
    case PYC_COLLECTIVE_REDUCE_SCATTER:
        return !is_even(call->input_parts, segment->size) ||
               !is_even(call->data_parts, segment->size);
    default:
        return true;
    }
}

/* The exchange of signatures is itself a barrier. */
static pyc_progress finish(pyc_intranode_call *host) {
    (void)host;
    return PYC_DONE;
}

static void prepare(pyc_intranode_call *host) {
    pyc_collective collective = host->call->collective;
    if (collective == PYC_COLLECTIVE_ALL_TO_ALL)
        pyc_intranode_preface_of(host, host->segment->rank)->array_id = 0;
    if (host->is_exchange)
        pyc_intranode_prepare_exchange(host);
    else if (!host->bytes || collective == PYC_COLLECTIVE_BARRIER)
        return;
    else if (collective == PYC_COLLECTIVE_ALL_REDUCE || collective == PYC_COLLECTIVE_REDUCE)
        pyc_intranode_prepare_all_reduce(host);
    else if (collective == PYC_COLLECTIVE_BROADCAST)
        pyc_intranode_prepare_broadcast(host);
    else if (pyc_is_scan(collective))
        pyc_intranode_prepare_scan(host);
    else
        pyc_intranode_prepare_blocks(host);
}

/* ---- The exchange of signatures ---- */

static void post(pyc_intranode_call *host) {
    pyc_segment *segment = host->segment;
    host->proceed = finish;
    host->copy_out = pyc_copy;
    host->is_in_place = host->needs_nobody = false;
    host->first_chunk = segment->chunks;
    host->has_posted = true;
    segment->calls++;
    segment->met = segment->end_reader = 0;
    pyc_staging last = segment->staging;
    prepare(host);
    host->ends_swapping =
        (last == PYC_STAGING_EXCHANGE || last == PYC_STAGING_UNEVEN) && segment->staging != last;

    pyc_slot *slot = pyc_slot_of(segment, segment->rank);
    slot->signature = *host->signature;
    pyc_intranode_publish(host, &slot->stamp, segment->calls);
}

void pyc_intranode_begin(pyc_intranode_call *host, pyc_segment *segment, const pyc_call *call,
                         const pyc_signature *signature) {
    const pyc_part *parts = call->input_parts;
    host->segment = segment;
    host->call = call;
    host->signature = signature;
    host->bytes = (parts ? parts[0].count : call->count) * pyc_dtype_bytes(call->dtype);
    host->is_exchange = is_exchange(host);
    host->exposed = NULL;
    host->has_posted = host->has_met = false;
    host->their_bytes = host->own_bytes = 0;
}

static pyc_progress check_slot(pyc_intranode_call *host, int32_t rank,
                               const pyc_signature *signature) {
    const pyc_slot *slot = pyc_slot_of(host->segment, rank);
    if (!pyc_intranode_has_reached(host, rank, &slot->stamp, host->segment->calls))
        return PYC_BLOCKED;
    host->awaited_rank = rank;
    return pyc_signature_equal(&slot->signature, signature) ? PYC_DONE : PYC_DISAGREED;
}

/* Checks the others' slots for the call that was posted last. */
static pyc_progress meet(pyc_intranode_call *host, const pyc_signature *signature) {
    pyc_segment *segment = host->segment;
    for (pyc_progress progress; segment->met < segment->size; segment->met++) {
        if (segment->met != segment->rank &&
            (progress = check_slot(host, segment->met, signature)) != PYC_DONE)
            return progress;
    }
    return PYC_DONE;
}

/* Of an exchange, once its givers' slots have been seen. */
static void count_rounds(const pyc_intranode_call *host, const pyc_signature *signature) {
    bool has_one_giver = signature->collective == PYC_COLLECTIVE_SCATTER;
    uint64_t most = 0;
    for (int32_t rank = 0; rank < host->segment->size; rank++) {
        if (!has_one_giver || rank == signature->root)
            most = PYC_MAX(most, pyc_intranode_preface_of(host, rank)->rounds);
    }
    host->segment->chunks = host->first_chunk + most;
}

/* Only now do the ranks of an all_to_all learn of each other's lengths. All see the same. */
static bool all_chose_alike(const pyc_intranode_call *host) {
    for (int32_t rank = 0; rank < host->segment->size; rank++) {
        if ((pyc_intranode_preface_of(host, rank)->array_id == PYC_OFFER) != host->is_exchange ||
            (!host->is_exchange &&
             pyc_slot_of(host->segment, rank)->signature.count != host->signature->count))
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

/* A call that stages nothing need not wait for the readers: by the time of the next, all ranks
 * have been seen to post this one. */
static bool may_post(pyc_intranode_call *host) {
    pyc_segment *segment = host->segment;
    if (segment->next_reader >= segment->end_reader ||
        (pyc_only_receives(host->call, segment->rank) &&
         (host->is_exchange || host->call->collective == PYC_COLLECTIVE_BROADCAST)))
        return true;
    for (int32_t rank; (rank = segment->next_reader) < segment->end_reader;
         segment->next_reader++) {
        if (rank != segment->rank &&
            !pyc_intranode_has_raised(host, rank, PYC_SERVED, segment->chunks))
            return false;
    }
    return true;
}

/* Whether a broadcast is in place depends on all ranks. And a rank that wrongly goes on with a run
 * of exchanges may have written to the root's buffers, before it has seen any signature. */
static bool needs_only_root(const pyc_intranode_call *host) {
    const pyc_call *call = host->call;
    return call->root != host->segment->rank && !host->exposed && !host->ends_swapping &&
           pyc_only_receives(call, host->segment->rank);
}

/* The next call checks the slots that this one has no need of. */
static pyc_progress go_ahead(pyc_intranode_call *host) {
    host->segment->early_signature = *host->signature;
    host->segment->has_left_early = host->has_met = true;
    return host->proceed(host);
}

pyc_progress pyc_intranode_advance(pyc_intranode_call *host) {
    pyc_segment *segment = host->segment;
    pyc_progress progress;
    if (host->has_met)
        return host->proceed(host);
    if (segment->has_left_early) {
        if ((progress = meet(host, &segment->early_signature)) != PYC_DONE)
            return progress;
        if (segment->early_signature.collective != PYC_COLLECTIVE_BROADCAST)
            count_rounds(host, &segment->early_signature);
        segment->has_left_early = false;
    }
    if (!host->has_posted) {
        if (!may_post(host))
            return PYC_BLOCKED;
        post(host);
    }
    if (host->needs_nobody)
        return go_ahead(host);
    bool meets_all = !needs_only_root(host);
    progress = meets_all ? meet(host, host->signature)
                         : check_slot(host, host->call->root, host->signature);
    if (progress == PYC_BLOCKED && host->is_exchange && pyc_intranode_keep_own_block(host))
        return PYC_MOVED;
    if (progress != PYC_DONE)
        return progress;

    if (host->call->collective == PYC_COLLECTIVE_ALL_TO_ALL && !all_chose_alike(host)) {
        /* Flags may have been raised for the chunks that this attempt has staged. */
        segment->chunks = host->first_chunk + 2;
        segment->staging = PYC_STAGING_OWN; /* the ranks' runs have parted, so all begin anew */
        host->is_exchange = true;
        host->exposed = NULL;
        post(host);
        return PYC_MOVED;
    }
    if (host->is_exchange) {
        count_rounds(host, host->signature);
    } else if (host->exposed && all_expose_one_array(host)) {
        host->is_in_place = true;
        host->next_staged = host->end_chunk;
    }
    host->has_met = true;
    return meets_all ? host->proceed(host) : go_ahead(host);
}

void pyc_intranode_abandon(pyc_intranode_call *host) {
    pyc_revoke(&host->segment->token);
    if (!host->exposed)
        return;
    uint64_t offset = pyc_intranode_preface_of(host, host->segment->rank)->offset;
    if (!pyc_shared_array_revoke(host->exposed, offset, host->exposed_bytes)) {
        pyc_intranode_own_region(host)->has_revoked = true;
        atomic_thread_fence(memory_order_seq_cst); /* before the caller writes to the array */
    }
}
