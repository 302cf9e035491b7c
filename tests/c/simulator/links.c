/* Links with small buffers and delays, which move as few bytes as they please. */
#include "world.h"

static pipe_state *outgoing_of(const simulated_link *link) {
    return &link->peer->links[link->owner->rank].incoming;
}

static size_t draw_portion(world *all, uint64_t available) {
    return draw_below(&all->draws, 2) ? available : 1 + draw_below(&all->draws, available);
}

static ssize_t send_some(pyc_link *link, const struct iovec *parts, int part_count) {
    simulated_link *self = (simulated_link *)link;
    world *all = self->owner->world;
    pipe_state *pipe = outgoing_of(self);
    size_t capacity = all->scenario.pipe_bytes, room = capacity - (pipe->written - pipe->read);
    if (self->peer->has_ended) {
        self->owner->saw_closed |= 1u << self->peer->rank;
        return PYC_LINK_CLOSED;
    }
    if (!room)
        return 0;
    if (!pipe->bytes)
        CHECK((pipe->bytes = malloc(capacity)) && (pipe->stamps = malloc(capacity)));
    if (pipe->arrived == pipe->written)
        pipe->arrival_ns = all->now_ns + draw_delay(all);
    size_t most = draw_portion(all, room), moved = 0;
    for (int part = 0; part < part_count; part++) {
        for (size_t i = 0; i < parts[part].iov_len && moved < most; i++, moved++) {
            size_t place = pipe->written++ & (capacity - 1);
            pipe->bytes[place] = ((const char *)parts[part].iov_base)[i];
            pipe->stamps[place] = self->owner->stamp;
        }
    }
    CHECK(moved > 0);
    note_event(all, moved);
    return (ssize_t)moved;
}

static ssize_t receive_some(pyc_link *link, const struct iovec *parts, int part_count) {
    simulated_link *self = (simulated_link *)link;
    world *all = self->owner->world;
    pipe_state *pipe = &self->incoming;
    if (all->now_ns >= pipe->arrival_ns)
        pipe->arrived = pipe->written;
    if (pipe->read == pipe->written && self->peer->has_ended) {
        self->owner->saw_closed |= 1u << self->peer->rank;
        return PYC_LINK_CLOSED;
    }
    if (pipe->read == pipe->arrived)
        return 0;
    size_t most = draw_portion(all, pipe->arrived - pipe->read), moved = 0;
    for (int part = 0; part < part_count; part++) {
        for (size_t i = 0; i < parts[part].iov_len && moved < most; i++, moved++) {
            size_t place = pipe->read++ & (all->scenario.pipe_bytes - 1);
            ((char *)parts[part].iov_base)[i] = pipe->bytes[place];
            if (pipe->stamps[place] != self->owner->stamp)
                self->owner->heard_other |= 1u << self->peer->rank;
        }
    }
    CHECK(moved > 0);
    note_event(all, moved);
    return (ssize_t)moved;
}

static pyc_status link_to(void *context, int32_t peer, pyc_link **result) {
    simulated_rank *self = context;
    CHECK(peer >= 0 && peer < self->group->size && peer != self->rank);
    simulated_link *link = &self->links[peer];
    if (!link->connected_ns)
        link->connected_ns = self->world->now_ns + draw_delay(self->world);
    *result = self->world->now_ns >= link->connected_ns ? &link->link : NULL;
    return PYC_OK;
}

void open_links(simulated_rank *self) {
    static const pyc_link_methods methods = {.send = send_some, .receive = receive_some};
    for (int32_t peer = 0; peer < self->group->size; peer++)
        self->links[peer] = (simulated_link){
            .link.methods = &methods, .owner = self, .peer = &self->world->ranks[peer]};
    self->group->workspace.link_to = link_to;
    self->group->workspace.context = self;
}

void cut_links(simulated_rank *self) {
    for (int32_t peer = 0; peer < self->group->size; peer++) {
        pipe_state *pipe = outgoing_of(&self->links[peer]);
        pipe->written -= draw_below(&self->world->draws, pipe->written - pipe->arrived + 1);
    }
}

void free_links(simulated_rank *self) {
    for (int32_t peer = 0; peer < self->group->size; peer++) {
        free(self->links[peer].incoming.bytes);
        free(self->links[peer].incoming.stamps);
    }
}

int64_t links_ready_ns(const simulated_rank *self) {
    const simulated_link *receiving = (const simulated_link *)self->need->receiving,
                         *sending = (const simulated_link *)self->need->sending;
    int64_t ready_ns = NEVER;
    if (sending) {
        const pipe_state *pipe = outgoing_of(sending);
        if (sending->peer->has_ended ||
            pipe->written - pipe->read < self->world->scenario.pipe_bytes)
            return 0;
    }
    if (receiving) {
        const pipe_state *pipe = &receiving->incoming;
        if (pipe->read < pipe->arrived ||
            (pipe->read == pipe->written && receiving->peer->has_ended))
            return 0;
        if (pipe->read < pipe->written)
            ready_ns = pipe->arrival_ns;
    }
    for (size_t i = 0; i < LENGTH(self->need->peers); i++) {
        int32_t peer = self->need->peers[i];
        if (peer != PYC_NOBODY && self->links[peer].connected_ns > self->suspended_ns)
            ready_ns = PYC_MIN(ready_ns, self->links[peer].connected_ns);
    }
    return ready_ns;
}
