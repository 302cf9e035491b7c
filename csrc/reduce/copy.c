#include "reduce/copy.h"

#include "base/clock.h"
#include "base/numbers.h"
#include "base/tuning.h"

#include "reduce/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <emmintrin.h>
#include <string.h>

enum { PAGE_BYTES = 4096, ALIASED_BYTES = 32 };

static bool has_fast_strings, has_slow_non_temporal_stores;

__attribute__((constructor)) static void detect_cpu(void) {
    enum { ERMS_BIT = 1 << 9 };
    unsigned eax, ebx, ecx, edx;
    has_fast_strings = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ebx & ERMS_BIT;
    __builtin_cpu_init();
    has_slow_non_temporal_stores = __builtin_cpu_is("skylake-avx512") ||
                                   __builtin_cpu_is("cascadelake") ||
                                   __builtin_cpu_is("cooperlake");
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    has_fast_strings = false; /* they cannot see what the instruction touches */
#endif
}

bool pyc_string_copy_is_aliased(uintptr_t target, uintptr_t source) {
    size_t lead = (target - source) % PAGE_BYTES;
    return lead > 0 && lead < ALIASED_BYTES;
}

/* The string instruction writes whole lines without first fetching them from the other core. */
void pyc_copy(void *target, const void *source, size_t bytes) {
    if (bytes >= PYC_STRING_COPY_MIN_BYTES && has_fast_strings &&
        !pyc_string_copy_is_aliased((uintptr_t)target, (uintptr_t)source))
        __asm__ volatile("rep movsb" : "+D"(target), "+S"(source), "+c"(bytes) : : "memory");
    else
        pyc_best_kernels->copy(target, source, bytes);
}

void pyc_copy_non_temporal(void *target, const void *source, size_t bytes) {
    pyc_best_kernels->copy_non_temporal(target, source, bytes);
    _mm_sfence(); /* a later release does not order those stores */
}

__attribute__((target("prfchw"))) static void copy_with_prefetch(char *target, const char *source,
                                                                 size_t bytes) {
    enum { AHEAD_BYTES = 1024 };
    size_t offset = 0;
    for (; offset + PYC_CACHE_LINE_BYTES <= bytes; offset += PYC_CACHE_LINE_BYTES) {
        /* As integers, since the addresses may lie past the arrays. A prefetch never faults. */
        __builtin_prefetch((const void *)((uintptr_t)source + offset + AHEAD_BYTES));
        __builtin_prefetch((const void *)((uintptr_t)target + offset + AHEAD_BYTES), 1);
        memcpy(target + offset, source + offset, PYC_CACHE_LINE_BYTES);
    }
    pyc_best_kernels->copy(target + offset, source + offset, bytes - offset);
}

/* One core of a Skylake server has few stores in flight past the cache. Fetching the target's lines
 * ahead is a third quicker there, although it reads them. */
void pyc_copy_to_memory(void *target, const void *source, size_t bytes) {
    if (has_slow_non_temporal_stores)
        copy_with_prefetch(target, source, bytes);
    else
        pyc_copy_non_temporal(target, source, bytes);
}

#else

bool pyc_string_copy_is_aliased(uintptr_t target, uintptr_t source) {
    (void)target, (void)source;
    return false;
}

void pyc_copy_to_memory(void *target, const void *source, size_t bytes) {
    pyc_copy_non_temporal(target, source, bytes);
}

void pyc_copy(void *target, const void *source, size_t bytes) {
    pyc_best_kernels->copy(target, source, bytes);
}

void pyc_copy_non_temporal(void *target, const void *source, size_t bytes) {
    pyc_best_kernels->copy_non_temporal(target, source, bytes);
}

#endif

void pyc_stage(pyc_stager *stager, void *target, const void *source, size_t bytes) {
    /* A prime, or the trials would always fall on the same chunks of a call. */
    enum { COPIES_PER_TRIAL = 61, MOST_VOTES = 2 };
    if (bytes < PYC_STAGER_MIN_BYTES) {
        pyc_copy(target, source, bytes);
        return;
    }
    uint32_t turn = stager->copies++ % COPIES_PER_TRIAL;
    size_t timed = turn < 2 ? PYC_MIN(bytes, PYC_RING_PIECE_BYTES) : 0;
    if (timed) {
        int64_t start_ns = pyc_now_ns();
        (turn ? pyc_copy_non_temporal : pyc_copy)(target, source, timed);
        int64_t ns_per_kib = (pyc_now_ns() - start_ns) * (int64_t)PYC_KIB / (int64_t)timed;
        if (turn == 0)
            stager->cached_ns_per_kib = ns_per_kib;
        else if (stager->cached_ns_per_kib > ns_per_kib + PYC_MEMORY_READ_NS_PER_KIB)
            stager->votes += stager->votes < MOST_VOTES;
        else
            stager->votes -= stager->votes > 1 - MOST_VOTES;
    } else { /* large chunks must not make the trials rare */
        stager->copies +=
            (uint32_t)PYC_MIN(bytes / PYC_RING_PIECE_BYTES / 2, COPIES_PER_TRIAL - 1 - turn);
    }
    (stager->votes > 0 ? pyc_copy_non_temporal : pyc_copy)(
        (char *)target + timed, (const char *)source + timed, bytes - timed);
}
