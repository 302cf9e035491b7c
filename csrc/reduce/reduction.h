/* How one call combines elements: its kernel, and when it scales and rounds. */
#ifndef PYC_REDUCE_REDUCTION_H
#define PYC_REDUCE_REDUCTION_H

#include "reduce/float_mode.h"
#include "reduce/kernels.h"

typedef struct {
    pyc_reduce_kernel *kernel;
    bool scales_inputs, round_each_step;
    double factor;
    int32_t divisor;
} pyc_reduction;

/* Where a reduction stands in the whole reduction. A fresh source is one rank's input, untouched.
 */
typedef struct {
    bool first_is_fresh, rest_are_fresh;
    bool is_final; /* the result holds every rank's input */
} pyc_reduce_stage;

#define PYC_WHOLE_REDUCTION ((pyc_reduce_stage){true, true, true})

/* `stores_partials` says that some reduction of the algorithm is not final. */
static inline pyc_reduction pyc_reduction_for(const pyc_call *call, int32_t ranks,
                                              bool stores_partials) {
    pyc_reduction reduction = {
        .kernel = pyc_best_kernels->reduce[call->dtype][pyc_op_kernel(call->op)],
        .scales_inputs = call->op == PYC_OP_PREMUL_SUM,
        .round_each_step = call->algorithm == PYC_ALGORITHM_ORDERED,
        .factor = call->factor,
    };
    if (call->op == PYC_OP_AVG && stores_partials && pyc_dtype_is_half(call->dtype)) {
        /* A partial sum could overflow where the average does not. */
        reduction.scales_inputs = true;
        reduction.factor = 1.0 / ranks;
    } else if (call->op == PYC_OP_AVG) {
        reduction.divisor = ranks;
    }
    return reduction;
}

/* The caller has filled in the reduction's sources, targets and counts. */
static inline void pyc_reduce(const pyc_reduction *reduction, pyc_reduce_stage stage,
                              pyc_reduce_args *args) {
    args->scale_first = reduction->scales_inputs && stage.first_is_fresh;
    args->scale_rest = reduction->scales_inputs && stage.rest_are_fresh;
    args->round_each_step = reduction->round_each_step;
    args->factor = reduction->factor;
    args->divisor = stage.is_final ? reduction->divisor : 0;
    uint64_t mode = pyc_float_mode();
    bool is_default = (mode & PYC_FLOAT_MODE_BITS) == PYC_DEFAULT_FLOAT_MODE;
    if (!is_default)
        pyc_set_float_mode(PYC_DEFAULT_FLOAT_MODE);
    reduction->kernel(args);
    if (!is_default)
        pyc_set_float_mode(mode);
}

#endif
