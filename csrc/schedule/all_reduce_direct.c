/* Direct exchange. Each rank collects every rank's input for its own slice, reduces them in rank
 * order in one pass, and sends the result to all. No partial sum is ever stored, so half types
 * round once, and the bits do not depend on how the array is cut.
 *
 * Limits: every rank has a link to every other.
 * Cost: 2(P-1) rounds a stripe; the ranks send 2(P-1)n elements in all. */
#include "schedule/patterns.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    int32_t rank = plan->rank, size = plan->size, others = size - 1;
    uint64_t stripe_count = pyc_direct_slice_count(plan) * (uint64_t)size;
    uint64_t stripe_index = index / (2 * (uint64_t)others);
    if (stripe_index >= pyc_chunk_total(plan->count, stripe_count))
        return false;

    pyc_range stripe = pyc_chunk(pyc_data_range(0, plan->count), stripe_count, stripe_index);
    pyc_range own = pyc_slice(stripe, size, rank);
    int32_t step = (int32_t)(index % (2 * (uint64_t)others)), distance = step % others + 1;
    int32_t to = pyc_ring_step(rank, distance, size), from = pyc_ring_step(rank, -distance, size);
    if (step >= others) {
        round->send = (pyc_transfer){to, own};
        round->receive = (pyc_transfer){from, pyc_slice(stripe, size, from)};
        return true;
    }
    round->send = (pyc_transfer){to, pyc_slice(stripe, size, to)};
    round->receive = pyc_operand_from(plan, from, own.count);
    if (distance == others)
        round->reduce = pyc_reduce_in_rank_order(plan, own, own);
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    uint64_t size = (uint64_t)plan->size, count = plan->count - plan->count / size;
    uint64_t stripes = pyc_chunk_total(plan->count, pyc_direct_slice_count(plan) * size);
    return pyc_cost_with_copies(pyc_cost_of_pairwise(plan, 2 * (size - 1) * stripes, 2 * count),
                                count);
}

const pyc_schedule pyc_all_reduce_direct = {
    .make_round = make_round, .links_to_all = true, .estimate = estimate};
