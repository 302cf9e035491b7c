/* Groups that overlap, in any order of ranks, used in turn and from threads of their own. */
#include "exercise.h"

#include <pthread.h>

enum { SIZE = 5, CALLS = 5 * PYC_COLLECTIVE_COUNT };

static const struct {
    int32_t size, members[SIZE];
} SUBGROUPS[] = {
    {3, {0, 2, 4}}, /* on one host, even where the job has two */
    {2, {3, 0}},    {4, {4, 1, 3, 2}}, {1, {1}}, {5, {4, 3, 2, 1, 0}},
};

typedef struct {
    pyc_group *group;
    int32_t rank, size;
    uint64_t id;
    pthread_t thread;
} membership;

static size_t join_subgroups(const job_rank *self, uint64_t first_id, membership *joined) {
    size_t count = 0;
    for (size_t i = 0; i < LENGTH(SUBGROUPS); i++) {
        for (int32_t rank = 0; rank < SUBGROUPS[i].size; rank++) {
            if (SUBGROUPS[i].members[rank] != self->rank)
                continue;
            membership *own = &joined[count++];
            *own = (membership){.rank = rank, .size = SUBGROUPS[i].size, .id = first_id + i};
            own->group = job_create_group(self, own->id, SUBGROUPS[i].members, own->size);
        }
    }
    return count;
}

static void call_once(const membership *own, uint64_t number) {
    exercise_run(own->group, exercise_from_seed(own->rank, own->size, own->id * CALLS + number));
}

/* All groups use one tag, so a message that strayed into another would be taken there. */
static void pass_id_round_the_ring(const membership *own) {
    uint64_t sent = own->id, received = 0;
    pyc_p2p_op send = {.is_send = true,
                       .peer = (own->rank + 1) % own->size,
                       .dtype = PYC_DTYPE_UINT64,
                       .data = &sent,
                       .count = 1};
    pyc_p2p_op receive = {
        .peer = PYC_ANY_RANK, .dtype = PYC_DTYPE_UINT64, .data = &received, .count = 1};
    pyc_work *work;
    int32_t sender;
    CHECK_OK(pyc_group_start_transfer(own->group, &send, &work));
    CHECK_OK(pyc_group_transfer(own->group, &receive, &sender));
    CHECK_OK(pyc_work_wait(work, 0));
    pyc_work_free(work);
    CHECK_EQUAL(received, own->id);
    CHECK_EQUAL((sender + 1) % own->size, own->rank);
}

static void groups_take_turns(const job_rank *self) {
    membership joined[LENGTH(SUBGROUPS)];
    size_t count = join_subgroups(self, 10, joined);
    for (uint64_t number = 0; number < CALLS; number++) {
        for (size_t i = 0; i < count; i++)
            call_once(&joined[i], number);
    }
    for (size_t i = 0; i < count; i++)
        job_end_group(joined[i].group);
}

static void *use_and_end_group(void *argument) {
    const membership *own = argument;
    for (uint64_t number = 0; number < CALLS; number++) {
        call_once(own, number);
        pass_id_round_the_ring(own);
    }
    job_end_group(own->group);
    return NULL;
}

static void each_group_has_a_thread(const job_rank *self) {
    membership joined[LENGTH(SUBGROUPS)];
    size_t count = join_subgroups(self, 20, joined);
    for (size_t i = 0; i < count; i++)
        CHECK(pthread_create(&joined[i].thread, NULL, use_and_end_group, &joined[i]) == 0);
    for (uint64_t seed = 0; seed < CALLS; seed++)
        exercise_run(self->group, exercise_from_seed(self->rank, self->size, seed));
    for (size_t i = 0; i < count; i++)
        CHECK(pthread_join(joined[i].thread, NULL) == 0);
}

/* Blocking calls in these orders would deadlock. */
static void started_calls_of_two_groups_may_cross(const job_rank *self) {
    pyc_group *groups[] = {self->group,
                           job_create_group(self, 30, (int32_t[]){0, 1, 2, 3, 4}, SIZE)};
    exercise tasks[2];
    pyc_work *works[2];
    for (int turn = 0; turn < 2; turn++) {
        int i = (self->rank + turn) % 2;
        tasks[i] =
            (exercise){.rank = self->rank, .size = SIZE, .count = 70001, .seed = (uint64_t)i};
        exercise_prepare(&tasks[i]);
        CHECK_OK(pyc_group_start_call(groups[i], &tasks[i].call, &works[i]));
    }
    for (int turn = 0; turn < 2; turn++) {
        int i = (self->rank + turn) % 2;
        CHECK_OK(pyc_work_wait(works[i], 0));
        pyc_work_free(works[i]);
        exercise_finish(&tasks[i]);
    }
    job_end_group(groups[1]);
}

static void a_broken_subgroup_spares_the_others(const job_rank *self) {
    if (self->rank == 3 || self->rank == 1) {
        pyc_group *pair = job_create_group(self, 40, (int32_t[]){3, 1}, 2);
        exercise task = {.rank = self->rank == 1, .size = 2, .count = (uint64_t)self->rank};
        exercise_prepare(&task);
        CHECK_STATUS(pyc_group_call(pair, &task.call), PYC_ERROR_MISMATCH);
        CHECK_ERROR_SAYS("rank 3"); /* by its number in the job */
        exercise_discard(&task);
        job_end_group(pair);
    }
    exercise_run(self->group, (exercise){.rank = self->rank, .size = SIZE, .count = 7});
}

static void use_subgroups(const job_rank *self) {
    groups_take_turns(self);
    each_group_has_a_thread(self);
    started_calls_of_two_groups_may_cross(self);
    a_broken_subgroup_spares_the_others(self);
}

int main(int argument_count, char **arguments) {
    job_options options = {.layout = job_layout_from(argument_count, arguments), .size = SIZE};
    job_run(options, use_subgroups);
}
