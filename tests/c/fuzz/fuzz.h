/* What the fuzz targets share. An input is a script, mostly of damage to well-formed traffic, so
 * that short inputs get past the first check. Past its end it reads as zeros. */
#ifndef TESTS_FUZZ_FUZZ_H
#define TESTS_FUZZ_FUZZ_H

#include "offline_group.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

typedef struct {
    const uint8_t *next;
    size_t left;
} script;

static inline uint8_t take_byte(script *input) {
    if (!input->left)
        return 0;
    input->left--;
    return *input->next++;
}

/* Overwrites up to 31 runs of bytes, and half the time none. */
static inline void damage(script *input, void *memory, size_t bytes) {
    uint8_t choice = take_byte(input);
    for (int runs = choice % 2 ? choice / 8 >> choice / 2 % 4 : 0; runs; runs--) {
        size_t place = take_byte(input);
        place = (place + 256 * (size_t)take_byte(input)) % bytes;
        for (size_t end = place + 1 + take_byte(input) % 8; place < PYC_MIN(end, bytes); place++)
            ((uint8_t *)memory)[place] = take_byte(input);
    }
}

/* Whatever a peer sent, the layers above can show the error. */
static inline void check_error_is_sound(const pyc_error *error) {
    CHECK(error->status >= PYC_ERROR_STATE && error->status <= PYC_ERROR_SYSTEM);
    CHECK(error->rank_count >= 0 && error->rank_count <= PYC_ERROR_MAX_RANKS);
    CHECK(memchr(error->message, 0, sizeof error->message));
}

#endif
