/* What Python needs beyond cffi: entries for the commonest calls, which take a plain array or
 * tensor itself and so cost a third of a cffi call, and the running of signal handlers during a
 * wait.
 *
 * A hot entry returns True if it made the call, and False if its arguments are anything but plain.
 * The caller then goes through cffi, which handles and describes all other cases. */
#include "hot_arguments.h"

#include "hot_calls.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

/* From `configure`, and kept for good. */
static PyObject *raise_last_error, *address_name;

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
    return Py_NewRef(Py_None);
}

static PyObject *raise_interruption(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    if (!raised_type)
        return Py_NewRef(Py_None);
    PyErr_Restore(raised_type, raised_value, raised_traceback);
    raised_type = raised_value = raised_traceback = NULL;
    return NULL;
}

/* ---- Hot entries ---- */

/* NULL for None, with which the group declines. */
static pyc_group *group_at(PyObject *address) {
    return address == Py_None ? NULL : PyLong_AsVoidPtr(address);
}

static void release_gil(void *thread) {
    *(PyThreadState **)thread = PyEval_SaveThread();
}

/* The caller's frame keeps the group and the arrays alive. A call that is over within microseconds
 * keeps the GIL: beside a busy thread, taking it back would cost milliseconds. */
static PyObject *run(pyc_group *group, const pyc_call *call) {
    PyThreadState *thread = NULL;
    pyc_status status = pyc_group_call_promptly(group, call, release_gil, &thread);
    if (thread)
        PyEval_RestoreThread(thread);
    if (status != PYC_OK)
        return PyObject_CallNoArgs(raise_last_error);
    return Py_NewRef(Py_True);
}

/* The first argument is the group's address. `reads` fills in `call` from the others. */
#define HOT_ENTRY(name, COLLECTIVE, argument_count, reads)                                         \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) { \
        pyc_call call = {.collective = PYC_COLLECTIVE_##COLLECTIVE};                               \
        pyc_hot_tables tables;                                                                     \
        tables.held[0] = tables.held[1] = NULL;                                                    \
        pyc_group *group = count == argument_count ? group_at(given[0]) : NULL;                    \
        PyObject *has_run = group && (reads) ? run(group, &call) : Py_NewRef(Py_False);            \
        Py_XDECREF(tables.held[0]);                                                                \
        Py_XDECREF(tables.held[1]);                                                                \
        return has_run;                                                                            \
    }

#define ARRAY(i) pyc_hot_read_array(given[i], &call)
#define STACKED(output, input) pyc_hot_read_stacked(group, given[output], given[input], &call)
#define LISTED(output, input)                                                                      \
    pyc_hot_read_listed(group, given[output], given[input], &tables, &call)
#define OP(i) pyc_hot_read_op(given[i], &call)
#define ROOT(i) pyc_hot_read_root(group, given[i], &call)
#define ALGORITHM(i) pyc_hot_read_algorithm(given[i], &call)

HOT_ENTRY(all_reduce, ALL_REDUCE, 4, ARRAY(1) && OP(2) && ALGORITHM(3))
HOT_ENTRY(broadcast, BROADCAST, 4, ARRAY(1) && ROOT(2) && ALGORITHM(3))
HOT_ENTRY(barrier, BARRIER, 1, true)
HOT_ENTRY(reduce, REDUCE, 5, ARRAY(1) && ROOT(2) && OP(3) && ALGORITHM(4))
HOT_ENTRY(all_gather, ALL_GATHER, 4, STACKED(1, 2) && ALGORITHM(3))
HOT_ENTRY(all_gather_list, ALL_GATHER, 4, LISTED(1, 2) && ALGORITHM(3))
HOT_ENTRY(reduce_scatter, REDUCE_SCATTER, 5, STACKED(1, 2) && OP(3) && ALGORITHM(4))
HOT_ENTRY(reduce_scatter_list, REDUCE_SCATTER, 5, LISTED(1, 2) && OP(3) && ALGORITHM(4))
HOT_ENTRY(all_to_all, ALL_TO_ALL, 3, STACKED(1, 2))
HOT_ENTRY(all_to_all_list, ALL_TO_ALL, 3, LISTED(1, 2))
HOT_ENTRY(gather, GATHER, 4, ROOT(3) && LISTED(2, 1))
HOT_ENTRY(scatter, SCATTER, 4, ROOT(3) && LISTED(1, 2))

/* (array, op, algorithm). Gives the bytes of the call, for the background, or None. */
static PyObject *describe_all_reduce(PyObject *Py_UNUSED(module), PyObject *const *given,
                                     Py_ssize_t count) {
    pyc_call call = {.collective = PYC_COLLECTIVE_ALL_REDUCE};
    if (count == 3 && ARRAY(0) && OP(1) && ALGORITHM(2) && pyc_op_supports(call.op, call.dtype))
        return PyBytes_FromStringAndSize((const char *)&call, sizeof call);
    return Py_NewRef(Py_None);
}

/* ---- Plans: functions of C, since a Python frame would be a fifth of a small call ---- */

enum { PLAN_GROUP, PLAN_ARRAY, PLAN_OP, PLAN_LABEL, PLAN_FALLBACK };

static PyObject *run_plan(PyObject *plan, PyObject *arguments, PyObject *keywords) {
    pyc_call call = {.collective = PYC_COLLECTIVE_ALL_REDUCE};
    if (!keywords && Py_SIZE(arguments) == 0 &&
        pyc_hot_read_array(PyTuple_GetItem(plan, PLAN_ARRAY), &call) &&
        pyc_hot_read_op(PyTuple_GetItem(plan, PLAN_OP), &call)) {
        memcpy(call.type_label, PyBytes_AsString(PyTuple_GetItem(plan, PLAN_LABEL)),
               sizeof call.type_label);
        PyObject *address = PyObject_GetAttr(PyTuple_GetItem(plan, PLAN_GROUP), address_name);
        PyObject *has_run = !address             ? NULL
                            : address == Py_None ? Py_NewRef(Py_False)
                                                 : run(group_at(address), &call);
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
    PyObject *array_type, *dtypes, *ops, *auto_name;
    unsigned long main_thread_id;
    if (!PyArg_ParseTuple(arguments, "OOOOOk", &array_type, &dtypes, &ops, &auto_name,
                          &raise_last_error, &main_thread_id))
        return NULL;
    Py_INCREF(arguments);
    address_name = PyUnicode_InternFromString("_address");
    if (!address_name || !pyc_hot_learn_numpy(array_type, dtypes, ops, auto_name))
        return NULL;
    main_thread = main_thread_id;
    pthread_atfork(NULL, NULL, become_main_thread);
    pyc_set_interrupt_check(run_signal_handlers);
    return Py_NewRef(Py_None);
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

static PyMethodDef METHODS[] = {
    FAST(all_reduce),
    FAST(broadcast),
    FAST(describe_all_reduce),
    FAST(barrier),
    FAST(reduce),
    FAST(gather),
    FAST(scatter),
    FAST(all_gather_list),
    FAST(reduce_scatter_list),
    FAST(all_to_all_list),
    FAST(all_gather),
    FAST(reduce_scatter),
    FAST(all_to_all),
    {"plan_all_reduce", plan_all_reduce, METH_VARARGS, NULL},
    {"learn_bfloat16", pyc_hot_learn_bfloat16, METH_O, NULL},
    {"learn_torch", pyc_hot_learn_torch, METH_VARARGS, NULL},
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
