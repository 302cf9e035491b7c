/* Active messages of every size between all ranks at once, from several threads, a peer that is
 * lost, and connections that are reset. */
#include "job.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define PATIENCE_NS INT64_C(100000000000)
enum { CALLERS = 3, SERVERS = 2, CALLS = 40, KIND = PYC_AM_FIRST_KIND };

typedef struct {
    const job_rank *self;
    pyc_am *am;
    uint64_t index;
} task;

static void *echo(void *argument) {
    const task *own = argument;
    pyc_am_message *message;
    while (pyc_am_take(own->am, PYC_AM_REQUESTS, PATIENCE_NS, &message) == PYC_OK) {
        CHECK(message);
        message->queue = PYC_AM_REPLIES;
        pyc_status status = pyc_am_send(own->am, message, PATIENCE_NS, &(bool){0});
        CHECK(status == PYC_OK || status == PYC_ERROR_STATE);
        pyc_am_message_free(message);
    }
    return NULL;
}

static void *call(void *argument) {
    static const uint64_t sizes[] = {0, 1, 4000, 70000, 700000};
    const task *own = argument;
    unsigned char *bytes = malloc(sizes[4] + CALLS);
    for (size_t i = 0; i < sizes[4] + CALLS; i++)
        bytes[i] = (unsigned char)(i * 7 + i / 251 + own->index);
    for (uint32_t turn = 0; turn < CALLS; turn++) {
        pyc_part parts[12];
        for (uint32_t i = 0; i < 12; i++)
            parts[i] = (pyc_part){bytes + turn, sizes[(turn + i) % (i < 2 ? 5 : 3)]};
        pyc_am_message request = {.peer = (int32_t)turn % own->self->size,
                                  .queue = PYC_AM_REQUESTS,
                                  .kind = KIND,
                                  .part_count = turn % 13,
                                  .id = 1 + turn * CALLERS + own->index,
                                  .parts = parts},
                       *reply;
        bool was_sent;
        CHECK_OK(pyc_am_call(own->am, &request, PATIENCE_NS, &was_sent, &reply));
        CHECK(was_sent && reply->id == request.id && reply->part_count == request.part_count);
        for (uint32_t i = 0; i < reply->part_count; i++)
            CHECK(reply->parts[i].count == parts[i].count &&
                  memcmp(reply->parts[i].data, parts[i].data, parts[i].count) == 0);
        pyc_am_message_free(reply);
    }
    free(bytes);
    return NULL;
}

static void expect_loss_of_rank_0(pyc_am *am) {
    pyc_am_message *notice, request = {.peer = 0, .kind = KIND};
    CHECK_OK(pyc_am_take(am, PYC_AM_REPLIES, PATIENCE_NS, &notice));
    CHECK(notice && notice->kind == PYC_AM_LOST && notice->peer == 0);
    pyc_am_message_free(notice);
    CHECK_STATUS(pyc_am_send(am, &request, PATIENCE_NS, &(bool){0}), PYC_ERROR_PEER_LOST);
}

static void run_rank(const job_rank *self) {
    const pyc_call barrier = {.collective = PYC_COLLECTIVE_BARRIER};
    pyc_am *am;
    CHECK_OK(pyc_am_create(self->context, pyc_group_uses_shared_memory(self->group), &am));
    pthread_t threads[CALLERS + SERVERS];
    task tasks[CALLERS + SERVERS];
    for (uint64_t i = 0; i < CALLERS + SERVERS; i++) {
        tasks[i] = (task){self, am, i};
        CHECK(pthread_create(&threads[i], NULL, i < CALLERS ? call : echo, &tasks[i]) == 0);
    }
    for (int i = 0; i < CALLERS; i++)
        pthread_join(threads[i], NULL);
    CHECK_OK(pyc_group_call(self->group, &barrier));
    if (self->rank == 0)
        pyc_am_close(am, PATIENCE_NS);
    else
        expect_loss_of_rank_0(am);
    CHECK_OK(pyc_group_call(self->group, &barrier));
    pyc_am_close(am, PATIENCE_NS);
    for (int i = CALLERS; i < CALLERS + SERVERS; i++)
        pthread_join(threads[i], NULL);
    pyc_am_free(am);
}

/* ---- Resets ---- */

enum { STREAMED = 600, RESET_EVERY = 75, MOST_DESCRIPTORS = 256, LARGE_BYTES = 300000 };

static bool is_connected_tcp(int fd) {
    struct sockaddr_storage address;
    return getpeername(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0 &&
           address.ss_family != AF_UNIX;
}

static uint64_t bytes_of(uint64_t id) {
    return id % 5 ? 100 : LARGE_BYTES;
}

static void check_streamed(pyc_am_message *message, uint64_t id) {
    CHECK(message && message->id == id);
    bool is_cut = message->kind & PYC_AM_RESET;
    CHECK(is_cut ? bytes_of(id) == LARGE_BYTES && message->kind & PYC_AM_TOO_LARGE
                 : message->parts[0].count == bytes_of(id));
    CHECK_EQUAL(message->part_count, is_cut ? 1 : 2);
    CHECK(memcmp(message->parts[!is_cut].data, &id, sizeof id) == 0);
    pyc_am_message_free(message);
}

/* Both ranks send, and in turn reset the sockets that are younger than the group's. */
static void stream_through_resets(const job_rank *self) {
    static char bytes[LARGE_BYTES];
    bool is_old[MOST_DESCRIPTORS];
    job_barrier(self->group);
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++)
        is_old[fd] = is_connected_tcp(fd);
    job_barrier(self->group);
    pyc_am *am;
    CHECK_OK(pyc_am_create(self->context, false, &am));
    pyc_am_message *message;
    int resets = 0;
    for (uint64_t id = 1, taken = 0; id <= STREAMED; id++) {
        pyc_part parts[] = {{bytes, bytes_of(id)}, {&id, sizeof id}};
        pyc_am_message sent = {.peer = !self->rank,
                               .queue = PYC_AM_REPLIES,
                               .kind = KIND | PYC_AM_KEEP_LAST,
                               .part_count = 2,
                               .id = id,
                               .parts = parts};
        CHECK_OK(pyc_am_send(am, &sent, PATIENCE_NS, &(bool){0}));
        bool resets_now = id % (2 * RESET_EVERY) == 40 + RESET_EVERY * (uint64_t)self->rank;
        for (int fd = 0; resets_now && fd < MOST_DESCRIPTORS; fd++) {
            if (!is_old[fd] && is_connected_tcp(fd))
                resets += connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC},
                                  sizeof(struct sockaddr)) == 0;
        }
        while (id % 25 == 0 && taken < id) {
            CHECK_OK(pyc_am_take(am, PYC_AM_REPLIES, PATIENCE_NS, &message));
            check_streamed(message, ++taken);
        }
    }
    CHECK(resets > 0);
    /* Rank 1 closes once it knows that rank 0 has had everything. */
    pyc_am_message last = {.peer = 1, .queue = PYC_AM_REPLIES, .kind = KIND};
    if (self->rank == 0)
        CHECK_OK(pyc_am_send(am, &last, PATIENCE_NS, &(bool){0}));
    CHECK_OK(pyc_am_take(am, PYC_AM_REPLIES, PATIENCE_NS, &message));
    CHECK(message && message->kind == (self->rank ? KIND : PYC_AM_LOST));
    pyc_am_message_free(message);
    pyc_am_free(am);
    job_barrier(self->group);
}

/* ---- Interrupt checks, while the peer reads nothing ---- */

enum { UNREAD_BYTES = 48 << 20 };
static pyc_am *waiting_am;
static pid_t child = -1;

static bool stop(void) {
    return true;
}

static bool close_it(void) {
    pyc_am_close(waiting_am, 0);
    return false;
}

static bool fork_and_stop(void) {
    CHECK((child = fork()) >= 0);
    return child != 0;
}

static void interrupt_waits(const job_rank *self, bool closes_in_check) {
    bool was_sent;
    pyc_part part = {calloc(1, UNREAD_BYTES), UNREAD_BYTES};
    pyc_am_message *reply, request = {.peer = !self->rank, .kind = KIND, .id = 1, .parts = &part};
    pyc_set_interrupt_check(fork_and_stop);
    pyc_status status = pyc_am_call(waiting_am, &request, PATIENCE_NS, &was_sent, &reply);
    if (child == 0)
        _exit(status != PYC_ERROR_STATE || reply);
    CHECK(status == PYC_ERROR_INTERRUPTED && was_sent && !reply);
    int child_status;
    CHECK(waitpid(child, &child_status, 0) == child && child_status == 0);

    /* What the link has not taken is copied, and then leaves no room for another request. */
    pyc_set_interrupt_check(stop);
    request.part_count = 1;
    CHECK_STATUS(pyc_am_call(waiting_am, &request, PATIENCE_NS, &was_sent, &reply),
                 PYC_ERROR_INTERRUPTED);
    CHECK(was_sent);
    free(part.data);
    request.part_count = 0;
    CHECK_STATUS(pyc_am_send(waiting_am, &request, PATIENCE_NS, &was_sent), PYC_ERROR_INTERRUPTED);
    CHECK(!was_sent);
    CHECK_STATUS(pyc_am_send(waiting_am, &request, 0, &was_sent), PYC_ERROR_TIMEOUT);

    if (closes_in_check)
        pyc_set_interrupt_check(close_it);
    else
        pyc_am_close(waiting_am, INT64_MAX);
    CHECK_STATUS(pyc_am_send(waiting_am, &request, PATIENCE_NS, &was_sent), PYC_ERROR_STATE);
    CHECK(!was_sent);
    pyc_set_interrupt_check(NULL);
}

static void run_interrupted(const job_rank *self) {
    CHECK_OK(pyc_am_create(self->context, pyc_group_uses_shared_memory(self->group), &waiting_am));
    if (self->rank == 0)
        interrupt_waits(self, *(const bool *)self->argument);
    job_barrier(self->group);
    pyc_am_free(waiting_am);
}

int main(int argument_count, char **arguments) {
    for (int32_t size = 1; size <= 3; size += 2)
        job_run((job_options){.layout = job_layout_from(argument_count, arguments), .size = size},
                run_rank);
    for (int closes_in_check = 0; closes_in_check < 2; closes_in_check++)
        job_run((job_options){.layout = job_layout_from(argument_count, arguments),
                              .size = 2,
                              .argument = &(bool){closes_in_check}},
                run_interrupted);
    if (job_layout_from(argument_count, arguments) == JOB_TCP)
        job_run((job_options){.layout = JOB_TCP, .size = 2}, stream_through_resets);
    return 0;
}
