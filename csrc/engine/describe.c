#include "engine/describe.h"

#include "base/error.h"
#include "schedule/selection.h"

#include <inttypes.h>

/* More would push the remedy out of the message. All are still in the error's `ranks`. */
enum { MOST_RANKS_SPELLED_OUT = 6 };

#define SAME_CALLS_REMEDY "Every rank of a group must make the same calls, in the same order."

static void name_rank(pyc_error *error, const pyc_group *group, int32_t rank) {
    int32_t peer = group->members[rank].peer;
    pyc_error_append(error, "rank %d (%s)", peer, group->node->peers[peer].entry.label);
    pyc_error_blame(error, peer);
}

static void name_elements(pyc_error *error, const pyc_signature *call) {
    pyc_error_append(error, "dtype=%s", pyc_dtype_name(call->dtype));
    if (call->dtype == PYC_DTYPE_BYTES)
        pyc_error_append(error, " of %.8s", (const char *)&call->detail);
    pyc_error_append(error, ", count=%" PRIu64, call->count);
}

static void name_call(pyc_error *error, const pyc_group *group, const pyc_signature *call) {
    pyc_collective collective = call->collective & ~PYC_SIGNATURE_REFUSED_BIT;
    if (call->collective == PYC_SIGNATURE_CREATE) {
        pyc_error_append(error, "the creation of a group of %" PRIu64 " ranks", call->count);
        return;
    }
    pyc_error_append(error, "%s(", pyc_collective_name(collective));
    if (call->collective & PYC_SIGNATURE_REFUSED_BIT) {
        pyc_error_append(error, "refused for a bad argument)");
        return;
    }
    if (pyc_collective_reduces(collective)) {
        double factor;
        memcpy(&factor, &call->detail, sizeof factor);
        pyc_error_append(error, "op=%s", pyc_op_name(call->op));
        if (call->op == PYC_OP_PREMUL_SUM)
            pyc_error_append(error, "(%.17g)", factor);
        pyc_error_append(error, ", ");
    }
    if (pyc_collective_has_root(collective) && call->root >= 0 && call->root < group->size)
        pyc_error_append(error, "root=%d, ", group->members[call->root].peer);
    if (collective != PYC_COLLECTIVE_BARRIER)
        name_elements(error, call);
    if (call->algorithm != PYC_ALGORITHM_AUTO)
        pyc_error_append(error, ", algorithm=%s", pyc_algorithm_name(call->algorithm));
    pyc_error_append(error, ")");
}

static void name_numbered_call(pyc_error *error, const pyc_group *group,
                               const pyc_signature *call) {
    if (call->collective != PYC_SIGNATURE_CREATE)
        pyc_error_append(error, "call %" PRIu64 ", ", call->sequence);
    name_call(error, group, call);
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
    name_rank(&error, group, rank);
    pyc_error_append(&error, " %s, but is needed for ", WORDS[loss].event);
    name_numbered_call(&error, group, call);
    pyc_error_append(&error, ". %s", WORDS[loss].remedy);
    return error;
}

/* In the order of blame: a late rank may only be waiting for a silent one. */
typedef enum { SILENT, LATE, PRESENT } attendance;

static attendance attendance_of(const pyc_group *group, int32_t rank, const pyc_signature *call,
                                int64_t probed_ns) {
    const pyc_member *member = &group->members[rank];
    if (rank == group->rank || member->farewell)
        return PRESENT;
    if (member->alive_ns < probed_ns)
        return group->node->peers[member->peer].gone_ns ? PRESENT : SILENT;
    return member->alive_calls <= call->sequence ? LATE : PRESENT;
}

static void name_link_trouble(pyc_error *error, const pyc_group *group, int32_t rank) {
    const pyc_remote *remote = &group->node->peers[group->members[rank].peer];
    if (remote->dial_errno)
        pyc_error_append(error, " Connecting to %s port %u failed: %s.", remote->entry.ip,
                         remote->entry.port, strerror(remote->dial_errno));
}

pyc_error pyc_describe_timeout(const pyc_group *group, const pyc_signature *call,
                               int32_t awaited_rank, int64_t probed_ns) {
    pyc_error error = {.status = PYC_ERROR_TIMEOUT};
    pyc_error_append(&error, "timed out after %g s in ", (double)group->timeout_ns / PYC_SECOND);
    name_numbered_call(&error, group, call);

    attendance worst = PRESENT;
    for (int32_t rank = 0; rank < group->size; rank++)
        worst = PYC_MIN(worst, attendance_of(group, rank, call, probed_ns));
    int32_t guilty = 0;
    for (int32_t rank = 0; rank < group->size; rank++) {
        if (worst == PRESENT ? rank != awaited_rank
                             : attendance_of(group, rank, call, probed_ns) != worst)
            continue;
        if (guilty++ < MOST_RANKS_SPELLED_OUT) {
            pyc_error_append(&error, guilty == 1 ? ": " : ", ");
            name_rank(&error, group, rank);
        } else {
            pyc_error_blame(&error, group->members[rank].peer);
        }
    }
    if (guilty > MOST_RANKS_SPELLED_OUT)
        pyc_error_append(&error, " and %d more", guilty - MOST_RANKS_SPELLED_OUT);

    static const char *const FINDINGS[] = {
        [SILENT] =
            "did not answer: frozen, or cut off by the network. Check the process and its host.",
        [LATE] = "answered, but had not reached the call. Look for a call skipped there, or give "
                 "slow work a longer timeout.",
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
