/* One rank runs short of memory, threads or socket buffers. Every call must then be right or loud,
 * and the other rank must hear of it at once, and be told whose fault it is. */
#include "job.h"
#include "wireup/control.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/socket.h>

enum { RANKS = 2, LARGE_COUNT = 20000 };

static struct {
    pthread_barrier_t all_are_done; /* so that no rank learns of the trouble by the other's exit */
    int32_t victim;
    int fatal_attempt;
    bool has_failed;
} *trial;

/* The attempt that takes this from 1 to 0 fails, on whichever thread. */
static _Atomic int attempts_left;
static _Atomic int failing_sends, failing_receives;

static bool fails_now(void) {
    if (attempts_left <= 0 || attempts_left-- != 1)
        return false;
    errno = ENOMEM;
    return trial->has_failed = true;
}

static bool lacks_buffers(_Atomic int *failures) {
    if (*failures <= 0)
        return false;
    --*failures;
    errno = ENOBUFS;
    return true;
}

#define WRAP(type, name, parameters, arguments, condition, failure)                                \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters {                                                                \
        return condition ? failure : __real_##name arguments;                                      \
    }

/* clang-format off */
WRAP(void *, malloc, (size_t bytes), (bytes), fails_now(), NULL)
WRAP(void *, calloc, (size_t count, size_t bytes), (count, bytes), fails_now(), NULL)
WRAP(void *, realloc, (void *old, size_t bytes), (old, bytes), fails_now(), NULL)
WRAP(void *, mmap, (void *at, size_t bytes, int access, int flags, int fd, off_t offset),
     (at, bytes, access, flags, fd, offset), fails_now(), MAP_FAILED)
WRAP(int, pthread_create, (pthread_t *id, const pthread_attr_t *how, void *(*run)(void *), void *on),
     (id, how, run, on), fails_now(), EAGAIN)
WRAP(ssize_t, sendmsg, (int fd, const struct msghdr *message, int flags), (fd, message, flags),
     lacks_buffers(&failing_sends), -1)
WRAP(ssize_t, recvmsg, (int fd, struct msghdr *message, int flags), (fd, message, flags),
     lacks_buffers(&failing_receives), -1)
/* clang-format on */

/* A rank that heard nothing would time out. */
static bool has_succeeded(pyc_status status) {
    const pyc_error *error = pyc_last_error();
    if (status == PYC_OK)
        return true;
    CHECK_THAT(status == PYC_ERROR_SYSTEM, "status %d: %s", status, error->message);
    for (int32_t i = 0; i < error->rank_count; i++)
        CHECK_THAT(error->ranks[i] == trial->victim, "a healthy rank is blamed: %s",
                   error->message);
    return false;
}

static pyc_status finish(pyc_status status, pyc_work **work) {
    if (status == PYC_OK) {
        status = pyc_work_wait(*work, 0);
        pyc_work_free(*work);
    }
    return status;
}

/* Steps come in pairs that differ only in their values, which show if a call meets the wrong one.
 */
static bool take_step(const job_rank *self, pyc_group *group, int step) {
    static int64_t values[LARGE_COUNT];
    bool is_background = step & 2, is_transfer = step & 4;
    uint64_t count = step & 8 ? LARGE_COUNT : 1;
    int64_t expected = is_transfer ? step + 1 : RANKS * (step + 1);
    pyc_call call = {.collective = PYC_COLLECTIVE_ALL_REDUCE,
                     .algorithm = step & 8 ? PYC_ALGORITHM_RING : PYC_ALGORITHM_AUTO,
                     .dtype = PYC_DTYPE_INT64,
                     .data = values,
                     .count = count};
    pyc_p2p_op op = {.is_send = self->rank == 0,
                     .peer = !self->rank,
                     .dtype = PYC_DTYPE_INT64,
                     .data = values,
                     .count = count};
    for (uint64_t i = 0; i < count; i++)
        values[i] = is_transfer && !op.is_send ? -1 : step + 1;
    pyc_work *work;
    pyc_status status = is_background
                            ? finish(is_transfer ? pyc_group_start_transfer(group, &op, &work)
                                                 : pyc_group_start_call(group, &call, &work),
                                     &work)
                        : is_transfer ? pyc_group_transfer(group, &op, &(int32_t){0})
                                      : pyc_group_call(group, &call);
    if (!has_succeeded(status))
        return false;
    CHECK(values[0] == expected && values[count - 1] == expected);
    return true;
}

static void run_short_of_memory(const job_rank *self) {
    NAME_CASE("attempt %d of rank %d, on rank %d", trial->fatal_attempt, trial->victim, self->rank);
    pyc_group_options options = {
        .id = 2, .members = (int32_t[]){0, 1}, .size = RANKS, .timeout_ns = JOB_TIMEOUT_NS};
    pyc_group *group = NULL;
    pyc_shared_array *array = NULL;
    pthread_barrier_wait(&trial->all_are_done);
    attempts_left = self->rank == trial->victim ? trial->fatal_attempt : 0;
    bool is_right = has_succeeded(pyc_group_create(self->context, &options, &group));
    for (int step = 0; group && step < 16; step++)
        is_right &= take_step(self, group, step);
    if (group)
        is_right &= has_succeeded(pyc_group_share_array(group, 4096, &array));
    attempts_left = 0;
    pthread_barrier_wait(&trial->all_are_done);
    CHECK(is_right || trial->has_failed);
    pyc_shared_array_free(array);
    pyc_group_free(group);
}

static _Atomic bool loses_notices;

void __real_pyc_control_send(pyc_context *, int32_t, const pyc_control_message *);
void __wrap_pyc_control_send(pyc_context *context, int32_t peer, const pyc_control_message *sent) {
    if (!loses_notices || sent->kind != PYC_CONTROL_NOTICE)
        __real_pyc_control_send(context, peer, sent);
}

/* As if the control link were what the victim had no memory for. */
static void fail_unheard_and_leave(const job_rank *self) {
    pyc_group *group = job_create_group(self, 2, (int32_t[]){0, 1}, RANKS);
    pthread_barrier_wait(&trial->all_are_done);
    if (self->rank == trial->victim) {
        loses_notices = true;
        pyc_group_abort(group, PYC_ERROR_SYSTEM, "it has no memory");
        loses_notices = false;
        pyc_group_free(group);
    }
    pthread_barrier_wait(&trial->all_are_done);
    if (self->rank != trial->victim) {
        CHECK(!take_step(self, group, 0));
        CHECK_ERROR_SAYS("it has no memory");
        pyc_group_free(group);
    }
}

/* ---- Socket buffers ---- */

static void run_short_of_buffers(const job_rank *self) {
    for (int index = 0; index < 4; index++) {
        NAME_CASE("case %d on rank %d", index, self->rank);
        bool is_sending = index & 1;
        int step = index & 2 ? 12 : 0; /* a large transfer, or a collective */
        pyc_group *group = job_create_group(self, 2 + (uint64_t)index, (int32_t[]){0, 1}, RANKS);
        CHECK(take_step(self, group, step));
        if (self->rank == trial->victim)
            *(is_sending ? &failing_sends : &failing_receives) = 1;
        /* The other rank may have had all that it needs for the first. */
        CHECK(!take_step(self, group, step) || !take_step(self, group, step));
        CHECK_EQUAL(pyc_last_error()->rank_count, 1);
        CHECK_ERROR_SAYS(strerror(ENOBUFS));
        pthread_barrier_wait(&trial->all_are_done);
        pyc_group_free(group);
    }
}

static void messages_run_short_of_buffers(const job_rank *self) {
    pyc_am *am;
    CHECK_OK(pyc_am_create(self->context, false, &am));
    pyc_am_message *message, request = {.peer = 1, .kind = PYC_AM_FIRST_KIND, .id = 1};
    if (self->rank == 0) {
        failing_sends = failing_receives = 3; /* that passes */
        CHECK_OK(pyc_am_call(am, &request, JOB_TIMEOUT_NS, &(bool){0}, &message));
        pyc_am_message_free(message);
        failing_sends = INT32_MAX;
        CHECK_STATUS(pyc_am_call(am, &request, JOB_TIMEOUT_NS, &(bool){0}, &message),
                     PYC_ERROR_NETWORK);
        CHECK_ERROR_SAYS(strerror(ENOBUFS));
        failing_sends = 0;
    } else {
        CHECK_OK(pyc_am_take(am, PYC_AM_REQUESTS, JOB_TIMEOUT_NS, &message));
        message->queue = PYC_AM_REPLIES;
        CHECK_OK(pyc_am_send(am, message, JOB_TIMEOUT_NS, &(bool){0}));
        pyc_am_message_free(message);
    }
    CHECK_OK(pyc_am_take(am, PYC_AM_REPLIES, JOB_TIMEOUT_NS, &message));
    CHECK(message && message->kind == PYC_AM_LOST);
    pyc_am_message_free(message);
    pyc_am_free(am);
}

int main(int argument_count, char **arguments) {
    job_options options = {.layout = job_layout_from(argument_count, arguments), .size = RANKS};
    trial = job_shared_memory(sizeof *trial);
    job_barrier_init(&trial->all_are_done, RANKS);
    for (trial->victim = 0; trial->victim < RANKS; trial->victim++) {
        trial->fatal_attempt = 0;
        do {
            trial->fatal_attempt++;
            trial->has_failed = false;
            job_run(options, run_short_of_memory);
        } while (trial->has_failed);
        CHECK(trial->fatal_attempt > 16);
        job_run(options, fail_unheard_and_leave);
        if (options.layout == JOB_TCP)
            job_run(options, run_short_of_buffers);
    }
    if (options.layout == JOB_TCP)
        job_run(options, messages_run_short_of_buffers);
    return 0;
}
