/* all_gather, reduce_scatter and all_to_all on one host, for blocks of one length.
 *
 * A rank offers what the others need of its input: in its slot if that is small, and otherwise
 * chunk by chunk in the buffers. The others copy or reduce it from there into their outputs. A
 * chunk is the same range of every block. Reductions go in rank order, in one pass. */
#include "intranode/steps.h"

static bool gathers(const pyc_intranode_call *host) {
    return host->call->collective == PYC_COLLECTIVE_ALL_GATHER;
}

static const char *input_for(const pyc_intranode_call *host, int32_t rank) {
    const pyc_call *call = host->call;
    if (call->input_parts)
        return call->input_parts[rank].data;
    return (const char *)call->input + (gathers(host) ? 0 : (size_t)rank * host->bytes);
}

static char *output_from(const pyc_intranode_call *host, int32_t rank) {
    const pyc_call *call = host->call;
    return call->data_parts ? call->data_parts[rank].data
                            : (char *)call->data + (size_t)rank * host->bytes;
}

/* Where an offer of `owner` holds the share of `taker`. It has none for itself. */
static size_t share_offset(const pyc_intranode_call *host, int32_t owner, int32_t taker) {
    return gathers(host) ? 0 : (size_t)(taker - (taker > owner)) * host->chunk_bytes;
}

static size_t share_count(const pyc_intranode_call *host) {
    return gathers(host) ? 1 : (size_t)host->segment->size - 1;
}

typedef char *share_finder(const pyc_intranode_call *host, int32_t giver, int32_t taker,
                           uint64_t chunk);

static void offer_shares(const pyc_intranode_call *host, share_finder *place_of, uint64_t chunk,
                         pyc_span span) {
    int32_t own = host->segment->rank;
    for (int32_t share = 0; (size_t)share < share_count(host); share++) {
        int32_t taker = share + (share >= own);
        pyc_intranode_copy_in(host, place_of(host, own, taker, chunk),
                              input_for(host, taker) + span.offset, span.bytes);
    }
}

static void keep_own_block(const pyc_intranode_call *host, pyc_span chunk) {
    if (host->call->collective == PYC_COLLECTIVE_REDUCE_SCATTER)
        return;
    int32_t own = host->segment->rank;
    if (output_from(host, own) != input_for(host, own))
        host->copy_out(output_from(host, own) + chunk.offset, input_for(host, own) + chunk.offset,
                       chunk.bytes);
}

/* The segment's `sources` point to the other ranks' shares for this one. */
static void take_shares(const pyc_intranode_call *host, pyc_span chunk) {
    const pyc_segment *segment = host->segment;
    if (host->call->collective == PYC_COLLECTIVE_REDUCE_SCATTER) {
        segment->sources[segment->rank] = input_for(host, segment->rank) + chunk.offset;
        segment->targets[0] = (char *)host->call->data + chunk.offset;
        pyc_intranode_reduce(host, chunk.bytes, 1);
        return;
    }
    for (int32_t rank = 0; rank < segment->size; rank++) {
        if (rank != segment->rank)
            host->copy_out(output_from(host, rank) + chunk.offset, segment->sources[rank],
                           chunk.bytes);
    }
}

/* ---- Small blocks ---- */

static char *share_in_slot(const pyc_intranode_call *host, int32_t giver, int32_t taker,
                           uint64_t chunk) {
    (void)chunk;
    return pyc_slot_of(host->segment, giver)->payload + sizeof(pyc_preface) +
           share_offset(host, giver, taker);
}

static pyc_progress take_from_slots(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    for (int32_t rank = 0; rank < segment->size; rank++)
        segment->sources[rank] = share_in_slot(host, rank, segment->rank, 0);
    pyc_span whole = {0, host->bytes};
    keep_own_block(host, whole);
    take_shares(host, whole);
    return PYC_DONE;
}

/* ---- Large blocks ---- */

/* In an exchange, a rank gives its share where it took the other's, when this buffer was last used.
 */
static char *share_in_buffer(const pyc_intranode_call *host, int32_t giver, int32_t taker,
                             uint64_t chunk) {
    const pyc_segment *segment = host->segment;
    bool is_swapped = segment->staging == PYC_STAGING_EXCHANGE &&
                      (chunk - segment->run_first_chunk) / PYC_STAGING_BUFFERS % 2;
    int32_t owner = is_swapped ? taker : giver, other = is_swapped ? giver : taker;
    return pyc_buffer_of(segment, owner, chunk) + share_offset(host, owner, other);
}

static void stage(pyc_intranode_call *host) {
    offer_shares(host, share_in_buffer, host->next_staged,
                 pyc_intranode_chunk(host, host->next_staged));
    pyc_intranode_mark_staged(host);
}

static void serve(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    pyc_span chunk = pyc_intranode_chunk(host, host->next_served);
    size_t block_offset = gathers(host) ? 0 : (size_t)segment->rank * host->bytes;
    for (int32_t rank = 0; rank < segment->size; rank++) {
        segment->sources[rank] =
            host->is_in_place ? pyc_intranode_exposed_by(host, rank) + block_offset + chunk.offset
                              : share_in_buffer(host, rank, segment->rank, host->next_served);
    }
    take_shares(host, chunk);
    pyc_intranode_mark_served(host);
    keep_own_block(host, chunk);
}

static pyc_progress move_chunks(pyc_intranode_call *host) {
    if (pyc_intranode_may_stage(host))
        stage(host);
    else if (pyc_intranode_may_serve(host))
        serve(host);
    else if (pyc_intranode_may_finish(host))
        return pyc_intranode_mark_finished(host);
    else
        return PYC_BLOCKED;
    return PYC_MOVED;
}

void pyc_intranode_prepare_blocks(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    size_t shares = share_count(host), all_bytes = host->bytes * (size_t)segment->size;
    if (host->bytes * shares + sizeof(pyc_preface) <= segment->payload_bytes) {
        host->chunk_bytes = host->bytes;
        offer_shares(host, share_in_slot, 0, (pyc_span){0, host->bytes});
        host->proceed = take_from_slots;
        return;
    }
    size_t room = segment->buffer_bytes / shares / PYC_APART_BYTES * PYC_APART_BYTES;
    bool has_one_taker = !gathers(host) || segment->size == 2;
    pyc_intranode_cut_into_chunks(host, PYC_MIN(room, PYC_SHARE_MAX_BYTES),
                                  has_one_taker ? PYC_STAGING_EXCHANGE : PYC_STAGING_OWN);
    pyc_intranode_expect_output(host, all_bytes);
    const void *input = host->call->input_parts ? NULL : host->call->input;
    if (!pyc_intranode_expose(host, input, gathers(host) ? host->bytes : all_bytes))
        stage(host);
    host->proceed = move_chunks;
}
