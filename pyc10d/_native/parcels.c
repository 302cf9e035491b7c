/* The courier's calls, on Python's buffers. Each returns a status in place of raising, and keeps
 * the GIL if it need not wait: getting that back from a busy thread takes milliseconds. */
#include <Python.h>

#include "include/pyc10d.h"
#include "parcels.h"

#include <stdlib.h>

/* Smaller parts are copied into a bytearray. */
enum { SMALLEST_BLOCK_BYTES = 4096, FEW_PARTS = 4 };

/* ---- A received part, as a writable buffer that owns its memory ---- */

typedef struct {
    PyObject ob_base;
    pyc_part part;
} block;

static PyTypeObject *block_type;

static int lend_block(PyObject *self, Py_buffer *view, int flags) {
    const pyc_part *part = &((block *)self)->part;
    return PyBuffer_FillInfo(view, self, part->data, (Py_ssize_t)part->count, 0, flags);
}

static void free_block(PyObject *self) {
    free(((block *)self)->part.data);
    PyObject_Free(self);
    Py_DECREF(block_type);
}

static PyObject *take_part(pyc_part *part) {
    if (part->count < SMALLEST_BLOCK_BYTES)
        return PyByteArray_FromStringAndSize(part->data, (Py_ssize_t)part->count);
    block *owner = PyObject_New(block, block_type);
    if (owner) {
        owner->part = *part;
        part->data = NULL;
    }
    return (PyObject *)owner;
}

/* (peer, kind, id, parts). Frees the parcel. */
static PyObject *unwrap(pyc_parcel *parcel) {
    /* A finalizer could wait for this very message. */
    int was_collecting = PyGC_Disable();
    PyObject *parts = PyList_New(parcel->part_count);
    for (uint32_t i = 0; parts && i < parcel->part_count; i++) {
        PyObject *part = take_part(&parcel->parts[i]);
        if (!part || PyList_SetItem(parts, i, part) != 0)
            Py_CLEAR(parts);
    }
    if (!parts) {
        PyErr_Clear();
        parcel->kind |= PYC_PARCEL_TOO_LARGE;
        parts = PyList_New(0);
    }
    PyObject *result =
        Py_BuildValue("iIKN", parcel->peer, parcel->kind, (unsigned long long)parcel->id, parts);
    pyc_parcel_free(parcel);
    if (was_collecting)
        PyGC_Enable();
    return result;
}

/* ---- A parcel to send ---- */

typedef struct {
    pyc_courier *courier;
    pyc_parcel parcel;
    int64_t timeout_ns;
    Py_buffer *views, few_views[FEW_PARTS];
    pyc_part few_parts[FEW_PARTS];
} outgoing;

static void release(outgoing *sent) {
    for (uint32_t i = 0; i < sent->parcel.part_count; i++)
        PyBuffer_Release(&sent->views[i]);
    if (sent->views != sent->few_views) {
        free(sent->views);
        free(sent->parcel.parts);
    }
}

/* (courier, peer, tray, kind, id, parts, timeout_ns) */
static bool wrap(PyObject *const *arguments, Py_ssize_t count, outgoing *sent) {
    if (count != 7)
        return PyErr_BadArgument();
    sent->courier = PyCapsule_GetPointer(arguments[0], NULL);
    sent->parcel = (pyc_parcel){.peer = (int32_t)PyLong_AsLong(arguments[1]),
                                .tray = (pyc_tray)PyLong_AsLong(arguments[2]),
                                .kind = (uint32_t)PyLong_AsLong(arguments[3]),
                                .id = PyLong_AsUnsignedLongLong(arguments[4])};
    sent->timeout_ns = PyLong_AsLongLong(arguments[6]);
    Py_ssize_t parts = PyList_Size(arguments[5]);
    if (PyErr_Occurred())
        return false;
    sent->views = parts <= FEW_PARTS ? sent->few_views : malloc((size_t)parts * sizeof(Py_buffer));
    sent->parcel.parts =
        parts <= FEW_PARTS ? sent->few_parts : malloc((size_t)parts * sizeof(pyc_part));
    if (!sent->views || !sent->parcel.parts)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < parts && !PyErr_Occurred(); i++) {
        Py_buffer *view = &sent->views[i];
        if (PyObject_GetBuffer(PyList_GetItem(arguments[5], i), view, PyBUF_SIMPLE) == 0)
            sent->parcel.parts[sent->parcel.part_count++] =
                (pyc_part){view->buf, (uint64_t)view->len};
    }
    if (PyErr_Occurred())
        release(sent);
    return !PyErr_Occurred();
}

#define ENTRY(name)                                                                                \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)

/* Gives the status, negated if nothing was sent. */
ENTRY(send_parcel) {
    outgoing sent;
    if (!wrap(arguments, count, &sent))
        return NULL;
    bool was_sent;
    pyc_status status = pyc_courier_send(sent.courier, &sent.parcel, 0, &was_sent);
    if (status == PYC_ERROR_TIMEOUT) {
        PyThreadState *thread = PyEval_SaveThread();
        status = pyc_courier_send(sent.courier, &sent.parcel, sent.timeout_ns, &was_sent);
        PyEval_RestoreThread(thread);
    }
    release(&sent);
    return PyLong_FromLong(was_sent ? (long)status : -(long)status);
}

/* Gives the reply, or else the status, negated if nothing was sent. */
ENTRY(call_with_parcel) {
    outgoing sent;
    if (!wrap(arguments, count, &sent))
        return NULL;
    bool was_sent;
    pyc_parcel *reply;
    PyThreadState *thread = PyEval_SaveThread();
    pyc_status status =
        pyc_courier_call(sent.courier, &sent.parcel, sent.timeout_ns, &was_sent, &reply);
    PyEval_RestoreThread(thread);
    release(&sent);
    return reply ? unwrap(reply) : PyLong_FromLong(was_sent ? (long)status : -(long)status);
}

/* (courier, tray, timeout_ns) gives a parcel, or else the status. */
ENTRY(take_parcel) {
    if (count != 3)
        return PyErr_BadArgument(), NULL;
    pyc_courier *courier = PyCapsule_GetPointer(arguments[0], NULL);
    pyc_tray tray = (pyc_tray)PyLong_AsLong(arguments[1]);
    int64_t timeout_ns = PyLong_AsLongLong(arguments[2]);
    if (PyErr_Occurred())
        return NULL;
    pyc_parcel *parcel;
    pyc_status status = pyc_courier_take(courier, tray, 0, &parcel);
    if (status == PYC_OK && !parcel && timeout_ns > 0) {
        PyThreadState *thread = PyEval_SaveThread();
        status = pyc_courier_take(courier, tray, timeout_ns, &parcel);
        PyEval_RestoreThread(thread);
    }
    return parcel ? unwrap(parcel) : PyLong_FromLong(status);
}

static PyObject *hand_over(PyObject *Py_UNUSED(module), PyObject *owner) {
    pyc_courier *courier = PyCapsule_GetPointer(owner, NULL);
    if (!courier)
        return NULL;
    pyc_courier_hand_over(courier);
    return Py_NewRef(Py_None);
}

static void free_courier(PyObject *owner) {
    pyc_courier_free(PyCapsule_GetPointer(owner, NULL));
}

/* The first argument of the other entries. Unlike ffi.gc(), a capsule frees nothing while the
 * finalizers of a cycle can still reach it. */
static PyObject *own_courier(PyObject *Py_UNUSED(module), PyObject *address) {
    pyc_courier *courier = PyLong_AsVoidPtr(address);
    PyObject *owner = courier ? PyCapsule_New(courier, NULL, free_courier) : NULL;
    if (!owner)
        pyc_courier_free(courier);
    return owner;
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

int pyc_python_install_parcels(uintptr_t module) {
    static PyMethodDef methods[] = {FAST(send_parcel),
                                    FAST(call_with_parcel),
                                    FAST(take_parcel),
                                    {"hand_over", hand_over, METH_O, NULL},
                                    {"own_courier", own_courier, METH_O, NULL},
                                    {NULL, NULL, 0, NULL}};
    static PyType_Slot slots[] = {
        {Py_bf_getbuffer, lend_block}, {Py_tp_dealloc, free_block}, {0, NULL}};
    static PyType_Spec spec = {"pyc10d._native.Block", sizeof(block), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    PyGILState_STATE state = PyGILState_Ensure();
    block_type = (PyTypeObject *)PyType_FromSpec(&spec);
    int result = block_type ? PyModule_AddFunctions((PyObject *)module, methods) : -1;
    PyErr_Clear();
    PyGILState_Release(state);
    return result;
}
