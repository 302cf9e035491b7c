#include "coll/spaces.h"

#include "reduce/copy.h"
#include "schedule/selection.h"
#include "schedule/shape.h"

static bool is_wide(const pyc_spaces *spaces, pyc_space space) {
    return spaces->plan.has_wide_sums && spaces->schedule->is_hierarchical &&
           (space == PYC_SPACE_SUMS || space == PYC_SPACE_SCRATCH);
}

static size_t element_bytes_in(const pyc_spaces *spaces, pyc_space space) {
    return is_wide(spaces, space) ? sizeof(float) : spaces->plan.element_bytes;
}

uint64_t pyc_spaces_bytes(const pyc_spaces *spaces, pyc_range range) {
    return range.count * element_bytes_in(spaces, range.space);
}

struct iovec pyc_spaces_locate(const pyc_spaces *spaces, pyc_range range) {
    const pyc_call *call = spaces->call;
    size_t element_bytes = element_bytes_in(spaces, range.space);
    size_t offset = range.offset * element_bytes;
    if (range.space >= PYC_SPACE_SCRATCH) {
        char *start = range.space == PYC_SPACE_SCRATCH
                          ? spaces->scratch
                          : pyc_host_segment_space(&spaces->segment, range.space, range.block);
        return (struct iovec){start + offset, range.count * element_bytes};
    }
    bool is_input = range.space == PYC_SPACE_INPUT;
    const pyc_part *parts = is_input ? call->input_parts : call->data_parts;
    size_t bytes = (parts ? parts[range.block].count : call->count) * element_bytes;
    if (bytes == 0)
        return (struct iovec){0};
    char *start = parts
                      ? parts[range.block].data
                      : (char *)(is_input ? call->input : call->data) + (size_t)range.block * bytes;
    return (struct iovec){start + offset, bytes - offset};
}

static char *address_of(const pyc_spaces *spaces, pyc_range range) {
    return pyc_spaces_locate(spaces, range).iov_base;
}

/* ---- Reductions ---- */

/* Of the first `source_count` sources, whose elements are like those of `source_space`. */
static void reduce_sources(const pyc_spaces *spaces, int32_t source_count, pyc_space source_space,
                           pyc_range into, pyc_reduce_stage stage) {
    void *target = address_of(spaces, into);
    pyc_reduce_args args = {.sources = spaces->sources,
                            .targets = &target,
                            .source_count = source_count,
                            .target_count = 1,
                            .count = into.count,
                            .sources_are_wide = is_wide(spaces, source_space),
                            .targets_are_wide = is_wide(spaces, into.space)};
    pyc_call call = *spaces->call;
    if (args.sources_are_wide && args.targets_are_wide) {
        call.dtype = PYC_DTYPE_FLOAT32;
        args.sources_are_wide = args.targets_are_wide = false;
    }
    pyc_reduction reduction = pyc_reduction_for(
        &call, spaces->plan.size, !pyc_schedule_rounds_once(spaces->schedule, &spaces->plan));
    pyc_reduce(&reduction, stage, &args);
}

void pyc_spaces_reduce(const pyc_spaces *spaces, const pyc_reduce_step *step) {
    if (step->target.count == 0 || !pyc_shape_of(spaces->call->collective)->reduces)
        return;
    for (int32_t operand = 0; operand < step->received_count; operand++) {
        pyc_range range = pyc_scratch_range(
            step->received_offset + (uint64_t)operand * step->own.count, step->own.count);
        spaces->sources[operand + (operand >= step->own_position)] = address_of(spaces, range);
    }
    spaces->sources[step->own_position] = address_of(spaces, step->own);
    reduce_sources(spaces, step->received_count + 1, step->own.space, step->target, step->stage);
}

static void reduce_staged(const pyc_spaces *spaces, const pyc_local_step *step) {
    const pyc_striping *cut = &spaces->plan.striping;
    pyc_range staged = {PYC_SPACE_STAGED, 0, step->staged_offset, step->target.count};
    for (; staged.block < cut->local_size; staged.block++)
        spaces->sources[staged.block] =
            address_of(spaces, staged.block == cut->local_rank ? step->source : staged);
    reduce_sources(spaces, cut->local_size, PYC_SPACE_STAGED, step->target,
                   (pyc_reduce_stage){.first_is_fresh = true, .rest_are_fresh = true});
}

/* ---- Copies ---- */

static void copy(const pyc_spaces *spaces, const pyc_local_step *step) {
    const pyc_plan *plan = &spaces->plan;
    /* A reduction has just read its array, so that is in the cache already. */
    bool is_large_output = step->target.space == PYC_SPACE_DATA &&
                           !pyc_shape_of(spaces->call->collective)->reduces &&
                           plan->total_count * plan->element_bytes >= PYC_NON_TEMPORAL_MIN_BYTES;
    (is_large_output ? pyc_copy_to_memory : pyc_copy)(address_of(spaces, step->target),
                                                      address_of(spaces, step->source),
                                                      pyc_spaces_bytes(spaces, step->target));
}

static void pack(const pyc_spaces *spaces, const pyc_local_step *step) {
    char *slot = address_of(spaces, step->target);
    uint64_t bytes = pyc_spaces_bytes(spaces, step->source);
    memcpy(slot, &bytes, sizeof bytes);
    if (bytes && pyc_fits_slot(&spaces->plan, step->source.count))
        memcpy(slot + PYC_SLOT_HEADER_BYTES, address_of(spaces, step->source), bytes);
}

static bool unpack(const pyc_spaces *spaces, const pyc_local_step *step, pyc_need *need) {
    const char *slot = address_of(spaces, step->source);
    uint64_t bytes = pyc_spaces_bytes(spaces, step->target), their_bytes;
    memcpy(&their_bytes, slot, sizeof their_bytes);
    if (their_bytes != bytes) {
        *need = (pyc_need){
            .peers = {step->peer, PYC_NOBODY}, .their_bytes = their_bytes, .own_bytes = bytes};
        return false;
    }
    if (bytes && pyc_fits_slot(&spaces->plan, step->target.count))
        memcpy(address_of(spaces, step->target), slot + PYC_SLOT_HEADER_BYTES, bytes);
    return true;
}

static void pad(const pyc_spaces *spaces, const pyc_local_step *step) {
    pyc_range padding = pyc_padding_of(step);
    memset(address_of(spaces, padding), 0, pyc_spaces_bytes(spaces, padding));
}

bool pyc_spaces_run_step(const pyc_spaces *spaces, const pyc_local_step *step, pyc_need *need) {
    if (step->kind == PYC_STEP_UNPACK)
        return unpack(spaces, step, need);
    if (step->kind == PYC_STEP_PACK)
        pack(spaces, step);
    else if (step->target.count)
        (step->kind == PYC_STEP_REDUCE ? reduce_staged : copy)(spaces, step);
    if (step->padding_count)
        pad(spaces, step);
    return true;
}
