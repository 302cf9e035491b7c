/* Checks a transfer's arguments, and waits for work of either kind. */
#include "api/checks.h"
#include "fault/membership.h"

static pyc_status check(const pyc_group *group, const pyc_p2p_op *mail) {
    PYC_TRY(pyc_check_owner(group));
    if ((unsigned)mail->dtype >= PYC_DTYPE_COUNT)
        return pyc_fail(PYC_ERROR_VALUE, "the dtype is out of range");
    if (mail->is_send || mail->peer != PYC_ANY_RANK)
        PYC_TRY(pyc_check_rank(group, "the peer", mail->peer));
    return pyc_check_array(mail->dtype, mail->data, mail->count, 1);
}

pyc_status pyc_group_start_transfer(pyc_group *group, const pyc_p2p_op *mail, pyc_work **work) {
    PYC_TRY(check(group, mail));
    return pyc_mailbox_post(group, mail, false, work);
}

pyc_status pyc_group_transfer(pyc_group *group, const pyc_p2p_op *mail, int32_t *peer) {
    PYC_TRY(check(group, mail));
    if (mail->is_send && mail->peer == group->rank)
        return pyc_fail(PYC_ERROR_VALUE,
                        "a blocking send to this very rank would wait for itself; use isend");
    pyc_work *work;
    PYC_TRY(pyc_mailbox_post(group, mail, true, &work));
    pyc_status status = pyc_work_wait(work, 0);
    *peer = work->peer;
    pyc_work_free(work);
    return status;
}

pyc_status pyc_work_wait(pyc_work *work, int64_t timeout_ns) {
    pyc_group *group = work->group;
    pyc_status status;
    if (pyc_work_is_done(work))
        status = pyc_work_outcome(work);
    else if ((status = pyc_check_owner(group)) == PYC_OK)
        status = (work->is_transfer ? pyc_mailbox_wait : pyc_queue_wait)(work, timeout_ns);

    /* This rank is about to give up, so the others must hear the first cause. */
    if (status == PYC_ERROR_PEER_LOST && work->is_transfer &&
        group->fork_generation == pyc_fork_generation) {
        pyc_error cause = *pyc_last_error();
        pyc_context_lock(group->node);
        if (!group->health.is_closed)
            pyc_health_fail(group, pyc_recorder_calls(&group->recorder), &cause);
        pyc_context_unlock(group->node);
        return pyc_fail_with(&cause);
    }
    return status;
}
