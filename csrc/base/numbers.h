#ifndef PYC_BASE_NUMBERS_H
#define PYC_BASE_NUMBERS_H

#include <stdint.h>

#define PYC_KIB UINT64_C(1024)
#define PYC_MIB (1024 * PYC_KIB)

#define PYC_CACHE_LINE_BYTES 64
/* Prefetchers fetch lines in pairs, so words with different writers stay this far apart. */
#define PYC_APART_BYTES 128

#define PYC_MIN(a, b) ((a) < (b) ? (a) : (b))
#define PYC_MAX(a, b) ((a) > (b) ? (a) : (b))
#define PYC_LENGTH(array) (sizeof(array) / sizeof *(array))

static inline uint64_t pyc_divide_up(uint64_t value, uint64_t divisor) {
    return (value + divisor - 1) / divisor;
}

static inline uint64_t pyc_round_up(uint64_t value, uint64_t multiple) {
    return pyc_divide_up(value, multiple) * multiple;
}

#endif
