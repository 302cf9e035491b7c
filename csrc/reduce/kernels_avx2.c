#include "reduce/kernels.h"

#if defined(__x86_64__)
#define KERNELS pyc_kernels_avx2
#define ISA_NAME "avx2"
#define ISA_TARGET __attribute__((target("avx2,f16c,fma")))
#define VECTOR_BYTES 32
#include "reduce/kernel_vectors.h"

#include <cpuid.h>
#include <immintrin.h>

static bool runs_here(void) {
    /* Older compilers do not know F16C by name. */
    unsigned eax, ebx, ecx, edx;
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

INLINE f32s widen_float16(halves value) {
    return (f32s)_mm256_cvtph_ps((__m128i)value);
}

INLINE halves narrow_float16(f32s value) {
    return (halves)_mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT);
}

INLINE void store_past_cache(void *aligned, lanes value) {
    _mm256_stream_si256(aligned, (__m256i)value);
}

#include "reduce/kernel_template.h"
#endif
