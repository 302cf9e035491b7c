/* Reads a hot entry's arguments into a call. Each function gives false, with no exception set, for
 * whatever is not plain and right; Python then handles or describes it. */
#ifndef PYC_PYTHON_HOT_ARGUMENTS_H
#define PYC_PYTHON_HOT_ARGUMENTS_H

#include <Python.h>

#include "include/pyc10d.h"

/* Longer lists would need memory, and a better search for overlaps. */
enum { PYC_HOT_MOST_PARTS = 32 };

typedef struct {
    pyc_part data[PYC_HOT_MOST_PARTS], input[PYC_HOT_MOST_PARTS];
    PyObject *held[2]; /* the lists' items, which another thread might take out */
} pyc_hot_tables;

/* Each keeps its arguments for good. */
bool pyc_hot_learn_numpy(PyObject *array_type, PyObject *dtypes, PyObject *ops,
                         PyObject *auto_name);
PyObject *pyc_hot_learn_bfloat16(PyObject *module, PyObject *type_number);
PyObject *pyc_hot_learn_torch(PyObject *module, PyObject *arguments);

bool pyc_hot_read_array(PyObject *object, pyc_call *call);
/* One or both arrays hold a piece for each rank. */
bool pyc_hot_read_stacked(const pyc_group *group, PyObject *output, PyObject *input,
                          pyc_call *call);
/* A side with a piece for each rank is a list. Release `held` whatever the outcome. */
bool pyc_hot_read_listed(const pyc_group *group, PyObject *output, PyObject *input,
                         pyc_hot_tables *tables, pyc_call *call);
bool pyc_hot_read_op(PyObject *object, pyc_call *call);
bool pyc_hot_read_algorithm(PyObject *object, pyc_call *call);
bool pyc_hot_read_root(const pyc_group *group, PyObject *object, pyc_call *call);

#endif
