/* The loops of pyc10d.parallel over many small arrays, each of which would cost more in Python than
 * its share of the collective. No Python code runs in here, so a pytree cannot change meanwhile. */
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/ndarraytypes.h>

#include "pytree.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { DEEPEST_LEVEL = 64, FIRST_CAPACITY = 8192 };

typedef struct {
    PyObject *array_type, *leaves, *odd_indices;
    char *signature;
    size_t length, capacity;
} flatten_state;

static bool append(flatten_state *state, const void *bytes, size_t count) {
    if (state->length + count > state->capacity) {
        state->capacity = 2 * (state->length + count) + FIRST_CAPACITY;
        char *grown = realloc(state->signature, state->capacity);
        if (!grown)
            return false;
        state->signature = grown;
    }
    memcpy(state->signature + state->length, bytes, count);
    state->length += count;
    return true;
}

/* Short for small numbers, since the signature is hashed on every call. */
static inline bool append_number(flatten_state *state, char kind, int64_t number) {
    bool is_short = number >= 0 && number < UINT16_MAX;
    uint16_t brief = is_short ? (uint16_t)number : UINT16_MAX;
    char head[] = {kind, (char)(brief & 0xff), (char)(brief >> 8)};
    return append(state, head, sizeof head) && (is_short || append(state, &number, sizeof number));
}

static bool append_key(flatten_state *state, PyObject *key) {
    if (PyLong_CheckExact(key)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(key, &overflow);
        return !overflow && append_number(state, 'i', number);
    }
    Py_ssize_t length;
    const char *signature =
        PyUnicode_CheckExact(key) ? PyUnicode_AsUTF8AndSize(key, &length) : NULL;
    return signature && append_number(state, 's', length) &&
           append(state, signature, (size_t)length);
}

static bool is_plain(const flatten_state *state, PyObject *leaf) {
    if ((PyObject *)Py_TYPE(leaf) != state->array_type)
        return false;
    const PyArray_Descr *element = PyArray_DESCR((PyArrayObject *)leaf);
    return PyArray_FLAGS((PyArrayObject *)leaf) & NPY_ARRAY_WRITEABLE &&
           element->byteorder != NPY_OPPBYTE && element->type_num <= NPY_CLONGDOUBLE;
}

static bool append_leaf(flatten_state *state, PyObject *leaf) {
    bool is_appended;
    if (is_plain(state, leaf)) {
        PyArrayObject *array = (PyArrayObject *)leaf;
        is_appended = append_number(state, 'a', PyArray_TYPE(array));
        for (int axis = 0; is_appended && axis < PyArray_NDIM(array); axis++)
            is_appended = append_number(state, 'x', PyArray_DIM(array, axis));
    } else {
        PyObject *index = PyLong_FromSsize_t(Py_SIZE(state->leaves));
        is_appended =
            index && PyList_Append(state->odd_indices, index) == 0 && append(state, "o", 1);
        Py_XDECREF(index);
    }
    return is_appended && PyList_Append(state->leaves, leaf) == 0;
}

static bool walk(flatten_state *state, PyObject *node, int level) {
    if ((PyObject *)Py_TYPE(node) == state->array_type)
        return append_leaf(state, node);
    if (node == Py_None)
        return append(state, "n", 1);
    bool is_list = PyList_CheckExact(node), is_fine = level < DEEPEST_LEVEL;
    if (is_list || PyTuple_CheckExact(node)) {
        is_fine = is_fine && append_number(state, is_list ? 'l' : 't', Py_SIZE(node));
        for (Py_ssize_t i = 0; is_fine && i < Py_SIZE(node); i++)
            is_fine = walk(state, (is_list ? PyList_GetItem : PyTuple_GetItem)(node, i), level + 1);
        return is_fine;
    }
    if (PyDict_CheckExact(node)) {
        is_fine = is_fine && append_number(state, 'd', PyDict_Size(node));
        PyObject *key, *child;
        for (Py_ssize_t position = 0; is_fine && PyDict_Next(node, &position, &key, &child);)
            is_fine = append_key(state, key) && walk(state, child, level + 1);
        return is_fine;
    }
    bool is_subclass = PyList_Check(node) || PyTuple_Check(node) || PyDict_Check(node);
    return !is_subclass && append_leaf(state, node);
}

/* (pytree, numpy.ndarray). Gives a signature that differs between any two pytrees of other
 * structures or plain arrays, the leaves, and the indices of those that are not plain. Gives None
 * for a pytree with subclasses or unusual keys. */
static PyObject *flatten_pytree(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                                Py_ssize_t count) {
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "flatten_pytree takes two arguments");
    flatten_state state = {arguments[1], PyList_New(0), PyList_New(0), NULL, 0, 0};
    PyObject *result;
    if (state.leaves && state.odd_indices && walk(&state, arguments[0], 0)) {
        PyObject *signature = PyBytes_FromStringAndSize(state.signature, (Py_ssize_t)state.length);
        result = signature ? PyTuple_Pack(3, signature, state.leaves, state.odd_indices) : NULL;
        Py_XDECREF(signature);
    } else {
        PyErr_Clear();
        result = Py_NewRef(Py_None);
    }
    free(state.signature);
    Py_XDECREF(state.leaves);
    Py_XDECREF(state.odd_indices);
    return result;
}

static size_t element_count(PyArrayObject *array) {
    size_t count = 1;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        count *= (size_t)PyArray_DIM(array, axis);
    return count;
}

/* (list of arrays, list of indices, flat array, bytes an element, whether that is the target).
 * Gives False, perhaps after copying some, at an array that is strided or does not fit. */
static PyObject *copy_leaves(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                             Py_ssize_t count) {
    if (count != 5 || !PyList_CheckExact(arguments[1]))
        return PyErr_Format(PyExc_TypeError, "copy_leaves takes five arguments");
    PyArrayObject *flat = (PyArrayObject *)arguments[2];
    size_t element_bytes = PyLong_AsSize_t(arguments[3]), left = element_count(flat);
    char *position = PyArray_DATA(flat);
    for (Py_ssize_t i = 0; i < Py_SIZE(arguments[1]); i++) {
        PyArrayObject *leaf = (PyArrayObject *)PyList_GetItem(
            arguments[0], PyLong_AsSsize_t(PyList_GetItem(arguments[1], i)));
        if (!leaf)
            return NULL;
        if (Py_TYPE((PyObject *)leaf) != Py_TYPE(arguments[2]) ||
            PyArray_DESCR(leaf) != PyArray_DESCR(flat) ||
            !(PyArray_FLAGS(leaf) & NPY_ARRAY_C_CONTIGUOUS) || element_count(leaf) > left)
            return Py_NewRef(Py_False);
        size_t elements = element_count(leaf), bytes = elements * element_bytes;
        if (arguments[4] == Py_True)
            memcpy(position, PyArray_DATA(leaf), bytes);
        else
            memcpy(PyArray_DATA(leaf), position, bytes);
        position += bytes;
        left -= elements;
    }
    return Py_NewRef(Py_True);
}

static PyMethodDef METHODS[] = {
    {"flatten_pytree", (PyCFunction)(void (*)(void))flatten_pytree, METH_FASTCALL, NULL},
    {"copy_leaves", (PyCFunction)(void (*)(void))copy_leaves, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

int pyc_python_install_pytree(uintptr_t module) {
    PyGILState_STATE state = PyGILState_Ensure();
    int result = PyModule_AddFunctions((PyObject *)module, METHODS);
    PyErr_Clear();
    PyGILState_Release(state);
    return result;
}
