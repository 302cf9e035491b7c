/* One rank posts sends and receives, while its peers write any headers in any order. */
#include "fuzz.h"

enum { RANKS = 3, MOST_TRANSFERS = 16, MOST_ACTIONS = 256, TAGS = 3 };

/* Only the last takes the rendezvous protocol. */
static const uint64_t COUNTS[] = {0, 1, 5, PYC_EAGER_MAX_BYTES / 4, PYC_EAGER_MAX_BYTES / 4 + 1};

typedef struct {
    pyc_link link;
    script *input;
    pyc_group *group;
    int32_t rank;
    pyc_p2p_header header; /* the one that is arriving */
} scripted_link;

/* How much of a transfer goes through. */
static ssize_t allow(script *input, size_t bytes) {
    uint8_t choice = take_byte(input);
    if (choice == UINT8_MAX)
        return PYC_LINK_CLOSED;
    return (ssize_t)(choice >= 128 ? bytes : PYC_MIN(bytes, choice / 2));
}

static void forge_header(scripted_link *self) {
    pyc_p2p_header *header = &self->header;
    *header = (pyc_p2p_header){.dtype = PYC_DTYPE_INT32};
    header->kind = take_byte(self->input) % 8 % (PYC_P2P_DATA + 1);
    header->tag = take_byte(self->input) % TAGS;
    header->count = COUNTS[take_byte(self->input) % LENGTH(COUNTS)];
    header->id = take_byte(self->input) % 4;
    damage(self->input, header, sizeof *header);
}

static ssize_t receive(pyc_link *link, const struct iovec *parts, int part_count) {
    scripted_link *self = (scripted_link *)link;
    CHECK(part_count > 0 && parts[0].iov_len > 0);
    ssize_t moved = allow(self->input, parts[0].iov_len);
    if (moved <= 0)
        return moved;
    bool is_header = !self->group->p2p.peers[self->rank].filling;
    size_t done = is_header ? sizeof self->header - parts[0].iov_len : 0;
    if (is_header && done == 0)
        forge_header(self);
    if (is_header)
        memcpy(parts[0].iov_base, (char *)&self->header + done, (size_t)moved);
    else
        memset(parts[0].iov_base, 1, (size_t)moved);
    return moved;
}

static ssize_t discard(pyc_link *link, const struct iovec *parts, int part_count) {
    CHECK(part_count > 0 && parts[0].iov_len > 0);
    /* So that the sanitizer sees a send from outside the array. */
    (void)((const volatile char *)parts[0].iov_base)[parts[0].iov_len - 1];
    return allow(((scripted_link *)link)->input, parts[0].iov_len);
}

static void leave_open(pyc_link *link) {
    (void)link;
}

typedef struct {
    pyc_work *work; /* NULL if it was refused */
    void *data;
} transfer;

static transfer post(pyc_group *group, script *input, bool is_send) {
    pyc_p2p_op op = {.is_send = is_send, .dtype = PYC_DTYPE_INT32};
    op.peer = take_byte(input) % (RANKS + !is_send) - !is_send;
    op.tag = take_byte(input) % TAGS;
    op.count = COUNTS[take_byte(input) % LENGTH(COUNTS)];
    transfer posted = {.data = op.data = calloc(op.count, sizeof(int32_t))};
    if (pyc_group_start_transfer(group, &op, &posted.work) != PYC_OK)
        check_error_is_sound(pyc_last_error());
    return posted;
}

/* Frees at once, as a caller may, so that the sanitizer sees any later use. */
static void collect_if_done(transfer *posted) {
    if (posted->work && !pyc_work_is_done(posted->work))
        return;
    if (posted->work && pyc_work_status(posted->work) != PYC_OK)
        check_error_is_sound(pyc_last_error());
    if (posted->work)
        pyc_work_free(posted->work);
    free(posted->data);
    *posted = (transfer){0};
}

/* The script alone says when there is progress. */
pyc_status __wrap_pyc_progress_thread_start(pyc_progress_thread *thread, pyc_worker *worker,
                                            const char *name) {
    (void)thread, (void)worker, (void)name;
    return PYC_OK;
}

/* The first transfer does that. */
static void open_endpoints(pyc_group *group) {
    pyc_work *send;
    pyc_p2p_op op = {.is_send = true};
    CHECK_OK(pyc_group_start_transfer(group, &op, &send));
    op.is_send = false;
    CHECK_OK(pyc_group_transfer(group, &op, &(int32_t){0}));
    pyc_work_free(send);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const pyc_link_methods methods = {
        .send = discard, .receive = receive, .close = leave_open};
    script input = {data, size};
    pyc_group *group = offline_group_create(0, RANKS, NULL);
    pyc_p2p *p2p = &group->p2p;
    open_endpoints(group);
    scripted_link links[RANKS];
    for (int32_t rank = 1; rank < RANKS; rank++) {
        links[rank] = (scripted_link){
            .link.methods = &methods, .input = &input, .group = group, .rank = rank};
        offline_connect(&p2p->worker, rank, &links[rank].link);
    }

    transfer transfers[MOST_TRANSFERS];
    int count = 0;
    for (int actions = 0; input.left && actions < MOST_ACTIONS; actions++) {
        uint8_t action = take_byte(&input);
        if (action == UINT8_MAX)
            pyc_group_stop_receiving(group);
        else if (action % 4 < 2 && count < MOST_TRANSFERS)
            transfers[count++] = post(group, &input, action % 4);
        else
            pyc_worker_step(&p2p->worker);
        int64_t pending = 0;
        for (int i = 0; i < count; i++) {
            collect_if_done(&transfers[i]);
            pending += transfers[i].work != NULL;
        }
        CHECK_EQUAL(p2p->worker.background_count, pending);
        CHECK(p2p->unexpected_bytes <= PYC_UNEXPECTED_MAX_BYTES);
    }

    pyc_group_close(group);
    for (int i = 0; i < count; i++) {
        collect_if_done(&transfers[i]);
        CHECK(!transfers[i].work);
    }
    CHECK_EQUAL(p2p->unexpected_bytes, 0);
    offline_group_free(group);
    return 0;
}
