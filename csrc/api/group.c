/* A group's resources, from their allocation to the farewell. */
#include "api/group.h"

#include "base/descriptor.h"
#include "base/error.h"
#include "base/memory.h"
#include "coll/fd_broadcast.h"
#include "coll/turn.h"
#include "fault/membership.h"
#include "schedule/selection.h"
#include "wireup/lifeline.h"

#include <stdlib.h>

/* A frozen neighbour delays a farewell by this much. */
#define FAREWELL_NS (250 * PYC_MS)
/* The rings that a rank writes stay within this even if it talks to every other rank. */
#define ALL_RINGS_BYTES (4 * PYC_MIB)
#define LARGEST_RING_BYTES (512 * PYC_KIB)
#define SMALLEST_RING_BYTES (4 * PYC_KIB)

int pyc_group_claim_socket(pyc_group *group, int32_t rank, pyc_channel channel, bool is_unix) {
    pyc_route route = {group->id, group->members[rank].peer, channel};
    pyc_context_lock(group->node);
    int fd = pyc_connection_claim(group->node, route, is_unix);
    pyc_context_unlock(group->node);
    return fd;
}

static size_t ring_bytes(const pyc_group *group) {
    size_t share = ALL_RINGS_BYTES >> pyc_log2_up(group->size);
    return PYC_MAX(PYC_MIN(share, LARGEST_RING_BYTES), SMALLEST_RING_BYTES);
}

pyc_status pyc_group_open_link(const pyc_group *group, int32_t rank, int fd, pyc_link **link) {
    *link = pyc_group_shares_memory_with(group, rank) ? pyc_shm_link_open(fd, ring_bytes(group))
                                                      : pyc_tcp_link_open(fd);
    return *link ? PYC_OK : pyc_fail_errno("allocate a link");
}

static pyc_status link_to(void *context, int32_t rank, pyc_link **link) {
    pyc_group *group = context;
    pyc_member *member = &group->members[rank];
    if (!member->link) {
        bool is_unix = group->channel == PYC_CHANNEL_SETUP
                           ? pyc_context_is_local(group->node, member->peer)
                           : pyc_group_shares_memory_with(group, rank);
        int fd = pyc_group_claim_socket(group, rank, group->channel, is_unix);
        if (fd >= 0)
            PYC_TRY(pyc_group_open_link(group, rank, fd, &member->link));
    }
    *link = member->link;
    return PYC_OK;
}

void pyc_group_close_links(pyc_group *group) {
    for (pyc_member *member = group->members; member < group->members + group->size; member++) {
        if (member->link)
            member->link->methods->close(member->link);
        member->link = NULL;
    }
}

void pyc_group_drop_segment(pyc_group *group) {
    pyc_memory_unmap(group->segment.memory, pyc_segment_bytes(&group->segment));
    group->segment.memory = NULL;
}

static void release_resources(pyc_group *group) {
    pthread_mutex_lock(&group->mailbox.lock);
    pyc_mail_release(group);
    pthread_mutex_unlock(&group->mailbox.lock);
    pyc_group_close_links(group);
    pyc_group_close_handover(group);
    pyc_group_drop_segment(group);
    pyc_memory_unmap(group->workspace.scratch, PYC_SCRATCH_BYTES);
    group->workspace.scratch = NULL;
    pyc_context_lock(group->node);
    pyc_descriptor_close(&group->wake_fd);
    pyc_context_unlock(group->node);
}

static void free_memory(pyc_group *group) {
    for (int32_t rank = 0; rank < group->size; rank++) {
        free(group->members[rank].farewell);
        free(group->members[rank].note);
        free(group->members[rank].cause);
    }
    free(group->journal);
    free(group->members);
    free(group->rank_of_peer);
    free(group->topology_words);
    pyc_queue_destroy(&group->queue);
    pyc_mailbox_destroy(&group->mailbox);
    free(group->segment.sources);
    free(group->segment.targets);
    free(group);
}

static pyc_status list_members(pyc_group *group, const int32_t *peers, const int32_t *names) {
    const pyc_context *node = group->node;
    for (int32_t peer = 0; peer < node->peer_count; peer++)
        group->rank_of_peer[peer] = PYC_NOBODY;
    for (int32_t rank = 0; rank < group->size; rank++) {
        int32_t peer = peers[rank];
        if (peer < 0 || peer >= node->peer_count || group->rank_of_peer[peer] != PYC_NOBODY)
            return pyc_fail(PYC_ERROR_VALUE, "rank %d is listed twice, or is not from 0 to %d",
                            peer, node->peer_count - 1);
        group->members[rank].peer = peer;
        group->members[rank].awaited_rank = rank;
        group->members[rank].name = names ? names[rank] : peer;
        group->rank_of_peer[peer] = rank;
        group->topology_words[rank] = node->peers[peer].entry.host;
    }
    group->topology = pyc_topology_build(group->size, group->topology_words);
    group->rank = group->rank_of_peer[node->self];
    if (group->rank == PYC_NOBODY)
        return pyc_fail(PYC_ERROR_VALUE, "rank %d is not a member of the group", node->self);
    return PYC_OK;
}

static pyc_status acquire_resources(pyc_group *group, const pyc_group_options *options) {
    size_t size = (size_t)options->size;
    group->members = calloc(size, sizeof *group->members);
    group->rank_of_peer = calloc((size_t)group->node->peer_count, sizeof *group->rank_of_peer);
    group->topology_words =
        calloc(pyc_topology_words(options->size), sizeof *group->topology_words);
    if (!group->members || !group->rank_of_peer || !group->topology_words)
        return pyc_fail_errno("allocate a group");
    group->size = options->size;
    for (size_t rank = 0; rank < size; rank++)
        group->members[rank].handover_fd = -1;
    PYC_TRY(list_members(group, options->members, options->names));
    if (options->is_traced && !(group->journal = calloc(1, sizeof *group->journal)))
        return pyc_fail_errno("allocate a trace");

    group->segment = pyc_segment_layout(group->rank, group->size);
    group->segment.sources = calloc(size, sizeof *group->segment.sources);
    group->segment.targets = calloc(size, sizeof *group->segment.targets);
    group->workspace = (pyc_workspace){.link_to = link_to,
                                       .context = group,
                                       .scratch = pyc_private_memory_map(PYC_SCRATCH_BYTES),
                                       .sources = group->segment.sources};
    if (!group->segment.sources || !group->segment.targets || !group->workspace.scratch)
        return pyc_fail_errno("allocate a group");
    group->wake_fd = pyc_event_open();
    return group->wake_fd < 0 ? pyc_fail_errno("create a group") : PYC_OK;
}

pyc_status pyc_group_allocate(pyc_context *node, const pyc_group_options *options,
                              pyc_group **result) {
    pyc_group *group = calloc(1, sizeof *group);
    if (!group)
        return pyc_fail_errno("allocate a group");
    group->node = node;
    group->id = options->id;
    group->timeout_ns = options->timeout_ns;
    group->fork_generation = node->fork_generation;
    group->is_crowded = options->crowded;
    group->health.dead_rank = PYC_NOBODY;
    group->wake_fd = -1;
    pyc_queue_init(&group->queue);
    pyc_mailbox_init(&group->mailbox);
    pyc_status status = acquire_resources(group, options);
    if (status != PYC_OK) {
        release_resources(group);
        free_memory(group);
        return status;
    }
    pyc_context_lock(node);
    node->references++;
    pyc_health_join(group);
    pyc_lifelines_connect(group);
    pyc_context_unlock(node);
    *result = group;
    return PYC_OK;
}

int32_t pyc_group_rank(const pyc_group *group) {
    return group->rank;
}

int32_t pyc_group_size(const pyc_group *group) {
    return group->size;
}

bool pyc_group_uses_shared_memory(const pyc_group *group) {
    return group->uses_shared_memory;
}

/* Waits until the neighbours have compared their calls with this rank's last ones. */
static pyc_status say_farewell(pyc_group *group) {
    pyc_context *node = group->node;
    int64_t deadline_ns = pyc_now_ns() + FAREWELL_NS;
    pyc_context_lock(node);
    pyc_health_say_farewell(group);
    for (int64_t left_ns;
         !pyc_health_farewell_is_noted(group) && (left_ns = deadline_ns - pyc_now_ns()) > 0;) {
        pyc_context_unlock(node);
        struct timespec timeout = pyc_timespec(left_ns);
        ppoll(&(struct pollfd){.fd = group->wake_fd, .events = POLLIN}, 1, &timeout, NULL);
        pyc_event_clear(group->wake_fd);
        pyc_context_lock(node);
    }
    pyc_status status = pyc_health_leave(group);
    pyc_context_unlock(node);
    return status;
}

pyc_status pyc_group_close(pyc_group *group) {
    if (group->fork_generation != pyc_fork_generation)
        return PYC_OK;
    pyc_context_lock(group->node);
    bool was_closed = pyc_health_close(group);
    if (!was_closed && pyc_group_is_interrupted_here(group))
        pyc_health_abandon_call(group);
    pyc_context_unlock(group->node);
    if (was_closed)
        return PYC_OK;
    pyc_mailbox_stop(group);
    /* From a signal handler the interrupted call still holds the resources, until the free. */
    if (pyc_group_is_interrupted_here(group))
        return say_farewell(group);

    pyc_queue_stop(&group->queue);
    pyc_turn_await_uninterrupted(group, pyc_turn_draw(group));
    pyc_status status = say_farewell(group);
    release_resources(group);
    pyc_turn_pass(group);
    return status;
}

void pyc_group_free(pyc_group *group) {
    if (!group || group->fork_generation != pyc_fork_generation)
        return;
    pyc_context *node = group->node;
    pyc_group_close(group);
    pyc_queue_stop(&group->queue);
    release_resources(group);
    free_memory(group);
    pyc_context_release(node);
}
