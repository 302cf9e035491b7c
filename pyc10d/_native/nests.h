#ifndef PYC_PYTHON_NESTS_H
#define PYC_PYTHON_NESTS_H

#include <stdint.h>

/* cdef: begin */
/* Adds `survey` and `copy_leaves` to the module at that address. Returns 0 on success. */
int pyc_python_install_nests(uintptr_t module);
/* cdef: end */

#endif
