/* Logarithmic schedules for the calls in which only a block's two ends know its length. No rank can
 * tell whether the others' blocks are small, so every block gets a slot of one size, which other
 * ranks pass on. A block that is too long for its slot goes directly, in the last phase. */
#ifndef PYC_SCHEDULE_SLOTS_H
#define PYC_SCHEDULE_SLOTS_H

#include "schedule/patterns.h"

static inline pyc_range pyc_slots(const pyc_plan *plan, int32_t first, int32_t count) {
    return pyc_scratch_range((uint64_t)first * plan->slot_count,
                             (uint64_t)count * plan->slot_count);
}

static inline pyc_local_step pyc_pack_step(const pyc_plan *plan, pyc_range block, int32_t slot) {
    return (pyc_local_step){
        .kind = PYC_STEP_PACK, .target = pyc_slots(plan, slot, 1), .source = block};
}

static inline pyc_local_step pyc_unpack_step(const pyc_plan *plan, int32_t slot, int32_t from,
                                             pyc_range block) {
    return (pyc_local_step){
        .kind = PYC_STEP_UNPACK, .peer = from, .target = block, .source = pyc_slots(plan, slot, 1)};
}

/* A round of the direct schedule, without the blocks that have come in their slots. */
static inline bool pyc_long_blocks_round(const pyc_schedule *direct, const pyc_plan *plan,
                                         uint64_t index, pyc_round *round) {
    bool has_round = direct->make_round(plan, index, round);
    if (pyc_fits_slot(plan, round->send.range.count))
        round->send.peer = PYC_NOBODY;
    if (pyc_fits_slot(plan, round->receive.range.count))
        round->receive.peer = PYC_NOBODY;
    return has_round;
}

#endif
