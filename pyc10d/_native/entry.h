#ifndef PYC_PYTHON_ENTRY_H
#define PYC_PYTHON_ENTRY_H

#include <stdint.h>

/* cdef: begin */

/* What a parameter of a function means to its entry. */
typedef enum {
    PYC_ROLE_OTHER, /* only Python knows, so the fast path needs it to be left out */
    PYC_ROLE_GROUP,
    PYC_ROLE_NAME, /* of the row of the call table, for an entry that serves them all */
    PYC_ROLE_OUTPUT,
    PYC_ROLE_INPUT,
    PYC_ROLE_OUTPUT_SPLITS,
    PYC_ROLE_INPUT_SPLITS,
    PYC_ROLE_PEER,
    PYC_ROLE_GLOBAL_PEER, /* as the default group counts */
    PYC_ROLE_SOURCE,      /* with the next two, for the receive of a sendrecv */
    PYC_ROLE_GLOBAL_SOURCE,
    PYC_ROLE_RECEIVE_TAG,
    PYC_ROLE_FLAGS,
    PYC_ROLE_OP,
    PYC_ROLE_ALGORITHM,
    PYC_ROLE_TAG,
    PYC_ROLE_ASYNC,
    PYC_ROLE_INTENT,
    PYC_ROLE_LABEL,
    PYC_ROLE_DTYPE,
    PYC_ROLE_RESERVATION,
    PYC_ROLE_STATUS, /* which a method of pyc10d.MPI fills in */
    PYC_ROLE_COUNT,
} pyc_role;

/* Adds the entries and the requests to the module at that address. Returns 0 on success. */
int pyc_python_install(uintptr_t module);

/* cdef: end */

#endif
