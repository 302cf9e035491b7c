#ifndef PYC_PYTHON_EXIT_STATUS_H
#define PYC_PYTHON_EXIT_STATUS_H

#include <stdbool.h>

/* cdef: begin */

/* Turns an exit status of 0 into 1. */
void pyc_python_fail_at_exit(void);
/* If this process exits with another status than 0, asks the PMI server at `fd` to end the job. */
void pyc_python_abort_job_on_failure(int fd);

/* cdef: end */

#endif
