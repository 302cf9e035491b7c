/* Reads mpi4py's message specifications. Each function gives false, perhaps with an exception, for
 * whatever is not plain and right; pyc10d/MPI/messages.py then reads it, or says what is wrong. */
#ifndef PYC_PYTHON_MPI_MESSAGE_H
#define PYC_PYTHON_MPI_MESSAGE_H

#include <Python.h>

#include "include/pyc10d_binding.h"

/* Zeroed at first. */
typedef struct {
    PyObject *items, *owner; /* new references; the owner keeps the memory alive */
    PyObject *datatype, *counts, *displacements; /* among the items; the last two may be NULL */
    pyc_array array;                             /* the whole buffer, until it is cut */
} pyc_mpi_message;

/* The whole of `array` is `blocks` equal blocks. */
bool pyc_mpi_read(pyc_mpi_message *message, PyObject *spec, bool is_written, int32_t blocks);
/* For the `v` calls. `blocks` has room for `size` arrays. */
bool pyc_mpi_read_uneven(pyc_mpi_message *message, PyObject *spec, bool is_written, int32_t size,
                         pyc_array *blocks);

static inline void pyc_mpi_release(pyc_mpi_message *message) {
    Py_XDECREF(message->items);
    Py_XDECREF(message->owner);
}

/* (numpy.ndarray, Datatype, a dict of the datatypes by their letters) */
PyObject *pyc_mpi_learn_datatypes(PyObject *module, PyObject *arguments);

#endif
