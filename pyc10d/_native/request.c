#include "request.h"

#include "buffer.h"

#include <stdlib.h>
#include <structmember.h>

typedef pyc_python_request request;

static PyTypeObject *request_type;
static PyObject *names_name;

/* From `configure_requests`, and kept for good. */
static PyObject *work_type, *raise_last_error, *before_blocking, *log_stall, *status_type;

PyObject *pyc_python_raise_last_error(void) {
    return PyObject_CallNoArgs(raise_last_error);
}

/* ---- Waiting ---- */

static bool is_result(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

static bool log_stalls(void) {
    for (char text[PYC_ERROR_MESSAGE_BYTES]; pyc_take_stall_report(text);) {
        if (!is_result(PyObject_CallFunction(log_stall, "y", text)))
            return false;
    }
    return true;
}

static void interrupt(pyc_work *work, pyc_wait *wait) {
    PyThreadState *thread = PyEval_SaveThread();
    pyc_work_interrupt(work, wait);
    PyEval_RestoreThread(thread);
}

/* A wait that this thread has left to run signal handlers. */
typedef struct suspension {
    pyc_work *work;
    const pyc_wait *wait;
    const struct suspension *outer;
} suspension;

static _Thread_local const suspension *suspended;

/* A peer may answer a handler's call only once the interrupted one has ended. The copies leave
 * those waits as they are. */
static void progress_suspended(void) {
    for (const suspension *each = suspended; each; each = each->outer) {
        pyc_wait copy = *each->wait;
        pyc_work_progress(each->work, &copy);
    }
}

static bool run_handlers(pyc_work *work, const pyc_wait *wait) {
    suspension own = {work, wait, suspended};
    suspended = &own;
    bool goes_on = PyErr_CheckSignals() == 0 && log_stalls();
    suspended = own.outer;
    return goes_on;
}

bool pyc_python_wait(pyc_work *work, int64_t timeout_ns) {
    for (pyc_wait wait = {.timeout_ns = timeout_ns};;) {
        PyThreadState *thread = PyEval_SaveThread();
        pyc_wait_result result = pyc_work_progress(work, &wait);
        if (result == PYC_WAIT_AGAIN)
            progress_suspended();
        PyEval_RestoreThread(thread);
        if (result != PYC_WAIT_AGAIN)
            return result == PYC_WAIT_DONE || pyc_python_raise_last_error();
        if (!run_handlers(work, &wait)) {
            interrupt(work, &wait);
            return false;
        }
    }
}

/* A call that is over within microseconds has kept the GIL: beside a busy thread, taking it back
 * would cost milliseconds. Callbacks make collectives in their order, so only a transfer lets the
 * next callback run meanwhile. */
bool pyc_python_await(pyc_work *work, bool is_transfer) {
    bool is_done = pyc_work_is_done(work);
    if (is_done && pyc_work_status(work) == PYC_OK)
        return true;
    if (!is_done && is_transfer && !is_result(PyObject_CallNoArgs(before_blocking))) {
        interrupt(work, &(pyc_wait){0});
        return false;
    }
    return (is_done || pyc_python_wait(work, 0)) &&
           (pyc_work_wait(work, 0) == PYC_OK || pyc_python_raise_last_error());
}

int32_t pyc_python_finish(pyc_work *work, bool is_transfer) {
    int32_t peer = pyc_python_await(work, is_transfer) ? pyc_work_peer(work) : -2;
    pyc_work_free(work);
    return peer;
}

/* ---- What a receive gives ---- */

PyObject *pyc_python_status(const pyc_work *work, PyObject *names) {
    pyc_envelope envelope = pyc_work_envelope(work);
    if (envelope.peer == PYC_ANY_RANK)
        return Py_NewRef(Py_None);
    PyObject *arguments = Py_BuildValue(
        "((OiLKK))", PyTuple_GetItem(names, envelope.peer), envelope.peer, (long long)envelope.tag,
        (unsigned long long)envelope.count, (unsigned long long)envelope.bytes);
    /* Calling a named tuple's type would run a Python frame. Merely allocating one would leave it
     * with a wrong hash, which Python 3.14 keeps in the tuple. */
    newfunc new_tuple = (newfunc)PyType_GetSlot(&PyTuple_Type, Py_tp_new);
    PyObject *status = arguments ? new_tuple((PyTypeObject *)status_type, arguments, NULL) : NULL;
    Py_XDECREF(arguments);
    return status;
}

PyObject *pyc_python_take_data(pyc_work *work) {
    pyc_part part = {pyc_work_take_data(work), pyc_work_envelope(work).bytes};
    if (!part.data)
        return Py_NewRef(Py_None);
    PyObject *buffer = pyc_python_take_part(&part);
    free(part.data);
    return buffer;
}

/* ---- The pending requests, which keep their arrays alive even if their handles are dropped ----
 */

static request pending = {.next = &pending, .previous = &pending};

static void unlink_request(request *self) {
    self->previous->next = self->next;
    self->next->previous = self->previous;
    self->next = NULL;
}

static void append(request *self) {
    self->previous = pending.previous;
    self->next = &pending;
    self->previous->next = pending.previous = self;
}

/* The request is done, or will never start. This may drop the last reference to it. */
static void settle(request *self) {
    if (!self->next)
        return;
    unlink_request(self);
    if (self->on_end && !is_result(PyObject_CallNoArgs(self->on_end)))
        PyErr_WriteUnraisable(self->on_end);
    Py_DECREF(self);
}

/* Goes round the list a little with each new request, so that any order of ends costs linear time.
 */
static void sweep(void) {
    for (int skipped = 0; skipped < 2 && pending.next != &pending;) {
        request *oldest = pending.next;
        if (oldest->work ? pyc_work_is_done(oldest->work) : Py_REFCNT(&oldest->base) == 1) {
            settle(oldest);
        } else {
            unlink_request(oldest);
            append(oldest);
            skipped++;
        }
    }
}

static request *create(PyTypeObject *type, PyObject *owner) {
    sweep();
    request *self = (request *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->owner = Py_NewRef(owner);
        append((request *)Py_NewRef((PyObject *)self));
    }
    return self;
}

request *pyc_python_request_new(PyObject *owner) {
    return create((PyTypeObject *)work_type, owner);
}

void pyc_python_request_drop(request *self) {
    if (self && !self->work) {
        Py_CLEAR(self->on_end);
        settle(self);
    }
    Py_XDECREF((PyObject *)self);
}

static PyObject *list_pending(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyObject *list = PyList_New(0);
    for (request *each = pending.next; list && each != &pending; each = each->next) {
        if (each->work && PyList_Append(list, (PyObject *)each) != 0)
            Py_CLEAR(list);
    }
    return list;
}

/* ---- The type ---- */

static PyObject *new_request(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(names)) {
    PyObject *owner;
    return PyArg_ParseTuple(arguments, "O", &owner) ? (PyObject *)create(type, owner) : NULL;
}

static int traverse(PyObject *object, visitproc visit, void *arg) {
    request *self = (request *)object;
    PyObject *fields[] = {(PyObject *)Py_TYPE(object),
                          self->owner,
                          self->output,
                          self->input,
                          self->held,
                          self->error,
                          self->on_end};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        Py_VISIT(fields[i]);
    return 0;
}

/* The owner stays, since the work may point to its group. */
static int clear(PyObject *object) {
    request *self = (request *)object;
    Py_CLEAR(self->output);
    Py_CLEAR(self->input);
    Py_CLEAR(self->held);
    Py_CLEAR(self->error);
    Py_CLEAR(self->on_end);
    return 0;
}

static void deallocate(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    PyObject_GC_UnTrack(object);
    pyc_work_free(((request *)object)->work);
    clear(object);
    Py_XDECREF(((request *)object)->owner);
    PyObject_GC_Del(object);
    Py_DECREF(type);
}

static bool block(request *self, int64_t timeout_ns, bool announces) {
    if (!self->work)
        return PyErr_Format(PyExc_TypeError, "a Work comes from a call with async_op=True");
    if (!pyc_work_try(self->work) &&
        ((announces && !is_result(PyObject_CallNoArgs(before_blocking))) ||
         !pyc_python_wait(self->work, timeout_ns)))
        return false;
    settle(self);
    return true;
}

static PyObject *block_for(PyObject *self, PyObject *timeout_ns) {
    int64_t nanoseconds = PyLong_AsLongLong(timeout_ns);
    return !PyErr_Occurred() && block((request *)self, nanoseconds, false) ? Py_NewRef(Py_None)
                                                                           : NULL;
}

static PyObject *wait_method(PyObject *object, PyObject *arguments, PyObject *keywords) {
    request *self = (request *)object;
    PyObject *timeout = Py_None;
    if ((keywords || Py_SIZE(arguments)) &&
        !PyArg_ParseTupleAndKeywords(arguments, keywords, "|O:wait", (char *[]){"timeout", NULL},
                                     &timeout))
        return NULL;
    int64_t timeout_ns = 0;
    if (timeout != Py_None) {
        PyObject *number = PyObject_CallMethod(object, "_timeout_ns", "(O)", timeout);
        timeout_ns = number ? PyLong_AsLongLong(number) : -1;
        Py_XDECREF(number);
    }
    if (timeout_ns < 0 || !block(self, timeout_ns, true))
        return NULL;
    if ((!self->error || self->error == Py_None) && pyc_work_status(self->work) == PYC_OK)
        return Py_NewRef(Py_True);
    return PyObject_CallMethod(object, "_raise_error", NULL);
}

static PyObject *is_completed(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    request *self = (request *)object;
    if (!self->work || !pyc_work_is_done(self->work))
        return log_stalls() ? Py_NewRef(Py_False) : NULL;
    settle(self);
    return Py_NewRef(Py_True);
}

static PyObject *test(PyObject *self, PyObject *nothing) {
    if (((request *)self)->work)
        pyc_work_test(((request *)self)->work);
    return is_completed(self, nothing);
}

/* These two are for one that is done. */
static PyObject *status_method(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    PyObject *names = PyObject_GetAttr(((request *)self)->owner, names_name);
    PyObject *status = names ? pyc_python_status(((request *)self)->work, names) : NULL;
    Py_XDECREF(names);
    return status;
}

static PyObject *take_data(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return pyc_python_take_data(((request *)self)->work);
}

/* Gives -1 with an exception too. */
static int32_t wait_for_any(pyc_work *const *works, int32_t count, pyc_any_wait *wait) {
    for (int32_t i = 0; i < count; i++) {
        if (pyc_work_is_done(works[i]))
            return i;
    }
    if (count && pyc_work_try(works[0]))
        return 0;
    int32_t index = PYC_ANY_WAIT_AGAIN;
    for (bool goes_on = is_result(PyObject_CallNoArgs(before_blocking)); goes_on;
         goes_on = PyErr_CheckSignals() == 0 && log_stalls()) {
        PyThreadState *thread = PyEval_SaveThread();
        index = pyc_work_progress_any(works, count, wait);
        PyEval_RestoreThread(thread);
        if (index != PYC_ANY_WAIT_AGAIN)
            return index;
    }
    return -1;
}

/* (a tuple of requests, timeout_ns) */
static PyObject *first_to_end(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *requests;
    long long timeout_ns;
    if (!PyArg_ParseTuple(arguments, "O!L", &PyTuple_Type, &requests, &timeout_ns))
        return NULL;
    int32_t count = (int32_t)Py_SIZE(requests), index = -1;
    pyc_work **works = PyMem_Malloc((size_t)count * sizeof *works);
    if (!works)
        return PyErr_NoMemory();
    for (int32_t i = 0; i < count && !PyErr_Occurred(); i++) {
        PyObject *each = PyTuple_GetItem(requests, i);
        if (!PyObject_TypeCheck(each, request_type) || !(works[i] = ((request *)each)->work))
            PyErr_Format(PyExc_TypeError, "a Work comes from a call with async_op=True");
    }
    if (!PyErr_Occurred())
        index = wait_for_any(works, count, &(pyc_any_wait){.wait.timeout_ns = timeout_ns});
    PyMem_Free(works);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(index);
}

static PyObject *reserve(PyObject *self, PyObject *group_address) {
    if (pyc_group_reserve(PyLong_AsVoidPtr(group_address), &((request *)self)->work) != PYC_OK)
        return pyc_python_raise_last_error();
    return Py_NewRef(Py_None);
}

/* It allocates nothing, since all later calls would wait for a reservation that stays. */
static PyObject *release(PyObject *self, PyObject *collective) {
    if (((request *)self)->work)
        pyc_reservation_release(((request *)self)->work, (pyc_collective)PyLong_AsLong(collective));
    return Py_NewRef(Py_None);
}

static PyObject *discard(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    pyc_python_request_drop((request *)Py_NewRef(self));
    return Py_NewRef(Py_None);
}

static PyObject *slot_address(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromVoidPtr(&((request *)self)->work);
}

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "OOOOO", &work_type, &raise_last_error, &before_blocking,
                          &log_stall, &status_type))
        return NULL;
    Py_INCREF(arguments);
    return Py_NewRef(Py_None);
}

#define FIELD(name) {"_" #name, T_OBJECT, offsetof(request, name), 0, NULL}

int pyc_python_add_requests(PyObject *module) {
    static PyMethodDef functions[] = {{"configure_requests", configure, METH_VARARGS, NULL},
                                      {"pending_requests", list_pending, METH_NOARGS, NULL},
                                      {"first_to_end", first_to_end, METH_VARARGS, NULL},
                                      {NULL, NULL, 0, NULL}};
    static PyMethodDef methods[] = {
        {"wait", (PyCFunction)(void (*)(void))wait_method, METH_VARARGS | METH_KEYWORDS,
         "wait($self, /, timeout=None)\n--\n\n"
         "Blocks until it has ended, and raises its error if it has one.\n\n"
         "Like Ctrl-C, a timeout ends the call and breaks the group. None or zero leaves the "
         "group's."},
        {"is_completed", is_completed, METH_NOARGS,
         "is_completed($self, /)\n--\n\nWhether it has ended, well or badly. Never blocks."},
        {"_block", block_for, METH_O, NULL},
        {"_test", test, METH_NOARGS, NULL},
        {"_status", status_method, METH_NOARGS, NULL},
        {"_take_data", take_data, METH_NOARGS, NULL},
        {"_reserve", reserve, METH_O, NULL},
        {"_release", release, METH_O, NULL},
        {"_discard", discard, METH_NOARGS, NULL},
        {NULL, NULL, 0, NULL}};
    static PyMemberDef members[] = {FIELD(owner), FIELD(output), FIELD(input),         FIELD(held),
                                    FIELD(error), FIELD(on_end), {NULL, 0, 0, 0, NULL}};
    static PyGetSetDef properties[] = {{"_slot", slot_address, NULL, NULL, NULL},
                                       {NULL, NULL, NULL, NULL, NULL}};
    static PyType_Slot slots[] = {{Py_tp_new, new_request},   {Py_tp_dealloc, deallocate},
                                  {Py_tp_traverse, traverse}, {Py_tp_clear, clear},
                                  {Py_tp_methods, methods},   {Py_tp_members, members},
                                  {Py_tp_getset, properties}, {0, NULL}};
    static PyType_Spec spec = {"pyc10d._native.Request", sizeof(request), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                               slots};
    return !(names_name = PyUnicode_InternFromString("names")) ||
           !(request_type = (PyTypeObject *)PyType_FromSpec(&spec)) ||
           PyModule_AddType(module, request_type) || PyModule_AddFunctions(module, functions);
}
