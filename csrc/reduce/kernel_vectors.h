/* The vector types of one instruction set. Its file first defines VECTOR_BYTES and ISA_TARGET. */
#include "reduce/kernels.h"

#include <string.h>

/* Dtype and op are constants wherever these functions are used, so their switches fold away. */
#define INLINE static inline __attribute__((always_inline)) ISA_TARGET

#define VECTOR_OF(type) type __attribute__((vector_size(VECTOR_BYTES)))
typedef VECTOR_OF(int8_t) i8s;
typedef VECTOR_OF(int16_t) i16s;
typedef VECTOR_OF(int32_t) i32s;
typedef VECTOR_OF(int64_t) i64s;
typedef VECTOR_OF(uint8_t) u8s;
typedef VECTOR_OF(uint16_t) u16s;
typedef VECTOR_OF(uint32_t) u32s;
typedef VECTOR_OF(uint64_t) u64s;
typedef VECTOR_OF(float) f32s;
typedef VECTOR_OF(double) f64s;

/* A vector of whichever dtype is being reduced. */
typedef u32s lanes;
/* As many half-type elements as f32s has floats. */
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));

/* `mask` is the result of a vector comparison. */
INLINE lanes choose(lanes mask, lanes if_set, lanes if_clear) {
    return (mask & if_set) | (~mask & if_clear);
}
