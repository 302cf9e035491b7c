/* One rank posts sends and receives, while its peers write any envelopes in any order. */
#include "fuzz.h"

enum { RANKS = 3, MOST_TRANSFERS = 16, MOST_ACTIONS = 256, TAGS = 3 };

/* Only the last makes a sender ask first. */
static const uint64_t COUNTS[] = {0, 1, 5, PYC_EAGER_MAX_BYTES / 4, PYC_EAGER_MAX_BYTES / 4 + 1};

typedef struct {
    pyc_link link;
    script *input;
    pyc_group *group;
    int32_t rank;
    pyc_envelope envelope; /* the one that is arriving */
} scripted_link;

/* How much of a transfer goes through. */
static ssize_t allow(script *input, size_t bytes) {
    uint8_t choice = take_byte(input);
    if (choice == UINT8_MAX)
        return PYC_LINK_CLOSED;
    return (ssize_t)(choice >= 128 ? bytes : PYC_MIN(bytes, choice / 2));
}

static void forge_envelope(scripted_link *self) {
    pyc_envelope *envelope = &self->envelope;
    *envelope = (pyc_envelope){.dtype = PYC_DTYPE_INT32};
    envelope->kind = take_byte(self->input) % 8 % (PYC_ENVELOPE_DATA + 1);
    envelope->tag = take_byte(self->input) % TAGS;
    envelope->count = COUNTS[take_byte(self->input) % LENGTH(COUNTS)];
    envelope->id = take_byte(self->input) % 4;
    damage(self->input, envelope, sizeof *envelope);
}

static ssize_t receive(pyc_link *link, const struct iovec *parts, int part_count) {
    scripted_link *self = (scripted_link *)link;
    CHECK(part_count > 0 && parts[0].iov_len > 0);
    ssize_t moved = allow(self->input, parts[0].iov_len);
    if (moved <= 0)
        return moved;
    uint64_t done = self->group->mailbox.routes[self->rank].received_bytes;
    if (done == 0)
        forge_envelope(self);
    if (done < sizeof self->envelope)
        memcpy(parts[0].iov_base, (char *)&self->envelope + done, (size_t)moved);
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
    pyc_p2p_op mail = {.is_send = is_send, .dtype = PYC_DTYPE_INT32};
    mail.peer = take_byte(input) % (RANKS + !is_send) - !is_send;
    mail.tag = take_byte(input) % TAGS;
    mail.count = COUNTS[take_byte(input) % LENGTH(COUNTS)];
    transfer posted = {.data = mail.data = calloc(mail.count, sizeof(int32_t))};
    if (pyc_mailbox_post(group, &mail, true, &posted.work) != PYC_OK)
        check_error_is_sound(pyc_last_error());
    return posted;
}

/* Frees at once, as a caller may, so that the sanitizer sees any later use. */
static void collect_if_done(transfer *posted) {
    if (posted->work && !pyc_work_is_done(posted->work))
        return;
    if (posted->work && pyc_work_outcome(posted->work) != PYC_OK)
        check_error_is_sound(pyc_last_error());
    if (posted->work)
        pyc_work_free(posted->work);
    free(posted->data);
    *posted = (transfer){0};
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const pyc_link_methods methods = {
        .send = discard, .receive = receive, .close = leave_open};
    script input = {data, size};
    pyc_group *group = offline_group_create(0, RANKS, NULL);
    pyc_mailbox *mailbox = &group->mailbox;
    CHECK_OK(pyc_mail_open(group));
    scripted_link links[RANKS];
    for (int32_t rank = 1; rank < RANKS; rank++) {
        links[rank] = (scripted_link){
            .link.methods = &methods, .input = &input, .group = group, .rank = rank};
        mailbox->routes[rank].link = &links[rank].link;
        pyc_mail_list_route(mailbox, rank);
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
            pyc_mail_pump(group);
        int64_t pending = 0;
        for (int i = 0; i < count; i++) {
            collect_if_done(&transfers[i]);
            pending += transfers[i].work != NULL;
        }
        CHECK_EQUAL(mailbox->pending, pending);
        CHECK(mailbox->unmatched_bytes <= PYC_UNMATCHED_MAX_BYTES);
    }

    pyc_group_close(group);
    for (int i = 0; i < count; i++) {
        collect_if_done(&transfers[i]);
        CHECK(!transfers[i].work);
    }
    CHECK_EQUAL(mailbox->unmatched_bytes, 0);
    offline_group_free(group);
    return 0;
}
