/* Every reduce kernel gives what the scalar reference does, and writes to its targets only. */
#include "each_isa.h"
#include "noise.h"
#include "reference.h"

#include <string.h>

enum { MAX_SOURCES = 5, MAX_COUNT = 203, WIDEST_VECTOR_BYTES = 64, GUARD_BYTES = 64 };

/* A mere source has no guard behind it, so that a sanitizer sees any read past its end. */
typedef struct {
    char *memory, *before, *elements;
    size_t bytes;
} array;

typedef enum { ONE_APART, TWO_APART, FIVE_APART, OVER_FIRST, OVER_LAST, OVER_ALL } placement;

static uint64_t draw(void) {
    static uint64_t draws;
    return noise(draws++);
}

static array make_array(pyc_dtype dtype, size_t count, size_t trailing_guard_bytes) {
    size_t start = GUARD_BYTES + draw() % WIDEST_VECTOR_BYTES;
    size_t bytes = start + count * element_bytes(dtype) + trailing_guard_bytes;
    array made = {.memory = malloc(bytes), .before = malloc(bytes), .bytes = bytes};
    CHECK(made.memory && made.before);
    memset(made.memory, 0xa5, bytes);
    made.elements = made.memory + start;
    fill_with_awkward_values(dtype, made.elements, count, draw());
    memcpy(made.before, made.memory, bytes);
    return made;
}

static void check_unchanged_and_free(array *checked, size_t written_bytes) {
    size_t start = (size_t)(checked->elements - checked->memory), end = start + written_bytes;
    CHECK(memcmp(checked->memory, checked->before, start) == 0);
    CHECK(memcmp(checked->memory + end, checked->before + end, checked->bytes - end) == 0);
    free(checked->memory);
    free(checked->before);
}

/* `reduce` brings the counts and options. The arrays are the sources, then the separate targets. */
static void check_reduction(const pyc_kernels *kernels, pyc_dtype dtype, pyc_op op,
                            pyc_reduce_args args, placement where) {
    int32_t source_count = args.source_count;
    const struct {
        int32_t first, count;
    } target_ranges[] = {
        [ONE_APART] = {source_count, 1},     [TWO_APART] = {source_count, 2},
        [FIVE_APART] = {source_count, 5},    [OVER_FIRST] = {0, 1},
        [OVER_LAST] = {source_count - 1, 1}, [OVER_ALL] = {0, source_count},
    };
    int32_t first_target = target_ranges[where].first;
    int32_t end_target = first_target + target_ranges[where].count;
    int32_t array_count = end_target > source_count ? end_target : source_count;
    NAME_CASE("%s %s %s: count %ju, %d sources, placement %d, scale %d/%d by %g, divisor %d, "
              "rounding %d",
              kernels->isa, pyc_dtype_name(dtype), pyc_op_name(op), (uintmax_t)args.count,
              source_count, where, args.scale_first, args.scale_rest, args.factor, args.divisor,
              args.round_each_step);

    array arrays[2 * MAX_SOURCES];
    void *elements[2 * MAX_SOURCES];
    for (int32_t i = 0; i < array_count; i++) {
        bool is_target = i >= first_target && i < end_target;
        arrays[i] = make_array(dtype, args.count, is_target ? GUARD_BYTES : 0);
        elements[i] = arrays[i].elements;
    }
    args.sources = (const void *const *)elements;
    args.targets = elements + first_target;
    args.target_count = end_target - first_target;

    char expected[MAX_COUNT * LARGEST_ELEMENT_BYTES];
    reference_reduce(dtype, op, &args, expected);
    kernels->reduce[dtype][op](&args);
    for (int32_t i = 0; i < array_count; i++) {
        bool is_target = i >= first_target && i < end_target;
        if (is_target)
            check_elements(dtype, elements[i], expected, args.count);
        check_unchanged_and_free(&arrays[i], is_target ? args.count * element_bytes(dtype) : 0);
    }
}

static void check_shapes(const pyc_kernels *kernels, pyc_dtype dtype, pyc_op op) {
    size_t two_vectors = 2 * WIDEST_VECTOR_BYTES / element_bytes(dtype);
    for (int32_t sources = 1; sources <= MAX_SOURCES; sources++) {
        pyc_reduce_args args = {.source_count = sources, .count = MAX_COUNT};
        for (placement where = ONE_APART; where <= OVER_ALL; where++)
            check_reduction(kernels, dtype, op, args, where);
        for (args.count = 0; args.count <= two_vectors + 1; args.count++)
            check_reduction(kernels, dtype, op, args, draw() % (OVER_ALL + 1));
    }
}

static void check_options(const pyc_kernels *kernels, pyc_dtype dtype, pyc_op op) {
    static const double factors[] = {1.0 / 3, -2.7, 0.1, 1e-6, 1e5, -0.0};
    /* Only sums scale and divide. */
    unsigned option_sets = op == PYC_OP_SUM ? 16 : 2;
    for (int32_t sources = 1; sources <= MAX_SOURCES; sources++) {
        for (unsigned options = 1; options < option_sets; options++) {
            pyc_reduce_args args = {.source_count = sources,
                                    .count = MAX_COUNT,
                                    .round_each_step = options & 1,
                                    .scale_first = options & 2,
                                    .scale_rest = options & 4,
                                    .factor = factors[draw() % LENGTH(factors)],
                                    .divisor = options & 8 ? sources + 2 : 0};
            check_reduction(kernels, dtype, op, args, draw() % (OVER_ALL + 1));
        }
    }
}

static void check_kernels(const pyc_kernels *kernels) {
    for (pyc_dtype dtype = 0; dtype < PYC_DTYPE_COUNT; dtype++) {
        for (pyc_op op = 0; op < PYC_OP_COUNT; op++) {
            NAME_CASE("%s %s %s", kernels->isa, pyc_dtype_name(dtype), pyc_op_name(op));
            bool runs_as_sum = op == PYC_OP_AVG || op == PYC_OP_PREMUL_SUM;
            CHECK_EQUAL(pyc_op_supports(op, dtype), op_is_defined(op, dtype));
            CHECK_EQUAL(kernels->reduce[dtype][op] != NULL,
                        op_is_defined(op, dtype) && !runs_as_sum);
            if (!kernels->reduce[dtype][op])
                continue;
            check_shapes(kernels, dtype, op);
            if (is_floating(dtype))
                check_options(kernels, dtype, op);
        }
    }
}

int main(void) {
    for_each_isa(check_kernels);
}
