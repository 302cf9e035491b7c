#include "coll/fd_broadcast.h"

#include "base/descriptor.h"
#include "base/error.h"
#include "schedule/patterns.h"
#include "transport/socket.h"

void pyc_fd_broadcast_init(pyc_fd_broadcast *broadcast, const pyc_team *team,
                           const pyc_topology *topology, pyc_channel channel) {
    *broadcast = (pyc_fd_broadcast){.team = team, .topology = topology, .channel = channel};
    memset(broadcast->sockets, -1, sizeof broadcast->sockets);
}

void pyc_fd_broadcast_close(pyc_fd_broadcast *broadcast) {
    for (size_t level = 0; level < PYC_LENGTH(broadcast->sockets); level++)
        pyc_descriptor_close(&broadcast->sockets[level]);
}

void pyc_fd_broadcast_begin(pyc_fd_broadcast *broadcast, int *fd) {
    int32_t rank = pyc_local_rank_of(broadcast->topology, broadcast->team->rank);
    broadcast->fd = fd;
    broadcast->has_heard = rank == 0;
    broadcast->level = rank ? pyc_log2_up(rank + 1) - 1 : 0;
}

static int claim(const pyc_fd_broadcast *broadcast, int32_t rank) {
    const pyc_team *team = broadcast->team;
    pyc_connection_key key = {
        .scope = team->scope, .peer = team->peers[rank], .channel = broadcast->channel};
    pyc_context_lock(team->context);
    pyc_connection_want_control(team->context, key.peer);
    int fd = pyc_connection_claim(team->context, pyc_connection_want(team->context, key, true));
    pyc_context_unlock(team->context);
    return fd;
}

pyc_progress pyc_fd_broadcast_step(pyc_fd_broadcast *broadcast, pyc_need *need) {
    int64_t distance = INT64_C(1) << broadcast->level;
    const pyc_topology *topology = broadcast->topology;
    int32_t own = broadcast->team->rank, host = topology->host_of[own];
    int64_t local_rank =
        pyc_local_rank_of(topology, own) + (broadcast->has_heard ? distance : -distance);
    if (local_rank >= pyc_host_size(topology, host))
        return PYC_DONE;
    int32_t rank = pyc_rank_on_host(topology, host, (int32_t)local_rank);
    *need = PYC_NO_NEED;
    need->peers[0] = rank;
    int *socket_fd = &broadcast->sockets[broadcast->level];
    if (*socket_fd < 0 && (*socket_fd = claim(broadcast, rank)) < 0)
        return PYC_BLOCKED;

    ssize_t result = broadcast->has_heard
                         ? pyc_socket_send_descriptor(*socket_fd, *broadcast->fd)
                         : pyc_socket_receive_descriptor(*socket_fd, broadcast->fd);
    /* A child that has gone is missed in the agreement that follows. */
    if (broadcast->has_heard && result < 0)
        result = pyc_socket_send_descriptor(*socket_fd, -1);
    if (pyc_socket_failed_locally(result)) {
        pyc_fail_errno("pass shared memory between the ranks");
        return PYC_FAILED;
    }
    if (!broadcast->has_heard && result <= 0) {
        need->has_socket = pyc_socket_would_block(result);
        need->socket_fd = *socket_fd;
        need->peer_hung_up = !need->has_socket;
        return PYC_BLOCKED;
    }
    broadcast->has_heard = true;
    broadcast->level++;
    return PYC_MOVED;
}
