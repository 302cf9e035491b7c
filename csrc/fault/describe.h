/* The wording of a group's errors: which rank, where, did what, in which call, and what to do.
 * Only that of a wait needs the node's lock. */
#ifndef PYC_ENGINE_DESCRIBE_H
#define PYC_ENGINE_DESCRIBE_H

#include "api/group.h"

/* Only the message is filled in. */
pyc_error pyc_describe_call(const pyc_group *group, const pyc_signature *call);

pyc_error pyc_describe_mismatch(const pyc_group *group, const pyc_signature *own, int32_t rank,
                                const pyc_signature *their);

/* `rank` made the call, and `other` left without it. */
pyc_error pyc_describe_surplus(const pyc_group *group, int32_t rank, const pyc_signature *call,
                               int32_t other);

/* The calls agree, but a frame is not as long as this rank expects. */
pyc_error pyc_describe_piece_mismatch(const pyc_group *group, const pyc_signature *own,
                                      const pyc_need *need);

pyc_signature pyc_transfer_signature(bool is_send, int32_t rank, const pyc_envelope *envelope);
pyc_error pyc_describe_transfer_mismatch(const pyc_group *group, const pyc_signature *receive,
                                         const pyc_signature *send);
pyc_error pyc_describe_backlog(const pyc_group *group, const pyc_signature *receive, int32_t rank);

typedef enum {
    PYC_LOSS_DIED,
    PYC_LOSS_LEFT,        /* it said farewell */
    PYC_LOSS_UNREACHABLE, /* it refuses connections */
    PYC_LOSS_LINK_CLOSED,
} pyc_loss;

pyc_error pyc_describe_loss(const pyc_group *group, const pyc_signature *call, int32_t rank,
                            pyc_loss loss);
/* From the answers to the probes sent to all members at `probed_ns`. */
pyc_error pyc_describe_wait(const pyc_group *group, const pyc_signature *call, const char *outcome,
                            int64_t timeout_ns, int32_t awaited_rank, int64_t probed_ns);
pyc_error pyc_describe_own_failure(const pyc_group *group, const pyc_error *cause);

#endif
