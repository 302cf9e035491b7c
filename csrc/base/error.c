#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const pyc_error pyc_destroyed_error = {
    .status = PYC_ERROR_STATE,
    .message = "this process group has been destroyed; create a new one"};

static _Thread_local pyc_error last_error;

const pyc_error *pyc_last_error(void) {
    return &last_error;
}

void pyc_error_append(pyc_error *error, const char *format, ...) {
    size_t used = strlen(error->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
    va_end(arguments);
}

void pyc_error_blame(pyc_error *error, int32_t rank) {
    if (error->rank_count < PYC_ERROR_MAX_RANKS)
        error->ranks[error->rank_count++] = rank;
}

pyc_status pyc_fail_with(const pyc_error *error) {
    last_error = *error;
    return (pyc_status)error->status;
}

pyc_status pyc_fail(pyc_status status, const char *format, ...) {
    pyc_error error = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.message, sizeof error.message, format, arguments);
    va_end(arguments);
    return pyc_fail_with(&error);
}

static const char *remedy_for(int error_number) {
    switch (error_number) {
    case EMFILE:
        return " Raise the limit on open files with `ulimit -n`.";
    case ENOMEM:
    case ENOBUFS:
    case ENOSPC:
        return " Free some memory or raise this process's limit.";
    default:
        return "";
    }
}

pyc_status pyc_fail_errno(const char *action) {
    const char *remedy = remedy_for(errno);
    return pyc_fail(PYC_ERROR_SYSTEM, "cannot %s: %s.%s", action, strerror(errno), remedy);
}
