#include "wireup/lifeline.h"

#include <errno.h>
#include <sys/socket.h>

/* A lifeline belongs to no group, and stays parked until the node closes. */
#define NO_GROUP UINT64_MAX

static bool is_on_this_host(const pyc_context *node, int32_t peer) {
    return node->peers[peer].entry.host == node->peers[node->self].entry.host;
}

void pyc_lifelines_connect(pyc_group *group) {
    for (int64_t distance = 1; distance < group->size; distance *= 2) {
        int32_t peer = group->members[pyc_ring_step(group->rank, distance, group->size)].peer;
        if (!is_on_this_host(group->node, peer))
            pyc_connection_want(group->node, (pyc_route){NO_GROUP, peer, PYC_CHANNEL_LIFELINE},
                                false);
    }
}

void pyc_lifelines_announce_closing(const pyc_context *node) {
    for (const pyc_connection *each = node->connections; each; each = each->next) {
        if (each->state == PYC_ESTABLISHED && each->route.channel == PYC_CHANNEL_LIFELINE)
            send(each->fd, "", 1, MSG_NOSIGNAL);
    }
}

bool pyc_peer_has_surely_gone(const pyc_context *node, int32_t peer) {
    const pyc_remote *remote = &node->peers[peer];
    if (remote->is_closing)
        return false;
    if (remote->has_surely_gone || !remote->gone_ns)
        return remote->has_surely_gone;
    if (is_on_this_host(node, peer))
        return !pyc_context_is_near(remote->entry.id) && errno == ECONNREFUSED;
    for (const pyc_connection *each = node->connections; each; each = each->next) {
        char unused;
        /* A reset polls as a hang-up, where only the first read would show it. */
        struct pollfd event = {.fd = each->fd, .events = POLLIN};
        if (each->state == PYC_ESTABLISHED && each->route.channel == PYC_CHANNEL_LIFELINE &&
            each->route.peer == peer)
            return poll(&event, 1, 0) == 1 && event.revents == POLLIN &&
                   recv(each->fd, &unused, 1, MSG_PEEK) == 0;
    }
    return false;
}
