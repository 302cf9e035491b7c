/* Runs a function on every rank of a job of forked processes, through the public API only. */
#ifndef TESTS_JOB_H
#define TESTS_JOB_H

#include "check.h"

#include <pthread.h>
#include <pyc10d.h>
#include <string.h>

enum { JOB_MAX_RANKS = 8 };
/* Long enough for an emulator on a busy machine. */
#define JOB_TIMEOUT_NS INT64_C(30000000000)

typedef enum {
    JOB_SHM,
    JOB_TCP,
    JOB_TWO_HOSTS, /* pretends that odd ranks are elsewhere, so that both links serve one group */
} job_layout;

typedef struct {
    job_layout layout;
    int32_t size;
    uint32_t killed_ranks; /* a bit for each rank that must end by SIGKILL */
    const void *argument;
} job_options;

typedef struct {
    int32_t rank, size;
    const void *argument;
    pyc_context *context;
    pyc_group *group; /* of all ranks; must close without an error */
} job_rank;

/* From a test's only argument: shm, tcp or two_hosts. */
job_layout job_layout_from(int argument_count, char **arguments);

/* Fails the test unless every rank ends as expected. The caller must have no other thread. */
void job_run(job_options options, void (*run_rank)(const job_rank *self));

/* Collective among the members. The id is above 1, which the group of all ranks has. */
pyc_group *job_create_group(const job_rank *self, uint64_t id, const int32_t *members,
                            int32_t size);
void job_end_group(pyc_group *group);

void job_barrier(pyc_group *group);

/* Polls, and never waits for the work, so only the library's own threads can finish it. */
void job_poll_until_done(const pyc_work *work);

/* Zeroed memory that the ranks of later jobs share with each other and with the caller. */
void *job_shared_memory(size_t bytes);
/* For one in such memory, which needs nothing of the library. */
void job_barrier_init(pthread_barrier_t *barrier, int32_t size);

#define CHECK_STATUS(call, expected)                                                               \
    do {                                                                                           \
        pyc_status status_ = (call);                                                               \
        CHECK_THAT(status_ == (expected), "%s gave status %d, not %s: %s", #call, status_,         \
                   #expected, status_ == PYC_OK ? "no error" : pyc_last_error()->message);         \
    } while (0)

#define CHECK_OK(call) CHECK_STATUS(call, PYC_OK)

#define CHECK_ERROR_SAYS(words)                                                                    \
    CHECK_THAT(strstr(pyc_last_error()->message, words), "'%s' is not in: %s", words,              \
               pyc_last_error()->message)

#endif
