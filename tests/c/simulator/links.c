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

static bool arm(pyc_link *link, short wanted, struct pollfd *event) {
    (void)event;
    ((simulated_link *)link)->armed = wanted;
    return true;
}

static void leave_open(pyc_link *link) {
    (void)link;
}

void open_links(simulated_rank *self) {
    static const pyc_link_methods methods = {send_some, receive_some, arm, leave_open};
    for (int32_t peer = 0; peer < self->group->team.size; peer++)
        self->links[peer] = (simulated_link){
            .link.methods = &methods, .owner = self, .peer = &self->world->ranks[peer]};
}

void want_links(simulated_rank *self) {
    const pyc_endpoint_table *table = &self->group->coll.worker.table;
    for (int32_t i = 0; i < table->active_count; i++) {
        int32_t peer = table->active[i];
        CHECK(peer >= 0 && peer < self->group->team.size && peer != self->rank);
        if (!self->links[peer].connected_ns)
            self->links[peer].connected_ns = self->world->now_ns + draw_delay(self->world);
    }
}

void connect_links(simulated_rank *self) {
    pyc_worker *worker = &self->group->coll.worker;
    for (int32_t peer = 0; peer < self->group->team.size; peer++) {
        simulated_link *link = &self->links[peer];
        if (link->connected_ns && link->connected_ns <= self->world->now_ns &&
            !worker->table.endpoints[peer].link)
            offline_connect(worker, peer, &link->link);
    }
}

void cut_links(simulated_rank *self) {
    for (int32_t peer = 0; peer < self->group->team.size; peer++) {
        pipe_state *pipe = outgoing_of(&self->links[peer]);
        pipe->written -= draw_below(&self->world->draws, pipe->written - pipe->arrived + 1);
    }
}

void free_links(simulated_rank *self) {
    for (int32_t peer = 0; peer < self->group->team.size; peer++) {
        free(self->links[peer].incoming.bytes);
        free(self->links[peer].incoming.stamps);
    }
}

static int64_t link_ready_ns(const simulated_link *link) {
    const simulated_rank *self = link->owner;
    if (link->connected_ns && !self->group->coll.worker.table.endpoints[link->peer->rank].link)
        return link->connected_ns;
    const pipe_state *outgoing = outgoing_of(link), *incoming = &link->incoming;
    bool has_room = outgoing->written - outgoing->read < self->world->scenario.pipe_bytes;
    if (link->armed & POLLOUT && (link->peer->has_ended || has_room))
        return 0;
    if (!(link->armed & POLLIN))
        return NEVER;
    if (incoming->read < incoming->written)
        return incoming->read < incoming->arrived ? 0 : incoming->arrival_ns;
    return link->peer->has_ended ? 0 : NEVER;
}

int64_t links_ready_ns(const simulated_rank *self) {
    int64_t ready_ns = NEVER;
    for (int32_t peer = 0; peer < self->group->team.size; peer++)
        ready_ns = PYC_MIN(ready_ns, link_ready_ns(&self->links[peer]));
    return ready_ns;
}
