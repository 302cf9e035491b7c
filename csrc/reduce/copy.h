/* Copies of arrays, whose speed must not depend on where they lie or which core last used them. */
#ifndef PYC_REDUCE_COPY_H
#define PYC_REDUCE_COPY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef void pyc_copier(void *target, const void *source, size_t bytes);

/* On Zen 3, `rep movsb` takes ten times as long if the target lies just above the source, counted
 * within a page. That is common: neighbours in malloc's heap lie so, if their size is a multiple of
 * the page's. The C library's memcpy and the kernel both use the instruction. */
bool pyc_string_copy_is_aliased(uintptr_t target, uintptr_t source);

pyc_copier pyc_copy;
pyc_copier pyc_copy_non_temporal;
/* For a target that would not stay in the cache anyway. */
pyc_copier pyc_copy_to_memory;

/* Copies into a buffer that another core has read, and will read next. If the two share no cache,
 * taking each line back costs far more than going through memory. Which holds can change, in a
 * virtual machine above all, so now and then both ways are timed. Zeroed at first. */
typedef struct {
    uint32_t copies;
    int32_t votes; /* above 0 for non-temporal stores */
    int64_t cached_ns_per_kib;
} pyc_stager;

void pyc_stage(pyc_stager *stager, void *target, const void *source, size_t bytes);

#endif
