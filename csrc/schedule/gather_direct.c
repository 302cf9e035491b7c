/* Direct gather. Each rank sends its block to the root as one frame, even if it is empty, because
 * that frame's length is all that compares the two ranks' counts.
 *
 * Limits: the root has a link to every rank.
 * Cost: P-1 rounds at the root; each block but the root's is sent once. */
#include "schedule/schedule.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    pyc_range input = pyc_input_range(0, plan->count);
    if (plan->rank != plan->root) {
        round->send = (pyc_transfer){plan->root, input};
        return index == 0;
    }
    if (index >= (uint64_t)plan->size - 1)
        return false;

    int32_t from = pyc_ring_step(plan->rank, (int64_t)index + 1, plan->size);
    round->receive = (pyc_transfer){from, pyc_block_of(plan, PYC_SPACE_DATA, from)};
    if (index == 0)
        round->copy = (pyc_copy_step){.target = pyc_block_of(plan, PYC_SPACE_DATA, plan->rank),
                                      .source = input};
    return true;
}

const pyc_schedule pyc_gather_direct = {.make_round = make_round, .links_to_all = true};
