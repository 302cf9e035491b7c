/* The fast path of pyc10d.MPI. Its methods are entries that read mpi4py's arguments. What is not
 * plain goes to the method's Python function, before anything has been done. */
#include "mpi_message.h"

#include "arguments.h"
#include "entry_type.h"
#include "mpi.h"
#include "reduce/copy.h"
#include "request.h"

#include <stdatomic.h>
#include <string.h>
#include <structmember.h>

/* As in pyc10d/MPI/constants.py. */
enum { ANY = -1, PROC_NULL = -2 };
enum { BLOCKS_ON_STACK = 32 };
/* As much as is worth copying, or converting, while this thread keeps the GIL. */
enum { BRIEF_BYTES = 64 << 10, BRIEF_COUNT = 1024 };

/* From `configure_mpi`, and kept for good. */
static struct {
    PyTypeObject *request_type, *status_type, *op_type, *work_type;
    PyObject *in_place, *with_proc_null, *check_received, *translate, *dumps, *protocol, *loads;
    PyObject *wait, *core, *kernels; /* a work's method, and two attributes' names */
    Py_ssize_t target, receives, source, tag, count, cancelled; /* offsets of slots */
} known;

/* One call of a communicator's method. */
typedef struct {
    uint32_t form;
    pyc_python_group *communicator;
    pyc_group *group;
    int32_t rank, size;
    PyObject *const *values; /* by role; NULL where the method has no such parameter */
    pyc_mpi_message input, output;
    pyc_python_request *work; /* in the background */
    PyObject *request;        /* likewise */
} method_call;

static uint64_t bytes_of(const pyc_array *array) {
    return array->count * array->item_bytes;
}

static bool overlap(const pyc_array *a, const pyc_array *b) {
    return a->data < b->data + bytes_of(b) && b->data < a->data + bytes_of(a);
}

static bool read_below(PyObject *object, int64_t lowest, int64_t end, int64_t *value) {
    return pyc_python_read_integer(object, value) && *value >= lowest && *value < end;
}

/* ---- Requests and statuses ---- */

/* Of one of the `__slots__` of a Request or a Status. Going by name would double the layer's cost.
 */
static PyObject **slot(PyObject *object, Py_ssize_t offset) {
    return (PyObject **)((char *)object + offset);
}

/* Takes the reference. False if it is NULL. */
static bool store(PyObject *object, Py_ssize_t offset, PyObject *value) {
    if (!value)
        return false;
    PyObject *old = *slot(object, offset);
    *slot(object, offset) = value;
    Py_XDECREF(old);
    return true;
}

static bool is_status(PyObject *status) {
    return !status || status == Py_None || Py_TYPE(status) == known.status_type;
}

static bool describe(PyObject *status, pyc_envelope sent) {
    return !status || status == Py_None ||
           (store(status, known.source, PyLong_FromLong(sent.peer)) &&
            store(status, known.tag, PyLong_FromLongLong(sent.tag)) &&
            store(status, known.count, PyLong_FromUnsignedLongLong(sent.bytes)) &&
            store(status, known.cancelled, Py_NewRef(Py_False)));
}

/* Before anything is read, since it can run finalizers. */
static bool prepare_request(method_call *call) {
    return (call->work = pyc_python_request_new((PyObject *)call->communicator)) &&
           (call->request = PyType_GenericAlloc(known.request_type, 0)) &&
           store(call->request, known.target, Py_NewRef((PyObject *)call->work)) &&
           store(call->request, known.receives, Py_NewRef(Py_None));
}

/* Gives the place for the core's work. */
static pyc_work **hold_memory(method_call *call, pyc_work **blocking) {
    if (!call->work)
        return blocking;
    call->work->input = Py_XNewRef(call->input.owner);
    call->work->output = Py_XNewRef(call->output.owner);
    return &call->work->work;
}

/* After the wait for a receive, however that ended. Gives the object, or None. */
static PyObject *deliver(pyc_work *work, bool has_succeeded, int64_t receives, PyObject *status,
                         const pyc_python_group *communicator) {
    pyc_envelope sent = pyc_work_envelope(work);
    if (!has_succeeded) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        if (pyc_work_status(work) == PYC_ERROR_TRUNCATED)
            describe(status, sent);
        PyErr_Restore(type, error, traceback);
        return NULL;
    }
    if (!describe(status, sent))
        return NULL;
    if (!sent.bytes || receives == sent.dtype)
        return Py_NewRef(Py_None);
    if (receives != PYC_MPI_OBJECT)
        return PyObject_CallFunction(known.check_received, "iiO", (int)receives, (int)sent.dtype,
                                     PyTuple_GetItem(communicator->names, sent.peer));
    PyObject *data = pyc_python_take_data(work);
    PyObject *object = data ? PyObject_CallFunctionObjArgs(known.loads, data, NULL) : NULL;
    Py_XDECREF(data);
    return object;
}

/* ---- Transfers ---- */

/* `peer` is PROC_NULL where there is nothing to do. */
static bool read_ends(const method_call *call, bool is_send, pyc_p2p_op *op) {
    int64_t peer = PROC_NULL, tag = 0;
    if (call->form & (is_send ? PYC_MPI_SENDS : PYC_MPI_RECEIVES) &&
        !(read_below(call->values[is_send ? PYC_ROLE_PEER : PYC_ROLE_SOURCE], PROC_NULL, call->size,
                     &peer) &&
          read_below(call->values[is_send ? PYC_ROLE_TAG : PYC_ROLE_RECEIVE_TAG], ANY,
                     (int64_t)INT32_MAX + 1, &tag)))
        return false;
    *op = (pyc_p2p_op){.is_send = is_send,
                       .peer = peer == ANY ? PYC_ANY_RANK : (int32_t)peer,
                       .tag = tag == ANY ? PYC_ANY_TAG : tag,
                       .dtype = PYC_DTYPE_UINT8,
                       .flags = is_send ? PYC_SEND_BUFFER_SELF
                                : call->form & PYC_MPI_OBJECTS
                                    ? PYC_RECEIVE_UNTYPED | PYC_RECEIVE_ALLOCATE
                                    : PYC_RECEIVE_UNTYPED | PYC_RECEIVE_SHORTER};
    return !is_send || (peer != ANY && tag != ANY);
}

static bool read_memory(pyc_mpi_message *message, PyObject *spec, pyc_p2p_op *op) {
    if (!pyc_mpi_read(message, spec, !op->is_send, 1))
        return false;
    op->dtype = message->array.dtype;
    op->data = message->array.data;
    op->count = message->array.count;
    return true;
}

/* Takes the reference. */
static bool send_from(method_call *call, pyc_p2p_op *send, PyObject *bytes) {
    Py_XDECREF(call->input.owner);
    return (call->input.owner = bytes) && (send->data = PyBytes_AsString(bytes));
}

static bool read_buffers(method_call *call, pyc_p2p_op *send, pyc_p2p_op *receive) {
    PyObject *input = call->values[PYC_ROLE_INPUT], *output = call->values[PYC_ROLE_OUTPUT];
    const pyc_array *sent = &call->input.array;
    return (!send || read_memory(&call->input, input, send)) &&
           (!receive || read_memory(&call->output, output ? output : input, receive)) &&
           (!send || !receive || !overlap(sent, &call->output.array) ||
            send_from(call, send,
                      PyBytes_FromStringAndSize(sent->data, (Py_ssize_t)bytes_of(sent))));
}

/* These give false if they leave the call to Python, and otherwise set *result, or an exception. */
static bool transfer(method_call *call, PyObject **result) {
    pyc_p2p_op ops[2];
    PyObject *status = call->values[PYC_ROLE_STATUS];
    if (!is_status(status) || !read_ends(call, true, &ops[0]) || !read_ends(call, false, &ops[1]))
        return false;
    pyc_p2p_op *send = ops[0].peer == PROC_NULL ? NULL : &ops[0];
    pyc_p2p_op *receive = ops[1].peer == PROC_NULL ? NULL : &ops[1];
    bool has_objects = call->form & PYC_MPI_OBJECTS;
    if (!has_objects && !read_buffers(call, send, receive))
        return false;
    if (has_objects && send) {
        if (!send_from(call, send,
                       PyObject_CallFunctionObjArgs(known.dumps, call->values[PYC_ROLE_INPUT],
                                                    known.protocol, NULL)))
            return true;
        send->count = (uint64_t)Py_SIZE(call->input.owner);
    }
    int64_t receives = has_objects ? PYC_MPI_OBJECT : (int64_t)ops[1].dtype;
    if (!receive && !describe(status, (pyc_envelope){.peer = PROC_NULL, .tag = ANY}))
        return true;
    if (call->request && receive &&
        !store(call->request, known.receives, PyLong_FromLongLong(receives)))
        return true;
    if (call->request && !send && !receive)
        store(call->request, known.target, Py_NewRef(known.with_proc_null));
    pyc_work *work = NULL;
    if ((send || receive) && pyc_group_submit_transfers(call->group, send, receive, call->work,
                                                        hold_memory(call, &work)) != PYC_OK) {
        pyc_python_raise_last_error();
    } else if (!work) {
        *result = Py_NewRef(call->request ? call->request : Py_None);
    } else {
        bool has_succeeded = pyc_python_await(work, true);
        *result = receive ? deliver(work, has_succeeded, receives, status, call->communicator)
                  : has_succeeded ? Py_NewRef(Py_None)
                                  : NULL;
        pyc_work_free(work);
    }
    return true;
}

/* Gives the object, or None. */
static PyObject *finish(pyc_python_request *work, PyObject *receives, PyObject *status) {
    long code = receives == Py_None ? 0 : PyLong_AsLong(receives);
    bool is_receive = receives != Py_None;
    PyObject *ended = PyObject_CallFunctionObjArgs(known.wait, work, NULL);
    bool has_succeeded = ended;
    Py_XDECREF(ended);
    if (is_receive && pyc_work_is_done(work->work))
        return deliver(work->work, has_succeeded, code, status, (pyc_python_group *)work->owner);
    return has_succeeded && describe(status, (pyc_envelope){.peer = ANY, .tag = ANY})
               ? Py_NewRef(Py_None)
               : NULL;
}

static bool wait_for(PyObject *request, PyObject *status, bool gives_object, PyObject **result) {
    if (Py_TYPE(request) != known.request_type || !is_status(status))
        return false;
    PyObject *target = *slot(request, known.target), *receives = *slot(request, known.receives);
    if (target == known.with_proc_null) {
        if (describe(status, (pyc_envelope){.peer = PROC_NULL, .tag = ANY}))
            *result = Py_NewRef(Py_None);
    } else if (!target || !receives || !PyObject_TypeCheck(target, known.work_type)) {
        return false;
    } else {
        *result = finish((pyc_python_request *)Py_NewRef(target), receives, status);
        pyc_work *work = ((pyc_python_request *)target)->work;
        bool may_be_cancelled =
            !*result && pyc_work_is_done(work) && pyc_work_status(work) == PYC_ERROR_STATE;
        Py_DECREF(target);
        if (may_be_cancelled) /* by another thread, as only Python can tell */
            return false;
    }
    store(request, known.target, Py_NewRef(Py_None));
    if (*result && !gives_object) {
        Py_DECREF(*result);
        *result = Py_NewRef(Py_True);
    }
    return true;
}

/* ---- Collectives ---- */

/* Gives the pyc_op, perhaps with PYC_MPI_ON_TRUTH_VALUES. It may be none that exists. */
static unsigned read_op(PyObject *op, pyc_dtype dtype) {
    PyObject *kernels = Py_TYPE(op) == known.op_type ? PyObject_GetAttr(op, known.kernels) : NULL;
    unsigned code = kernels && Py_SIZE(kernels) > (Py_ssize_t)dtype
                        ? (uint8_t)PyBytes_AsString(kernels)[dtype]
                        : PYC_OP_COUNT;
    Py_XDECREF(kernels);
    return code;
}

/* Of integers, on a little-endian machine. */
static void to_truth_values(const pyc_array *array) {
    for (char *each = array->data; each < array->data + bytes_of(array);
         each += array->item_bytes) {
        uint64_t value = 0;
        memcpy(&value, each, array->item_bytes);
        memcpy(each, &(uint64_t){value != 0}, array->item_bytes);
    }
}

static void as_bytes(pyc_array *arrays, int64_t count) {
    for (pyc_array *each = arrays; each < arrays + count; each++) {
        each->rows = each->count = bytes_of(each);
        each->item_bytes = 1;
        each->dtype = PYC_DTYPE_UINT8;
    }
}

static bool is_in_place(PyObject *spec) {
    return spec == known.in_place || spec == Py_None;
}

static bool copy_input(method_call *call) {
    const pyc_array *array = &call->output.array, *source = &call->input.array;
    if (!pyc_mpi_read(&call->input, call->values[PYC_ROLE_INPUT], false, 1) ||
        call->input.datatype != call->output.datatype || source->count != array->count ||
        overlap(source, array))
        return false;
    PyThreadState *thread = bytes_of(array) > BRIEF_BYTES ? PyEval_SaveThread() : NULL;
    if (array->count)
        pyc_copy(array->data, source->data, bytes_of(array));
    if (thread)
        PyEval_RestoreThread(thread);
    return true;
}

/* For the rows without an input. */
static bool read_in_place(method_call *call, pyc_arguments *arguments) {
    PyObject *input = call->values[PYC_ROLE_INPUT], *op = call->values[PYC_ROLE_OP];
    bool is_written = pyc_call_spec_writes(arguments->spec, arguments->peer == call->rank);
    pyc_array *array = &call->output.array;
    if (!pyc_mpi_read(&call->output, input && !is_written ? input : call->values[PYC_ROLE_OUTPUT],
                      is_written, 1))
        return false;
    arguments->output = (pyc_operand){.arrays = array, .count = 1};
    if (!op) {
        if (!array->count)
            as_bytes(array, 1);
        return true;
    }
    unsigned code = read_op(op, array->dtype);
    bool is_logical = code & PYC_MPI_ON_TRUTH_VALUES && is_written && call->size > 1 &&
                      array->count <= BRIEF_COUNT;
    arguments->op = (pyc_op)(is_logical ? code - PYC_MPI_ON_TRUTH_VALUES : code);
    if (arguments->op >= PYC_OP_COUNT || (is_written && !is_in_place(input) && !copy_input(call)))
        return false;
    if (is_logical)
        to_truth_values(array);
    return true;
}

/* One side, as the core takes it and as this rank's block. `blocks` has room for one per rank. */
static bool read_side(method_call *call, bool is_output, pyc_layout layout, pyc_array *blocks,
                      pyc_operand *operand, pyc_array *own) {
    pyc_mpi_message *message = is_output ? &call->output : &call->input;
    PyObject *spec = call->values[is_output ? PYC_ROLE_OUTPUT : PYC_ROLE_INPUT];
    int32_t count = layout == PYC_LAYOUT_ARRAY ? 1 : call->size;
    bool is_list = layout == PYC_LAYOUT_LIST;
    *operand = (pyc_operand){.arrays = blocks, .count = is_list ? count : 1};
    if (is_list && call->form & PYC_MPI_UNEVEN) {
        if (!pyc_mpi_read_uneven(message, spec, is_output, count, blocks))
            return false;
        *own = blocks[call->rank];
        return true;
    }
    if (!pyc_mpi_read(message, spec, is_output, count))
        return false;
    *own = *blocks = message->array;
    own->rows = own->count /= (uint64_t)count;
    for (int32_t rank = 0; is_list && rank < count; rank++) {
        blocks[rank] = *own;
        blocks[rank].data += (uint64_t)rank * bytes_of(own);
    }
    own->data += count > 1 ? (uint64_t)call->rank * bytes_of(own) : 0;
    return true;
}

/* `blocks` has room for two per rank. */
static bool read_sides(method_call *call, pyc_arguments *arguments, pyc_array *blocks) {
    pyc_layout output = arguments->spec->output.layout, input = arguments->spec->input.layout;
    bool is_elsewhere = arguments->spec->peer && arguments->peer != call->rank;
    bool writes = !is_elsewhere || output == PYC_LAYOUT_ARRAY;
    bool reads = !is_elsewhere || input == PYC_LAYOUT_ARRAY;
    PyObject *op = call->values[PYC_ROLE_OP];
    pyc_array *inputs = blocks + call->size, written, read;
    if (writes && !read_side(call, true, output, blocks, &arguments->output, &written))
        return false;
    if (reads && writes && input == PYC_LAYOUT_ARRAY && is_in_place(call->values[PYC_ROLE_INPUT])) {
        *inputs = read = written;
        arguments->input = (pyc_operand){.arrays = inputs, .count = 1};
        call->input.datatype = call->output.datatype;
    } else if (reads && !read_side(call, false, input, inputs, &arguments->input, &read)) {
        return false;
    }
    if (reads && writes && (read.dtype != written.dtype || read.count != written.count))
        return false;
    if (op)
        return call->input.datatype == call->output.datatype &&
               (arguments->op = (pyc_op)read_op(op, written.dtype)) < PYC_OP_COUNT;
    if (call->form & PYC_MPI_UNEVEN || !(reads ? read : written).count) {
        as_bytes(blocks, arguments->output.count);
        as_bytes(inputs, arguments->input.count);
    }
    return true;
}

static bool collective(method_call *call, const pyc_call_spec *spec, PyObject **result) {
    int64_t root = 0;
    if (spec->peer && !read_below(call->values[PYC_ROLE_PEER], 0, call->size, &root))
        return false;
    pyc_arguments arguments = {.spec = spec, .peer = (int32_t)root, .is_background = call->work};
    pyc_array room[2 * BLOCKS_ON_STACK], *blocks = room;
    if (spec->input.layout && call->size > BLOCKS_ON_STACK &&
        !(blocks = PyMem_Malloc(2 * (size_t)call->size * sizeof *blocks)))
        return false;
    bool is_plain = spec->input.layout ? read_sides(call, &arguments, blocks)
                                       : !spec->output.layout || read_in_place(call, &arguments);
    pyc_work *work = NULL;
    if (is_plain && pyc_group_submit(call->group, &arguments, hold_memory(call, &work)) != PYC_OK)
        pyc_python_raise_last_error();
    else if (is_plain && (!work || pyc_python_finish(work, false) >= PYC_ANY_RANK))
        *result = Py_NewRef(call->request ? call->request : Py_None);
    if (blocks != room)
        PyMem_Free(blocks);
    return is_plain;
}

/* ---- Calling ---- */

static bool try_fast_path(const pyc_python_entry *self, pyc_python_group *communicator,
                          PyObject *const *values, PyObject **result) {
    if (self->mpi_form & PYC_MPI_WAITS)
        return wait_for(values[PYC_ROLE_GROUP], values[PYC_ROLE_STATUS],
                        self->mpi_form & PYC_MPI_OBJECTS, result);
    if (!self->spec && !self->mpi_form)
        return false;
    pyc_group *group = (pyc_group *)(uintptr_t)communicator->address;
    method_call call = {.form = self->mpi_form,
                        .communicator = communicator,
                        .group = group,
                        .rank = pyc_group_rank(group),
                        .size = pyc_group_size(group),
                        .values = values};
    bool is_made = (!(call.form & PYC_MPI_BACKGROUND) || prepare_request(&call)) &&
                   (self->spec ? collective(&call, self->spec, result) : transfer(&call, result));
    pyc_mpi_release(&call.input);
    pyc_mpi_release(&call.output);
    pyc_python_request_drop(call.work);
    Py_XDECREF(call.request);
    return is_made;
}

static void translate_error(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallFunctionObjArgs(known.translate, error, NULL));
    Py_DECREF(type);
    PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(error)), error, traceback);
}

static PyObject *call_method(PyObject *object, PyObject *const *given, size_t flagged,
                             PyObject *names) {
    const pyc_python_entry *self = (pyc_python_entry *)object;
    Py_ssize_t count = (Py_ssize_t)(flagged & ~PYC_PYTHON_OFFSET_FLAG);
    pyc_python_bound call;
    bool fits = pyc_python_bind(self, given, count, names, &call);
    /* This joins the job if it is the first use, and raises for a null communicator. */
    PyObject *communicator = NULL, *result = NULL;
    if (!(self->mpi_form & PYC_MPI_WAITS) && call.values[PYC_ROLE_GROUP] &&
        !(communicator = PyObject_GetAttr(call.values[PYC_ROLE_GROUP], known.core)))
        return NULL;
    pyc_group *group =
        communicator ? (pyc_group *)(uintptr_t)((pyc_python_group *)communicator)->address : NULL;
    uint64_t mark = group ? pyc_group_mark(group) : 0;
    if (!fits || !try_fast_path(self, (pyc_python_group *)communicator, call.values, &result)) {
        if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
            PyErr_Clear();
        result = PyErr_Occurred() ? NULL : pyc_python_call_function(self, given, count, names);
    }
    if (!result && group)
        pyc_python_unwind(group, mark, self->counts_as);
    if (!result)
        translate_error();
    Py_XDECREF(communicator);
    return result;
}

/* (an entry, its form) */
static PyObject *adopt(PyObject *Py_UNUSED(module), PyObject *arguments) {
    pyc_python_entry *self;
    unsigned form;
    if (!PyArg_ParseTuple(arguments, "OI", &self, &form))
        return NULL;
    self->mpi_form = form;
    self->call = call_method;
    return Py_NewRef((PyObject *)self);
}

/* 0 if the type has no such slot. */
static Py_ssize_t offset_of(PyTypeObject *type, const char *name) {
    for (; type; type = PyType_GetSlot(type, Py_tp_base)) {
        for (PyMemberDef *each = PyType_GetSlot(type, Py_tp_members); each && each->name; each++) {
            if (strcmp(each->name, name) == 0)
                return each->offset;
        }
    }
    return 0;
}

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "OOOOOOOOOOOOUU", &known.request_type, &known.status_type,
                          &known.op_type, &known.in_place, &known.with_proc_null,
                          &known.check_received, &known.translate, &known.dumps, &known.protocol,
                          &known.loads, &known.work_type, &known.wait, &known.core, &known.kernels))
        return NULL;
    Py_INCREF(arguments);
    bool has_slots = (known.target = offset_of(known.request_type, "_target")) &&
                     (known.receives = offset_of(known.request_type, "_receives")) &&
                     (known.source = offset_of(known.status_type, "source")) &&
                     (known.tag = offset_of(known.status_type, "tag")) &&
                     (known.count = offset_of(known.status_type, "count")) &&
                     (known.cancelled = offset_of(known.status_type, "cancelled"));
    return has_slots ? Py_NewRef(Py_None)
                     : PyErr_Format(PyExc_TypeError, "Request or Status lacks a slot");
}

void pyc_python_memory_fence(void) {
    atomic_thread_fence(memory_order_seq_cst);
}

int pyc_python_install_mpi(uintptr_t module) {
    static PyMethodDef functions[] = {
        {"as_mpi_method", adopt, METH_VARARGS, NULL},
        {"configure_mpi", configure, METH_VARARGS, NULL},
        {"learn_datatypes", pyc_mpi_learn_datatypes, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL}};
    PyGILState_STATE state = PyGILState_Ensure();
    int has_failed = PyModule_AddFunctions((PyObject *)module, functions);
    PyErr_Clear();
    PyGILState_Release(state);
    return has_failed;
}
