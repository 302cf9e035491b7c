/* The collectives that set up shared memory: a group's creation, and that of a shared array. */
#include "base/descriptor.h"
#include "base/error.h"
#include "base/memory.h"
#include "coll/coll.h"

#include <stdlib.h>

typedef struct {
    pyc_coll_request request;
    int fd;
    uint64_t vote; /* what the ranks agree on in each stage */
    pyc_team *team;
    uint64_t own_bytes, largest_bytes;
    pyc_shared_array **array;
} setup;

static void clean_up(pyc_work *work, bool has_succeeded) {
    setup *self = (setup *)work;
    pyc_descriptor_close(&self->fd);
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

/* ---- A group: its members share a segment if they can, and agree on the transport ---- */

static bool wants_segment(const pyc_team *team) {
    for (int32_t rank = 0; rank < team->size; rank++) {
        if (!pyc_team_is_local(team, rank))
            return false;
    }
    return team->size > 1;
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
    if (self->fd >= 0)
        task->segment.memory = pyc_shared_memory_map(self->fd, pyc_segment_bytes(&task->segment));
    if (task->segment.memory)
        pyc_intranode_introduce(&task->segment);
    pyc_descriptor_close(&self->fd);
    pyc_fd_broadcast_close(&task->fd_broadcast);
    pyc_fd_broadcast_init(&task->fd_broadcast, team, PYC_CHANNEL_SHARED_ARRAYS);
    bool can_share = team->context->transport != PYC_TRANSPORT_TCP &&
                     (team->size == 1 || ((!wants_segment(team) || task->segment.memory) &&
                                          can_create_shared_memory(&task->segment)));
    self->vote = (uint64_t)(can_share ? team->size : team->rank); /* the first that cannot */
    pyc_task_begin(task, &self->request.call);
}

static pyc_status adopt_transport(setup *self, pyc_task *task) {
    pyc_team *team = self->team;
    pyc_endpoints_switch(task->table, PYC_CHANNEL_COLLECTIVES);
    if ((team->uses_shared_memory = self->vote >= (uint64_t)team->size)) {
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
                    team->names[self->vote]);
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
        if (wants_segment(team)) {
            if (team->rank == 0)
                self->fd = pyc_shared_memory_create(pyc_segment_bytes(&task->segment));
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

/* ---- A shared array: the largest part, the memory, and whether all have mapped it ---- */

static pyc_status resume_shared_array(pyc_coll_request *request, pyc_task *task) {
    setup *self = (setup *)request;
    const pyc_segment *segment = &task->segment;
    if (request->stage == 0) {
        task->signature = (pyc_signature){.intent = PYC_INTENT_SHARED_ARRAY};
        self->vote = self->own_bytes;
        request->call.op = PYC_OP_MAX;
        return pyc_task_begin_recorded(task, &request->call);
    }
    if (request->stage == 1 && segment->memory) {
        self->largest_bytes = self->vote;
        if (segment->rank == 0)
            self->fd = pyc_shared_array_open(segment, self->largest_bytes);
        pyc_task_begin_descriptor(task, &request->call, &self->fd);
    } else if (request->stage == 2) {
        if (self->fd >= 0)
            *self->array = pyc_shared_array_map(segment, task->signature.sequence, &self->fd,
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
