#include "reference.h"

#include "check.h"
#include "noise.h"

#include <math.h>
#include <string.h>

typedef enum { OPAQUE, BOOLEAN, SIGNED, UNSIGNED, FLOATING } number_kind;

static const struct {
    number_kind kind;
    size_t part_bytes, parts;
    int fraction_bits, max_exponent;
} FORMATS[PYC_DTYPE_COUNT] = {
    [PYC_DTYPE_BOOL] = {BOOLEAN, 1, 1, 0, 0},
    [PYC_DTYPE_INT8] = {SIGNED, 1, 1, 0, 0},
    [PYC_DTYPE_INT16] = {SIGNED, 2, 1, 0, 0},
    [PYC_DTYPE_INT32] = {SIGNED, 4, 1, 0, 0},
    [PYC_DTYPE_INT64] = {SIGNED, 8, 1, 0, 0},
    [PYC_DTYPE_UINT8] = {UNSIGNED, 1, 1, 0, 0},
    [PYC_DTYPE_UINT16] = {UNSIGNED, 2, 1, 0, 0},
    [PYC_DTYPE_UINT32] = {UNSIGNED, 4, 1, 0, 0},
    [PYC_DTYPE_UINT64] = {UNSIGNED, 8, 1, 0, 0},
    [PYC_DTYPE_FLOAT16] = {FLOATING, 2, 1, 10, 15},
    [PYC_DTYPE_BFLOAT16] = {FLOATING, 2, 1, 7, 127},
    [PYC_DTYPE_FLOAT32] = {FLOATING, 4, 1, 23, 127},
    [PYC_DTYPE_FLOAT64] = {FLOATING, 8, 1, 52, 1023},
    [PYC_DTYPE_COMPLEX64] = {FLOATING, 4, 2, 23, 127},
    [PYC_DTYPE_COMPLEX128] = {FLOATING, 8, 2, 52, 1023},
    [PYC_DTYPE_BYTES] = {OPAQUE, 1, 1, 0, 0},
};

size_t element_bytes(pyc_dtype dtype) {
    return FORMATS[dtype].part_bytes * FORMATS[dtype].parts;
}

bool is_floating(pyc_dtype dtype) {
    return FORMATS[dtype].kind == FLOATING;
}

bool is_complex(pyc_dtype dtype) {
    return FORMATS[dtype].parts == 2;
}

bool op_is_defined(pyc_op op, pyc_dtype dtype) {
    if (FORMATS[dtype].kind == OPAQUE)
        return false;
    if (op == PYC_OP_AVG || op == PYC_OP_PREMUL_SUM)
        return is_floating(dtype);
    if (op == PYC_OP_MIN || op == PYC_OP_MAX)
        return !is_complex(dtype);
    return op == PYC_OP_SUM || op == PYC_OP_PRODUCT || !is_floating(dtype);
}

/* ---- Encodings ---- */

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a part is the low bytes of a word");

static uint64_t read_bits(pyc_dtype dtype, const void *array, size_t index) {
    uint64_t bits = 0;
    size_t bytes = FORMATS[dtype].part_bytes;
    memcpy(&bits, (const char *)array + index * bytes, bytes);
    return bits;
}

static void write_bits(pyc_dtype dtype, void *array, size_t index, uint64_t bits) {
    size_t bytes = FORMATS[dtype].part_bytes;
    memcpy((char *)array + index * bytes, &bits, bytes);
}

static uint64_t sign_bit(pyc_dtype dtype) {
    return UINT64_C(1) << (8 * FORMATS[dtype].part_bytes - 1);
}

static uint64_t infinity_bits(pyc_dtype dtype) {
    return (uint64_t)(2 * FORMATS[dtype].max_exponent + 1) << FORMATS[dtype].fraction_bits;
}

static double decode(pyc_dtype dtype, uint64_t bits) {
    int fraction_bits = FORMATS[dtype].fraction_bits;
    double sign = bits & sign_bit(dtype) ? -1 : 1;
    uint64_t magnitude = bits & ~sign_bit(dtype);
    if (magnitude >= infinity_bits(dtype))
        return magnitude == infinity_bits(dtype) ? sign * INFINITY : NAN;
    uint64_t binade = magnitude >> fraction_bits ? (magnitude >> fraction_bits) - 1 : 0;
    int exponent = (int)binade + 1 - FORMATS[dtype].max_exponent;
    return sign * ldexp((double)(magnitude - (binade << fraction_bits)), exponent - fraction_bits);
}

static uint64_t encode(pyc_dtype dtype, double value) {
    int fraction_bits = FORMATS[dtype].fraction_bits;
    int min_exponent = 1 - FORMATS[dtype].max_exponent;
    uint64_t sign = signbit(value) ? sign_bit(dtype) : 0;
    if (isnan(value))
        return sign_bit(dtype) - 1;
    int exponent = value == 0 || ilogb(value) < min_exponent ? min_exponent : ilogb(value);
    if (exponent > FORMATS[dtype].max_exponent)
        return sign | infinity_bits(dtype);
    /* Rounding up to a power of two carries into the exponent, and from there into infinity. */
    uint64_t steps = (uint64_t)rint(ldexp(fabs(value), fraction_bits - exponent));
    return sign | (((uint64_t)(exponent - min_exponent) << fraction_bits) + steps);
}

double read_part(pyc_dtype dtype, const void *array, size_t index) {
    return decode(dtype, read_bits(dtype, array, index));
}

void write_part(pyc_dtype dtype, void *array, size_t index, double value) {
    write_bits(dtype, array, index, encode(dtype, value));
}

static uint64_t awkward_bits(pyc_dtype dtype, uint64_t seed) {
    uint64_t choice = noise(seed), bits = noise(choice), sign = sign_bit(dtype);
    if (!is_floating(dtype)) {
        const uint64_t extremes[] = {0, 0, 0, 1, 2, sign - 1, sign, UINT64_MAX};
        return choice % 2 ? bits : extremes[bits % LENGTH(extremes)];
    }
    uint64_t least_normal = UINT64_C(1) << FORMATS[dtype].fraction_bits;
    uint64_t infinity = infinity_bits(dtype), signalling_nan = infinity + 1, quiet_nan = sign - 1;
    const uint64_t specials[] = {
        0, 0, 1, least_normal - 1, least_normal, infinity, quiet_nan, infinity - 1, signalling_nan};
    if (choice % 8 == 0)
        return bits;
    if (choice % 8 <= 2)
        return (bits & sign) | specials[bits % LENGTH(specials)];
    /* Of like size, so that sums round and their order shows. */
    return encode(dtype, ldexp((double)(int64_t)bits, -60));
}

void fill_with_awkward_values(pyc_dtype dtype, void *array, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count * FORMATS[dtype].parts; i++)
        write_bits(dtype, array, i, awkward_bits(dtype, noise(seed) + i));
}

/* ---- Integers ---- */

static uint64_t combine_integers(pyc_dtype dtype, pyc_op op, uint64_t a, uint64_t b) {
    /* Flipping the sign bit puts signed values in the order of unsigned ones. */
    uint64_t flip = FORMATS[dtype].kind == SIGNED ? sign_bit(dtype) : 0;
    switch (op) {
    case PYC_OP_PRODUCT:
        return a * b;
    case PYC_OP_MIN:
        return (a ^ flip) < (b ^ flip) ? a : b;
    case PYC_OP_MAX:
        return (a ^ flip) > (b ^ flip) ? a : b;
    case PYC_OP_BAND:
        return a & b;
    case PYC_OP_BOR:
        return a | b;
    case PYC_OP_BXOR:
        return a ^ b;
    default:
        return a + b;
    }
}

static uint64_t truth_if_bool(pyc_dtype dtype, uint64_t bits) {
    return dtype == PYC_DTYPE_BOOL ? bits != 0 : bits;
}

static uint64_t reduce_integer(pyc_dtype dtype, pyc_op op, const pyc_reduce_args *args,
                               size_t index) {
    uint64_t result = truth_if_bool(dtype, read_bits(dtype, args->sources[0], index));
    for (int32_t i = 1; i < args->source_count; i++) {
        uint64_t next = truth_if_bool(dtype, read_bits(dtype, args->sources[i], index));
        result = truth_if_bool(dtype, combine_integers(dtype, op, result, next));
    }
    return result;
}

/* ---- Floating point ---- */

/* A double has over twice a float's digits, so rounding its result gives float arithmetic. */
static double round_as_computed(pyc_dtype dtype, double value) {
    return FORMATS[dtype].part_bytes == 8 ? value : (float)value;
}

static double round_step(pyc_dtype dtype, const pyc_reduce_args *args, double value) {
    value = round_as_computed(dtype, value);
    return args->round_each_step ? decode(dtype, encode(dtype, value)) : value;
}

static double read_operand(pyc_dtype dtype, const pyc_reduce_args *args, int32_t source,
                           size_t index) {
    double value = read_part(dtype, args->sources[source], index);
    bool is_scaled = source == 0 ? args->scale_first : args->scale_rest;
    return is_scaled ? round_step(dtype, args, value * round_step(dtype, args, args->factor))
                     : value;
}

/* Of two zeros, MIN and MAX give the second. */
static double combine_reals(pyc_op op, double a, double b) {
    if (isnan(a) || isnan(b))
        return NAN;
    switch (op) {
    case PYC_OP_PRODUCT:
        return a * b;
    case PYC_OP_MIN:
        return a < b ? a : b;
    case PYC_OP_MAX:
        return a > b ? a : b;
    default:
        return a + b;
    }
}

static double reduce_real(pyc_dtype dtype, pyc_op op, const pyc_reduce_args *args, size_t index) {
    double result = read_operand(dtype, args, 0, index);
    for (int32_t i = 1; i < args->source_count; i++) {
        double next = read_operand(dtype, args, i, index);
        result = round_step(dtype, args, combine_reals(op, result, next));
    }
    return args->divisor ? round_as_computed(dtype, result / args->divisor) : result;
}

static double multiply_add(pyc_dtype dtype, double a, double b, double addend) {
    return FORMATS[dtype].part_bytes == 8 ? fma(a, b, addend)
                                          : fmaf((float)a, (float)b, (float)addend);
}

static double reduce_complex_product(pyc_dtype dtype, const pyc_reduce_args *args, size_t index) {
    size_t first = index - index % 2;
    double real = read_operand(dtype, args, 0, first);
    double imaginary = read_operand(dtype, args, 0, first + 1);
    for (int32_t i = 1; i < args->source_count; i++) {
        double next_real = read_operand(dtype, args, i, first);
        double next_imaginary = read_operand(dtype, args, i, first + 1);
        double product_real = multiply_add(dtype, real, next_real, -(imaginary * next_imaginary));
        imaginary = multiply_add(dtype, real, next_imaginary, imaginary * next_real);
        real = product_real;
    }
    return index == first ? real : imaginary;
}

void reference_reduce(pyc_dtype dtype, pyc_op op, const pyc_reduce_args *args, void *result) {
    for (size_t i = 0; i < args->count * FORMATS[dtype].parts; i++) {
        if (!is_floating(dtype))
            write_bits(dtype, result, i, reduce_integer(dtype, op, args, i));
        else if (is_complex(dtype) && op == PYC_OP_PRODUCT)
            write_part(dtype, result, i, reduce_complex_product(dtype, args, i));
        else
            write_part(dtype, result, i, reduce_real(dtype, op, args, i));
    }
}

void check_elements(pyc_dtype dtype, const void *actual, const void *expected, size_t count) {
    if (memcmp(actual, expected, count * element_bytes(dtype)) == 0)
        return;
    for (size_t i = 0; i < count * FORMATS[dtype].parts; i++) {
        uint64_t got = read_bits(dtype, actual, i), wanted = read_bits(dtype, expected, i);
        CHECK_THAT(got == wanted || (is_floating(dtype) && isnan(decode(dtype, got)) &&
                                     isnan(decode(dtype, wanted))),
                   "part %zu has the bits %#jx, not %#jx", i, (uintmax_t)got, (uintmax_t)wanted);
    }
}
