/* Any blocks between any ranks of one host: gather, scatter, reduce, and calls with uneven blocks.
 *
 * Each giver says in its slot how long its blocks are, and chooses how they travel.
 * - Inline: they follow in the slot.
 * - Staged: in rounds 1, 2, ... a chunk of each block passes through the giver's buffers.
 * - Direct, in a scatter: each taker reads its block from the root's array, in one copy. That is
 *   round 0. A taker whose read fails says so, for good, and the root stages its block after all.
 * A rank that takes nothing leaves once its blocks are in the segment.
 * Reductions go in rank order, in one pass. */
#include "intranode/steps.h"

/* Nobody else works while the first chunk is staged, nor the giver while the last is read. */
#define WANTED_CHUNKS 8
#define LEAST_CHUNK_BYTES (8 * PYC_KIB)
#define INLINE_ALIGNMENT 16

typedef enum { INLINE, DIRECT, STAGED } offer_mode;

static pyc_offer *offer_of(const pyc_intranode_call *host, int32_t rank) {
    return (pyc_offer *)pyc_slot_of(host->segment, rank)->payload;
}

/* ---- Who gives what to whom ---- */

static const pyc_shape *shape_of(const pyc_intranode_call *host) {
    return pyc_shape_of(host->call->collective);
}

static bool gives(const pyc_intranode_call *host, int32_t giver, int32_t taker) {
    const pyc_call *call = host->call;
    bool spreads = call->collective == PYC_COLLECTIVE_SCATTER;
    return !shape_of(host)->has_root || call->root == (spreads ? giver : taker);
}

static bool only_gives(const pyc_intranode_call *host) {
    return shape_of(host)->has_root && !pyc_only_receives(host->call, host->segment->rank);
}

/* Otherwise a giver has the same block for all its takers. */
static bool has_block_per_taker(const pyc_intranode_call *host) {
    return shape_of(host)->input >= PYC_ALL_BLOCKS;
}

typedef struct {
    char *data;
    size_t bytes;
} block;

static block block_in(const pyc_call *call, const void *data, const pyc_part *parts,
                      int32_t index) {
    size_t element_bytes = pyc_dtype_bytes(call->dtype), bytes = call->count * element_bytes;
    if (parts)
        return (block){parts[index].data, parts[index].count * element_bytes};
    return (block){bytes ? (char *)data + (size_t)index * bytes : NULL, bytes};
}

static block input_for(const pyc_intranode_call *host, int32_t taker) {
    const pyc_call *call = host->call;
    return block_in(call, shape_of(host)->input ? call->input : call->data, call->input_parts,
                    has_block_per_taker(host) ? taker : 0);
}

static block output_from(const pyc_intranode_call *host, int32_t giver) {
    const pyc_call *call = host->call;
    return block_in(call, call->data, call->data_parts,
                    shape_of(host)->data >= PYC_ALL_BLOCKS ? giver : 0);
}

static const pyc_offered_block *offered(const pyc_intranode_call *host, int32_t giver,
                                        int32_t taker) {
    return &offer_of(host, giver)->blocks[has_block_per_taker(host) ? taker : 0];
}

/* ---- Staged rounds ---- */

/* The end goes first, as in pyc_intranode_chunk. Empty after the block's last round. */
static pyc_span span_of(const pyc_offer *offer, size_t bytes, uint64_t round) {
    uint64_t chunks = pyc_divide_up(bytes, offer->chunk_bytes);
    if (round > chunks)
        return (pyc_span){0};
    size_t offset = (chunks - round) * offer->chunk_bytes;
    return (pyc_span){offset, PYC_MIN(offer->chunk_bytes, bytes - offset)};
}

static size_t chunks_per_round(const pyc_intranode_call *host) {
    return has_block_per_taker(host) ? (size_t)host->segment->size - 1 : 1;
}

/* The part of a rank's buffers that each of its blocks passes through. */
static size_t share_bytes(const pyc_intranode_call *host) {
    return host->segment->buffer_bytes / chunks_per_round(host) / PYC_APART_BYTES *
           PYC_APART_BYTES * PYC_STAGING_BUFFERS;
}

/* How many rounds fit that side by side. */
static uint64_t depth_of(const pyc_intranode_call *host, const pyc_offer *offer) {
    return share_bytes(host) / offer->chunk_bytes;
}

static char *place_of(const pyc_intranode_call *host, int32_t giver, int32_t taker,
                      uint64_t round) {
    const pyc_segment *segment = host->segment;
    const pyc_offer *offer = offer_of(host, giver);
    bool is_swapped = segment->staging == PYC_STAGING_UNEVEN && segment->run_calls % 2 == 0;
    int32_t owner = is_swapped ? taker : giver, other = is_swapped ? giver : taker;
    size_t share = has_block_per_taker(host) ? (size_t)(other - (other > owner)) : 0;
    return pyc_intranode_buffers_of(segment, owner) + share * share_bytes(host) +
           (round - 1) % depth_of(host, offer) * offer->chunk_bytes;
}

/* How many rounds that block is staged in. For a direct one, ask after the taker's round 0. */
static uint64_t staged_rounds(const pyc_intranode_call *host, int32_t giver, int32_t taker) {
    const pyc_offer *offer = offer_of(host, giver);
    if (giver == taker || !gives(host, giver, taker) || offer->mode == INLINE ||
        (offer->mode == DIRECT && !pyc_region_of(host->segment, taker)->cannot_read))
        return 0;
    return pyc_divide_up(offered(host, giver, taker)->bytes, offer->chunk_bytes);
}

static bool has_passed(pyc_intranode_call *host, int32_t rank, pyc_flag_kind kind, uint64_t round) {
    return pyc_intranode_has_raised(host, rank, kind, host->first_chunk + round + 1);
}

/* Whether every taker has served that round, or all of its own if they are fewer. */
static bool takers_have_served(pyc_intranode_call *host, uint64_t round) {
    int32_t own = host->segment->rank;
    bool has_round_0 = offer_of(host, own)->mode == DIRECT;
    for (int32_t taker = 0; taker < host->segment->size; taker++) {
        if (taker == own || !gives(host, own, taker))
            continue;
        if (has_round_0 && !has_passed(host, taker, PYC_SERVED, 0))
            return false;
        uint64_t last = PYC_MIN(round, staged_rounds(host, own, taker));
        if (last && !has_passed(host, taker, PYC_SERVED, last))
            return false;
    }
    return true;
}

static void stage(pyc_intranode_call *host) {
    int32_t own = host->segment->rank;
    uint64_t round = host->next_staged++;
    for (int32_t taker = 0; taker < host->segment->size; taker++) {
        if (round > staged_rounds(host, own, taker))
            continue;
        block input = input_for(host, taker);
        pyc_span span = span_of(offer_of(host, own), input.bytes, round);
        pyc_intranode_copy_in(host, place_of(host, own, taker, round), input.data + span.offset,
                              span.bytes);
        if (!has_block_per_taker(host))
            break;
    }
    pyc_intranode_raise(host, PYC_STAGED, host->first_chunk + round + 1);
}

static uint64_t most_rounds(const pyc_intranode_call *host, bool as_giver) {
    uint64_t most = 0;
    for (int32_t own = host->segment->rank, other = 0; other < host->segment->size; other++)
        most = PYC_MAX(most, staged_rounds(host, as_giver ? own : other, as_giver ? other : own));
    return most;
}

/* ---- Giving. `next_staged` is 0 until the number of staged rounds is known. ---- */

static pyc_progress give(pyc_intranode_call *host) {
    const pyc_offer *offer = offer_of(host, host->segment->rank);
    if (offer->mode == INLINE)
        return PYC_DONE;
    if (host->next_staged == 0) {
        if (!takers_have_served(host, 0))
            return PYC_BLOCKED;
        host->exchange.rounds_to_stage = most_rounds(host, true);
        host->next_staged = 1;
    }
    uint64_t round = host->next_staged, depth = depth_of(host, offer);
    if (round > host->exchange.rounds_to_stage && offer->mode == STAGED && only_gives(host))
        return pyc_intranode_leave_unread(host);
    if (round > host->exchange.rounds_to_stage)
        return takers_have_served(host, round) ? PYC_DONE : PYC_BLOCKED;
    if (round > depth && !takers_have_served(host, round - depth))
        return PYC_BLOCKED;
    stage(host);
    return PYC_MOVED;
}

/* ---- Taking. `next_served` is the round. ---- */

/* The segment's `sources` point to that span of each other rank's block. */
static void reduce(pyc_intranode_call *host, pyc_span span) {
    const pyc_segment *segment = host->segment;
    if (!span.bytes)
        return;
    segment->sources[segment->rank] = input_for(host, segment->rank).data + span.offset;
    segment->targets[0] = (char *)host->call->data + span.offset;
    pyc_intranode_reduce(host, span.bytes, 1);
}

/* Checks each block's length, and takes those that are inline. */
static pyc_progress take_from_slots(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    bool reduces = shape_of(host)->reduces;
    for (int32_t giver = 0; giver < segment->size; giver++) {
        if (giver == segment->rank || !gives(host, giver, segment->rank))
            continue;
        const pyc_offered_block *theirs = offered(host, giver, segment->rank);
        block output = output_from(host, giver);
        if (theirs->bytes != output.bytes) {
            host->awaited_rank = giver;
            host->their_bytes = theirs->bytes;
            host->own_bytes = output.bytes;
            return PYC_DISAGREED;
        }
        if (offer_of(host, giver)->mode != INLINE)
            continue;
        segment->sources[giver] = (char *)offer_of(host, giver) + theirs->place;
        if (!reduces && output.bytes)
            pyc_copy(output.data, segment->sources[giver], output.bytes);
    }
    if (reduces && gives(host, 0, segment->rank) && offer_of(host, segment->rank)->mode == INLINE)
        reduce(host, (pyc_span){0, output_from(host, 0).bytes});
    return PYC_DONE;
}

static bool is_direct(const pyc_intranode_call *host) {
    return shape_of(host)->has_root && offer_of(host, host->call->root)->mode == DIRECT;
}

/* After its last round, a taker has served all of the call's, however many the others take. */
static void mark_served(pyc_intranode_call *host) {
    bool is_last = host->next_served > host->exchange.rounds_to_serve;
    pyc_intranode_raise(host, PYC_SERVED,
                        is_last ? host->segment->chunks : host->first_chunk + host->next_served);
}

/* One bounded read, or the end of round 0. */
static pyc_progress read_directly(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    int32_t root = host->call->root;
    if (segment->rank != root && is_direct(host)) {
        pyc_region *own = pyc_intranode_own_region(host);
        block output = output_from(host, root);
        size_t done = host->exchange.read_bytes;
        size_t bytes = PYC_MIN(output.bytes - done, PYC_SINGLE_COPY_STEP_BYTES);
        if (bytes && !own->cannot_read) {
            if (!pyc_single_copy_read(pyc_region_of(segment, root)->pid,
                                      offer_of(host, root)->exposure, output.data + done,
                                      offered(host, root, segment->rank)->place + done, bytes))
                own->cannot_read = true;
            host->exchange.read_bytes += bytes;
            atomic_fetch_add_explicit(&own->direct_reads, 1, memory_order_relaxed);
            return PYC_MOVED;
        }
        pyc_intranode_raise(host, PYC_SERVED, host->first_chunk + 1);
    }
    host->exchange.rounds_to_serve = most_rounds(host, false);
    host->next_served = 1;
    if (!host->exchange.rounds_to_serve)
        mark_served(host);
    return PYC_DONE;
}

static pyc_progress take(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    if (host->next_served == 0 && read_directly(host) == PYC_MOVED)
        return PYC_MOVED;
    uint64_t round = host->next_served;
    if (round > host->exchange.rounds_to_serve)
        return PYC_DONE;
    for (int32_t giver = 0; giver < segment->size; giver++) {
        if (round <= staged_rounds(host, giver, segment->rank) &&
            !has_passed(host, giver, PYC_STAGED, round))
            return PYC_BLOCKED;
    }
    pyc_span span = {0};
    for (int32_t giver = 0; giver < segment->size; giver++) {
        if (round > staged_rounds(host, giver, segment->rank))
            continue;
        block output = output_from(host, giver);
        span = span_of(offer_of(host, giver), output.bytes, round);
        segment->sources[giver] = place_of(host, giver, segment->rank, round);
        if (!shape_of(host)->reduces)
            host->copy_out(output.data + span.offset, segment->sources[giver], span.bytes);
    }
    if (shape_of(host)->reduces)
        reduce(host, span);
    host->next_served++;
    mark_served(host);
    return PYC_MOVED;
}

bool pyc_intranode_keep_own_block(pyc_intranode_call *host) {
    size_t *left = &host->exchange.own_bytes_left, bytes = PYC_MIN(*left, PYC_OWN_COPY_STEP_BYTES);
    if (!bytes)
        return false;
    int32_t own = host->segment->rank;
    *left -= bytes;
    host->copy_out(output_from(host, own).data + *left, input_for(host, own).data + *left, bytes);
    return true;
}

/* ---- Both ---- */

/* Round 0 raises no flag until its end, however long it takes. Those that wait for it must not time
 * out meanwhile. They need no waking for this, since they look before they give up. */
static bool direct_reads_have_moved(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    if (!is_direct(host))
        return false;
    uint64_t before = host->exchange.direct_reads, now = 0;
    for (int32_t rank = 0; rank < segment->size; rank++)
        now +=
            atomic_load_explicit(&pyc_region_of(segment, rank)->direct_reads, memory_order_relaxed);
    host->exchange.direct_reads = now;
    return now != before;
}

static pyc_progress move_blocks(pyc_intranode_call *host) {
    pyc_progress given = give(host);
    if (given == PYC_MOVED)
        return PYC_MOVED;
    pyc_progress taken = take(host);
    if (taken == PYC_MOVED || (pyc_intranode_keep_own_block(host) && host->exchange.own_bytes_left))
        return PYC_MOVED;
    if (given == PYC_DONE && taken == PYC_DONE) {
        pyc_revoke(&host->segment->token);
        return PYC_DONE;
    }
    /* The flag that is noted last is slept on. That of the earlier round will be set without this
     * rank's help. */
    if (taken == PYC_BLOCKED && given == PYC_BLOCKED && host->next_staged <= host->next_served &&
        (!host->next_staged || host->next_staged <= host->exchange.rounds_to_stage) &&
        give(host) != PYC_BLOCKED)
        return PYC_MOVED;
    return direct_reads_have_moved(host) ? PYC_MOVED : PYC_BLOCKED;
}

static pyc_progress begin_taking(pyc_intranode_call *host) {
    if (take_from_slots(host) == PYC_DISAGREED)
        return PYC_DISAGREED;
    if (host->segment->chunks == host->first_chunk) { /* all was inline */
        pyc_intranode_keep_own_block(host);
        if (!host->exchange.own_bytes_left)
            return PYC_DONE;
    }
    host->proceed = move_blocks;
    return move_blocks(host);
}

static pyc_progress give_alone(pyc_intranode_call *host) {
    if (give(host) == PYC_MOVED)
        return PYC_MOVED;
    pyc_intranode_keep_own_block(host);
    return host->exchange.own_bytes_left ? PYC_MOVED : PYC_DONE;
}

static bool may_be_direct(const pyc_intranode_call *host, size_t largest_bytes) {
    const pyc_segment *segment = host->segment;
    /* Two copies are as quick, unless one rank has to stage for all. */
    if (largest_bytes < segment->direct_min_bytes ||
        host->call->collective != PYC_COLLECTIVE_SCATTER)
        return false;
    for (int32_t taker = 0; taker < segment->size; taker++) {
        if (gives(host, segment->rank, taker) && pyc_region_of(segment, taker)->cannot_read)
            return false;
    }
    return pyc_single_copy_is_allowed;
}

/* For a reduction, all ranks must choose alike. So their own blocks count too. */
static void choose_mode(pyc_intranode_call *host, int32_t count) {
    pyc_segment *segment = host->segment;
    pyc_offer *offer = offer_of(host, segment->rank);
    size_t total = 0, largest = 0;
    for (int32_t taker = 0; taker < count; taker++) {
        size_t bytes = offer->blocks[taker].bytes = input_for(host, taker).bytes;
        if (count > 1 && taker == segment->rank && !shape_of(host)->reduces)
            continue;
        total += pyc_round_up(bytes, INLINE_ALIGNMENT);
        largest = PYC_MAX(largest, bytes);
    }
    offer->preface = (pyc_preface){.array_id = PYC_OFFER};
    if (total <= segment->payload_bytes) {
        offer->mode = INLINE;
        return;
    }
    size_t room = share_bytes(host) / PYC_STAGING_BUFFERS;
    size_t wanted = pyc_round_up(pyc_divide_up(largest, WANTED_CHUNKS), LEAST_CHUNK_BYTES);
    offer->chunk_bytes = (uint32_t)PYC_MIN(PYC_MIN(wanted, room), PYC_SHARE_MAX_BYTES);
    offer->preface.rounds = 1 + pyc_divide_up(largest, offer->chunk_bytes);
    offer->mode = may_be_direct(host, largest) ? DIRECT : STAGED;
}

void pyc_intranode_prepare_exchange(pyc_intranode_call *host) {
    pyc_segment *segment = host->segment;
    int32_t own = segment->rank;
    bool is_giver = !pyc_only_receives(host->call, own) || shape_of(host)->reduces;
    int32_t count = !is_giver ? 0 : has_block_per_taker(host) ? segment->size : 1;
    bool is_pairwise =
        !shape_of(host)->has_root && (has_block_per_taker(host) || segment->size == 2);
    pyc_intranode_join_run(host, is_pairwise ? PYC_STAGING_UNEVEN : pyc_intranode_staging_of(host));
    host->exchange = (pyc_exchange){0};
    host->next_staged = host->next_served = 0;
    host->proceed = begin_taking;
    choose_mode(host, count);

    pyc_offer *offer = offer_of(host, own);
    char *next = (char *)&offer->blocks[count];
    for (int32_t taker = 0; offer->mode != STAGED && taker < count; taker++) {
        block input = input_for(host, taker);
        offer->blocks[taker].place =
            offer->mode == DIRECT ? (uintptr_t)input.data : (uint64_t)(next - (char *)offer);
        if (offer->mode == INLINE && input.bytes && (count == 1 || taker != own)) {
            pyc_copy(next, input.data, input.bytes);
            next += pyc_round_up(input.bytes, INLINE_ALIGNMENT);
        }
    }
    if (offer->mode == DIRECT)
        offer->exposure = pyc_expose(&segment->token);
    if (offer->mode == STAGED) {
        host->next_staged = 1;
        if ((host->exchange.rounds_to_stage = most_rounds(host, true)))
            stage(host);
    }

    if (gives(host, own, own) && !shape_of(host)->reduces) {
        block output = output_from(host, own);
        if (output.data != input_for(host, own).data)
            host->exchange.own_bytes_left = output.bytes;
        size_t blocks = shape_of(host)->data >= PYC_ALL_BLOCKS ? (size_t)segment->size : 1;
        pyc_intranode_expect_output(host, blocks * output.bytes);
    }
    host->needs_nobody =
        only_gives(host) &&
        (offer->mode == INLINE ||
         (offer->mode == STAGED && host->exchange.rounds_to_stage <= depth_of(host, offer)));
    if (host->needs_nobody)
        host->proceed = give_alone;
}
