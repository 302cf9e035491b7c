#include "wireup/lifeline.h"

#include "base/descriptor.h"
#include "transport/socket.h"

#include <errno.h>
#include <poll.h>

static pyc_connection_key key_of(int32_t peer) {
    return (pyc_connection_key){
        .scope = PYC_PROCESS_SCOPE, .peer = peer, .channel = PYC_CHANNEL_LIFELINE};
}

/* It stays parked until the context closes. */
void pyc_lifeline_want(pyc_context *context, int32_t peer) {
    if (!pyc_context_is_on_this_host(context, peer))
        pyc_connection_want(context, key_of(peer), false);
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
    PYC_LIST_FOR_EACH (node, &context->connections[PYC_ESTABLISHED]) {
        const pyc_connection *each = pyc_connection_at(node);
        if (each->key.channel == PYC_CHANNEL_LIFELINE)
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
    const pyc_connection *lifeline = pyc_connection_look_up(context, key_of(peer));
    if (!lifeline || lifeline->state != PYC_ESTABLISHED)
        return false;
    char unused;
    /* A reset polls as a hang-up, where only the first read would show it. */
    struct pollfd event = {.fd = lifeline->fd, .events = POLLIN};
    return poll(&event, 1, 0) == 1 && event.revents == POLLIN &&
           recv(lifeline->fd, &unused, 1, MSG_PEEK) == 0;
}
