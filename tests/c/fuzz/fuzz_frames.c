/* One rank makes a collective call, and its peers' frames arrive damaged, in pieces or not at all.
 * The executor, the judge and the wording of errors are the real ones. */
#include "exercise.h"
#include "fault/watchdog.h"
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
    run.has_lied |= memcmp(&honest, &run.header, sizeof honest) != 0;
}

static ssize_t receive(pyc_link *link, const struct iovec *parts, int part_count) {
    (void)link;
    uint8_t choice = take_byte(&run.input);
    run.has_closed |= choice == UINT8_MAX;
    if (run.has_closed)
        return PYC_LINK_CLOSED;
    size_t done = run.executor->incoming.done_bytes, most = choice ? choice : SIZE_MAX, moved = 0;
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

static pyc_status link_to(void *context, int32_t peer, pyc_link **result) {
    (void)context, (void)peer;
    static const pyc_link_methods methods = {.send = discard, .receive = receive};
    static pyc_link link = {.methods = &methods};
    *result = &link;
    return PYC_OK;
}

static int64_t read_clock(void *context) {
    (void)context;
    return run.now_ns;
}

static void skip_tick(void *context, const pyc_need *need, int64_t idle_ns) {
    (void)context, (void)need, (void)idle_ns;
    run.now_ns += PYC_TICK_NS;
}

pyc_status __wrap_pyc_group_drive(pyc_group *group, const pyc_signature *signature,
                                  int64_t timeout_ns, pyc_task_step *step, void *task) {
    (void)timeout_ns;
    static const pyc_runtime runtime = {read_clock, skip_tick, pyc_watch_judge};
    pyc_watch watch = {.group = group, .signature = signature, .timeout_ns = group->timeout_ns};
    run.executor = task;
    return pyc_drive(step, task, &runtime, &watch);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    memset(&run, 0, sizeof run);
    run.input = (script){data, size};
    run.now_ns = pyc_now_ns();
    int32_t ranks = 2 + take_byte(&run.input) % 4, rank = take_byte(&run.input) % ranks;
    pyc_group *group = offline_group_create(rank, ranks, NULL);
    group->workspace.link_to = link_to;
    pyc_status status = PYC_OK;
    for (int calls = 0; calls < 3 && status == PYC_OK; calls++) {
        exercise task = exercise_from_seed(rank, ranks, take_byte(&run.input));
        task.count = take_byte(&run.input);
        exercise_prepare(&task);
        status = pyc_group_call(group, &task.call);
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
