/* Threads that receive from any rank, each in its own way, share the messages of a group that keeps
 * going. Each message comes once, and so does the news of a worker's death. */
#include "job.h"

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

enum { RANKS = 4, VICTIM = 2, MESSAGES = 60, STOP_TAG = MESSAGES, LARGE = 100000 };
typedef enum { BLOCKS, WAITS_FOR_ANY, WAITS_ACROSS_GROUPS, POLLS, CANCELS, WAY_COUNT } way;

static pyc_group *farm, *spare;
static _Atomic int seen[RANKS][MESSAGES], message_count, death_count, next_way;
static pthread_barrier_t *all_have_groups;

static uint64_t length_of(int64_t tag) {
    return tag % 5 == 0 ? LARGE : (uint64_t)tag % 7;
}

static pyc_work *start(pyc_group *group, pyc_p2p_op op) {
    pyc_work *work;
    CHECK_OK(pyc_group_start_transfer(group, &op, &work));
    return work;
}

/* Gives a receive that may have found nothing, or been cancelled. */
static pyc_work *receive(way how) {
    pyc_p2p_op op = {.peer = PYC_ANY_RANK,
                     .dtype = PYC_DTYPE_UINT8,
                     .flags = PYC_RECEIVE_ALLOCATE | PYC_RECEIVE_ANY_TAG |
                              (how == POLLS ? PYC_RECEIVE_IF_READY : 0)};
    pyc_work *works[2] = {NULL, start(farm, op)};
    if (how == WAITS_FOR_ANY || how == WAITS_ACROSS_GROUPS) {
        int32_t index;
        works[0] = start(how == WAITS_FOR_ANY ? farm : spare, (pyc_p2p_op){.tag = -5});
        CHECK_OK(pyc_work_wait_any(works, 2, JOB_TIMEOUT_NS, &index));
        CHECK(index == 1 && pyc_work_cancel(works[0]));
        pyc_work_free(works[0]);
    } else if (how != BLOCKS) {
        usleep(200);
        pyc_work_cancel(works[1]);
    }
    return works[1];
}

static void *take_messages(void *unused) {
    way how = (way)next_way++;
    for (bool is_over = false; !is_over;) {
        pyc_work *work = receive(how);
        pyc_status status = pyc_work_wait(work, 0);
        pyc_envelope sent = pyc_work_envelope(work);
        uint8_t *data = pyc_work_take_data(work);
        if (status == PYC_ERROR_PEER_LOST) {
            CHECK(pyc_last_error()->group_survives && pyc_last_error()->ranks[0] == VICTIM);
            death_count++;
        } else if (status != PYC_OK) {
            CHECK(how == CANCELS && status == PYC_ERROR_STATE);
        } else if (sent.peer != PYC_ANY_RANK && !(is_over = sent.tag == STOP_TAG)) {
            CHECK_EQUAL(sent.bytes, length_of(sent.tag));
            for (uint64_t i = 0; i < sent.bytes; i++)
                CHECK_EQUAL(data[i], sent.tag + sent.peer);
            CHECK_EQUAL(seen[sent.peer][sent.tag]++, 0);
            message_count++;
        }
        free(data);
        pyc_work_free(work);
    }
    return unused;
}

static void send_stop(int32_t rank) {
    pyc_p2p_op op = {.is_send = true,
                     .peer = rank,
                     .tag = STOP_TAG,
                     .dtype = PYC_DTYPE_UINT8,
                     .flags = PYC_SEND_BUFFER_SELF};
    CHECK_OK(pyc_group_sendrecv(farm, &op, NULL, NULL));
}

static void manage(void) {
    pthread_t threads[WAY_COUNT];
    for (int i = 0; i < WAY_COUNT; i++)
        CHECK(pthread_create(&threads[i], NULL, take_messages, NULL) == 0);
    for (int64_t slept_ms = 0; message_count < (RANKS - 1) * MESSAGES || !death_count; slept_ms++) {
        CHECK(slept_ms < JOB_TIMEOUT_NS / 1000000);
        usleep(1000);
    }
    for (int i = 0; i < WAY_COUNT; i++)
        send_stop(0);
    for (int i = 0; i < WAY_COUNT; i++)
        pthread_join(threads[i], NULL);
    CHECK_EQUAL(death_count, 1);
    send_stop(1);
    send_stop(3);
}

static void work(int32_t rank) {
    static uint8_t data[LARGE], room[LARGE];
    for (int64_t tag = 0; tag < MESSAGES; tag++) {
        memset(data, (int)tag + rank, LARGE);
        pyc_p2p_op send = {.is_send = true,
                           .tag = tag,
                           .dtype = PYC_DTYPE_UINT8,
                           .data = data,
                           .count = length_of(tag)};
        CHECK_OK(pyc_group_sendrecv(farm, &send, NULL, NULL));
        if (rank == VICTIM)
            continue;
        /* The two that survive also exchange messages, of which the large ones do not fit. */
        pyc_p2p_op answer = {.peer = send.peer = RANKS - rank,
                             .tag = tag,
                             .dtype = PYC_DTYPE_UINT8,
                             .data = room,
                             .count = LARGE - 1,
                             .flags = PYC_RECEIVE_SHORTER};
        CHECK_STATUS(pyc_group_sendrecv(farm, &send, &answer, NULL),
                     send.count == LARGE ? PYC_ERROR_TRUNCATED : PYC_OK);
        CHECK(!send.count || room[0] == tag + answer.peer);
    }
    if (rank == VICTIM)
        raise(SIGKILL);
    CHECK_OK(pyc_group_sendrecv(farm, NULL,
                                &(pyc_p2p_op){.tag = STOP_TAG, .dtype = PYC_DTYPE_UINT8}, NULL));
}

static void run_rank(const job_rank *self) {
    NAME_CASE("rank %d", self->rank);
    pyc_group_options options = {.id = 2,
                                 .members = (int32_t[]){0, 1, 2, 3},
                                 .size = RANKS,
                                 .timeout_ns = JOB_TIMEOUT_NS,
                                 .oversubscribed = true,
                                 .keeps_going = true};
    CHECK_OK(pyc_group_create(self->context, &options, &farm));
    options.id++;
    CHECK_OK(pyc_group_create(self->context, &options, &spare));
    pthread_barrier_wait(all_have_groups);
    if (self->rank)
        work(self->rank);
    else
        manage();
    job_end_group(spare);
    job_end_group(farm);
}

int main(int argument_count, char **arguments) {
    all_have_groups = job_shared_memory(sizeof *all_have_groups);
    job_barrier_init(all_have_groups, RANKS);
    job_run((job_options){.layout = job_layout_from(argument_count, arguments),
                          .size = RANKS,
                          .killed_ranks = 1 << VICTIM},
            run_rank);
}
