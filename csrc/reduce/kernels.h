/* The kernels of each instruction set, and the choice among them. All give the same bits. */
#ifndef PYC_REDUCE_KERNELS_H
#define PYC_REDUCE_KERNELS_H

#include "reduce/table.h"

/* Combines the sources from left to right and stores the result in every target. A target may be
 * one of the sources, but may not overlap one in any other way. No alignment is needed. */
typedef struct {
    const void *const *sources;
    void *const *targets;
    int32_t source_count, target_count;
    uint64_t count;
    bool
        second_is_distant; /* a hint: of two sources that one, not the first, is in another cache */
    /* The rest is for floating-point dtypes. */
    bool scale_first, scale_rest; /* which sources are multiplied by `factor` as they are read */
    bool round_each_step;         /* half types are rounded after each operation, as NumPy does */
    /* For half types, at most one: those arrays are partial results in float32. */
    bool sources_are_wide, targets_are_wide;
    double factor;
    int32_t divisor; /* of the result, unless it is 0 */
} pyc_reduce_args;

typedef void pyc_reduce_kernel(const pyc_reduce_args *args);

typedef struct {
    const char *isa;
    bool (*runs_here)(void);
    /* Like memcpy, whose speed between shared and private memory depends on their alignments. */
    void (*copy)(void *target, const void *source, size_t bytes);
    /* Its stores are not ordered; see pyc_copy_non_temporal. */
    void (*copy_non_temporal)(void *target, const void *source, size_t bytes);
    pyc_reduce_kernel *reduce[PYC_DTYPE_COUNT][PYC_OP_COUNT];
} pyc_kernels;

/* Those built for this architecture, the fastest first; ends with NULL. */
extern const pyc_kernels *const pyc_all_kernels[];
/* The fastest that this CPU runs. Set when the library is loaded. */
extern const pyc_kernels *pyc_best_kernels;

#endif
