/* Reads Python's objects as the core's arguments. Each function gives false, perhaps with an
 * exception, for whatever is not plain and right; Python then converts it, or says what is wrong.
 */
#ifndef PYC_PYTHON_ARGUMENTS_H
#define PYC_PYTHON_ARGUMENTS_H

#include <Python.h>

#include "include/pyc10d_binding.h"

/* Room for one call's operands. Zero `used`, `heap` and `held`, and release it afterwards. */
typedef struct {
    bool is_background;
    size_t used;
    void *heap[4];  /* for what does not fit `room` */
    PyObject *held; /* a list of what keeps memory alive, beyond the operands themselves */
    int64_t room[512];
} pyc_python_reader;

/* *object becomes a new reference: to itself, or to a tuple of its items, which another thread
 * might take out of a list. */
bool pyc_python_read_operand(pyc_python_reader *reader, pyc_layout layout, PyObject **object,
                             pyc_operand *operand);
bool pyc_python_read_splits(pyc_python_reader *reader, PyObject *object, pyc_operand *operand);
void pyc_python_reader_release(pyc_python_reader *reader);

bool pyc_python_read_integer(PyObject *object, int64_t *value);
bool pyc_python_read_op(PyObject *object, pyc_arguments *arguments);
bool pyc_python_read_algorithm(PyObject *object, pyc_arguments *arguments);

int pyc_python_add_arguments(PyObject *module);

#endif
