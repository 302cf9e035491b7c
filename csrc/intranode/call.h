/* A collective among the ranks of one host, on their common segment: a resumable state machine
 * that never waits. No rank writes to another's arrays, unless all have exposed parts of one shared
 * array. */
#ifndef PYC_INTRANODE_CALL_H
#define PYC_INTRANODE_CALL_H

#include "base/progress.h"
#include "intranode/shared_array.h"
#include "reduce/copy.h"
#include "reduce/reduction.h"

typedef struct pyc_intranode_call pyc_intranode_call;

/* How far a rank has got with the blocks of exchange.c. */
typedef struct {
    uint64_t rounds_to_stage, rounds_to_serve;

    size_t read_bytes; /* directly */

    uint64_t direct_reads; /* of all ranks, when it last looked */
    size_t own_bytes_left;
} pyc_exchange;

/* The ranks below `next` have been seen to reach the value. */
typedef struct {
    uint64_t value;
    int32_t next;
} pyc_flag_scan;

struct pyc_intranode_call {
    pyc_segment *segment;
    const pyc_call *call;
    const pyc_signature *signature;
    /* What follows the exchange of signatures. */
    pyc_progress (*proceed)(pyc_intranode_call *host);
    pyc_copier *copy_out; /* into the caller's output */
    size_t bytes;         /* of one block */

    pyc_shared_array *exposed;
    size_t exposed_bytes;
    bool is_in_place; /* all ranks have exposed the same, so nothing is staged */
    bool is_exchange, has_posted, has_met;
    bool needs_nobody;  /* `proceed` gives all that it has, and ends, without a wait */
    bool ends_swapping; /* it is the first call after a run that swaps places */
    pyc_exchange exchange;

    /* Chunks, by their numbers on the segment: the call's own, and the next of each stage. */
    uint64_t first_chunk, end_chunk, next_staged, next_served, next_finished;
    uint64_t most_staged; /* and not yet finished */
    size_t chunk_bytes;
    pyc_flag_scan scans[PYC_FLAG_COUNT];

    /* After PYC_BLOCKED: whose flag has to reach what. After PYC_DISAGREED: whose slot differs. */
    int32_t awaited_rank;
    const _Atomic uint64_t *awaited_flag;
    uint64_t awaited_value;
    uint64_t their_bytes, own_bytes; /* of a block, if only they disagreed */
};

/* Set-up: each rank introduces itself, and once all have, tries whether it may read the others. */
void pyc_intranode_introduce(pyc_segment *segment);
void pyc_intranode_probe(pyc_segment *segment);

/* The arguments outlive the call. */
void pyc_intranode_begin(pyc_intranode_call *host, pyc_segment *segment, const pyc_call *call,
                         const pyc_signature *signature);
pyc_progress pyc_intranode_advance(pyc_intranode_call *host);
/* After a failure, since a late rank may yet reach for what this one has exposed. */
void pyc_intranode_abandon(pyc_intranode_call *host);

#endif
