/* The flight recorder's entries, in words. */
#include "api/group.h"
#include "fault/describe.h"

#include <stdio.h>

static pyc_record record_of(const pyc_group *group, const pyc_recorded_call *call) {
    const pyc_signature *signature = &call->signature;
    pyc_record record = {.is_transfer = pyc_signature_is_transfer(signature),
                         .start_ns = call->start_ns,
                         .end_ns = call->end_ns,
                         .status = call->status};
    if (!record.is_transfer) {
        pyc_signature alone = *signature;
        alone.history = 0;
        record.sequence = signature->sequence;
        record.history = signature->history;
        record.digest = pyc_signature_hash(&alone);
    }
    pyc_error words = pyc_describe_call(&group->team, signature);
    snprintf(record.text, sizeof record.text, "%.*s", (int)sizeof record.text - 1, words.message);
    return record;
}

size_t pyc_group_records(pyc_group *group, pyc_record *records) {
    _Static_assert(PYC_MAX_RECORDS == 2 * PYC_RECORDED_CALLS, "calls and transfers");
    size_t count = 0;
    pyc_recorder *recorder = &group->membership.recorder;
    for (int is_transfer = 0; pyc_group_is_ours(group) && is_transfer < 2; is_transfer++) {
        uint64_t end =
            is_transfer ? pyc_recorder_transfers(recorder) : pyc_recorder_calls(recorder);
        for (uint64_t index = end - PYC_MIN(end, PYC_RECORDED_CALLS); index < end; index++) {
            pyc_recorded_call call;
            if (pyc_recorder_read(recorder, is_transfer, index, &call))
                records[count++] = record_of(group, &call);
        }
    }
    return count;
}
