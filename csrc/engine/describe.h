/* The wording of a group's errors: which rank, where, did what, in which call, and what to do.
 * Called with the node's lock. */
#ifndef PYC_ENGINE_DESCRIBE_H
#define PYC_ENGINE_DESCRIBE_H

#include "engine/group.h"

pyc_error pyc_describe_mismatch(const pyc_group *group, const pyc_signature *own, int32_t rank,
                                const pyc_signature *their);

/* `rank` made the call, and `other` left without it. */
pyc_error pyc_describe_surplus(const pyc_group *group, int32_t rank, const pyc_signature *call,
                               int32_t other);

typedef enum {
    PYC_LOSS_DIED,
    PYC_LOSS_LEFT,        /* it said farewell */
    PYC_LOSS_UNREACHABLE, /* it refuses connections */
    PYC_LOSS_LINK_CLOSED,
} pyc_loss;

pyc_error pyc_describe_loss(const pyc_group *group, const pyc_signature *call, int32_t rank,
                            pyc_loss loss);
/* From the answers to the probes sent to all members at `probed_ns`. */
pyc_error pyc_describe_timeout(const pyc_group *group, const pyc_signature *call,
                               int32_t awaited_rank, int64_t probed_ns);
pyc_error pyc_describe_own_failure(const pyc_group *group, const pyc_error *cause);

#endif
