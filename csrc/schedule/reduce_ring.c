/* Pipelined chain that ends at the root, for large arrays. Each rank adds its input to one chunk
 * while it passes the one before on. Two places in the scratch space take the chunks in turn.
 *
 * Limits: partial sums are stored in the array's dtype.
 * Cost: S + 1 rounds for S chunks, and S + P - 2 one after another; the ranks send (P-1)n
 * elements in all, (H-1)n of them between hosts, and none more than n. */
#include "schedule/patterns.h"

static pyc_range own_chunk(const pyc_plan *plan, uint64_t index) {
    return pyc_chunk(pyc_data_range(0, plan->count), plan->chunk_count, index);
}

static pyc_range partial_sum(const pyc_plan *plan, uint64_t index) {
    return pyc_scratch_range(index % 2 * plan->chunk_count, own_chunk(plan, index).count);
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    uint64_t chunks = pyc_chunk_total(plan->count, plan->chunk_count);
    pyc_chain_link link = pyc_chain_link_of(plan);
    bool is_root = link.inward == PYC_NOBODY, is_far_end = link.outward == PYC_NOBODY;
    if (index > 0 && !is_root) {
        pyc_range leaving = is_far_end ? own_chunk(plan, index - 1) : partial_sum(plan, index - 1);
        round->send = (pyc_transfer){link.inward, leaving};
    }
    if (index < chunks && !is_far_end) {
        pyc_range own = own_chunk(plan, index), arriving = partial_sum(plan, index);
        round->receive = (pyc_transfer){link.outward, arriving};
        round->reduce = (pyc_reduce_step){
            .target = is_root ? own : arriving,
            .own = own,
            .received_offset = arriving.offset,
            .received_count = 1,
            .stage = {.first_is_fresh = true,
                      .rest_are_fresh = link.ranks_beyond == 1,
                      .is_final = is_root},
        };
    }
    return index <= chunks;
}

static pyc_cost estimate(const pyc_plan *plan) {
    uint64_t filling_count = ((uint64_t)plan->size - 2) * PYC_MIN(plan->count, plan->chunk_count);
    return pyc_cost_with_copies(pyc_cost_of_chain(plan), filling_count + plan->count);
}

const pyc_schedule pyc_reduce_ring = {
    .make_round = make_round, .stores_partials = true, .estimate = estimate};
