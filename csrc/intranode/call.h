/* A collective among the ranks of one host, on their common segment: a resumable state machine
 * that never waits. No rank touches another's arrays, unless all have exposed parts of one shared
 * array. */
#ifndef PYC_INTRANODE_CALL_H
#define PYC_INTRANODE_CALL_H

#include "base/progress.h"
#include "intranode/shared_array.h"
#include "reduce/copy.h"
#include "reduce/reduction.h"

typedef struct pyc_intranode_call pyc_intranode_call;

struct pyc_intranode_call {
    pyc_segment *segment;
    const pyc_call *call;
    const pyc_signature *signature;
    /* What follows the exchange of signatures. */
    pyc_progress (*proceed)(pyc_intranode_call *host);
    pyc_copier *copy_out; /* into the caller's output, and a broadcast's buffers */
    size_t bytes;         /* of one block */
    int32_t met;          /* the slots of the ranks below this one have been checked */
    pyc_shared_array *exposed;
    size_t exposed_bytes;
    bool is_in_place;  /* all ranks have exposed the same, so nothing is staged */
    bool has_declined; /* after PYC_DONE, on all ranks or none: the call is for the links */

    /* Chunks, by their numbers on the segment: the call's own, and the next of each stage. */
    uint64_t first_chunk, end_chunk, next_staged, next_served, next_finished;
    uint64_t most_staged; /* and not yet finished */
    size_t chunk_bytes;

    /* After PYC_BLOCKED: whose flag has to reach what. After PYC_DISAGREED: whose slot differs. */
    int32_t awaited_rank;
    const _Atomic uint64_t *awaited_flag;
    uint64_t awaited_value;
};

/* Equal on ranks whose signatures are. */
bool pyc_intranode_runs(const pyc_segment *segment, const pyc_call *call);

/* Posts the signature. The arguments outlive the call. */
void pyc_intranode_begin(pyc_intranode_call *host, pyc_segment *segment, const pyc_call *call,
                         const pyc_signature *signature);
pyc_progress pyc_intranode_advance(pyc_intranode_call *host);
/* After a failure, since a late rank may yet reach for what this one has exposed. */
void pyc_intranode_abandon(pyc_intranode_call *host);

#endif
