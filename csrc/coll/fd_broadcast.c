/* A descriptor goes down a binomial tree of Unix sockets. */
#include "coll/fd_broadcast.h"

#include "base/descriptor.h"
#include "msg/waiting.h"
#include "transport/socket.h"

typedef struct {
    pyc_group *group;
    pyc_channel channel;
    int *fd;
    int64_t distance; /* to the parent until `has_heard`, and then to the next child */
    bool has_heard;
} handover;

static pyc_progress step(void *task, pyc_need *need) {
    handover *state = task;
    pyc_group *group = state->group;
    int64_t rank = group->rank + (state->has_heard ? state->distance : -state->distance);
    if (rank >= group->size)
        return PYC_DONE;
    *need = PYC_NO_NEED;
    need->peers[0] = (int32_t)rank;
    int *socket_fd = &group->members[rank].handover_fd;
    if (*socket_fd < 0)
        *socket_fd = pyc_group_claim_socket(group, (int32_t)rank, state->channel, true);
    if (*socket_fd < 0)
        return PYC_BLOCKED;

    if (state->has_heard) {
        /* A child that has gone is missed in the agreement that follows. */
        if (pyc_socket_send_descriptor(*socket_fd, *state->fd) < 0)
            pyc_socket_send_descriptor(*socket_fd, -1);
    } else {
        ssize_t result = pyc_socket_receive_descriptor(*socket_fd, state->fd);
        if (result <= 0) {
            need->peer_hung_up = !pyc_socket_would_block(result);
            need->readable_fd = need->peer_hung_up ? -1 : *socket_fd;
            return PYC_BLOCKED;
        }
    }
    state->has_heard = true;
    state->distance *= 2;
    return PYC_MOVED;
}

pyc_status pyc_group_hand_down(pyc_group *group, pyc_channel channel,
                               const pyc_signature *signature, int64_t timeout_ns, int *fd) {
    handover state = {group, channel, fd, .distance = 1, .has_heard = group->rank == 0};
    if (group->rank)
        state.distance <<= pyc_log2_up(group->rank + 1) - 1;
    pyc_status status = pyc_group_drive(group, signature, timeout_ns, step, &state);
    if (group->fork_generation != pyc_fork_generation)
        *fd = -1; /* a signal handler forked, and the child has closed it */
    return status;
}

void pyc_group_close_handover(pyc_group *group) {
    if (group->fork_generation != pyc_fork_generation)
        return;
    for (int32_t rank = 0; rank < group->size; rank++)
        pyc_descriptor_close(&group->members[rank].handover_fd);
}
