#include "offline_group.h"

#include "base/descriptor.h"

pyc_group *offline_group_create(int32_t rank, int32_t size, const int32_t *hosts) {
    pyc_context *context = malloc(sizeof *context);
    CHECK(context && size <= JOB_MAX_RANKS);
    *context = (pyc_context){.id = (uint64_t)rank + 1,
                             .fork_generation = pyc_fork_generation,
                             .listening_fds = {-1, -1},
                             .self = rank,
                             .peer_count = size,
                             .epoll_fd = -1,
                             .wake_fd = -1,
                             .references = 1,
                             .peers = calloc((size_t)size, sizeof *context->peers)};
    CHECK(context->peers);
    pyc_context_init(context);
    int32_t members[JOB_MAX_RANKS];
    for (int32_t peer = 0; peer < size; peer++) {
        members[peer] = peer;
        context->peers[peer].entry =
            (pyc_peer){.id = (uint64_t)peer + 1, .host = hosts ? hosts[peer] : 0};
    }
    pyc_group_options options = {
        .id = OFFLINE_GROUP_ID, .members = members, .size = size, .timeout_ns = JOB_TIMEOUT_NS};
    pyc_group *group;
    CHECK_OK(pyc_group_allocate(context, &options, &group));
    pyc_endpoints_switch(&group->coll.worker.table, PYC_CHANNEL_COLLECTIVES);
    return group;
}

void offline_group_free(pyc_group *group) {
    pyc_context *context = group->team.context;
    pyc_group_free(group);
    pyc_context_free(context);
}

void offline_connect(pyc_worker *worker, int32_t rank, pyc_link *link) {
    pyc_endpoints_activate(&worker->table, rank, false);
    worker->table.endpoints[rank].link = link;
    worker->table.has_sockets = true;
}
