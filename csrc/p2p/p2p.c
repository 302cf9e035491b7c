/* The threads at a mailbox: those that post, those that wait, and its own. */
#include "base/descriptor.h"
#include "base/error.h"
#include "base/thread.h"
#include "fault/membership.h"
#include "msg/waiting.h"
#include "p2p/watchdog.h"

#include <sched.h>
#include <stdlib.h>

void pyc_mailbox_init(pyc_mailbox *mailbox) {
    pthread_mutex_init(&mailbox->lock, NULL);
    pthread_cond_init(&mailbox->needs_thread, NULL);
    mailbox->wake_fd = -1;
    mailbox->connections = 1; /* some may have been parked before the group existed */
}

void pyc_mailbox_destroy(pyc_mailbox *mailbox) {
    pthread_cond_destroy(&mailbox->needs_thread);
    pthread_mutex_destroy(&mailbox->lock);
}

/* What it armed may no longer be what is needed. With the lock. */
static void wake_poller(const pyc_mailbox *mailbox) {
    if (mailbox->has_poller)
        pyc_event_signal(mailbox->wake_fd);
}

static bool needs_own_thread(const pyc_mailbox *mailbox) {
    return mailbox->pending && !mailbox->waiters;
}

static bool is_over(const pyc_mail_watch *watch) {
    return watch->letter ? pyc_work_is_done(&watch->letter->work)
                         : !needs_own_thread(&watch->watch.group->mailbox);
}

static pyc_progress step(void *task, pyc_need *need) {
    pyc_mail_watch *watch = task;
    pyc_mailbox *mailbox = &watch->watch.group->mailbox;
    pthread_mutex_lock(&mailbox->lock);
    bool has_moved = !is_over(watch) && pyc_mail_pump(watch->watch.group);
    if (has_moved)
        wake_poller(mailbox);
    pyc_progress progress = is_over(watch) ? PYC_DONE : has_moved ? PYC_MOVED : PYC_BLOCKED;
    pthread_mutex_unlock(&mailbox->lock);
    *need = PYC_NO_NEED;
    return progress;
}

/* These two are called with the lock, and drop it while they sleep. */
static void await_change(pyc_mailbox *mailbox) {
    uint64_t changes = atomic_load(&mailbox->changes);
    pthread_mutex_unlock(&mailbox->lock);
    pyc_eventcount_wait(&mailbox->eventcount, &mailbox->changes, changes + 1, PYC_TICK_NS);
    pthread_mutex_lock(&mailbox->lock);
}

static void poll_links(pyc_group *group) {
    pyc_mailbox *mailbox = &group->mailbox;
    /* Another thread may have changed things since this one's step, with no poller to wake. */
    size_t count = pyc_mail_pump(group) ? 0 : pyc_mail_arm(group);
    if (count == 0)
        return;
    mailbox->has_poller = true;
    pthread_mutex_unlock(&mailbox->lock);
    struct timespec timeout = pyc_timespec(PYC_TICK_NS);
    if (ppoll(mailbox->events, count, &timeout, NULL) > 0 && mailbox->events[0].revents)
        pyc_event_clear(mailbox->events[0].fd);
    pthread_mutex_lock(&mailbox->lock);
    mailbox->has_poller = false;
    pyc_mail_note_change(mailbox);
}

static void wait_for_links(void *context, const pyc_need *need, int64_t idle_ns) {
    (void)need;
    pyc_mail_watch *watch = context;
    pyc_group *group = watch->watch.group;
    pyc_mailbox *mailbox = &group->mailbox;
    if (watch->letter && idle_ns < PYC_SPIN_NS && !group->is_crowded) {
        pyc_cpu_relax();
    } else if (idle_ns < (watch->letter ? PYC_YIELD_NS : PYC_SPIN_NS)) {
        sched_yield();
    } else {
        pthread_mutex_lock(&mailbox->lock);
        if (!is_over(watch) && mailbox->has_poller)
            await_change(mailbox);
        else if (!is_over(watch))
            poll_links(group);
        pthread_mutex_unlock(&mailbox->lock);
    }
}

static pyc_status drive(pyc_group *group, pyc_letter *letter, int64_t timeout_ns) {
    static const pyc_runtime runtime = {pyc_read_clock, wait_for_links, pyc_mail_judge};
    int64_t now_ns = pyc_now_ns();
    pyc_mail_watch watch = {
        .watch = {.group = group, .timeout_ns = timeout_ns ? timeout_ns : group->timeout_ns},
        .letter = letter,
        .stalled_ns = now_ns,
    };
    return pyc_drive(step, &watch, &runtime, &watch);
}

static void *serve(void *argument) {
    pyc_group *group = argument;
    pyc_mailbox *mailbox = &group->mailbox;
    pthread_mutex_lock(&mailbox->lock);
    while (!mailbox->is_stopped) {
        if (!needs_own_thread(mailbox)) {
            pthread_cond_wait(&mailbox->needs_thread, &mailbox->lock);
            continue;
        }
        pthread_mutex_unlock(&mailbox->lock);
        drive(group, NULL, 0);
        pthread_mutex_lock(&mailbox->lock);
    }
    pthread_mutex_unlock(&mailbox->lock);
    return NULL;
}

/* With the lock. */
static pyc_status post(pyc_group *group, pyc_letter *letter, bool is_waited) {
    pyc_mailbox *mailbox = &group->mailbox;
    if (mailbox->is_stopped || mailbox->is_leaving)
        return pyc_fail_with(&pyc_destroyed_error);
    PYC_TRY(pyc_mail_open(group));
    PYC_TRY(pyc_mail_admit(group, letter));
    if (!is_waited && !mailbox->has_thread)
        PYC_TRY(pyc_thread_start("pyc10d mail", serve, group, &mailbox->thread));
    mailbox->has_thread |= !is_waited;
    pyc_mail_enter(group, letter);
    pyc_mail_pump(group);
    wake_poller(mailbox);
    if (!is_waited && needs_own_thread(mailbox))
        pthread_cond_signal(&mailbox->needs_thread);
    return PYC_OK;
}

pyc_status pyc_mailbox_post(pyc_group *group, const pyc_p2p_op *mail, bool is_waited,
                            pyc_work **work) {
    pyc_letter *letter = malloc(sizeof *letter);
    if (!letter)
        return pyc_fail_errno("allocate a transfer");
    *letter =
        (pyc_letter){.work = {.group = group, .is_transfer = true, .peer = mail->peer},
                     .role = mail->is_send ? PYC_LETTER_SEND : PYC_LETTER_RECEIVE,
                     .envelope = {.dtype = mail->dtype, .tag = mail->tag, .count = mail->count},
                     .data = mail->data,
                     .posted_ns = group->journal ? pyc_now_ns() : 0};
    if (mail->dtype == PYC_DTYPE_BYTES)
        memcpy(&letter->envelope.label, mail->type_label, sizeof letter->envelope.label);
    pthread_mutex_lock(&group->mailbox.lock);
    pyc_status status = post(group, letter, is_waited);
    pthread_mutex_unlock(&group->mailbox.lock);
    if (status == PYC_OK)
        *work = &letter->work;
    else
        free(letter);
    return status;
}

static void count_waiter(pyc_mailbox *mailbox, int change) {
    pthread_mutex_lock(&mailbox->lock);
    mailbox->waiters += change;
    if (needs_own_thread(mailbox))
        pthread_cond_signal(&mailbox->needs_thread);
    pthread_mutex_unlock(&mailbox->lock);
}

pyc_status pyc_mailbox_wait(pyc_work *work, int64_t timeout_ns) {
    pyc_group *group = work->group;
    count_waiter(&group->mailbox, +1);
    pyc_status status = drive(group, (pyc_letter *)work, timeout_ns);
    if (group->fork_generation == pyc_fork_generation)
        count_waiter(&group->mailbox, -1);
    return status == PYC_OK ? pyc_work_outcome(work) : status;
}

void pyc_group_stop_receiving(pyc_group *group) {
    if (group->fork_generation != pyc_fork_generation)
        return;
    pthread_mutex_lock(&group->mailbox.lock);
    pyc_mail_stop_receiving(group);
    wake_poller(&group->mailbox);
    pthread_mutex_unlock(&group->mailbox.lock);
}

void pyc_mailbox_stop(pyc_group *group) {
    pyc_mailbox *mailbox = &group->mailbox;
    pthread_mutex_lock(&mailbox->lock);
    pyc_mail_fail_all(group, &pyc_destroyed_error);
    bool had_thread = mailbox->has_thread;
    mailbox->has_thread = false;
    mailbox->is_stopped = true;
    pthread_cond_signal(&mailbox->needs_thread);
    wake_poller(mailbox);
    while (mailbox->has_poller)
        await_change(mailbox);
    pthread_mutex_unlock(&mailbox->lock);
    if (had_thread)
        pthread_join(mailbox->thread, NULL);
}
