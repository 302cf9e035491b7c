#include "msg/pack.h"

#include <stdlib.h>
#include <string.h>

static const uint32_t *byte_map_of(const pyc_array *array) {
    return array->element ? array->element->byte_map : NULL;
}

void pyc_buffer_init(pyc_buffer *buffer, const pyc_array *array, int64_t **axes) {
    buffer->array = *array;
    buffer->is_packed = pyc_array_needs_packing(array);
    buffer->place = buffer->start = array->data;
    buffer->end =
        array->data + (array->axes && array->count ? array->item_bytes : pyc_array_bytes(array));
    if (!array->axes || !array->count)
        return;
    size_t bytes = (size_t)array->axes * sizeof **axes;
    buffer->array.shape = memcpy(*axes, array->shape, bytes);
    buffer->array.strides = memcpy(*axes + array->axes, array->strides, bytes);
    *axes += 2 * array->axes;
    for (int32_t axis = 0; axis < array->axes; axis++)
        *(array->strides[axis] < 0 ? &buffer->start : &buffer->end) +=
            (array->shape[axis] - 1) * array->strides[axis];
}

/* ---- Overlaps ---- */

static int by_start(const void *left, const void *right) {
    const pyc_buffer *const *a = left, *const *b = right;
    return ((*a)->start > (*b)->start) - ((*a)->start < (*b)->start);
}

/* `sorted` do not overlap each other. */
static bool overlaps_any(const pyc_buffer *buffer, pyc_buffer *const *sorted, int64_t count) {
    int64_t before = 0; /* how many start before the buffer's end */
    for (int64_t step; count; count = step) {
        step = count / 2;
        if (sorted[before + step]->start < buffer->end) {
            before += step + 1;
            step = count - step - 1;
        }
    }
    return before && sorted[before - 1]->end > buffer->start;
}

bool pyc_buffers_separate(pyc_buffer *outputs, int64_t output_count, pyc_buffer *inputs,
                          int64_t input_count, const pyc_buffer *spared, pyc_buffer **order) {
    int64_t count = 0;
    bool is_sorted = true, do_overlap = false;
    for (pyc_buffer *each = outputs; each < outputs + output_count; each++) {
        if (!each->array.count)
            continue;
        is_sorted &= !count || order[count - 1]->start <= each->start;
        order[count++] = each;
    }
    if (!is_sorted)
        qsort(order, (size_t)count, sizeof *order, by_start);
    for (int64_t i = 1; i < count; i++)
        do_overlap |= order[i - 1]->end > order[i]->start;
    for (int64_t i = 0; do_overlap && i < count; i++)
        order[i]->is_packed = true;
    for (pyc_buffer *each = inputs; !do_overlap && each < inputs + input_count; each++)
        each->is_packed |= each != spared && each->array.count && overlaps_any(each, order, count);
    return do_overlap;
}

/* ---- Copying ---- */

typedef struct {
    char *target;
    const char *source;
    int64_t target_stride, source_stride;
    uint64_t count;
} row;

static inline void copy_items(row items, size_t item_bytes) {
    for (; items.count--; items.target += items.target_stride, items.source += items.source_stride)
        memcpy(items.target, items.source, item_bytes);
}

static void convert_items(row items, size_t item_bytes, const uint32_t *byte_map) {
    for (; items.count--;
         items.target += items.target_stride, items.source += items.source_stride) {
        for (size_t i = 0; i < item_bytes; i++)
            items.target[i] = (char)(items.source[byte_map[i] % PYC_FLIP_SIGN] ^
                                     (byte_map[i] & PYC_FLIP_SIGN ? 0x80 : 0));
    }
}

/* Returns where the next row is packed. */
static char *copy_row(const pyc_array *array, char *stored, int64_t stride, uint64_t count,
                      char *packed, bool packs) {
    size_t bytes = array->item_bytes;
    row items = packs ? (row){packed, stored, (int64_t)bytes, stride, count}
                      : (row){stored, packed, stride, (int64_t)bytes, count};
    if (byte_map_of(array))
        convert_items(items, bytes, byte_map_of(array));
    else if (stride == (int64_t)bytes)
        memcpy(items.target, items.source, count * bytes);
    else if (bytes == 8) /* a constant size makes each copy one instruction */
        copy_items(items, 8);
    else if (bytes == 4)
        copy_items(items, 4);
    else if (bytes == 2)
        copy_items(items, 2);
    else if (bytes == 1)
        copy_items(items, 1);
    else
        copy_items(items, bytes);
    return packed + count * bytes;
}

static char *copy_axis(const pyc_array *array, int32_t axis, char *stored, char *packed,
                       bool packs) {
    if (!array->axes)
        return copy_row(array, stored, (int64_t)array->item_bytes, array->count, packed, packs);
    if (axis + 1 == array->axes)
        return copy_row(array, stored, array->strides[axis], (uint64_t)array->shape[axis], packed,
                        packs);
    for (int64_t index = 0; index < array->shape[axis]; index++)
        packed = copy_axis(array, axis + 1, stored + index * array->strides[axis], packed, packs);
    return packed;
}

void pyc_pack(const pyc_buffer *buffer) {
    if (buffer->is_packed && buffer->array.count)
        copy_axis(&buffer->array, 0, buffer->array.data, buffer->place, true);
}

void pyc_unpack(const pyc_buffer *buffer) {
    if (buffer->is_packed && buffer->array.count)
        copy_axis(&buffer->array, 0, buffer->array.data, buffer->place, false);
}
