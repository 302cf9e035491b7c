/* What a wait may do and may not: run only its own call, let callbacks close the group, and take
 * any timeout. */
#include "job.h"

#include <stdatomic.h>
#include <unistd.h>

enum { ROUNDS = 3000, STALL_PERIOD_NS = 20000000, LATE_US = 150000 };

static pyc_call sum_of(int64_t *value) {
    return (pyc_call){.collective = PYC_COLLECTIVE_ALL_REDUCE,
                      .dtype = PYC_DTYPE_INT64,
                      .data = value,
                      .count = 1};
}

static pyc_p2p_op transfer_of(const job_rank *self, int64_t *value) {
    return (pyc_p2p_op){.is_send = self->rank == 0,
                        .peer = !self->rank,
                        .dtype = PYC_DTYPE_INT64,
                        .data = value,
                        .count = 1};
}

static void finish(pyc_work *work, int64_t timeout_ns) {
    CHECK_OK(pyc_work_wait(work, timeout_ns));
    pyc_work_free(work);
}

/* Rank 1 makes its second call only after a transfer that rank 0 makes between its two waits. */
static void a_wait_runs_no_later_call(const job_rank *self) {
    for (int64_t round = 0; round < ROUNDS; round++) {
        int64_t a = round, b = -round, sent = self->rank ? -1 : round;
        pyc_call first = sum_of(&a), second = sum_of(&b);
        pyc_p2p_op op = transfer_of(self, &sent);
        if (self->rank == 0) {
            pyc_work *works[2];
            CHECK_OK(pyc_group_start_call(self->group, &first, &works[0]));
            CHECK_OK(pyc_group_start_call(self->group, &second, &works[1]));
            finish(works[0], 0);
            CHECK_OK(pyc_group_transfer(self->group, &op, &(int32_t){0}));
            finish(works[1], 0);
        } else {
            CHECK_OK(pyc_group_call(self->group, &first));
            CHECK_OK(pyc_group_transfer(self->group, &op, &(int32_t){0}));
            CHECK_OK(pyc_group_call(self->group, &second));
        }
        CHECK(a == 2 * round && b == -2 * round && sent == round);
    }
}

/* ---- Callbacks that close the group ---- */

typedef enum { FROM_REPORT, FROM_CHECK, FROM_CHECK_THAT_STOPS, CLOSER_COUNT } closer;

static pyc_group *_Atomic doomed_group;
static bool check_stops;

static void close_from_report(const char *text) {
    (void)text;
    pyc_group *group = atomic_exchange(&doomed_group, NULL);
    if (group)
        CHECK_OK(pyc_group_close(group));
}

static bool close_from_check(void) {
    CHECK(!doomed_group || pyc_group_is_interrupted_here(doomed_group));
    close_from_report("");
    return check_stops;
}

static void stall_until_closed(const job_rank *self, pyc_group *group, closer who, bool is_transfer,
                               bool is_background) {
    doomed_group = group;
    check_stops = who == FROM_CHECK_THAT_STOPS;
    pyc_set_stall_report(who == FROM_REPORT ? close_from_report : NULL, STALL_PERIOD_NS);
    pyc_set_interrupt_check(who == FROM_REPORT ? NULL : close_from_check);
    int64_t value = 0;
    pyc_call call = sum_of(&value);
    pyc_p2p_op op = transfer_of(self, &value);
    pyc_status status;
    if (is_background) {
        pyc_work *work;
        CHECK_OK(pyc_group_start_call(group, &call, &work));
        job_poll_until_done(work);
        status = pyc_work_wait(work, 0);
        pyc_work_free(work);
    } else {
        status = is_transfer ? pyc_group_transfer(group, &op, &(int32_t){0})
                             : pyc_group_call(group, &call);
    }
    CHECK(!doomed_group);
    CHECK_STATUS(status, check_stops   ? PYC_ERROR_INTERRUPTED
                         : is_transfer ? PYC_ERROR_STATE
                                       : PYC_ERROR_PEER_LOST);
    pyc_set_stall_report(NULL, 0);
    pyc_set_interrupt_check(NULL);
}

static void callbacks_may_close_the_group(const job_rank *self) {
    /* The last is a report on the group's own progress thread. */
    for (int index = 0; index <= 2 * CLOSER_COUNT; index++) {
        NAME_CASE("closer %d", index);
        pyc_group *group = job_create_group(self, 2 + (uint64_t)index, (int32_t[]){0, 1}, 2);
        if (self->rank == 1)
            stall_until_closed(self, group, index / 2 % CLOSER_COUNT, index % 2,
                               index == 2 * CLOSER_COUNT);
        job_barrier(self->group);
        pyc_group_free(group);
    }
}

/* ---- The longest timeout ---- */

static void come_late(const job_rank *self, int32_t rank) {
    if (self->rank == rank)
        usleep(LATE_US);
}

static void never_report(const char *text) {
    CHECK_THAT(false, "a stall was reported: %s", text);
}

static void messages_wait_for_ever(const job_rank *self) {
    pyc_am *am;
    CHECK_OK(pyc_am_create(self->context, pyc_group_uses_shared_memory(self->group), &am));
    pyc_am_message *message, request = {.peer = 1, .kind = PYC_AM_FIRST_KIND, .id = 1};
    come_late(self, 0);
    if (self->rank == 0) {
        CHECK_OK(pyc_am_call(am, &request, INT64_MAX, &(bool){0}, &message));
    } else {
        CHECK_OK(pyc_am_take(am, PYC_AM_REQUESTS, INT64_MAX, &message));
        CHECK(message);
        come_late(self, 1);
        message->queue = PYC_AM_REPLIES;
        CHECK_OK(pyc_am_send(am, message, INT64_MAX, &(bool){0}));
    }
    CHECK_EQUAL(message->id, 1);
    pyc_am_message_free(message);
    pyc_am_close(am, INT64_MAX);
    pyc_am_free(am);
}

static void every_timeout_may_be_the_longest(const job_rank *self) {
    pyc_set_stall_report(never_report, INT64_MAX);
    pyc_group_options options = {.id = 2,
                                 .members = (int32_t[]){0, 1},
                                 .size = 2,
                                 .timeout_ns = INT64_MAX,
                                 .creation_timeout_ns = INT64_MAX};
    pyc_group *group;
    come_late(self, 0);
    CHECK_OK(pyc_group_create(self->context, &options, &group));

    int64_t value = 1;
    pyc_call call = sum_of(&value);
    pyc_p2p_op op = transfer_of(self, &value);
    pyc_work *work;
    call.timeout_ns = INT64_MAX;
    come_late(self, 0);
    CHECK_OK(pyc_group_call(group, &call));
    call.timeout_ns = 0;
    come_late(self, 0);
    CHECK_OK(pyc_group_start_call(group, &call, &work));
    finish(work, INT64_MAX);
    come_late(self, 0);
    CHECK_OK(pyc_group_start_transfer(group, &op, &work));
    finish(work, INT64_MAX);

    pyc_completion_queue *queue;
    CHECK_OK(pyc_completion_queue_create(&queue));
    come_late(self, 0);
    CHECK_OK(pyc_group_start_transfer(group, &op, &work));
    pyc_completion_queue_watch(queue, work);
    CHECK(pyc_completion_queue_take(queue, INT64_MAX) == work);
    finish(work, 0);
    pyc_completion_queue_free(queue);
    CHECK_EQUAL(value, 4);
    messages_wait_for_ever(self);
    job_end_group(group);
}

int main(int argument_count, char **arguments) {
    job_options options = {.layout = job_layout_from(argument_count, arguments), .size = 2};
    job_run(options, a_wait_runs_no_later_call);
    job_run(options, callbacks_may_close_the_group);
    job_run(options, every_timeout_may_be_the_longest);
    return 0;
}
