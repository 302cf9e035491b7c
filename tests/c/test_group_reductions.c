/* What the reducing collectives compute, for every dtype, op and algorithm. */
#include "job.h"
#include "noise.h"
#include "reference.h"

#include <math.h>

/* The reference is slow under an emulator, so a longer array repeats a pattern. Its length is a
 * prime, which no cut of the array is a multiple of. */
enum { MAX_SIZE = 5, PATTERN_COUNT = 37, CHUNKED_COUNT = 271 * PATTERN_COUNT };

/* Every rank derives all ranks' patterns. */
static char inputs[MAX_SIZE][PATTERN_COUNT * LARGEST_ELEMENT_BYTES];
static char actual[CHUNKED_COUNT * LARGEST_ELEMENT_BYTES], expected[sizeof actual];

static void repeat_pattern(const job_rank *self, pyc_dtype dtype, char *array, uint64_t count) {
    size_t pattern_bytes = PATTERN_COUNT * element_bytes(dtype);
    for (size_t i = 0; i < count / PATTERN_COUNT; i++)
        memcpy(array + i * pattern_bytes, inputs[self->rank], pattern_bytes);
}

/* Whatever the collective, this leaves the reduced pattern in `actual` on every rank. */
static pyc_status reduce_inputs(const job_rank *self, pyc_call call) {
    static char blocks[MAX_SIZE * sizeof *inputs];
    NAME_CASE("rank %d of %d: %s, %s of %ju %s by %s", self->rank, self->size,
              pyc_collective_name(call.collective), pyc_op_name(call.op), (uintmax_t)call.count,
              pyc_dtype_name(call.dtype), pyc_algorithm_name(call.algorithm));
    call.data = actual;
    if (call.collective == PYC_COLLECTIVE_REDUCE_SCATTER) {
        repeat_pattern(self, call.dtype, blocks, call.count * (uint64_t)self->size);
        call.input = blocks;
    } else {
        repeat_pattern(self, call.dtype, actual, call.count);
    }
    pyc_status status = pyc_group_call(self->group, &call);
    if (status != PYC_OK || call.collective != PYC_COLLECTIVE_REDUCE)
        return status;
    pyc_call share = {.collective = PYC_COLLECTIVE_BROADCAST,
                      .dtype = call.dtype,
                      .root = call.root,
                      .data = actual,
                      .count = call.count};
    return pyc_group_call(self->group, &share);
}

static void check_left_to_right(const job_rank *self, pyc_call call) {
    const void *sources[MAX_SIZE];
    for (int32_t rank = 0; rank < self->size; rank++)
        sources[rank] = inputs[rank];
    bool scales = call.op == PYC_OP_PREMUL_SUM;
    pyc_reduce_args args = {.sources = sources,
                            .source_count = self->size,
                            .count = PATTERN_COUNT,
                            .scale_first = scales,
                            .scale_rest = scales,
                            .factor = call.factor,
                            .divisor = call.op == PYC_OP_AVG ? self->size : 0,
                            .round_each_step = call.algorithm == PYC_ALGORITHM_ORDERED};
    reference_reduce(call.dtype, call.op, &args, expected);
    CHECK_OK(reduce_inputs(self, call));
    for (size_t i = 0; i < call.count; i += PATTERN_COUNT)
        check_elements(call.dtype, actual + i * element_bytes(call.dtype), expected, PATTERN_COUNT);
}

static void make_awkward_inputs(const job_rank *self, pyc_call call) {
    for (int32_t rank = 0; rank < self->size; rank++)
        fill_with_awkward_values(call.dtype, inputs[rank], PATTERN_COUNT, (uint64_t)rank);
}

/* Values whose result is exact in any order. Products of 2+i, 4+i and 6+i have no zero part, whose
 * sign would depend on the order. */
static void make_exact_inputs(const job_rank *self, pyc_call call) {
    double multiple = call.op == PYC_OP_AVG ? self->size : 1;
    for (int32_t rank = 0; rank < self->size; rank++) {
        for (size_t i = 0; i < PATTERN_COUNT; i++) {
            double value = multiple * (double)(1 + noise(i * MAX_SIZE + (size_t)rank) % 3);
            if (is_complex(call.dtype)) {
                write_part(call.dtype, inputs[rank], 2 * i, 2 * value);
                write_part(call.dtype, inputs[rank], 2 * i + 1, 1);
            } else {
                write_part(call.dtype, inputs[rank], i, value);
            }
        }
    }
}

static void check_op(const job_rank *self, pyc_call call) {
    if (!op_is_defined(call.op, call.dtype)) {
        CHECK_STATUS(reduce_inputs(self, call), PYC_ERROR_TYPE);
        CHECK_ERROR_SAYS(pyc_op_name(call.op));
        CHECK_ERROR_SAYS(pyc_dtype_name(call.dtype));
        return;
    }
    bool is_ordered = call.algorithm == PYC_ALGORITHM_ORDERED;
    if (call.op == PYC_OP_PREMUL_SUM)
        call.factor = is_ordered ? 0.3 : -0.5;
    if (is_ordered || !is_floating(call.dtype))
        make_awkward_inputs(self, call);
    else
        make_exact_inputs(self, call);
    check_left_to_right(self, call);
}

static void all_ranks_get_the_same_bits(const job_rank *self, pyc_call call) {
    make_awkward_inputs(self, call);
    CHECK_OK(reduce_inputs(self, call));
    size_t bytes = call.count * element_bytes(call.dtype);
    pyc_call share = {.collective = PYC_COLLECTIVE_BROADCAST,
                      .dtype = PYC_DTYPE_BYTES,
                      .data = memcpy(expected, actual, bytes),
                      .count = bytes};
    CHECK_OK(pyc_group_call(self->group, &share));
    CHECK(memcmp(actual, expected, bytes) == 0);
}

static void nan_on_any_rank_wins(const job_rank *self, pyc_call call) {
    call.dtype = PYC_DTYPE_FLOAT32;
    for (call.op = PYC_OP_MIN; call.op <= PYC_OP_MAX; call.op++) {
        make_exact_inputs(self, call);
        for (size_t i = 0; i < PATTERN_COUNT; i += 2)
            write_part(call.dtype, inputs[i / 2 % (size_t)self->size], i, NAN);
        check_left_to_right(self, call);
    }
}

/* The sum of these would overflow. */
static void float16_average_stays_finite(const job_rank *self, pyc_call call) {
    call.dtype = PYC_DTYPE_FLOAT16;
    call.op = PYC_OP_AVG;
    for (size_t i = 0; i < PATTERN_COUNT; i++)
        write_part(call.dtype, inputs[self->rank], i, 60000);
    CHECK_OK(reduce_inputs(self, call));
    for (size_t i = 0; i < call.count; i++)
        CHECK(read_part(call.dtype, actual, i) == 60000);
}

/* Rounding after each step would leave 256. */
static void bfloat16_sum_rounds_once(const job_rank *self, pyc_call call) {
    call.dtype = PYC_DTYPE_BFLOAT16;
    for (int32_t rank = 0; rank < self->size; rank++) {
        for (size_t i = 0; i < PATTERN_COUNT; i++)
            write_part(call.dtype, inputs[rank], i, rank == 0 ? 256 : 1);
    }
    check_left_to_right(self, call);
}

static void check_algorithm(const job_rank *self, pyc_call call) {
    for (pyc_call each = call; each.dtype < PYC_DTYPE_COUNT; each.dtype++) {
        /* Past the small tier, one op shows that a dtype is cut between its elements. */
        pyc_op end = call.count == PATTERN_COUNT ? PYC_OP_COUNT : PYC_OP_SUM + 1;
        for (each.op = PYC_OP_SUM; each.op < end; each.op++)
            check_op(self, each);
    }
    pyc_call floats = call;
    floats.dtype = PYC_DTYPE_FLOAT32;
    if (call.collective == PYC_COLLECTIVE_ALL_REDUCE)
        all_ranks_get_the_same_bits(self, floats);
    floats.op = PYC_OP_AVG;
    check_op(self, floats);
    floats.op = PYC_OP_PREMUL_SUM;
    check_op(self, floats);
    nan_on_any_rank_wins(self, call);
    if (call.algorithm == PYC_ALGORITHM_AUTO || call.algorithm == PYC_ALGORITHM_HIERARCHICAL) {
        float16_average_stays_finite(self, call);
        bfloat16_sum_rounds_once(self, call);
    }
}

static void check_algorithms(const job_rank *self, pyc_call call) {
    for (; call.algorithm < PYC_ALGORITHM_COUNT; call.algorithm++) {
        if (!pyc_collective_has_algorithm(call.collective, call.algorithm)) {
            CHECK_STATUS(pyc_group_call(self->group, &call), PYC_ERROR_VALUE);
            continue;
        }
        call.count = PATTERN_COUNT;
        check_algorithm(self, call);
        call.count = CHUNKED_COUNT;
        if (call.collective == PYC_COLLECTIVE_ALL_REDUCE)
            check_algorithm(self, call);
    }
}

static void check_collectives(const job_rank *self) {
    check_algorithms(self, (pyc_call){.collective = PYC_COLLECTIVE_ALL_REDUCE});
    check_algorithms(self, (pyc_call){.collective = PYC_COLLECTIVE_REDUCE, .root = self->size / 2});
    check_algorithms(self, (pyc_call){.collective = PYC_COLLECTIVE_REDUCE_SCATTER});
}

int main(int argument_count, char **arguments) {
    job_options options = {.layout = job_layout_from(argument_count, arguments)};
    for (options.size = 1; options.size <= MAX_SIZE; options.size++)
        job_run(options, check_collectives);
}
