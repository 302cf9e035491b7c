/* The C type under `Work`, and the Python functions that the binding's C calls. */
#ifndef PYC_PYTHON_REQUEST_H
#define PYC_PYTHON_REQUEST_H

#include "wait.h"

typedef struct pyc_python_request {
    PyObject base;
    pyc_work *work; /* NULL until it has been started */
    /* The communicator, and whatever keeps the arrays' memory alive. Any may be NULL. */
    PyObject *owner, *output, *input, *held;
    PyObject *error, *on_end;
    /* Until it is seen to be done, it is on a list that holds a reference to it. */
    struct pyc_python_request *next, *previous;
} pyc_python_request;

/* A `Work` that is pending, or NULL. The caller starts it. */
pyc_python_request *pyc_python_request_new(PyObject *owner);
/* Gives up the caller's reference, which may be NULL. If it was not started, it is not pending. */
void pyc_python_request_drop(pyc_python_request *request);
/* Waits for a blocking call. False with an exception. Either way the caller frees the work. */
bool pyc_python_await(pyc_work *work, bool is_transfer);
/* The `Status` of a receive that is done, or None if it found nothing. `names` are its group's. */
PyObject *pyc_python_status(const pyc_work *work, PyObject *names);
/* What a receive has allocated, as a writable buffer. */
PyObject *pyc_python_take_data(pyc_work *work);
/* Waits for a blocking call, and frees it. Gives its peer, or -2 with an exception. */
int32_t pyc_python_finish(pyc_work *work, bool is_transfer);
/* Always NULL. */
PyObject *pyc_python_raise_last_error(void);

int pyc_python_add_requests(PyObject *module);

#endif
