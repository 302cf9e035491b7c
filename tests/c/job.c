#include "job.h"

#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#define LOOPBACK "127.0.0.1"

typedef struct {
    pthread_barrier_t all_are_listed;
    pyc_peer peers[JOB_MAX_RANKS];
    uint8_t key[PYC_KEY_BYTES];
} rendezvous;

static const struct {
    const char *name;
    pyc_transport transport;
    int32_t hosts;
} LAYOUTS[] = {
    [JOB_SHM] = {"shm", PYC_TRANSPORT_SHM, 1},
    [JOB_TCP] = {"tcp", PYC_TRANSPORT_TCP, 1},
    [JOB_TWO_HOSTS] = {"two_hosts", PYC_TRANSPORT_AUTO, 2},
};

job_layout job_layout_from(int argument_count, char **arguments) {
    CHECK_EQUAL(argument_count, 2);
    job_layout layout = 0;
    while (layout < LENGTH(LAYOUTS) && strcmp(LAYOUTS[layout].name, arguments[1]) != 0)
        layout++;
    CHECK_THAT(layout < LENGTH(LAYOUTS), "there is no layout '%s'", arguments[1]);
    return layout;
}

void *job_shared_memory(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

void job_barrier_init(pthread_barrier_t *barrier, int32_t size) {
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    CHECK(pthread_barrier_init(barrier, &shared, (unsigned)size) == 0);
    pthread_barrierattr_destroy(&shared);
}

static rendezvous *open_rendezvous(int32_t size) {
    rendezvous *table = job_shared_memory(sizeof *table);
    job_barrier_init(&table->all_are_listed, size);
    CHECK_EQUAL(getrandom(table->key, sizeof table->key, 0), sizeof table->key);
    return table;
}

static pyc_context *start_context(const job_options *options, rendezvous *table, int32_t rank) {
    pyc_context *context;
    CHECK_OK(pyc_context_create(&context));
    pyc_peer *entry = &table->peers[rank];
    *entry = (pyc_peer){.id = pyc_context_id(context),
                        .host = rank % LAYOUTS[options->layout].hosts,
                        .ip = LOOPBACK};
    snprintf(entry->label, sizeof entry->label, "pid %d", getpid());
    CHECK_OK(pyc_context_listen(context, LOOPBACK, 0, 0, &entry->port));
    pthread_barrier_wait(&table->all_are_listed);
    CHECK_OK(pyc_context_start(context, table->peers, options->size, rank,
                               LAYOUTS[options->layout].transport, table->key));
    return context;
}

pyc_group *job_create_group(const job_rank *self, uint64_t id, const int32_t *members,
                            int32_t size) {
    cpu_set_t cpus;
    CHECK(sched_getaffinity(0, sizeof cpus, &cpus) == 0);
    pyc_group_options options = {.id = id,
                                 .members = members,
                                 .size = size,
                                 .timeout_ns = JOB_TIMEOUT_NS,
                                 .oversubscribed = self->size > CPU_COUNT(&cpus)};
    pyc_group *group;
    CHECK_OK(pyc_group_create(self->context, &options, &group));
    return group;
}

void job_end_group(pyc_group *group) {
    CHECK_OK(pyc_group_close(group));
    pyc_group_free(group);
}

void job_barrier(pyc_group *group) {
    CHECK_OK(pyc_group_call(group, &(pyc_call){.collective = PYC_COLLECTIVE_BARRIER}));
}

void job_poll_until_done(const pyc_work *work) {
    enum { PAUSE_US = 200 };
    for (int64_t slept_us = 0; !pyc_work_is_done(work); slept_us += PAUSE_US) {
        CHECK(slept_us < JOB_TIMEOUT_NS / 1000);
        usleep(PAUSE_US);
    }
}

static pyc_group *create_world(const job_options *options, const job_rank *self) {
    int32_t members[JOB_MAX_RANKS];
    for (int32_t rank = 0; rank < options->size; rank++)
        members[rank] = rank;
    pyc_group *group = job_create_group(self, 1, members, options->size);
    CHECK_EQUAL(pyc_group_uses_shared_memory(group), options->layout != JOB_TCP);
    return group;
}

static void be_rank(const job_options *options, rendezvous *table, int32_t rank,
                    void (*run_rank)(const job_rank *self)) {
    job_rank self = {.rank = rank, .size = options->size, .argument = options->argument};
    self.context = start_context(options, table, rank);
    self.group = create_world(options, &self);
    run_rank(&self);
    job_end_group(self.group);
    pyc_context_free(self.context);
}

static void await_ranks(const job_options *options, const pid_t *pids) {
    for (int32_t ended = 0; ended < options->size; ended++) {
        int status;
        pid_t pid = wait(&status);
        int32_t rank = 0;
        while (rank < options->size && pids[rank] != pid)
            rank++;
        CHECK(rank < options->size);
        bool was_killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
        CHECK_THAT(options->killed_ranks >> rank & 1 ? was_killed : status == 0,
                   "rank %d of %d over %s ended with wait status %#x", rank, options->size,
                   LAYOUTS[options->layout].name, status);
    }
}

void job_run(job_options options, void (*run_rank)(const job_rank *self)) {
    CHECK(options.size >= 1 && options.size <= JOB_MAX_RANKS);
    rendezvous *table = open_rendezvous(options.size);
    pid_t parent = getpid(), pids[JOB_MAX_RANKS];
    fflush(stdout);
    for (int32_t rank = 0; rank < options.size; rank++) {
        pids[rank] = fork();
        CHECK(pids[rank] >= 0);
        if (pids[rank] == 0) {
            /* A failed check ends the parent, and that must end the other ranks. */
            CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent);
            be_rank(&options, table, rank, run_rank);
            exit(EXIT_SUCCESS); /* not _exit, which would skip the leak check */
        }
    }
    await_ranks(&options, pids);
    munmap(table, sizeof *table);
}
