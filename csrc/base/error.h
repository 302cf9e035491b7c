/* Whoever first sees an error describes it; callers only pass the status on. */
#ifndef PYC_BASE_ERROR_H
#define PYC_BASE_ERROR_H

#include "include/pyc10d.h"

#define PYC_PRINTF(format_index) __attribute__((format(printf, format_index, format_index + 1)))

#define PYC_TRY(expression)                                                                        \
    do {                                                                                           \
        pyc_status tried_ = (expression);                                                          \
        if (tried_ != PYC_OK)                                                                      \
            return tried_;                                                                         \
    } while (0)

/* Adds to the message, cutting what does not fit. */
PYC_PRINTF(2) void pyc_error_append(pyc_error *error, const char *format, ...);
void pyc_error_blame(pyc_error *error, int32_t rank);

extern const pyc_error pyc_destroyed_error;

/* These set the thread's last error and return its status. */
pyc_status pyc_fail_with(const pyc_error *error);
PYC_PRINTF(2) pyc_status pyc_fail(pyc_status status, const char *format, ...);
/* For a system call that has just set errno. `action` completes "cannot ...". */
pyc_status pyc_fail_errno(const char *action);

#endif
