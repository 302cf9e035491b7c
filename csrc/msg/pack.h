/* The links and the kernels take elements that lie side by side, in this machine's byte order.
 * Any other array is packed before its call, and unpacked after it. */
#ifndef PYC_MSG_PACK_H
#define PYC_MSG_PACK_H

#include "include/pyc10d_binding.h"

/* One of a call's arrays. */
typedef struct {
    pyc_array array;
    bool is_packed;
    char *place;       /* what the core works on: the array's data, or its packed copy */
    char *start, *end; /* of the memory that the array spans */
} pyc_buffer;

static inline uint64_t pyc_array_bytes(const pyc_array *array) {
    return array->count * array->item_bytes;
}

static inline bool pyc_array_needs_packing(const pyc_array *array) {
    return array->count && (array->axes || (array->element && array->element->byte_map));
}

/* The array's shape and strides are copied to *axes, which moves past them. */
void pyc_buffer_init(pyc_buffer *buffer, const pyc_array *array, int64_t **axes);
/* Marks for packing whatever a call would overwrite while it still needs it. `spared` is an input
 * that may share memory with its own output. `order` has room for the outputs. Returns whether
 * outputs overlap each other. */
bool pyc_buffers_separate(pyc_buffer *outputs, int64_t output_count, pyc_buffer *inputs,
                          int64_t input_count, const pyc_buffer *spared, pyc_buffer **order);

/* Each does nothing unless the buffer is packed. */
void pyc_pack(const pyc_buffer *buffer);
void pyc_unpack(const pyc_buffer *buffer);

#endif
