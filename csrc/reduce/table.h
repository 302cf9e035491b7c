/* The one table of dtypes and ops. Names, sizes, what is allowed and all kernels come from it. */
#ifndef PYC_REDUCE_TABLE_H
#define PYC_REDUCE_TABLE_H

#include "include/pyc10d.h"

/* X(dtype, name, bytes, family) */
#define PYC_DTYPES(X)                                                                              \
    X(BOOL, "bool", 1, INTEGER)                                                                    \
    X(INT8, "int8", 1, INTEGER)                                                                    \
    X(INT16, "int16", 2, INTEGER)                                                                  \
    X(INT32, "int32", 4, INTEGER)                                                                  \
    X(INT64, "int64", 8, INTEGER)                                                                  \
    X(UINT8, "uint8", 1, INTEGER)                                                                  \
    X(UINT16, "uint16", 2, INTEGER)                                                                \
    X(UINT32, "uint32", 4, INTEGER)                                                                \
    X(UINT64, "uint64", 8, INTEGER)                                                                \
    X(FLOAT16, "float16", 2, REAL)                                                                 \
    X(BFLOAT16, "bfloat16", 2, REAL)                                                               \
    X(FLOAT32, "float32", 4, REAL)                                                                 \
    X(FLOAT64, "float64", 8, REAL)                                                                 \
    X(COMPLEX64, "complex64", 8, COMPLEX)                                                          \
    X(COMPLEX128, "complex128", 16, COMPLEX)                                                       \
    X(BYTES, "bytes", 1, OPAQUE)

/* X(op, dtype) for each op that has a kernel of its own in the family. */
#define PYC_OPAQUE_KERNELS(X, dtype)
#define PYC_COMPLEX_KERNELS(X, dtype) X(SUM, dtype) X(PRODUCT, dtype)
#define PYC_REAL_KERNELS(X, dtype) PYC_COMPLEX_KERNELS(X, dtype) X(MIN, dtype) X(MAX, dtype)
#define PYC_INTEGER_KERNELS(X, dtype)                                                              \
    PYC_REAL_KERNELS(X, dtype) X(BAND, dtype) X(BOR, dtype) X(BXOR, dtype)

/* X(op, the op whose kernel it runs, whether it also scales, which integers cannot) */
#define PYC_OPS(X)                                                                                 \
    X(SUM, SUM, false)                                                                             \
    X(AVG, SUM, true)                                                                              \
    X(PRODUCT, PRODUCT, false)                                                                     \
    X(MIN, MIN, false)                                                                             \
    X(MAX, MAX, false)                                                                             \
    X(BAND, BAND, false)                                                                           \
    X(BOR, BOR, false)                                                                             \
    X(BXOR, BXOR, false)                                                                           \
    X(PREMUL_SUM, SUM, true)

static inline size_t pyc_dtype_bytes(pyc_dtype dtype) {
#define PYC_ROW(dtype, name, bytes, family) [PYC_DTYPE_##dtype] = bytes,
    static const uint8_t sizes[] = {PYC_DTYPES(PYC_ROW)};
#undef PYC_ROW
    return sizes[dtype];
}

/* Half types are computed in float32. */
static inline bool pyc_dtype_is_half(pyc_dtype dtype) {
    return dtype == PYC_DTYPE_FLOAT16 || dtype == PYC_DTYPE_BFLOAT16;
}

static inline pyc_op pyc_op_kernel(pyc_op op) {
#define PYC_ROW(op, kernel, scales) [PYC_OP_##op] = PYC_OP_##kernel,
    static const uint8_t kernels[] = {PYC_OPS(PYC_ROW)};
#undef PYC_ROW
    return (pyc_op)kernels[op];
}

#endif
