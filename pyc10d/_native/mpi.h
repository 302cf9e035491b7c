#ifndef PYC_PYTHON_MPI_H
#define PYC_PYTHON_MPI_H

#include <stdint.h>

/* cdef: begin */

/* What a method of pyc10d.MPI does, beyond its row of the call table. With no row and none of the
 * first three, it has no fast path. */
enum {
    PYC_MPI_SENDS = 1,
    PYC_MPI_RECEIVES = 2,
    PYC_MPI_WAITS = 4, /* it is a request's */
    PYC_MPI_OBJECTS = 8,
    PYC_MPI_BACKGROUND = 16,
    PYC_MPI_UNEVEN = 32,
};

/* In place of a dtype, for the receive of an object. */
enum { PYC_MPI_OBJECT = -1 };

/* Added to a pyc_op that is right only for elements which are 0 or 1. */
enum { PYC_MPI_ON_TRUTH_VALUES = 128 };

/* Adds the functions to the module at that address. Returns 0 on success. */
int pyc_python_install_mpi(uintptr_t module);
void pyc_python_memory_fence(void);

/* cdef: end */

#endif
