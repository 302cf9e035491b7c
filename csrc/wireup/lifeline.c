#include "wireup/lifeline.h"

#include "base/descriptor.h"
#include "transport/socket.h"

#include <errno.h>
#include <poll.h>

/* It stays parked until the context closes. */
void pyc_lifeline_want(pyc_context *context, int32_t peer) {
    if (!pyc_context_is_on_this_host(context, peer))
        pyc_connection_want(
            context, (pyc_connection_key){PYC_PROCESS_SCOPE, peer, PYC_CHANNEL_LIFELINE}, false);
}

bool pyc_peer_listens_here(uint64_t id) {
    pyc_address address = pyc_unix_address(id);
    int fd = pyc_socket_dial(&address);
    /* A full backlog shows that the socket is there. */
    bool is_here = fd >= 0 ? pyc_socket_peer_is_this_user(fd) : errno == EAGAIN;
    pyc_descriptor_close(&fd);
    return is_here;
}

void pyc_lifelines_announce_closing(const pyc_context *context) {
    for (const pyc_connection *each = context->connections; each; each = each->next) {
        if (each->state == PYC_ESTABLISHED && each->key.channel == PYC_CHANNEL_LIFELINE)
            send(each->fd, "", 1, MSG_NOSIGNAL);
    }
}

bool pyc_peer_has_surely_gone(const pyc_context *context, int32_t peer) {
    const pyc_remote *remote = &context->peers[peer];
    if (remote->is_closing)
        return false;
    if (remote->has_surely_gone || !remote->gone_ns)
        return remote->has_surely_gone;
    if (pyc_context_is_on_this_host(context, peer))
        return !pyc_peer_listens_here(remote->entry.id) && errno == ECONNREFUSED;
    for (const pyc_connection *each = context->connections; each; each = each->next) {
        char unused;
        /* A reset polls as a hang-up, where only the first read would show it. */
        struct pollfd event = {.fd = each->fd, .events = POLLIN};
        if (each->state == PYC_ESTABLISHED && each->key.channel == PYC_CHANNEL_LIFELINE &&
            each->key.peer == peer)
            return poll(&event, 1, 0) == 1 && event.revents == POLLIN &&
                   recv(each->fd, &unused, 1, MSG_PEEK) == 0;
    }
    return false;
}
