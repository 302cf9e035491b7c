#ifndef PYC_PYTHON_HOT_CALLS_H
#define PYC_PYTHON_HOT_CALLS_H

#include <stdint.h>

/* cdef: begin */

/* Adds the hot entries to the module at that address. Returns 0 on success. */
int pyc_python_install(uintptr_t module);

/* cdef: end */

#endif
