#include "reduce/copy.h"

#include "base/numbers.h"
#include "base/tuning.h"
#include "reduce/kernels.h"

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <emmintrin.h>

enum { LINE_BYTES = 64, PAGE_BYTES = 4096 };

static bool has_fast_strings;

__attribute__((constructor)) static void detect_fast_strings(void) {
    enum { ERMS_BIT = 1 << 9 };
    unsigned eax, ebx, ecx, edx;
    has_fast_strings = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ebx & ERMS_BIT;
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    has_fast_strings = false; /* they cannot see what the instruction touches */
#endif
}

/* The string instruction writes whole lines without first fetching them from the other core. On
 * Zen 3 it crawls if the target lies just above the source, counted within a page. */
void pyc_copy(void *target, const void *source, size_t bytes) {
    size_t lead = ((uintptr_t)target - (uintptr_t)source) % PAGE_BYTES;
    if (bytes >= PYC_STRING_COPY_MIN_BYTES && has_fast_strings && (lead == 0 || lead >= LINE_BYTES))
        __asm__ volatile("rep movsb" : "+D"(target), "+S"(source), "+c"(bytes) : : "memory");
    else
        pyc_best_kernels->copy(target, source, bytes);
}

void pyc_copy_past_cache(void *target, const void *source, size_t bytes) {
    char *to = target;
    const char *from = source;
    size_t done = PYC_MIN(-(uintptr_t)to % LINE_BYTES, bytes);
    pyc_copy(to, from, done);
    for (; done + LINE_BYTES <= bytes; done += LINE_BYTES) {
        __m128i line[LINE_BYTES / sizeof(__m128i)];
        memcpy(line, from + done, sizeof line);
#pragma GCC unroll 4
        for (size_t i = 0; i < PYC_LENGTH(line); i++)
            _mm_stream_si128((__m128i *)(to + done) + i, line[i]);
    }
    pyc_copy(to + done, from + done, bytes - done);
    _mm_sfence(); /* a later release does not order these stores */
}

#else

/* Arm's cores notice a stream of whole lines by themselves. */
void pyc_copy(void *target, const void *source, size_t bytes) {
    pyc_best_kernels->copy(target, source, bytes);
}

void pyc_copy_past_cache(void *target, const void *source, size_t bytes) {
    pyc_copy(target, source, bytes);
}

#endif
