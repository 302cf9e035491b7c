#ifndef PYC_PYTHON_OBJECTS_H
#define PYC_PYTHON_OBJECTS_H

#include <Python.h>

int pyc_python_add_objects(PyObject *module);

#endif
