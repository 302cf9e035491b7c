/* The wording of a group's errors: which rank, where, did what, in which call, and what to do.
 * Those that take a membership need the context's lock. */
#ifndef PYC_FAULT_DESCRIBE_H
#define PYC_FAULT_DESCRIBE_H

#include "fault/roll_call.h"
#include "msg/worker.h"

/* Only the message is filled in. */
pyc_error pyc_describe_call(const pyc_team *team, const pyc_signature *call);

pyc_error pyc_describe_mismatch(const pyc_team *team, const pyc_signature *own, int32_t rank,
                                const pyc_signature *their);
/* `rank` made the call, and `other` left without it. */
pyc_error pyc_describe_surplus(const pyc_team *team, int32_t rank, const pyc_signature *call,
                               int32_t other);
/* The calls agree, but a frame is not as long as this rank expects. */
pyc_error pyc_describe_block_mismatch(const pyc_team *team, const pyc_signature *own,
                                      const pyc_need *need);
pyc_error pyc_describe_transfer_mismatch(const pyc_team *team, const pyc_signature *receive,
                                         const pyc_signature *send);
pyc_error pyc_describe_backlog(const pyc_team *team, const pyc_signature *receive, int32_t rank,
                               uint64_t limit_bytes);
/* `name` is this process's in the group. */
pyc_error pyc_describe_own_failure(const pyc_context *context, int32_t name,
                                   const pyc_error *cause);

typedef enum {
    PYC_LOSS_DIED,
    PYC_LOSS_LEFT,        /* it said farewell */
    PYC_LOSS_UNREACHABLE, /* it refuses connections */
    PYC_LOSS_LINK_CLOSED,
} pyc_loss;

pyc_error pyc_describe_loss(const pyc_membership *membership, const pyc_signature *call,
                            int32_t rank, pyc_loss loss);

/* A call that has not moved for `idle_ns`. The group and any parent have had a roll call. */
typedef struct {
    const pyc_membership *membership, *parent;
    const pyc_signature *call;
    int32_t awaited_rank;
    int64_t idle_ns;
    pyc_roll_call roll_call, parent_roll_call;
} pyc_stall;

pyc_error pyc_describe_stall(pyc_stall stall, const char *outcome);

#endif
