#ifndef PYC_PYTHON_TORCH_METHOD_H
#define PYC_PYTHON_TORCH_METHOD_H

#include <stdint.h>

/* cdef: begin */
/* Adds `torch_method` to the module at that address. Returns 0 on success. */
int pyc_python_install_torch_method(uintptr_t module);
/* cdef: end */

#endif
