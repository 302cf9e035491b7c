#ifndef PYC_PYTHON_PYTREE_H
#define PYC_PYTHON_PYTREE_H

#include <stdint.h>

/* cdef: begin */
/* Adds `flatten_pytree` and `copy_leaves` to the module at that address. Returns 0 on success. */
int pyc_python_install_pytree(uintptr_t module);
/* cdef: end */

#endif
