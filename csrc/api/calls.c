/* The calls of pyc10d.h on contiguous memory, and their checks. */
#include "api/calls.h"

#include "api/work.h"
#include "schedule/shape.h"

#include <inttypes.h>
#include <stdlib.h>

/* ---- Checks ---- */

pyc_status pyc_check_op(pyc_op op, pyc_dtype dtype, const pyc_array *sample) {
    if (pyc_op_supports(op, dtype))
        return PYC_OK;
    pyc_error error = {.status = PYC_ERROR_TYPE};
    pyc_error_append(&error, "ReduceOp.%s is not defined for %s. %s", pyc_op_name(op),
                     pyc_element_name(dtype, sample),
                     dtype == PYC_DTYPE_BYTES ? "Convert to an integer dtype, float32 or float64"
                                              : "That dtype has");
    const char *separator = " ";
    for (pyc_op each = 0; each < PYC_OP_COUNT; each++) {
        if (pyc_op_supports(each, dtype)) {
            pyc_error_append(&error, "%s%s", separator, pyc_op_name(each));
            separator = ", ";
        }
    }
    pyc_error_append(&error, ".");
    return pyc_fail_with(&error);
}

static pyc_status check_rank(const pyc_team *team, const char *what, int32_t rank) {
    if (rank >= 0 && rank < team->size)
        return PYC_OK;
    return pyc_fail(PYC_ERROR_VALUE, "%s must be a rank from 0 to %d, not %d", what, team->size - 1,
                    rank);
}

pyc_status pyc_check_call(const pyc_team *team, const pyc_call *call, const pyc_array *sample) {
    if ((call->algorithm || (unsigned)call->collective >= PYC_COLLECTIVE_COUNT) &&
        !pyc_collective_has_algorithm(call->collective, call->algorithm))
        return pyc_fail(PYC_ERROR_VALUE, "%s has no algorithm '%s'",
                        pyc_collective_name(call->collective), pyc_algorithm_name(call->algorithm));
    if ((unsigned)call->dtype >= PYC_DTYPE_COUNT || (unsigned)call->op >= PYC_OP_COUNT ||
        (unsigned)call->intent >= PYC_INTENT_COUNT || call->timeout_ns < 0)
        return pyc_fail(PYC_ERROR_VALUE,
                        "the dtype, the op, the intent or the timeout is out of range");
    PYC_TRY(check_rank(team, "the root", call->root));
    if ((call->op == PYC_OP_AVG || call->op == PYC_OP_PREMUL_SUM) && pyc_is_scan(call->collective))
        return pyc_fail(PYC_ERROR_VALUE, "%s has no ReduceOp.%s; use SUM, and scale its result",
                        pyc_collective_name(call->collective), pyc_op_name(call->op));
    uint64_t read = call->input_parts ? call->input_parts[team->rank].count : call->count;
    uint64_t written = call->data_parts ? call->data_parts[team->rank].count : call->count;
    if (read == written)
        return PYC_OK;
    uint64_t unit = sample && call->dtype == PYC_DTYPE_BYTES ? PYC_MAX(sample->item_bytes, 1) : 1;
    return pyc_fail(PYC_ERROR_VALUE,
                    "rank %d's own block has %" PRIu64 " elements in the input of %s, but %" PRIu64
                    " in its output; make them equal",
                    team->rank, read / unit, pyc_collective_name(call->collective), written / unit);
}

pyc_status pyc_check_transfer(const pyc_team *team, const pyc_p2p_op *op, bool is_background) {
    if ((unsigned)op->dtype >= PYC_DTYPE_COUNT)
        return pyc_fail(PYC_ERROR_VALUE, "the dtype is out of range");
    if (op->is_send || op->peer != PYC_ANY_RANK)
        PYC_TRY(check_rank(team, "the peer", op->peer));
    if (op->flags >= 2 * PYC_RECEIVE_ANY_TAG)
        return pyc_fail(PYC_ERROR_VALUE, "the flags are out of range");
    if (op->is_send && op->peer == team->rank && !is_background &&
        !(op->flags & PYC_SEND_BUFFER_SELF))
        return pyc_fail(PYC_ERROR_VALUE,
                        "a blocking send to this very rank would wait for itself; use isend");
    return PYC_OK;
}

static pyc_status check_memory(pyc_dtype dtype, const void *data, uint64_t count, int32_t blocks) {
    uint64_t bytes;
    if (!__builtin_mul_overflow(count, pyc_dtype_bytes(dtype) * (uint64_t)blocks, &bytes) &&
        bytes <= INT64_MAX && (data || !bytes))
        return PYC_OK;
    return pyc_fail(PYC_ERROR_VALUE, "there is no array of %" PRIu64 " elements at %p", count,
                    data);
}

static pyc_status check_side(const pyc_team *team, const pyc_call *call, pyc_side side,
                             const void *data, const pyc_part *parts) {
    if (side == PYC_ALL_BLOCKS_AT_ROOT)
        side = call->root == team->rank ? PYC_ALL_BLOCKS : PYC_NO_BLOCK;
    if (parts && side != PYC_ALL_BLOCKS)
        return pyc_fail(PYC_ERROR_VALUE, "%s takes no such table of parts on this rank",
                        pyc_collective_name(call->collective));
    for (int32_t rank = 0; parts && rank < team->size; rank++)
        PYC_TRY(check_memory(call->dtype, parts[rank].data, parts[rank].count, 1));
    if (parts || side == PYC_NO_BLOCK)
        return PYC_OK;
    return check_memory(call->dtype, data, call->count, side == PYC_ALL_BLOCKS ? team->size : 1);
}

static pyc_status check(const pyc_team *team, const pyc_call *call) {
    PYC_TRY(pyc_check_call(team, call, NULL));
    const pyc_shape *shape = pyc_shape_of(call->collective);
    if (shape->reduces)
        PYC_TRY(pyc_check_op(call->op, call->dtype, NULL));
    PYC_TRY(check_side(team, call, shape->input, call->input, call->input_parts));
    return check_side(team, call, shape->data, call->data, call->data_parts);
}

/* ---- Collectives ---- */

static pyc_status resume_call(pyc_coll_request *request, pyc_task *task) {
    return request->stage == 0 ? pyc_task_begin_call(task, &request->call) : PYC_OK;
}

/* The call's tables follow it. */
static pyc_coll_request *new_request(const pyc_team *team, const pyc_call *call,
                                     bool is_background) {
    size_t table_bytes = (size_t)team->size * sizeof(pyc_part);
    bool has_tables = call->input_parts || call->data_parts;
    pyc_coll_request *request = malloc(sizeof *request + (has_tables ? 2 * table_bytes : 0));
    if (!request)
        return NULL;
    pyc_coll_request_init(request, resume_call, is_background, NULL);
    request->call = *call;
    request->is_small = !has_tables && call->count * pyc_dtype_bytes(call->dtype) <=
                                           PYC_SMALL_CALL_BYTES / (uint64_t)team->size;
    pyc_part *tables = (pyc_part *)(request + 1);
    if (call->input_parts)
        request->call.input_parts = memcpy(tables, call->input_parts, table_bytes);
    if (call->data_parts)
        request->call.data_parts = memcpy(tables + team->size, call->data_parts, table_bytes);
    return request;
}

static pyc_status start_call(pyc_group *group, const pyc_call *call, bool is_background,
                             pyc_work **work) {
    PYC_TRY(pyc_group_check_owner(group));
    if (check(&group->team, call) == PYC_OK)
        return pyc_group_start_collective(group, new_request(&group->team, call, is_background),
                                          work);
    pyc_error cause = *pyc_last_error();
    PYC_TRY(pyc_group_refuse(group, call->collective));
    return pyc_fail_with(&cause);
}

pyc_status pyc_group_start_call(pyc_group *group, const pyc_call *call, pyc_work **work) {
    return start_call(group, call, true, work);
}

pyc_status pyc_group_call_promptly(pyc_group *group, const pyc_call *call,
                                   void (*on_delay)(void *context), void *context) {
    pyc_work *work;
    PYC_TRY(start_call(group, call, false, &work));
    if (on_delay && !pyc_request_is_done(work))
        on_delay(context);
    return pyc_work_finish_call(work);
}

pyc_status pyc_group_call(pyc_group *group, const pyc_call *call) {
    return pyc_group_call_promptly(group, call, NULL, NULL);
}

pyc_status pyc_group_create(pyc_context *context, const pyc_group_options *options,
                            pyc_group **result) {
    pyc_group *group;
    pyc_work *work;
    if (pyc_group_start_create(context, options, &group, &work) == PYC_OK &&
        pyc_work_finish_call(work) == PYC_OK) {
        *result = group;
        return PYC_OK;
    }
    pyc_error cause = *pyc_last_error();
    pyc_group_free(group);
    return pyc_fail_with(&cause);
}

pyc_status pyc_group_share_array(pyc_group *group, uint64_t bytes, pyc_shared_array **array) {
    pyc_work *work;
    PYC_TRY(pyc_group_start_share_array(group, bytes, NULL, array, &work));
    return pyc_work_finish_call(work);
}

/* ---- Transfers ---- */

static pyc_status check_op(const pyc_team *team, const pyc_p2p_op *op, bool is_send,
                           bool may_wait_for_itself) {
    if (!op)
        return PYC_OK;
    if (op->is_send != is_send)
        return pyc_fail(PYC_ERROR_VALUE,
                        "is_send must be set for the send, and not for the receive");
    PYC_TRY(pyc_check_transfer(team, op, may_wait_for_itself));
    return check_memory(op->dtype, op->data, op->count, 1);
}

static pyc_p2p_request *new_transfer(const pyc_p2p_op *op, bool is_background) {
    pyc_p2p_request *request = malloc(sizeof *request);
    if (request)
        pyc_p2p_request_init(request, op, is_background);
    return request;
}

static pyc_status start_transfers(pyc_group *group, const pyc_p2p_op *send,
                                  const pyc_p2p_op *receive, bool is_background, pyc_work **work) {
    PYC_TRY(pyc_group_check_owner(group));
    if (!send && !receive)
        return pyc_fail(PYC_ERROR_VALUE, "there is neither a send nor a receive");
    PYC_TRY(check_op(&group->team, send, true, is_background || receive));
    PYC_TRY(check_op(&group->team, receive, false, true));
    if (send && receive)
        return pyc_group_post_pair(group, new_transfer(send, is_background),
                                   new_transfer(receive, is_background), work);
    return pyc_group_post(group, new_transfer(send ? send : receive, is_background), work);
}

pyc_status pyc_group_submit_transfers(pyc_group *group, const pyc_p2p_op *send,
                                      const pyc_p2p_op *receive, bool is_background,
                                      pyc_work **work) {
    if (!receive || receive->tag != PYC_ANY_TAG)
        return start_transfers(group, send, receive, is_background, work);
    pyc_p2p_op flagged = *receive;
    flagged.flags |= PYC_RECEIVE_ANY_TAG;
    return start_transfers(group, send, &flagged, is_background, work);
}

pyc_status pyc_group_start_transfer(pyc_group *group, const pyc_p2p_op *op, pyc_work **work) {
    return start_transfers(group, op->is_send ? op : NULL, op->is_send ? NULL : op, true, work);
}

pyc_status pyc_group_sendrecv(pyc_group *group, const pyc_p2p_op *send, const pyc_p2p_op *receive,
                              pyc_envelope *envelope) {
    if (receive && receive->flags & PYC_RECEIVE_ALLOCATE)
        return pyc_fail(PYC_ERROR_VALUE, "a receive that allocates needs a work to take its data "
                                         "from; use pyc_group_start_transfer");
    pyc_work *work;
    PYC_TRY(start_transfers(group, send, receive, false, &work));
    pyc_status status = pyc_work_wait(work, 0);
    if (envelope)
        *envelope = pyc_work_envelope(work);
    pyc_work_free(work);
    return status;
}

pyc_status pyc_group_transfer(pyc_group *group, const pyc_p2p_op *op, int32_t *peer) {
    pyc_envelope envelope = {.peer = op->peer};
    pyc_status status =
        pyc_group_sendrecv(group, op->is_send ? op : NULL, op->is_send ? NULL : op, &envelope);
    *peer = envelope.peer;
    return status;
}
