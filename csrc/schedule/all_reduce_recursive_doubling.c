/* Recursive doubling, for small arrays. Partners at distances 1, 2, 4, ... swap their partial sums,
 * and both put the lower rank's first, so both get the same bits. If P is Q + E for a power of two
 * Q, the first 2E ranks pair up: the even one hands over its input and gets the result back.
 *
 * Limits: partial sums are stored in the array's dtype.
 * Cost: log2(Q) rounds a chunk, and 2 more if E > 0; the ranks send (Q log2(Q) + 2E)n elements.
 */
#include "schedule/patterns.h"

static void receive_and_reduce(const pyc_plan *plan, int32_t peer, pyc_range chunk,
                               pyc_reduce_stage stage, pyc_round *round) {
    round->receive = (pyc_transfer){peer, pyc_scratch_range(0, chunk.count)};
    round->reduce = (pyc_reduce_step){.target = chunk,
                                      .own = chunk,
                                      .received_count = 1,
                                      .own_position = peer < plan->rank,
                                      .stage = stage};
}

static int32_t log2_down(int32_t size) {
    return pyc_log2_up(size + 1) - 1;
}

int32_t pyc_doubling_rounds(int32_t size) {
    int32_t levels = log2_down(size);
    return size == 1 << levels ? levels : levels + 2;
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    int32_t rank = plan->rank, levels = log2_down(plan->size);
    int32_t extra = plan->size - (1 << levels);
    uint64_t rounds = (uint64_t)pyc_doubling_rounds(plan->size);
    if (index / rounds >= pyc_chunk_total(plan->count, plan->chunk_count))
        return false;

    pyc_range all = pyc_data_range(0, plan->count);
    pyc_range chunk = pyc_chunk(all, plan->chunk_count, index / rounds);
    int32_t level = (int32_t)(index % rounds) - (extra ? 1 : 0);
    bool is_paired = rank < 2 * extra, sits_out = is_paired && rank % 2 == 0;
    if (level < 0) {
        if (sits_out)
            round->send = (pyc_transfer){rank + 1, chunk};
        else if (is_paired)
            receive_and_reduce(plan, rank - 1, chunk, (pyc_reduce_stage){true, true, false}, round);
    } else if (level == levels) {
        if (sits_out)
            round->receive = (pyc_transfer){rank + 1, chunk};
        else if (is_paired)
            round->send = (pyc_transfer){rank - 1, chunk};
    } else if (!sits_out) {
        int32_t local_rank = is_paired ? rank / 2 : rank - extra,
                other_local_rank = local_rank ^ 1 << level;
        int32_t peer =
            other_local_rank < extra ? 2 * other_local_rank + 1 : other_local_rank + extra;
        pyc_reduce_stage stage = {
            .first_is_fresh = level == 0 && PYC_MIN(local_rank, other_local_rank) >= extra,
            .rest_are_fresh = level == 0 && PYC_MAX(local_rank, other_local_rank) >= extra,
            .is_final = level == levels - 1,
        };
        round->send = (pyc_transfer){peer, chunk};
        receive_and_reduce(plan, peer, chunk, stage, round);
    }
    return true;
}

static pyc_cost estimate(const pyc_plan *plan) {
    uint64_t levels = (uint64_t)pyc_doubling_rounds(plan->size), count = levels * plan->count;
    uint64_t rounds = levels * pyc_chunk_total(plan->count, plan->chunk_count);
    return pyc_cost_with_copies(pyc_cost_of_exchange(plan, rounds, count), count);
}

const pyc_schedule pyc_all_reduce_recursive_doubling = {
    .make_round = make_round, .stores_partials = true, .estimate = estimate};
