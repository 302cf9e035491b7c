/* The calls of active messages, on Python's buffers. Each returns a status in place of raising, and
 * keeps the GIL if it need not wait: getting that back from a busy thread takes milliseconds. */
#include <Python.h>

#include "active_messages.h"
#include "buffer.h"
#include "include/pyc10d_binding.h"
#include "wait.h"

#include <stdlib.h>

enum { FEW_PARTS = 4 };

/* (peer, kind, id, parts). Frees the message. */
static PyObject *unwrap(pyc_am_message *message) {
    /* A finalizer could wait for this very message. */
    int was_collecting = PyGC_Disable();
    PyObject *parts = PyList_New(message->part_count);
    for (uint32_t i = 0; parts && i < message->part_count; i++) {
        PyObject *part = pyc_python_take_part(&message->parts[i]);
        if (!part || PyList_SetItem(parts, i, part) != 0)
            Py_CLEAR(parts);
    }
    if (!parts) {
        PyErr_Clear();
        message->kind |= PYC_AM_TOO_LARGE;
        parts = PyList_New(0);
    }
    PyObject *result =
        Py_BuildValue("iIKN", message->peer, message->kind, (unsigned long long)message->id, parts);
    pyc_am_message_free(message);
    if (was_collecting)
        PyGC_Enable();
    return result;
}

/* ---- A message to send ---- */

typedef struct {
    pyc_am *am;
    pyc_am_message message;
    int64_t timeout_ns;
    Py_buffer *views, few_views[FEW_PARTS];
    pyc_part few_parts[FEW_PARTS];
} outgoing;

static void release(outgoing *sent) {
    for (uint32_t i = 0; i < sent->message.part_count; i++)
        PyBuffer_Release(&sent->views[i]);
    if (sent->views != sent->few_views) {
        free(sent->views);
        free(sent->message.parts);
    }
}

/* (am, peer, queue, kind, id, parts, timeout_ns) */
static bool wrap(PyObject *const *arguments, Py_ssize_t count, outgoing *sent) {
    if (count != 7)
        return PyErr_BadArgument();
    sent->am = PyCapsule_GetPointer(arguments[0], NULL);
    sent->message = (pyc_am_message){.peer = (int32_t)PyLong_AsLong(arguments[1]),
                                     .queue = (pyc_am_queue)PyLong_AsLong(arguments[2]),
                                     .kind = (uint32_t)PyLong_AsLong(arguments[3]),
                                     .id = PyLong_AsUnsignedLongLong(arguments[4])};
    sent->timeout_ns = PyLong_AsLongLong(arguments[6]);
    Py_ssize_t parts = PyList_Size(arguments[5]);
    if (PyErr_Occurred())
        return false;
    sent->views = parts <= FEW_PARTS ? sent->few_views : malloc((size_t)parts * sizeof(Py_buffer));
    sent->message.parts =
        parts <= FEW_PARTS ? sent->few_parts : malloc((size_t)parts * sizeof(pyc_part));
    if (!sent->views || !sent->message.parts)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < parts && !PyErr_Occurred(); i++) {
        Py_buffer *view = &sent->views[i];
        if (PyObject_GetBuffer(PyList_GetItem(arguments[5], i), view, PyBUF_SIMPLE) == 0)
            sent->message.parts[sent->message.part_count++] =
                (pyc_part){view->buf, (uint64_t)view->len};
    }
    if (PyErr_Occurred())
        release(sent);
    return !PyErr_Occurred();
}

#define ENTRY(name)                                                                                \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)

/* Gives a call's reply, or else the status, negated if nothing was sent. What a signal handler
 * raises passes through, and the list of parts is then empty just if nothing was sent. */
static PyObject *send_or_call(PyObject *const *arguments, Py_ssize_t count, bool is_call) {
    outgoing sent;
    if (!wrap(arguments, count, &sent))
        return NULL;
    pyc_work *work;
    pyc_am_message *reply = NULL;
    bool was_sent = false, has_raised = false;
    pyc_status status = (is_call ? pyc_am_start_call : pyc_am_start_send)(sent.am, &sent.message,
                                                                          sent.timeout_ns, &work);
    if (status == PYC_OK) {
        has_raised = !pyc_work_is_done(work) && !pyc_python_wait(work, 0);
        status = pyc_am_finish(work, &was_sent, &reply);
    }
    release(&sent);
    if (!has_raised)
        return reply ? unwrap(reply) : PyLong_FromLong(was_sent ? (long)status : -(long)status);
    pyc_am_message_free(reply);
    if (!was_sent)
        PyList_SetSlice(arguments[5], 0, PY_SSIZE_T_MAX, NULL);
    return NULL;
}

ENTRY(am_send) {
    return send_or_call(arguments, count, false);
}

ENTRY(am_call) {
    return send_or_call(arguments, count, true);
}

/* (am, timeout_ns). It closes even if a signal handler raises. */
ENTRY(am_close) {
    if (count != 2)
        return PyErr_BadArgument(), NULL;
    pyc_am *am = PyCapsule_GetPointer(arguments[0], NULL);
    int64_t timeout_ns = PyLong_AsLongLong(arguments[1]);
    if (PyErr_Occurred())
        return NULL;
    pyc_work *flush;
    bool has_raised = false;
    if (pyc_am_start_flush(am, timeout_ns, &flush) == PYC_OK) {
        has_raised = !pyc_python_wait(flush, 0);
        pyc_work_free(flush);
    }
    pyc_am_close(am, 0);
    return has_raised ? NULL : Py_NewRef(Py_None);
}

/* (am, queue, timeout_ns) gives a message, or else the status. */
ENTRY(am_take) {
    if (count != 3)
        return PyErr_BadArgument(), NULL;
    pyc_am *am = PyCapsule_GetPointer(arguments[0], NULL);
    pyc_am_queue queue = (pyc_am_queue)PyLong_AsLong(arguments[1]);
    int64_t timeout_ns = PyLong_AsLongLong(arguments[2]);
    if (PyErr_Occurred())
        return NULL;
    pyc_am_message *message;
    pyc_status status = pyc_am_take(am, queue, 0, &message);
    if (status == PYC_OK && !message && timeout_ns > 0) {
        PyThreadState *thread = PyEval_SaveThread();
        status = pyc_am_take(am, queue, timeout_ns, &message);
        PyEval_RestoreThread(thread);
    }
    return message ? unwrap(message) : PyLong_FromLong(status);
}

static PyObject *am_hand_over(PyObject *Py_UNUSED(module), PyObject *owner) {
    pyc_am *am = PyCapsule_GetPointer(owner, NULL);
    if (!am)
        return NULL;
    pyc_am_hand_over(am);
    return Py_NewRef(Py_None);
}

static void free_owned(PyObject *owner) {
    pyc_am_free(PyCapsule_GetPointer(owner, NULL));
}

/* The first argument of the other entries. Unlike ffi.gc(), a capsule frees nothing while the
 * finalizers of a cycle can still reach it. */
static PyObject *am_own(PyObject *Py_UNUSED(module), PyObject *address) {
    pyc_am *am = PyLong_AsVoidPtr(address);
    PyObject *owner = am ? PyCapsule_New(am, NULL, free_owned) : NULL;
    if (!owner)
        pyc_am_free(am);
    return owner;
}

/* (function, argument). No finalizer can interrupt the call; _context_vars.py says why. */
ENTRY(call_without_gc) {
    if (count != 2)
        return PyErr_BadArgument(), NULL;
    int was_collecting = PyGC_Disable();
    PyObject *result = PyObject_CallFunctionObjArgs(arguments[0], arguments[1], NULL);
    if (was_collecting)
        PyGC_Enable();
    return result;
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

int pyc_python_install_active_messages(uintptr_t module) {
    static PyMethodDef methods[] = {FAST(am_send),
                                    FAST(am_call),
                                    FAST(am_take),
                                    FAST(am_close),
                                    FAST(call_without_gc),
                                    {"am_hand_over", am_hand_over, METH_O, NULL},
                                    {"am_own", am_own, METH_O, NULL},
                                    {NULL, NULL, 0, NULL}};
    PyGILState_STATE state = PyGILState_Ensure();
    int result = PyModule_AddFunctions((PyObject *)module, methods);
    PyErr_Clear();
    PyGILState_Release(state);
    return result;
}
