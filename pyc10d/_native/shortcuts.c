/* Stands in for a Python function, whose frame would be a third of a small collective's time. It
 * offers the commonest arguments to a hot entry, on the default group, and else calls the function.
 * There are a few of them, which live as long as the process. */
#include <Python.h>
#include <structmember.h>

#include "shortcuts.h"

#include <stdbool.h>

/* Vectorcall joined the stable ABI in Python 3.12, with the values that 3.11 has too. */
#define HAS_VECTORCALL (1UL << 11)
#define OFFSET_FLAG ((size_t)1 << (8 * sizeof(size_t) - 1))
typedef PyObject *vector_function(PyObject *, PyObject *const *, size_t, PyObject *);
typedef PyObject *fast_function(PyObject *, PyObject *const *, Py_ssize_t);

enum { MOST_ARGUMENTS = 5 };

typedef struct {
    PyObject base;
    vector_function *call;
    PyObject *attributes, *function, *world;
    fast_function *entry;
    /* The entry's arguments after the group. A caller gives from `least` to `most` of the first,
     * and may give the last of those by `keyword`. */
    PyObject *defaults[MOST_ARGUMENTS], *keyword;
    Py_ssize_t least, most, count;
} shortcut;

static PyTypeObject *shortcut_type;
static PyObject *default_name, *address_name;

/* True if it made the call. */
static PyObject *try_entry(const shortcut *self, PyObject *const *given, Py_ssize_t given_count) {
    PyObject *group = PyDict_GetItem(self->world, default_name);
    if (!group || group == Py_None)
        Py_RETURN_FALSE;
    Py_INCREF(group); /* another thread may destroy it during the call */
    PyObject *arguments[1 + MOST_ARGUMENTS] = {PyObject_GetAttr(group, address_name)};
    for (Py_ssize_t i = 0; i < self->count; i++)
        arguments[1 + i] = i < given_count ? given[i] : self->defaults[i];
    PyObject *has_run = arguments[0] ? self->entry(NULL, arguments, 1 + self->count) : NULL;
    Py_XDECREF(arguments[0]);
    Py_DECREF(group);
    return has_run;
}

static PyObject *call_function(PyObject *self, PyObject *arguments, PyObject *keywords) {
    return PyObject_Call(((shortcut *)self)->function, arguments, keywords);
}

static PyObject *pass_on(PyObject *self, PyObject *const *given, Py_ssize_t count,
                         PyObject *names) {
    PyObject *arguments = PyTuple_New(count), *keywords = names ? PyDict_New() : NULL;
    bool is_packed = arguments && (keywords || !names);
    for (Py_ssize_t i = 0; is_packed && i < count; i++)
        PyTuple_SetItem(arguments, i, Py_NewRef(given[i]));
    for (Py_ssize_t i = 0; is_packed && names && i < Py_SIZE(names); i++)
        is_packed = PyDict_SetItem(keywords, PyTuple_GetItem(names, i), given[count + i]) == 0;
    PyObject *result = is_packed ? call_function(self, arguments, keywords) : NULL;
    Py_XDECREF(arguments);
    Py_XDECREF(keywords);
    return result;
}

static PyObject *call(PyObject *object, PyObject *const *given, size_t flagged, PyObject *names) {
    const shortcut *self = (shortcut *)object;
    Py_ssize_t count = (Py_ssize_t)(flagged & ~OFFSET_FLAG);
    bool is_common = !names ? count >= self->least && count <= self->most
                            : count == self->most - 1 && Py_SIZE(names) == 1 &&
                                  PyTuple_GetItem(names, 0) == self->keyword;
    if (is_common) {
        PyObject *has_run = try_entry(self, given, count + (names != NULL));
        Py_XDECREF(has_run); /* True and False outlive this */
        if (has_run != Py_False)
            return has_run ? Py_NewRef(Py_None) : NULL;
    }
    return pass_on(object, given, count, names);
}

/* (function, the globals that hold `default`, entry, defaults, least, most, keyword) */
static PyObject *create(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *entry, *defaults;
    shortcut *self = (shortcut *)PyType_GenericAlloc(shortcut_type, 0);
    if (!self || !PyArg_ParseTuple(arguments, "OO!O!O!nnO", &self->function, &PyDict_Type,
                                   &self->world, &PyCFunction_Type, &entry, &PyTuple_Type,
                                   &defaults, &self->least, &self->most, &self->keyword))
        return NULL;
    if ((self->count = Py_SIZE(defaults)) > MOST_ARGUMENTS)
        return PyErr_Format(PyExc_ValueError, "too many arguments for a shortcut");
    Py_INCREF(arguments);
    for (Py_ssize_t i = 0; i < self->count; i++)
        self->defaults[i] = PyTuple_GetItem(defaults, i);
    self->entry = (fast_function *)(void (*)(void))PyCFunction_GetFunction(entry);
    self->call = call;
    return Py_NewRef((PyObject *)self);
}

int pyc_python_install_shortcuts(uintptr_t module) {
    static PyMethodDef methods[] = {{"shortcut", create, METH_VARARGS, NULL},
                                    {NULL, NULL, 0, NULL}};
    static PyMemberDef members[] = {
        {"__vectorcalloffset__", T_PYSSIZET, offsetof(shortcut, call), READONLY, NULL},
        {"__dictoffset__", T_PYSSIZET, offsetof(shortcut, attributes), READONLY, NULL},
        {NULL, 0, 0, 0, NULL}};
    static PyGetSetDef properties[] = {
        {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
        {NULL, NULL, NULL, NULL, NULL}};
    static PyType_Slot slots[] = {{Py_tp_call, call_function},
                                  {Py_tp_members, members},
                                  {Py_tp_getset, properties},
                                  {0, NULL}};
    static PyType_Spec spec = {
        "pyc10d._native.Shortcut", sizeof(shortcut), 0,
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | HAS_VECTORCALL, slots};
    PyGILState_STATE state = PyGILState_Ensure();
    default_name = PyUnicode_InternFromString("default");
    address_name = PyUnicode_InternFromString("_address");
    shortcut_type = (PyTypeObject *)PyType_FromSpec(&spec);
    bool has_failed = !default_name || !address_name || !shortcut_type ||
                      PyModule_AddType((PyObject *)module, shortcut_type) ||
                      PyModule_AddFunctions((PyObject *)module, methods);
    PyErr_Clear();
    PyGILState_Release(state);
    return has_failed;
}
