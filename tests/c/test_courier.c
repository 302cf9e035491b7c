/* Parcels of every size between all ranks at once, from several threads, a peer that is lost, and
 * connections that are reset. */
#include "job.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>

#define PATIENCE_NS INT64_C(100000000000)
enum { CALLERS = 3, SERVERS = 2, CALLS = 40, KIND = PYC_AM_FIRST_KIND };

typedef struct {
    const job_rank *self;
    pyc_am *courier;
    uint64_t index;
} task;

static void *echo(void *argument) {
    const task *own = argument;
    pyc_am_message *parcel;
    while (pyc_am_take(own->courier, PYC_AM_REQUESTS, PATIENCE_NS, &parcel) == PYC_OK) {
        CHECK(parcel);
        parcel->tray = PYC_AM_REPLIES;
        pyc_status status = pyc_am_send(own->courier, parcel, PATIENCE_NS, &(bool){0});
        CHECK(status == PYC_OK || status == PYC_ERROR_STATE);
        pyc_am_message_free(parcel);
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
        pyc_am_message request = {(int32_t)turn % own->self->size,
                                  PYC_AM_REQUESTS,
                                  KIND,
                                  turn % 13,
                                  1 + turn * CALLERS + own->index,
                                  parts},
                       *reply;
        bool was_sent;
        CHECK_OK(pyc_am_call(own->courier, &request, PATIENCE_NS, &was_sent, &reply));
        CHECK(was_sent && reply->id == request.id && reply->part_count == request.part_count);
        for (uint32_t i = 0; i < reply->part_count; i++)
            CHECK(reply->parts[i].count == parts[i].count &&
                  memcmp(reply->parts[i].data, parts[i].data, parts[i].count) == 0);
        pyc_am_message_free(reply);
    }
    free(bytes);
    return NULL;
}

static void expect_loss_of_rank_0(pyc_am *courier) {
    pyc_am_message *notice, request = {.peer = 0, .kind = KIND};
    CHECK_OK(pyc_am_take(courier, PYC_AM_REPLIES, PATIENCE_NS, &notice));
    CHECK(notice && notice->kind == PYC_AM_LOST && notice->peer == 0);
    pyc_am_message_free(notice);
    CHECK_STATUS(pyc_am_send(courier, &request, PATIENCE_NS, &(bool){0}), PYC_ERROR_PEER_LOST);
}

static void run_rank(const job_rank *self) {
    const pyc_call barrier = {.collective = PYC_COLLECTIVE_BARRIER};
    pyc_am *courier;
    CHECK_OK(pyc_am_create(self->node, pyc_group_uses_shared_memory(self->group), &courier));
    pthread_t threads[CALLERS + SERVERS];
    task tasks[CALLERS + SERVERS];
    for (uint64_t i = 0; i < CALLERS + SERVERS; i++) {
        tasks[i] = (task){self, courier, i};
        CHECK(pthread_create(&threads[i], NULL, i < CALLERS ? call : echo, &tasks[i]) == 0);
    }
    for (int i = 0; i < CALLERS; i++)
        pthread_join(threads[i], NULL);
    CHECK_OK(pyc_group_call(self->group, &barrier));
    if (self->rank == 0)
        pyc_am_close(courier, PATIENCE_NS);
    else
        expect_loss_of_rank_0(courier);
    CHECK_OK(pyc_group_call(self->group, &barrier));
    pyc_am_close(courier, PATIENCE_NS);
    for (int i = CALLERS; i < CALLERS + SERVERS; i++)
        pthread_join(threads[i], NULL);
    pyc_am_free(courier);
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

static void check_streamed(pyc_am_message *parcel, uint64_t id) {
    CHECK(parcel && parcel->id == id);
    bool is_cut = parcel->kind & PYC_AM_RESET;
    CHECK(is_cut ? bytes_of(id) == LARGE_BYTES && parcel->kind & PYC_AM_TOO_LARGE
                 : parcel->parts[0].count == bytes_of(id));
    CHECK_EQUAL(parcel->part_count, is_cut ? 1 : 2);
    CHECK(memcmp(parcel->parts[!is_cut].data, &id, sizeof id) == 0);
    pyc_am_message_free(parcel);
}

/* Both ranks send, and in turn reset the sockets that are younger than the group's. */
static void stream_through_resets(const job_rank *self) {
    static char bytes[LARGE_BYTES];
    bool is_old[MOST_DESCRIPTORS];
    job_barrier(self->group);
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++)
        is_old[fd] = is_connected_tcp(fd);
    job_barrier(self->group);
    pyc_am *courier;
    CHECK_OK(pyc_am_create(self->node, false, &courier));
    pyc_am_message *parcel;
    int resets = 0;
    for (uint64_t id = 1, taken = 0; id <= STREAMED; id++) {
        pyc_part parts[] = {{bytes, bytes_of(id)}, {&id, sizeof id}};
        pyc_am_message sent = {!self->rank, PYC_AM_REPLIES, KIND | PYC_AM_KEEP_LAST, 2, id, parts};
        CHECK_OK(pyc_am_send(courier, &sent, PATIENCE_NS, &(bool){0}));
        bool resets_now = id % (2 * RESET_EVERY) == 40 + RESET_EVERY * (uint64_t)self->rank;
        for (int fd = 0; resets_now && fd < MOST_DESCRIPTORS; fd++) {
            if (!is_old[fd] && is_connected_tcp(fd))
                resets += connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC},
                                  sizeof(struct sockaddr)) == 0;
        }
        while (id % 25 == 0 && taken < id) {
            CHECK_OK(pyc_am_take(courier, PYC_AM_REPLIES, PATIENCE_NS, &parcel));
            check_streamed(parcel, ++taken);
        }
    }
    CHECK(resets > 0);
    /* Rank 1 closes once it knows that rank 0 has had everything. */
    pyc_am_message last = {.peer = 1, .tray = PYC_AM_REPLIES, .kind = KIND};
    if (self->rank == 0)
        CHECK_OK(pyc_am_send(courier, &last, PATIENCE_NS, &(bool){0}));
    CHECK_OK(pyc_am_take(courier, PYC_AM_REPLIES, PATIENCE_NS, &parcel));
    CHECK(parcel && parcel->kind == (self->rank ? KIND : PYC_AM_LOST));
    pyc_am_message_free(parcel);
    pyc_am_free(courier);
    job_barrier(self->group);
}

int main(int argument_count, char **arguments) {
    for (int32_t size = 1; size <= 3; size += 2)
        job_run((job_options){.layout = job_layout_from(argument_count, arguments), .size = size},
                run_rank);
    if (job_layout_from(argument_count, arguments) == JOB_TCP)
        job_run((job_options){.layout = JOB_TCP, .size = 2}, stream_through_resets);
    return 0;
}
