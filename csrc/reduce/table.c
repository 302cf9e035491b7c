#include "reduce/table.h"

typedef enum { INTEGER, REAL, COMPLEX, OPAQUE } dtype_family;

#define KERNEL_BIT(op, dtype) | 1u << PYC_OP_##op
#define DTYPE_ROW(dtype, name, bytes, family)                                                      \
    [PYC_DTYPE_##dtype] = {name, family, 0 PYC_##family##_KERNELS(KERNEL_BIT, dtype)},
static const struct {
    const char *name;
    dtype_family family;
    unsigned kernel_bits;
} DTYPES[PYC_DTYPE_COUNT] = {PYC_DTYPES(DTYPE_ROW)};

#define OP_ROW(op, kernel, scales) [PYC_OP_##op] = {#op, scales},
static const struct {
    const char *name;
    bool scales;
} OPS[PYC_OP_COUNT] = {PYC_OPS(OP_ROW)};

const char *pyc_dtype_name(pyc_dtype dtype) {
    return (unsigned)dtype < PYC_DTYPE_COUNT ? DTYPES[dtype].name : "unknown";
}

const char *pyc_op_name(pyc_op op) {
    return (unsigned)op < PYC_OP_COUNT ? OPS[op].name : "unknown";
}

bool pyc_op_supports(pyc_op op, pyc_dtype dtype) {
    if ((unsigned)op >= PYC_OP_COUNT || (unsigned)dtype >= PYC_DTYPE_COUNT)
        return false;
    bool has_kernel = DTYPES[dtype].kernel_bits >> pyc_op_kernel(op) & 1;
    return has_kernel && !(OPS[op].scales && DTYPES[dtype].family == INTEGER);
}
