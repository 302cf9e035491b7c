#ifndef PYC_PYTHON_ACTIVE_MESSAGES_H
#define PYC_PYTHON_ACTIVE_MESSAGES_H

#include <stdint.h>

/* cdef: begin */

/* Adds the entries of active messages to the module at that address. Returns 0 on success. */
int pyc_python_install_active_messages(uintptr_t module);

/* cdef: end */

#endif
