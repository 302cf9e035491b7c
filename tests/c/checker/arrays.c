/* What each rank's arrays hold before a collective, and what they must hold after it. */
#include "model.h"

static element input_element(int32_t rank, int32_t block, uint64_t index) {
    uint64_t name = noise((uint64_t)rank << 48 | (uint64_t)block << 32 | index);
    return (element){.name_sum = name, .expression = (uint32_t)name, .inputs = 1};
}

static bool has_all_blocks(const trial *setup, pyc_side side, int32_t rank) {
    return side == PYC_ALL_BLOCKS || (side == PYC_ALL_BLOCKS_AT_ROOT && rank == setup->root);
}

static block_table make_table(const trial *setup, int32_t rank, pyc_space side) {
    block_table table = {allocate_zeroed((uint64_t)setup->size, sizeof *table.parts),
                         allocate_zeroed((uint64_t)setup->size + 1, sizeof *table.starts)};
    for (int32_t peer = 0; peer < setup->size; peer++) {
        table.parts[peer].count = side == PYC_SPACE_INPUT ? trial_block_count(setup, rank, peer)
                                                          : trial_block_count(setup, peer, rank);
        table.starts[peer + 1] = table.starts[peer] + table.parts[peer].count;
    }
    return table;
}

static void free_table(block_table table) {
    free(table.parts);
    free(table.starts);
}

static space make_space(const trial *setup, pyc_side side, int32_t rank, const block_table *table) {
    space made = {0};
    if (has_all_blocks(setup, side, rank))
        made = (space){.table = table, .count = table->starts[setup->size]};
    else if (side == PYC_ONE_BLOCK)
        made.count = trial_block_count(setup, rank, rank);
    made.elements = allocate_zeroed(made.count, sizeof *made.elements);
    return made;
}

static void put_in_place(space *lone, const space *all, int32_t rank) {
    if (lone->table || all->is_borrowed || (!all->table && all->count != lone->count))
        return;
    free(lone->elements);
    lone->elements = all->elements + (all->table ? all->table->starts[rank] : 0);
    lone->is_borrowed = true;
}

static void fill_with_input(const trial *setup, space *side, int32_t rank) {
    element *next = side->elements;
    for (int32_t block = 0; block < (side->table ? setup->size : 1); block++) {
        uint64_t count = side->table ? side->table->parts[block].count : side->count;
        for (uint64_t index = 0; index < count; index++)
            *next++ = input_element(rank, block, index);
    }
}

static pyc_plan make_plan(const trial *setup, const space *input, const space *data, int32_t rank) {
    pyc_call call = {.collective = setup->collective,
                     .dtype = PYC_DTYPE_FLOAT32,
                     .root = setup->root,
                     .count = trial_block_count(setup, rank, rank)};
    if (setup->blocks != EVEN_BLOCKS || rank % 2 == 1) {
        call.input_parts = input->table ? input->table->parts : NULL;
        call.data_parts = data->table ? data->table->parts : NULL;
        if (call.input_parts && call.data_parts)
            call.count = 0;
    }
    pyc_plan plan = pyc_plan_for(&call, rank, setup->size, setup->topology);
    shrink_plan(setup, &plan);
    return plan;
}

static void create_rank(model *group, int32_t number) {
    const trial *setup = group->setup;
    const pyc_shape *shape = pyc_shape_of(setup->collective);
    model_rank *rank = &group->ranks[number];
    const block_table *input_table = &group->shared_table, *data_table = input_table;
    if (setup->collective == PYC_COLLECTIVE_ALL_TO_ALL && setup->blocks != EVEN_BLOCKS) {
        rank->own_input_table = make_table(setup, number, PYC_SPACE_INPUT);
        rank->own_data_table = make_table(setup, number, PYC_SPACE_DATA);
        input_table = &rank->own_input_table;
        data_table = &rank->own_data_table;
    }
    space *input = &rank->spaces[PYC_SPACE_INPUT], *data = &rank->spaces[PYC_SPACE_DATA];
    *input = make_space(setup, shape->input, number, input_table);
    *data = make_space(setup, shape->data, number, data_table);
    if (setup->is_in_place) {
        put_in_place(input, data, number);
        put_in_place(data, input, number);
    }
    fill_with_input(setup, shape->input == PYC_NO_BLOCK ? data : input, number);
    input->is_read_only = true;
    data->is_read_only = (setup->collective == PYC_COLLECTIVE_EXSCAN && number == 0) ||
                         (setup->collective == PYC_COLLECTIVE_REDUCE && number != setup->root) ||
                         (setup->collective == PYC_COLLECTIVE_BROADCAST && number == setup->root);
    rank->plan = make_plan(setup, input, data, number);
}

/* Each rank's staged block is its own, and the first local rank owns the sums and the results. */
static void create_segments(model *group) {
    for (model_rank *rank = group->ranks; rank < group->ranks + group->setup->size; rank++) {
        for (pyc_space name = PYC_SPACE_STAGED; name < PYC_SPACE_COUNT; name++) {
            bool is_staged = name == PYC_SPACE_STAGED;
            if (!is_staged && rank->plan.striping.local_rank > 0)
                continue;
            /* No more than the call could use, so that thousands of ranks fit in memory. */
            const pyc_striping *cut = &rank->plan.striping;
            uint64_t stripe_count =
                PYC_MIN(rank->plan.stripe_count,
                        cut->chunk_count * (uint64_t)cut->blocks * (uint64_t)cut->lanes);
            space *side = &rank->spaces[name];
            side->count = stripe_count * PYC_MIN(cut->stripes, is_staged ? PYC_STAGED_STRIPES
                                                                         : PYC_SHARED_STRIPES);
            side->elements = allocate_zeroed(side->count, sizeof *side->elements);
        }
    }
}

void create_ranks(model *group) {
    const trial *setup = group->setup;
    bool data_is_lone = pyc_shape_of(setup->collective)->data == PYC_ONE_BLOCK;
    group->shared_table = make_table(setup, 0, data_is_lone ? PYC_SPACE_INPUT : PYC_SPACE_DATA);
    group->ranks = allocate_zeroed((uint64_t)setup->size, sizeof *group->ranks);
    for (int32_t number = 0; number < setup->size; number++)
        create_rank(group, number);
    if (setup->schedule->is_hierarchical)
        create_segments(group);
}

void free_ranks(model *group) {
    for (model_rank *rank = group->ranks; rank < group->ranks + group->setup->size; rank++) {
        for (size_t i = 0; i < LENGTH(rank->spaces); i++) {
            if (!rank->spaces[i].is_borrowed)
                free(rank->spaces[i].elements);
            free(rank->spaces[i].usages);
        }
        free_table(rank->own_input_table);
        free_table(rank->own_data_table);
    }
    free_table(group->shared_table);
    free(group->ranks);
}

/* Of the first `ranks` ranks' inputs. */
static void check_reduced(model *group, const space *data, int32_t block, int32_t ranks) {
    const trial *setup = group->setup;
    for (uint64_t index = 0; index < data->count; index++) {
        element actual = data->elements[index], left_to_right = input_element(0, block, index);
        for (int32_t rank = 1; rank < ranks; rank++)
            left_to_right = combine(left_to_right, input_element(rank, block, index));
        require(group, actual.inputs == ranks && actual.name_sum == left_to_right.name_sum,
                "a result does not hold every input once");
        require(group, actual.is_final || pyc_is_scan(setup->collective),
                "a result has had no final reduction");
        require(group, !setup->needs_rank_order || actual.expression == left_to_right.expression,
                "a result is not reduced in rank order");
    }
}

static void check_same_as_first(model *group, const space *data) {
    const element *first = group->ranks[0].spaces[PYC_SPACE_DATA].elements;
    for (uint64_t index = 0; index < data->count; index++) {
        element actual = data->elements[index];
        require(group, actual.name_sum == first[index].name_sum && actual.is_final,
                "a result does not hold every input once");
        require(group, actual.expression == first[index].expression,
                "the ranks reduce in different orders");
    }
}

static void check_moved(model *group, const element *actual, uint64_t count, int32_t from,
                        int32_t block) {
    for (uint64_t index = 0; index < count; index++)
        require(group, actual[index].name_sum == input_element(from, block, index).name_sum,
                "an element is not in its place");
}

static void check_result(model *group, int32_t rank) {
    const trial *setup = group->setup;
    const pyc_shape *shape = pyc_shape_of(setup->collective);
    const space *data = &group->ranks[rank].spaces[PYC_SPACE_DATA];
    int32_t block = has_all_blocks(setup, shape->input, setup->root) ? rank : 0;
    if (pyc_is_scan(setup->collective)) {
        if (!data->is_read_only)
            check_reduced(group, data, 0, rank + (setup->collective == PYC_COLLECTIVE_SCAN));
    } else if (data->is_read_only) {
        check_moved(group, data->elements, data->count, rank, 0);
    } else if (setup->collective == PYC_COLLECTIVE_ALL_REDUCE && rank > 0) {
        check_same_as_first(group, data);
    } else if (shape->reduces) {
        check_reduced(group, data, block, setup->size);
    } else if (!data->table) {
        check_moved(group, data->elements, data->count, setup->root, block);
    } else {
        for (int32_t from = 0; from < setup->size; from++)
            check_moved(group, data->elements + data->table->starts[from],
                        data->table->parts[from].count, from, block);
    }
}

void check_results(model *group) {
    for (int32_t rank = 0; rank < group->setup->size; rank++)
        check_result(group, rank);
}
