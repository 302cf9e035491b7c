/* Direct exchange. Each rank collects every rank's input for its own slice, folds them in rank
 * order in one pass, and sends the result to all. No partial sum is ever stored, so half types
 * round once, and the bits do not depend on how the array is cut.
 *
 * Limits: every rank has a link to every other.
 * Cost: 2(P-1) rounds a piece; the ranks send 2(P-1)n elements in all. */
#include "schedule/routes.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    int32_t rank = plan->rank, size = plan->size, others = size - 1;
    uint64_t piece_count = pyc_direct_slice_count(plan) * (uint64_t)size;
    uint64_t piece_index = index / (2 * (uint64_t)others);
    if (piece_index >= pyc_piece_total(plan->count, piece_count))
        return false;

    pyc_range piece = pyc_piece(pyc_data_range(0, plan->count), piece_count, piece_index);
    pyc_range own = pyc_slice(piece, size, rank);
    int32_t step = (int32_t)(index % (2 * (uint64_t)others)), distance = step % others + 1;
    int32_t to = pyc_ring_step(rank, distance, size), from = pyc_ring_step(rank, -distance, size);
    if (step >= others) {
        round->send = (pyc_transfer){to, own};
        round->receive = (pyc_transfer){from, pyc_slice(piece, size, from)};
        return true;
    }
    round->send = (pyc_transfer){to, pyc_slice(piece, size, to)};
    round->receive = pyc_arrival_from(plan, from, own.count);
    if (distance == others)
        round->fold = pyc_fold_in_rank_order(plan, own, own);
    return true;
}

const pyc_schedule pyc_all_reduce_direct = {.make_round = make_round};
