#ifndef TESTS_EACH_ISA_H
#define TESTS_EACH_ISA_H

#include "check.h"
#include "reduce/kernels.h"

static inline void for_each_isa(void (*test)(const pyc_kernels *kernels)) {
    const pyc_kernels *first_run = NULL;
    for (const pyc_kernels *const *each = pyc_all_kernels; *each; each++) {
        if (!(*each)->runs_here()) {
            printf("%s: not on this CPU\n", (*each)->isa);
            continue;
        }
        test(*each);
        printf("%s: ran\n", (*each)->isa);
        first_run = first_run ? first_run : *each;
    }
    CHECK(first_run == pyc_best_kernels);
}

#endif
