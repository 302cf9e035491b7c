/* Bruck's allgather, for small arrays. Each rank holds a run of blocks that starts with its own,
 * and doubles it in each round with the run of the rank where it ends. Runs wrap round from the
 * last block to the first, so the usual final rotation is not needed.
 *
 * Limits: it takes no notice of hosts.
 * Cost: ceil(log2 P) rounds; the ranks send (P-1)n elements in all, for blocks of n together. */
#include "schedule/cost.h"

static pyc_range run_of_blocks(const pyc_plan *plan, int32_t first, int32_t blocks) {
    pyc_range run = pyc_block_of(plan, PYC_SPACE_DATA, first);
    if (!plan->data_parts) {
        run.count *= (uint64_t)blocks;
        return run;
    }
    for (int32_t step = 1; step < blocks; step++)
        run.count += plan->data_parts[pyc_ring_step(first, step, plan->size)].count;
    return run;
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    int32_t rank = plan->rank, size = plan->size;
    if (index >= (uint64_t)pyc_log2_up(size))
        return false;

    int32_t held = 1 << index, blocks = PYC_MIN(held, size - held);
    int32_t to = pyc_ring_step(rank, -held, size), from = pyc_ring_step(rank, held, size);
    round->send = (pyc_transfer){to, run_of_blocks(plan, rank, blocks)};
    round->receive = (pyc_transfer){from, run_of_blocks(plan, from, blocks)};
    if (index == 0) {
        pyc_range own = round->send.range;
        round->send.range = pyc_input_range(0, own.count);
        round->copy = (pyc_copy_step){.target = own, .source = round->send.range};
    }
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    uint64_t count = plan->total_count - plan->total_count / (uint64_t)plan->size;
    pyc_cost cost = pyc_cost_of_exchange(plan, (uint64_t)pyc_log2_up(plan->size), count);
    /* A run of more than a chunk has left the cache before it is passed on. */
    return pyc_cost_with_copies(cost, count > plan->chunk_count ? count : 0);
}

const pyc_schedule pyc_all_gather_bruck = {.make_round = make_round, .estimate = estimate};
