/* An entry stands in for a Python function that makes a call on a group, since each Python frame
 * would be a third of a small call's time. It reads plain arguments by the call's row of the table,
 * and submits them. For anything else it calls the function, which goes through cffi. Either way,
 * it sees to it that a call which fails is counted. Entries live as long as the process. */
#include "arguments.h"

#include "buffer.h"
#include "entry_type.h"
#include "objects.h"
#include "request.h"

#include <string.h>
#include <structmember.h>

typedef pyc_python_group group_handle;
typedef pyc_python_entry entry;
typedef pyc_python_bound bound;

static PyTypeObject *entry_type, *handle_type;
/* From `configure_entries`, and kept for good. */
static PyObject *process_group_type, *method_type, *spec_indices, *world, *default_name,
    *communicator_name;

/* ---- From the parameters to their roles ---- */

static Py_ssize_t index_of(const entry *self, PyObject *name) {
    for (Py_ssize_t i = 0; i < self->parameter_count; i++) {
        if (self->names[i] == name) /* those in source code are interned */
            return i;
    }
    Py_ssize_t i = self->parameter_count - 1;
    while (i >= 0 && PyUnicode_Compare(self->names[i], name) != 0)
        i--;
    return i;
}

bool pyc_python_bind(const entry *self, PyObject *const *given, Py_ssize_t count, PyObject *names,
                     bound *call) {
    memcpy(call->values, self->by_role, sizeof call->values);
    call->changed = 0;
    uint32_t seen = 0;
    bool fits = true;
    for (Py_ssize_t i = 0, total = count + (names ? Py_SIZE(names) : 0); i < total; i++) {
        Py_ssize_t index = i >= count ? index_of(self, PyTuple_GetItem(names, i - count))
                           : i < self->positional_count ? i
                                                        : -1;
        if (index < 0 || seen >> index & 1) {
            fits = false;
            continue;
        }
        seen |= 1u << index;
        call->values[self->roles[index]] = given[i];
        call->changed |= (uint32_t)(given[i] != self->defaults[index]) << self->roles[index];
    }
    return fits && (seen & self->required) == self->required;
}

static PyObject *given_for(const bound *call, pyc_role role) {
    return call->changed >> role & 1 ? call->values[role] : NULL;
}

/* A new reference, or NULL without an exception. */
static group_handle *communicator_for(PyObject *group) {
    if (group == Py_None && world)
        group = PyDict_GetItem(world, default_name);
    if (!group)
        return NULL;
    if ((PyObject *)Py_TYPE(group) != process_group_type)
        return PyObject_TypeCheck(group, handle_type) ? (group_handle *)Py_NewRef(group) : NULL;
    PyObject *communicator = PyObject_GetAttr(group, communicator_name);
    if (!communicator)
        PyErr_Clear();
    return (group_handle *)communicator;
}

/* ---- The fast path ---- */

static bool only_receives(const pyc_call_spec *spec) {
    return spec->collective == PYC_COLLECTIVE_COUNT && !spec->input.layout;
}

/* `role` is that of the rank in the group, and the next that of its twin. */
static bool read_peer(const entry *self, const group_handle *group, const bound *call,
                      const pyc_call_spec *spec, pyc_role role, int32_t *result) {
    PyObject *peer = call->values[role], *global = given_for(call, role + 1);
    if (global && (peer != Py_None || !PyLong_CheckExact(global)))
        return false;
    if (global) {
        peer = PyDict_GetItem(group->ranks_by_name, global);
    } else if (peer == Py_None && spec->peer_defaults_to_zero &&
               self->present >> PYC_ROLE_GLOBAL_PEER & 1) {
        PyObject *zero = PyLong_FromLong(0);
        peer = PyDict_GetItem(group->ranks_by_name, zero);
        Py_DECREF(zero);
    } else if (peer == Py_None) {
        *result = PYC_ANY_RANK;
        return role == PYC_ROLE_SOURCE || only_receives(spec);
    }
    int64_t rank;
    if (!peer || !pyc_python_read_integer(peer, &rank) || rank < 0 || rank >= Py_SIZE(group->names))
        return false;
    *result = (int32_t)rank;
    return true;
}

/* Negative tags are the library's own. */
static bool read_tag(const entry *self, const bound *call, pyc_role role, bool may_be_any,
                     int64_t *tag) {
    if (call->values[role] == Py_None) {
        *tag = PYC_ANY_TAG;
        return may_be_any;
    }
    PyObject *value = given_for(call, role);
    return !value || (pyc_python_read_integer(value, tag) && (*tag >= 0 || !self->spec));
}

/* Those that only the layers above pass, and need no check. */
static void read_internal_options(const bound *call, pyc_arguments *arguments) {
    PyObject *value;
    if ((value = given_for(call, PYC_ROLE_INTENT)))
        arguments->intent = (pyc_intent)PyLong_AsLong(value);
    if ((value = given_for(call, PYC_ROLE_FLAGS)))
        arguments->flags = (uint32_t)PyLong_AsLong(value);
    if ((value = given_for(call, PYC_ROLE_LABEL)))
        memcpy(arguments->label, PyBytes_AsString(value), (size_t)PyBytes_Size(value));
    if ((value = given_for(call, PYC_ROLE_RESERVATION)))
        arguments->reservation = ((pyc_python_request *)value)->work;
}

static bool read_options(const entry *self, const group_handle *group, const bound *call,
                         pyc_arguments *arguments) {
    PyObject *value;
    const pyc_call_spec *spec = arguments->spec;
    if (spec->peer && !(read_peer(self, group, call, spec, PYC_ROLE_PEER, &arguments->peer) &&
                        read_tag(self, call, PYC_ROLE_TAG, only_receives(spec), &arguments->tag)))
        return false;
    if (spec->source &&
        !(read_peer(self, group, call, spec, PYC_ROLE_SOURCE, &arguments->source) &&
          read_tag(self, call, PYC_ROLE_RECEIVE_TAG, true, &arguments->receive_tag)))
        return false;
    if ((value = given_for(call, PYC_ROLE_OP)) && !pyc_python_read_op(value, arguments))
        return false;
    if ((value = given_for(call, PYC_ROLE_ALGORITHM)) &&
        !pyc_python_read_algorithm(value, arguments))
        return false;
    value = given_for(call, PYC_ROLE_ASYNC);
    arguments->is_background = arguments->spec->is_background || value;
    if (!self->spec)
        read_internal_options(call, arguments);
    return !value || value == Py_True;
}

/* `operands` get new references. A list is None only away from the root, where it may be. */
static bool read_operands(pyc_python_reader *reader, const pyc_group *group, const bound *call,
                          pyc_arguments *arguments, PyObject **operands) {
    const pyc_call_spec *spec = arguments->spec;
    for (int side = 0; side < 2; side++) {
        pyc_layout layout = (side ? spec->input : spec->output).layout;
        pyc_operand *operand = side ? &arguments->input : &arguments->output;
        if (!layout)
            continue;
        operands[side] = call->values[PYC_ROLE_OUTPUT + side];
        PyObject *splits = given_for(call, PYC_ROLE_OUTPUT_SPLITS + side);
        if (!pyc_python_read_operand(reader, layout, &operands[side], operand) ||
            (operands[side] == Py_None &&
             (!spec->peer || arguments->peer == pyc_group_rank(group))) ||
            (splits && !pyc_python_read_splits(reader, splits, operand)))
            return false;
    }
    PyObject *dtype = given_for(call, PYC_ROLE_DTYPE);
    if (dtype)
        ((pyc_array *)arguments->output.arrays)->dtype = (pyc_dtype)PyLong_AsLong(dtype);
    return true;
}

static PyObject *start(group_handle *group, const pyc_arguments *arguments, PyObject **operands,
                       PyObject *held, pyc_python_request *work) {
    work->output = Py_XNewRef(operands[0]);
    work->input = Py_XNewRef(operands[1]);
    work->held = Py_XNewRef(held);
    if (pyc_group_submit((pyc_group *)(uintptr_t)group->address, arguments, &work->work) != PYC_OK)
        return pyc_python_raise_last_error();
    return Py_NewRef((PyObject *)work);
}

/* What a blocking receive returns, unless it is a plain one. Frees the work. */
static PyObject *finish_receive(const group_handle *group, pyc_work *work, uint32_t flags) {
    PyObject *result = pyc_python_await(work, true) ? pyc_python_status(work, group->names) : NULL;
    if (result && result != Py_None && flags & PYC_RECEIVE_ALLOCATE) {
        PyObject *status = result, *data = pyc_python_take_data(work);
        result = data ? PyTuple_Pack(2, data, status) : NULL;
        Py_XDECREF(data);
        Py_DECREF(status);
    }
    pyc_work_free(work);
    return result;
}

static PyObject *run(const entry *self, group_handle *group, const pyc_arguments *arguments) {
    const pyc_call_spec *spec = arguments->spec;
    bool is_transfer = spec->collective == PYC_COLLECTIVE_COUNT;
    pyc_work *work;
    if (pyc_group_submit((pyc_group *)(uintptr_t)group->address, arguments, &work) != PYC_OK)
        return pyc_python_raise_last_error();
    uint32_t flags = spec->flags | arguments->flags;
    if (spec->source || (flags && only_receives(spec)))
        return finish_receive(group, work, flags);
    int32_t peer = pyc_python_finish(work, is_transfer);
    if (peer < PYC_ANY_RANK || !is_transfer || !spec->output.layout)
        return peer < PYC_ANY_RANK ? NULL : Py_NewRef(Py_None);
    return self->present >> PYC_ROLE_GLOBAL_PEER & 1
               ? Py_NewRef(PyTuple_GetItem(group->names, peer))
               : PyLong_FromLong(peer);
}

static const pyc_call_spec *spec_of(const entry *self, const bound *call) {
    PyObject *name = call->values[PYC_ROLE_NAME];
    PyObject *index = name ? PyDict_GetItem(spec_indices, name) : NULL;
    return index ? pyc_call_spec_at((int32_t)PyLong_AsLong(index)) : self->spec;
}

/* Takes the reference, which may be NULL. */
static PyObject *converted(const entry *self, PyObject *value) {
    PyObject *result = value ? PyObject_CallFunctionObjArgs(self->convert, value, NULL) : NULL;
    Py_XDECREF(value);
    return result;
}

/* NULL without an exception if it leaves the call to Python. It has then done nothing. */
static PyObject *try_fast_path(const entry *self, group_handle *group, bound *call) {
    pyc_arguments arguments = self->zeros;
    arguments.spec = spec_of(self, call);
    if (!arguments.spec || given_for(call, PYC_ROLE_OTHER))
        return NULL;
    pyc_python_reader reader;
    reader.used = 0;
    reader.held = NULL;
    memset(reader.heap, 0, sizeof reader.heap);
    PyObject *operands[2] = {NULL, NULL}, *result = NULL;
    pyc_python_request *work = NULL;
    bool is_plain = read_options(self, group, call, &arguments);
    PyObject *message = NULL, **input = &call->values[PYC_ROLE_INPUT];
    if (is_plain && self->convert && arguments.spec->input.layout &&
        !(*input = message = converted(self, Py_NewRef(*input))))
        return NULL;
    /* Making the work can run finalizers, which must not come between the reading and the use. */
    if (is_plain && (reader.is_background = arguments.is_background))
        is_plain = (work = pyc_python_request_new((PyObject *)group)) != NULL;
    if (is_plain &&
        read_operands(&reader, (pyc_group *)(uintptr_t)group->address, call, &arguments, operands))
        result = work ? start(group, &arguments, operands, reader.held, work)
                      : run(self, group, &arguments);
    else if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
    pyc_python_request_drop(work);
    Py_XDECREF(operands[0]);
    Py_XDECREF(operands[1]);
    pyc_python_reader_release(&reader);
    if (self->convert && !message)
        return converted(self, result);
    Py_XDECREF(message);
    return result;
}

/* ---- Calling ---- */

PyObject *pyc_python_call_function(const entry *self, PyObject *const *given, Py_ssize_t count,
                                   PyObject *names) {
    PyObject *arguments = PyTuple_New(count), *keywords = names && arguments ? PyDict_New() : NULL;
    bool is_packed = arguments && (keywords || !names);
    for (Py_ssize_t i = 0; is_packed && i < count; i++)
        PyTuple_SetItem(arguments, i, Py_NewRef(given[i]));
    for (Py_ssize_t i = 0; is_packed && names && i < Py_SIZE(names); i++)
        is_packed = PyDict_SetItem(keywords, PyTuple_GetItem(names, i), given[count + i]) == 0;
    PyObject *result = is_packed ? PyObject_Call(self->function, arguments, keywords) : NULL;
    Py_XDECREF(arguments);
    Py_XDECREF(keywords);
    return result;
}

void pyc_python_unwind(pyc_group *group, uint64_t mark, pyc_collective collective) {
    if (PyErr_ExceptionMatches(PyExc_MemoryError))
        pyc_group_unwind(group, mark, collective, PYC_ERROR_SYSTEM,
                         "it ran out of memory in a call.");
    else
        pyc_group_unwind(
            group, mark, collective, PYC_ERROR_PEER_LOST,
            PyErr_ExceptionMatches(PyExc_Exception) ? NULL : "it was interrupted by a signal.");
}

static PyObject *vector_call(PyObject *object, PyObject *const *given, size_t flagged,
                             PyObject *names) {
    const entry *self = (entry *)object;
    Py_ssize_t count = (Py_ssize_t)(flagged & ~PYC_PYTHON_OFFSET_FLAG);
    bound call;
    bool fits = pyc_python_bind(self, given, count, names, &call);
    /* The reference keeps the group's memory, which another thread may destroy during the call. */
    group_handle *group = communicator_for(call.values[PYC_ROLE_GROUP]);
    if (!group)
        return pyc_python_call_function(self, given, count, names);
    pyc_group *core = (pyc_group *)(uintptr_t)group->address;
    uint64_t mark = pyc_group_mark(core);
    PyObject *result = fits ? try_fast_path(self, group, &call) : NULL;
    if (!result && !PyErr_Occurred())
        result = pyc_python_call_function(self, given, count, names);
    if (!result)
        pyc_python_unwind(core, mark, self->counts_as);
    Py_DECREF(group);
    return result;
}

/* For `entry.__call__`, which has a tuple and a dict. */
static PyObject *tuple_call(PyObject *self, PyObject *arguments, PyObject *keywords) {
    return PyObject_Call(self, arguments, keywords);
}

/* ---- An entry binds, prints and pickles as its function would ---- */

static PyObject *bind_to(PyObject *self, PyObject *owner, PyObject *Py_UNUSED(type)) {
    return !owner || owner == Py_None
               ? Py_NewRef(self)
               : PyObject_CallFunctionObjArgs(method_type, self, owner, NULL);
}

static PyObject *represent(PyObject *self) {
    return PyObject_Repr(((entry *)self)->function);
}

static PyObject *reduce(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyObject_GetAttrString(self, "__qualname__");
}

/* (function, index in the call table or -1, the collective that a failure counts as, number of
 * positional parameters, and for each parameter its name, its role and any default; for a transfer
 * of objects also `convert`, the flags and the label) */
static PyObject *create(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *parameters, *label = NULL;
    int spec_index, counts_as;
    entry *self = (entry *)PyType_GenericAlloc(entry_type, 0);
    if (!self || !PyArg_ParseTuple(arguments, "OiinO!|OIS", &self->function, &spec_index,
                                   &counts_as, &self->positional_count, &PyTuple_Type, &parameters,
                                   &self->convert, &self->zeros.flags, &label))
        return NULL;
    if ((self->parameter_count = Py_SIZE(parameters)) > PYC_PYTHON_MOST_PARAMETERS)
        return PyErr_Format(PyExc_ValueError, "too many parameters for an entry");
    Py_INCREF(arguments);
    self->by_role[PYC_ROLE_GROUP] = Py_None; /* without such a parameter, the default group */
    for (Py_ssize_t i = 0; i < self->parameter_count; i++) {
        int role;
        if (!PyArg_ParseTuple(PyTuple_GetItem(parameters, i), "Ui|O", &self->names[i], &role,
                              &self->defaults[i]))
            return NULL;
        self->roles[i] = (pyc_role)role;
        self->by_role[role] = self->defaults[i];
        self->required |= (uint32_t)!self->defaults[i] << i;
        self->present |= 1u << role;
    }
    if (label)
        strncpy(self->zeros.label, PyBytes_AsString(label), sizeof self->zeros.label - 1);
    self->spec = pyc_call_spec_at(spec_index);
    self->counts_as = (pyc_collective)counts_as;
    self->call = vector_call;
    return Py_NewRef((PyObject *)self);
}

/* (ProcessGroup, types.MethodType, the table's indices by name, the globals that hold `default`) */
static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "OOO!O!", &process_group_type, &method_type, &PyDict_Type,
                          &spec_indices, &PyDict_Type, &world))
        return NULL;
    Py_INCREF(arguments);
    return Py_NewRef(Py_None);
}

/* ---- The types ---- */

/* ffi.gc() would free the group while the finalizers of a cycle can still reach it. */
static void deallocate_handle(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    pyc_group_free((pyc_group *)(uintptr_t)((group_handle *)self)->address);
    Py_XDECREF(((group_handle *)self)->names);
    Py_XDECREF(((group_handle *)self)->ranks_by_name);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static int add_types(PyObject *module) {
    static PyMemberDef handle_members[] = {
        {"address", T_ULONGLONG, offsetof(group_handle, address), 0, NULL},
        {"names", T_OBJECT_EX, offsetof(group_handle, names), 0, NULL},
        {"ranks_by_name", T_OBJECT_EX, offsetof(group_handle, ranks_by_name), 0, NULL},
        {NULL, 0, 0, 0, NULL}};
    static PyType_Slot handle_slots[] = {
        {Py_tp_members, handle_members}, {Py_tp_dealloc, deallocate_handle}, {0, NULL}};
    static PyType_Spec handle_spec = {"pyc10d._native.GroupHandle", sizeof(group_handle), 0,
                                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, handle_slots};
    static PyMemberDef members[] = {
        {"__vectorcalloffset__", T_PYSSIZET, offsetof(entry, call), READONLY, NULL},
        {"__weaklistoffset__", T_PYSSIZET, offsetof(entry, weak_references), READONLY, NULL},
        {"__dictoffset__", T_PYSSIZET, offsetof(entry, attributes), READONLY, NULL},
        {NULL, 0, 0, 0, NULL}};
    static PyGetSetDef properties[] = {
        {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
        {NULL, NULL, NULL, NULL, NULL}};
    static PyMethodDef methods[] = {{"__reduce__", reduce, METH_NOARGS, NULL},
                                    {NULL, NULL, 0, NULL}};
    static PyType_Slot slots[] = {{Py_tp_call, tuple_call},
                                  {Py_tp_descr_get, bind_to},
                                  {Py_tp_repr, represent},
                                  {Py_tp_members, members},
                                  {Py_tp_methods, methods},
                                  {Py_tp_getset, properties},
                                  {0, NULL}};
    static PyType_Spec spec = {"pyc10d._native.Entry", sizeof(entry), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION |
                                   Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_METHOD_DESCRIPTOR |
                                   PYC_PYTHON_HAS_VECTORCALL,
                               slots};
    return !(entry_type = (PyTypeObject *)PyType_FromSpec(&spec)) ||
           !(handle_type = (PyTypeObject *)PyType_FromSpec(&handle_spec)) ||
           PyModule_AddType(module, handle_type);
}

/* cffi owns the module's initialisation, so this is called through it, without the GIL. */
int pyc_python_install(uintptr_t address) {
    static PyMethodDef functions[] = {{"entry", create, METH_VARARGS, NULL},
                                      {"configure_entries", configure, METH_VARARGS, NULL},
                                      {NULL, NULL, 0, NULL}};
    PyObject *module = (PyObject *)address;
    PyGILState_STATE state = PyGILState_Ensure();
    bool has_failed = !(default_name = PyUnicode_InternFromString("default")) ||
                      !(communicator_name = PyUnicode_InternFromString("_communicator")) ||
                      add_types(module) || PyModule_AddFunctions(module, functions) ||
                      pyc_python_add_arguments(module) || pyc_python_add_requests(module) ||
                      pyc_python_add_buffers() || pyc_python_add_objects(module);
    PyErr_Clear();
    PyGILState_Release(state);
    return has_failed;
}
