/* One rank makes a collective call, and its peers' frames arrive damaged, in pieces or not at all.
 * The executor, the watchdog and the wording of errors are the real ones. */
#include "exercise.h"
#include "fuzz.h"

static struct {
    script input;
    const pyc_executor *executor;
    pyc_frame_header header; /* of the frame that is arriving */
    bool has_lied, has_closed;
    int64_t now_ns;
} run;

static void forge_header(void) {
    pyc_frame_header honest = run.executor->incoming.header;
    run.header = honest;
    damage(&run.input, &run.header, sizeof run.header);
    if (honest.signature.count_is_local)
        honest.signature.count = run.header.signature.count;
    run.has_lied |= memcmp(&honest, &run.header, offsetof(pyc_frame_header, padding)) != 0;
}

static ssize_t receive(pyc_link *link, const struct iovec *parts, int part_count) {
    (void)link;
    uint8_t choice = take_byte(&run.input);
    run.has_closed |= choice == UINT8_MAX;
    if (run.has_closed)
        return PYC_LINK_CLOSED;
    const pyc_round_frame *frame = &run.executor->incoming;
    size_t done = sizeof run.header + frame->bytes - frame->endpoint->incoming.left_bytes;
    size_t most = choice ? choice : SIZE_MAX, moved = 0;
    if (done == 0)
        forge_header();
    for (int i = 0; i < part_count && moved < most; i++) {
        size_t bytes = PYC_MIN(parts[i].iov_len, most - moved);
        if (done + moved < sizeof run.header)
            memcpy(parts[i].iov_base, (char *)&run.header + done + moved, bytes);
        else
            memset(parts[i].iov_base, choice, bytes);
        moved += bytes;
    }
    return (ssize_t)moved;
}

static ssize_t discard(pyc_link *link, const struct iovec *parts, int part_count) {
    (void)link, (void)part_count;
    return (ssize_t)parts[0].iov_len;
}

static void leave_open(pyc_link *link) {
    (void)link;
}

static bool has_slots(pyc_collective collective) {
    return collective == PYC_COLLECTIVE_GATHER || collective == PYC_COLLECTIVE_SCATTER ||
           collective == PYC_COLLECTIVE_ALL_TO_ALL;
}

int __real_clock_gettime(clockid_t clock, struct timespec *time);

int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
    if (clock != CLOCK_MONOTONIC)
        return __real_clock_gettime(clock, time);
    *time = pyc_timespec(run.now_ns);
    return 0;
}

/* In place of a sleep on the links. */
size_t __wrap_pyc_endpoints_arm(pyc_endpoint_table *table) {
    (void)table;
    run.now_ns += PYC_TICK_NS;
    return 0;
}

pyc_wait_policy __wrap_pyc_worker_caller_policy(const pyc_worker *worker) {
    (void)worker;
    return (pyc_wait_policy){0};
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const pyc_link_methods methods = {
        .send = discard, .receive = receive, .close = leave_open};
    static pyc_link link = {.methods = &methods};
    memset(&run, 0, sizeof run);
    run.input = (script){data, size};
    run.now_ns = PYC_SECOND;
    int32_t ranks = 2 + take_byte(&run.input) % 4, rank = take_byte(&run.input) % ranks;
    pyc_group *group = offline_group_create(rank, ranks, NULL);
    run.executor = &group->coll.task.executor;
    for (int32_t peer = 0; peer < ranks; peer++) {
        if (peer != rank)
            offline_connect(&group->coll.worker, peer, &link);
    }
    pyc_status status = PYC_OK;
    for (int calls = 0; calls < 3 && status == PYC_OK; calls++) {
        exercise task = exercise_from_seed(rank, ranks, take_byte(&run.input));
        task.count = take_byte(&run.input);
        exercise_prepare(&task);
        status = pyc_group_call(group, &task.call);
        /* The elements are noise too, and a slot has its block's length among them. */
        run.has_lied |= status == PYC_ERROR_MISMATCH && !run.executor->has_disagreed &&
                        has_slots(task.collective);
        CHECK_EQUAL(status == PYC_OK, !run.has_lied && !run.has_closed);
        exercise_discard(&task);
    }
    if (status != PYC_OK) {
        CHECK(status == PYC_ERROR_MISMATCH ? run.has_lied : run.has_closed);
        check_error_is_sound(pyc_last_error());
    }
    offline_group_free(group);
    return 0;
}
