#include "fault/recorder.h"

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
