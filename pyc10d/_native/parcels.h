#ifndef PYC_PYTHON_PARCELS_H
#define PYC_PYTHON_PARCELS_H

#include <stdint.h>

/* cdef: begin */

/* Adds the courier's entries to the module at that address. Returns 0 on success. */
int pyc_python_install_parcels(uintptr_t module);

/* cdef: end */

#endif
