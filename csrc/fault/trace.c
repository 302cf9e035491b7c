#include "fault/trace.h"

#include "base/descriptor.h"
#include "fault/describe.h"

#include <stdio.h>

void pyc_journal_begin_call(pyc_group *group, uint64_t sequence) {
    pyc_timing *timing = &group->journal->calls[sequence % PYC_RECORDED_CALLS];
    timing->end_ns = 0;
    timing->start_ns = pyc_now_ns();
}

void pyc_journal_end_call(pyc_group *group, uint64_t sequence, pyc_status status) {
    pyc_timing *timing = &group->journal->calls[sequence % PYC_RECORDED_CALLS];
    timing->status = status;
    timing->end_ns = pyc_now_ns();
}

void pyc_journal_add_transfer(pyc_group *group, const pyc_signature *signature, int64_t start_ns,
                              pyc_status status) {
    pyc_journal *journal = group->journal;
    journal->transfers[journal->transfer_count++ % PYC_RECORDED_CALLS] =
        (pyc_ended_transfer){*signature, start_ns, pyc_now_ns(), status};
}

static pyc_record record_of(const pyc_group *group, const pyc_signature *signature) {
    pyc_record record = {.is_transfer = pyc_signature_is_transfer(signature)};
    if (!record.is_transfer) {
        pyc_signature alone = *signature;
        alone.history = 0;
        record.sequence = signature->sequence;
        record.history = signature->history;
        record.digest = pyc_signature_hash(&alone);
    }
    pyc_error words = pyc_describe_call(group, signature);
    snprintf(record.text, sizeof record.text, "%.*s", (int)sizeof record.text - 1, words.message);
    return record;
}

static size_t list_calls(const pyc_group *group, pyc_record *records) {
    size_t count = 0;
    uint64_t calls = pyc_recorder_calls(&group->recorder);
    for (uint64_t sequence = calls - PYC_MIN(calls, PYC_RECORDED_CALLS); sequence < calls;
         sequence++) {
        pyc_signature signature;
        if (!pyc_recorder_find(&group->recorder, sequence, &signature))
            continue;
        pyc_record *record = &records[count++];
        *record = record_of(group, &signature);
        if (group->journal) {
            const pyc_timing *timing = &group->journal->calls[sequence % PYC_RECORDED_CALLS];
            record->end_ns = timing->end_ns;
            record->start_ns = timing->start_ns;
            record->status = record->end_ns ? (pyc_status)timing->status : PYC_OK;
        }
    }
    return count;
}

static size_t list_transfers(pyc_group *group, pyc_record *records) {
    size_t count = 0;
    pthread_mutex_lock(&group->mailbox.lock);
    uint64_t end = group->journal->transfer_count;
    for (uint64_t index = end - PYC_MIN(end, PYC_RECORDED_CALLS); index < end; index++) {
        const pyc_ended_transfer *transfer = &group->journal->transfers[index % PYC_RECORDED_CALLS];
        pyc_record *record = &records[count++];
        *record = record_of(group, &transfer->signature);
        record->start_ns = transfer->start_ns;
        record->end_ns = transfer->end_ns;
        record->status = transfer->status;
    }
    pthread_mutex_unlock(&group->mailbox.lock);
    return count;
}

size_t pyc_group_records(pyc_group *group, pyc_record *records) {
    _Static_assert(PYC_MAX_RECORDS == 2 * PYC_RECORDED_CALLS, "calls and transfers");
    if (group->fork_generation != pyc_fork_generation)
        return 0;
    size_t count = list_calls(group, records);
    return count + (group->journal ? list_transfers(group, records + count) : 0);
}
