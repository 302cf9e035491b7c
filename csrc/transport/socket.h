/* Non-blocking stream sockets. A function that returns a descriptor gives -1 and errno on failure.
 */
#ifndef PYC_TRANSPORT_SOCKET_H
#define PYC_TRANSPORT_SOCKET_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/types.h>

typedef struct {
    struct sockaddr_storage storage;
    socklen_t bytes;
} pyc_address;

/* An abstract name: it needs no file, and only this network namespace can reach it. */
pyc_address pyc_unix_address(uint64_t context_id);
/* False if `ip` is not a numeric address. */
bool pyc_tcp_address(const char *ip, uint16_t port, pyc_address *address);

int pyc_socket_listen(const pyc_address *address);
uint16_t pyc_socket_port(int fd);
/* Within a host there is no network to probe, and a default such as BBR delays packets for nothing.
 */
void pyc_socket_unpace_if_local(int fd);
int pyc_socket_accept(int listener);
/* The connection may still be under way; its outcome then comes with the first read. */
int pyc_socket_dial(const pyc_address *address);
/* For a Unix socket. */
bool pyc_socket_peer_is_this_user(int fd);

/* Like send, and with the bytes goes `passed_fd` unless that is -1. */
ssize_t pyc_socket_send_with(int fd, const void *data, size_t bytes, int passed_fd);
/* Like recv, on a Unix socket. *passed_fd is -1 if no descriptor came. */
ssize_t pyc_socket_receive_with(int fd, void *data, size_t bytes, int *passed_fd);

/* The same with one byte that means nothing. */
static inline ssize_t pyc_socket_send_descriptor(int fd, int passed_fd) {
    return pyc_socket_send_with(fd, "", 1, passed_fd);
}

static inline ssize_t pyc_socket_receive_descriptor(int fd, int *passed_fd) {
    return pyc_socket_receive_with(fd, &(char){0}, 1, passed_fd);
}

/* Whether a result of send or recv, with its errno, only means "not now". */
bool pyc_socket_would_block(ssize_t result);
/* Whether an errno says that this process or its host has run short of something. */
bool pyc_socket_is_shortage(int error_number);
/* Whether a result of send or recv, with its errno, is a failure that says nothing of the peer. */
bool pyc_socket_failed_locally(ssize_t result);

#endif
