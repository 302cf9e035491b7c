/* The flight recorder: a group's latest calls. One thread at a time adds collectives; any thread
 * may read them, without a lock. */
#ifndef PYC_FAULT_RECORDER_H
#define PYC_FAULT_RECORDER_H

#include "base/signature.h"
#include "include/pyc10d.h"

#include <stdatomic.h>

enum { PYC_RECORDED_CALLS = 1024, PYC_EXCERPT_CALLS = 24 };

/* What a trace shows beyond the signatures: times, outcomes and transfers. */
typedef struct pyc_trace pyc_trace;

typedef struct {
    _Atomic uint64_t calls; /* begun so far */
    uint64_t history;       /* the writer's own */
    pyc_trace *trace;       /* NULL unless the group is traced */
    _Atomic uint64_t entries[PYC_RECORDED_CALLS][PYC_SIGNATURE_WORDS];
} pyc_recorder;

/* A rank's last few calls, the oldest first, for another rank to compare with its own. */
typedef struct {
    uint64_t calls; /* begun so far */
    pyc_signature latest[PYC_EXCERPT_CALLS];
} pyc_excerpt;

static inline uint64_t pyc_excerpt_length(const pyc_excerpt *excerpt) {
    return excerpt->calls < PYC_EXCERPT_CALLS ? excerpt->calls : PYC_EXCERPT_CALLS;
}

static inline uint64_t pyc_recorder_calls(const pyc_recorder *recorder) {
    return atomic_load_explicit(&recorder->calls, memory_order_acquire);
}

/* Completes the signature with its sequence number and history, and records it. */
static inline void pyc_recorder_add(pyc_recorder *recorder, pyc_signature *signature) {
    signature->sequence = atomic_load_explicit(&recorder->calls, memory_order_relaxed);
    signature->history = recorder->history;
    recorder->history = pyc_signature_hash(signature);
    uint64_t words[PYC_SIGNATURE_WORDS];
    memcpy(words, signature, sizeof words);
    _Atomic uint64_t *entry = recorder->entries[signature->sequence % PYC_RECORDED_CALLS];
    /* Release: a reader that sees a new word also sees the count that declares the old one void. */
    for (int i = 0; i < PYC_SIGNATURE_WORDS; i++)
        atomic_store_explicit(&entry[i], words[i], memory_order_release);
    atomic_store_explicit(&recorder->calls, signature->sequence + 1, memory_order_release);
}

/* False if the call has not begun, or is too long ago. */
bool pyc_recorder_find(const pyc_recorder *recorder, uint64_t sequence, pyc_signature *signature);
void pyc_recorder_excerpt(const pyc_recorder *recorder, pyc_excerpt *excerpt);
/* Finds the first call that both ranks have begun and on which they differ. */
bool pyc_recorder_first_difference(const pyc_recorder *recorder, const pyc_excerpt *excerpt,
                                   pyc_signature *own, pyc_signature *their);

/* The recorder is zeroed. False for lack of memory. */
bool pyc_recorder_init(pyc_recorder *recorder, bool is_traced);
void pyc_recorder_destroy(pyc_recorder *recorder);

typedef struct {
    pyc_signature signature;
    int64_t start_ns, end_ns; /* 0 if the group is not traced, or not yet */
    pyc_status status;
} pyc_recorded_call;

/* These three need a trace. The first comes before the call is added. */
void pyc_trace_begin_call(pyc_recorder *recorder);
void pyc_trace_end_call(pyc_recorder *recorder, pyc_status status);
void pyc_trace_add_transfer(pyc_recorder *recorder, const pyc_recorded_call *transfer);

/* How many have ended, if the group is traced. */
uint64_t pyc_recorder_transfers(const pyc_recorder *recorder);
/* The collective or the transfer with that number. False if it is too long ago. */
bool pyc_recorder_read(pyc_recorder *recorder, bool is_transfer, uint64_t index,
                       pyc_recorded_call *call);

#endif
