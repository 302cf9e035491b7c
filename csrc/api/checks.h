#ifndef PYC_API_CHECKS_H
#define PYC_API_CHECKS_H

#include "api/group.h"
#include "base/descriptor.h"
#include "base/error.h"

#include <inttypes.h>

static inline pyc_status pyc_check_owner(const pyc_group *group) {
    if (group->fork_generation == pyc_fork_generation)
        return PYC_OK;
    return pyc_fail(PYC_ERROR_STATE,
                    "this process was forked from the one that created the group, and is no "
                    "rank of it. Make the call in the parent.");
}

static inline pyc_status pyc_check_rank(const pyc_group *group, const char *what, int32_t rank) {
    if (rank >= 0 && rank < group->size)
        return PYC_OK;
    return pyc_fail(PYC_ERROR_VALUE, "%s must be a rank from 0 to %d, not %d", what,
                    group->size - 1, rank);
}

static inline pyc_status pyc_check_array(pyc_dtype dtype, const void *data, uint64_t count,
                                         int32_t pieces) {
    uint64_t bytes;
    if (!__builtin_mul_overflow(count, pyc_dtype_bytes(dtype) * (uint64_t)pieces, &bytes) &&
        bytes <= INT64_MAX && (data || !bytes))
        return PYC_OK;
    return pyc_fail(PYC_ERROR_VALUE, "there is no array of %" PRIu64 " elements at %p", count,
                    data);
}

#endif
