#include "buffer.h"

#include <stdlib.h>

/* Smaller parts are copied into a bytearray. */
enum { SMALLEST_BLOCK_BYTES = 4096 };

typedef struct {
    PyObject ob_base;
    pyc_part part;
} block;

static PyTypeObject *block_type;

static int get_buffer(PyObject *self, Py_buffer *view, int flags) {
    const pyc_part *part = &((block *)self)->part;
    return PyBuffer_FillInfo(view, self, part->data, (Py_ssize_t)part->count, 0, flags);
}

static void free_block(PyObject *self) {
    free(((block *)self)->part.data);
    PyObject_Free(self);
    Py_DECREF(block_type);
}

PyObject *pyc_python_take_part(pyc_part *part) {
    if (part->count < SMALLEST_BLOCK_BYTES)
        return PyByteArray_FromStringAndSize(part->data, (Py_ssize_t)part->count);
    block *owner = PyObject_New(block, block_type);
    if (owner) {
        owner->part = *part;
        part->data = NULL;
    }
    return (PyObject *)owner;
}

void pyc_python_free(void *data) {
    free(data);
}

int pyc_python_add_buffers(void) {
    static PyType_Slot slots[] = {
        {Py_bf_getbuffer, get_buffer}, {Py_tp_dealloc, free_block}, {0, NULL}};
    static PyType_Spec spec = {"pyc10d._native.Block", sizeof(block), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return !(block_type = (PyTypeObject *)PyType_FromSpec(&spec));
}
