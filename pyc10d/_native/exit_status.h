#ifndef PYC_PYTHON_EXIT_STATUS_H
#define PYC_PYTHON_EXIT_STATUS_H

#include <stdbool.h>
#include <stdint.h>

/* cdef: begin */

/* Turns an exit status of 0 into 1. */
void pyc_python_fail_at_exit(void);
/* If this process exits with another status than 0, asks the PMI server at `fd` to end the job. */
void pyc_python_abort_job_on_failure(int fd);
/* Takes the addresses of MPI_Finalized and MPI_Finalize, and finalises if this process exits with
 * status 0. False, and does nothing, where the status cannot be known. */
bool pyc_python_finalize_mpi_on_success(uintptr_t is_finalized, uintptr_t finalize);

/* cdef: end */

#endif
