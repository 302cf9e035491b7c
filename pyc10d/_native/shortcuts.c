/* Stands in for a Python function, whose frame would be a third of a small collective's time. It
 * offers the arguments to a hot entry if that takes all that were given, and else calls the
 * function. There are a few of them, which live as long as the process. */
#include <Python.h>
#include <structmember.h>

#include "shortcuts.h"

#include <stdbool.h>

/* Vectorcall joined the stable ABI in Python 3.12, with the values that 3.11 has too. */
#define HAS_VECTORCALL (1UL << 11)
#define OFFSET_FLAG ((size_t)1 << (8 * sizeof(size_t) - 1))
typedef PyObject *vector_function(PyObject *, PyObject *const *, size_t, PyObject *);
typedef PyObject *fast_function(PyObject *, PyObject *const *, Py_ssize_t);

enum { MOST_PARAMETERS = 8, GROUP_POSITION = 0, NO_POSITION = -1 };

typedef struct {
    PyObject *name, *default_value; /* the latter NULL if there is none */
    int position;                   /* among the entry's arguments */
} parameter;

typedef struct {
    PyObject base;
    vector_function *call;
    PyObject *attributes, *weak_references, *function, *world;
    PyObject *group_type; /* None if ranks would have to be translated for another group */
    fast_function *entry;
    parameter parameters[MOST_PARAMETERS];
    Py_ssize_t parameter_count, positional_count, entry_count;
} shortcut;

static PyTypeObject *shortcut_type;
static PyObject *default_name, *address_name;

/* Names are compared by identity: those in source code are interned. */
static bool bind(const shortcut *self, PyObject *const *given, Py_ssize_t count, PyObject *names,
                 PyObject **arguments) {
    Py_ssize_t name_count = names ? Py_SIZE(names) : 0, matched = 0;
    for (Py_ssize_t i = 0; i < self->parameter_count; i++) {
        const parameter *each = &self->parameters[i];
        PyObject *value = i < count ? given[i] : each->default_value;
        for (Py_ssize_t named = 0; i >= count && named < name_count; named++) {
            if (PyTuple_GetItem(names, named) == each->name) {
                value = given[count + named];
                matched++;
            }
        }
        if (!value || (each->position == NO_POSITION && value != each->default_value))
            return false;
        if (each->position != NO_POSITION)
            arguments[each->position] = value;
    }
    return matched == name_count && count <= self->positional_count;
}

/* True if it made the call. */
static PyObject *try_entry(const shortcut *self, PyObject **arguments) {
    PyObject *given = arguments[GROUP_POSITION];
    PyObject *group = (PyObject *)Py_TYPE(given) == self->group_type
                          ? given
                          : PyDict_GetItem(self->world, default_name);
    if (!group || group == Py_None || (given != Py_None && given != group))
        return Py_NewRef(Py_False);
    Py_INCREF(group); /* another thread may destroy it during the call */
    PyObject *address = arguments[GROUP_POSITION] = PyObject_GetAttr(group, address_name);
    PyObject *has_run = address ? self->entry(NULL, arguments, self->entry_count) : NULL;
    Py_XDECREF(address);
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
    PyObject *arguments[MOST_PARAMETERS];
    if (bind(self, given, count, names, arguments)) {
        PyObject *has_run = try_entry(self, arguments);
        Py_XDECREF(has_run); /* True and False outlive this */
        if (has_run != Py_False)
            return has_run ? Py_NewRef(Py_None) : NULL;
    }
    return pass_on(object, given, count, names);
}

/* (function, the globals that hold `default`, group type, entry, number of positional parameters,
 * and for each parameter its name, its position and any default) */
static PyObject *create(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *entry, *parameters;
    shortcut *self = (shortcut *)PyType_GenericAlloc(shortcut_type, 0);
    if (!self || !PyArg_ParseTuple(arguments, "OO!OO!nO!", &self->function, &PyDict_Type,
                                   &self->world, &self->group_type, &PyCFunction_Type, &entry,
                                   &self->positional_count, &PyTuple_Type, &parameters))
        return NULL;
    if ((self->parameter_count = Py_SIZE(parameters)) > MOST_PARAMETERS)
        return PyErr_Format(PyExc_ValueError, "too many parameters for a shortcut");
    Py_INCREF(arguments);
    for (Py_ssize_t i = 0; i < self->parameter_count; i++) {
        parameter *each = &self->parameters[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(parameters, i), "Ui|O", &each->name, &each->position,
                              &each->default_value))
            return NULL;
        self->entry_count += each->position != NO_POSITION;
    }
    self->entry = (fast_function *)(void (*)(void))PyCFunction_GetFunction(entry);
    self->call = call;
    return Py_NewRef((PyObject *)self);
}

int pyc_python_install_shortcuts(uintptr_t module) {
    static PyMethodDef methods[] = {{"shortcut", create, METH_VARARGS, NULL},
                                    {NULL, NULL, 0, NULL}};
    static PyMemberDef members[] = {
        {"__vectorcalloffset__", T_PYSSIZET, offsetof(shortcut, call), READONLY, NULL},
        {"__weaklistoffset__", T_PYSSIZET, offsetof(shortcut, weak_references), READONLY, NULL},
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
