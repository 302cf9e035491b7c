/* scan by recursive doubling. At distances 1, 2, 4, ... each rank passes its partial result up, and
 * puts the one from below in front of its own. exscan first moves every input up by one rank, and
 * then scans without rank 0. Empty frames wrap round, so that every rank hears every signature.
 *
 * Limits: partial results are stored in the array's dtype.
 * Cost: log2(P) rounds a chunk, or 1 + log2(P - 1) for exscan, in each of which a rank sends it. */
#include "schedule/cost.h"

static uint64_t rounds_per_chunk(const pyc_plan *plan, bool is_exclusive) {
    return (uint64_t)(is_exclusive + pyc_log2_up(plan->size - is_exclusive));
}

static bool make_round(const pyc_plan *plan, uint64_t index, bool is_exclusive, pyc_round *round) {
    uint64_t rounds = rounds_per_chunk(plan, is_exclusive);
    if (index / rounds >= pyc_chunk_total(plan->count, plan->chunk_count))
        return false;
    pyc_range result = pyc_chunk(pyc_data_range(0, plan->count), plan->chunk_count, index / rounds);
    int32_t rank = plan->rank, step = (int32_t)(index % rounds);
    int32_t distance = 1 << PYC_MAX(step - is_exclusive, 0), lowest = is_exclusive && step > 0;
    bool gives = rank >= lowest && rank + distance < plan->size, takes = rank - distance >= lowest;
    pyc_range own = step ? result : pyc_input_range(result.offset, result.count);
    pyc_range received = pyc_scratch_range(0, takes ? result.count : 0);
    round->send = (pyc_transfer){pyc_ring_step(rank, distance, plan->size),
                                 gives ? own : pyc_scratch_range(0, 0)};
    round->receive = (pyc_transfer){pyc_ring_step(rank, -distance, plan->size), received};

    bool only_moves = is_exclusive && step == 0;
    if (takes || (step == 0 && !is_exclusive))
        round->reduce =
            (pyc_reduce_step){.target = result,
                              .own = only_moves ? received : own,
                              .received_count = takes && !only_moves,
                              .own_position = takes && !only_moves,
                              .stage = {step == 0, step == 0, (uint64_t)step + 1 == rounds}};
    return true;
}

static bool make_inclusive_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    return make_round(plan, index, false, round);
}

static bool make_exclusive_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    return make_round(plan, index, true, round);
}

/* exscan may take one round more, which this leaves out. */
static pyc_cost estimate(const pyc_plan *plan) {
    uint64_t levels = rounds_per_chunk(plan, false),
             chunks = pyc_chunk_total(plan->count, plan->chunk_count);
    pyc_cost transfers = pyc_cost_of_exchange(plan, levels * chunks, levels * plan->count);
    return pyc_cost_with_copies(transfers, levels * plan->count);
}

const pyc_schedule pyc_scan_recursive_doubling = {
    .make_round = make_inclusive_round, .stores_partials = true, .estimate = estimate};
const pyc_schedule pyc_exscan_recursive_doubling = {
    .make_round = make_exclusive_round, .stores_partials = true, .estimate = estimate};
