/* Damaged active messages come from two peers, in any pieces. What is delivered must be what a
 * plain reading of the same bytes gives, and then one notice that the peer is lost. */
#include "am/am.h"
#include "fuzz.h"

#include <errno.h>

enum { RANKS = 3, MOST_MESSAGES = 7, MOST_PARTS = 3, WIRE_BYTES = 128 * 1024 };

/* The last takes more than one read to skip. */
static const uint64_t LENGTHS[] = {0, 0, 1, 7, 8, 32, 200, 5000};

typedef struct {
    pyc_link link;
    script *input;
    uint8_t *wire;
    size_t written, received, checked; /* places in the wire */
    uint64_t marked;
    bool is_closed, is_lost;
} scripted_link;

/* There is never memory for a part that wants huge pages. None would fit on the wire. */
int __wrap_posix_memalign(void **memory, size_t alignment, size_t bytes) {
    (void)memory, (void)alignment, (void)bytes;
    return ENOMEM;
}

static uint8_t *extend(scripted_link *self, size_t bytes) {
    CHECK((self->written += bytes) <= WIRE_BYTES);
    return self->wire + self->written - bytes;
}

static void forge_message(scripted_link *self) {
    script *input = self->input;
    size_t start = self->written;
    uint8_t choice = take_byte(input);
    pyc_am_header header = {.queue = choice % PYC_AM_QUEUE_COUNT,
                            .kind = PYC_AM_FIRST_KIND + choice / 2 % 4,
                            .id = start,
                            .part_count = choice / 8 % (MOST_PARTS + 1)};
    memcpy(extend(self, sizeof header), &header, sizeof header);
    for (uint64_t i = 0; i < header.part_count; i++) {
        uint64_t bytes = LENGTHS[take_byte(input) % LENGTH(LENGTHS)];
        memcpy(i ? extend(self, sizeof bytes)
                 : self->wire + start + offsetof(pyc_am_header, next_bytes),
               &bytes, sizeof bytes);
        uint8_t *part = extend(self, bytes);
        memset(part, choice, bytes);
        for (uint64_t place = 0; place < bytes; place += 1 + place / 2)
            part[place] = (uint8_t)(place + i);
    }
    if (choice >= 128)
        damage(input, self->wire + start, choice & 64 ? sizeof header : self->written - start);
}

static ssize_t receive(pyc_link *link, const struct iovec *parts, int part_count) {
    scripted_link *self = (scripted_link *)link;
    CHECK(!self->is_closed && part_count > 0 && parts[0].iov_len > 0);
    uint8_t choice = take_byte(self->input);
    if (choice == UINT8_MAX)
        self->written = self->received;
    if (self->received == self->written)
        return PYC_LINK_CLOSED;
    size_t moved = PYC_MIN(parts[0].iov_len, self->written - self->received);
    if (choice >= 128)
        moved = PYC_MIN(moved, (size_t)(choice - 128) / 4);
    memcpy(parts[0].iov_base, self->wire + self->received, moved);
    self->received += moved;
    return (ssize_t)moved;
}

static void note_close(pyc_link *link) {
    scripted_link *self = (scripted_link *)link;
    CHECK(!self->is_closed);
    self->is_closed = true;
}

/* The next bytes of the wire, or NULL if it ends before them. */
static const uint8_t *pass(scripted_link *self, uint64_t bytes) {
    if (bytes > self->written - self->checked)
        return NULL;
    self->checked += bytes;
    return self->wire + self->checked - bytes;
}

static bool copy_next(scripted_link *self, void *place, size_t bytes) {
    const uint8_t *next = pass(self, bytes);
    return next && memcpy(place, next, bytes);
}

/* Whether a whole and valid message comes next. It must then equal `message`, if there is one. */
static bool read_plainly(scripted_link *self, const pyc_am_message *message) {
    pyc_am_header header;
    if (!copy_next(self, &header, sizeof header) || header.queue >= PYC_AM_QUEUE_COUNT ||
        header.kind < PYC_AM_FIRST_KIND || header.part_count > PYC_AM_MAX_PARTS)
        return false;
    bool has_parts = !(header.kind & PYC_AM_TOO_LARGE);
    bool keeps_last = header.kind & PYC_AM_KEEP_LAST && header.part_count;
    if (message) {
        CHECK(message->queue == header.queue && message->kind == header.kind &&
              message->id == header.id);
        CHECK_EQUAL(message->part_count, has_parts ? header.part_count : keeps_last);
    }
    for (uint64_t i = 0, bytes = header.next_bytes; i < header.part_count; i++) {
        const uint8_t *part;
        if ((i && !copy_next(self, &bytes, sizeof bytes)) || !(part = pass(self, bytes)))
            return false;
        if (message && has_parts)
            CHECK(message->parts[i].count == bytes && !memcmp(message->parts[i].data, part, bytes));
    }
    return true;
}

static void check_message(scripted_link *self, const pyc_am_message *message) {
    CHECK(!self->is_lost);
    self->is_lost = message->kind == PYC_AM_LOST;
    if (self->is_lost) {
        CHECK(self->is_closed && message->queue == PYC_AM_REPLIES);
        CHECK_EQUAL(message->id, self->marked);
        CHECK(!read_plainly(self, NULL));
    } else {
        CHECK(read_plainly(self, message));
        CHECK_EQUAL(self->checked, self->received);
        self->marked += (message->kind & PYC_AM_MARKED) != 0;
    }
}

/* If `is_full`, the receive queue of requests is at its limit. */
static void make_progress(pyc_am *am, bool is_full) {
    uint64_t ballast = is_full ? PYC_AM_REQUESTS_MAX_BYTES : 0;
    pyc_worker_lock(&am->worker);
    am->queues[PYC_AM_REQUESTS].bytes += ballast;
    pyc_worker_step(&am->worker);
    am->queues[PYC_AM_REQUESTS].bytes -= ballast;
    pyc_worker_unlock(&am->worker);
}

static void empty_queues(pyc_am *am, scripted_link *links) {
    for (pyc_am_queue queue = 0; queue < PYC_AM_QUEUE_COUNT; queue++) {
        while (!pyc_list_is_empty(&am->queues[queue].messages)) {
            pyc_am_message *message;
            CHECK_OK(pyc_am_take(am, queue, 0, &message));
            CHECK(message->queue == queue && message->peer > 0 && message->peer < RANKS);
            check_message(&links[message->peer], message);
            pyc_am_message_free(message);
        }
        CHECK_EQUAL(am->queues[queue].bytes, 0);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const pyc_link_methods methods = {.receive = receive, .close = note_close};
    static uint8_t wires[RANKS][WIRE_BYTES];
    scripted_link links[RANKS];
    script input = {data, size};
    pyc_group *group = offline_group_create(0, RANKS, NULL);
    pyc_am *am;
    CHECK_OK(pyc_am_create(group->team.context, true, &am));
    for (int32_t peer = 1; peer < RANKS; peer++) {
        scripted_link *self = &links[peer];
        *self = (scripted_link){.link.methods = &methods, .input = &input, .wire = wires[peer]};
        for (int messages = take_byte(&input) % (MOST_MESSAGES + 1); messages; messages--)
            forge_message(self);
        offline_connect(&am->worker, peer, &self->link);
    }

    while (!links[1].is_lost || !links[2].is_lost) {
        uint8_t action = take_byte(&input);
        make_progress(am, action % 4 == 3);
        if (action == UINT8_MAX - 1) /* shuts down with messages half read or not taken */
            break;
        empty_queues(am, links);
    }
    pyc_am_free(am);
    CHECK(links[1].is_closed && links[2].is_closed);
    offline_group_free(group);
    return 0;
}
