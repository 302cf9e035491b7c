/* One rank's calls, and the checks on how each ends. All from pyc_group_call down to the progress
 * loop and the tasks is real. The watchdog is not: there are no control links here, so it knows
 * only what a task reports, which it holds against what really happened. */
#include "base/error.h"
#include "intranode/call.h"
#include "world.h"

#include <sanitizer/asan_interface.h>

enum { SPOILED_BYTE = 0xdd };

static bool is_doomed(const simulated_rank *self) {
    const scenario *plan = &self->world->scenario;
    return plan->fault == DEATH && self->rank == plan->faulty_rank &&
           self->calls_begun > plan->faulty_call;
}

pyc_plan __real_pyc_plan_for(const pyc_call *call, int32_t rank, int32_t size,
                             const pyc_topology *topology);

/* Short arrays then take several stripes, lanes and slots. */
pyc_plan __wrap_pyc_plan_for(const pyc_call *call, int32_t rank, int32_t size,
                             const pyc_topology *topology) {
    pyc_plan plan = __real_pyc_plan_for(call, rank, size, topology);
    plan.most_lanes = pyc_topology_has_segments(topology) ? (uint64_t)topology->lanes : 1;
    plan.least_lane_count = 2;
    plan.lane_count = PYC_MAX(JOB_MAX_RANKS, running_rank()->world->scenario.largest_count / 8);
    plan.stripe_count = 2 * plan.lane_count;
    plan.slot_count = plan.slot_header_count + 4;
    return plan;
}

pyc_progress __real_pyc_task_step(pyc_task *task, pyc_need *need);

/* Other ranks may run between any two steps. */
pyc_progress __wrap_pyc_task_step(pyc_task *task, pyc_need *need) {
    simulated_rank *self = running_rank();
    world *all = self->world;
    if (draw_below(&all->draws, 4) == 0)
        suspend(self, all->now_ns + draw_delay(all), NULL);
    if (is_doomed(self) && self->steps_left-- == 0) {
        self->has_died = true;
        pyc_fail(PYC_ERROR_SYSTEM, "killed");
        return PYC_FAILED;
    }
    all->tally.steps++;
    connect_links(self);
    bool is_on_segment = task->kind == PYC_TASK_INTRANODE;
    pyc_progress progress = __real_pyc_task_step(task, need);
    if (is_on_segment && progress == PYC_DONE) {
        all->tally.segment_runs++;
        /* On the segment a rank meets every other, unless it only gives. The length of a block
         * concerns its two ends alone. */
        CHECK(all->scenario.fault != MISMATCH || self->calls_begun <= all->scenario.faulty_call ||
              task->segment.has_left_early || !difference_lasts(&all->scenario));
    }
    const pyc_spaces *spaces = &task->executor.spaces;
    all->tally.pipeline_runs += !is_on_segment && progress == PYC_DONE &&
                                spaces->schedule->is_hierarchical && spaces->segment.size > 1;
    want_links(self);
    if (progress == PYC_BLOCKED) {
        CHECK(need->peers[0] != PYC_NOBODY);
        CHECK_EQUAL(need->peer_hung_up, self->saw_closed != 0);
        CHECK(!need->peer_hung_up || self->saw_closed >> need->peers[0] & 1);
    }
    return progress;
}

/* It sleeps as soon as it is blocked. */
pyc_wait_policy __wrap_pyc_worker_caller_policy(const pyc_worker *worker) {
    (void)worker;
    return (pyc_wait_policy){0};
}

static void sleep_for(int64_t timeout_ns) {
    simulated_rank *self = running_rank();
    suspend(self, self->world->now_ns + timeout_ns, &self->group->coll.worker.need);
    for (int32_t peer = 0; peer < JOB_MAX_RANKS; peer++)
        self->links[peer].armed = 0;
}

int __wrap_ppoll(struct pollfd *events, nfds_t count, const struct timespec *timeout,
                 const sigset_t *mask) {
    (void)events, (void)count, (void)mask;
    sleep_for(timeout->tv_sec * PYC_SECOND + timeout->tv_nsec);
    return 0;
}

void __wrap_pyc_eventcount_wait_since(pyc_eventcount *eventcount, const _Atomic uint64_t *counter,
                                      uint64_t value, uint32_t epoch, int64_t timeout_ns) {
    (void)eventcount, (void)counter, (void)value, (void)epoch;
    sleep_for(timeout_ns);
}

pyc_status __wrap_pyc_watchdog_check_collective(const pyc_inspection *look, const pyc_need *need) {
    simulated_rank *self = running_rank();
    const scenario *plan = &self->world->scenario;
    if (need->their) {
        CHECK_EQUAL(plan->fault, MISMATCH);
        CHECK(self->rank == plan->faulty_rank || need->peers[0] == plan->faulty_rank);
        return pyc_fail(PYC_ERROR_MISMATCH, "the calls differ");
    }
    if (need->peer_hung_up)
        return pyc_fail(PYC_ERROR_PEER_LOST, "a link has closed");
    return look->now_ns - look->since_ns >= SIMULATED_TIMEOUT_NS
               ? pyc_fail(PYC_ERROR_TIMEOUT, "timed out")
               : PYC_OK;
}

static void for_each_array(exercise *task, void (*visit)(uint8_t *array, size_t bytes)) {
    for (int32_t block = 0; block < 2 * JOB_MAX_RANKS; block++) {
        pyc_part part = (block % 2 ? &task->input : &task->data)->parts[block / 2];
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
        /* A rank may pass on a slot, whose length concerns the block's two ends alone. */
        CHECK(!self->heard_other ||
              (task->algorithm == PYC_ALGORITHM_TREE && !difference_lasts(&self->world->scenario)));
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
