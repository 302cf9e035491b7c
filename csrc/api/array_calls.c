/* The one way in for calls on a binding's arrays. By the call's row of the table, it checks their
 * shapes, and makes a request that packs whichever of them the core cannot use in place. */
#include "api/calls.h"
#include "msg/pack.h"
#include "schedule/shape.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define BUCKET_BYTES (1 * PYC_MIB)
/* Two copies of more than this cost more than a call of its own. */
#define LARGEST_COALESCED_BYTES (64 * PYC_KIB)

/* ---- Shapes ---- */

static pyc_status check_array(const pyc_array *array, const pyc_array *first, bool is_written) {
    if (array != first &&
        (array->dtype != first->dtype ||
         (array->dtype == PYC_DTYPE_BYTES &&
          memcmp(array->element->label, first->element->label, sizeof array->element->label))))
        return pyc_fail(
            PYC_ERROR_TYPE, "all arrays of a call must have one dtype, but there are %s and %s",
            pyc_element_name(first->dtype, first), pyc_element_name(array->dtype, array));
    if (is_written && array->is_read_only)
        return pyc_fail(PYC_ERROR_VALUE,
                        "the array is read-only, but the call writes to it; pass a copy");
    for (int32_t axis = 0; is_written && array->count && axis < array->axes; axis++) {
        if (array->strides[axis] == 0 && array->shape[axis] > 1)
            return pyc_fail(
                PYC_ERROR_VALUE,
                "the array repeats its elements, but the call writes to it; pass a copy");
    }
    return PYC_OK;
}

static pyc_status check_length(const char *name, const char *suffix, int64_t length, int32_t size) {
    if (length == size)
        return PYC_OK;
    return pyc_fail(PYC_ERROR_VALUE,
                    "%s%s must have one entry per rank, %d in all, but has %" PRId64, name, suffix,
                    size, length);
}

static pyc_status check_splits(const char *name, const pyc_operand *operand, int32_t size) {
    uint64_t rows = operand->arrays->rows, total = 0;
    if (!operand->split_count && rows % (uint64_t)size)
        return pyc_fail(PYC_ERROR_VALUE,
                        "the %s's first axis, of length %" PRIu64
                        ", does not divide among %d ranks; pass %s_split_sizes",
                        name, rows, size, name);
    if (!operand->split_count)
        return PYC_OK;
    PYC_TRY(check_length(name, "_split_sizes", operand->split_count, size));
    for (int32_t rank = 0; rank < size && total <= rows; rank++)
        total += PYC_MIN((uint64_t)operand->splits[rank], rows + 1);
    if (total == rows)
        return PYC_OK;
    pyc_error error = {.status = PYC_ERROR_VALUE};
    pyc_error_append(&error,
                     "%s_split_sizes must be 0 or more and add up to %" PRIu64
                     ", the length of the %s's first axis, but are [",
                     name, rows, name);
    for (int32_t rank = 0; rank < size; rank++)
        pyc_error_append(&error, "%" PRId64 "%s", operand->splits[rank],
                         rank + 1 < size ? ", " : "]");
    return pyc_fail_with(&error);
}

/* `block` is the call's lone block, if it has one. */
static pyc_status check_layout(const pyc_team *team, const pyc_operand_spec *spec,
                               const pyc_operand *operand, bool is_absent, const pyc_array *block) {
    if (is_absent && operand->count)
        return pyc_fail(PYC_ERROR_VALUE, "%s is for the root alone; pass None on the other ranks",
                        spec->parameter);
    if (spec->layout == PYC_LAYOUT_LIST && !is_absent)
        return check_length(spec->parameter, "", operand->count, team->size);
    if (spec->layout == PYC_LAYOUT_SPLIT)
        return check_splits(spec->parameter, operand, team->size);
    if (spec->layout == PYC_LAYOUT_ARRAY && !is_absent && operand->arrays->count != block->count)
        return pyc_fail(PYC_ERROR_VALUE,
                        "%s must have %" PRIu64 " elements, as the input has, not %" PRIu64,
                        spec->parameter, block->count, operand->arrays->count);
    if (spec->layout == PYC_LAYOUT_STACKED &&
        operand->arrays->count != block->count * (uint64_t)team->size)
        return pyc_fail(PYC_ERROR_VALUE,
                        "%s must have %d blocks of %" PRIu64 " elements, not %" PRIu64
                        " elements. For uneven blocks, use the call that takes a list.",
                        spec->parameter, team->size, block->count, operand->arrays->count);
    return PYC_OK;
}

static const pyc_array *lone_block(const pyc_arguments *given) {
    return given->spec->input.layout == PYC_LAYOUT_ARRAY    ? given->input.arrays
           : given->spec->output.layout == PYC_LAYOUT_ARRAY ? given->output.arrays
                                                            : NULL;
}

static const pyc_array *first_array(const pyc_arguments *given) {
    return given->input.count    ? given->input.arrays
           : given->output.count ? given->output.arrays
                                 : NULL;
}

static pyc_status check_collective(const pyc_team *team, const pyc_arguments *given, bool writes) {
    const pyc_call_spec *spec = given->spec;
    const pyc_shape *shape = pyc_shape_of(spec->collective);
    const pyc_array *first = first_array(given), *outputs = given->output.arrays;
    bool is_coalesced = spec->output.layout == PYC_LAYOUT_COALESCED;
    bool has_kernel = shape->reduces && given->op != PYC_OP_COUNT;
    if (spec->input.layout) {
        bool is_root = given->peer == team->rank;
        PYC_TRY(check_layout(team, &spec->output, &given->output,
                             shape->data == PYC_ALL_BLOCKS_AT_ROOT && !is_root, lone_block(given)));
        PYC_TRY(check_layout(team, &spec->input, &given->input,
                             shape->input == PYC_ALL_BLOCKS_AT_ROOT && !is_root,
                             lone_block(given)));
    }
    for (int64_t i = 0; i < given->input.count; i++)
        PYC_TRY(check_array(&given->input.arrays[i], first, false));
    for (int64_t i = 0; i < given->output.count; i++) {
        PYC_TRY(check_array(&outputs[i], is_coalesced ? &outputs[i] : first, writes));
        if (has_kernel)
            PYC_TRY(pyc_check_op(given->op, outputs[i].dtype, &outputs[i]));
    }
    return PYC_OK;
}

/* ---- A collective ---- */

/* Its buffers, tables and axes follow it. */
typedef struct {
    pyc_coll_request request;
    pyc_buffer *buffers; /* the outputs, and then the inputs */
    int64_t output_count, input_count;
    bool reads_output, writes_output;
    char *packed; /* NULL if no buffer is */

    /* Of a coalesced call: the outputs, bucket after bucket, and where each bucket ends. */
    pyc_buffer **order;
    int64_t *bucket_ends, bucket_count;
    bool do_overlap; /* so all are read before any is written */
} array_call;

/* In the core's units. */
static uint64_t count_of(const pyc_array *array) {
    return array->dtype == PYC_DTYPE_BYTES ? pyc_array_bytes(array) : array->count;
}

static void free_packed(pyc_work *work, bool has_succeeded) {
    (void)has_succeeded;
    free(((array_call *)work)->packed);
}

static pyc_status allocate_packed(array_call *self, uint64_t bytes) {
    if (bytes && !(self->packed = malloc(bytes)))
        return pyc_fail_errno("make a contiguous copy of an array");
    self->request.work.on_end = bytes ? free_packed : NULL;
    return PYC_OK;
}

/* Arrays are packed only when the call's turn has come: those ahead of it may write to them. */
static pyc_status resume_call(pyc_coll_request *request, pyc_task *task) {
    array_call *self = (array_call *)request;
    if (request->stage > 0) {
        for (int64_t i = 0; self->packed && self->writes_output && i < self->output_count; i++)
            pyc_unpack(&self->buffers[i]);
        return PYC_OK;
    }
    for (int64_t i = self->reads_output ? 0 : self->output_count;
         self->packed && i < self->output_count + self->input_count; i++)
        pyc_pack(&self->buffers[i]);
    return pyc_task_begin_call(task, &request->call);
}

/* Where the operand holds this rank's block, unless it is cut by rows. */
static char *own_block(const pyc_team *team, pyc_layout layout, const pyc_buffer *buffers) {
    if (layout == PYC_LAYOUT_LIST)
        return buffers[team->rank].array.data;
    uint64_t block_bytes =
        layout == PYC_LAYOUT_STACKED ? pyc_array_bytes(&buffers->array) / (uint64_t)team->size : 0;
    return buffers->array.data + block_bytes * (uint64_t)team->rank;
}

/* A lone block may be the very memory of this rank's block on the other side. */
static const pyc_buffer *harmless_alias(const pyc_team *team, const pyc_arguments *given,
                                        const array_call *self) {
    pyc_layout output = given->spec->output.layout, input = given->spec->input.layout;
    const pyc_buffer *outputs = self->buffers, *inputs = outputs + self->output_count;
    if (!lone_block(given) || !self->output_count || !self->input_count ||
        outputs[output == PYC_LAYOUT_LIST ? team->rank : 0].is_packed ||
        own_block(team, output, outputs) != own_block(team, input, inputs))
        return NULL;
    return &inputs[input == PYC_LAYOUT_LIST ? team->rank : 0];
}

/* Gives the table of parts, if the layout has one, and else sets *data. */
static const pyc_part *place(int32_t size, pyc_layout layout, const pyc_operand *operand,
                             const pyc_buffer *buffers, pyc_part *parts, void **data) {
    if (!operand->count)
        return NULL;
    if (layout == PYC_LAYOUT_LIST) {
        for (int32_t rank = 0; rank < size; rank++)
            parts[rank] = (pyc_part){buffers[rank].place, count_of(&buffers[rank].array)};
        return parts;
    }
    if (layout != PYC_LAYOUT_SPLIT) {
        *data = buffers->place;
        return NULL;
    }
    const pyc_array *whole = &buffers->array;
    uint64_t row_count = count_of(whole) / PYC_MAX(whole->rows, 1);
    char *start = buffers->place;
    for (int32_t rank = 0; rank < size; rank++) {
        uint64_t rows =
            operand->split_count ? (uint64_t)operand->splits[rank] : whole->rows / (uint64_t)size;
        parts[rank] = (pyc_part){start, rows * row_count};
        start += parts[rank].count * pyc_dtype_bytes(whole->dtype);
    }
    return parts;
}

static pyc_status plan_call(const pyc_team *team, const pyc_arguments *given, array_call *self,
                            pyc_part *tables) {
    pyc_buffer *outputs = self->buffers, *inputs = outputs + self->output_count;
    pyc_buffer *end = inputs + self->input_count;
    if (end - outputs > 1)
        pyc_buffers_separate(outputs, self->output_count, inputs, self->input_count,
                             harmless_alias(team, given, self), self->order);
    uint64_t bytes = 0;
    for (const pyc_buffer *each = outputs; each < end; each++)
        bytes += each->is_packed ? pyc_array_bytes(&each->array) : 0;
    PYC_TRY(allocate_packed(self, bytes));
    for (pyc_buffer *each = outputs; bytes && each < end; each++) {
        if (each->is_packed)
            each->place = self->packed + (bytes -= pyc_array_bytes(&each->array));
    }

    pyc_call *call = &self->request.call;
    void *input = NULL;
    call->count = lone_block(given) ? count_of(lone_block(given)) : 0;
    call->data_parts =
        place(team->size, given->spec->output.layout, &given->output, outputs, tables, &call->data);
    call->input_parts = place(team->size, given->spec->input.layout, &given->input, inputs,
                              tables + team->size, &input);
    call->input = input;
    return PYC_OK;
}

/* ---- A coalesced one: a call for each bucket ---- */

static void copy_buckets(const array_call *self, int64_t first, int64_t last,
                         void (*copy)(const pyc_buffer *)) {
    for (int64_t i = first ? self->bucket_ends[first - 1] : 0; i < self->bucket_ends[last]; i++)
        copy(self->order[i]);
}

static pyc_status resume_coalesced(pyc_coll_request *request, pyc_task *task) {
    array_call *self = (array_call *)request;
    int64_t bucket = request->stage, last = self->bucket_count - 1;
    if (self->do_overlap ? bucket > last : bucket > 0)
        copy_buckets(self, self->do_overlap ? 0 : bucket - 1, bucket - 1, pyc_unpack);
    if (bucket > last)
        return PYC_OK;
    if (!self->do_overlap || bucket == 0)
        copy_buckets(self, bucket, self->do_overlap ? last : bucket, pyc_pack);
    pyc_call *call = &request->call;
    int64_t start = bucket ? self->bucket_ends[bucket - 1] : 0;
    call->data = self->order[start]->place;
    call->dtype = self->order[start]->array.dtype;
    call->count = 0;
    for (int64_t i = start; i < self->bucket_ends[bucket]; i++)
        call->count += self->order[i]->array.count;
    return pyc_task_begin_call(task, call);
}

/* `words` has five for each output, of which the first are kept. */
static void sort_into_buckets(array_call *self, int64_t *words) {
    int64_t count = self->output_count, *kinds = words, *bytes = words + count;
    int64_t *buckets = words + 2 * count, kind_of[PYC_DTYPE_COUNT] = {0}, kind_count = 0;
    uint64_t hash = 0;
    for (int64_t i = 0; i < count; i++) {
        const pyc_array *array = &self->buffers[i].array;
        if (!kind_of[array->dtype])
            kind_of[array->dtype] = ++kind_count;
        kinds[i] = kind_of[array->dtype] - 1;
        bytes[i] = (int64_t)pyc_array_bytes(array);
        hash = pyc_hash_word(pyc_hash_word(hash + 1, array->dtype), array->count);
    }
    /* Or lists with equal totals would pass for equal. */
    char *label = self->request.call.type_label;
    for (size_t i = 0; i < sizeof self->request.call.type_label; i++, hash >>= 5)
        label[i] = i ? "0123456789abcdefghijklmnopqrstuv"[hash % 32] : '#';
    self->bucket_count = pyc_assign_buckets(count, kinds, bytes, BUCKET_BYTES,
                                            LARGEST_COALESCED_BYTES, buckets, words + 3 * count);

    int64_t *ends = self->bucket_ends = memset(words, 0, (size_t)count * sizeof *words);
    for (int64_t i = 0; i < count; i++) {
        if (buckets[i] + 1 < count)
            ends[buckets[i] + 1]++;
    }
    for (int64_t bucket = 1; bucket < self->bucket_count; bucket++)
        ends[bucket] += ends[bucket - 1]; /* its start, until it has been filled */
    for (int64_t i = 0; i < count; i++)
        self->order[ends[buckets[i]]++] = &self->buffers[i];
}

/* Returns the bytes that the packed buffers need, and places them if there is memory for that. */
static uint64_t place_buckets(array_call *self) {
    uint64_t offset = 0, most = 0;
    for (int64_t bucket = 0, i = 0; bucket < self->bucket_count; bucket++) {
        bool has_several = self->bucket_ends[bucket] - i > 1;
        for (offset *= self->do_overlap; i < self->bucket_ends[bucket]; i++) {
            pyc_buffer *buffer = self->order[i];
            if (!(buffer->is_packed |= has_several))
                continue;
            if (self->packed)
                buffer->place = self->packed + offset;
            offset += pyc_array_bytes(&buffer->array);
        }
        most = PYC_MAX(most, offset);
    }
    return most;
}

static pyc_status plan_coalesced(array_call *self, int64_t *words) {
    self->request.resume = resume_coalesced;
    self->do_overlap =
        pyc_buffers_separate(self->buffers, self->output_count, NULL, 0, NULL, self->order);
    sort_into_buckets(self, words);
    PYC_TRY(allocate_packed(self, place_buckets(self)));
    place_buckets(self);
    return PYC_OK;
}

/* ---- Making the request ---- */

static size_t axis_words(const pyc_operand *operand, uint64_t *total_bytes) {
    size_t words = 0;
    for (int64_t i = 0; i < operand->count; i++) {
        words += 2 * (size_t)operand->arrays[i].axes;
        *total_bytes += pyc_array_bytes(&operand->arrays[i]);
    }
    return words;
}

static pyc_call call_of(const pyc_arguments *given) {
    const pyc_array *first = first_array(given);
    pyc_call call = {.collective = given->spec->collective,
                     .algorithm = given->algorithm,
                     .dtype = first ? first->dtype : 0,
                     .op = given->op % PYC_OP_COUNT,
                     .root = given->peer,
                     .intent = given->intent,
                     .factor = given->factor,
                     .timeout_ns = given->timeout_ns};
    bool is_labelled = given->label[0] || call.dtype != PYC_DTYPE_BYTES;
    memcpy(call.type_label, is_labelled ? given->label : first->element->label,
           sizeof call.type_label);
    return call;
}

static pyc_status make_collective(const pyc_team *team, const pyc_arguments *given,
                                  array_call **result) {
    const pyc_call_spec *spec = given->spec;
    bool writes = pyc_call_spec_writes(spec, given->peer == team->rank);
    PYC_TRY(check_collective(team, given, writes));

    uint64_t total_bytes = 0;
    size_t outputs = (size_t)given->output.count, buffers = outputs + (size_t)given->input.count;
    bool is_coalesced = spec->output.layout == PYC_LAYOUT_COALESCED && outputs;
    size_t parts = spec->input.layout ? 2 * (size_t)team->size : 0;
    size_t words = axis_words(&given->output, &total_bytes) +
                   axis_words(&given->input, &total_bytes) + (is_coalesced ? 5 * outputs : 0);
    array_call *self = *result =
        malloc(sizeof *self + buffers * sizeof(pyc_buffer) + outputs * sizeof(pyc_buffer *) +
               parts * sizeof(pyc_part) + words * sizeof(int64_t));
    if (!self)
        return pyc_fail_errno("allocate a call");
    pyc_coll_request_init(&self->request, resume_call, given->is_background, given->reservation);
    self->request.is_small = total_bytes <= PYC_SMALL_CALL_BYTES;
    self->request.call = call_of(given);
    self->buffers = (pyc_buffer *)(self + 1);
    self->order = (pyc_buffer **)(self->buffers + buffers);
    self->output_count = given->output.count;
    self->input_count = given->input.count;
    self->reads_output = !spec->input.layout && (spec->writers != PYC_WRITTEN_OFF_ROOT || !writes);
    self->writes_output = writes && !(spec->collective == PYC_COLLECTIVE_EXSCAN && team->rank == 0);
    self->packed = NULL;
    pyc_part *tables = (pyc_part *)(self->order + outputs);
    int64_t *next_word = (int64_t *)(tables + parts);
    for (size_t i = 0; i < buffers; i++)
        pyc_buffer_init(&self->buffers[i],
                        i < outputs ? &given->output.arrays[i] : &given->input.arrays[i - outputs],
                        &next_word);
    PYC_TRY(is_coalesced ? plan_coalesced(self, next_word) : plan_call(team, given, self, tables));
    return pyc_check_call(team, &self->request.call, first_array(given));
}

static void discard(array_call *call) {
    if (call)
        free(call->packed);
    free(call);
}

/* ---- A transfer ---- */

/* Its axes and its packed copy follow it. */
typedef struct {
    pyc_p2p_request request;
    pyc_buffer buffer;
} array_transfer;

static void unpack_received(pyc_work *work, bool has_succeeded) {
    if (has_succeeded)
        pyc_unpack(&((array_transfer *)work)->buffer);
}

/* `array` is NULL for a receive that has none. */
static inline pyc_status describe_transfer(const pyc_team *team, const pyc_arguments *given,
                                           const pyc_array *array, bool is_send, pyc_p2p_op *op) {
    bool is_second = !is_send && given->spec->source;
    *op = (pyc_p2p_op){.is_send = is_send,
                       .peer = is_second ? given->source : given->peer,
                       .tag = is_second ? given->receive_tag : given->tag,
                       .dtype = array && !given->label[0] ? array->dtype : PYC_DTYPE_BYTES,
                       .flags = given->spec->flags | given->flags};
    if (op->tag == PYC_ANY_TAG)
        op->flags |= PYC_RECEIVE_ANY_TAG;
    if (op->dtype == PYC_DTYPE_BYTES)
        memcpy(op->type_label, array && !given->label[0] ? array->element->label : given->label,
               sizeof op->type_label);
    if (array) {
        op->count = op->dtype == PYC_DTYPE_BYTES ? pyc_array_bytes(array) : array->count;
        PYC_TRY(check_array(array, array, !is_send));
    }
    return pyc_check_transfer(team, op, given->is_background || given->spec->source);
}

/* NULL without memory. With `must_pack` it works on a copy, even of a contiguous array. */
static inline array_transfer *new_transfer(pyc_p2p_op *op, const pyc_array *array,
                                           bool is_background, bool must_pack) {
    size_t axis_bytes = 2 * (size_t)array->axes * sizeof(int64_t);
    must_pack |= pyc_array_needs_packing(array);
    array_transfer *self =
        malloc(sizeof *self + axis_bytes + (must_pack ? pyc_array_bytes(array) : 0));
    if (!self)
        return NULL;
    pyc_buffer_init(&self->buffer, array, &(int64_t *){(int64_t *)(self + 1)});
    if ((self->buffer.is_packed = must_pack))
        self->buffer.place = (char *)(self + 1) + axis_bytes;
    op->data = self->buffer.place;
    pyc_p2p_request_init(&self->request, op, is_background);
    if (array->dtype == PYC_DTYPE_BYTES)
        self->request.header.item_bytes = (uint32_t)array->item_bytes;
    /* What a shorter send leaves of the array must stay as it is. */
    if (must_pack && (op->is_send || op->flags & PYC_RECEIVE_SHORTER))
        pyc_pack(&self->buffer);
    if (must_pack && !op->is_send)
        self->request.work.on_end = unpack_received;
    return self;
}

static pyc_status submit_sendrecv(pyc_group *group, const pyc_arguments *given, pyc_work **work) {
    const pyc_array *input = given->input.arrays, *output = given->output.arrays;
    pyc_p2p_op sent, received;
    PYC_TRY(describe_transfer(&group->team, given, input, true, &sent));
    PYC_TRY(describe_transfer(&group->team, given, output, false, &received));
    if (!work)
        return PYC_OK;
    array_transfer *receive = new_transfer(&received, output, given->is_background, false);
    bool do_overlap = receive && input->data < receive->buffer.end &&
                      receive->buffer.start < input->data + pyc_array_bytes(input);
    array_transfer *send = new_transfer(&sent, input, given->is_background, do_overlap);
    return pyc_group_post_pair(group, (pyc_p2p_request *)send, (pyc_p2p_request *)receive, work);
}

/* Only checks it unless there is a place for the work. */
static pyc_status submit_transfer(pyc_group *group, const pyc_arguments *given, pyc_work **work) {
    static const pyc_array no_array;
    if (given->spec->source)
        return submit_sendrecv(group, given, work);
    const pyc_array *array = first_array(given);
    pyc_p2p_op op;
    PYC_TRY(describe_transfer(&group->team, given, array, given->input.count, &op));
    if (!work)
        return PYC_OK;
    array_transfer *self =
        new_transfer(&op, array ? array : &no_array, given->is_background, false);
    return pyc_group_post(group, (pyc_p2p_request *)self, work);
}

/* ---- The entries ---- */

pyc_status pyc_group_check(pyc_group *group, const pyc_arguments *arguments) {
    if (arguments->spec->collective == PYC_COLLECTIVE_COUNT)
        return submit_transfer(group, arguments, NULL);
    array_call *call = NULL;
    pyc_status status = make_collective(&group->team, arguments, &call);
    discard(call);
    return status;
}

pyc_status pyc_group_submit(pyc_group *group, const pyc_arguments *arguments, pyc_work **work) {
    if (!pyc_group_is_ours(group))
        return pyc_group_check_owner(group);
    if (arguments->spec->collective == PYC_COLLECTIVE_COUNT)
        return submit_transfer(group, arguments, work);
    array_call *call = NULL;
    if (make_collective(&group->team, arguments, &call) == PYC_OK)
        return pyc_group_start_collective(group, &call->request, work);
    discard(call);
    return pyc_group_fail_to_start(group);
}
