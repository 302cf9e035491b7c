/* Bruck's all-to-all, on slots. Slot k starts with the block for the rank k further on. At level j,
 * the slots whose numbers have bit j move 2^j ranks on, so slot k ends with the block from the rank
 * k back.
 *
 * Cost: ceil(log2 P) rounds, in each of which a rank sends at most P/2 slots; then up to P-1 more
 * for the blocks that are too long for their slots. */
#include "schedule/slots.h"

/* The first phase packs, and the last two unpack and move the long blocks. Each level has these: */
enum { COLLECT, EXCHANGE, PUT_BACK, PHASES_A_LEVEL };

static void prepare(pyc_plan *plan) {
    plan->phase_count = 3 + PHASES_A_LEVEL * (uint64_t)pyc_log2_up(plan->size);
}

static bool is_in(const pyc_plan *plan, uint64_t part_of_level) {
    return plan->phase > 0 && plan->phase < plan->phase_count - 2 &&
           (plan->phase - 1) % PHASES_A_LEVEL == part_of_level;
}

static int32_t distance_of(const pyc_plan *plan) {
    return 1 << (plan->phase - 1) / PHASES_A_LEVEL;
}

/* The slots that move lie side by side after the P others, and those that arrive after them. */
static pyc_range moving_slots(const pyc_plan *plan, bool arrive, int32_t first, int32_t count) {
    return pyc_slots(plan, plan->size + (arrive ? plan->size / 2 : 0) + first, count);
}

/* Copies run `index` of the slots that have the level's bit. */
static bool move_run(const pyc_plan *plan, int32_t index, bool arrives, pyc_local_step *step) {
    int32_t distance = distance_of(plan), first = (2 * index + 1) * distance;
    if (first >= plan->size)
        return false;
    int32_t count = PYC_MIN(distance, plan->size - first);
    pyc_range home = pyc_slots(plan, first, count);
    pyc_range moving = moving_slots(plan, arrives, index * distance, count);
    *step = (pyc_local_step){.target = arrives ? home : moving, .source = arrives ? moving : home};
    return true;
}

static bool make_step(const pyc_plan *plan, uint64_t index, pyc_local_step *step) {
    if (is_in(plan, COLLECT) || is_in(plan, PUT_BACK))
        return move_run(plan, (int32_t)index, is_in(plan, PUT_BACK), step);
    int32_t slot = (int32_t)index + 1;
    if (plan->phase == 0) {
        int32_t to = pyc_ring_step(plan->rank, slot, plan->size);
        *step = pyc_pack_step(plan, pyc_block_of(plan, PYC_SPACE_INPUT, to), slot);
        return slot < plan->size;
    }
    int32_t from = pyc_ring_step(plan->rank, -slot, plan->size);
    *step = pyc_unpack_step(plan, slot, from, pyc_block_of(plan, PYC_SPACE_DATA, from));
    return plan->phase == plan->phase_count - 2 && slot < plan->size;
}

static bool make_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    if (plan->phase == plan->phase_count - 1)
        return pyc_long_blocks_round(&pyc_all_to_all_direct, plan, index, round);
    if (!is_in(plan, EXCHANGE) || index > 0)
        return false;
    int32_t size = plan->size, distance = distance_of(plan);
    int32_t count = size / (2 * distance) * distance + PYC_MAX(size % (2 * distance) - distance, 0);
    round->send = (pyc_transfer){pyc_ring_step(plan->rank, distance, size),
                                 moving_slots(plan, false, 0, count)};
    round->receive = (pyc_transfer){pyc_ring_step(plan->rank, -distance, size),
                                    moving_slots(plan, true, 0, count)};
    return true;
}

const pyc_schedule pyc_all_to_all_bruck = {
    .make_round = make_round, .prepare = prepare, .make_step = make_step};
