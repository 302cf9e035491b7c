/* What the entries of entry.c share with those of mpi.c. */
#ifndef PYC_PYTHON_ENTRY_TYPE_H
#define PYC_PYTHON_ENTRY_TYPE_H

#include <Python.h>

#include "entry.h"
#include "include/pyc10d_binding.h"

/* Vectorcall joined the stable ABI in Python 3.12, with the values that 3.11 has too. */
#define PYC_PYTHON_HAS_VECTORCALL (1UL << 11)
#define PYC_PYTHON_OFFSET_FLAG ((size_t)1 << (8 * sizeof(size_t) - 1))

/* The base of a communicator. */
typedef struct {
    PyObject base;
    unsigned long long address; /* of the pyc_group */
    PyObject *names;            /* a tuple: by rank, its rank in the default group */
    PyObject *ranks_by_name;    /* a dict */
} pyc_python_group;

enum { PYC_PYTHON_MOST_PARAMETERS = 20 };

typedef struct {
    PyObject base;
    PyObject *(*call)(PyObject *, PyObject *const *, size_t, PyObject *);
    PyObject *attributes, *weak_references, *function;
    const pyc_call_spec *spec; /* NULL if it has no fast path, or is given the call's name */
    pyc_collective counts_as;
    PyObject *convert; /* of a transfer of objects: makes a send's bytes, or a receive's result */
    uint32_t mpi_form; /* of a method of pyc10d.MPI; see mpi.h */
    PyObject *names[PYC_PYTHON_MOST_PARAMETERS],
        *defaults[PYC_PYTHON_MOST_PARAMETERS]; /* the latter NULL if required */
    pyc_role roles[PYC_PYTHON_MOST_PARAMETERS];
    Py_ssize_t parameter_count, positional_count;
    uint32_t required, present;        /* a bit for each parameter, and for each role */
    PyObject *by_role[PYC_ROLE_COUNT]; /* the defaults */
    pyc_arguments zeros; /* to copy: gcc would clear one with `rep stos`, which is slow to start */
} pyc_python_entry;

/* A call's arguments by their roles, and a bit for each role whose argument is not the default. */
typedef struct {
    PyObject *values[PYC_ROLE_COUNT];
    uint32_t changed;
} pyc_python_bound;

/* False if they do not fit the function's signature. It still finds all that it can. */
bool pyc_python_bind(const pyc_python_entry *self, PyObject *const *given, Py_ssize_t count,
                     PyObject *names, pyc_python_bound *call);
PyObject *pyc_python_call_function(const pyc_python_entry *self, PyObject *const *given,
                                   Py_ssize_t count, PyObject *names);
/* As `Group.unwind` in Python, which could not run without memory. */
void pyc_python_unwind(pyc_group *group, uint64_t mark, pyc_collective collective);

#endif
