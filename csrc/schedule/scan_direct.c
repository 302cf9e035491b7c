/* scan and exscan in which each rank gets the inputs of all ranks below it, a slice at a time, and
 * reduces them at once and in rank order. So a half type is rounded only once. The ranks below get
 * empty frames, so that every rank hears every signature.
 *
 * Limits: every rank has a link to every other.
 * Cost: P - 1 rounds a slice; the ranks send P(P - 1)n/2 elements. */
#include "schedule/cost.h"
#include "schedule/patterns.h"

static bool make_round(const pyc_plan *plan, uint64_t index, bool is_exclusive, pyc_round *round) {
    uint64_t rounds = (uint64_t)plan->size - 1, slice_count = pyc_direct_slice_count(plan);
    if (index / rounds >= pyc_chunk_total(plan->count, slice_count))
        return false;
    pyc_range own = pyc_chunk(pyc_input_range(0, plan->count), slice_count, index / rounds);
    pyc_range nothing = pyc_scratch_range(0, 0);
    int32_t rank = plan->rank, distance = (int32_t)(index % rounds) + 1;
    int32_t to = pyc_ring_step(rank, distance, plan->size);
    int32_t from = pyc_ring_step(rank, -distance, plan->size);
    round->send = (pyc_transfer){to, to > rank ? own : nothing};
    round->receive =
        from < rank ? pyc_operand_from(plan, from, own.count) : (pyc_transfer){from, nothing};

    int32_t last = rank - is_exclusive;
    if ((uint64_t)distance == rounds && last >= 0)
        round->reduce = (pyc_reduce_step){
            .target = pyc_data_range(own.offset, own.count),
            .own = is_exclusive ? pyc_operand_from(plan, last, own.count).range : own,
            .received_count = last,
            .own_position = last,
            .stage = PYC_WHOLE_REDUCTION};
    return true;
}

static bool make_inclusive_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    return make_round(plan, index, false, round);
}

static bool make_exclusive_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    return make_round(plan, index, true, round);
}

/* Of the last rank. */
static pyc_cost estimate(const pyc_plan *plan) {
    uint64_t others = (uint64_t)plan->size - 1;
    uint64_t rounds = others * pyc_chunk_total(plan->count, pyc_direct_slice_count(plan));
    return pyc_cost_with_copies(pyc_cost_of_pairwise(plan, rounds, others * plan->count),
                                others * plan->count);
}

const pyc_schedule pyc_scan_direct = {
    .make_round = make_inclusive_round, .links_to_all = true, .estimate = estimate};
const pyc_schedule pyc_exscan_direct = {
    .make_round = make_exclusive_round, .links_to_all = true, .estimate = estimate};
