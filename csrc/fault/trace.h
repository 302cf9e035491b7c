/* What a trace shows beyond the recorder's signatures: times, outcomes and transfers. */
#ifndef PYC_ENGINE_JOURNAL_H
#define PYC_ENGINE_JOURNAL_H

#include "fault/recorder.h"
#include "include/pyc10d.h"

/* Written by one thread at a time. A reader may race with that, and then sees a stale time. */
typedef struct {
    _Atomic int64_t start_ns, end_ns; /* 0 until known */
    _Atomic int32_t status;
} pyc_timing;

typedef struct {
    pyc_signature signature;
    int64_t start_ns, end_ns;
    pyc_status status;
} pyc_ended_transfer;

typedef struct {
    pyc_timing calls[PYC_RECORDED_CALLS]; /* beside the recorder's entries */
    /* With the mailbox's lock. */
    uint64_t transfer_count;
    pyc_ended_transfer transfers[PYC_RECORDED_CALLS];
} pyc_journal;

/* These need a group with a journal. */
void pyc_journal_begin_call(pyc_group *group, uint64_t sequence);
void pyc_journal_end_call(pyc_group *group, uint64_t sequence, pyc_status status);
void pyc_journal_add_transfer(pyc_group *group, const pyc_signature *signature, int64_t start_ns,
                              pyc_status status);

#endif
