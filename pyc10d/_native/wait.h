#ifndef PYC_PYTHON_WAIT_H
#define PYC_PYTHON_WAIT_H

#include <Python.h>

#include "include/pyc10d_binding.h"

/* Waits without the GIL, and takes it back every tick to run signal handlers and to log stalls.
 * False, with an exception, if this thread cannot wait for the work, or if a handler has raised;
 * the work has then been interrupted. */
bool pyc_python_wait(pyc_work *work, int64_t timeout_ns);

#endif
