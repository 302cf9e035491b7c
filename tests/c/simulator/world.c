/* The virtual clock, and the choice of which rank runs next. */
#include "world.h"

#include "base/memory.h"

#define STACK_BYTES (64 * PYC_KIB)
/* Each rank may time out only after the one before it has. */
#define LATEST_END_NS ((JOB_MAX_RANKS + 2) * SIMULATED_TIMEOUT_NS)

static world the_world; /* makecontext passes no pointers */

simulated_rank *running_rank(void) {
    return the_world.running;
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
    (void)clock;
    *time = pyc_timespec(the_world.now_ns);
    return 0;
}

void suspend(simulated_rank *self, int64_t wake_ns, const pyc_need *need) {
    self->wake_ns = wake_ns;
    self->need = need;
    char own_case[sizeof check_case]; /* the ranks share one thread */
    memcpy(own_case, check_case, sizeof own_case);
    CHECK(swapcontext(&self->context, &self->world->scheduler) == 0);
    memcpy(check_case, own_case, sizeof own_case);
    self->need = NULL;
}

static void enter_rank(void) {
    simulated_rank *self = the_world.running;
    run_rank(self);
    self->has_ended = true;
}

/* When the rank has a reason to run other than the end of a tick. */
static int64_t ready_ns(const simulated_rank *rank) {
    if (!rank->need)
        return rank->wake_ns;
    if (rank->need->flag)
        return *rank->need->flag >= rank->need->flag_value ? 0 : NEVER;
    return links_ready_ns(rank);
}

/* Advances the clock to the next rank's turn. NULL once all have ended. */
static simulated_rank *choose_next(world *self) {
    int32_t size = self->scenario.size, first = (int32_t)draw_below(&self->draws, (uint64_t)size);
    simulated_rank *next = NULL;
    int64_t next_ns = NEVER;
    bool all_are_stuck = true;
    for (int32_t i = 0; i < size; i++) {
        simulated_rank *rank = &self->ranks[(first + i) % size];
        if (rank->has_ended)
            continue;
        int64_t due_ns = ready_ns(rank);
        all_are_stuck &= due_ns == NEVER;
        due_ns = PYC_MAX(self->now_ns, PYC_MIN(due_ns, rank->wake_ns));
        if (due_ns < next_ns) {
            next = rank;
            next_ns = due_ns;
        }
    }
    if (!next)
        return NULL;
    /* A tick would hide a task that waits for the wrong thing. */
    CHECK(!all_are_stuck || self->scenario.fault != NO_FAULT);
    /* Every turn takes time, so a rank that spins runs into the limit too. */
    self->now_ns = next_ns + 100;
    CHECK(self->now_ns < LATEST_END_NS);
    return next;
}

static void create_rank(world *self, int32_t index) {
    static _Alignas(16) char stacks[JOB_MAX_RANKS][STACK_BYTES];
    simulated_rank *rank = &self->ranks[index];
    rank->world = self;
    rank->rank = index;
    rank->group = offline_group_create(index, self->scenario.size, self->scenario.hosts);
    open_links(rank);
    CHECK(getcontext(&rank->context) == 0);
    rank->context.uc_stack = (stack_t){.ss_sp = stacks[index], .ss_size = STACK_BYTES};
    rank->context.uc_link = &self->scheduler;
    makecontext(&rank->context, enter_rank, 0);
}

static void share_segment(world *self) {
    char *memory =
        pyc_private_memory_map(pyc_segment_bytes(&self->ranks[0].group->coll.task.segment));
    CHECK(memory);
    for (int32_t rank = 0; rank < self->scenario.size; rank++) {
        pyc_segment *segment = &self->ranks[rank].group->coll.task.segment;
        segment->memory = memory;
        pyc_intranode_introduce(segment);
        if (self->scenario.strains_buffers) {
            segment->direct_min_bytes = PYC_KIB;

            segment->payload_bytes = PYC_CACHE_LINE_BYTES;
            segment->buffer_bytes = (size_t)segment->size * PYC_APART_BYTES;
        }
    }
}

static void share_host_segments(world *self) {
    for (int32_t rank = 0; rank < self->scenario.size; rank++) {
        pyc_task *task = &self->ranks[rank].group->coll.task;
        task->topology.shares_memory = true;
        pyc_host_segment shared = pyc_host_segment_shared(&task->topology, rank);
        shared.memory =
            shared.local_rank == 0
                ? pyc_private_memory_map(pyc_host_segment_bytes(&shared))
                : self->ranks[shared.ranks[0]].group->coll.task.executor.spaces.segment.memory;
        CHECK(shared.memory);
        pyc_host_segment_unmap(&task->executor.spaces.segment);
        task->executor.spaces.segment = shared;
    }
}

static void free_rank(simulated_rank *rank) {
    pyc_host_segment *host_segment = &rank->group->coll.task.executor.spaces.segment;
    if (host_segment->local_rank != 0)
        host_segment->memory = NULL;
    if (rank->rank != 0) /* there is only one mapping */
        rank->group->coll.task.segment.memory = NULL;
    free_links(rank);
    offline_group_free(rank->group);
}

static void give_turn(world *self) {
    note_event(self, (uint64_t)self->now_ns * JOB_MAX_RANKS + (uint64_t)self->running->rank);
    CHECK(swapcontext(&self->scheduler, &self->running->context) == 0);
}

tally simulate(uint64_t seed) {
    world *self = &the_world;
    *self = (world){.draws = noise(seed)};
    self->scenario = draw_scenario(&self->draws);
    for (int32_t rank = 0; rank < self->scenario.size; rank++)
        create_rank(self, rank);
    if (self->scenario.has_segment)
        share_segment(self);
    if (self->scenario.has_host_segments && self->ranks[0].group->coll.task.topology.host_count > 1)
        share_host_segments(self);
    while ((self->running = choose_next(self)))
        give_turn(self);
    for (int32_t rank = 0; rank < self->scenario.size; rank++) {
        check_arrays_were_left_alone(&self->ranks[rank]);
        free_rank(&self->ranks[rank]);
    }
    return self->tally;
}
