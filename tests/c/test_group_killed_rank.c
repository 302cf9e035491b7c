/* Every survivor names the rank that was killed, and not a neighbour that gave up after it. */
#include "job.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

enum { LARGE_COUNT = 300000, FUSE_US = 10000 };

typedef struct {
    int32_t size, victim;
    pyc_algorithm algorithm;
    uint64_t count;
    bool dies_while_calling;
} killing;

static const killing KILLINGS[] = {
    {2, 0, PYC_ALGORITHM_AUTO, 1, false},
    {2, 1, PYC_ALGORITHM_AUTO, LARGE_COUNT, true},
    {3, 1, PYC_ALGORITHM_DIRECT, LARGE_COUNT, true},
    {4, 3, PYC_ALGORITHM_AUTO, 1, true},
    {5, 0, PYC_ALGORITHM_AUTO, LARGE_COUNT, true},
    {5, 2, PYC_ALGORITHM_RING, LARGE_COUNT, false},
    {5, 4, PYC_ALGORITHM_RECURSIVE_DOUBLING, 1, false},
};

/* Until all have created the group, a death could fail that instead of a call. */
static _Atomic int32_t *ranks_ready;

static void *die_soon(void *unused) {
    usleep(FUSE_US);
    raise(SIGKILL);
    return unused;
}

static void arrange_death(const killing *plan) {
    while (*ranks_ready < plan->size)
        usleep(1000);
    pthread_t thread;
    if (plan->dies_while_calling)
        CHECK(pthread_create(&thread, NULL, die_soon, NULL) == 0);
    else
        die_soon(NULL);
}

static void call_until_failure(const job_rank *self) {
    static uint32_t data[LARGE_COUNT];
    const killing *plan = self->argument;
    NAME_CASE("rank %d of %d: rank %d killed, count %ju by %s", self->rank, self->size,
              plan->victim, (uintmax_t)plan->count, pyc_algorithm_name(plan->algorithm));
    ++*ranks_ready;
    if (self->rank == plan->victim)
        arrange_death(plan);

    pyc_call call = {.collective = PYC_COLLECTIVE_ALL_REDUCE,
                     .algorithm = plan->algorithm,
                     .dtype = PYC_DTYPE_UINT32,
                     .data = data,
                     .count = plan->count};
    pyc_status status;
    for (;;) {
        for (size_t i = 0; i < call.count; i++)
            data[i] = UINT32_C(1) << self->rank;
        status = pyc_group_call(self->group, &call);
        if (status != PYC_OK)
            break;
        CHECK(plan->dies_while_calling);
        for (size_t i = 0; i < call.count; i++)
            CHECK_EQUAL(data[i], (1 << self->size) - 1);
    }

    CHECK_STATUS(status, PYC_ERROR_PEER_LOST);
    char name[32];
    snprintf(name, sizeof name, "rank %d ", plan->victim);
    CHECK_ERROR_SAYS(name);
    CHECK_ERROR_SAYS("died"); /* a closed link alone would name the rank too, but later */
    pyc_error first = *pyc_last_error();
    CHECK_EQUAL(first.rank_count, 1);
    CHECK_EQUAL(first.ranks[0], plan->victim);

    CHECK_STATUS(pyc_group_call(self->group, &call), PYC_ERROR_PEER_LOST);
    CHECK_ERROR_SAYS(first.message);
}

int main(int argument_count, char **arguments) {
    job_options options = {.layout = job_layout_from(argument_count, arguments)};
    ranks_ready = job_shared_memory(sizeof *ranks_ready);
    for (const killing *plan = KILLINGS; plan < KILLINGS + LENGTH(KILLINGS); plan++) {
        *ranks_ready = 0;
        options.size = plan->size;
        options.killed_ranks = UINT32_C(1) << plan->victim;
        options.argument = plan;
        job_run(options, call_until_failure);
    }
}
