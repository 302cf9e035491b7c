/* Collectives that are started, and then waited for, polled, or taken off a queue. */
#include "exercise.h"

#include <stdatomic.h>
#include <unistd.h>

enum { BATCH = 4 * PYC_COLLECTIVE_COUNT };
#define BRIEFLY_NS INT64_C(1000000)

static exercise tasks[BATCH];
static pyc_work *works[BATCH];

static void start(const job_rank *self, size_t index) {
    static uint64_t calls;
    exercise *task = &tasks[index];
    *task = exercise_from_seed(self->rank, self->size, ++calls);
    exercise_prepare(task);

    /* The call and its tables are copied, so spoiling them afterwards must do no harm. */
    static pyc_part input_parts[JOB_MAX_RANKS], data_parts[JOB_MAX_RANKS];
    static pyc_call call;
    call = task->call;
    if (call.input_parts)
        call.input_parts = memcpy(input_parts, call.input_parts, sizeof input_parts);
    if (call.data_parts)
        call.data_parts = memcpy(data_parts, call.data_parts, sizeof data_parts);
    CHECK_OK(pyc_group_start_call(self->group, &call, &works[index]));
    memset(input_parts, 0xff, sizeof input_parts);
    memset(data_parts, 0xff, sizeof data_parts);
    memset(&call, 0xff, sizeof call);
}

static void start_batch(const job_rank *self) {
    for (size_t i = 0; i < BATCH; i++)
        start(self, i);
}

static void finish(size_t index) {
    CHECK_OK(pyc_work_wait(works[index], 0));
    CHECK(pyc_work_is_done(works[index]));
    exercise_finish(&tasks[index]);
    pyc_work_free(works[index]);
}

static void each_is_waited_for_at_once(const job_rank *self) {
    for (size_t i = 0; i < BATCH; i++) {
        start(self, i);
        finish(i);
    }
}

static void ranks_wait_in_opposite_orders(const job_rank *self) {
    start_batch(self);
    for (size_t i = 0; i < BATCH; i++)
        finish(self->rank % 2 ? BATCH - 1 - i : i);
}

static void work_ends_with_nobody_waiting(const job_rank *self) {
    start_batch(self);
    for (size_t i = 0; i < BATCH; i++) {
        job_poll_until_done(works[i]);
        finish(i);
    }
}

static void a_blocking_call_comes_after_those_started(const job_rank *self) {
    start_batch(self);
    job_barrier(self->group);
    for (size_t i = 0; i < BATCH; i++) {
        CHECK(pyc_work_is_done(works[i]));
        finish(i);
    }
}

static void started_calls_meet_blocking_ones(const job_rank *self) {
    for (uint64_t seed = 0; seed < BATCH; seed++) {
        tasks[0] = exercise_from_seed(self->rank, self->size, seed);
        if (self->rank % 2) {
            exercise_run(self->group, tasks[0]);
            continue;
        }
        exercise_prepare(&tasks[0]);
        CHECK_OK(pyc_group_start_call(self->group, &tasks[0].call, &works[0]));
        job_poll_until_done(works[0]);
        finish(0);
    }
}

static void a_completion_queue_gives_each_work_once(const job_rank *self) {
    pyc_completion_queue *queue;
    CHECK_OK(pyc_completion_queue_create(&queue));
    CHECK(!pyc_completion_queue_take(queue, BRIEFLY_NS));
    start_batch(self);
    job_poll_until_done(works[0]); /* so that one is watched only after its end */
    for (size_t i = 0; i < BATCH; i++)
        pyc_completion_queue_watch(queue, works[i]);
    for (size_t taken = 0; taken < BATCH; taken++) {
        pyc_work *work = pyc_completion_queue_take(queue, JOB_TIMEOUT_NS);
        CHECK(work && pyc_work_is_done(work));
        size_t index = 0;
        while (index < BATCH && works[index] != work)
            index++;
        CHECK(index < BATCH);
        finish(index);
        works[index] = NULL;
    }
    CHECK(!pyc_completion_queue_take(queue, BRIEFLY_NS));
    pyc_completion_queue_free(queue);
}

static void succeed(const job_rank *self) {
    each_is_waited_for_at_once(self);
    ranks_wait_in_opposite_orders(self);
    work_ends_with_nobody_waiting(self);
    a_blocking_call_comes_after_those_started(self);
    started_calls_meet_blocking_ones(self);
    a_completion_queue_gives_each_work_once(self);
}

static pyc_work *start_sum(const job_rank *self, uint64_t count) {
    static float data[8];
    pyc_call call = {.collective = PYC_COLLECTIVE_ALL_REDUCE,
                     .dtype = PYC_DTYPE_FLOAT32,
                     .data = data,
                     .count = count};
    pyc_work *work;
    CHECK_OK(pyc_group_start_call(self->group, &call, &work));
    return work;
}

static void a_mismatch_fails_the_work_behind_it_too(const job_rank *self) {
    NAME_CASE("rank %d: mismatch", self->rank);
    pyc_work *started[] = {start_sum(self, self->rank == 0 ? 7 : 8), start_sum(self, 8)};
    for (size_t i = 0; i < LENGTH(started); i++) {
        job_poll_until_done(started[i]);
        CHECK_STATUS(pyc_work_wait(started[i], 0), PYC_ERROR_MISMATCH);
        CHECK_ERROR_SAYS("count=7");
        pyc_work_free(started[i]);
    }
}

static _Atomic bool *has_timed_out;

static void a_wait_keeps_its_own_deadline(const job_rank *self) {
    NAME_CASE("rank %d: deadline", self->rank);
    if (self->rank == 1) {
        while (!*has_timed_out)
            usleep(1000);
        /* This may still succeed, on what the other rank sent before it gave up. */
        pyc_work *late = start_sum(self, 8);
        job_poll_until_done(late);
        pyc_work_free(late);
        CHECK_STATUS(pyc_group_call(self->group, &(pyc_call){.collective = PYC_COLLECTIVE_BARRIER}),
                     PYC_ERROR_TIMEOUT);
        return;
    }
    pyc_work *work = start_sum(self, 8);
    CHECK(!pyc_work_is_done(work));
    CHECK_STATUS(pyc_work_wait(work, 200 * BRIEFLY_NS), PYC_ERROR_TIMEOUT);
    CHECK_ERROR_SAYS("after 0.2 s");
    CHECK_ERROR_SAYS("rank 1");
    CHECK(pyc_work_is_done(work));
    pyc_work_free(work);
    *has_timed_out = true;
}

int main(int argument_count, char **arguments) {
    job_options options = {.layout = job_layout_from(argument_count, arguments)};
    for (options.size = 1; options.size <= 4; options.size++)
        job_run(options, succeed);
    options.size = 3;
    job_run(options, a_mismatch_fails_the_work_behind_it_too);
    has_timed_out = job_shared_memory(sizeof *has_timed_out);
    options.size = 2;
    job_run(options, a_wait_keeps_its_own_deadline);
}
