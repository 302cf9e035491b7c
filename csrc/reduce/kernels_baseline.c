/* Whatever the compiler assumes of every CPU, with float16 converted by arithmetic on its bits. */
#define KERNELS pyc_kernels_baseline
#define ISA_NAME "baseline"
#define ISA_TARGET
#define VECTOR_BYTES 16
#include "reduce/kernel_vectors.h"

enum { EXTRA_MANTISSA_BITS = 23 - 10, EXTRA_BIAS = (127 - 15) << 23, FLOAT_INFINITY = 0x7f800000 };

static bool runs_here(void) {
    return true;
}

INLINE f32s widen_float16(halves value) {
    u32s bits = __builtin_convertvector(value, u32s), magnitude = bits & 0x7fff;
    u32s normal = (magnitude << EXTRA_MANTISSA_BITS) + EXTRA_BIAS;
    u32s subnormal = (u32s)(__builtin_convertvector((i32s)magnitude, f32s) * 0x1p-24f);
    u32s widened = choose((lanes)(magnitude < 0x400), subnormal, normal);
    widened |= (lanes)(magnitude >= 0x7c00) & FLOAT_INFINITY;
    return (f32s)(widened | (bits & 0x8000) << 16);
}

INLINE halves narrow_float16(f32s value) {
    u32s bits = (u32s)value, magnitude = bits & 0x7fffffff;
    u32s odd = magnitude >> EXTRA_MANTISSA_BITS & 1;
    u32s normal = (magnitude - EXTRA_BIAS + 0xfff + odd) >> EXTRA_MANTISSA_BITS;
    /* Floats just above 0.5 are as far apart as float16's subnormals, so the addition rounds. */
    u32s subnormal = (u32s)((f32s)magnitude + 0.5f) & 0x7ff;
    u32s nan = 0x7e00 | (magnitude >> EXTRA_MANTISSA_BITS & 0x3ff);
    u32s narrowed = choose((lanes)((f32s)magnitude < 0x1p-14f), subnormal, normal);
    narrowed = choose((lanes)((f32s)magnitude >= 0x1p16f), (u32s){0} + 0x7c00, narrowed);
    narrowed = choose((lanes)(magnitude > FLOAT_INFINITY), nan, narrowed);
    return __builtin_convertvector(narrowed | (bits >> 16 & 0x8000), halves);
}

INLINE void store_past_cache(void *aligned, lanes value) {
    memcpy(aligned, &value, sizeof value);
}

#include "reduce/kernel_template.h"
