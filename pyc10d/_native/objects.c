/* What objects.py does through cffi, without its Python frames. */
#include "objects.h"

#include "buffer.h"
#include "request.h"

/* The outgoing objects. The views keep their memory in place. */
typedef struct {
    pyc_object *objects;
    Py_buffer *views;
    Py_ssize_t view_count;
} outgoing;

static void release(outgoing *given) {
    while (given->view_count)
        PyBuffer_Release(&given->views[--given->view_count]);
    PyMem_Free(given->objects);
}

/* The lists are the caller's own, so nobody changes them meanwhile. */
static bool read_objects(PyObject *lists, outgoing *given) {
    Py_ssize_t count = PyList_Size(lists), part_count = 0;
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++)
        part_count += PyList_Size(PyList_GetItem(lists, i));
    if (PyErr_Occurred())
        return false;
    given->objects = PyMem_Malloc((size_t)count * sizeof(pyc_object) +
                                  (size_t)part_count * (sizeof(pyc_part) + sizeof(Py_buffer)));
    if (!given->objects)
        return PyErr_NoMemory();
    pyc_part *parts = (pyc_part *)(given->objects + count);
    given->views = (Py_buffer *)(parts + part_count);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *list = PyList_GetItem(lists, i);
        given->objects[i] = (pyc_object){parts, PyList_Size(list)};
        for (Py_ssize_t part = 0; part < given->objects[i].count; part++, given->view_count++) {
            Py_buffer *view = &given->views[given->view_count];
            if (PyObject_GetBuffer(PyList_GetItem(list, part), view, PyBUF_SIMPLE) != 0)
                return false;
            *parts++ = (pyc_part){view->buf, (uint64_t)view->len};
        }
    }
    return true;
}

static bool append_new(PyObject *list, PyObject *item) {
    bool is_appended = item && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return is_appended;
}

static PyObject *take_parts(pyc_object object) {
    PyObject *list = PyList_New(0);
    for (int64_t i = 0; list && i < object.count; i++) {
        if (!append_new(list, pyc_python_take_part(&object.parts[i])))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *take_objects(const pyc_work *work) {
    PyObject *lists = PyList_New(0);
    pyc_object object;
    for (int32_t i = 0; lists && (object = pyc_work_object(work, i)).parts; i++) {
        if (!append_new(lists, take_parts(object)))
            Py_CLEAR(lists);
    }
    return lists;
}

static PyObject *run(pyc_group *group, pyc_collective collective, int32_t root,
                     const pyc_object *objects, int32_t count) {
    pyc_work *work;
    if (pyc_group_start_objects(group, collective, root, objects, count, &work) != PYC_OK)
        return pyc_python_raise_last_error();
    PyObject *result = pyc_python_await(work, false) ? take_objects(work) : NULL;
    if (pyc_work_is_done(work))
        pyc_work_release_objects(work);
    pyc_work_free(work);
    return result;
}

/* (the group's address, the collective, the root, a list of buffers for each outgoing object) */
static PyObject *move_objects(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                              Py_ssize_t count) {
    if (count != 4)
        return PyErr_Format(PyExc_TypeError, "move_objects takes four arguments");
    pyc_group *group = PyLong_AsVoidPtr(arguments[0]);
    long collective = PyLong_AsLong(arguments[1]), root = PyLong_AsLong(arguments[2]);
    outgoing given = {0};
    PyObject *result = read_objects(arguments[3], &given)
                           ? run(group, (pyc_collective)collective, (int32_t)root, given.objects,
                                 (int32_t)PyList_Size(arguments[3]))
                           : NULL;
    release(&given);
    return result;
}

int pyc_python_add_objects(PyObject *module) {
    static PyMethodDef functions[] = {
        {"move_objects", (PyCFunction)(void (*)(void))move_objects, METH_FASTCALL, NULL},
        {NULL, NULL, 0, NULL}};
    return PyModule_AddFunctions(module, functions);
}
