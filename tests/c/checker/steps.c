/* The steps of one round, and the rules that schedule.h sets for them. */
#include "model.h"

#include <string.h>

/* The scratch space grows as it is used, or thousands of ranks would not fit in memory. */
static void reserve_scratch(model *group, model_rank *rank, pyc_range range) {
    space *scratch = &rank->spaces[PYC_SPACE_SCRATCH];
    uint64_t end = range.offset + range.count;
    if (range.space != PYC_SPACE_SCRATCH || range.count == 0 || end <= scratch->count)
        return;
    require(group, end <= rank->plan.scratch_count, "a range is outside the scratch space");
    uint64_t count = PYC_MIN(2 * end, rank->plan.scratch_count);
    scratch->elements = realloc(scratch->elements, count * sizeof(element));
    CHECK(scratch->elements);
    memset(scratch->elements + scratch->count, 0, (count - scratch->count) * sizeof(element));
    scratch->count = count;
}

typedef enum { READING = 0, WRITING = 1, ACROSS_BLOCKS = 2 } range_use;

/* Nothing orders two users within a phase, so neither may write what the other uses. */
static void note_usage(model *group, const model_rank *rank, space *side, uint64_t start,
                       uint64_t count, bool writes) {
    if (!side->usages)
        side->usages = allocate_zeroed(side->count, sizeof *side->usages);
    usage own = {(uint32_t)rank->plan.phase + 1,
                 (uint16_t)(2 * rank->plan.rank + rank->is_stepping), writes};
    for (usage *each = side->usages + start; each < side->usages + start + count; each++) {
        if (each->phase != own.phase) {
            *each = own;
            continue;
        }
        each->is_written |= writes;
        if (each->user != own.user)
            each->user = SEVERAL_USERS;
        require(group, each->user != SEVERAL_USERS || !each->is_written,
                "a step races with another on the segment");
    }
}

static place find_in_segment(model *group, model_rank *rank, pyc_range range, range_use use) {
    require(group, group->setup->schedule->is_hierarchical, "the segment is used undeclared");
    int32_t blocks = range.space == PYC_SPACE_STAGED ? rank->plan.striping.local_size : 1;
    require(group, range.block >= 0 && range.block < blocks,
            "a range names a block that does not exist");
    if (range.count == 0)
        return (place){0};
    require(
        group,
        (rank->plan.phase > 0 || range.space != PYC_SPACE_SUMS) &&
            (rank->plan.phase + 1 < rank->plan.phase_count || range.space == PYC_SPACE_RESULTS) &&
            rank->plan.phase_count > 1,
        "a step races with another call on the segment");
    require(group, range.space != PYC_SPACE_STAGED || blocks > 1, "a lone rank stages");
    space *side = &local_rank_of(group, rank, range.block)->spaces[range.space];
    require(group, range.offset + range.count <= side->count, "a range is outside the segment");
    note_usage(group, rank, side, range.offset, range.count, use & WRITING);
    return (place){{side->elements + range.offset}, {range.count}};
}

static place find_place(model *group, model_rank *rank, pyc_range range, range_use use) {
    if (range.space > PYC_SPACE_SCRATCH)
        return find_in_segment(group, rank, range, use);
    const space *side = &rank->spaces[range.space];
    /* This keeps a rank's steps from racing with its own rounds. */
    require(group,
            !group->setup->schedule->is_hierarchical || range.count == 0 ||
                rank->is_stepping == (range.space != PYC_SPACE_SCRATCH),
            "a round uses an array, or a local step the scratch space");
    require(group, range.block >= 0 && range.block < (side->table ? group->setup->size : 1),
            "a range names a block that does not exist");
    if (range.count == 0)
        return (place){0};
    require(group, !(use & WRITING && side->is_read_only), "a step writes what it may only read");
    uint64_t block_start = side->table ? side->table->starts[range.block] : 0;
    uint64_t room = side->table ? side->table->parts[range.block].count : side->count;
    require(group, range.offset <= room, "a range is out of bounds");
    if (use & ACROSS_BLOCKS)
        room = side->count;
    require(group, range.count <= room - range.offset, "a range is out of bounds");
    uint64_t start = block_start + range.offset;
    uint64_t before_wrap = PYC_MIN(range.count, side->count - start);
    return (place){{side->elements + start, side->elements},
                   {before_wrap, range.count - before_wrap}};
}

static bool overlap(const place *one, const place *other) {
    for (int i = 0; i < 2 && one->counts[0] && other->counts[0]; i++) {
        for (int j = 0; j < 2; j++) {
            uintptr_t first = (uintptr_t)one->starts[i], second = (uintptr_t)other->starts[j];
            if (PYC_MAX(first, second) < PYC_MIN(first + one->counts[i] * sizeof(element),
                                                 second + other->counts[j] * sizeof(element)))
                return true;
        }
    }
    return false;
}

static element *element_at(const place *where, uint64_t index) {
    return index < where->counts[0] ? where->starts[0] + index
                                    : where->starts[1] + (index - where->counts[0]);
}

void move_elements(model *group, place target, place source) {
    for (uint64_t index = 0; index < source.counts[0] + source.counts[1]; index++) {
        element moved = *element_at(&source, index);
        require(group, moved.inputs > 0, "a step reads what was never written");
        *element_at(&target, index) = moved;
    }
}

static place place_of_transfer(model *group, model_rank *rank, pyc_transfer transfer,
                               range_use use) {
    if (transfer.peer == PYC_NOBODY)
        return (place){0};
    require(group,
            transfer.peer >= 0 && transfer.peer < rank->plan.size &&
                transfer.peer != rank->plan.rank,
            "a transfer's peer is not another rank");
    return find_place(group, rank, transfer.range, use | ACROSS_BLOCKS);
}

static void run_copy(model *group, model_rank *rank) {
    const pyc_copy_step *copy = &rank->round.copy;
    require(group, copy->target.count == copy->source.count, "a copy's two lengths differ");
    if (copy->target.count == 0)
        return;
    place target = find_place(group, rank, copy->target, WRITING);
    place source = find_place(group, rank, copy->source, READING);
    if (target.starts[0] == source.starts[0])
        return;
    require(group,
            !overlap(&target, &source) && !overlap(&target, &rank->leaving) &&
                !overlap(&target, &rank->arriving) && !overlap(&source, &rank->arriving),
            "a copy races with another step");
    move_elements(group, target, source);
}

static pyc_range received_count_of(const pyc_reduce_step *args) {
    return pyc_scratch_range(args->received_offset,
                             (uint64_t)args->received_count * args->own.count);
}

void begin_steps(model *group, model_rank *rank) {
    const pyc_round *round = &rank->round;
    /* First of all, since the space may move as it grows. */
    reserve_scratch(group, rank, round->receive.range);
    reserve_scratch(group, rank, round->copy.target);
    reserve_scratch(group, rank, round->reduce.target);

    rank->leaving = place_of_transfer(group, rank, round->send, READING);
    rank->arriving = place_of_transfer(group, rank, round->receive, WRITING);
    require(group, !overlap(&rank->leaving, &rank->arriving), "a receive races with the send");
    run_copy(group, rank);
}

static element reduce_element(model *group, const pyc_reduce_step *args, const element *own,
                              const element *received, uint64_t index) {
    element result = {0};
    for (int32_t position = 0; position <= args->received_count; position++) {
        uint64_t slot = (uint64_t)(position - (position > args->own_position));
        element operand =
            position == args->own_position ? own[index] : received[slot * args->own.count + index];
        require(group, operand.inputs > 0, "a step reads what was never written");
        require(group, (operand.inputs == PADDING) == (own[index].inputs == PADDING),
                "padding is reduced with an element");
        if (operand.inputs == PADDING)
            continue;
        bool is_called_fresh = position ? args->stage.rest_are_fresh : args->stage.first_is_fresh;
        require(group, is_called_fresh == !operand.is_reduced, "a reduction's fresh flag is wrong");
        require(group, !operand.is_final, "a final result is reduced again");
        result = position ? combine(result, operand) : operand;
    }
    if (own[index].inputs == PADDING)
        return own[index];
    result.is_reduced = true;
    result.is_final = args->stage.is_final;
    require(group,
            pyc_is_scan(group->setup->collective) ||
                result.is_final == (result.inputs == group->setup->size),
            "a reduction's final flag is wrong");
    return result;
}

void run_reduction(model *group, model_rank *rank) {
    const trial *setup = group->setup;
    const pyc_reduce_step *args = &rank->round.reduce;
    uint64_t count = args->target.count;
    if (count == 0)
        return;
    require(group, pyc_shape_of(setup->collective)->reduces, "a reduction has no op to apply");
    require(group, args->own.count == count, "a reduction's two lengths differ");
    uint64_t most = setup->schedule->is_hierarchical ? rank->plan.lane_count : TRIAL_CHUNK_COUNT;
    require(group, count <= most || setup->size == 1, "a reduction exceeds a chunk");
    require(group,
            !setup->schedule->is_hierarchical ||
                (args->own.space == PYC_SPACE_SUMS &&
                 args->target.space == (args->stage.is_final ? PYC_SPACE_RESULTS : PYC_SPACE_SUMS)),
            "a half type would be rounded before the end");
    require(group,
            args->own_position >= 0 && args->own_position <= args->received_count &&
                args->received_count < setup->size,
            "a reduction's operands are miscounted");
    require(group, args->stage.is_final || (setup->schedule->stores_partials && setup->size > 2),
            "a partial sum is stored undeclared");

    place target = find_place(group, rank, args->target, WRITING);
    place own = find_place(group, rank, args->own, READING);
    place received = find_place(group, rank, received_count_of(args), READING);
    require(group,
            (!overlap(&target, &own) || target.starts[0] == own.starts[0]) &&
                (!overlap(&target, &received) ||
                 (target.starts[0] - received.starts[0]) % (int64_t)count == 0),
            "a reduction's target straddles an operand");
    for (uint64_t index = 0; index < count; index++)
        target.starts[0][index] =
            reduce_element(group, args, own.starts[0], received.starts[0], index);
}

/* ---- Local steps ---- */

static void reduce_staged(model *group, model_rank *rank, const pyc_local_step *step, place target,
                          place own) {
    const pyc_striping *cut = &rank->plan.striping;
    pyc_range staged = {PYC_SPACE_STAGED, 0, step->staged_offset, step->target.count};
    require(group, step->target.space == PYC_SPACE_SUMS,
            "a half type would be rounded before the end");
    for (; staged.block < cut->local_size; staged.block++) {
        place source =
            staged.block == cut->local_rank ? own : find_place(group, rank, staged, READING);
        for (uint64_t index = 0; index < staged.count; index++) {
            element operand = source.starts[0][index], *sum = &target.starts[0][index];
            require(group, operand.inputs == 1 && !operand.is_reduced,
                    "a staged element is no input");
            *sum = staged.block ? combine(*sum, operand) : operand;
            sum->is_reduced = true;
        }
    }
}

static void use_slot(model *group, const model_rank *rank, const pyc_local_step *step, place target,
                     place source) {
    bool packs = step->kind == PYC_STEP_PACK;
    place slot = packs ? target : source;
    uint64_t count = (packs ? source : target).counts[0];
    int32_t giver = packs ? rank->plan.rank : step->peer;
    element header = {.name_sum = count, .expression = (uint32_t)giver, .inputs = 1};
    require(group, slot.counts[0] == rank->plan.slot_count, "a slot has another length");
    for (uint64_t index = 0; packs && index < slot.counts[0]; index++)
        slot.starts[0][index] = header;
    require(group,
            slot.starts[0]->name_sum == count && slot.starts[0]->expression == header.expression,
            "a slot is that of another block");
    place block = {{slot.starts[0] + rank->plan.slot_header_count}, {count}};
    if (pyc_fits_slot(&rank->plan, count))
        move_elements(group, packs ? block : target, packs ? source : block);
}

void run_local_step(model *group, model_rank *rank, const pyc_local_step *step) {
    reserve_scratch(group, rank, step->target);
    place target = find_place(group, rank, step->target, WRITING);
    place source = find_place(group, rank, step->source, READING);
    require(group, !overlap(&target, &source), "a local step's two ranges overlap");
    place padding = find_place(group, rank, pyc_padding_of(step), WRITING);
    for (uint64_t index = 0; index < padding.counts[0]; index++)
        padding.starts[0][index] = (element){.inputs = PADDING};
    if (step->kind == PYC_STEP_PACK || step->kind == PYC_STEP_UNPACK) {
        use_slot(group, rank, step, target, source);
        return;
    }
    require(group, step->target.count == step->source.count, "a local step's two lengths differ");
    if (step->kind == PYC_STEP_REDUCE) {
        reduce_staged(group, rank, step, target, source);
        return;
    }
    require(group, step->target.space != PYC_SPACE_SUMS && step->source.space != PYC_SPACE_SUMS,
            "a copy would take wide sums for elements");
    move_elements(group, target, source);
}
