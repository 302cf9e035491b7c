/* Runs any schedule over any links, one bounded step at a time, and never waits. Each transfer is
 * one frame: a header, checked before the call can go on, and then the elements. */
#ifndef PYC_COLL_EXECUTOR_H
#define PYC_COLL_EXECUTOR_H

#include "coll/spaces.h"

typedef struct {
    pyc_signature signature;
    uint64_t bytes;
    /* Zeros, up to a cache line. The kernel often puts a frame at the start of a page, and its copy
     * from there into a large torch tensor would otherwise be aliased (reduce/copy.h). */
    uint64_t padding[2];
} pyc_frame_header;
_Static_assert(sizeof(pyc_frame_header) == 64, "adjust the padding");

/* A round's send or receive. */
typedef struct {
    pyc_frame_header header;
    struct iovec *parts;    /* room for the header, and one part per rank and one more */
    pyc_endpoint *endpoint; /* NULL once the frame is whole */
    uint64_t bytes;         /* of the elements */
} pyc_round_frame;

typedef struct {
    /* Set by the owner, once. */
    pyc_endpoint_table *table;
    pyc_round_frame outgoing, incoming;
    pyc_spaces spaces;

    const pyc_signature *signature;
    uint64_t next_round, next_step; /* of the phase */
    pyc_round round;
    uint64_t copied_bytes;
    bool has_met; /* the host's ranks have all come to this phase */
    bool has_round, has_steps, has_disagreed;
} pyc_executor;

/* The arguments outlive the call. */
void pyc_executor_begin(pyc_executor *executor, const pyc_topology *topology, const pyc_call *call,
                        const pyc_signature *signature);
pyc_progress pyc_executor_step(pyc_executor *executor, pyc_need *need);
/* After a failure, so that the links let go of the call's arrays. */
void pyc_executor_abandon(pyc_executor *executor);

#endif
