/* The collective call that makes a shared array. */
#include "api/checks.h"
#include "coll/fd_broadcast.h"
#include "coll/turn.h"
#include "intranode/shared_array.h"

static pyc_call agreement_on(uint64_t *value, pyc_op op) {
    return (pyc_call){.collective = PYC_COLLECTIVE_ALL_REDUCE,
                      .dtype = PYC_DTYPE_UINT64,
                      .op = op,
                      .data = value,
                      .count = 1};
}

static pyc_status share(pyc_group *group, uint64_t bytes, pyc_shared_array **array) {
    pyc_signature signature = {.intent = PYC_INTENT_SHARED_ARRAY};
    uint64_t largest_bytes = bytes;
    pyc_call call = agreement_on(&largest_bytes, PYC_OP_MAX);
    PYC_TRY(pyc_group_run_in_turn(group, &call, &signature));
    if (!group->segment.memory)
        return PYC_OK;

    int fd = group->rank == 0 ? pyc_shared_array_open(&group->segment, largest_bytes) : -1;
    pyc_status status = pyc_group_hand_down(group, PYC_CHANNEL_ARRAYS, &signature, 0, &fd);
    if (status == PYC_OK && fd >= 0)
        *array =
            pyc_shared_array_map(&group->segment, signature.sequence, &fd, largest_bytes, bytes);
    pyc_descriptor_close(&fd);

    uint64_t all_have_it = *array != NULL;
    call = agreement_on(&all_have_it, PYC_OP_MIN);
    if (status == PYC_OK)
        status = pyc_group_execute(group, &call, &signature);
    if (status != PYC_OK || !all_have_it) {
        pyc_shared_array_free(*array);
        *array = NULL;
    }
    return status;
}

pyc_status pyc_group_share_array(pyc_group *group, uint64_t bytes, pyc_shared_array **array) {
    *array = NULL;
    PYC_TRY(pyc_check_owner(group));
    PYC_TRY(pyc_turn_take(group));
    pyc_status status = share(group, bytes, array);
    pyc_turn_pass(group);
    return status;
}
