/* Any collective in a group of one. Only an op that scales its input has anything to do. */
#include "schedule/schedule.h"

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    pyc_range all = pyc_data_range(0, plan->count);
    round->fold = (pyc_fold_step){.target = all, .own = all, .stage = PYC_WHOLE_FOLD};
    return index == 0;
}

const pyc_schedule pyc_alone = {.make_round = make_round};
