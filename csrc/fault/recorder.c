#include "fault/recorder.h"

#include "base/clock.h"

#include <pthread.h>
#include <stdlib.h>

struct pyc_trace {
    /* Beside the recorder's entries. A reader may race with their writer, and see a stale time. */
    struct {
        _Atomic int64_t start_ns, end_ns;
        _Atomic int32_t status;
    } calls[PYC_RECORDED_CALLS];
    pthread_mutex_t lock; /* of the transfers */
    _Atomic uint64_t transfer_count;
    pyc_recorded_call transfers[PYC_RECORDED_CALLS];
};

bool pyc_recorder_init(pyc_recorder *recorder, bool is_traced) {
    if (is_traced && (recorder->trace = calloc(1, sizeof *recorder->trace)))
        pthread_mutex_init(&recorder->trace->lock, NULL);
    return !is_traced || recorder->trace;
}

void pyc_recorder_destroy(pyc_recorder *recorder) {
    if (recorder->trace)
        pthread_mutex_destroy(&recorder->trace->lock);
    free(recorder->trace);
}

bool pyc_recorder_find(const pyc_recorder *recorder, uint64_t sequence, pyc_signature *signature) {
    if (sequence >= pyc_recorder_calls(recorder))
        return false;
    uint64_t words[PYC_SIGNATURE_WORDS];
    const _Atomic uint64_t *entry = recorder->entries[sequence % PYC_RECORDED_CALLS];
    for (int i = 0; i < PYC_SIGNATURE_WORDS; i++)
        words[i] = atomic_load_explicit(&entry[i], memory_order_acquire);
    memcpy(signature, words, sizeof words);
    return pyc_recorder_calls(recorder) - sequence < PYC_RECORDED_CALLS;
}

void pyc_recorder_excerpt(const pyc_recorder *recorder, pyc_excerpt *excerpt) {
    bool is_whole;
    do {
        excerpt->calls = pyc_recorder_calls(recorder);
        uint64_t length = pyc_excerpt_length(excerpt);
        is_whole = true;
        for (uint64_t i = 0; i < length && is_whole; i++)
            is_whole =
                pyc_recorder_find(recorder, excerpt->calls - length + i, &excerpt->latest[i]);
    } while (!is_whole);
}

bool pyc_recorder_first_difference(const pyc_recorder *recorder, const pyc_excerpt *excerpt,
                                   pyc_signature *own, pyc_signature *their) {
    for (uint64_t i = 0; i < pyc_excerpt_length(excerpt); i++) {
        *their = excerpt->latest[i];
        if (pyc_recorder_find(recorder, their->sequence, own) && !pyc_signature_equal(own, their))
            return true;
    }
    return false;
}

void pyc_trace_begin_call(pyc_recorder *recorder) {
    uint64_t index = pyc_recorder_calls(recorder) % PYC_RECORDED_CALLS;
    recorder->trace->calls[index].end_ns = 0;
    recorder->trace->calls[index].start_ns = pyc_now_ns();
}

void pyc_trace_end_call(pyc_recorder *recorder, pyc_status status) {
    uint64_t index = (pyc_recorder_calls(recorder) - 1) % PYC_RECORDED_CALLS;
    recorder->trace->calls[index].status = status;
    recorder->trace->calls[index].end_ns = pyc_now_ns();
}

void pyc_trace_add_transfer(pyc_recorder *recorder, const pyc_recorded_call *transfer) {
    pyc_trace *trace = recorder->trace;
    pthread_mutex_lock(&trace->lock);
    trace->transfers[trace->transfer_count++ % PYC_RECORDED_CALLS] = *transfer;
    pthread_mutex_unlock(&trace->lock);
}

uint64_t pyc_recorder_transfers(const pyc_recorder *recorder) {
    return recorder->trace ? recorder->trace->transfer_count : 0;
}

bool pyc_recorder_read(pyc_recorder *recorder, bool is_transfer, uint64_t index,
                       pyc_recorded_call *call) {
    pyc_trace *trace = recorder->trace;
    size_t entry = index % PYC_RECORDED_CALLS;
    if (is_transfer) {
        pthread_mutex_lock(&trace->lock);
        *call = trace->transfers[entry];
        bool is_kept = trace->transfer_count - index <= PYC_RECORDED_CALLS;
        pthread_mutex_unlock(&trace->lock);
        return is_kept;
    }
    *call = (pyc_recorded_call){0};
    if (trace) {
        call->end_ns = trace->calls[entry].end_ns;
        call->start_ns = trace->calls[entry].start_ns;
        call->status = call->end_ns ? (pyc_status)trace->calls[entry].status : PYC_OK;
    }
    return pyc_recorder_find(recorder, index, &call->signature);
}
