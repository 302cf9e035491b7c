/* Direct reduce-scatter. Each rank collects a slice of its block from every rank and reduces them
 * in rank order in one pass, so half types round once, and the bits do not depend on the cuts.
 *
 * Limits: every rank has a link to every other.
 * Cost: P-1 rounds for each slice of the longest block; the ranks send (P-1)n elements in all, for
 * blocks of n together. */
#include "schedule/patterns.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    int32_t rank = plan->rank, size = plan->size, others = size - 1;
    uint64_t slice_count = pyc_direct_slice_count(plan), slice_index = index / (uint64_t)others;
    if (slice_index >= pyc_chunk_total(plan->largest_count, slice_count))
        return false;

    int32_t distance = (int32_t)(index % (uint64_t)others) + 1;
    int32_t to = pyc_ring_step(rank, distance, size), from = pyc_ring_step(rank, -distance, size);
    pyc_range own = pyc_chunk(pyc_block_of(plan, PYC_SPACE_INPUT, rank), slice_count, slice_index);
    pyc_range theirs = pyc_chunk(pyc_block_of(plan, PYC_SPACE_INPUT, to), slice_count, slice_index);
    round->send = (pyc_transfer){to, theirs};
    round->receive = pyc_operand_from(plan, from, own.count);
    if (distance == others)
        round->reduce = pyc_reduce_in_rank_order(plan, pyc_data_range(own.offset, own.count), own);
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    uint64_t others = (uint64_t)plan->size - 1, count = others * plan->largest_count;
    uint64_t slices = pyc_chunk_total(plan->largest_count, pyc_direct_slice_count(plan));
    return pyc_cost_with_copies(pyc_cost_of_pairwise(plan, others * slices, count), count);
}

const pyc_schedule pyc_reduce_scatter_direct = {
    .make_round = make_round, .links_to_all = true, .estimate = estimate};
