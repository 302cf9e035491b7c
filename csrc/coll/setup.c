/* Call 0 of a group: its members meet, share a segment if they can, and agree on the transport. */
#include "base/descriptor.h"
#include "base/error.h"
#include "base/memory.h"
#include "coll/fd_broadcast.h"
#include "fault/membership.h"

static pyc_status share_segment(pyc_group *group, const pyc_signature *signature,
                                int64_t timeout_ns) {
    size_t bytes = pyc_segment_bytes(&group->segment);
    int fd = group->rank == 0 ? pyc_shared_memory_create(bytes) : -1;
    pyc_status status = pyc_group_hand_down(group, PYC_CHANNEL_SEGMENT, signature, timeout_ns, &fd);
    if (status == PYC_OK && fd >= 0)
        group->segment.memory = pyc_shared_memory_map(fd, bytes);
    pyc_descriptor_close(&fd);
    pyc_group_close_handover(group);
    return status;
}

/* Each rank will make the rings of its own links. */
static bool can_create_shared_memory(const pyc_group *group) {
    int fd = pyc_shared_memory_create(group->segment.region_bytes);
    bool can = fd >= 0;
    pyc_descriptor_close(&fd);
    return can;
}

static bool is_on_one_host(const pyc_group *group) {
    for (int32_t rank = 0; rank < group->size; rank++) {
        if (!pyc_context_is_local(group->node, group->members[rank].peer))
            return false;
    }
    return true;
}

static pyc_status meet(pyc_group *group, int64_t timeout_ns) {
    pyc_transport transport = group->node->transport;
    pyc_signature signature = {.collective = PYC_SIGNATURE_CREATE, .count = (uint64_t)group->size};
    for (int32_t rank = 0; rank < group->size; rank++)
        signature.detail = pyc_hash_word(signature.detail + 1, (uint64_t)group->members[rank].peer);
    pyc_recorder_add(&group->recorder, &signature);

    bool wants_segment = group->size > 1 && is_on_one_host(group);
    if (wants_segment)
        PYC_TRY(share_segment(group, &signature, timeout_ns));
    bool can_share = transport != PYC_TRANSPORT_TCP &&
                     (group->size == 1 || ((!wants_segment || group->segment.memory) &&
                                           can_create_shared_memory(group)));

    int32_t first_unable = can_share ? group->size : group->rank;
    pyc_call agreement = {.collective = PYC_COLLECTIVE_ALL_REDUCE,
                          .dtype = PYC_DTYPE_INT32,
                          .op = PYC_OP_MIN,
                          .data = &first_unable,
                          .count = 1,
                          .timeout_ns = timeout_ns};
    group->channel = PYC_CHANNEL_SETUP;
    PYC_TRY(pyc_group_execute(group, &agreement, &signature));
    pyc_group_close_links(group);
    group->channel = PYC_CHANNEL_COLLECTIVES;
    group->uses_shared_memory = first_unable == group->size;
    if (group->uses_shared_memory)
        return PYC_OK;
    pyc_group_drop_segment(group);
    if (transport != PYC_TRANSPORT_SHM)
        return PYC_OK;
    return pyc_fail(PYC_ERROR_SYSTEM,
                    "the transport 'shm' was asked for, but rank %d cannot create or map shared "
                    "memory. Raise its memory and file size limits, or use 'auto' or 'tcp'.",
                    group->members[first_unable].name);
}

pyc_status pyc_group_create(pyc_context *node, const pyc_group_options *options,
                            pyc_group **result) {
    if (node->fork_generation != pyc_fork_generation || !node->peers || node->is_closed)
        return pyc_fail(PYC_ERROR_STATE,
                        "a group needs a node that this process has started and not closed");
    if (options->id == 0 || options->size < 1 || options->timeout_ns <= 0 ||
        options->creation_timeout_ns < 0)
        return pyc_fail(PYC_ERROR_VALUE, "a group's id, size and timeout must be positive");
    pyc_group *group;
    PYC_TRY(pyc_group_allocate(node, options, &group));
    if (group->journal)
        pyc_journal_begin_call(group, 0);
    if (meet(group, options->creation_timeout_ns) != PYC_OK) {
        pyc_error cause = *pyc_last_error();
        pyc_group_free(group);
        return pyc_fail_with(&cause);
    }
    if (group->journal)
        pyc_journal_end_call(group, 0, PYC_OK);
    *result = group;
    return PYC_OK;
}
