#include "exercise.h"
#include "noise.h"

#define GUARD UINT32_C(0xa5a5a5a5)

static bool is(const exercise *task, pyc_collective one, pyc_collective other) {
    return task->collective == one || task->collective == other;
}

static bool works_on_one_array(const exercise *task) {
    return task->collective == PYC_COLLECTIVE_BROADCAST ||
           is(task, PYC_COLLECTIVE_ALL_REDUCE, PYC_COLLECTIVE_REDUCE);
}

static bool is_scan(const exercise *task) {
    return is(task, PYC_COLLECTIVE_SCAN, PYC_COLLECTIVE_EXSCAN);
}

static bool input_has_blocks(const exercise *task) {
    return task->collective == PYC_COLLECTIVE_ALL_TO_ALL ||
           is(task, PYC_COLLECTIVE_SCATTER, PYC_COLLECTIVE_REDUCE_SCATTER);
}

static bool data_has_blocks(const exercise *task) {
    return task->collective == PYC_COLLECTIVE_ALL_TO_ALL ||
           is(task, PYC_COLLECTIVE_GATHER, PYC_COLLECTIVE_ALL_GATHER);
}

static uint64_t block_count(const exercise *task, int32_t from, int32_t to) {
    if (task->form != BLOCKS_UNEVEN || works_on_one_array(task))
        return task->count;
    int32_t pair =
        (data_has_blocks(task) ? from : 0) * JOB_MAX_RANKS + (input_has_blocks(task) ? to : 0);
    uint64_t bits = noise(noise(task->seed) + (uint64_t)pair);
    return bits % 4 == 0 ? 0 : bits / 4 % (task->count + 1);
}

/* Rank r holds noise times weight(r), so a missing or doubled rank changes the sum. */
static uint32_t weight(int32_t rank) {
    return (uint32_t)noise((uint64_t)rank) | 1;
}

static uint32_t total_weight(int32_t ranks) {
    uint32_t total = 0;
    for (int32_t rank = 0; rank < ranks; rank++)
        total += weight(rank);
    return total;
}

static uint64_t block_seed(const exercise *task, int32_t block) {
    return noise(task->seed * JOB_MAX_RANKS + (uint64_t)block);
}

static void fill_part(const exercise *task, pyc_part part, int32_t block) {
    uint64_t seed = block_seed(task, block);
    uint32_t *elements = part.data, own_weight = weight(task->rank);
    for (uint64_t i = 0; i < part.count; i++)
        elements[i] = (uint32_t)noise(seed + i) * own_weight;
}

static void check_part(const exercise *task, pyc_part part, int32_t block, uint32_t factor) {
    uint64_t seed = block_seed(task, block);
    const uint32_t *elements = part.data;
    for (uint64_t i = 0; i < part.count; i++)
        CHECK_THAT(elements[i] == (uint32_t)noise(seed + i) * factor, "element %ju is wrong",
                   (uintmax_t)i);
}

/* An allocation holds its length, the elements, and a guard on either side of them. */
static uint32_t *allocate_guarded(uint64_t count, void **allocation) {
    uint32_t *words = *allocation = malloc((count + 3) * sizeof *words);
    CHECK(words);
    memset(words, GUARD & 0xff, (count + 3) * sizeof *words);
    words[0] = (uint32_t)count;
    return count ? words + 2 : NULL;
}

static void free_guarded(uint32_t *words) {
    CHECK(!words || (words[1] == GUARD && words[words[0] + 2] == GUARD));
    free(words);
}

static bool uses_tables(const exercise *task) {
    return task->form == BLOCKS_UNEVEN || (task->form == BLOCKS_EVEN_IN_TABLES && task->rank % 2);
}

static void make_lone_block(const exercise *task, exercise_side *side) {
    uint64_t count = block_count(task, task->rank, task->rank);
    side->part_count = 1;
    side->parts[0] = (pyc_part){allocate_guarded(count, &side->allocations[0]), count};
}

/* Returns the table for the call, if it takes one. */
static const pyc_part *make_blocks(const exercise *task, exercise_side *side) {
    side->part_count = task->size;
    if (!uses_tables(task)) {
        uint32_t *all = allocate_guarded(task->count * (uint64_t)task->size, &side->allocations[0]);
        for (int32_t peer = 0; all && peer < task->size; peer++)
            side->parts[peer] = (pyc_part){all + (uint64_t)peer * task->count, task->count};
        return NULL;
    }
    for (int32_t peer = 0; peer < task->size; peer++) {
        uint64_t count = side == &task->input ? block_count(task, task->rank, peer)
                                              : block_count(task, peer, task->rank);
        side->parts[peer] = (pyc_part){allocate_guarded(count, &side->allocations[peer]), count};
    }
    return side->parts;
}

static void put_in_place(exercise *task) {
    pyc_part *input = task->input.parts, *data = task->data.parts;
    if (!task->input.part_count || !task->data.part_count)
        return;
    if (!input_has_blocks(task))
        input[0] = data[data_has_blocks(task) ? task->rank : 0];
    else if (!data_has_blocks(task))
        data[0] = input[task->rank];
    else if (uses_tables(task))
        data[task->rank] = input[task->rank];
}

static void name_case(const exercise *task) {
    NAME_CASE("rank %d of %d: %s by %s, count %ju, block_form %d%s, seed %ju", task->rank,
              task->size, pyc_collective_name(task->collective),
              pyc_algorithm_name(task->algorithm), (uintmax_t)task->count, task->form,
              task->is_in_place ? ", in place" : "", (uintmax_t)task->seed);
}

int32_t exercise_root(const exercise *task) {
    return (int32_t)(noise(~task->seed) % (uint64_t)task->size);
}

void exercise_prepare(exercise *task) {
    name_case(task);
    pyc_call *call = &task->call;
    *call = (pyc_call){.collective = task->collective, .algorithm = task->algorithm};
    if (task->collective == PYC_COLLECTIVE_BARRIER)
        return;
    if (is(task, PYC_COLLECTIVE_BROADCAST, PYC_COLLECTIVE_REDUCE) ||
        is(task, PYC_COLLECTIVE_GATHER, PYC_COLLECTIVE_SCATTER))
        call->root = exercise_root(task);
    bool is_root = task->rank == call->root;

    if (!input_has_blocks(task) && !works_on_one_array(task))
        make_lone_block(task, &task->input);
    else if (input_has_blocks(task) && (is_root || task->collective != PYC_COLLECTIVE_SCATTER))
        call->input_parts = make_blocks(task, &task->input);
    if (!data_has_blocks(task))
        make_lone_block(task, &task->data);
    else if (is_root || task->collective != PYC_COLLECTIVE_GATHER)
        call->data_parts = make_blocks(task, &task->data);
    if (task->is_in_place)
        put_in_place(task);

    const exercise_side *source = works_on_one_array(task) ? &task->data : &task->input;
    for (int32_t block = 0; block < source->part_count; block++)
        fill_part(task, source->parts[block], block);
    call->dtype = PYC_DTYPE_UINT32;
    call->count =
        call->input_parts && call->data_parts ? 0 : block_count(task, task->rank, task->rank);
    call->input = call->input_parts ? NULL : task->input.parts[0].data;
    call->data = call->data_parts ? NULL : task->data.parts[0].data;
}

static uint32_t result_weight(const exercise *task, int32_t block) {
    if (data_has_blocks(task))
        return weight(block);
    if (is(task, PYC_COLLECTIVE_BROADCAST, PYC_COLLECTIVE_SCATTER))
        return weight(task->call.root);
    if (task->collective == PYC_COLLECTIVE_REDUCE && task->rank != task->call.root)
        return weight(task->rank);
    if (is_scan(task))
        return total_weight(task->rank + (task->collective == PYC_COLLECTIVE_SCAN));
    return total_weight(task->size);
}

void exercise_check(const exercise *task) {
    name_case(task);
    bool has_result = task->collective != PYC_COLLECTIVE_EXSCAN || task->rank > 0;
    for (int32_t block = 0; has_result && block < task->data.part_count; block++)
        check_part(task, task->data.parts[block], input_has_blocks(task) ? task->rank : 0,
                   result_weight(task, block));
    bool own_is_replaced = task->is_in_place && task->collective == PYC_COLLECTIVE_REDUCE_SCATTER;
    for (int32_t block = 0; block < task->input.part_count; block++) {
        if ((!own_is_replaced || block != task->rank) &&
            !(task->is_in_place && is_scan(task) && has_result))
            check_part(task, task->input.parts[block], block, weight(task->rank));
    }
}

void exercise_finish(exercise *task) {
    exercise_check(task);
    exercise_discard(task);
}

void exercise_discard(exercise *task) {
    for (int32_t block = 0; block < JOB_MAX_RANKS; block++) {
        free_guarded(task->input.allocations[block]);
        free_guarded(task->data.allocations[block]);
    }
}

void exercise_run(pyc_group *group, exercise task) {
    exercise_prepare(&task);
    CHECK_OK(pyc_group_call(group, &task.call));
    exercise_finish(&task);
}

exercise exercise_from_seed(int32_t rank, int32_t size, uint64_t seed) {
    static const uint64_t counts[] = {0, 1, 7, 100, 3001, 70001};
    uint64_t state = noise(seed);
    exercise task = {.rank = rank, .size = size, .seed = seed};
    task.collective = (pyc_collective)(seed % PYC_COLLECTIVE_COUNT);
    do
        task.algorithm = (pyc_algorithm)(noise(state++) % PYC_ALGORITHM_COUNT);
    while (!pyc_collective_has_algorithm(task.collective, task.algorithm));
    task.count = counts[noise(state++) % LENGTH(counts)];
    task.form = (block_form)(noise(state++) % BLOCK_FORM_COUNT);
    task.is_in_place = noise(state) % 2;
    return task;
}
