/* On a free-threaded Python, cffi declares that its modules need no GIL. This one does: only the
 * GIL guards the pending requests, and the references that the entries borrow from a caller's
 * lists. So setup.py renames cffi's initialiser there, and this one takes the declaration back. */
#include <Python.h>

#ifdef Py_GIL_DISABLED
PyObject *pyc_python_init_cffi(void);

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = pyc_python_init_cffi();
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_USED) != 0)
        Py_CLEAR(module);
    return module;
}
#endif
