/* One rank's calls, and the checks on how each ends. All from pyc_group_call down to pyc_drive and
 * the tasks is real. The judge is not: there are no control links here, so it knows only what a
 * task reports, which it holds against what really happened. */
#include "base/error.h"
#include "intranode/call.h"
#include "world.h"

#include <sanitizer/asan_interface.h>

enum { SPOILED_BYTE = 0xdd };

typedef struct {
    simulated_rank *rank;
    pyc_task_step *step;
    void *task;
} watched_task;

static simulated_rank *rank_of(const pyc_group *group) {
    return group->workspace.context;
}

static bool is_doomed(const simulated_rank *self) {
    const scenario *plan = &self->world->scenario;
    return plan->fault == DEATH && self->rank == plan->faulty_rank &&
           self->calls_begun > plan->faulty_call;
}

/* Other ranks may run between any two steps. */
static pyc_progress step_or_die(void *context, pyc_need *need) {
    watched_task *watched = context;
    simulated_rank *self = watched->rank;
    world *all = self->world;
    if (draw_below(&all->draws, 4) == 0)
        suspend(self, all->now_ns + draw_delay(all), NULL);
    if (is_doomed(self) && self->steps_left-- == 0) {
        self->has_died = true;
        pyc_fail(PYC_ERROR_SYSTEM, "killed");
        return PYC_FAILED;
    }
    all->tally.steps++;
    pyc_progress progress = watched->step(watched->task, need);
    if (progress == PYC_BLOCKED) {
        CHECK(need->peers[0] != PYC_NOBODY);
        CHECK_EQUAL(need->peer_hung_up, self->saw_closed != 0);
        CHECK(!need->peer_hung_up || self->saw_closed >> need->peers[0] & 1);
    }
    return progress;
}

static int64_t read_clock(void *context) {
    return ((simulated_rank *)context)->world->now_ns;
}

static void wait_for(void *context, const pyc_need *need, int64_t idle_ns) {
    (void)idle_ns;
    suspend(context, read_clock(context) + PYC_TICK_NS, need);
}

static pyc_status judge(void *context, const pyc_need *need, int64_t since_ns, int64_t now_ns) {
    simulated_rank *self = context;
    const scenario *plan = &self->world->scenario;
    if (need->their) {
        CHECK_EQUAL(plan->fault, MISMATCH);
        CHECK(self->rank == plan->faulty_rank || need->peers[0] == plan->faulty_rank);
        return PYC_ERROR_MISMATCH;
    }
    if (need->peer_hung_up)
        return PYC_ERROR_PEER_LOST;
    return now_ns - since_ns >= SIMULATED_TIMEOUT_NS ? PYC_ERROR_TIMEOUT : PYC_OK;
}

pyc_status __wrap_pyc_group_drive(pyc_group *group, const pyc_signature *signature,
                                  int64_t timeout_ns, pyc_task_step *step, void *task) {
    (void)signature, (void)timeout_ns;
    static const pyc_runtime runtime = {read_clock, wait_for, judge};
    simulated_rank *self = rank_of(group);
    pyc_status status = pyc_drive(step_or_die, &(watched_task){self, step, task}, &runtime, self);
    if (step != pyc_executor_step) {
        const scenario *plan = &self->world->scenario;
        self->world->tally.segment_runs++;
        /* On the segment every rank meets every other. Pieces that differ are left to the links. */
        if (plan->fault == MISMATCH && self->calls_begun > plan->faulty_call)
            CHECK(status != PYC_OK || ((const pyc_intranode_call *)task)->has_declined);
    }
    return status;
}

static void for_each_array(exercise *task, void (*visit)(uint8_t *array, size_t bytes)) {
    for (int32_t piece = 0; piece < 2 * JOB_MAX_RANKS; piece++) {
        pyc_part part = (piece % 2 ? &task->input : &task->data)->parts[piece / 2];
        if (part.count)
            visit(part.data, part.count * sizeof(uint32_t));
    }
}

/* A later read then spoils somebody's result, a later write shows, and ASan sees both at once. */
static void spoil(uint8_t *array, size_t bytes) {
    ASAN_UNPOISON_MEMORY_REGION(array, bytes); /* in place, it is visited twice */
    memset(array, SPOILED_BYTE, bytes);
    ASAN_POISON_MEMORY_REGION(array, bytes);
}

static void check_still_spoiled(uint8_t *array, size_t bytes) {
    ASAN_UNPOISON_MEMORY_REGION(array, bytes);
    CHECK(array[0] == SPOILED_BYTE && memcmp(array, array + 1, bytes - 1) == 0);
}

void check_arrays_were_left_alone(simulated_rank *self) {
    for (int call = 0; call < self->calls_begun; call++) {
        for_each_array(&self->calls[call], check_still_spoiled);
        exercise_discard(&self->calls[call]);
    }
}

static void check_outcome(simulated_rank *self, exercise *task) {
    tally *counts = &self->world->tally;
    note_event(self->world, self->status);
    if (self->status == PYC_OK) {
        CHECK_EQUAL(self->heard_other, 0);
        CHECK_EQUAL(self->saw_closed, 0);
        exercise_check(task);
        counts->successes++;
        return;
    }
    CHECK(self->world->scenario.fault != NO_FAULT);
    CHECK(self->has_died ||
          (self->status >= PYC_ERROR_MISMATCH && self->status <= PYC_ERROR_TIMEOUT));
    counts->deaths += self->has_died;
    counts->mismatches += self->status == PYC_ERROR_MISMATCH;
    counts->losses += self->status == PYC_ERROR_PEER_LOST;
    counts->timeouts += self->status == PYC_ERROR_TIMEOUT;
}

void run_rank(simulated_rank *self) {
    const scenario *plan = &self->world->scenario;
    self->steps_left = plan->steps_before_death;
    while (self->calls_begun < plan->call_count && self->status == PYC_OK) {
        suspend(self, self->world->now_ns + draw_delay(self->world), NULL);
        exercise *task = &self->calls[self->calls_begun];
        self->stamp = prepare_call(plan, self->rank, self->calls_begun++, task);
        self->status = pyc_group_call(self->group, &task->call);
        check_outcome(self, task);
        for_each_array(task, spoil);
    }
    if (self->has_died)
        cut_links(self);
}
