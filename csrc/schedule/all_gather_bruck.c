/* Bruck's allgather, for small arrays. Each rank holds a run of pieces that starts with its own,
 * and doubles it in each round with the run of the rank where it ends. Runs wrap round from the
 * last piece to the first, so the usual final rotation is not needed.
 *
 * Limits: it takes no notice of hosts.
 * Cost: ceil(log2 P) rounds; the ranks send (P-1)n elements in all, for pieces of n together. */
#include "schedule/schedule.h"

static pyc_range run_of_pieces(const pyc_plan *plan, int32_t first, int32_t pieces) {
    pyc_range run = pyc_piece_of(plan, PYC_SPACE_DATA, first);
    if (!plan->data_parts) {
        run.count *= (uint64_t)pieces;
        return run;
    }
    for (int32_t step = 1; step < pieces; step++)
        run.count += plan->data_parts[pyc_ring_step(first, step, plan->size)].count;
    return run;
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    int32_t rank = plan->rank, size = plan->size;
    if (index >= (uint64_t)pyc_log2_up(size))
        return false;

    int32_t held = 1 << index, pieces = PYC_MIN(held, size - held);
    int32_t to = pyc_ring_step(rank, -held, size), from = pyc_ring_step(rank, held, size);
    round->send = (pyc_transfer){to, run_of_pieces(plan, rank, pieces)};
    round->receive = (pyc_transfer){from, run_of_pieces(plan, from, pieces)};
    if (index == 0) {
        pyc_range own = round->send.range;
        round->send.range = pyc_input_range(0, own.count);
        round->copy = (pyc_copy_step){.target = own, .source = round->send.range};
    }
    return true;
}

const pyc_schedule pyc_all_gather_bruck = {.make_round = make_round};
