#include "mpi_message.h"

#include "arguments.h"
#include "reduce/table.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/ndarraytypes.h>

enum { LETTERS = 128 };

/* From pyc_mpi_learn_datatypes, and kept for good. */
static PyTypeObject *array_type, *datatype_type;
static PyObject *code_name;
/* Those that the core has a dtype for. NumPy's letters are also those of the buffer protocol. */
static struct {
    PyObject *datatype;
    pyc_dtype dtype;
} by_letter[LETTERS];

static bool read_dtype(PyObject *datatype, pyc_dtype *dtype) {
    PyObject *code = PyObject_GetAttr(datatype, code_name);
    long number = code ? PyLong_AsLong(code) : -1;
    Py_XDECREF(code);
    *dtype = (pyc_dtype)number;
    return number >= 0 && number < PYC_DTYPE_BYTES;
}

PyObject *pyc_mpi_learn_datatypes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *datatypes;
    if (!PyArg_ParseTuple(arguments, "OOO!", &array_type, &datatype_type, &PyDict_Type,
                          &datatypes) ||
        !(code_name = PyUnicode_InternFromString("_code")))
        return NULL;
    Py_INCREF(arguments);
    for (const char *letter = "?bBhHiIlLqQefdFD"; *letter; letter++) {
        PyObject *datatype = PyDict_GetItemString(datatypes, (char[]){*letter, 0});
        if (datatype && read_dtype(datatype, &by_letter[(int)*letter].dtype))
            by_letter[(int)*letter].datatype = Py_NewRef(datatype);
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* ---- The buffer ---- */

static bool is_sequence(PyObject *object) {
    return PyList_CheckExact(object) || PyTuple_CheckExact(object);
}

/* Gives the elements' letter, or 0. */
static int read_numpy(PyArrayObject *object, pyc_array *array) {
    const PyArray_Descr *element = PyArray_DESCR(object);
    int flags = PyArray_FLAGS(object);
    if (element->byteorder == NPY_OPPBYTE || element->type_num >= NPY_NTYPES_LEGACY ||
        !(flags & (NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_F_CONTIGUOUS)))
        return 0;
    array->data = PyArray_DATA(object);
    array->is_read_only = !(flags & NPY_ARRAY_WRITEABLE);
    array->count = 1;
    for (int axis = 0; axis < PyArray_NDIM(object); axis++)
        array->count *= (uint64_t)PyArray_DIM(object, axis);
    return element->type;
}

/* Likewise. */
static int read_view(PyObject *memoryview, pyc_array *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(memoryview, &view, PyBUF_ANY_CONTIGUOUS | PyBUF_FORMAT) != 0)
        return 0;
    array->data = view.buf;
    array->is_read_only = view.readonly;
    array->count = view.itemsize ? (uint64_t)(view.len / view.itemsize) : 0;
    int letter = view.format[0] && !view.format[1] ? view.format[0] : 0;
    PyBuffer_Release(&view);
    return letter;
}

static bool read_buffer(pyc_mpi_message *message, PyObject *source, bool is_written) {
    pyc_array *array = &message->array;
    bool is_numpy = Py_TYPE(source) == array_type;
    if (!is_numpy && !PyObject_CheckBuffer(source))
        return false;
    if (!(message->owner = is_numpy ? Py_NewRef(source) : PyMemoryView_FromObject(source)))
        return false;
    int letter =
        (is_numpy ? read_numpy((PyArrayObject *)source, array) : read_view(message->owner, array)) &
        (LETTERS - 1);
    if (!by_letter[letter].datatype || (is_written && array->is_read_only))
        return false;
    array->dtype = by_letter[letter].dtype;
    array->item_bytes = pyc_dtype_bytes(array->dtype);
    if (!message->datatype || message->datatype == by_letter[letter].datatype) {
        message->datatype = by_letter[letter].datatype;
        return true;
    }
    uint64_t bytes = array->count * array->item_bytes;
    if (Py_TYPE(message->datatype) != datatype_type ||
        !read_dtype(message->datatype, &array->dtype))
        return false;
    array->item_bytes = pyc_dtype_bytes(array->dtype);
    array->count = bytes / array->item_bytes;
    return bytes % array->item_bytes == 0;
}

static PyObject *unless_none(PyObject *items, Py_ssize_t index) {
    PyObject *item = PyTuple_GetItem(items, index);
    return item == Py_None ? NULL : item;
}

static bool take_apart(pyc_mpi_message *message, PyObject *spec, bool is_written) {
    if (!is_sequence(spec))
        return read_buffer(message, spec, is_written);
    /* A copy, since another thread might take an item out of a list. */
    PyObject *items = message->items = PySequence_Tuple(spec);
    Py_ssize_t length = items ? Py_SIZE(items) : 0;
    if (length < 2 || length > 4)
        return false;
    if (length > 2 || Py_TYPE(PyTuple_GetItem(items, 1)) == datatype_type)
        message->datatype = unless_none(items, --length);
    PyObject *counts = message->counts = length > 1 ? unless_none(items, 1) : NULL;
    if (length > 2) {
        message->displacements = unless_none(items, 2);
    } else if (counts && PyTuple_CheckExact(counts)) {
        if (Py_SIZE(counts) != 2)
            return false;
        message->counts = unless_none(counts, 0);
        message->displacements = unless_none(counts, 1);
    }
    return read_buffer(message, PyTuple_GetItem(items, 0), is_written);
}

/* ---- Counts and displacements ---- */

static bool cut(const pyc_array *whole, int64_t start, int64_t count, pyc_array *part) {
    if ((uint64_t)start > whole->count || (uint64_t)count > whole->count - (uint64_t)start)
        return false;
    *part = *whole;
    part->data += (uint64_t)start * part->item_bytes;
    part->rows = part->count = (uint64_t)count;
    return true;
}

bool pyc_mpi_read(pyc_mpi_message *message, PyObject *spec, bool is_written, int32_t blocks) {
    int64_t start = 0, count;
    if (!take_apart(message, spec, is_written) ||
        (message->displacements && !pyc_python_read_integer(message->displacements, &start)) ||
        start < 0)
        return false;
    if (!message->counts)
        count = (int64_t)message->array.count - start;
    else if (!pyc_python_read_integer(message->counts, &count) ||
             __builtin_mul_overflow(count, (int64_t)blocks, &count))
        return false;
    return (blocks == 1 || count % blocks == 0) &&
           cut(&message->array, start, count, &message->array);
}

/* Of a list, a tuple or an array of `length` integers. */
static bool read_item(PyObject *numbers, int32_t length, int32_t index, int64_t *value) {
    if (is_sequence(numbers))
        return Py_SIZE(numbers) == length &&
               pyc_python_read_integer(
                   (PyList_CheckExact(numbers) ? PyList_GetItem : PyTuple_GetItem)(numbers, index),
                   value);
    pyc_array array;
    PyArrayObject *object = (PyArrayObject *)numbers;
    int letter = Py_TYPE(numbers) == array_type && PyArray_NDIM(object) == 1 &&
                         PyArray_FLAGS(object) & NPY_ARRAY_ALIGNED
                     ? read_numpy(object, &array)
                     : 0;
    if ((letter != 'i' && letter != 'l') || array.count != (uint64_t)length)
        return false;
    *value = letter == 'i' ? ((int *)array.data)[index] : ((long *)array.data)[index];
    return true;
}

bool pyc_mpi_read_uneven(pyc_mpi_message *message, PyObject *spec, bool is_written, int32_t size,
                         pyc_array *blocks) {
    if (!take_apart(message, spec, is_written))
        return false;
    int64_t start = 0, count, total = (int64_t)message->array.count;
    for (int32_t rank = 0; rank < size; rank++, start += count) {
        if (!message->counts)
            count = total / size + (rank < total % size);
        else if (!pyc_python_read_integer(message->counts, &count) &&
                 !read_item(message->counts, size, rank, &count))
            return false;
        if ((message->displacements && !read_item(message->displacements, size, rank, &start)) ||
            !cut(&message->array, start, count, &blocks[rank]))
            return false;
    }
    return true;
}
