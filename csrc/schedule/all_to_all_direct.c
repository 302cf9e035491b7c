/* Pairwise all-to-all. In round k each rank sends to the one k further on, so no rank is the target
 * of two at once. A block is one frame, even if it is empty, because that frame's length is all
 * that compares the two ranks' counts.
 *
 * Limits: every rank has a link to every other.
 * Cost: P-1 rounds; each block but a rank's own is sent once. */
#include "schedule/schedule.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    int32_t rank = plan->rank, size = plan->size;
    if (index >= (uint64_t)size - 1)
        return false;

    int64_t distance = (int64_t)index + 1;
    int32_t to = pyc_ring_step(rank, distance, size), from = pyc_ring_step(rank, -distance, size);
    round->send = (pyc_transfer){to, pyc_block_of(plan, PYC_SPACE_INPUT, to)};
    round->receive = (pyc_transfer){from, pyc_block_of(plan, PYC_SPACE_DATA, from)};
    if (index == 0)
        round->copy = (pyc_copy_step){.target = pyc_block_of(plan, PYC_SPACE_DATA, rank),
                                      .source = pyc_block_of(plan, PYC_SPACE_INPUT, rank)};
    return true;
}

const pyc_schedule pyc_all_to_all_direct = {.make_round = make_round, .links_to_all = true};
