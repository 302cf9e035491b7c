/* Every float16 and bfloat16 value widens exactly, and every rounding boundary narrows rightly.
 * The conversions are private to the kernels, so a scaled sum of one source stands for them. */
#include "each_isa.h"
#include "reference.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { PATTERNS = 1 << 16 };

static uint16_t every_pattern[PATTERNS];

static void check_scaled(const pyc_kernels *kernels, pyc_dtype dtype, const void *source,
                         size_t count, float factor) {
    static uint16_t actual[PATTERNS], expected[PATTERNS];
    pyc_reduce_args args = {.sources = &source,
                            .targets = (void *[]){actual},
                            .source_count = 1,
                            .target_count = 1,
                            .count = count,
                            .scale_first = true,
                            .factor = factor};
    kernels->reduce[dtype][PYC_OP_SUM](&args);
    reference_reduce(dtype, PYC_OP_SUM, &args, expected);
    check_elements(dtype, actual, expected, count);
}

static void check_widening(const pyc_kernels *kernels, pyc_dtype dtype) {
    static const float factors[] = {1, 0x1p12f, 0x1p-12f, -1.0f / 3};
    for (size_t i = 0; i < LENGTH(factors); i++) {
        NAME_CASE("%s: every %s times %a", kernels->isa, pyc_dtype_name(dtype), factors[i]);
        check_scaled(kernels, dtype, every_pattern, PATTERNS, factors[i]);
    }
}

static void check_narrowing(const pyc_kernels *kernels, pyc_dtype dtype) {
    uint16_t ones[2];
    write_part(dtype, ones, 0, 1);
    write_part(dtype, ones, 1, -1);
    double step = 0;
    for (size_t i = 0; isfinite(read_part(dtype, every_pattern, i)); i++) {
        NAME_CASE("%s: just above the %s %#zx", kernels->isa, pyc_dtype_name(dtype), i);
        double value = read_part(dtype, every_pattern, i);
        double next = read_part(dtype, every_pattern, i + 1);
        step = isfinite(next) ? next - value : step;
        float tie = (float)(value + step / 2);
        check_scaled(kernels, dtype, ones, 2, nextafterf(tie, 0));
        check_scaled(kernels, dtype, ones, 2, tie);
        check_scaled(kernels, dtype, ones, 2, nextafterf(tie, INFINITY));
    }

    /* Rounding this NaN as if it were a number would carry into the sign. */
    float full_nan;
    memcpy(&full_nan, &(uint32_t){0x7fffffff}, sizeof full_nan);
    const float extremes[] = {FLT_TRUE_MIN, FLT_MIN, 0x1p16f, FLT_MAX, INFINITY, NAN, full_nan};
    for (size_t i = 0; i < LENGTH(extremes); i++) {
        NAME_CASE("%s: %a to %s", kernels->isa, extremes[i], pyc_dtype_name(dtype));
        check_scaled(kernels, dtype, ones, 2, extremes[i]);
    }
}

static void check_conversions(const pyc_kernels *kernels) {
    check_widening(kernels, PYC_DTYPE_FLOAT16);
    check_widening(kernels, PYC_DTYPE_BFLOAT16);
    check_narrowing(kernels, PYC_DTYPE_FLOAT16);
    check_narrowing(kernels, PYC_DTYPE_BFLOAT16);
}

static void check_reference_against_known_values(void) {
    static const struct {
        pyc_dtype dtype;
        uint16_t bits;
        double value;
    } known[] = {
        {PYC_DTYPE_FLOAT16, 0x3c00, 1},         {PYC_DTYPE_FLOAT16, 0xfbff, -65504},
        {PYC_DTYPE_FLOAT16, 0x0001, 0x1p-24},   {PYC_DTYPE_FLOAT16, 0x7c00, INFINITY},
        {PYC_DTYPE_BFLOAT16, 0x3f80, 1},        {PYC_DTYPE_BFLOAT16, 0xc381, -258},
        {PYC_DTYPE_BFLOAT16, 0x0001, 0x1p-133}, {PYC_DTYPE_BFLOAT16, 0x7f80, INFINITY},
    };
    for (size_t i = 0; i < LENGTH(known); i++) {
        uint16_t bits;
        write_part(known[i].dtype, &bits, 0, known[i].value);
        CHECK_EQUAL(bits, known[i].bits);
        CHECK(read_part(known[i].dtype, &bits, 0) == known[i].value);
    }
}

int main(void) {
    for (size_t i = 0; i < PATTERNS; i++)
        every_pattern[i] = (uint16_t)i;
    check_reference_against_known_values();
    for_each_isa(check_conversions);
}
