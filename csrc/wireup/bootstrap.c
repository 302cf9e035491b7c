/* A rank's side of the bootstrap. */
#include "wireup/bootstrap.h"

#include "base/descriptor.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/wait.h"
#include "transport/handshake.h"

#include <errno.h>
#include <poll.h>
#include <string.h>

/* An address that drops packets must not hold up the next. This doubles with each pass. */
#define FIRST_ATTEMPT_NS PYC_SECOND
/* At the deadline the root says who is missing, which is worth a wait. */
#define GRACE_NS (2 * PYC_SECOND)

/* For at most a tick. With no events, it only pauses. */
static pyc_status await(const pyc_bootstrap_socket *socket, short events) {
    int64_t left_ns = socket->deadline_ns - pyc_now_ns();
    if (left_ns <= 0) {
        errno = ETIMEDOUT;
        return PYC_ERROR_TIMEOUT;
    }
    struct timespec limit = pyc_timespec(PYC_MIN(left_ns, PYC_TICK_NS));
    ppoll(&(struct pollfd){.fd = socket->fd, .events = events}, events != 0, &limit, NULL);
    return socket->is_interrupted && socket->is_interrupted() ? PYC_ERROR_INTERRUPTED : PYC_OK;
}

static pyc_status move(const pyc_bootstrap_socket *socket, char *data, size_t bytes, short event) {
    while (bytes) {
        errno = 0;
        ssize_t moved = event == POLLOUT ? send(socket->fd, data, bytes, MSG_NOSIGNAL)
                                         : recv(socket->fd, data, bytes, 0);
        if (moved > 0) {
            data += moved;
            bytes -= (size_t)moved;
        } else if (pyc_socket_would_block(moved)) {
            PYC_TRY(await(socket, event));
        } else {
            return PYC_ERROR_NETWORK;
        }
    }
    return PYC_OK;
}

pyc_status pyc_bootstrap_send(const pyc_bootstrap_socket *socket, const void *data, size_t bytes) {
    return move(socket, (char *)data, bytes, POLLOUT);
}

pyc_status pyc_bootstrap_receive(const pyc_bootstrap_socket *socket, void *data, size_t bytes) {
    return move(socket, data, bytes, POLLIN);
}

static pyc_status fail_as_interrupted(void) {
    return pyc_fail(PYC_ERROR_INTERRUPTED, "the call was interrupted");
}

static pyc_status authenticate(const pyc_bootstrap_socket *socket, const uint8_t *key) {
    pyc_handshake handshake;
    PYC_TRY(pyc_bootstrap_receive(socket, &handshake.greeting, sizeof handshake.greeting));
    if (pyc_handshake_greeting_is_ours(&handshake)) {
        pyc_handshake_request(&handshake, key, (pyc_purpose){0});
        PYC_TRY(pyc_bootstrap_send(socket, &handshake.request, sizeof handshake.request));
        PYC_TRY(pyc_bootstrap_receive(socket, &handshake.verdict, sizeof handshake.verdict));
        if (pyc_handshake_proven_answer(&handshake, key) == PYC_ACCEPTED)
            return PYC_OK;
    }
    errno = EKEYREJECTED;
    return PYC_ERROR_NETWORK;
}

/* The root listened before its id existed, so a refusal is final. A busy one drops connections. */
static bool may_pass(int error_number) {
    return error_number == 0 || error_number == ETIMEDOUT || error_number == EAGAIN ||
           error_number == ECONNRESET || error_number == EPIPE;
}

/* Tries the Unix socket and then each address. Adds what became of them to `failure`. */
static pyc_status try_each_address(pyc_bootstrap *self, const pyc_root_address *root,
                                   int64_t attempt_ns, pyc_error *failure) {
    for (int i = -1; i < root->addresses.count; i++) {
        pyc_address address = pyc_root_unix_address(root);
        pyc_bootstrap_socket attempt = self->socket;
        if (i >= 0) {
            self->root_ip = root->addresses.ips[i];
            pyc_tcp_address(self->root_ip.text, root->ports[i], &address);
            attempt.deadline_ns = PYC_MIN(attempt.deadline_ns, pyc_now_ns() + attempt_ns);
        }
        attempt.fd = pyc_socket_dial(&address);
        if (attempt.fd < 0 && pyc_socket_is_shortage(errno))
            return pyc_fail_errno("open a socket");
        pyc_status status = attempt.fd < 0 ? PYC_ERROR_NETWORK : authenticate(&attempt, root->key);
        if (status == PYC_OK) {
            self->socket.fd = attempt.fd;
            return PYC_OK;
        }
        pyc_descriptor_close(&attempt.fd);
        self->root_ip = (pyc_ip){""};
        if (status == PYC_ERROR_INTERRUPTED)
            return fail_as_interrupted();
        if (may_pass(errno))
            failure->status = PYC_ERROR_TIMEOUT;
        const char *cause = strerror(errno ? errno : ECONNRESET);
        if (i < 0)
            pyc_error_append(failure, "on this host: %s", cause);
        else
            pyc_error_append(failure, "; at %s, port %u: %s", root->addresses.ips[i].text,
                             root->ports[i], cause);
    }
    return PYC_OK;
}

pyc_status pyc_bootstrap_connect(pyc_bootstrap *self, const pyc_root_address *root) {
    self->socket.fd = -1;
    pyc_error failure;
    for (int64_t attempt_ns = FIRST_ATTEMPT_NS;; attempt_ns = pyc_bounded_ns(2 * attempt_ns)) {
        failure = (pyc_error){.status = PYC_ERROR_NETWORK,
                              .message = "cannot reach the process that made the unique id ("};
        PYC_TRY(try_each_address(self, root, attempt_ns, &failure));
        if (self->socket.fd >= 0)
            return PYC_OK;
        if (failure.status != PYC_ERROR_TIMEOUT)
            break;
        if (await(&self->socket, 0) == PYC_ERROR_INTERRUPTED)
            return fail_as_interrupted();
        if (pyc_now_ns() >= self->socket.deadline_ns)
            break;
    }
    pyc_error_append(&failure,
                     "). An id serves one attempt to make a group, and its process must live "
                     "until then. Across hosts, %s.",
                     root->addresses.count
                         ? "see to the firewall, PYC10D_PORT_RANGE and PYC10D_SOCKET_IFNAME"
                         : "make it with PYC_REACH_ANY_HOST, on a host that has a network");
    return pyc_fail_with(&failure);
}

pyc_status pyc_bootstrap_all_gather(pyc_bootstrap *self, const void *own, size_t bytes, void *all,
                                    bool is_last) {
    pyc_bootstrap_message message = {.rank = self->rank,
                                     .size = self->size,
                                     .bytes = (uint32_t)bytes,
                                     .is_last = is_last,
                                     .left_ns = self->socket.deadline_ns - pyc_now_ns()};
    memcpy(message.record, own, bytes);
    pyc_bootstrap_socket socket = self->socket;
    socket.deadline_ns += GRACE_NS;
    /* If the root has given up and closed, its reason may still be there to read. */
    pyc_status status = pyc_bootstrap_send(&socket, &message, sizeof message);
    pyc_error outcome;
    if (status != PYC_ERROR_INTERRUPTED)
        status = pyc_bootstrap_receive(&socket, &outcome, sizeof outcome);
    if (status == PYC_OK && outcome.status != PYC_OK) {
        outcome.message[sizeof outcome.message - 1] = 0;
        return pyc_fail_with(&outcome);
    }
    if (status == PYC_OK)
        status = pyc_bootstrap_receive(&socket, all, bytes * (size_t)self->size);
    switch (status) {
    case PYC_OK:
        return PYC_OK;
    case PYC_ERROR_INTERRUPTED:
        return fail_as_interrupted();
    case PYC_ERROR_TIMEOUT:
        return pyc_fail(status, "timed out waiting for the process that made the unique id. It is "
                                "frozen, or cut off from this one.");
    default:
        return pyc_fail(PYC_ERROR_PEER_LOST, "the process that made the unique id has ended, or "
                                             "has given up on the group. See its own error.");
    }
}
