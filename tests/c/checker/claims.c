/* The costs that the schedules' opening comments state, in the same letters. */
#include "checker.h"
#include "schedule/shape.h"

typedef struct {
    uint64_t P, H, L, lanes;
    uint64_t n, longest_block; /* for a side with a block a rank, n is all blocks together */
    uint64_t chunks, direct_slice_count;
} letters;

#define UNCLAIMED UINT64_MAX

typedef struct {
    uint64_t rounds, serial_rounds, most_sent_by_a_rank; /* at most */
    uint64_t sent, sent_between_hosts, frames;           /* exactly */
    bool is_ring;
} claim;

static uint64_t cuts(uint64_t count, uint64_t cut_count) {
    return count ? (count + cut_count - 1) / cut_count : 1;
}

static uint64_t log2_up(uint64_t value) {
    uint64_t exponent = 0;
    while (UINT64_C(1) << exponent < value)
        exponent++;
    return exponent;
}

static letters letters_of(const trial *setup) {
    const pyc_topology *topology = setup->topology;
    letters of = {.P = (uint64_t)setup->size,
                  .H = (uint64_t)topology->host_count,
                  .lanes = (uint64_t)topology->lanes,
                  .n = setup->count,
                  .chunks = cuts(setup->count, TRIAL_CHUNK_COUNT)};
    for (int32_t host = 0; host < topology->host_count; host++)
        of.L =
            PYC_MAX(of.L, (uint64_t)(topology->host_start[host + 1] - topology->host_start[host]));
    of.direct_slice_count =
        PYC_MIN(TRIAL_CHUNK_COUNT, trial_scratch_count(setup) / PYC_MAX(of.P - 1, 1));
    if (setup->collective == PYC_COLLECTIVE_ALL_GATHER ||
        setup->collective == PYC_COLLECTIVE_REDUCE_SCATTER) {
        of.n = 0;
        for (int32_t rank = 0; rank < setup->size; rank++) {
            of.n += trial_block_count(setup, rank, rank);
            of.longest_block = PYC_MAX(of.longest_block, trial_block_count(setup, rank, rank));
        }
    }
    return of;
}

static claim plain_claim(uint64_t rounds, uint64_t sent) {
    return (claim){.rounds = rounds,
                   .serial_rounds = rounds,
                   .sent = sent,
                   .most_sent_by_a_rank = UNCLAIMED,
                   .sent_between_hosts = UNCLAIMED,
                   .frames = UNCLAIMED};
}

static claim ring_claim(uint64_t rounds, uint64_t sent) {
    claim ring = plain_claim(rounds, sent);
    ring.is_ring = true;
    return ring;
}

static claim doubling_claim(letters of, uint64_t ranks) {
    uint64_t levels = log2_up(ranks + 1) - 1, Q = UINT64_C(1) << levels, E = ranks - Q;
    return plain_claim(of.chunks * (levels + (E ? 2 : 0)), (Q * levels + 2 * E) * of.n);
}

static claim hierarchical_doubling_claim(letters of) {
    claim among_hosts = doubling_claim(of, of.H);
    claim whole = plain_claim(among_hosts.rounds + of.chunks * 2 * log2_up(of.L),
                              among_hosts.sent + 2 * (of.P - of.H) * of.n);
    whole.sent_between_hosts = among_hosts.sent;
    return whole;
}

static claim hierarchical_ring_claim(letters of) {
    uint64_t lane_chunks = cuts(of.n, TRIAL_CHUNK_COUNT * of.lanes);
    uint64_t blocks = cuts(of.n, TRIAL_CHUNK_COUNT * of.lanes * of.H);
    claim whole =
        plain_claim(2 * (of.L - 1) * lane_chunks + 2 * (of.H - 1) * blocks, 2 * (of.P - 1) * of.n);
    whole.sent_between_hosts = 2 * (of.H - 1) * of.n;
    return whole;
}

static claim tree_claim(letters of, uint64_t chunks) {
    claim tree = plain_claim(chunks * (log2_up(of.H) + log2_up(of.L)), (of.P - 1) * of.n);
    tree.sent_between_hosts = (of.H - 1) * of.n;
    return tree;
}

static claim chain_claim(letters of) {
    claim chain = plain_claim(of.chunks + 1, (of.P - 1) * of.n);
    chain.serial_rounds = of.chunks + of.P - 2;
    chain.sent_between_hosts = (of.H - 1) * of.n;
    chain.most_sent_by_a_rank = of.n;
    return chain;
}

static claim barrier_claim(letters of) {
    claim barrier = plain_claim(log2_up(of.P), 0);
    barrier.frames = of.P * log2_up(of.P);
    return barrier;
}

static claim pairwise_claim(const trial *setup, uint64_t least_count) {
    claim pairwise = plain_claim((uint64_t)setup->size - 1, 0);
    pairwise.frames = 0;
    for (int32_t from = 0; from < setup->size; from++) {
        if (setup->collective == PYC_COLLECTIVE_SCATTER && from != setup->root)
            continue;
        for (int32_t to = 0; to < setup->size; to++) {
            if (to == from || trial_block_count(setup, from, to) < least_count ||
                (setup->collective == PYC_COLLECTIVE_GATHER && to != setup->root))
                continue;
            pairwise.frames++;
            pairwise.sent += trial_block_count(setup, from, to);
        }
    }
    return pairwise;
}

static pyc_striping striping_of(const trial *setup, uint64_t count) {
    pyc_call call = {.collective = setup->collective, .count = count};
    pyc_plan plan = pyc_plan_for(&call, 0, setup->size, setup->topology);
    shrink_plan(setup, &plan);
    return plan.striping;
}

/* Without segments each rank acts as a host, and nothing is claimed about the real ones. */
static claim pipeline_claim(const trial *setup, letters of) {
    bool has_segments = pyc_topology_has_segments(setup->topology);
    uint64_t H = has_segments ? of.H : of.P;
    uint64_t S = striping_of(setup, of.longest_block ? of.longest_block : of.n).stripes;
    if (of.longest_block) /* the others are padded */
        of.n = of.P * of.longest_block;
    uint64_t passes = setup->collective == PYC_COLLECTIVE_ALL_REDUCE ? 2 : 1;
    claim pipeline = plain_claim(passes * S * log2_up(H), passes * (H - 1) * of.n);
    if (setup->schedule == &pyc_broadcast_hierarchical_chain ||
        setup->schedule == &pyc_reduce_hierarchical_chain)
        pipeline.serial_rounds = S + H - 2;
    if (pyc_shape_of(setup->collective)->has_root) /* a phase has one round at least */
        pipeline.rounds += S + 4;
    pipeline.sent_between_hosts = has_segments ? pipeline.sent : UNCLAIMED;
    return pipeline;
}

/* The long blocks are those of the direct schedule that do not fit their slots. */
static claim slots_claim(const trial *setup, letters of) {
    claim direct = pairwise_claim(setup, trial_slot_count(setup));
    uint64_t slots = 0, frames = of.P - 1, levels = log2_up(of.P);
    for (uint64_t distance = 1; distance < of.P; distance++)
        slots += (uint64_t)__builtin_popcountll(distance);
    if (setup->collective == PYC_COLLECTIVE_ALL_TO_ALL) {
        slots *= of.P;
        frames = of.P * levels;
    }
    claim whole = plain_claim(levels + of.P - 1, slots * trial_slot_count(setup) + direct.sent);
    whole.serial_rounds = levels + PYC_MIN(direct.frames, of.P - 1);
    whole.frames = frames + direct.frames;
    return whole;
}

static claim claim_of(const trial *setup) {
    const pyc_schedule *schedule = setup->schedule;
    letters of = letters_of(setup);
    uint64_t others = of.P - 1;
    if (of.P == 1)
        return plain_claim(1, 0);
    if (schedule->is_hierarchical)
        return pipeline_claim(setup, of);
    if (schedule == &pyc_gather_tree || schedule == &pyc_scatter_tree ||
        schedule == &pyc_all_to_all_bruck)
        return slots_claim(setup, of);
    if (schedule == &pyc_all_reduce_ring)
        return ring_claim(2 * others * cuts(of.n, TRIAL_CHUNK_COUNT * of.P), 2 * others * of.n);
    if (schedule == &pyc_all_reduce_direct)
        return plain_claim(2 * others * cuts(of.n, of.direct_slice_count * of.P),
                           2 * others * of.n);
    if (schedule == &pyc_all_reduce_recursive_doubling)
        return doubling_claim(of, of.P);
    if (schedule == &pyc_all_reduce_hierarchical_doubling)
        return hierarchical_doubling_claim(of);
    if (schedule == &pyc_all_reduce_hierarchical_ring)
        return hierarchical_ring_claim(of);
    if (schedule == &pyc_broadcast_tree)
        return tree_claim(of, 1);
    if (schedule == &pyc_reduce_tree)
        return tree_claim(of, of.chunks);
    if (schedule == &pyc_broadcast_ring || schedule == &pyc_reduce_ring)
        return chain_claim(of);
    if (schedule == &pyc_reduce_direct)
        return plain_claim(others * cuts(of.n, of.direct_slice_count), others * of.n);
    if (schedule == &pyc_scan_recursive_doubling)
        return plain_claim(of.chunks * log2_up(of.P), UNCLAIMED);
    if (schedule == &pyc_exscan_recursive_doubling)
        return plain_claim(of.chunks * (1 + log2_up(others)), UNCLAIMED);
    if (schedule == &pyc_scan_direct || schedule == &pyc_exscan_direct)
        return plain_claim(others * cuts(of.n, of.direct_slice_count), of.P * others / 2 * of.n);
    if (schedule == &pyc_barrier_dissemination)
        return barrier_claim(of);
    if (schedule == &pyc_all_gather_bruck)
        return plain_claim(log2_up(of.P), others * of.n);
    if (schedule == &pyc_all_gather_ring || schedule == &pyc_reduce_scatter_ring)
        return ring_claim(others * cuts(of.longest_block, TRIAL_CHUNK_COUNT), others * of.n);
    if (schedule == &pyc_reduce_scatter_direct)
        return plain_claim(others * cuts(of.longest_block, of.direct_slice_count), others * of.n);
    CHECK_THAT(schedule == &pyc_gather_direct || schedule == &pyc_scatter_direct ||
                   schedule == &pyc_all_to_all_direct,
               "%s", "the cost of this schedule is not listed here");
    return pairwise_claim(setup, 0);
}

static bool differs(uint64_t measured, uint64_t claimed) {
    return claimed != UNCLAIMED && measured != claimed;
}

const char *find_false_claim(const trial *setup, const cost *measured) {
    claim claimed = claim_of(setup);
    int32_t hosts = setup->topology->host_count;
    if (measured->rounds > claimed.rounds)
        return "a rank has more rounds than claimed";
    if (measured->serial_rounds > claimed.serial_rounds)
        return "more rounds follow one another than claimed";
    if (measured->most_sent_by_a_rank > claimed.most_sent_by_a_rank)
        return "a rank sends more than claimed";
    if (differs(measured->sent, claimed.sent))
        return "the elements sent are not as claimed";
    if (differs(measured->sent_between_hosts, claimed.sent_between_hosts))
        return "the elements sent between hosts are not as claimed";
    if (differs(measured->frames, claimed.frames))
        return "the frames are not as claimed";
    if (claimed.is_ring && (measured->some_rank_has_several_targets ||
                            measured->ranks_sending_between_hosts != (hosts > 1 ? hosts : 0)))
        return "the ring does not leave each host once";
    return NULL;
}
