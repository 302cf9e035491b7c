/* What Python needs beyond cffi: entries for the commonest calls, which take a plain NumPy array
 * itself and so cost a third of a cffi call, and the running of signal handlers during a wait.
 *
 * A hot entry returns True if it made the call, and False if its arguments are anything but plain.
 * The caller then goes through cffi, which handles and describes all other cases. */
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/ndarraytypes.h>

#include "hot_calls.h"
#include "include/pyc10d.h"
#include "reduce/table.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

/* From `configure`, and kept for good. */
static struct {
    PyObject *array_type, *ops[PYC_OP_PREMUL_SUM], *auto_name, *raise_last_error;
    PyObject *address_name;
    int8_t dtypes[NPY_NTYPES_LEGACY]; /* by NumPy's type number; -1 for the slow path */
} known;

/* ---- Signals and stalls ---- */

static _Atomic unsigned long main_thread;
/* What a handler raised, until the interrupted call has returned. The main thread's alone. */
static PyObject *raised_type, *raised_value, *raised_traceback;

static void become_main_thread(void) {
    main_thread = (unsigned long)pthread_self();
}

static bool run_signal_handlers(void) {
    if ((unsigned long)pthread_self() != main_thread)
        return false;
    if (raised_type)
        return true;
    PyGILState_STATE state = PyGILState_Ensure();
    bool has_raised = PyErr_CheckSignals() != 0;
    if (has_raised)
        PyErr_Fetch(&raised_type, &raised_value, &raised_traceback);
    PyGILState_Release(state);
    return has_raised;
}

static PyObject *stall_logger;

/* A Ctrl-C or an exit that lands inside the logger is passed on to the next interrupt check. */
static void log_stall(const char *text) {
    if (!Py_IsInitialized())
        return;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(
        stall_logger, "N", PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace"));
    if (!result && (unsigned long)pthread_self() == main_thread && !raised_type &&
        !PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Fetch(&raised_type, &raised_value, &raised_traceback);
    } else if (!result) {
        PyErr_WriteUnraisable(stall_logger);
    }
    Py_XDECREF(result);
    PyGILState_Release(state);
}

static PyObject *report_stalls(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *logger;
    long long period_ns;
    if (!PyArg_ParseTuple(arguments, "OL", &logger, &period_ns))
        return NULL;
    if (!stall_logger)
        stall_logger = Py_NewRef(logger);
    pyc_set_stall_report(log_stall, period_ns);
    Py_RETURN_NONE;
}

static PyObject *raise_interruption(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    if (!raised_type)
        Py_RETURN_NONE;
    PyErr_Restore(raised_type, raised_value, raised_traceback);
    raised_type = raised_value = raised_traceback = NULL;
    return NULL;
}

/* ---- Hot entries ---- */

typedef struct {
    pyc_dtype dtype;
    char *data;
    uint64_t count, bytes, rows;
} plain_array;

static bool read_plain(PyObject *object, int needed_flags, plain_array *plain) {
    if ((PyObject *)Py_TYPE(object) != known.array_type)
        return false;
    PyArrayObject *array = (PyArrayObject *)object;
    const PyArray_Descr *element = PyArray_DESCR(array);
    if ((PyArray_FLAGS(array) & needed_flags) != needed_flags ||
        element->byteorder == NPY_OPPBYTE || (unsigned)element->type_num >= NPY_NTYPES_LEGACY ||
        known.dtypes[element->type_num] < 0)
        return false;
    plain->dtype = (pyc_dtype)known.dtypes[element->type_num];
    plain->data = PyArray_DATA(array);
    plain->rows = PyArray_NDIM(array) ? (uint64_t)PyArray_DIM(array, 0) : 1;
    plain->count = 1;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        plain->count *= (uint64_t)PyArray_DIM(array, axis);
    plain->bytes = plain->count * pyc_dtype_bytes(plain->dtype);
    return true;
}

enum { READ = NPY_ARRAY_C_CONTIGUOUS, WRITTEN = READ | NPY_ARRAY_WRITEABLE };

static bool read_array(PyObject *object, pyc_call *call) {
    plain_array array;
    if (!read_plain(object, WRITTEN, &array))
        return false;
    call->dtype = array.dtype;
    call->data = array.data;
    call->count = array.count;
    return true;
}

/* (group, output, input), where one or both hold a piece for each rank. */
static bool read_pieces(PyObject *const *arguments, pyc_call *call) {
    plain_array output, input;
    if (arguments[0] == Py_None || !read_plain(arguments[1], WRITTEN, &output) ||
        !read_plain(arguments[2], READ, &input) || output.dtype != input.dtype)
        return false;
    const pyc_group *group = PyLong_AsVoidPtr(arguments[0]);
    uint64_t rank = (uint64_t)pyc_group_rank(group), size = (uint64_t)pyc_group_size(group);
    bool are_apart =
        output.data + output.bytes <= input.data || input.data + input.bytes <= output.data;
    call->dtype = output.dtype;
    call->data = output.data;
    call->input = input.data;
    if (call->collective == PYC_COLLECTIVE_ALL_TO_ALL) {
        call->count = input.count / size;
        return are_apart && output.count == input.count && input.rows % size == 0 &&
               output.rows % size == 0;
    }
    bool gathers = call->collective == PYC_COLLECTIVE_ALL_GATHER;
    const plain_array *piece = gathers ? &input : &output, *whole = gathers ? &output : &input;
    call->count = piece->count;
    return whole->count == piece->count * size &&
           (are_apart || piece->data == whole->data + rank * piece->bytes);
}

static bool read_op(PyObject *object, pyc_call *call) {
    for (call->op = 0; call->op < PYC_OP_PREMUL_SUM; call->op++) {
        if (object == known.ops[call->op])
            return true;
    }
    return false;
}

static bool read_algorithm(PyObject *object, pyc_call *call) {
    if (object == known.auto_name)
        return true;
    for (; PyUnicode_CheckExact(object) && call->algorithm < PYC_ALGORITHM_COUNT;
         call->algorithm++) {
        if (PyUnicode_CompareWithASCIIString(object, pyc_algorithm_name(call->algorithm)) == 0)
            return pyc_collective_has_algorithm(call->collective, call->algorithm);
    }
    return false;
}

static bool read_root(PyObject *object, pyc_call *call) {
    int overflow;
    long root = PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : -1;
    call->root = (int32_t)root;
    return root >= 0 && root <= INT32_MAX;
}

/* The caller's frame keeps the group and the array alive. */
static PyObject *run(PyObject *group_address, const pyc_call *call) {
    if (group_address == Py_None)
        Py_RETURN_FALSE;
    pyc_group *group = PyLong_AsVoidPtr(group_address);
    if (!group)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    pyc_status status = pyc_group_call(group, call);
    PyEval_RestoreThread(thread);
    if (status != PYC_OK)
        return PyObject_CallNoArgs(known.raise_last_error);
    Py_RETURN_TRUE;
}

#define HOT_ENTRY(name)                                                                            \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)

/* (group, array, op, algorithm) */
HOT_ENTRY(all_reduce) {
    pyc_call call = {.collective = PYC_COLLECTIVE_ALL_REDUCE};
    if (count == 4 && read_array(arguments[1], &call) && read_op(arguments[2], &call) &&
        read_algorithm(arguments[3], &call))
        return run(arguments[0], &call);
    Py_RETURN_FALSE;
}

/* (group, array, root, algorithm) */
HOT_ENTRY(broadcast) {
    pyc_call call = {.collective = PYC_COLLECTIVE_BROADCAST};
    if (count == 4 && read_array(arguments[1], &call) && read_root(arguments[2], &call) &&
        read_algorithm(arguments[3], &call))
        return run(arguments[0], &call);
    Py_RETURN_FALSE;
}

/* (group, output, input, algorithm) */
HOT_ENTRY(all_gather) {
    pyc_call call = {.collective = PYC_COLLECTIVE_ALL_GATHER};
    if (count == 4 && read_pieces(arguments, &call) && read_algorithm(arguments[3], &call))
        return run(arguments[0], &call);
    Py_RETURN_FALSE;
}

/* (group, output, input, op, algorithm) */
HOT_ENTRY(reduce_scatter) {
    pyc_call call = {.collective = PYC_COLLECTIVE_REDUCE_SCATTER};
    if (count == 5 && read_pieces(arguments, &call) && read_op(arguments[3], &call) &&
        read_algorithm(arguments[4], &call))
        return run(arguments[0], &call);
    Py_RETURN_FALSE;
}

/* (group, output, input) */
HOT_ENTRY(all_to_all) {
    pyc_call call = {.collective = PYC_COLLECTIVE_ALL_TO_ALL};
    if (count == 3 && read_pieces(arguments, &call))
        return run(arguments[0], &call);
    Py_RETURN_FALSE;
}

static PyObject *barrier(PyObject *Py_UNUSED(module), PyObject *group_address) {
    return run(group_address, &(pyc_call){.collective = PYC_COLLECTIVE_BARRIER});
}

/* ---- Plans: functions of C, since a Python frame would be a fifth of a small call ---- */

enum { PLAN_GROUP, PLAN_ARRAY, PLAN_OP, PLAN_LABEL, PLAN_FALLBACK };

static PyObject *run_plan(PyObject *plan, PyObject *arguments, PyObject *keywords) {
    pyc_call call = {.collective = PYC_COLLECTIVE_ALL_REDUCE};
    if (!keywords && Py_SIZE(arguments) == 0 &&
        read_array(PyTuple_GetItem(plan, PLAN_ARRAY), &call) &&
        read_op(PyTuple_GetItem(plan, PLAN_OP), &call)) {
        memcpy(call.type_label, PyBytes_AsString(PyTuple_GetItem(plan, PLAN_LABEL)),
               sizeof call.type_label);
        PyObject *address = PyObject_GetAttr(PyTuple_GetItem(plan, PLAN_GROUP), known.address_name);
        PyObject *has_run = address ? run(address, &call) : NULL;
        Py_XDECREF(address);
        Py_XDECREF(has_run); /* True and False outlive this */
        if (has_run != Py_False)
            return has_run ? Py_NewRef(Py_None) : NULL;
    }
    return PyObject_Call(PyTuple_GetItem(plan, PLAN_FALLBACK), arguments, keywords);
}

/* (ProcessGroup, array, op, 8 bytes of type label, the same call in Python) */
static PyObject *plan_all_reduce(PyObject *Py_UNUSED(module), PyObject *plan) {
    static PyMethodDef method = {"planned_all_reduce", (PyCFunction)(void (*)(void))run_plan,
                                 METH_VARARGS | METH_KEYWORDS,
                                 "planned_all_reduce(async_op=False)\n--\n\nRepeats the call."};
    if (Py_SIZE(plan) != PLAN_FALLBACK + 1 ||
        PyBytes_Size(PyTuple_GetItem(plan, PLAN_LABEL)) != sizeof (pyc_call){0}.type_label)
        return PyErr_Format(PyExc_TypeError, "a plan has five parts, and a label of 8 bytes");
    return PyCFunction_NewEx(&method, plan, NULL);
}

/* ---- Set-up ---- */

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *ops, *dtypes;
    unsigned long main_thread_id;
    if (!PyArg_ParseTuple(arguments, "OOOOOk", &known.array_type, &dtypes, &ops, &known.auto_name,
                          &known.raise_last_error, &main_thread_id))
        return NULL;
    Py_INCREF(arguments);
    known.address_name = PyUnicode_InternFromString("_address");
    for (int op = 0; op < PYC_OP_PREMUL_SUM; op++)
        known.ops[op] = PyTuple_GetItem(ops, op);
    for (int number = 0; number < NPY_NTYPES_LEGACY && !PyErr_Occurred(); number++)
        known.dtypes[number] = (int8_t)PyLong_AsLong(PyTuple_GetItem(dtypes, number));
    if (PyErr_Occurred())
        return NULL;
    main_thread = main_thread_id;
    pthread_atfork(NULL, NULL, become_main_thread);
    pyc_set_interrupt_check(run_signal_handlers);
    Py_RETURN_NONE;
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

static PyMethodDef METHODS[] = {
    FAST(all_reduce),
    FAST(broadcast),
    FAST(all_gather),
    FAST(reduce_scatter),
    FAST(all_to_all),
    {"plan_all_reduce", plan_all_reduce, METH_VARARGS, NULL},
    {"barrier", barrier, METH_O, NULL},
    {"configure", configure, METH_VARARGS, NULL},
    {"report_stalls", report_stalls, METH_VARARGS, NULL},
    {"raise_interruption", raise_interruption, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

/* cffi owns the module's initialisation, so these are added by a call through it, without the GIL.
 */
int pyc_python_install(uintptr_t module) {
    PyGILState_STATE state = PyGILState_Ensure();
    int result = PyModule_AddFunctions((PyObject *)module, METHODS);
    PyErr_Clear();
    PyGILState_Release(state);
    return result;
}
