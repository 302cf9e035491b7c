/* The collectives that set up shared memory: a group's creation, and that of a shared array. */
#include "base/descriptor.h"
#include "base/error.h"
#include "base/memory.h"
#include "coll/coll.h"
#include "coll/network_variable.h"
#include "schedule/patterns.h"

#include <stdlib.h>

/* Reduced by their minimum, so the complements give the maximum. */
typedef struct {
    uint64_t first_unable; /* to share memory, or the size */
    pyc_network least, complement_of_most;
} ballot;

typedef struct {
    pyc_coll_request request;
    int fd;
    uint64_t vote;                 /* what the ranks agree on in each stage */
    ballot ballot;                 /* the same for a group */
    pyc_host_segment host_segment; /* until it is agreed on */
    pyc_team *team;
    uint64_t own_bytes, largest_bytes;
    pyc_shared_array **array;
} setup;

static void clean_up(pyc_work *work, bool has_succeeded) {
    setup *self = (setup *)work;
    pyc_descriptor_close(&self->fd);
    pyc_host_segment_unmap(&self->host_segment);
    if (self->array && (!has_succeeded || !self->vote)) {
        pyc_shared_array_free(*self->array);
        *self->array = NULL;
    }
}

static setup *new_setup(pyc_status (*resume)(pyc_coll_request *, pyc_task *),
                        pyc_work *reservation) {
    setup *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    pyc_coll_request_init(&self->request, resume, false, reservation);
    self->request.work.on_end = clean_up;
    self->request.call = (pyc_call){.collective = PYC_COLLECTIVE_ALL_REDUCE,
                                    .dtype = PYC_DTYPE_UINT64,
                                    .op = PYC_OP_MIN,
                                    .data = &self->vote,
                                    .count = 1};
    self->fd = -1;
    return self;
}

/* ---- A group: each host gets a segment if all can, and the ranks agree on the network ---- */

static bool spans_hosts(const pyc_task *task) {
    return task->topology.host_count > 1;
}

static int create_segment(const setup *self, const pyc_task *task) {
    if (self->team->context->transport == PYC_TRANSPORT_TCP)
        return -1;
    return pyc_shared_memory_create_unreserved(spans_hosts(task)
                                                   ? pyc_host_segment_bytes(&self->host_segment)
                                                   : pyc_segment_bytes(&task->segment));
}

static pyc_status read_network(pyc_network *network) {
    const char *text = getenv(PYC_NETWORK_VARIABLE);
    *network = PYC_DEFAULT_NETWORK;
    return text ? pyc_network_parse(text, network) : PYC_OK;
}

/* Each rank will make the rings of its own links. */
static bool can_create_shared_memory(const pyc_segment *segment) {
    int fd = pyc_shared_memory_create(segment->region_bytes);
    bool can = fd >= 0;
    pyc_descriptor_close(&fd);
    return can;
}

static void vote_on_transport(setup *self, pyc_task *task) {
    const pyc_team *team = self->team;
    if (self->fd >= 0 && spans_hosts(task))
        pyc_host_segment_map(&self->host_segment, self->fd);
    else if (self->fd >= 0)
        pyc_segment_map(&task->segment, self->fd);
    if (task->segment.memory)
        pyc_intranode_introduce(&task->segment);
    pyc_descriptor_close(&self->fd);
    pyc_fd_broadcast_close(&task->fd_broadcast);
    pyc_fd_broadcast_init(&task->fd_broadcast, team, &task->topology, PYC_CHANNEL_SHARED_ARRAYS);
    bool has_segment =
        self->host_segment.size == 1 || self->host_segment.memory || task->segment.memory;
    bool can_share = team->context->transport != PYC_TRANSPORT_TCP && has_segment &&
                     (team->size == 1 || can_create_shared_memory(&task->segment));
    /* A rank whose variable is malformed still votes, so that the others do not wait for it. */
    pyc_network network;
    if (read_network(&network) != PYC_OK)
        network = (pyc_network){0};
    self->ballot = (ballot){(uint64_t)(can_share ? team->size : team->rank),
                            network,
                            {~network.latency_ns, ~network.bytes_per_ms}};
    self->request.call.data = &self->ballot;
    self->request.call.count = sizeof self->ballot / sizeof(uint64_t);
    pyc_task_begin(task, &self->request.call);
}

static pyc_status adopt_network(const setup *self, pyc_task *task) {
    pyc_network least = self->ballot.least, complement = self->ballot.complement_of_most;
    PYC_TRY(read_network(&task->topology.network));
    task->topology.network = least;
    if (least.latency_ns && least.latency_ns == ~complement.latency_ns &&
        least.bytes_per_ms == ~complement.bytes_per_ms)
        return PYC_OK;
    const char *text = getenv(PYC_NETWORK_VARIABLE);
    return pyc_fail(
        PYC_ERROR_VALUE,
        PYC_NETWORK_VARIABLE
        " differs between the ranks, which would then choose "
        "different algorithms. On rank %d it is '%.80s'. Give all the same value, or none.",
        self->team->names[self->team->rank], text ? text : "");
}

static pyc_status adopt_transport(setup *self, pyc_task *task) {
    pyc_team *team = self->team;
    pyc_endpoints_switch(task->table, PYC_CHANNEL_COLLECTIVES);
    PYC_TRY(adopt_network(self, task));
    if ((team->uses_shared_memory = self->ballot.first_unable >= (uint64_t)team->size)) {
        task->topology.shares_memory = true;
        if (self->host_segment.memory) {
            pyc_host_segment private = task->executor.spaces.segment;
            task->executor.spaces.segment = self->host_segment;
            self->host_segment = private;
        }
        if (task->segment.memory)
            pyc_intranode_probe(&task->segment);
        return PYC_OK;
    }
    pyc_task_drop_segment(task);
    if (team->context->transport != PYC_TRANSPORT_SHM)
        return PYC_OK;
    return pyc_fail(PYC_ERROR_SYSTEM,
                    "the transport 'shm' was asked for, but rank %d cannot create or map shared "
                    "memory. Raise its memory and file size limits, or use 'auto' or 'tcp'.",
                    team->names[self->ballot.first_unable]);
}

static pyc_status resume_creation(pyc_coll_request *request, pyc_task *task) {
    setup *self = (setup *)request;
    const pyc_team *team = self->team;
    if (request->stage == 0) {
        pyc_signature *signature = &task->signature;
        *signature =
            (pyc_signature){.collective = PYC_SIGNATURE_CREATE, .count = (uint64_t)team->size};
        for (int32_t rank = 0; rank < team->size; rank++)
            signature->detail = pyc_hash_word(signature->detail + 1, (uint64_t)team->peers[rank]);
        pyc_task_record(task);
        self->host_segment = pyc_host_segment_shared(&task->topology, team->rank);
        if (self->host_segment.size > 1) {
            if (self->host_segment.local_rank == 0)
                self->fd = create_segment(self, task);
            pyc_task_begin_descriptor(task, &request->call, &self->fd);
            return PYC_OK;
        }
        request->stage++;
    }
    if (request->stage > 1)
        return adopt_transport(self, task);
    vote_on_transport(self, task);
    return PYC_OK;
}

pyc_coll_request *pyc_coll_request_creation(pyc_team *team, int64_t timeout_ns) {
    setup *self = new_setup(resume_creation, NULL);
    if (!self)
        return NULL;
    self->team = team;
    self->request.call.timeout_ns = timeout_ns;
    return &self->request;
}

/* ---- A shared array: the largest part, each host's memory, and whether all have mapped it ---- */

static pyc_status resume_shared_array(pyc_coll_request *request, pyc_task *task) {
    setup *self = (setup *)request;
    const pyc_topology *topology = &task->topology;
    int32_t rank = task->segment.rank, host = topology->host_of[rank];
    pyc_shared_place place = {task->segment.serial, host, pyc_host_size(topology, host),
                              pyc_local_rank_of(topology, rank)};
    if (request->stage == 0) {
        task->signature = (pyc_signature){.intent = PYC_INTENT_SHARED_ARRAY};
        self->vote = self->own_bytes;
        request->call.op = PYC_OP_MAX;
        return pyc_task_begin_recorded(task, &request->call);
    }
    if (request->stage == 1 && task->segment.size > 1) {
        self->largest_bytes = self->vote;
        if (place.local_rank == 0)
            self->fd = pyc_shared_array_open(place, self->largest_bytes);
        pyc_task_begin_descriptor(task, &request->call, &self->fd);
    } else if (request->stage == 2) {
        if (self->fd >= 0)
            *self->array = pyc_shared_array_map(place, task->signature.sequence, &self->fd,
                                                self->largest_bytes, self->own_bytes);
        self->vote = *self->array != NULL;
        request->call.op = PYC_OP_MIN;
        pyc_task_begin(task, &request->call);
    }
    return PYC_OK;
}

pyc_coll_request *pyc_coll_request_shared_array(uint64_t bytes, pyc_work *reservation,
                                                pyc_shared_array **array) {
    setup *self = new_setup(resume_shared_array, reservation);
    if (!self)
        return NULL;
    self->own_bytes = bytes;
    self->array = array;
    return &self->request;
}
