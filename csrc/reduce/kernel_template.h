/* The one kernel template. The file of an instruction set includes kernel_vectors.h, defines
 * runs_here, widen_float16, narrow_float16, store_past_cache, KERNELS and ISA_NAME, and then
 * includes this. */
#include "base/tuning.h"

#include <math.h>

INLINE f32s widen_bfloat16(halves value) {
    return (f32s)(__builtin_convertvector(value, u32s) << 16);
}

/* Into the upper half of each lane. */
INLINE u32s round_to_bfloat16(f32s value) {
    u32s bits = (u32s)value;
    u32s nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    u32s quiet_nan = bits | 0x400000;
    return choose((lanes)(value != value), quiet_nan, nearest_even);
}

INLINE halves narrow_bfloat16(f32s value) {
    return __builtin_convertvector(round_to_bfloat16(value) >> 16, halves);
}

INLINE lanes widen(pyc_dtype dtype, halves value) {
    return (lanes)(dtype == PYC_DTYPE_FLOAT16 ? widen_float16(value) : widen_bfloat16(value));
}

INLINE halves narrow(pyc_dtype dtype, lanes value) {
    return dtype == PYC_DTYPE_FLOAT16 ? narrow_float16((f32s)value) : narrow_bfloat16((f32s)value);
}

/* How much of an array fills one vector. */
INLINE size_t stride_bytes(pyc_dtype dtype) {
    return pyc_dtype_is_half(dtype) ? sizeof(halves) : sizeof(lanes);
}

/* Fewer bytes than a stride are padded with zeros, so the tail runs the same code as the body. */
INLINE lanes load(pyc_dtype dtype, const void *array, size_t offset, size_t bytes) {
    if (pyc_dtype_is_half(dtype)) {
        halves value = {0};
        memcpy(&value, (const char *)array + offset, bytes);
        return widen(dtype, value);
    }
    lanes value = {0};
    memcpy(&value, (const char *)array + offset, bytes);
    /* NumPy takes any nonzero byte for true. */
    return dtype == PYC_DTYPE_BOOL ? (lanes)((u8s)value != 0) & 0x01010101 : value;
}

INLINE void store(pyc_dtype dtype, void *array, size_t offset, size_t bytes, lanes value) {
    if (pyc_dtype_is_half(dtype)) {
        halves narrowed = narrow(dtype, value);
        memcpy((char *)array + offset, &narrowed, bytes);
    } else {
        memcpy((char *)array + offset, &value, bytes);
    }
}

/* Integers add and multiply as unsigned, which wraps as NumPy does. A NaN in `a` is chosen by the
 * test for it, and one in `b` because the comparison fails. */
#define COMBINE(name, compared, computed)                                                          \
    INLINE lanes name(pyc_op op, lanes a, lanes b) {                                               \
        compared left = (compared)a, right = (compared)b, left_again = left;                       \
        switch (op) {                                                                              \
        case PYC_OP_PRODUCT:                                                                       \
            return (lanes)((computed)a * (computed)b);                                             \
        case PYC_OP_MIN:                                                                           \
            return choose((lanes)((left < right) | (left != left_again)), a, b);                   \
        case PYC_OP_MAX:                                                                           \
            return choose((lanes)((left > right) | (left != left_again)), a, b);                   \
        case PYC_OP_BAND:                                                                          \
            return a & b;                                                                          \
        case PYC_OP_BOR:                                                                           \
            return a | b;                                                                          \
        case PYC_OP_BXOR:                                                                          \
            return a ^ b;                                                                          \
        default:                                                                                   \
            return (lanes)((computed)a + (computed)b);                                             \
        }                                                                                          \
    }
COMBINE(combine_int8, i8s, u8s)
COMBINE(combine_int16, i16s, u16s)
COMBINE(combine_int32, i32s, u32s)
COMBINE(combine_int64, i64s, u64s)
COMBINE(combine_uint8, u8s, u8s)
COMBINE(combine_uint16, u16s, u16s)
COMBINE(combine_uint32, u32s, u32s)
COMBINE(combine_uint64, u64s, u64s)
COMBINE(combine_float32, f32s, f32s)
COMBINE(combine_float64, f64s, f64s)

/* Fused as in NumPy's vector loop. Saying so keeps the bits equal on CPUs without the instruction.
 */
#define MULTIPLY_COMPLEX(name, parts, fused_multiply_add)                                          \
    INLINE lanes name(lanes a, lanes b) {                                                          \
        parts x = (parts)a, y = (parts)b, product = {0};                                           \
        for (size_t i = 0; i < sizeof x / sizeof x[0]; i += 2) {                                   \
            product[i] = fused_multiply_add(x[i], y[i], -(x[i + 1] * y[i + 1]));                   \
            product[i + 1] = fused_multiply_add(x[i], y[i + 1], x[i + 1] * y[i]);                  \
        }                                                                                          \
        return (lanes)product;                                                                     \
    }
MULTIPLY_COMPLEX(multiply_complex64, f32s, fmaf)
MULTIPLY_COMPLEX(multiply_complex128, f64s, fma)

INLINE lanes combine(pyc_dtype dtype, pyc_op op, lanes a, lanes b) {
    switch (dtype) {
    case PYC_DTYPE_BOOL:
        if (op == PYC_OP_BXOR)
            return a ^ b;
        return op == PYC_OP_SUM || op == PYC_OP_MAX || op == PYC_OP_BOR ? a | b : a & b;
    case PYC_DTYPE_INT8:
        return combine_int8(op, a, b);
    case PYC_DTYPE_INT16:
        return combine_int16(op, a, b);
    case PYC_DTYPE_INT32:
        return combine_int32(op, a, b);
    case PYC_DTYPE_INT64:
        return combine_int64(op, a, b);
    case PYC_DTYPE_UINT8:
        return combine_uint8(op, a, b);
    case PYC_DTYPE_UINT16:
        return combine_uint16(op, a, b);
    case PYC_DTYPE_UINT32:
        return combine_uint32(op, a, b);
    case PYC_DTYPE_UINT64:
        return combine_uint64(op, a, b);
    case PYC_DTYPE_FLOAT64:
        return combine_float64(op, a, b);
    case PYC_DTYPE_COMPLEX64:
        return op == PYC_OP_PRODUCT ? multiply_complex64(a, b) : combine_float32(op, a, b);
    case PYC_DTYPE_COMPLEX128:
        return op == PYC_OP_PRODUCT ? multiply_complex128(a, b) : combine_float64(op, a, b);
    default:
        return combine_float32(op, a, b);
    }
}

INLINE bool has_double_lanes(pyc_dtype dtype) {
    return dtype == PYC_DTYPE_FLOAT64 || dtype == PYC_DTYPE_COMPLEX128;
}

INLINE lanes settle(pyc_dtype dtype, const pyc_reduce_args *args, lanes value) {
    bool rounds = pyc_dtype_is_half(dtype) && args->round_each_step;
    return rounds ? widen(dtype, narrow(dtype, value)) : value;
}

INLINE lanes scale(pyc_dtype dtype, const pyc_reduce_args *args, lanes value) {
    if (has_double_lanes(dtype))
        return (lanes)((f64s)value * args->factor);
    f32s factor = (f32s)settle(dtype, args, (lanes)(((f32s){0} + 1) * (float)args->factor));
    return settle(dtype, args, (lanes)((f32s)value * factor));
}

INLINE lanes divide(pyc_dtype dtype, lanes value, int32_t divisor) {
    if (has_double_lanes(dtype))
        return (lanes)((f64s)value / (double)divisor);
    return (lanes)((f32s)value / (float)divisor);
}

INLINE lanes reduce_sources(pyc_dtype dtype, pyc_op op, const pyc_reduce_args *args, size_t offset,
                            size_t bytes) {
    bool may_scale = op == PYC_OP_SUM;
    lanes result = load(dtype, args->sources[0], offset, bytes);
    if (may_scale && args->scale_first)
        result = scale(dtype, args, result);
    for (int32_t i = 1; i < args->source_count; i++) {
        lanes next = load(dtype, args->sources[i], offset, bytes);
        if (may_scale && args->scale_rest)
            next = scale(dtype, args, next);
        result = settle(dtype, args, combine(dtype, op, result, next));
    }
    if (may_scale && args->divisor)
        result = divide(dtype, result, args->divisor);
    return result;
}

INLINE void reduce_vector(pyc_dtype dtype, pyc_op op, const pyc_reduce_args *args, size_t offset,
                          size_t bytes) {
    lanes result = reduce_sources(dtype, op, args, offset, bytes);
    for (int32_t i = 0; i < args->target_count; i++)
        store(dtype, args->targets[i], offset, bytes, result);
}

INLINE void convert_vector(pyc_dtype from, pyc_dtype to, pyc_op op, const pyc_reduce_args *args,
                           size_t first, size_t count) {
    size_t read = pyc_dtype_bytes(from), written = pyc_dtype_bytes(to);
    lanes result = reduce_sources(from, op, args, first * read, count * read);
    for (int32_t i = 0; i < args->target_count; i++)
        store(to, args->targets[i], first * written, count * written, result);
}

/* One of the two dtypes is a half type, and the other float32. */
INLINE void reduce_and_convert(pyc_dtype from, pyc_dtype to, pyc_op op,
                               const pyc_reduce_args *args) {
    size_t step = sizeof(lanes) / sizeof(float), first = 0;
    for (; first + step <= args->count; first += step)
        convert_vector(from, to, op, args, first, step);
    if (first < args->count)
        convert_vector(from, to, op, args, first, (args->count - first) % step);
}

INLINE u32s reduce_upper_halves(pyc_op op, const pyc_reduce_args *pair, u32s left, u32s right) {
    lanes result = combine(PYC_DTYPE_BFLOAT16, op, (lanes)left, (lanes)right);
    if (op == PYC_OP_SUM && pair->divisor)
        result = divide(PYC_DTYPE_BFLOAT16, result, pair->divisor);
    return round_to_bfloat16((f32s)result);
}

/* A whole vector of them, the even and the odd ones apart, so that none changes its lane. */
INLINE void reduce_bfloat16_pair(pyc_op op, const pyc_reduce_args *pair, size_t offset) {
    const uint32_t upper = 0xffff0000;
    u32s left = (u32s)load(PYC_DTYPE_UINT32, pair->sources[0], offset, sizeof(lanes));
    u32s right = (u32s)load(PYC_DTYPE_UINT32, pair->sources[1], offset, sizeof(lanes));
    u32s result = reduce_upper_halves(op, pair, left << 16, right << 16) >> 16 |
                  (reduce_upper_halves(op, pair, left & upper, right & upper) & upper);
    for (int32_t i = 0; i < pair->target_count; i++)
        store(PYC_DTYPE_UINT32, pair->targets[i], offset, sizeof(lanes), (lanes)result);
}

/* The commonest shape gets a loop with its pointers in registers. A lone target is stored twice,
 * which costs less than a second copy of every kernel. Returns the bytes that it has done. */
INLINE size_t reduce_pair(pyc_dtype dtype, pyc_op op, const pyc_reduce_args *args, size_t bytes) {
    const void *sources[] = {args->sources[0], args->sources[1]};
    void *targets[] = {args->targets[0], args->targets[args->target_count - 1]};
    pyc_reduce_args pair = {.sources = sources,
                            .targets = targets,
                            .source_count = 2,
                            .target_count = 2,
                            .divisor = args->divisor};
    /* Never beyond the end, where the lines are another rank's to write. */
    const char *distant = args->sources[args->second_is_distant];
    for (size_t at = 0; at < PYC_MIN(PYC_PREFETCH_BYTES, bytes); at += PYC_CACHE_LINE_BYTES)
        __builtin_prefetch(distant + at);
    size_t step = dtype == PYC_DTYPE_BFLOAT16 ? sizeof(lanes) : stride_bytes(dtype), offset = 0;
    for (; offset + step <= bytes; offset += step) {
        if (offset + PYC_PREFETCH_BYTES < bytes)
            __builtin_prefetch(distant + offset + PYC_PREFETCH_BYTES);
        if (dtype == PYC_DTYPE_BFLOAT16)
            reduce_bfloat16_pair(op, &pair, offset);
        else
            reduce_vector(dtype, op, &pair, offset, step);
    }
    return offset;
}

INLINE void reduce_all(pyc_dtype dtype, pyc_op op, const pyc_reduce_args *given) {
    /* A copy, so that the compiler knows that no store can change it. */
    const pyc_reduce_args args = *given;
    if (pyc_dtype_is_half(dtype) && (args.sources_are_wide || args.targets_are_wide)) {
        if (args.sources_are_wide)
            reduce_and_convert(PYC_DTYPE_FLOAT32, dtype, op, &args);
        else
            reduce_and_convert(dtype, PYC_DTYPE_FLOAT32, op, &args);
        return;
    }
    size_t bytes = args.count * pyc_dtype_bytes(dtype), offset = 0;
    bool is_plain = !args.scale_first && !args.scale_rest && !args.round_each_step;
    if (is_plain && args.source_count == 2 && args.target_count <= 2)
        offset = reduce_pair(dtype, op, &args, bytes);
    for (; offset + stride_bytes(dtype) <= bytes; offset += stride_bytes(dtype))
        reduce_vector(dtype, op, &args, offset, stride_bytes(dtype));
    if (offset < bytes)
        reduce_vector(dtype, op, &args, offset, bytes - offset);
}

static ISA_TARGET void copy(void *target, const void *source, size_t bytes) {
    size_t offset = 0;
    for (; offset + sizeof(lanes) <= bytes; offset += sizeof(lanes)) {
        lanes value;
        memcpy(&value, (const char *)source + offset, sizeof value);
        __asm__("" : "+r"(source)); /* or the compiler turns the loop back into memcpy */
        memcpy((char *)target + offset, &value, sizeof value);
    }
    if (offset < bytes)
        memcpy((char *)target + offset, (const char *)source + offset, bytes - offset);
}

static ISA_TARGET void copy_non_temporal(void *target, const void *source, size_t bytes) {
    size_t offset = PYC_MIN(-(uintptr_t)target % PYC_CACHE_LINE_BYTES, bytes);
    copy(target, source, offset);
    for (; offset + sizeof(lanes) <= bytes; offset += sizeof(lanes))
        store_past_cache((char *)target + offset,
                         load(PYC_DTYPE_UINT32, source, offset, sizeof(lanes)));
    copy((char *)target + offset, (const char *)source + offset, bytes - offset);
}

#define DEFINE_KERNEL(op, dtype)                                                                   \
    static ISA_TARGET void reduce_##dtype##_##op(const pyc_reduce_args *args) {                    \
        reduce_all(PYC_DTYPE_##dtype, PYC_OP_##op, args);                                          \
    }
#define DEFINE_KERNELS(dtype, name, bytes, family) PYC_##family##_KERNELS(DEFINE_KERNEL, dtype)
PYC_DTYPES(DEFINE_KERNELS)

#define LIST_KERNEL(op, dtype) [PYC_DTYPE_##dtype][PYC_OP_##op] = reduce_##dtype##_##op,
#define LIST_KERNELS(dtype, name, bytes, family) PYC_##family##_KERNELS(LIST_KERNEL, dtype)
const pyc_kernels KERNELS = {
    .isa = ISA_NAME,
    .runs_here = runs_here,
    .copy = copy,
    .copy_non_temporal = copy_non_temporal,
    .reduce = {PYC_DTYPES(LIST_KERNELS)},
};
