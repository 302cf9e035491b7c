/* A courier reads damaged parcels from two peers, in any pieces. What it delivers must be what a
 * plain reading of the same bytes gives, and then one notice that the peer is lost. */
#include "am/am.h"
#include "fuzz.h"

#include <errno.h>

enum { RANKS = 3, MOST_PARCELS = 7, MOST_PARTS = 3, WIRE_BYTES = 128 * 1024 };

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

static void forge_parcel(scripted_link *self) {
    script *input = self->input;
    size_t start = self->written;
    uint8_t choice = take_byte(input);
    pyc_parcel_head head = {.tray = choice % PYC_AM_QUEUE_COUNT,
                            .kind = PYC_AM_FIRST_KIND + choice / 2 % 4,
                            .id = start,
                            .part_count = choice / 8 % (MOST_PARTS + 1)};
    memcpy(extend(self, sizeof head), &head, sizeof head);
    for (uint64_t i = 0; i < head.part_count; i++) {
        uint64_t bytes = LENGTHS[take_byte(input) % LENGTH(LENGTHS)];
        memcpy(i ? extend(self, sizeof bytes)
                 : self->wire + start + offsetof(pyc_parcel_head, next_bytes),
               &bytes, sizeof bytes);
        uint8_t *part = extend(self, bytes);
        memset(part, choice, bytes);
        for (uint64_t place = 0; place < bytes; place += 1 + place / 2)
            part[place] = (uint8_t)(place + i);
    }
    if (choice >= 128)
        damage(input, self->wire + start, choice & 64 ? sizeof head : self->written - start);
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

/* Whether a whole and valid parcel comes next. It must then equal `parcel`, if there is one. */
static bool read_plainly(scripted_link *self, const pyc_am_message *parcel) {
    pyc_parcel_head head;
    if (!copy_next(self, &head, sizeof head) || head.tray >= PYC_AM_QUEUE_COUNT ||
        head.kind < PYC_AM_FIRST_KIND || head.part_count > PYC_MAX_PARCEL_PARTS)
        return false;
    bool has_parts = !(head.kind & PYC_AM_TOO_LARGE);
    bool keeps_last = head.kind & PYC_AM_KEEP_LAST && head.part_count;
    if (parcel) {
        CHECK(parcel->tray == head.tray && parcel->kind == head.kind && parcel->id == head.id);
        CHECK_EQUAL(parcel->part_count, has_parts ? head.part_count : keeps_last);
    }
    for (uint64_t i = 0, bytes = head.next_bytes; i < head.part_count; i++) {
        const uint8_t *part;
        if ((i && !copy_next(self, &bytes, sizeof bytes)) || !(part = pass(self, bytes)))
            return false;
        if (parcel && has_parts)
            CHECK(parcel->parts[i].count == bytes && !memcmp(parcel->parts[i].data, part, bytes));
    }
    return true;
}

static void check_parcel(scripted_link *self, const pyc_am_message *parcel) {
    CHECK(!self->is_lost);
    self->is_lost = parcel->kind == PYC_AM_LOST;
    if (self->is_lost) {
        CHECK(self->is_closed && parcel->tray == PYC_AM_REPLIES);
        CHECK_EQUAL(parcel->id, self->marked);
        CHECK(!read_plainly(self, NULL));
    } else {
        CHECK(read_plainly(self, parcel));
        CHECK_EQUAL(self->checked, self->received);
        self->marked += (parcel->kind & PYC_AM_MARKED) != 0;
    }
}

/* If `is_full`, the courier finds its tray of requests at the limit. */
static void pump(pyc_am *courier, bool is_full) {
    uint64_t ballast = is_full ? PYC_REQUESTS_MAX_BYTES : 0;
    bool is_midway = false;
    pthread_mutex_lock(&courier->lock);
    courier->trays[PYC_AM_REQUESTS].bytes += ballast;
    pyc_am_pump(courier, &is_midway);
    courier->trays[PYC_AM_REQUESTS].bytes -= ballast;
    pthread_mutex_unlock(&courier->lock);
}

static void empty_trays(pyc_am *courier, scripted_link *links) {
    for (pyc_am_queue tray = 0; tray < PYC_AM_QUEUE_COUNT; tray++) {
        while (courier->trays[tray].first) {
            pyc_am_message *parcel;
            CHECK_OK(pyc_am_take(courier, tray, 0, &parcel));
            CHECK(parcel->tray == tray && parcel->peer > 0 && parcel->peer < RANKS);
            check_parcel(&links[parcel->peer], parcel);
            pyc_am_message_free(parcel);
        }
        CHECK_EQUAL(courier->trays[tray].bytes, 0);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const pyc_link_methods methods = {.receive = receive, .close = note_close};
    static uint8_t wires[RANKS][WIRE_BYTES];
    scripted_link links[RANKS];
    script input = {data, size};
    pyc_group *group = offline_group_create(0, RANKS, NULL);
    pyc_am *courier;
    CHECK_OK(pyc_am_create(group->node, false, &courier));
    for (int32_t peer = 1; peer < RANKS; peer++) {
        scripted_link *self = &links[peer];
        *self = (scripted_link){.link.methods = &methods, .input = &input, .wire = wires[peer]};
        for (int parcels = take_byte(&input) % (MOST_PARCELS + 1); parcels; parcels--)
            forge_parcel(self);
        courier->routes[peer] = (pyc_am_route){.link = &self->link, .is_wanted = true};
        courier->wanted[courier->wanted_count++] = peer;
    }

    while (!links[1].is_lost || !links[2].is_lost) {
        uint8_t action = take_byte(&input);
        pump(courier, action % 4 == 3);
        if (action == UINT8_MAX - 1) /* shuts down with parcels half read or not taken */
            break;
        empty_trays(courier, links);
    }
    pyc_am_free(courier);
    CHECK(links[1].is_closed && links[2].is_closed);
    offline_group_free(group);
    return 0;
}
