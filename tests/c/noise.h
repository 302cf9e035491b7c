/* Test data that any process can derive from a number. */
#ifndef TESTS_NOISE_H
#define TESTS_NOISE_H

#include <stddef.h>
#include <stdint.h>

static inline uint64_t noise(uint64_t seed) {
    uint64_t bits = (seed + 1) * UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return bits ^ bits >> 32;
}

static inline void fill_with_noise(void *memory, size_t bytes, uint64_t seed) {
    for (size_t i = 0; i < bytes; i++)
        ((uint8_t *)memory)[i] = (uint8_t)noise(seed + i);
}

#endif
