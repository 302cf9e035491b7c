/* Direct scatter. The root sends each rank its block as one frame, even if it is empty, because
 * that frame's length is all that compares the two ranks' counts.
 *
 * Limits: the root has a link to every rank.
 * Cost: P-1 rounds at the root; each block but the root's is sent once. */
#include "schedule/schedule.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    pyc_range data = pyc_data_range(0, plan->count);
    if (plan->rank != plan->root) {
        round->receive = (pyc_transfer){plan->root, data};
        return index == 0;
    }
    if (index >= (uint64_t)plan->size - 1)
        return false;

    int32_t to = pyc_ring_step(plan->rank, (int64_t)index + 1, plan->size);
    round->send = (pyc_transfer){to, pyc_block_of(plan, PYC_SPACE_INPUT, to)};
    if (index == (uint64_t)plan->size - 2) /* last, so that nobody waits for it */
        round->copy = (pyc_copy_step){.target = data,
                                      .source = pyc_block_of(plan, PYC_SPACE_INPUT, plan->rank)};
    return true;
}

const pyc_schedule pyc_scatter_direct = {.make_round = make_round, .links_to_all = true};
