/* Checks a call's arguments, and turns it into a signature. */
#include "base/error.h"
#include "engine/group.h"
#include "schedule/selection.h"

#include <inttypes.h>

static pyc_status refuse_op(const pyc_call *call) {
    pyc_error error = {.status = PYC_ERROR_TYPE};
    pyc_error_append(&error,
                     "ReduceOp.%s is not defined for %s. That dtype has:", pyc_op_name(call->op),
                     pyc_dtype_name(call->dtype));
    const char *separator = " ";
    for (pyc_op op = 0; op < PYC_OP_COUNT; op++) {
        if (pyc_op_supports(op, call->dtype)) {
            pyc_error_append(&error, "%s%s", separator, pyc_op_name(op));
            separator = ", ";
        }
    }
    pyc_error_append(&error, "%s", call->dtype == PYC_DTYPE_BYTES ? " no op." : ".");
    return pyc_fail_with(&error);
}

static pyc_status check(const pyc_group *group, const pyc_call *call) {
    if (!pyc_collective_has_algorithm(call->collective, call->algorithm))
        return pyc_fail(PYC_ERROR_VALUE, "%s has no algorithm '%s'",
                        pyc_collective_name(call->collective), pyc_algorithm_name(call->algorithm));
    if ((unsigned)call->dtype >= PYC_DTYPE_COUNT || (unsigned)call->op >= PYC_OP_COUNT)
        return pyc_fail(PYC_ERROR_VALUE, "the dtype or the op is not a value of its enum");
    if (pyc_collective_reduces(call->collective) && !pyc_op_supports(call->op, call->dtype))
        return refuse_op(call);
    if (call->root < 0 || call->root >= group->size)
        return pyc_fail(PYC_ERROR_VALUE, "the root must be a rank from 0 to %d, not %d",
                        group->size - 1, call->root);
    uint64_t bytes;
    if (__builtin_mul_overflow(call->count, pyc_dtype_bytes(call->dtype), &bytes) ||
        bytes > INT64_MAX || (bytes && !call->data))
        return pyc_fail(PYC_ERROR_VALUE, "there is no array of %" PRIu64 " elements at %p",
                        call->count, call->data);
    return PYC_OK;
}

pyc_status pyc_group_refuse(pyc_group *group, pyc_collective collective) {
    pyc_signature signature = {.collective = (uint8_t)(collective | PYC_SIGNATURE_REFUSED_BIT)};
    return pyc_group_submit(group, NULL, &signature);
}

pyc_status pyc_group_call(pyc_group *group, const pyc_call *call) {
    pyc_status status = check(group, call);
    if (status != PYC_OK) {
        PYC_TRY(pyc_group_refuse(group, call->collective));
        return check(group, call); /* a signal handler may have replaced the last error */
    }
    pyc_signature signature = {.count = call->count,
                               .root = call->root,
                               .collective = (uint8_t)call->collective,
                               .op = (uint8_t)call->op,
                               .dtype = (uint8_t)call->dtype,
                               .algorithm = (uint8_t)call->algorithm};
    if (call->op == PYC_OP_PREMUL_SUM)
        memcpy(&signature.detail, &call->factor, sizeof signature.detail);
    else if (call->dtype == PYC_DTYPE_BYTES)
        memcpy(&signature.detail, call->type_label, sizeof signature.detail);
    return pyc_group_submit(group, call, &signature);
}
