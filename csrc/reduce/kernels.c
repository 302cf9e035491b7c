#include "reduce/kernels.h"

extern const pyc_kernels pyc_kernels_avx512, pyc_kernels_avx2, pyc_kernels_neon,
    pyc_kernels_baseline;

const pyc_kernels *const pyc_all_kernels[] = {
#if defined(__x86_64__)
    &pyc_kernels_avx512,
    &pyc_kernels_avx2,
#elif defined(__aarch64__)
    &pyc_kernels_neon,
#endif
    &pyc_kernels_baseline,
    NULL,
};

const pyc_kernels *pyc_best_kernels = &pyc_kernels_baseline;

__attribute__((constructor)) static void choose_kernels(void) {
#if defined(__x86_64__)
    __builtin_cpu_init();
#endif
    const pyc_kernels *const *candidate = pyc_all_kernels;
    while (!(*candidate)->runs_here())
        candidate++;
    pyc_best_kernels = *candidate;
}

const char *pyc_isa_name(void) {
    return pyc_best_kernels->isa;
}
