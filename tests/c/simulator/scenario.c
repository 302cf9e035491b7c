/* What a seed's job is: its layout, its calls and its fault. */
#include "schedule/shape.h"
#include "world.h"

scenario draw_scenario(uint64_t *draws) {
    static const size_t PIPE_BYTES[] = {1, 8, 64, 1024, 65536};
    static const int64_t DELAYS_NS[] = {10, 1000, 50000};
    scenario plan = {.size = 1 + (int32_t)draw_below(draws, JOB_MAX_RANKS)};
    uint64_t host_count = 1 + draw_below(draws, 3);
    for (int32_t rank = 0; rank < plan.size; rank++)
        plan.hosts[rank] = (int32_t)draw_below(draws, host_count);
    plan.has_segment = host_count == 1 && plan.size > 1 && draw_below(draws, 4);
    plan.has_host_segments = host_count > 1 && draw_below(draws, 4);
    plan.strains_buffers = plan.has_segment && draw_below(draws, 2);
    if (plan.strains_buffers && draw_below(draws, 2))
        plan.size = 2; /* for which more of the calls hand their buffers over */
    plan.call_count =
        1 + (int)draw_below(draws, plan.strains_buffers ? MOST_CALLS : USUAL_MOST_CALLS);
    for (int call = 0; call < plan.call_count; call++)
        plan.call_seeds[call] = draw_below(draws, UINT32_MAX);
    plan.pipe_bytes = PIPE_BYTES[draw_below(draws, LENGTH(PIPE_BYTES))];
    /* A frame fills the buffer a few times. The largest reuse the segment's staging buffers. */
    plan.largest_count = plan.pipe_bytes * (draw_below(draws, 8) ? 1 : 96) / 16 + 9;
    if (plan.strains_buffers) {
        plan.pipe_bytes = 1024;
        plan.largest_count = 400;
    }
    plan.longest_delay_ns = DELAYS_NS[draw_below(draws, LENGTH(DELAYS_NS))];

    plan.fault = plan.size > 1 ? (fault_kind)draw_below(draws, FAULT_COUNT) : NO_FAULT;
    plan.faulty_rank = (int32_t)draw_below(draws, (uint64_t)plan.size);
    plan.faulty_call = (int)draw_below(draws, (uint64_t)plan.call_count);
    uint64_t step_limit = UINT64_C(2) << draw_below(draws, 8);
    plan.steps_before_death = draw_below(draws, step_limit);
    plan.difference = (difference)draw_below(draws, DIFFERENCE_COUNT);
    return plan;
}

static exercise common_call(const scenario *plan, int32_t rank, int index) {
    uint64_t seed = plan->call_seeds[index], draws = ~seed;
    exercise task = exercise_from_seed(rank, plan->size, seed);
    task.count =
        draw_below(&draws, 4) ? draw_below(&draws, plan->largest_count + 1) : draw_below(&draws, 3);
    if (plan->strains_buffers) {
        static const pyc_collective STAGED[] = {
            PYC_COLLECTIVE_ALL_REDUCE, PYC_COLLECTIVE_BROADCAST,      PYC_COLLECTIVE_BROADCAST,
            PYC_COLLECTIVE_ALL_GATHER, PYC_COLLECTIVE_REDUCE_SCATTER, PYC_COLLECTIVE_ALL_TO_ALL,
            PYC_COLLECTIVE_REDUCE,     PYC_COLLECTIVE_GATHER,         PYC_COLLECTIVE_SCATTER};
        task.collective = STAGED[draw_below(&draws, LENGTH(STAGED))];
        /* Ranks swap their places only in a run of these, which chance would seldom give. */
        if (plan->call_seeds[0] % 2 && draw_below(&draws, 8))
            task.collective =
                draw_below(&draws, 4) ? PYC_COLLECTIVE_ALL_TO_ALL : PYC_COLLECTIVE_REDUCE_SCATTER;
        task.algorithm = PYC_ALGORITHM_AUTO;
    } else if (plan->has_segment && draw_below(&draws, 2)) {
        /* Otherwise few calls would use the segment. */
        task.collective = (pyc_collective)draw_below(&draws, PYC_COLLECTIVE_COUNT);
        task.algorithm = PYC_ALGORITHM_AUTO;
    } else if (plan->has_host_segments && draw_below(&draws, 2) &&
               pyc_collective_has_algorithm(task.collective, PYC_ALGORITHM_HIERARCHICAL)) {
        task.algorithm = PYC_ALGORITHM_HIERARCHICAL;
    }
    return task;
}

static pyc_algorithm next_algorithm(const exercise *task) {
    pyc_algorithm algorithm = task->algorithm;
    do
        algorithm = (algorithm + 1) % PYC_ALGORITHM_COUNT;
    while (!pyc_collective_has_algorithm(task->collective, algorithm));
    return algorithm;
}

/* Every call can differ in its dtype, but not in all the other ways. */
static difference possible_difference(const scenario *plan, const exercise *task) {
    bool is_possible = true;
    if (plan->difference == OTHER_COUNT)
        is_possible = task->collective != PYC_COLLECTIVE_BARRIER && task->form != BLOCKS_UNEVEN;
    else if (plan->difference == OTHER_ALGORITHM)
        is_possible = next_algorithm(task) != task->algorithm;
    else if (plan->difference == OTHER_ROOT)
        is_possible = pyc_shape_of(task->collective)->has_root;
    return is_possible ? plan->difference : OTHER_DTYPE;
}

static void prepare_odd_call(const scenario *plan, exercise *task) {
    difference kind = possible_difference(plan, task);
    if (kind == OTHER_COUNT) {
        task->count++;
    } else if (kind == OTHER_ALGORITHM) {
        task->algorithm = next_algorithm(task);
    } else if (kind == OTHER_ROOT) {
        for (int32_t root = exercise_root(task); exercise_root(task) == root;)
            task->seed++;
    } else if (kind == OTHER_COLLECTIVE) {
        task->collective = (task->collective + 1 + task->seed / 16 % (PYC_COLLECTIVE_COUNT - 1)) %
                           PYC_COLLECTIVE_COUNT;
        task->algorithm = PYC_ALGORITHM_AUTO;
    }
    exercise_prepare(task);
    if (kind == OTHER_DTYPE)
        task->call.dtype = PYC_DTYPE_INT32;
}

/* Counts that are checked pair by pair are no part of the history. */
bool difference_lasts(const scenario *plan) {
    exercise task = common_call(plan, plan->faulty_rank, plan->faulty_call);
    return possible_difference(plan, &task) != OTHER_COUNT ||
           !pyc_shape_of(task.collective)->counts_by_pair;
}

uint8_t prepare_call(const scenario *plan, int32_t rank, int index, exercise *task) {
    bool is_odd_rank = plan->fault == MISMATCH && rank == plan->faulty_rank;
    bool is_odd_call = is_odd_rank && index == plan->faulty_call;
    *task = common_call(plan, rank, index);
    if (is_odd_call)
        prepare_odd_call(plan, task);
    else
        exercise_prepare(task);
    bool has_odd_history = is_odd_rank && index > plan->faulty_call && difference_lasts(plan);
    return (uint8_t)(2 * index + (is_odd_call || has_odd_history));
}
