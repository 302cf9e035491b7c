#include "fault/describe.h"

#include "base/error.h"
#include "schedule/shape.h"

#include <inttypes.h>

/* More would push the remedy out of the message. All are still in the error's `ranks`. */
enum { MOST_RANKS_SPELLED_OUT = 6, MOST_BLOCKED_CALLS = 3 };

#define SAME_CALLS_REMEDY "Every rank of a group must make the same calls, in the same order."

static void name_peer(pyc_error *error, const pyc_remote *remote, int32_t name) {
    pyc_error_append(error, "rank %d (%s)", name, remote->entry.label);
    pyc_error_blame(error, name);
}

static void name_rank(pyc_error *error, const pyc_team *team, int32_t rank) {
    name_peer(error, pyc_team_remote(team, rank), team->names[rank]);
}

static void name_elements(pyc_error *error, const pyc_signature *call) {
    pyc_error_append(error, "dtype=%s", pyc_dtype_name(call->dtype));
    if (call->op != PYC_OP_PREMUL_SUM && call->detail)
        pyc_error_append(error, " of %.8s", (const char *)&call->detail);
    pyc_error_append(error, ", count=%" PRIu64, call->count);
}

static void name_member(pyc_error *error, const pyc_team *team, const char *role, int32_t rank) {
    if (rank >= 0 && rank < team->size)
        pyc_error_append(error, "%s=%d, ", role, team->names[rank]);
}

static void name_transfer(pyc_error *error, const pyc_team *team, const pyc_signature *call) {
    bool is_send = call->collective == PYC_SIGNATURE_SEND;
    pyc_error_append(error, is_send                            ? "send("
                            : call->op == PYC_SIGNATURE_PROBES ? "probe("
                                                               : "recv(");
    name_member(error, team, is_send ? "dst" : "src", call->root);
    if (call->tag >= 0) /* the others carry lists of objects */
        pyc_error_append(error, "tag=%" PRId64 ", ", call->tag);
    else if (call->tag == PYC_ANY_TAG)
        pyc_error_append(error, "any tag, ");
    if (call->op == PYC_SIGNATURE_ANY_COUNT && call->detail)
        pyc_error_append(error, "an %.8s of ", (const char *)&call->detail);
    if (call->op)
        pyc_error_append(error, "any size");
    else
        name_elements(error, call);
    pyc_error_append(error, ")");
}

static void name_collective(pyc_error *error, const pyc_team *team, const pyc_signature *call) {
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
        name_member(error, team, "root", call->root);
    if (shape->data != PYC_NO_BLOCK)
        name_elements(error, call);
    if (shape->input != PYC_NO_BLOCK && !shape->has_root && call->unevenness)
        pyc_error_append(error, " in uneven blocks, pattern %08" PRIx32, call->unevenness);
    else if (shape->input != PYC_NO_BLOCK)
        pyc_error_append(error, call->count_is_local ? " in its own block" : " per rank");
    if (call->algorithm != PYC_ALGORITHM_AUTO)
        pyc_error_append(error, ", algorithm=%s", pyc_algorithm_name(call->algorithm));
    pyc_error_append(error, ")");
}

static void name_call(pyc_error *error, const pyc_team *team, const pyc_signature *call) {
    if (call->collective == PYC_SIGNATURE_CREATE) {
        pyc_error_append(error, "the creation of a group of %" PRIu64 " ranks", call->count);

    } else if (pyc_signature_is_transfer(call)) {
        name_transfer(error, team, call);
    } else {
        if (call->collective >= PYC_COLLECTIVE_COUNT)
            pyc_error_append(error, "%s(refused for a bad argument)",
                             pyc_collective_name(call->collective & ~PYC_SIGNATURE_REFUSED_BIT));
        else if (call->intent == PYC_INTENT_CUSTOM_OP)
            pyc_error_append(error, "a reduction with a custom op");
        else if (call->intent == PYC_INTENT_OBJECTS && call->detail) /* its label is its root */
            pyc_error_append(error, "gather of objects(root=%.8s)", (const char *)&call->detail);
        else if (call->intent == PYC_INTENT_NEW_GROUP)
            pyc_error_append(error, "new_group()");
        else if (call->intent == PYC_INTENT_SHARED_ARRAY)
            pyc_error_append(error, "shared_empty()");
        else
            name_collective(error, team, call);
    }
}

static void name_numbered_call(pyc_error *error, const pyc_team *team, const pyc_signature *call) {
    if (call->collective != PYC_SIGNATURE_CREATE && !pyc_signature_is_transfer(call))
        pyc_error_append(error, "call %" PRIu64 ", ", call->sequence);
    name_call(error, team, call);
}

pyc_error pyc_describe_call(const pyc_team *team, const pyc_signature *call) {
    pyc_error words = {0};
    name_call(&words, team, call);
    return words;
}

static void list_call(pyc_error *error, const pyc_team *team, int32_t rank,
                      const pyc_signature *call) {
    pyc_error_append(error, "  ");
    name_rank(error, team, rank);
    pyc_error_append(error, ": ");
    name_numbered_call(error, team, call);
    pyc_error_append(error, "\n");
}

pyc_error pyc_describe_mismatch(const pyc_team *team, const pyc_signature *own, int32_t rank,
                                const pyc_signature *their) {
    pyc_error error = {.status = PYC_ERROR_MISMATCH};
    bool is_first = own->sequence == their->sequence && own->history == their->history;
    pyc_error_append(&error, is_first
                                 ? "the ranks made different calls:\n"
                                 : "the ranks made different calls at some point before these:\n");
    bool own_first = team->rank < rank;
    list_call(&error, team, own_first ? team->rank : rank, own_first ? own : their);
    list_call(&error, team, own_first ? rank : team->rank, own_first ? their : own);
    pyc_error_append(&error, SAME_CALLS_REMEDY);
    return error;
}

pyc_error pyc_describe_surplus(const pyc_team *team, int32_t rank, const pyc_signature *call,
                               int32_t other) {
    pyc_error error = {.status = PYC_ERROR_MISMATCH};
    pyc_error_append(&error, "the ranks made different calls:\n");
    list_call(&error, team, rank, call);
    pyc_error_append(&error, "  ");
    name_rank(&error, team, other);
    pyc_error_append(&error, ": exited or destroyed the group instead\n" SAME_CALLS_REMEDY);
    return error;
}

pyc_error pyc_describe_block_mismatch(const pyc_team *team, const pyc_signature *own,
                                      const pyc_need *need) {
    pyc_error error = {.status = PYC_ERROR_MISMATCH};
    size_t element_bytes = pyc_dtype_bytes(own->dtype);
    pyc_error_append(&error,
                     "rank %d sends %" PRIu64 " elements where rank %d expects %" PRIu64 ":\n",
                     team->names[need->peers[0]], need->their_bytes / element_bytes,
                     team->names[team->rank], need->own_bytes / element_bytes);
    list_call(&error, team, need->peers[0], need->their);
    list_call(&error, team, team->rank, own);
    pyc_error_append(&error, "Each block must have the same length at both its ends.");
    return error;
}

pyc_error pyc_describe_transfer_mismatch(const pyc_team *team, const pyc_signature *receive,
                                         const pyc_signature *send) {
    pyc_error error = {.status = PYC_ERROR_MISMATCH};
    pyc_error_append(&error, "a receive does not fit its send:\n");
    list_call(&error, team, receive->root, send);
    list_call(&error, team, team->rank, receive);
    pyc_error_append(&error, "Give both the same dtype and number of elements.");
    return error;
}

pyc_error pyc_describe_backlog(const pyc_team *team, const pyc_signature *receive, int32_t rank,
                               uint64_t limit_bytes) {
    pyc_error error = {.status = PYC_ERROR_SYSTEM};
    pyc_error_append(
        &error,
        "rank %d holds %d MiB of messages that it has not asked for, which is the limit, and ",
        team->names[team->rank], (int)(limit_bytes / PYC_MIB));
    name_rank(&error, team, rank);
    pyc_error_append(&error, " has sent more of them ahead of ");
    name_numbered_call(&error, team, receive);
    pyc_error_append(&error, ". Check the tags, or receive in about the order of sending.");
    return error;
}

pyc_error pyc_describe_loss(const pyc_membership *membership, const pyc_signature *call,
                            int32_t rank, pyc_loss loss) {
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
    const pyc_team *team = membership->team;
    const pyc_error *cause = loss == PYC_LOSS_LEFT ? membership->members[rank].cause : NULL;
    if (cause) {
        error = *cause;
        error.status = PYC_ERROR_PEER_LOST;
        pyc_error_append(&error, " After that, rank %d left, and is needed for ",
                         team->names[rank]);
        name_numbered_call(&error, team, call);
        pyc_error_append(&error, ".");
        return error;
    }
    name_rank(&error, team, rank);
    bool is_transfer = pyc_signature_is_transfer(call);
    bool is_from_any = is_transfer && call->root == PYC_ANY_RANK;
    bool is_bystander = is_transfer && !is_from_any && call->root != rank;
    pyc_error_append(&error, " %s, %s ", WORDS[loss].event,
                     is_bystander  ? "which breaks the whole group, and so"
                     : is_from_any ? "and may have been needed for"
                                   : "but is needed for");
    name_numbered_call(&error, team, call);
    if (is_transfer) /* the others will see this, and made no such call */
        pyc_error_append(&error, " on rank %d", team->names[team->rank]);
    pyc_error_append(&error, ". %s", WORDS[loss].remedy);
    if (is_bystander)
        pyc_error_append(&error, " For transfers between the other ranks to go on, create the "
                                 "group with keep_going=True.");
    return error;
}

pyc_error pyc_describe_own_failure(const pyc_context *context, int32_t name,
                                   const pyc_error *cause) {
    pyc_error error = {.status = cause->status};
    name_peer(&error, &context->peers[context->self], name);
    pyc_error_append(&error, " gave up: %s", cause->message);
    return error;
}

/* ---- Who is to blame for a stall ---- */

/* In the order of blame: a late rank may only be waiting for a silent one. */
typedef enum { SILENT, LATE, PRESENT } attendance;

static attendance own_attendance(const pyc_stall *stall, int32_t rank) {
    const pyc_team *team = stall->membership->team;
    const pyc_member *member = &stall->membership->members[rank];
    pyc_roll_answer answer = pyc_roll_call_answer_of(stall->membership, stall->roll_call, rank);
    if (rank == team->rank || answer != PYC_ROLL_ANSWERED)
        return answer == PYC_ROLL_SILENT ? SILENT : PRESENT;
    if (pyc_signature_is_transfer(stall->call))
        return stall->call->root == PYC_ANY_RANK || stall->call->root == rank ? LATE : PRESENT;
    return member->activity.calls <= stall->call->sequence ? LATE : PRESENT;
}

/* The end of the chain of transfers in which the rank waits, or itself if there is none. */
static int32_t holdup_of(const pyc_membership *membership, int32_t rank) {
    const pyc_team *team = membership->team;
    int32_t last = rank;
    for (int32_t hops = 0; hops < team->size && last != team->rank; hops++) {
        const pyc_activity *activity = &membership->members[last].activity;
        int32_t next = activity->blocked_in.root;
        if (!activity->is_blocked || !pyc_signature_is_transfer(&activity->blocked_in) ||
            next < 0 || next >= team->size || next == last)
            return last;
        last = next;
    }
    return rank;
}

static attendance attendance_of(const pyc_stall *stall, int32_t rank) {
    if (own_attendance(stall, rank) == SILENT)
        return SILENT;
    for (int32_t late = 0; late < stall->membership->team->size; late++) {
        if (holdup_of(stall->membership, late) == rank && own_attendance(stall, late) == LATE)
            return LATE;
    }
    return PRESENT;
}

static attendance worst_attendance(const pyc_stall *stall) {
    attendance worst = PRESENT;
    for (int32_t rank = 0; rank < stall->membership->team->size; rank++)
        worst = PYC_MIN(worst, attendance_of(stall, rank));
    return worst;
}

static void name_the_guilty(pyc_error *error, const pyc_stall *stall, attendance worst) {
    const pyc_team *team = stall->membership->team;
    int32_t guilty = 0;
    for (int32_t rank = 0; rank < team->size; rank++) {
        if (worst == PRESENT ? rank != stall->awaited_rank : attendance_of(stall, rank) != worst)
            continue;
        if (guilty++ < MOST_RANKS_SPELLED_OUT) {
            pyc_error_append(error, guilty == 1 ? ": " : ", ");
            name_rank(error, team, rank);
        } else {
            pyc_error_blame(error, team->names[rank]);
        }
    }
    if (guilty > MOST_RANKS_SPELLED_OUT)
        pyc_error_append(error, " and %d more", guilty - MOST_RANKS_SPELLED_OUT);
}

static void name_blocked_calls(pyc_error *error, const pyc_stall *stall) {
    const pyc_team *team = stall->membership->team;
    for (int32_t rank = 0, named = 0; rank < team->size && named < MOST_BLOCKED_CALLS; rank++) {
        const pyc_activity *activity = &stall->membership->members[rank].activity;
        if (own_attendance(stall, rank) != LATE || !activity->is_blocked)
            continue;
        pyc_error_append(error, " Rank %d is blocked in ", team->names[rank]);
        name_numbered_call(error, team, &activity->blocked_in);
        pyc_error_append(error, ".");
        named++;
    }
}

static void name_link_trouble(pyc_error *error, const pyc_remote *remote) {
    if (remote->dial_errno)
        pyc_error_append(error, " Connecting to %s port %u failed: %s.", remote->entry.ip,
                         remote->entry.port, strerror(remote->dial_errno));
}

pyc_error pyc_describe_stall(pyc_stall stall, const char *outcome) {
    static const char *const FINDINGS[] = {
        [SILENT] =
            "did not answer: frozen, or cut off by the network. Check the process and its host.",
        [LATE] = ("answered, but had not reached the call. Look for a call skipped there, or give "
                  "slow work a longer timeout."),
        [PRESENT] = "answered and had reached the call, but no data moved. Check the network.",
    };
    const pyc_team *team = stall.membership->team;
    pyc_error error = {.status = PYC_ERROR_TIMEOUT};
    if (pyc_signature_is_transfer(stall.call)) /* the others will see this, and made no such call */
        pyc_error_append(&error, "on rank %d, ", team->names[team->rank]);
    pyc_error_append(&error, "%s after %g s in ", outcome, (double)stall.idle_ns / PYC_SECOND);
    name_numbered_call(&error, team, stall.call);

    attendance worst = worst_attendance(&stall);
    pyc_stall outside = stall;
    outside.membership = stall.parent;
    outside.roll_call = stall.parent_roll_call;
    outside.awaited_rank = PYC_NOBODY;
    if (worst == LATE && stall.parent && worst_attendance(&outside) == SILENT) {
        pyc_error_append(&error, ", whose late ranks may be waiting outside the group");
        stall = outside;
        worst = SILENT;
    }
    name_the_guilty(&error, &stall, worst);
    pyc_error_append(&error, " %s", FINDINGS[worst]);
    if (worst == LATE)
        name_blocked_calls(&error, &stall);
    if (stall.awaited_rank != PYC_NOBODY)
        name_link_trouble(&error, pyc_team_remote(team, stall.awaited_rank));
    return error;
}
