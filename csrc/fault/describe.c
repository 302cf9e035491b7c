#include "fault/describe.h"

#include "base/error.h"
#include "fault/membership.h"
#include "schedule/shape.h"

#include <inttypes.h>

/* More would push the remedy out of the message. All are still in the error's `ranks`. */
enum { MOST_RANKS_SPELLED_OUT = 6 };

#define SAME_CALLS_REMEDY "Every rank of a group must make the same calls, in the same order."

static void name_rank(pyc_error *error, const pyc_group *group, int32_t rank) {
    const pyc_member *member = &group->members[rank];
    pyc_error_append(error, "rank %d (%s)", member->name,
                     group->node->peers[member->peer].entry.label);
    pyc_error_blame(error, member->name);
}

static void name_elements(pyc_error *error, const pyc_signature *call) {
    pyc_error_append(error, "dtype=%s", pyc_dtype_name(call->dtype));
    if (call->op != PYC_OP_PREMUL_SUM && call->detail)
        pyc_error_append(error, " of %.8s", (const char *)&call->detail);
    pyc_error_append(error, ", count=%" PRIu64, call->count);
}

static void name_member(pyc_error *error, const pyc_group *group, const char *role, int32_t rank) {
    if (rank >= 0 && rank < group->size)
        pyc_error_append(error, "%s=%d, ", role, group->members[rank].name);
}

static void name_transfer(pyc_error *error, const pyc_group *group, const pyc_signature *call) {
    bool is_send = call->collective == PYC_SIGNATURE_SEND;
    pyc_error_append(error, is_send ? "send(" : "recv(");
    name_member(error, group, is_send ? "dst" : "src", call->root);
    if (call->tag >= 0) /* the others carry objects */
        pyc_error_append(error, "tag=%" PRId64 ", ", call->tag);
    name_elements(error, call);
    pyc_error_append(error, ")");
}

static void name_collective(pyc_error *error, const pyc_group *group, const pyc_signature *call) {
    const pyc_shape *shape = pyc_shape_of(call->collective);
    pyc_error_append(error, "%s%s(", pyc_collective_name(call->collective),
                     call->intent == PYC_INTENT_OBJECTS ? " of objects" : "");
    if (shape->reduces) {
        double factor;
        memcpy(&factor, &call->detail, sizeof factor);
        pyc_error_append(error, "op=%s", pyc_op_name(call->op));
        if (call->op == PYC_OP_PREMUL_SUM)
            pyc_error_append(error, "(%.17g)", factor);
        pyc_error_append(error, ", ");
    }
    if (shape->has_root)
        name_member(error, group, "root", call->root);
    if (shape->data != PYC_NO_PIECE)
        name_elements(error, call);
    if (shape->input != PYC_NO_PIECE && !shape->has_root && call->unevenness)
        pyc_error_append(error, " in uneven pieces, pattern %08" PRIx32, call->unevenness);
    else if (shape->input != PYC_NO_PIECE)
        pyc_error_append(error, call->count_is_local ? " in its own piece" : " a rank");
    if (call->algorithm != PYC_ALGORITHM_AUTO)
        pyc_error_append(error, ", algorithm=%s", pyc_algorithm_name(call->algorithm));
    pyc_error_append(error, ")");
}

static void name_call(pyc_error *error, const pyc_group *group, const pyc_signature *call) {
    if (call->collective == PYC_SIGNATURE_CREATE) {
        pyc_error_append(error, "the creation of a group of %" PRIu64 " ranks", call->count);
    } else if (call->collective == PYC_SIGNATURE_TRANSFERS) {
        pyc_error_append(error, "a send or a receive");
    } else if (pyc_signature_is_transfer(call)) {
        name_transfer(error, group, call);
    } else {
        if (call->collective >= PYC_COLLECTIVE_COUNT)
            pyc_error_append(error, "%s(refused for a bad argument)",
                             pyc_collective_name(call->collective & ~PYC_SIGNATURE_REFUSED_BIT));
        else if (call->intent == PYC_INTENT_CUSTOM_OP)
            pyc_error_append(error, "a reduction with a custom op");
        else if (call->intent == PYC_INTENT_NEW_GROUP)
            pyc_error_append(error, "new_group()");
        else if (call->intent == PYC_INTENT_SHARED_ARRAY)
            pyc_error_append(error, "shared_empty()");
        else
            name_collective(error, group, call);
    }
}

static void name_numbered_call(pyc_error *error, const pyc_group *group,
                               const pyc_signature *call) {
    if (call->collective != PYC_SIGNATURE_CREATE && !pyc_signature_is_transfer(call))
        pyc_error_append(error, "call %" PRIu64 ", ", call->sequence);
    name_call(error, group, call);
}

pyc_error pyc_describe_call(const pyc_group *group, const pyc_signature *call) {
    pyc_error words = {0};
    name_call(&words, group, call);
    return words;
}

static void list_call(pyc_error *error, const pyc_group *group, int32_t rank,
                      const pyc_signature *call) {
    pyc_error_append(error, "  ");
    name_rank(error, group, rank);
    pyc_error_append(error, ": ");
    name_numbered_call(error, group, call);
    pyc_error_append(error, "\n");
}

pyc_error pyc_describe_mismatch(const pyc_group *group, const pyc_signature *own, int32_t rank,
                                const pyc_signature *their) {
    pyc_error error = {.status = PYC_ERROR_MISMATCH};
    bool is_first = own->sequence == their->sequence && own->history == their->history;
    pyc_error_append(&error, is_first
                                 ? "the ranks made different calls:\n"
                                 : "the ranks made different calls at some point before these:\n");
    bool own_first = group->rank < rank;
    list_call(&error, group, own_first ? group->rank : rank, own_first ? own : their);
    list_call(&error, group, own_first ? rank : group->rank, own_first ? their : own);
    pyc_error_append(&error, SAME_CALLS_REMEDY);
    return error;
}

pyc_error pyc_describe_surplus(const pyc_group *group, int32_t rank, const pyc_signature *call,
                               int32_t other) {
    pyc_error error = {.status = PYC_ERROR_MISMATCH};
    pyc_error_append(&error, "the ranks made different calls:\n");
    list_call(&error, group, rank, call);
    pyc_error_append(&error, "  ");
    name_rank(&error, group, other);
    pyc_error_append(&error, ": exited or destroyed the group instead\n" SAME_CALLS_REMEDY);
    return error;
}

pyc_error pyc_describe_piece_mismatch(const pyc_group *group, const pyc_signature *own,
                                      const pyc_need *need) {
    pyc_error error = {.status = PYC_ERROR_MISMATCH};
    size_t element_bytes = pyc_dtype_bytes(own->dtype);
    pyc_error_append(&error,
                     "rank %d sends %" PRIu64 " elements where rank %d expects %" PRIu64 ":\n",
                     group->members[need->peers[0]].name, need->their_bytes / element_bytes,
                     group->members[group->rank].name, need->own_bytes / element_bytes);
    list_call(&error, group, need->peers[0], need->their);
    list_call(&error, group, group->rank, own);
    pyc_error_append(&error, "Each piece must have the same length at both its ends.");
    return error;
}

pyc_signature pyc_transfer_signature(bool is_send, int32_t rank, const pyc_envelope *envelope) {
    return (pyc_signature){.tag = envelope->tag,
                           .count = envelope->count,
                           .detail = envelope->label,
                           .root = rank,
                           .collective = is_send ? PYC_SIGNATURE_SEND : PYC_SIGNATURE_RECEIVE,
                           .dtype = (uint8_t)envelope->dtype};
}

pyc_error pyc_describe_transfer_mismatch(const pyc_group *group, const pyc_signature *receive,
                                         const pyc_signature *send) {
    pyc_error error = {.status = PYC_ERROR_MISMATCH};
    pyc_error_append(&error, "a receive does not fit its send:\n");
    list_call(&error, group, receive->root, send);
    list_call(&error, group, group->rank, receive);
    pyc_error_append(&error, "Give both the same dtype and number of elements.");
    return error;
}

pyc_error pyc_describe_backlog(const pyc_group *group, const pyc_signature *receive, int32_t rank) {
    pyc_error error = {.status = PYC_ERROR_SYSTEM};
    pyc_error_append(
        &error,
        "rank %d holds %d MiB of messages that it has not asked for, which is the limit, and ",
        group->members[group->rank].name, (int)(PYC_UNMATCHED_MAX_BYTES / PYC_MIB));
    name_rank(&error, group, rank);
    pyc_error_append(&error, " has sent more of them ahead of ");
    name_numbered_call(&error, group, receive);
    pyc_error_append(&error, ". Check the tags, or receive in about the order of sending.");
    return error;
}

pyc_error pyc_describe_loss(const pyc_group *group, const pyc_signature *call, int32_t rank,
                            pyc_loss loss) {
    static const struct {
        const char *event, *remedy;
    } WORDS[] = {
        [PYC_LOSS_DIED] = {"died", "Its output or the system log (out of memory?) may say why."},
        [PYC_LOSS_LEFT] = {"exited or destroyed the group",
                           "Look for an exception in its output, or for a loop that it ran fewer "
                           "times than the others."},
        [PYC_LOSS_UNREACHABLE] = {"accepts no connection",
                                  "It has ended, or a firewall rejects its port; PYC10D_PORT_RANGE "
                                  "chooses the ports."},
        [PYC_LOSS_LINK_CLOSED] =
            {"closed its link",
             "It has ended, or something between the hosts reset the connection."},
    };
    pyc_error error = {.status = PYC_ERROR_PEER_LOST};
    const pyc_error *cause = loss == PYC_LOSS_LEFT ? group->members[rank].cause : NULL;
    if (cause) {
        error = *cause;
        error.status = PYC_ERROR_PEER_LOST;
        pyc_error_append(&error, " After that, rank %d left, and is needed for ",
                         group->members[rank].name);
        name_numbered_call(&error, group, call);
        pyc_error_append(&error, ".");
        return error;
    }
    name_rank(&error, group, rank);
    pyc_error_append(&error, " %s, but is needed for ", WORDS[loss].event);
    name_numbered_call(&error, group, call);
    pyc_error_append(&error, ". %s", WORDS[loss].remedy);
    return error;
}

/* In the order of blame: a late rank may only be waiting for a silent one. */
typedef enum { SILENT, LATE, PRESENT } attendance;

static attendance own_attendance(const pyc_group *group, int32_t rank, const pyc_signature *call,
                                 int64_t probed_ns) {
    const pyc_member *member = &group->members[rank];
    if (rank == group->rank || member->farewell)
        return PRESENT;
    if (member->alive_ns < probed_ns)
        return group->node->peers[member->peer].gone_ns ? PRESENT : SILENT;
    if (pyc_signature_is_transfer(call))
        return call->collective == PYC_SIGNATURE_TRANSFERS || call->root == PYC_ANY_RANK ||
                       call->root == rank
                   ? LATE
                   : PRESENT;
    return member->alive_calls <= call->sequence ? LATE : PRESENT;
}

/* The end of the chain of transfers in which the rank waits, or itself if there is none. */
static int32_t holdup_of(const pyc_group *group, int32_t rank) {
    int32_t last = rank;
    for (int32_t hops = 0; hops < group->size && last != group->rank; hops++) {
        if (group->members[last].awaited_rank == last)
            return last;
        last = group->members[last].awaited_rank;
    }
    return rank;
}

static attendance attendance_of(const pyc_group *group, int32_t rank, const pyc_signature *call,
                                int64_t probed_ns) {
    if (own_attendance(group, rank, call, probed_ns) == SILENT)
        return SILENT;
    for (int32_t late = 0; late < group->size; late++) {
        if (own_attendance(group, late, call, probed_ns) == LATE && holdup_of(group, late) == rank)
            return LATE;
    }
    return PRESENT;
}

static attendance worst_attendance(const pyc_group *group, const pyc_signature *call,
                                   int64_t probed_ns) {
    attendance worst = PRESENT;
    for (int32_t rank = 0; rank < group->size; rank++)
        worst = PYC_MIN(worst, attendance_of(group, rank, call, probed_ns));
    return worst;
}

static void name_link_trouble(pyc_error *error, const pyc_group *group, int32_t rank) {
    const pyc_remote *remote = &group->node->peers[group->members[rank].peer];
    if (remote->dial_errno)
        pyc_error_append(error, " Connecting to %s port %u failed: %s.", remote->entry.ip,
                         remote->entry.port, strerror(remote->dial_errno));
}

pyc_error pyc_describe_wait(const pyc_group *group, const pyc_signature *call, const char *outcome,
                            int64_t timeout_ns, int32_t awaited_rank, int64_t probed_ns) {
    pyc_error error = {.status = PYC_ERROR_TIMEOUT};
    if (pyc_signature_is_transfer(call)) /* the others will see this too, and made no such call */
        pyc_error_append(&error, "on rank %d, ", group->members[group->rank].name);
    pyc_error_append(&error, "%s after %g s in ", outcome, (double)timeout_ns / PYC_SECOND);
    name_numbered_call(&error, group, call);

    attendance worst = worst_attendance(group, call, probed_ns);
    const pyc_group *parent = pyc_health_parent(group);
    if (worst == LATE && parent && worst_attendance(parent, call, probed_ns) == SILENT) {
        pyc_error_append(&error, ", whose late ranks may be waiting outside the group");
        group = parent;
        worst = SILENT;
        awaited_rank = PYC_NOBODY;
    }
    int32_t guilty = 0;
    for (int32_t rank = 0; rank < group->size; rank++) {
        if (worst == PRESENT ? rank != awaited_rank
                             : attendance_of(group, rank, call, probed_ns) != worst)
            continue;
        if (guilty++ < MOST_RANKS_SPELLED_OUT) {
            pyc_error_append(&error, guilty == 1 ? ": " : ", ");
            name_rank(&error, group, rank);
        } else {
            pyc_error_blame(&error, group->members[rank].name);
        }
    }
    if (guilty > MOST_RANKS_SPELLED_OUT)
        pyc_error_append(&error, " and %d more", guilty - MOST_RANKS_SPELLED_OUT);

    static const char *const FINDINGS[] = {
        [SILENT] =
            "did not answer: frozen, or cut off by the network. Check the process and its host.",
        [LATE] = ("answered, but had not reached the call. Look for a call skipped there, or give "
                  "slow work a longer timeout."),
        [PRESENT] = "answered and had reached the call, but no data moved. Check the network.",
    };
    pyc_error_append(&error, " %s", FINDINGS[worst]);
    if (awaited_rank != PYC_NOBODY)
        name_link_trouble(&error, group, awaited_rank);
    return error;
}

pyc_error pyc_describe_own_failure(const pyc_group *group, const pyc_error *cause) {
    pyc_error error = {.status = cause->status};
    name_rank(&error, group, group->rank);
    pyc_error_append(&error, " gave up: %s", cause->message);
    return error;
}
