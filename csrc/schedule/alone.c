/* The collectives in a group of one. A reduction is needed because an op may scale its input. */
#include "schedule/schedule.h"

static bool make_no_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    (void)plan, (void)index, (void)round;
    return false;
}

static bool make_copy(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    round->copy = (pyc_copy_step){.target = pyc_block_of(plan, PYC_SPACE_DATA, 0),
                                  .source = pyc_block_of(plan, PYC_SPACE_INPUT, 0)};
    return index == 0;
}

static bool make_reduction(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    pyc_range all = pyc_data_range(0, plan->count);
    round->reduce = (pyc_reduce_step){.target = all, .own = all, .stage = PYC_WHOLE_REDUCTION};
    return index == 0;
}

static bool make_reduction_of_input(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    pyc_range own = pyc_block_of(plan, PYC_SPACE_INPUT, 0);
    round->reduce = (pyc_reduce_step){
        .target = pyc_data_range(0, own.count), .own = own, .stage = PYC_WHOLE_REDUCTION};
    return index == 0;
}

const pyc_schedule pyc_alone_idle = {.make_round = make_no_round};
const pyc_schedule pyc_alone_copy = {.make_round = make_copy};
const pyc_schedule pyc_alone_reduce = {.make_round = make_reduction};
const pyc_schedule pyc_alone_reduce_input = {.make_round = make_reduction_of_input};
