/* The fast path of a method of torch's ProcessGroup. It turns a plain call into one of an entry,
 * and leaves any other, untouched, to the method in Python. torch_backend/fast_path.py says what
 * each part is. These objects live as long as the process. */
#include <Python.h>

#include "torch_method.h"

#include <stdbool.h>
#include <string.h>

typedef struct {
    PyObject base;
    PyObject *fallback, *entry, *options_type;
    Py_ssize_t timeout_at, async_at, op_at, root_at; /* in torch's struct; -1 for none */
    Py_ssize_t operand_count;
    int is_listed;
    PyObject *tensor_type, *ops, *flags, *probes, *ended_type, *wrap, *tell_peers, *method_type;
} torch_method;

/* An instance of a pybind11 class with one C++ base. */
typedef struct {
    PyObject base;
    const char *value;
} pybind_instance;

static PyTypeObject *type;
static PyObject *direct_name, *is_cpu_name, *is_sparse_name, *outputs_name;

/* Takes the reference. -1 stands for an error. */
static int truth_of(PyObject *answer) {
    int truth = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return truth;
}

static bool is_watched(const torch_method *self) {
    for (Py_ssize_t i = 0; i < Py_SIZE(self->flags); i += 2) {
        PyObject *owner = PyTuple_GetItem(self->flags, i);
        if (truth_of(PyObject_GetAttr(owner, PyTuple_GetItem(self->flags, i + 1))))
            return true;
    }
    for (Py_ssize_t i = 0; i < Py_SIZE(self->probes); i++) {
        if (truth_of(PyObject_CallNoArgs(PyTuple_GetItem(self->probes, i))))
            return true;
    }
    return false;
}

/* A new reference, or NULL. */
static PyObject *plain_tensor(const torch_method *self, PyObject *given) {
    if (self->is_listed && !(PyList_CheckExact(given) && Py_SIZE(given) == 1))
        return NULL;
    PyObject *tensor = Py_NewRef(self->is_listed ? PyList_GetItem(given, 0) : given);
    bool may_be_sparse = self->is_listed && self->op_at >= 0;
    if ((PyObject *)Py_TYPE(tensor) != self->tensor_type ||
        truth_of(PyObject_GetAttr(tensor, is_cpu_name)) != 1 ||
        (may_be_sparse && truth_of(PyObject_GetAttr(tensor, is_sparse_name))))
        Py_CLEAR(tensor);
    return tensor;
}

static int64_t integer_at(const char *fields, Py_ssize_t offset) {
    int64_t value;
    memcpy(&value, fields + offset, sizeof value);
    return value;
}

/* Puts new references to the entry's arguments in `parts`, also if it then fails. */
static bool read_call(const torch_method *self, PyObject *given, PyObject **parts, bool *is_async) {
    if (Py_SIZE(given) != self->operand_count + 2)
        return false;
    PyObject *options = PyTuple_GetItem(given, self->operand_count + 1);
    const char *fields = (PyObject *)Py_TYPE(options) == self->options_type
                             ? ((pybind_instance *)options)->value
                             : NULL;
    if (!fields || integer_at(fields, self->timeout_at) > 0 || is_watched(self) ||
        !(*parts = PyObject_GetAttr(PyTuple_GetItem(given, 0), direct_name)) || *parts++ == Py_None)
        return false;
    for (Py_ssize_t i = 1; i <= self->operand_count; i++) {
        if (!(*parts++ = plain_tensor(self, PyTuple_GetItem(given, i))))
            return false;
    }
    if (self->root_at >= 0 && !(*parts++ = PyLong_FromLongLong(integer_at(fields, self->root_at))))
        return false;
    if (self->op_at >= 0) {
        uint8_t op = (uint8_t)fields[self->op_at];
        if (op >= Py_SIZE(self->ops) ||
            (*parts++ = Py_NewRef(PyTuple_GetItem(self->ops, op))) == Py_None)
            return false;
    }
    *parts = PyBool_FromLong(*is_async = fields[self->async_at]);
    return true;
}

static PyObject *ended_work(const torch_method *self, PyObject *output) {
    PyObject *ended = PyType_GenericAlloc((PyTypeObject *)self->ended_type, 0);
    if (ended && PyObject_SetAttr(ended, outputs_name, output) != 0)
        Py_CLEAR(ended);
    return ended;
}

/* The call goes on, though its caller gets an error. */
static void abandon(const torch_method *self, PyObject *group) {
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    Py_XDECREF(PyObject_CallFunctionObjArgs(self->tell_peers, group, error, NULL));
    PyErr_Restore(kind, error, traceback);
}

static PyObject *call(PyObject *object, PyObject *given, PyObject *named) {
    const torch_method *self = (torch_method *)object;
    enum { MOST_PARTS = 5 };
    PyObject *parts[MOST_PARTS] = {NULL}, *result = NULL;
    bool is_async;
    if (!named && read_call(self, given, parts, &is_async)) {
        PyObject *work = PyObject_CallFunctionObjArgs(self->entry, parts[0], parts[1], parts[2],
                                                      parts[3], parts[4], NULL);
        if (work &&
            !(result = is_async ? PyObject_CallFunctionObjArgs(self->wrap, work, parts[1], NULL)
                                : ended_work(self, parts[1])))
            abandon(self, parts[0]);
        Py_XDECREF(work);
    } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear(); /* the method in Python meets it again, and counts the call */
        result = PyObject_Call(self->fallback, given, named);
    }
    for (int i = 0; i < MOST_PARTS; i++)
        Py_XDECREF(parts[i]);
    return result;
}

static PyObject *bind_to(PyObject *self, PyObject *owner, PyObject *Py_UNUSED(owner_type)) {
    return !owner || owner == Py_None ? Py_NewRef(self)
                                      : PyObject_CallFunctionObjArgs(
                                            ((torch_method *)self)->method_type, self, owner, NULL);
}

/* Takes the fields in their order. */
static PyObject *create(PyObject *Py_UNUSED(module), PyObject *arguments) {
    torch_method *self = (torch_method *)PyType_GenericAlloc(type, 0);
    if (self &&
        !PyArg_ParseTuple(arguments, "OOOnnnnnpOO!O!O!OOOO", &self->fallback, &self->entry,
                          &self->options_type, &self->timeout_at, &self->async_at, &self->op_at,
                          &self->root_at, &self->operand_count, &self->is_listed,
                          &self->tensor_type, &PyTuple_Type, &self->ops, &PyTuple_Type,
                          &self->flags, &PyTuple_Type, &self->probes, &self->ended_type,
                          &self->wrap, &self->tell_peers, &self->method_type))
        Py_CLEAR(self);
    if (self)
        Py_INCREF(arguments);
    return (PyObject *)self;
}

int pyc_python_install_torch_method(uintptr_t module) {
    static PyMethodDef functions[] = {{"torch_method", create, METH_VARARGS, NULL},
                                      {NULL, NULL, 0, NULL}};
    static PyType_Slot slots[] = {{Py_tp_call, call}, {Py_tp_descr_get, bind_to}, {0, NULL}};
    static PyType_Spec spec = {"pyc10d._native.TorchMethod", sizeof(torch_method), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION |
                                   Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_METHOD_DESCRIPTOR,
                               slots};
    PyGILState_STATE state = PyGILState_Ensure();
    bool has_failed = !(type = (PyTypeObject *)PyType_FromSpec(&spec)) ||
                      !(direct_name = PyUnicode_InternFromString("_direct")) ||
                      !(is_cpu_name = PyUnicode_InternFromString("is_cpu")) ||
                      !(is_sparse_name = PyUnicode_InternFromString("is_sparse")) ||
                      !(outputs_name = PyUnicode_InternFromString("outputs")) ||
                      PyModule_AddFunctions((PyObject *)module, functions);
    PyErr_Clear();
    PyGILState_Release(state);
    return has_failed;
}
