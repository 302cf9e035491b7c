/* The contract of transport/link.h, for the link that the argument names. */
#include "base/descriptor.h"
#include "base/memory.h"
#include "check.h"
#include "noise.h"
#include "transport/handshake.h"
#include "transport/link.h"
#include "transport/socket.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>

enum {
    RING_BYTES = 4096,
    SOCKET_BUFFER_BYTES = 64 * 1024,
    LARGEST_TRANSFER_BYTES = 3 * RING_BYTES,
    /* Only a lost wake-up waits this long. */
    PATIENCE_MS = 30000,
};

/* Byte i of each direction is noise(seed + i), so any loss, repeat or swap shows. */
typedef struct {
    pyc_link *link;
    uint64_t sent, received, send_seed, receive_seed;
} end;

static bool is_shm, is_striped;

static bool polls_ready(struct pollfd event, int timeout_ms) {
    return poll(&event, 1, timeout_ms) == 1;
}

static void connect_sockets(int *fds) {
    uint64_t node_id;
    pyc_random_bytes(&node_id, sizeof node_id);
    pyc_address address = pyc_unix_address(node_id);
    CHECK(is_shm || pyc_tcp_address("127.0.0.1", 0, &address));
    int listener = pyc_socket_listen(&address);
    CHECK(listener >= 0);
    CHECK(is_shm || pyc_tcp_address("127.0.0.1", pyc_socket_port(listener), &address));
    int dialled = pyc_socket_dial(&address);
    CHECK(polls_ready((struct pollfd){.fd = listener, .events = POLLIN}, PATIENCE_MS));
    fds[0] = dialled;
    fds[1] = pyc_socket_accept(listener);
    pyc_descriptor_close(&listener);
    int bytes = SOCKET_BUFFER_BYTES; /* or the kernel grows it to megabytes */
    for (int side = 0; side < 2; side++)
        CHECK(setsockopt(fds[side], SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes) == 0);
}

static void add_stream(end *near, end *far, int stream) {
    int fds[2];
    connect_sockets(fds);
    CHECK(pyc_striped_link_add(near->link, stream, fds[0]));
    CHECK(pyc_striped_link_add(far->link, stream, fds[1]));
    near->link->is_disarmed = far->link->is_disarmed = false;
}

static void connect_ends(end *near, end *far) {
    int fds[2], memory_fds[2] = {-1, -1};
    connect_sockets(fds);
    if (is_shm) {
        memory_fds[0] = pyc_shared_memory_create_unreserved(0);
        memory_fds[1] = PYC_OPEN(fcntl(memory_fds[0], F_DUPFD_CLOEXEC, 0));
    }
    *near = (end){.send_seed = UINT64_C(1) << 40};
    *far = (end){.receive_seed = near->send_seed};
    for (int side = 0; side < 2; side++) {
        pyc_link **link = side ? &far->link : &near->link;
        *link = is_shm       ? pyc_shm_link_open(fds[side], memory_fds[side], RING_BYTES, side)
                : is_striped ? pyc_striped_link_open(fds[side], (pyc_stream_source){0})
                             : pyc_tcp_link_open(fds[side]);
        CHECK(*link);
    }
    for (int stream = 1; is_striped && stream < PYC_MOST_STREAMS; stream *= 3)
        add_stream(near, far, stream);
}

static void close_end(end *self) {
    if (self->link)
        self->link->methods->close(self->link);
    self->link = NULL;
}

/* Out of order in memory, so that a link which took the parts for one run would be caught. */
static void cut_in_two(uint8_t *buffer, size_t bytes, uint64_t seed, struct iovec *parts) {
    size_t first_bytes = noise(seed) % (bytes + 1);
    parts[0] = (struct iovec){buffer + bytes - first_bytes, first_bytes};
    parts[1] = (struct iovec){buffer, bytes - first_bytes};
}

static ssize_t try_send(end *self, size_t bytes) {
    uint8_t buffer[LARGEST_TRANSFER_BYTES];
    struct iovec parts[2];
    uint64_t seed = self->send_seed + self->sent;
    cut_in_two(buffer, bytes, seed, parts);
    fill_with_noise(parts[0].iov_base, parts[0].iov_len, seed);
    fill_with_noise(parts[1].iov_base, parts[1].iov_len, seed + parts[0].iov_len);
    ssize_t moved = self->link->methods->send(self->link, parts, 2);
    CHECK(moved >= PYC_LINK_CLOSED && moved <= (ssize_t)bytes);
    self->sent += moved > 0 ? (size_t)moved : 0;
    return moved;
}

static ssize_t try_receive(end *self, size_t bytes) {
    enum { UNTOUCHED = 0xa5 };
    uint8_t buffer[LARGEST_TRANSFER_BYTES + 1];
    struct iovec parts[2];
    uint64_t seed = self->receive_seed + self->received;
    memset(buffer, UNTOUCHED, bytes + 1);
    cut_in_two(buffer, bytes, ~seed, parts);
    ssize_t moved = self->link->methods->receive(self->link, parts, 2);
    CHECK(moved >= PYC_LINK_CLOSED && moved <= (ssize_t)bytes);
    ssize_t position = 0;
    for (const struct iovec *part = parts; part < parts + 2; part++) {
        for (size_t i = 0; i < part->iov_len; i++, position++)
            CHECK_EQUAL(((uint8_t *)part->iov_base)[i],
                        position < moved ? (uint8_t)noise(seed + (size_t)position) : UNTOUCHED);
    }
    CHECK_EQUAL(buffer[bytes], UNTOUCHED);
    self->received += moved > 0 ? (size_t)moved : 0;
    return moved;
}

static bool arm(end *self, short wanted, struct pollfd *event) {
    return self->link->methods->arm(self->link, wanted, event);
}

static void await(end *self, short wanted) {
    struct pollfd events[] = {{.fd = -1}, {.fd = -1}};
    bool is_split = self->link->arms_each_direction && wanted == (POLLIN | POLLOUT);
    if (is_split ? arm(self, POLLIN, &events[0]) && arm(self, POLLOUT, &events[1])
                 : arm(self, wanted, &events[0]))
        CHECK(poll(events, 2, PATIENCE_MS) > 0);
}

static size_t some_of(uint64_t left_bytes) {
    size_t bytes = 1 + noise(left_bytes) % (noise(~left_bytes) % 2 ? 100 : LARGEST_TRANSFER_BYTES);
    return bytes < left_bytes ? bytes : left_bytes;
}

/* Sleeps whenever nothing moves. */
static void transfer_until(end *self, uint64_t sent, uint64_t received) {
    while (self->sent < sent || self->received < received) {
        short wanted = (self->sent < sent ? POLLOUT : 0) | (self->received < received ? POLLIN : 0);
        ssize_t out = wanted & POLLOUT ? try_send(self, some_of(sent - self->sent)) : 0;
        ssize_t in = wanted & POLLIN ? try_receive(self, some_of(received - self->received)) : 0;
        CHECK(out >= 0 && in >= 0);
        if (out == 0 && in == 0)
            await(self, wanted);
    }
}

static void deliver(end *from, end *to, size_t bytes) {
    transfer_until(from, from->sent + bytes, 0);
    transfer_until(to, 0, from->sent);
}

static void fill_link(end *self) {
    ssize_t moved;
    while ((moved = try_send(self, LARGEST_TRANSFER_BYTES)) > 0) {
    }
    CHECK_EQUAL(moved, 0);
    CHECK(self->sent > 0);
}

/* Returns what a sender that has run out of room would sleep on. */
static struct pollfd fill_and_arm(end *self) {
    struct pollfd event;
    do
        fill_link(self);
    while (!arm(self, POLLOUT, &event) || polls_ready(event, 0));
    return event;
}

static void receive_until_closed(end *self) {
    for (ssize_t moved; (moved = try_receive(self, RING_BYTES)) != PYC_LINK_CLOSED;) {
        if (moved == 0)
            await(self, POLLIN);
    }
    CHECK_EQUAL(try_receive(self, 1), PYC_LINK_CLOSED);
}

/* ---- The contract ---- */

static void idle_link_has_nothing_to_receive(end *near, end *far) {
    CHECK_EQUAL(try_receive(far, 10), 0);
    deliver(near, far, 10);
    CHECK_EQUAL(try_receive(far, 10), 0);
    CHECK_EQUAL(try_receive(near, 10), 0);
}

static void receive_takes_what_there_is_and_no_more_than_asked(end *near, end *far) {
    CHECK_EQUAL(try_send(near, 100), 100);
    await(far, POLLIN);
    CHECK_EQUAL(try_receive(far, 1), 1);
    CHECK_EQUAL(try_receive(far, 29), 29);
    CHECK_EQUAL(try_receive(far, 500), 70);
}

/* An odd length straddles the end of the ring at a new place each time round. */
static void stream_wraps_round(end *near, end *far) {
    while (near->sent < 100 * RING_BYTES)
        deliver(near, far, 997);
    CHECK_EQUAL(try_receive(far, 1), 0);
}

/* On shared memory, the two rings then swap pieces at every state of filling. */
static void directions_take_turns_at_random(end *near, end *far) {
    for (uint64_t turn = 0; turn < 20000; turn++) {
        end *self = noise(turn) % 2 ? near : far;
        CHECK((noise(~turn) % 2 ? try_send : try_receive)(self, some_of(~turn << 16)) >= 0);
    }
    transfer_until(near, 0, far->sent);
    transfer_until(far, 0, near->sent);
}

static void full_link_leaves_the_other_direction_free(end *near, end *far) {
    fill_link(near);
    deliver(far, near, 100);
    transfer_until(far, 0, near->sent);
    deliver(near, far, 100);
}

static void data_sent_before_a_close_arrives(end *near, end *far) {
    fill_link(near);
    close_end(near);
    receive_until_closed(far);
    CHECK_EQUAL(far->received, near->sent);
}

static void data_sent_before_a_close_arrives_on_a_used_link(end *near, end *far) {
    deliver(far, near, 10);
    deliver(near, far, 10);
    /* An armed peer is sent a wake-up, which may lie unread when it closes. */
    struct pollfd event;
    CHECK(arm(near, POLLIN, &event));
    deliver(far, near, 10);
    data_sent_before_a_close_arrives(near, far);
}

static void sending_to_a_closed_peer_ends(end *near, end *far) {
    close_end(far);
    for (ssize_t moved; (moved = try_send(near, RING_BYTES)) != PYC_LINK_CLOSED;) {
        if (moved == 0)
            await(near, POLLOUT);
    }
    CHECK_EQUAL(try_send(near, 1), PYC_LINK_CLOSED);
}

static void data_wakes_a_receiver(end *near, end *far) {
    for (int round = 0; round < 3; round++) {
        struct pollfd event;
        CHECK(arm(far, POLLIN, &event));
        CHECK(!polls_ready(event, 0));
        CHECK_EQUAL(try_send(near, 5), 5);
        CHECK(polls_ready(event, PATIENCE_MS));
        CHECK_EQUAL(try_receive(far, 10), 5);
    }
}

static void room_wakes_a_sender(end *near, end *far) {
    struct pollfd event = fill_and_arm(near);
    transfer_until(far, 0, near->sent);
    CHECK(polls_ready(event, PATIENCE_MS));
    CHECK(try_send(near, 1) == 1);
}

/* In these two, the thread that armed the link has not run yet when another one uses it. */
static void another_threads_receive_strands_no_receiver(end *near, end *far) {
    for (int round = 0; round < 3; round++) {
        struct pollfd event;
        CHECK(arm(far, POLLIN, &event));
        CHECK_EQUAL(try_send(near, 5), 5);
        CHECK(polls_ready(event, PATIENCE_MS));
        CHECK_EQUAL(try_receive(far, 5), 5);
        CHECK_EQUAL(try_send(near, 5), 5);
        CHECK(pyc_link_needs_rearming(far->link) || polls_ready(event, PATIENCE_MS));
        CHECK(!pyc_link_needs_rearming(far->link));
        transfer_until(far, 0, near->sent);
    }
}

static void another_threads_receive_strands_no_sender(end *near, end *far) {
    struct pollfd event = fill_and_arm(near);
    transfer_until(far, 0, near->sent);
    CHECK_EQUAL(try_receive(near, 1), 0);
    CHECK(pyc_link_needs_rearming(near->link) || polls_ready(event, PATIENCE_MS));
}

static void close_wakes_a_receiver(end *near, end *far) {
    struct pollfd event;
    CHECK(arm(far, POLLIN, &event));
    close_end(near);
    CHECK(polls_ready(event, PATIENCE_MS));
    receive_until_closed(far);
    CHECK_EQUAL(far->received, 0);
}

static void close_wakes_a_sender(end *near, end *far) {
    struct pollfd event = fill_and_arm(near);
    close_end(far);
    CHECK(polls_ready(event, PATIENCE_MS));
    sending_to_a_closed_peer_ends(near, far);
}

static void *exchange(void *self) {
    enum { TOTAL_BYTES = 2 << 20 };
    transfer_until(self, TOTAL_BYTES, TOTAL_BYTES);
    return NULL;
}

static void two_threads_lose_no_byte_and_no_wake_up(end *near, end *far) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, exchange, far) == 0);
    exchange(near);
    CHECK(pthread_join(thread, NULL) == 0);
}

static void receiver_waits_for_a_stream_that_only_the_sender_has_yet(end *near, end *far) {
    int fds[2];
    connect_sockets(fds);
    CHECK(pyc_striped_link_add(near->link, 2, fds[0]));
    struct pollfd event;
    do
        deliver(near, far, 1024); /* which divides a stripe */
    while (arm(far, POLLIN, &event) && event.fd >= 0);
    CHECK_EQUAL(try_send(near, 100), 100);
    CHECK_EQUAL(try_receive(far, 100), 0);
    CHECK(pyc_striped_link_add(far->link, 2, fds[1]));
    transfer_until(far, 0, near->sent);
}

static void run(const char *name, void (*test)(end *near, end *far)) {
    end near, far;
    NAME_CASE("%s", name);
    connect_ends(&near, &far);
    test(&near, &far);
    close_end(&near);
    close_end(&far);
}
#define RUN(test) run(#test, test)

int main(int argument_count, char **arguments) {
    CHECK_EQUAL(argument_count, 2);
    is_shm = strcmp(arguments[1], "shm") == 0;
    is_striped = strcmp(arguments[1], "striped") == 0;
    CHECK(is_shm || is_striped || strcmp(arguments[1], "tcp") == 0);
    if (is_striped)
        RUN(receiver_waits_for_a_stream_that_only_the_sender_has_yet);
    RUN(idle_link_has_nothing_to_receive);
    RUN(receive_takes_what_there_is_and_no_more_than_asked);
    RUN(stream_wraps_round);
    RUN(directions_take_turns_at_random);
    RUN(full_link_leaves_the_other_direction_free);
    RUN(data_sent_before_a_close_arrives);
    RUN(data_sent_before_a_close_arrives_on_a_used_link);
    RUN(sending_to_a_closed_peer_ends);
    RUN(data_wakes_a_receiver);
    RUN(room_wakes_a_sender);
    RUN(another_threads_receive_strands_no_receiver);
    RUN(another_threads_receive_strands_no_sender);
    RUN(close_wakes_a_receiver);
    RUN(close_wakes_a_sender);
    RUN(two_threads_lose_no_byte_and_no_wake_up);
}
