/* The root's side of the bootstrap. Its thread owns all of this, and frees it when it ends. */
#include "base/clock.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "base/thread.h"
#include "transport/handshake.h"
#include "wireup/bootstrap.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_LISTENERS = 1 + PYC_MOST_ADDRESSES, MOST_PENDING = 256, MOST_RANKS_NAMED = 16 };

typedef struct {
    int fd;
    int64_t accepted_ns;
    bool is_proven;
    size_t received; /* of its request, and once that is proven, of its message */
    pyc_handshake handshake;
    pyc_bootstrap_message message;
} client;

typedef struct {
    uint8_t key[PYC_KEY_BYTES];
    int listeners[MOST_LISTENERS];
    /* Those that have not said which rank they are. */
    client pending[MOST_PENDING];
    int pending_limit;
    client *ranks; /* from the first message on, which gives the size */
    int32_t size, first_rank;
    struct pollfd *events; /* for the listeners, the pending and the ranks, in that order */
    int64_t deadline_ns;   /* the earliest of the ranks' */
} root;

static bool has_message(const client *each) {
    return each->is_proven && each->received == sizeof each->message;
}

static bool send_at_once(int fd, const void *data, size_t bytes) {
    return send(fd, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}

/* A vacant place, or that of the oldest without proof: only until its proof does a rank that is
 * dropped dial again. NULL if there is neither. */
static client *place_for_client(root *self) {
    client *oldest = NULL;
    for (client *each = self->pending; each < self->pending + self->pending_limit; each++) {
        if (each->fd < 0)
            return each;
        if (!each->is_proven && (!oldest || each->accepted_ns < oldest->accepted_ns))
            oldest = each;
    }
    return oldest;
}

static pyc_status accept_client(root *self, int listener) {
    int fd = pyc_socket_accept(listener);
    if (fd < 0)
        return pyc_socket_is_shortage(errno)
                   ? pyc_fail_errno("accept a rank in the process that made the unique id")
                   : PYC_OK;
    client *each = place_for_client(self);
    if (!each) {
        pyc_descriptor_close(&fd);
        return PYC_OK;
    }
    pyc_descriptor_close(&each->fd);
    *each = (client){.fd = fd, .accepted_ns = pyc_now_ns()};
    pyc_handshake_greet(&each->handshake);
    if (!send_at_once(fd, &each->handshake.greeting, sizeof each->handshake.greeting))
        pyc_descriptor_close(&each->fd);
    return PYC_OK;
}

/* False if it has left, has not proved the key, or has sent what nobody asked for. */
static bool read_from(const root *self, client *each) {
    pyc_handshake *handshake = &each->handshake;
    char *target = each->is_proven ? (char *)&each->message : (char *)&handshake->request;
    size_t bytes = each->is_proven ? sizeof each->message : sizeof handshake->request;
    if (each->received == bytes)
        return false;
    ssize_t count = recv(each->fd, target + each->received, bytes - each->received, 0);
    if (count <= 0)
        return pyc_socket_would_block(count);
    if ((each->received += (size_t)count) < bytes || each->is_proven)
        return true;
    each->received = 0;
    each->is_proven = pyc_handshake_request_is_proven(handshake, self->key);
    pyc_handshake_answer(handshake, self->key, each->is_proven ? PYC_ACCEPTED : PYC_DENIED);
    return send_at_once(each->fd, &handshake->verdict, sizeof handshake->verdict) &&
           each->is_proven;
}

static pyc_status blame(int32_t rank, pyc_status status) {
    pyc_error error = *pyc_last_error();
    pyc_error_blame(&error, rank);
    pyc_fail_with(&error);
    return status;
}

static pyc_status fail_as_lost(int32_t rank) {
    return blame(rank, pyc_fail(PYC_ERROR_PEER_LOST,
                                "rank %d has left during start-up. See its own error.", rank));
}

static pyc_status admit(root *self, client *each) {
    int32_t rank = each->message.rank, size = each->message.size;
    if (rank < 0 || rank >= size || size > PYC_BOOTSTRAP_MOST_RANKS)
        return pyc_fail(PYC_ERROR_VALUE, "a process says that it is rank %d of %d", rank, size);
    if (!self->ranks) {
        if (!(self->ranks = calloc((size_t)size, sizeof *self->ranks)))
            return pyc_fail_errno("allocate the table of ranks");
        for (int32_t i = 0; i < size; i++)
            self->ranks[i].fd = -1;
        self->size = size;
        self->first_rank = rank;
    }
    if (size != self->size)
        return blame(rank, pyc_fail(PYC_ERROR_MISMATCH,
                                    "rank %d gives the group's size as %d, and rank %d as %d",
                                    self->first_rank, self->size, rank, size));
    if (self->ranks[rank].fd >= 0)
        return blame(rank, pyc_fail(PYC_ERROR_MISMATCH,
                                    "two processes say that they are rank %d. Give each its own "
                                    "number, from 0 to %d.",
                                    rank, size - 1));
    int64_t left_ns = pyc_bounded_ns(PYC_MAX(each->message.left_ns, 0));
    self->deadline_ns = PYC_MIN(self->deadline_ns, pyc_now_ns() + left_ns);
    self->ranks[rank] = *each;
    each->fd = -1;
    return PYC_OK;
}

static int32_t count_missing(const root *self) {
    int32_t count = 0;
    for (int32_t rank = 0; rank < self->size; rank++)
        count += !has_message(&self->ranks[rank]);
    return count;
}

static pyc_status fail_as_late(const root *self) {
    int32_t count = count_missing(self);
    pyc_error error = {.status = PYC_ERROR_TIMEOUT};
    pyc_error_append(&error, "timed out at start-up, waiting for rank%s", count > 1 ? "s" : "");
    for (int32_t rank = 0; rank < self->size; rank++) {
        if (has_message(&self->ranks[rank]))
            continue;
        if (error.rank_count < MOST_RANKS_NAMED)
            pyc_error_append(&error, "%s %d", error.rank_count ? "," : "", rank);
        pyc_error_blame(&error, rank);
    }
    if (count > MOST_RANKS_NAMED)
        pyc_error_append(&error, " and %d more", count - MOST_RANKS_NAMED);
    pyc_error_append(&error,
                     ". Each of the %d ranks must call pyc_group_create_from_id with this id.",
                     self->size);
    return pyc_fail_with(&error);
}

/* Sleeps until something happens, and sees to it. */
static pyc_status serve_events(root *self) {
    int32_t size = self->size;
    size_t count = (size_t)(MOST_LISTENERS + self->pending_limit + size);
    struct pollfd *listeners = realloc(self->events, count * sizeof *listeners);
    if (!listeners)
        return pyc_fail_errno("allocate the table of ranks");
    self->events = listeners;
    struct pollfd *pending = listeners + MOST_LISTENERS, *ranks = pending + self->pending_limit;
    for (int i = 0; i < MOST_LISTENERS; i++)
        listeners[i] = (struct pollfd){.fd = self->listeners[i], .events = POLLIN};
    for (int i = 0; i < self->pending_limit; i++)
        pending[i] = (struct pollfd){.fd = self->pending[i].fd, .events = POLLIN};
    for (int32_t rank = 0; rank < size; rank++)
        ranks[rank] = (struct pollfd){.fd = self->ranks[rank].fd, .events = POLLIN};

    int64_t left_ns = self->deadline_ns - pyc_now_ns();
    if (left_ns <= 0)
        return fail_as_late(self);
    struct timespec limit = pyc_timespec(left_ns);
    if (ppoll(listeners, count, &limit, NULL) < 0 && errno != EINTR) {
        errno = errno == EINVAL ? EMFILE : errno; /* more entries than the limit on descriptors */
        return pyc_fail_errno("wait for the ranks in the process that made the unique id");
    }

    for (int32_t rank = 0; rank < size; rank++) {
        if (ranks[rank].revents && !read_from(self, &self->ranks[rank]))
            return fail_as_lost(rank);
    }
    for (int i = 0; i < self->pending_limit; i++) {
        client *each = &self->pending[i];
        if (pending[i].revents && !read_from(self, each))
            pyc_descriptor_close(&each->fd);
        if (each->fd >= 0 && has_message(each))
            PYC_TRY(admit(self, each));
    }
    for (int i = 0; i < MOST_LISTENERS; i++) {
        if (listeners[i].revents)
            PYC_TRY(accept_client(self, self->listeners[i]));
    }
    return PYC_OK;
}

static pyc_status send_records(root *self) {
    size_t bytes = PYC_MIN(self->ranks[0].message.bytes, PYC_BOOTSTRAP_RECORD_BYTES);
    size_t total = sizeof(pyc_error) + bytes * (size_t)self->size;
    char *reply = calloc(1, total); /* which starts with PYC_OK */
    if (!reply)
        return pyc_fail_errno("allocate the table of ranks");
    for (int32_t rank = 0; rank < self->size; rank++) {
        memcpy(reply + sizeof(pyc_error) + bytes * (size_t)rank, self->ranks[rank].message.record,
               bytes);
        self->ranks[rank].received = 0;
    }
    /* The others get theirs all the same, and then hear of the loss in the next round. */
    pyc_status status = PYC_OK;
    for (int32_t rank = 0; rank < self->size; rank++) {
        pyc_bootstrap_socket socket = {.fd = self->ranks[rank].fd,
                                       .deadline_ns = self->deadline_ns};
        if (pyc_bootstrap_send(&socket, reply, total) != PYC_OK) {
            pyc_descriptor_close(&self->ranks[rank].fd);
            status = status == PYC_OK ? fail_as_lost(rank) : status;
        }
    }
    free(reply);
    return status;
}

static void stop_listening(root *self) {
    for (int i = 0; i < MOST_LISTENERS; i++)
        pyc_descriptor_close(&self->listeners[i]);
}

static pyc_status serve(root *self) {
    for (bool is_last = false; !is_last;) {
        while (!self->ranks || count_missing(self))
            PYC_TRY(serve_events(self));
        /* Before any rank goes on, since it may need the port. */
        stop_listening(self);
        is_last = self->ranks[0].message.is_last;
        PYC_TRY(send_records(self));
    }
    return PYC_OK;
}

static void dismiss(client *each, const pyc_error *failure) {
    if (failure && each->fd >= 0 && each->is_proven)
        send_at_once(each->fd, failure, sizeof *failure);
    pyc_descriptor_close(&each->fd);
}

static void destroy(root *self, const pyc_error *failure) {
    stop_listening(self);
    for (int i = 0; i < self->pending_limit; i++)
        dismiss(&self->pending[i], failure);
    /* Rank 0 last: this is most often its process, which may exit as soon as it hears. */
    for (int32_t rank = self->size; rank-- > 0;)
        dismiss(&self->ranks[rank], failure);
    free(self->ranks);
    free(self->events);
    free(self);
}

static void *run(void *self) {
    destroy(self, serve(self) == PYC_OK ? NULL : pyc_last_error());
    return NULL;
}

static pyc_status listen_for_other_hosts(root *self, pyc_root_address *address) {
    uint16_t first_port = 0, last_port = 0;
    PYC_TRY(pyc_setting_ports("PYC10D_PORT_RANGE", &first_port, &last_port));
    pyc_ip_list own = {.count = 1};
    PYC_TRY(pyc_address_chosen_by_user(&own.ips[0]));
    if (!own.ips[0].text[0])
        PYC_TRY(pyc_addresses_of_this_host(&own));
    /* One of several may be of no use, such as an IPv6 address that is still tentative. */
    pyc_status status = PYC_OK;
    pyc_ip_list *open = &address->addresses;
    for (int i = 0; i < own.count; i++) {
        int *listener = &self->listeners[1 + i];
        status = pyc_listen_in_range(own.ips[i].text, first_port, last_port, listener);
        if (status == PYC_OK) {
            address->ports[open->count] = pyc_socket_port(*listener);
            open->ips[open->count++] = own.ips[i];
        }
    }
    return open->count ? PYC_OK : status;
}

static pyc_status start(root *self, pyc_reach reach, pyc_root_address *address) {
    pyc_address local = pyc_root_unix_address(address);
    if ((self->listeners[0] = pyc_socket_listen(&local)) < 0)
        return pyc_fail_errno("listen on a Unix socket");
    if (reach == PYC_REACH_ANY_HOST)
        PYC_TRY(listen_for_other_hosts(self, address));
    pthread_t thread;
    PYC_TRY(pyc_thread_start("pyc10d-root", run, self, &thread));
    pthread_detach(thread);
    return PYC_OK;
}

pyc_status pyc_bootstrap_root_start(pyc_reach reach, pyc_root_address *address) {
    root *self = calloc(1, sizeof *self);
    if (!self)
        return pyc_fail_errno("allocate a unique id's root");
    *address = (pyc_root_address){0};
    pyc_random_bytes(address->key, sizeof address->key);
    memcpy(self->key, address->key, sizeof self->key);
    self->deadline_ns = pyc_now_ns() + PYC_FOREVER_NS;
    self->pending_limit = PYC_MIN(MOST_PENDING, pyc_descriptor_limit() / 16 + 1);
    for (int i = 0; i < MOST_LISTENERS; i++)
        self->listeners[i] = -1;
    for (int i = 0; i < self->pending_limit; i++)
        self->pending[i].fd = -1;
    pyc_status status = start(self, reach, address);
    if (status != PYC_OK)
        destroy(self, NULL);
    return status;
}
