/* Sends and receives: which meet which, at lengths on both sides of any limit between protocols. */
#include "exercise.h"
#include "noise.h"

#include <pthread.h>

enum { SMALL = 13, LARGE = 300001 };

/* A transfer of bytes that its sender and a number determine. */
typedef struct {
    pyc_p2p_op op;
    uint64_t number;
    pyc_work *work;
} message;

static uint64_t seed_of(int32_t sender, uint64_t number) {
    return noise(number * JOB_MAX_RANKS + (uint64_t)sender);
}

static message incoming(int32_t peer, int64_t tag, uint64_t count, uint64_t number) {
    void *data = count ? calloc(count, 1) : NULL;
    CHECK(data || !count);
    return (message){
        .op = {.peer = peer, .tag = tag, .dtype = PYC_DTYPE_UINT8, .data = data, .count = count},
        .number = number};
}

static message outgoing(const job_rank *self, int32_t peer, int64_t tag, uint64_t count,
                        uint64_t number) {
    message made = incoming(peer, tag, count, number);
    made.op.is_send = true;
    fill_with_noise(made.op.data, count, seed_of(self->rank, number));
    return made;
}

static void check_and_free(message done, int32_t peer) {
    CHECK(peer == done.op.peer || done.op.peer == PYC_ANY_RANK);
    uint64_t seed = seed_of(peer, done.number);
    for (uint64_t i = 0; !done.op.is_send && i < done.op.count; i++)
        CHECK_THAT(((uint8_t *)done.op.data)[i] == (uint8_t)noise(seed + i),
                   "byte %ju of message %ju is wrong", (uintmax_t)i, (uintmax_t)done.number);
    free(done.op.data);
}

static int32_t transfer(const job_rank *self, message item) {
    int32_t peer;
    CHECK_OK(pyc_group_transfer(self->group, &item.op, &peer));
    check_and_free(item, peer);
    return peer;
}

static message start(const job_rank *self, message item) {
    CHECK_OK(pyc_group_start_transfer(self->group, &item.op, &item.work));
    return item;
}

static int32_t finish(message item) {
    CHECK_OK(pyc_work_wait(item.work, 0));
    int32_t peer = pyc_work_peer(item.work);
    pyc_work_free(item.work);
    check_and_free(item, peer);
    return peer;
}

static int32_t next_rank(const job_rank *self) {
    return (self->rank + 1) % self->size;
}

static int32_t previous_rank(const job_rank *self) {
    return (self->rank + self->size - 1) % self->size;
}

static void pass_round_the_ring(const job_rank *self, int64_t tag, uint64_t count) {
    message sent = start(self, outgoing(self, next_rank(self), tag, count, count));
    transfer(self, incoming(previous_rank(self), tag, count, count));
    finish(sent);
}

static void every_length_arrives(const job_rank *self) {
    for (uint64_t boundary = 1; boundary <= 1 << 20; boundary *= 4) {
        for (uint64_t count = boundary - 1; count <= boundary + 1; count++)
            pass_round_the_ring(self, 0, count);
    }
}

static void blocking_calls_pair_up(const job_rank *self) {
    int32_t partner = self->rank ^ 1;
    for (uint64_t turn = 0; partner < self->size && turn < 8; turn++) {
        uint64_t count = turn < 4 ? SMALL : LARGE;
        bool sends = turn % 2 == (uint64_t)self->rank % 2;
        transfer(self, sends ? outgoing(self, partner, 0, count, turn)
                             : incoming(partner, 0, count, turn));
    }
}

static uint64_t mixed_count(uint64_t number) {
    return number % 3 ? SMALL + number : LARGE;
}

static void tags_pick_the_send(const job_rank *self) {
    static const int64_t tags[] = {0, 1, -1, 77, INT64_C(1) << 32, INT64_MAX, INT64_MIN};
    message sent[LENGTH(tags)];
    for (size_t i = 0; i < LENGTH(tags); i++)
        sent[i] = start(self, outgoing(self, next_rank(self), tags[i], mixed_count(i), i));
    for (size_t i = LENGTH(tags); i-- > 0;)
        transfer(self, incoming(previous_rank(self), tags[i], mixed_count(i), i));
    for (size_t i = 0; i < LENGTH(tags); i++)
        finish(sent[i]);
}

static void one_tag_keeps_its_order(const job_rank *self, bool receives_come_first) {
    enum { MESSAGES = 12 };
    message items[2][MESSAGES];
    for (int phase = 0; phase < 2; phase++) {
        for (uint64_t i = 0; i < MESSAGES; i++)
            items[phase][i] =
                start(self, (phase == 0) == receives_come_first
                                ? incoming(previous_rank(self), 5, mixed_count(i), i)
                                : outgoing(self, next_rank(self), 5, mixed_count(i), i));
        job_barrier(self->group);
    }
    for (size_t i = MESSAGES; i-- > 0;) {
        job_poll_until_done(items[0][i].work);
        finish(items[0][i]);
        finish(items[1][i]);
    }
}

static void any_source_names_each_sender(const job_rank *self, uint64_t count) {
    if (self->rank > 0) {
        transfer(self, outgoing(self, 0, 9, count, 0));
    } else {
        uint32_t senders = 1;
        for (int32_t i = 1; i < self->size; i++) {
            message item = incoming(PYC_ANY_RANK, 9, count, 0);
            senders |= UINT32_C(1) << (i % 2 ? transfer(self, item) : finish(start(self, item)));
        }
        CHECK_EQUAL(senders, (1 << self->size) - 1);
    }
    job_barrier(self->group);
}

static void a_completion_queue_sees_transfers_end(const job_rank *self) {
    pyc_completion_queue *queue;
    CHECK_OK(pyc_completion_queue_create(&queue));
    message received = start(self, incoming(previous_rank(self), 3, LARGE, 0));
    pyc_completion_queue_watch(queue, received.work);
    CHECK(!pyc_completion_queue_take(queue, 1000000));
    job_barrier(self->group);
    message sent = start(self, outgoing(self, next_rank(self), 3, LARGE, 0));
    pyc_completion_queue_watch(queue, sent.work);
    pyc_work *first = pyc_completion_queue_take(queue, JOB_TIMEOUT_NS);
    pyc_work *second = pyc_completion_queue_take(queue, JOB_TIMEOUT_NS);
    CHECK((first == sent.work && second == received.work) ||
          (first == received.work && second == sent.work));
    finish(sent);
    finish(received);
    pyc_completion_queue_free(queue);
}

typedef struct {
    const job_rank *self;
    int64_t tag;
} exchanger;

static void *pass_many(void *argument) {
    const exchanger *own = argument;
    NAME_CASE("rank %d of %d, tag %jd", own->self->rank, own->self->size, (intmax_t)own->tag);
    for (uint64_t i = 0; i < 30; i++)
        pass_round_the_ring(own->self, own->tag, mixed_count(i) + (uint64_t)own->tag);
    return NULL;
}

static void threads_transfer_beside_collectives(const job_rank *self) {
    exchanger exchangers[] = {{self, 21}, {self, 22}, {self, 23}};
    pthread_t threads[LENGTH(exchangers)];
    for (size_t i = 0; i < LENGTH(threads); i++)
        CHECK(pthread_create(&threads[i], NULL, pass_many, &exchangers[i]) == 0);
    for (uint64_t seed = 0; seed < 2 * PYC_COLLECTIVE_COUNT; seed++)
        exercise_run(self->group, exercise_from_seed(self->rank, self->size, seed));
    for (size_t i = 0; i < LENGTH(threads); i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

static void sendrecv_turns_the_ring(const job_rank *self, uint64_t count) {
    message sent = outgoing(self, next_rank(self), 40 + self->rank, count, 1);
    message received = incoming(previous_rank(self), 0, count + 5, 1);
    received.op.flags = PYC_RECEIVE_SHORTER | PYC_RECEIVE_ANY_TAG;
    pyc_envelope envelope;
    CHECK_STATUS(pyc_group_sendrecv(self->group, &received.op, &sent.op, NULL), PYC_ERROR_VALUE);
    CHECK_OK(pyc_group_sendrecv(self->group, &sent.op, &received.op, &envelope));
    CHECK_EQUAL(envelope.tag, 40 + previous_rank(self));
    CHECK_EQUAL(envelope.count, count);

    received.op.count = count - 1;
    memset(received.op.data, 0, count);
    CHECK_STATUS(pyc_group_sendrecv(self->group, &sent.op, &received.op, &envelope),
                 PYC_ERROR_TRUNCATED);
    CHECK_EQUAL(envelope.bytes, count);
    check_and_free(received, envelope.peer);
    free(sent.op.data);
}

static void a_probe_finds_what_a_receive_then_allocates(const job_rank *self, uint64_t count) {
    message unwanted = start(self, incoming(PYC_ANY_RANK, 98, 0, 0));
    message sent[] = {start(self, outgoing(self, next_rank(self), 50, count, 2)),
                      start(self, outgoing(self, next_rank(self), 50, count, 3))};
    pyc_p2p_op op = {.peer = previous_rank(self), .tag = 50, .flags = PYC_RECEIVE_PROBE};
    pyc_envelope envelope;
    CHECK_OK(pyc_group_sendrecv(self->group, NULL, &op, &envelope));
    CHECK(envelope.dtype == PYC_DTYPE_UINT8 && envelope.count == count);

    op.flags = PYC_RECEIVE_ALLOCATE | PYC_RECEIVE_UNTYPED;
    for (size_t i = 0; i < LENGTH(sent); i++) {
        pyc_work *works[] = {unwanted.work, NULL, NULL};
        int32_t index;
        CHECK_OK(pyc_work_wait_any(works, 3, 1000, &index));
        CHECK_EQUAL(index, -1);
        CHECK_OK(pyc_group_start_transfer(self->group, &op, &works[2]));
        CHECK_OK(pyc_work_wait_any(works, 3, JOB_TIMEOUT_NS, &index));
        CHECK(index == 2 && !pyc_work_cancel(works[2]));
        if (i == 0) /* the other's goes with its work */
            check_and_free(
                (message){
                    .op = {.peer = op.peer, .data = pyc_work_take_data(works[2]), .count = count},
                    .number = 2},
                op.peer);
        pyc_work_free(works[2]);
    }
    finish(sent[0]);
    finish(sent[1]);
    CHECK(!pyc_work_test(unwanted.work) && pyc_work_cancel(unwanted.work));
    CHECK_STATUS(pyc_work_wait(unwanted.work, 0), PYC_ERROR_STATE);
    pyc_work_free(unwanted.work);
}

static void bad_peers_are_refused(const job_rank *self) {
    const int32_t peers[] = {self->size, PYC_ANY_RANK, self->rank};
    for (size_t i = 0; i < LENGTH(peers); i++) {
        int32_t peer;
        pyc_p2p_op op = {.is_send = true, .peer = peers[i]};
        CHECK_STATUS(pyc_group_transfer(self->group, &op, &peer), PYC_ERROR_VALUE);
    }
}

static void leaving_cancels_a_receive(const job_rank *self) {
    message unwanted = start(self, incoming(PYC_ANY_RANK, 99, SMALL, 0));
    job_barrier(self->group);
    pyc_group_stop_receiving(self->group);
    CHECK(pyc_work_is_done(unwanted.work));
    CHECK(pyc_work_wait(unwanted.work, 0) != PYC_OK);
    pyc_work_free(unwanted.work);
    free(unwanted.op.data);
}

static void succeed(const job_rank *self) {
    NAME_CASE("rank %d of %d", self->rank, self->size);
    bad_peers_are_refused(self);
    any_source_names_each_sender(self, SMALL); /* first, while no link exists */
    any_source_names_each_sender(self, LARGE);
    every_length_arrives(self);
    blocking_calls_pair_up(self);
    tags_pick_the_send(self);
    one_tag_keeps_its_order(self, true);
    one_tag_keeps_its_order(self, false);
    for (uint64_t count = SMALL; count <= LARGE; count += LARGE - SMALL) {
        sendrecv_turns_the_ring(self, count);
        a_probe_finds_what_a_receive_then_allocates(self, count);
    }
    a_completion_queue_sees_transfers_end(self);
    threads_transfer_beside_collectives(self);
    leaving_cancels_a_receive(self);
}

typedef struct {
    uint64_t sent, expected;
    pyc_dtype expected_dtype;
    const char *words;
} misfit;

static const misfit MISFITS[] = {
    {SMALL, SMALL + 1, PYC_DTYPE_UINT8, "count=14"}, {SMALL, 0, PYC_DTYPE_UINT8, "count=0"},
    {SMALL, LARGE, PYC_DTYPE_UINT8, "count=300001"}, {LARGE, SMALL, PYC_DTYPE_UINT8, "count=13"},
    {LARGE, LARGE, PYC_DTYPE_INT8, "dtype=int8"},
};

/* The sender may learn of it only in its next call, as the third rank does. */
static void a_misfit_breaks_the_group(const job_rank *self) {
    const misfit *odd = self->argument;
    NAME_CASE("rank %d: %ju for %s", self->rank, (uintmax_t)odd->sent, odd->words);
    job_barrier(self->group);
    pyc_status status = PYC_OK;
    if (self->rank < 2) {
        message item =
            self->rank == 0 ? outgoing(self, 1, 4, odd->sent, 0) : incoming(0, 4, odd->expected, 0);
        if (self->rank == 1)
            item.op.dtype = odd->expected_dtype;
        int32_t peer;
        status = pyc_group_transfer(self->group, &item.op, &peer);
        free(item.op.data);
    }
    if (self->rank != 1 && status == PYC_OK)
        status = pyc_group_call(self->group, &(pyc_call){.collective = PYC_COLLECTIVE_BARRIER});
    CHECK_STATUS(status, PYC_ERROR_MISMATCH);
    CHECK_ERROR_SAYS("send(dst=1, tag=4");
    CHECK_ERROR_SAYS("recv(src=0, tag=4");
    CHECK_ERROR_SAYS(odd->words);
}

/* The sender closes the group straight after its send. */
static void a_send_outlives_its_sender(const job_rank *self) {
    NAME_CASE("rank %d: last send", self->rank);
    if (self->rank == 0) {
        transfer(self, outgoing(self, 1, 0, SMALL, 0));
        return;
    }
    transfer(self, incoming(0, 0, SMALL, 0));
    int32_t peer;
    CHECK_STATUS(pyc_group_transfer(self->group, &(pyc_p2p_op){.peer = 0}, &peer),
                 PYC_ERROR_PEER_LOST);
    CHECK_ERROR_SAYS("rank 0");
}

int main(int argument_count, char **arguments) {
    job_options options = {.layout = job_layout_from(argument_count, arguments)};
    for (options.size = 1; options.size <= 4; options.size++)
        job_run(options, succeed);
    options.size = 2;
    job_run(options, a_send_outlives_its_sender);
    options.size = 3;
    for (size_t i = 0; i < LENGTH(MISFITS); i++) {
        options.argument = &MISFITS[i];
        job_run(options, a_misfit_breaks_the_group);
    }
}
