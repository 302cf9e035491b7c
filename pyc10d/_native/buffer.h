/* Memory that the core has received, as a writable buffer that owns it. */
#ifndef PYC_PYTHON_BUFFER_H
#define PYC_PYTHON_BUFFER_H

#include <Python.h>

#include "include/pyc10d.h"

/* Copies a small part, and takes over a large one, whose `data` is then NULL. */
PyObject *pyc_python_take_part(pyc_part *part);

int pyc_python_add_buffers(void);

/* cdef: begin */

/* free(), for cffi. */
void pyc_python_free(void *data);

/* cdef: end */

#endif
