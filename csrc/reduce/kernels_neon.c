#include "reduce/kernels.h"

#if defined(__aarch64__)
#define KERNELS pyc_kernels_neon
#define ISA_NAME "neon"
#define ISA_TARGET
#define VECTOR_BYTES 16
#include "reduce/kernel_vectors.h"

#include <arm_neon.h>

/* Linux's ABI for aarch64 requires NEON. */
static bool runs_here(void) {
    return true;
}

INLINE f32s widen_float16(halves value) {
    return (f32s)vcvt_f32_f16((float16x4_t)value);
}

INLINE halves narrow_float16(f32s value) {
    return (halves)vcvt_f16_f32((float32x4_t)value);
}

INLINE void store_past_cache(void *aligned, lanes value) {
    /* Arm's cores notice a stream of whole lines by themselves. */
    memcpy(aligned, &value, sizeof value);
}

#include "reduce/kernel_template.h"
#endif
