/* Checks a collective's arguments, and turns them into a signature. */
#include "api/checks.h"
#include "coll/turn.h"
#include "fault/membership.h"
#include "schedule/shape.h"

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

static pyc_side side_here(const pyc_group *group, const pyc_call *call, pyc_side side) {
    if (side != PYC_ALL_PIECES_AT_ROOT)
        return side;
    return call->root == group->rank ? PYC_ALL_PIECES : PYC_NO_PIECE;
}

static pyc_status check_side(const pyc_group *group, const pyc_call *call, pyc_side side,
                             const void *data, const pyc_part *parts) {
    if (parts && side != PYC_ALL_PIECES)
        return pyc_fail(PYC_ERROR_VALUE, "%s takes no such table of parts on this rank",
                        pyc_collective_name(call->collective));
    for (int32_t rank = 0; parts && rank < group->size; rank++)
        PYC_TRY(pyc_check_array(call->dtype, parts[rank].data, parts[rank].count, 1));
    if (parts || side == PYC_NO_PIECE)
        return PYC_OK;
    return pyc_check_array(call->dtype, data, call->count,
                           side == PYC_ALL_PIECES ? group->size : 1);
}

static uint64_t own_count(const pyc_group *group, const pyc_call *call, const pyc_part *parts) {
    return parts ? parts[group->rank].count : call->count;
}

static pyc_status check(const pyc_group *group, const pyc_call *call) {
    if (!pyc_collective_has_algorithm(call->collective, call->algorithm))
        return pyc_fail(PYC_ERROR_VALUE, "%s has no algorithm '%s'",
                        pyc_collective_name(call->collective), pyc_algorithm_name(call->algorithm));
    if ((unsigned)call->dtype >= PYC_DTYPE_COUNT || (unsigned)call->op >= PYC_OP_COUNT ||
        (unsigned)call->intent >= PYC_INTENT_COUNT || call->timeout_ns < 0)
        return pyc_fail(PYC_ERROR_VALUE,
                        "the dtype, the op, the intent or the timeout is out of range");
    const pyc_shape *shape = pyc_shape_of(call->collective);
    if (shape->reduces && !pyc_op_supports(call->op, call->dtype))
        return refuse_op(call);
    PYC_TRY(pyc_check_rank(group, "the root", call->root));
    PYC_TRY(check_side(group, call, side_here(group, call, shape->input), call->input,
                       call->input_parts));
    PYC_TRY(
        check_side(group, call, side_here(group, call, shape->data), call->data, call->data_parts));
    uint64_t read = own_count(group, call, call->input_parts),
             written = own_count(group, call, call->data_parts);
    if (read != written)
        return pyc_fail(PYC_ERROR_VALUE,
                        "this rank's own piece has %" PRIu64
                        " elements in the input of %s, but %" PRIu64
                        " in its output; make them equal",
                        read, pyc_collective_name(call->collective), written);
    return PYC_OK;
}

/* Even pieces sign the same with a table as without. */
static void sign_pieces(const pyc_group *group, const pyc_part *parts, pyc_signature *signature) {
    uint64_t total = 0, hash = 0;
    bool is_even = true;
    for (int32_t rank = 0; rank < group->size; rank++) {
        total += parts[rank].count;
        hash = pyc_hash_word(hash + 1, parts[rank].count);
        is_even &= parts[rank].count == parts[0].count;
    }
    signature->count = is_even ? parts[0].count : total;
    signature->unevenness = is_even ? 0 : (uint32_t)(hash >> 32) | 1;
}

static pyc_signature sign(const pyc_group *group, const pyc_call *call) {
    const pyc_shape *shape = pyc_shape_of(call->collective);
    pyc_signature signature = {.count = own_count(group, call, call->input_parts),
                               .root = call->root,
                               .collective = (uint8_t)call->collective,
                               .op = call->op,
                               .intent = call->intent,
                               .count_is_local = shape->counts_by_pair,
                               .dtype = (uint8_t)call->dtype,
                               .algorithm = (uint8_t)call->algorithm};
    const pyc_part *parts = call->input_parts ? call->input_parts : call->data_parts;
    if (parts && !shape->counts_by_pair)
        sign_pieces(group, parts, &signature);
    memcpy(&signature.detail, call->type_label, sizeof signature.detail);
    if (call->op == PYC_OP_PREMUL_SUM) {
        signature.unevenness ^=
            shape->has_root ? 0 : (uint32_t)(pyc_hash_word(0, signature.detail) >> 32);
        memcpy(&signature.detail, &call->factor, sizeof signature.detail);
    }
    return signature;
}

pyc_status pyc_group_refuse(pyc_group *group, pyc_collective collective) {
    PYC_TRY(pyc_check_owner(group));
    pyc_signature signature = {.collective = (uint8_t)(collective | PYC_SIGNATURE_REFUSED_BIT)};
    return pyc_group_submit(group, NULL, &signature);
}

static pyc_status check_or_refuse(pyc_group *group, const pyc_call *call) {
    PYC_TRY(pyc_check_owner(group));
    if (check(group, call) == PYC_OK)
        return PYC_OK;
    pyc_error cause = *pyc_last_error(); /* a signal handler may replace it */
    PYC_TRY(pyc_group_refuse(group, call->collective));
    return pyc_fail_with(&cause);
}

pyc_status pyc_group_call(pyc_group *group, const pyc_call *call) {
    PYC_TRY(check_or_refuse(group, call));
    pyc_signature signature = sign(group, call);
    return pyc_group_submit(group, call, &signature);
}

static bool may_be_prompt(const pyc_group *group, const pyc_call *call) {
    return group->fork_generation == pyc_fork_generation && !group->is_crowded && !group->journal &&
           !call->input_parts && !call->data_parts && check(group, call) == PYC_OK &&
           call->count * pyc_dtype_bytes(call->dtype) <= group->segment.payload_bytes;
}

pyc_status pyc_group_call_promptly(pyc_group *group, const pyc_call *call,
                                   void (*on_delay)(void *context), void *context) {
    if (!may_be_prompt(group, call) || !pyc_turn_try_take(group)) {
        on_delay(context);
        return pyc_group_call(group, call);
    }
    pyc_signature signature = sign(group, call);
    group->on_delay = on_delay;
    group->delay_context = context;
    pyc_status status = pyc_group_run_in_turn(group, call, &signature);
    group->on_delay = NULL;
    pyc_turn_pass(group);
    return status;
}

pyc_status pyc_group_start_call(pyc_group *group, const pyc_call *call, pyc_work **work) {
    PYC_TRY(check_or_refuse(group, call));
    pyc_signature signature = sign(group, call);
    return pyc_queue_add(group, call, &signature, work);
}

void pyc_group_hurry(pyc_group *group, int64_t waited_ns) {
    if (waited_ns)
        group->queue.patience_ns = waited_ns;
    group->queue.deadline_ns = waited_ns ? pyc_now_ns() : 0;
}

void pyc_group_abort(pyc_group *group, pyc_status status, const char *message) {
    if (group->fork_generation != pyc_fork_generation)
        return;
    bool breaks = status >= PYC_ERROR_MISMATCH && status <= PYC_ERROR_SYSTEM;
    pyc_fail(breaks ? status : PYC_ERROR_PEER_LOST, "%s", message);
    pyc_error cause = *pyc_last_error();
    pyc_context_lock(group->node);
    if (!group->health.is_closed)
        pyc_health_fail_here(group, &cause);
    group->health.was_reported = true;
    pyc_context_unlock(group->node);
}
