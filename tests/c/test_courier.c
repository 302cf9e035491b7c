/* Parcels of every size between all ranks at once, from several threads, and a peer that is lost.
 */
#include "job.h"

#include <pthread.h>
#include <stdlib.h>

#define PATIENCE_NS INT64_C(100000000000)
enum { CALLERS = 3, SERVERS = 2, CALLS = 40, KIND = PYC_PARCEL_FIRST_KIND };

typedef struct {
    const job_rank *self;
    pyc_courier *courier;
    uint64_t index;
} task;

static void *echo(void *argument) {
    const task *own = argument;
    pyc_parcel *parcel;
    while (pyc_courier_take(own->courier, PYC_TRAY_REQUESTS, PATIENCE_NS, &parcel) == PYC_OK) {
        CHECK(parcel);
        parcel->tray = PYC_TRAY_REPLIES;
        pyc_status status = pyc_courier_send(own->courier, parcel, PATIENCE_NS, &(bool){0});
        CHECK(status == PYC_OK || status == PYC_ERROR_STATE);
        pyc_parcel_free(parcel);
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
        pyc_parcel request = {(int32_t)turn % own->self->size,
                              PYC_TRAY_REQUESTS,
                              KIND,
                              turn % 13,
                              1 + turn * CALLERS + own->index,
                              parts},
                   *reply;
        bool was_sent;
        CHECK_OK(pyc_courier_call(own->courier, &request, PATIENCE_NS, &was_sent, &reply));
        CHECK(was_sent && reply->id == request.id && reply->part_count == request.part_count);
        for (uint32_t i = 0; i < reply->part_count; i++)
            CHECK(reply->parts[i].count == parts[i].count &&
                  memcmp(reply->parts[i].data, parts[i].data, parts[i].count) == 0);
        pyc_parcel_free(reply);
    }
    free(bytes);
    return NULL;
}

static void expect_loss_of_rank_0(pyc_courier *courier) {
    pyc_parcel *notice, request = {.peer = 0, .kind = KIND};
    CHECK_OK(pyc_courier_take(courier, PYC_TRAY_REPLIES, PATIENCE_NS, &notice));
    CHECK(notice && notice->kind == PYC_PARCEL_LOST && notice->peer == 0);
    pyc_parcel_free(notice);
    CHECK_STATUS(pyc_courier_send(courier, &request, PATIENCE_NS, &(bool){0}), PYC_ERROR_PEER_LOST);
}

static void run_rank(const job_rank *self) {
    const pyc_call barrier = {.collective = PYC_COLLECTIVE_BARRIER};
    pyc_courier *courier;
    CHECK_OK(pyc_courier_create(self->node, pyc_group_uses_shared_memory(self->group), &courier));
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
        pyc_courier_close(courier, PATIENCE_NS);
    else
        expect_loss_of_rank_0(courier);
    CHECK_OK(pyc_group_call(self->group, &barrier));
    pyc_courier_close(courier, PATIENCE_NS);
    for (int i = CALLERS; i < CALLERS + SERVERS; i++)
        pthread_join(threads[i], NULL);
    pyc_courier_free(courier);
}

int main(int argument_count, char **arguments) {
    for (int32_t size = 1; size <= 3; size += 2)
        job_run((job_options){.layout = job_layout_from(argument_count, arguments), .size = size},
                run_rank);
    return 0;
}
