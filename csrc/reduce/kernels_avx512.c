#include "reduce/kernels.h"

#if defined(__x86_64__)
#define KERNELS pyc_kernels_avx512
#define ISA_NAME "avx512"
#define ISA_TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#define VECTOR_BYTES 64
#include "reduce/kernel_vectors.h"

#include <immintrin.h>

static bool runs_here(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

INLINE f32s widen_float16(halves value) {
    return (f32s)_mm512_cvtph_ps((__m256i)value);
}

INLINE halves narrow_float16(f32s value) {
    return (halves)_mm512_maskz_cvtps_ph(0xffff, (__m512)value, _MM_FROUND_TO_NEAREST_INT);
}

INLINE void store_past_cache(void *aligned, lanes value) {
    _mm512_stream_si512(aligned, (__m512i)value);
}

#include "reduce/kernel_template.h"
#endif
