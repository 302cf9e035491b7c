#ifndef PYC_PYTHON_SHORTCUTS_H
#define PYC_PYTHON_SHORTCUTS_H

#include <stdint.h>

/* cdef: begin */

/* Adds `shortcut` and its type to the module at that address. Returns 0 on success. */
int pyc_python_install_shortcuts(uintptr_t module);

/* cdef: end */

#endif
