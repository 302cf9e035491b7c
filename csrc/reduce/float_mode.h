/* A thread may flush denormals to zero, or round in another direction, as torch.set_flush_denormal
 * and libraries built with -ffast-math make it. Ranks would then compute different bits, so the
 * kernels run in IEEE 754's default mode. */
#ifndef PYC_REDUCE_FLOAT_MODE_H
#define PYC_REDUCE_FLOAT_MODE_H

#include <stdint.h>

#if defined(__x86_64__)
/* MXCSR, without its six sticky exception flags. */
#define PYC_FLOAT_MODE_BITS UINT64_C(0xffc0)
#define PYC_DEFAULT_FLOAT_MODE UINT64_C(0x1f80)

static inline uint64_t pyc_float_mode(void) {
    return __builtin_ia32_stmxcsr();
}

static inline void pyc_set_float_mode(uint64_t mode) {
    __builtin_ia32_ldmxcsr((unsigned)mode);
}
#else
/* FPCR. */
#define PYC_FLOAT_MODE_BITS UINT64_MAX
#define PYC_DEFAULT_FLOAT_MODE UINT64_C(0)

static inline uint64_t pyc_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void pyc_set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#endif

#endif
