/* The copy kernel, and the copies built on it, do what memcpy does, at every length and alignment.
 */
#include "each_isa.h"
#include "noise.h"
#include "reduce/copy.h"

#include <string.h>

enum { WIDEST_VECTOR_BYTES = 64, GUARD_BYTES = 64 };

static void check_length(const pyc_kernels *kernels, size_t bytes) {
    size_t source_bytes = WIDEST_VECTOR_BYTES + bytes;
    size_t target_bytes = GUARD_BYTES + source_bytes + GUARD_BYTES;
    char *source = malloc(source_bytes);
    char *actual = malloc(target_bytes), *expected = malloc(target_bytes);
    CHECK(source && actual && expected);
    fill_with_noise(source, source_bytes, bytes);
    for (size_t shift = 0; shift <= WIDEST_VECTOR_BYTES; shift++) {
        size_t start = GUARD_BYTES + (shift + bytes) % WIDEST_VECTOR_BYTES;
        NAME_CASE("%s: %zu bytes from offset %zu to %zu", kernels->isa, bytes, shift, start);
        memset(actual, 0xa5, target_bytes);
        memset(expected, 0xa5, target_bytes);
        kernels->copy(actual + start, source + shift, bytes);
        memcpy(expected + start, source + shift, bytes);
        CHECK(memcmp(actual, expected, target_bytes) == 0);
    }
    free(source);
    free(actual);
    free(expected);
}

static void check_copy(const pyc_kernels *kernels) {
    for (size_t bytes = 0; bytes <= 5 * WIDEST_VECTOR_BYTES; bytes++)
        check_length(kernels, bytes);
    check_length(kernels, 4096);
    check_length(kernels, 300007);
}

static void check_both_copies(const pyc_kernels *kernels) {
    check_copy(kernels);
    check_copy(&(pyc_kernels){.isa = kernels->isa, .copy = kernels->copy_non_temporal});
}

int main(void) {
    for_each_isa(check_both_copies);
    check_copy(&(pyc_kernels){.isa = "pyc_copy", .copy = pyc_copy});
    check_copy(&(pyc_kernels){.isa = "pyc_copy_non_temporal", .copy = pyc_copy_non_temporal});
    check_copy(&(pyc_kernels){.isa = "pyc_copy_to_memory", .copy = pyc_copy_to_memory});
}
