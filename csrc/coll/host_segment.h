/* A host's segment in a group that spans hosts: the spaces of the hierarchical schedules, and the
 * barrier between their phases. A rank that shares none has one of its own, in private memory. */
#ifndef PYC_COLL_HOST_SEGMENT_H
#define PYC_COLL_HOST_SEGMENT_H

#include "msg/worker.h"

typedef struct {
    char *memory;
    size_t stripe_bytes;
    const int32_t *ranks; /* by local rank */
    int32_t local_rank, size;
    uint64_t calls;    /* begun so far */
    uint64_t arrivals; /* of this rank, through all calls */
    int32_t met;       /* the local ranks below this one have arrived as often */
} pyc_host_segment;

/* Each fills in the sizes. The caller then supplies `memory`, zeroed. */
pyc_host_segment pyc_host_segment_private(void);
pyc_host_segment pyc_host_segment_shared(const pyc_topology *topology, int32_t rank);
size_t pyc_host_segment_bytes(const pyc_host_segment *segment);
/* Reserves this rank's share of the pages, and maps them all. `memory` stays NULL if that fails. */
void pyc_host_segment_map(pyc_host_segment *segment, int fd);
void pyc_host_segment_unmap(pyc_host_segment *segment);

/* Where a block of one of the segment's spaces starts. */
char *pyc_host_segment_space(const pyc_host_segment *segment, pyc_space space, int32_t block);

/* No barrier precedes a call, so another rank may still be reading the last one's signatures and
 * results. Calls therefore take turns in two places for the signature, and the sums and the results
 * change places. A call has one barrier at least, so nobody is further behind than that. */
static inline void pyc_host_segment_begin_call(pyc_host_segment *segment) {
    segment->calls += segment->size > 1;
}

/* The two halves of a barrier. A call's first one takes the signature, and the others NULL. */
void pyc_host_segment_arrive(pyc_host_segment *segment, const pyc_signature *signature);
pyc_progress pyc_host_segment_meet(pyc_host_segment *segment, const pyc_signature *signature,
                                   pyc_need *need);

#endif
