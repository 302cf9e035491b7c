/* Where a schedule's ranges lie during a call, and its work on them that needs no link. */
#ifndef PYC_COLL_SPACES_H
#define PYC_COLL_SPACES_H

#include "coll/host_segment.h"

typedef struct {
    /* Set by the owner, once. */
    char *scratch;
    const void **sources; /* room for one pointer per rank */
    pyc_host_segment segment;

    const pyc_call *call;
    const pyc_schedule *schedule;
    pyc_plan plan;
} pyc_spaces;

uint64_t pyc_spaces_bytes(const pyc_spaces *spaces, pyc_range range);
/* From the range's start to the end of its first block. */
struct iovec pyc_spaces_locate(const pyc_spaces *spaces, pyc_range range);

void pyc_spaces_reduce(const pyc_spaces *spaces, const pyc_reduce_step *step);
/* False, with the two lengths in `need`, if a slot is from a block of another length. */
bool pyc_spaces_run_step(const pyc_spaces *spaces, const pyc_local_step *step, pyc_need *need);

#endif
