/* Collectives on serialised objects, whose lengths only their senders know.
 *
 * An object travels as pieces: the table of its parts' lengths, and then each part. The first call
 * moves a head of fixed length, with as many leading pieces as fit, so a small object needs no
 * other. Each further call moves the next piece of every object that has one left. */
#include "api/calls.h"
#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>

/* One call carries that many bytes of heads, unless each would be shorter than the least. */
#define ALL_HEADS_BYTES (8 * PYC_KIB)
#define LEAST_HEAD_BYTES 64

typedef struct {
    int64_t piece_count, inline_count;
    int64_t rounds; /* the calls that follow, as far as its sender knows */
    char pieces[];
} head;

typedef struct {
    pyc_part *pieces;
    int64_t piece_count, inline_count;
} object;

/* Its tables and heads follow it. */
typedef struct {
    pyc_coll_request request;
    pyc_collective collective;
    int32_t root, outgoing_count, incoming_count, head_count;
    int64_t rounds;
    size_t head_bytes;
    char *outgoing_heads, *heads;
    object *outgoing, *incoming;
    pyc_part *blocks; /* of one call, by rank */
} object_call;

/* ---- Heads ---- */

static head *head_at(const object_call *self, char *heads, int32_t index) {
    return (head *)(heads + (size_t)index * self->head_bytes);
}

static void write_heads(object_call *self) {
    memset(self->outgoing_heads, 0, (size_t)self->outgoing_count * self->head_bytes);
    for (int32_t i = 0; i < self->outgoing_count; i++) {
        object *each = &self->outgoing[i];
        head *own = head_at(self, self->outgoing_heads, i);
        char *next = own->pieces, *end = (char *)own + self->head_bytes;
        for (; each->inline_count < each->piece_count; each->inline_count++) {
            pyc_part piece = each->pieces[each->inline_count];
            if (piece.count > (uint64_t)(end - next))
                break;
            next = mempcpy(next, piece.data, piece.count);
        }
        own->piece_count = each->piece_count;
        own->inline_count = each->inline_count;
        self->rounds = PYC_MAX(self->rounds, each->piece_count - each->inline_count);
    }
    for (int32_t i = 0; i < self->outgoing_count; i++)
        head_at(self, self->outgoing_heads, i)->rounds = self->rounds;
}

/* The pieces before it have arrived. */
static uint64_t length_of(const object *incoming, int64_t index) {
    return index ? ((const uint64_t *)incoming->pieces[0].data)[index - 1]
                 : (uint64_t)(incoming->piece_count - 1) * sizeof(uint64_t);
}

static pyc_status read_heads(object_call *self) {
    for (int32_t i = 0; i < self->head_count; i++)
        self->rounds = PYC_MAX(self->rounds, head_at(self, self->heads, i)->rounds);
    for (int32_t i = 0; i < self->incoming_count; i++) {
        head *theirs = head_at(self, self->heads, i);
        object *each = &self->incoming[i];
        if (!(each->pieces = calloc((size_t)theirs->piece_count, sizeof *each->pieces)))
            return pyc_fail_errno("allocate an object");
        each->piece_count = theirs->piece_count;
        for (char *next = theirs->pieces; each->inline_count < theirs->inline_count;) {
            pyc_part piece = {next, length_of(each, each->inline_count)};
            each->pieces[each->inline_count++] = piece;
            next += piece.count;
        }
    }
    return PYC_OK;
}

/* Every rank must learn how many calls follow, so all get the heads of a gather. */
static void describe_head_call(object_call *self, const pyc_team *team) {
    pyc_call *call = &self->request.call;
    call->count = self->head_bytes;
    call->input = self->outgoing_heads;
    call->data = self->heads;
    if (self->collective == PYC_COLLECTIVE_BROADCAST && self->outgoing_count)
        call->data = self->outgoing_heads;
    if (self->collective == PYC_COLLECTIVE_GATHER) {
        call->collective = PYC_COLLECTIVE_ALL_GATHER;
        call->root = 0;
        snprintf(call->type_label, sizeof call->type_label, "%u", /* or it goes unchecked */
                 (uint16_t)team->names[self->root]);
    }
}

/* ---- The other pieces ---- */

static pyc_part piece_in_round(const object *each, int64_t round) {
    int64_t index = each->inline_count + round;
    return index < each->piece_count ? each->pieces[index] : (pyc_part){0};
}

static pyc_status allocate_pieces(const object_call *self, int64_t round) {
    for (object *each = self->incoming; each < self->incoming + self->incoming_count; each++) {
        int64_t index = each->inline_count + round;
        if (index >= each->piece_count)
            continue;
        uint64_t bytes = length_of(each, index);
        each->pieces[index] = (pyc_part){pyc_array_memory_allocate(bytes), bytes};
        if (!each->pieces[index].data)
            return pyc_fail_errno("allocate memory for an object");
    }
    return PYC_OK;
}

static const pyc_part *blocks_of(const object_call *self, const object *objects, int32_t count,
                                 int64_t round) {
    for (int32_t rank = 0; rank < count; rank++)
        self->blocks[rank] = piece_in_round(&objects[rank], round);
    return count ? self->blocks : NULL;
}

static void describe_piece_call(object_call *self, int64_t round) {
    pyc_call *call = &self->request.call;
    *call = (pyc_call){.collective = self->collective,
                       .dtype = call->dtype,
                       .root = self->root,
                       .intent = call->intent};
    bool scatters = self->collective == PYC_COLLECTIVE_SCATTER;
    pyc_part lone =
        piece_in_round(scatters || !self->outgoing_count ? self->incoming : self->outgoing, round);
    call->count = lone.count;
    if (scatters || self->collective == PYC_COLLECTIVE_BROADCAST)
        call->data = lone.data;
    else
        call->input = lone.data;
    if (scatters)
        call->input_parts = blocks_of(self, self->outgoing, self->outgoing_count, round);
    else if (self->collective != PYC_COLLECTIVE_BROADCAST)
        call->data_parts = blocks_of(self, self->incoming, self->incoming_count, round);
}

/* ---- The request ---- */

static pyc_status resume(pyc_coll_request *request, pyc_task *task) {
    object_call *self = (object_call *)request;
    if (request->stage == 0)
        return pyc_task_begin_call(task, &request->call);
    int64_t round = request->stage - 1;
    if ((round == 0 && read_heads(self) != PYC_OK) || allocate_pieces(self, round) != PYC_OK) {
        pyc_error failure = pyc_membership_abort(task->membership, pyc_last_error());
        return pyc_fail_with(&failure);
    }
    if (round == self->rounds)
        return PYC_OK;
    describe_piece_call(self, round);
    return pyc_task_begin_call(task, &request->call);
}

void pyc_work_release_objects(pyc_work *work) {
    object_call *self = (object_call *)work;
    for (; self->incoming_count; self->incoming_count--) {
        const object *last = &self->incoming[self->incoming_count - 1];
        for (int64_t i = last->inline_count; i < last->piece_count; i++)
            free(last->pieces[i].data);
        free(last->pieces);
    }
}

static void release_unless_succeeded(pyc_work *work, bool has_succeeded) {
    if (!has_succeeded)
        pyc_work_release_objects(work);
}

pyc_object pyc_work_object(const pyc_work *work, int32_t index) {
    const object_call *self = (const object_call *)work;
    if (index >= self->incoming_count)
        return (pyc_object){0};
    return (pyc_object){self->incoming[index].pieces + 1, self->incoming[index].piece_count - 1};
}

static object_call plan(const pyc_team *team, pyc_collective collective, int32_t root) {
    bool is_root = root == team->rank;
    size_t share = ALL_HEADS_BYTES / (size_t)team->size / LEAST_HEAD_BYTES * LEAST_HEAD_BYTES;
    object_call self = {.collective = collective,
                        .root = root,
                        .head_bytes =
                            PYC_MAX(PYC_MIN(share, PYC_OBJECT_HEAD_BYTES), LEAST_HEAD_BYTES)};
    if (collective == PYC_COLLECTIVE_BROADCAST) {
        self.head_bytes = PYC_OBJECT_HEAD_BYTES;
        self.outgoing_count = is_root;
        self.incoming_count = self.head_count = !is_root;
    } else if (collective == PYC_COLLECTIVE_SCATTER) {
        self.outgoing_count = is_root ? team->size : 0;
        self.incoming_count = self.head_count = 1;
    } else {
        self.outgoing_count = 1;
        self.head_count = team->size;
        self.incoming_count = is_root || collective == PYC_COLLECTIVE_ALL_GATHER ? team->size : 0;
    }
    return self;
}

/* Gives the next `bytes` of the request's memory. */
static void *carve(char **next, size_t bytes) {
    return (*next += bytes) - bytes;
}

static object_call *new_call(const pyc_team *team, const object_call *planned,
                             const pyc_object *given) {
    size_t outgoing = (size_t)planned->outgoing_count, incoming = (size_t)planned->incoming_count;
    size_t heads = (size_t)planned->head_count, size = (size_t)team->size, pieces = outgoing;
    for (size_t i = 0; i < outgoing; i++)
        pieces += (size_t)given[i].count;
    object_call *self = malloc(sizeof *self + (outgoing + heads) * planned->head_bytes +
                               (outgoing + incoming) * sizeof(object) + size * sizeof(pyc_part) +
                               pieces * (sizeof(pyc_part) + sizeof(uint64_t)));
    if (!self)
        return NULL;
    *self = *planned;
    char *next = (char *)(self + 1);
    self->outgoing_heads = carve(&next, outgoing * self->head_bytes);
    self->heads = carve(&next, heads * self->head_bytes);
    self->outgoing = carve(&next, outgoing * sizeof(object));
    self->incoming = memset(carve(&next, incoming * sizeof(object)), 0, incoming * sizeof(object));
    self->blocks = carve(&next, size * sizeof(pyc_part));
    for (size_t i = 0; i < outgoing; i++) {
        size_t count = (size_t)given[i].count;
        uint64_t *lengths = carve(&next, count * sizeof *lengths);
        pyc_part *own = carve(&next, (count + 1) * sizeof *own);
        own[0] = (pyc_part){lengths, count * sizeof *lengths};
        for (size_t part = 0; part < count; part++)
            lengths[part] = (own[part + 1] = given[i].parts[part]).count;
        self->outgoing[i] = (object){.pieces = own, .piece_count = given[i].count + 1};
    }
    return self;
}

pyc_status pyc_group_start_objects(pyc_group *group, pyc_collective collective, int32_t root,
                                   const pyc_object *objects, int32_t count, pyc_work **work) {
    PYC_TRY(pyc_group_check_owner(group));
    const pyc_team *team = &group->team;
    object_call planned = plan(team, collective, root);
    if (root < 0 || root >= team->size || count != planned.outgoing_count)
        return pyc_fail(PYC_ERROR_VALUE, "the root or the number of objects is out of range");
    object_call *self = new_call(team, &planned, objects);
    if (!self)
        return pyc_group_start_collective(group, NULL, work);
    pyc_coll_request_init(&self->request, resume, false, NULL);
    self->request.work.on_end = release_unless_succeeded;
    self->request.is_small = true;
    self->request.call = (pyc_call){.collective = collective,
                                    .dtype = PYC_DTYPE_UINT8,
                                    .root = root,
                                    .intent = PYC_INTENT_OBJECTS};
    write_heads(self);
    describe_head_call(self, team);
    return pyc_group_start_collective(group, &self->request, work);
}
