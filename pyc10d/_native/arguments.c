#include "arguments.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/ndarraytypes.h>

#include "reduce/table.h"

/* What Python has taught this file, and keeps for good. */
static struct {
    PyObject *array_type, *as_array, *ops[PYC_OP_PREMUL_SUM], *factor_name;
    int8_t dtypes[NPY_NTYPES_LEGACY]; /* by NumPy's type number; -1 for those left to Python */
    long bfloat16_number;             /* or 0 */
} known;

static struct {
    PyObject *type, *dtypes; /* a dict of our codes */
    PyObject *dtype, *is_cpu, *is_nested, *is_contiguous, *is_neg, *data_ptr, *numel;
    PyObject *storage_offset, *untyped_storage, *nbytes;
} torch;

static PyObject *learn_numpy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *dtypes, *ops;
    if (!PyArg_ParseTuple(arguments, "OOOOU", &known.array_type, &known.as_array, &dtypes, &ops,
                          &known.factor_name))
        return NULL;
    Py_INCREF(arguments);
    for (int op = 0; op < PYC_OP_PREMUL_SUM; op++)
        known.ops[op] = PyTuple_GetItem(ops, op);
    for (int number = 0; number < NPY_NTYPES_LEGACY && !PyErr_Occurred(); number++)
        known.dtypes[number] = (int8_t)PyLong_AsLong(PyTuple_GetItem(dtypes, number));
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *learn_bfloat16(PyObject *Py_UNUSED(module), PyObject *type_number) {
    known.bfloat16_number = PyLong_AsLong(type_number);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *learn_torch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "OOUUUUUUUUUU", &torch.type, &torch.dtypes, &torch.dtype,
                          &torch.is_cpu, &torch.is_nested, &torch.is_contiguous, &torch.is_neg,
                          &torch.data_ptr, &torch.numel, &torch.storage_offset,
                          &torch.untyped_storage, &torch.nbytes))
        return NULL;
    Py_INCREF(arguments);
    return Py_NewRef(Py_None);
}

int pyc_python_add_arguments(PyObject *module) {
    static PyMethodDef functions[] = {{"learn_numpy", learn_numpy, METH_VARARGS, NULL},
                                      {"learn_bfloat16", learn_bfloat16, METH_O, NULL},
                                      {"learn_torch", learn_torch, METH_VARARGS, NULL},
                                      {NULL, NULL, 0, NULL}};
    return PyModule_AddFunctions(module, functions);
}

/* ---- The reader's memory. A call has two operands, each with its arrays and its splits. ---- */

static void *allocate(pyc_python_reader *reader, size_t bytes) {
    if (bytes <= sizeof reader->room - reader->used)
        return (char *)reader->room + (reader->used += bytes) - bytes;
    void **block = reader->heap;
    while (*block)
        block++;
    return *block = PyMem_Malloc(bytes);
}

void pyc_python_reader_release(pyc_python_reader *reader) {
    for (size_t i = 0; i < sizeof reader->heap / sizeof *reader->heap && reader->heap[i]; i++)
        PyMem_Free(reader->heap[i]);
    Py_XDECREF(reader->held);
}

static bool hold(pyc_python_reader *reader, PyObject *object) {
    return (reader->held || (reader->held = PyList_New(0))) &&
           PyList_Append(reader->held, object) == 0;
}

/* ---- One array ---- */

static bool read_numpy(PyArrayObject *object, pyc_array *array) {
    const PyArray_Descr *element = PyArray_DESCR(object);
    int dtype = (unsigned)element->type_num < NPY_NTYPES_LEGACY ? known.dtypes[element->type_num]
                : element->type_num == known.bfloat16_number    ? PYC_DTYPE_BFLOAT16
                                                                : -1;
    if (element->byteorder == NPY_OPPBYTE || dtype < 0)
        return false;
    int axes = PyArray_NDIM(object), flags = PyArray_FLAGS(object);
    *array = (pyc_array){.data = PyArray_DATA(object),
                         .count = 1,
                         .item_bytes = pyc_dtype_bytes((pyc_dtype)dtype),
                         .rows = axes ? (uint64_t)PyArray_DIM(object, 0) : 1,
                         .dtype = (pyc_dtype)dtype,
                         .is_read_only = !(flags & NPY_ARRAY_WRITEABLE),
                         .axes = flags & NPY_ARRAY_C_CONTIGUOUS ? 0 : axes,
                         .shape = PyArray_DIMS(object),
                         .strides = PyArray_STRIDES(object)};
    for (int axis = 0; axis < axes; axis++)
        array->count *= (uint64_t)PyArray_DIM(object, axis);
    return true;
}

/* Takes the reference. -1 stands for an error. */
static int64_t number_from(PyObject *answer) {
    int64_t number = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

static int64_t ask(PyObject *tensor, PyObject *method) {
    return number_from(PyObject_CallMethodObjArgs(tensor, method, NULL));
}

/* FSDP empties the storage under tensors that keep their shapes, and assigning to a tensor's `data`
 * lets go of it. */
static bool has_storage(pyc_python_reader *reader, PyObject *tensor, const pyc_array *array) {
    int64_t offset = ask(tensor, torch.storage_offset);
    PyObject *storage =
        offset < 0 ? NULL : PyObject_CallMethodObjArgs(tensor, torch.untyped_storage, NULL);
    bool has = storage &&
               ask(storage, torch.nbytes) >=
                   (offset + (int64_t)array->count) * (int64_t)array->item_bytes &&
               (!reader->is_background || hold(reader, storage));
    Py_XDECREF(storage);
    return has;
}

/* A tensor of another layout is not contiguous, or has no pointer. */
static bool read_torch(pyc_python_reader *reader, PyObject *tensor, bool needs_rows,
                       pyc_array *array) {
    PyObject *dtype = PyObject_GetAttr(tensor, torch.dtype);
    int64_t code = number_from(dtype ? Py_XNewRef(PyDict_GetItem(torch.dtypes, dtype)) : NULL);
    Py_XDECREF(dtype);
    int64_t address, count, rows = 1;
    if (code < 0 || number_from(PyObject_GetAttr(tensor, torch.is_cpu)) != 1 ||
        number_from(PyObject_GetAttr(tensor, torch.is_nested)) != 0 ||
        ask(tensor, torch.is_contiguous) != 1 || ask(tensor, torch.is_neg) != 0 ||
        (address = ask(tensor, torch.data_ptr)) <= 0 || (count = ask(tensor, torch.numel)) <= 0 ||
        (needs_rows && (rows = number_from(PyObject_CallMethod(tensor, "size", "i", 0))) < 0))
        return false;
    *array = (pyc_array){.data = (char *)(uintptr_t)address,
                         .count = (uint64_t)count,
                         .item_bytes = pyc_dtype_bytes((pyc_dtype)code),
                         .rows = (uint64_t)rows,
                         .dtype = (pyc_dtype)code};
    return has_storage(reader, tensor, array);
}

/* NumPy's other types have buffers too, but a scalar cannot be written, and a mask would be lost.
 */
static bool read_buffer(pyc_python_reader *reader, PyObject *object, pyc_array *array) {
    if (!PyObject_CheckBuffer(object) || PyObject_HasAttrString(object, "__array_interface__") ||
        PyObject_HasAttrString(object, "__dlpack_device__"))
        return false;
    PyObject *view = PyMemoryView_FromObject(object);
    PyObject *seen = view ? PyObject_CallFunctionObjArgs(known.as_array, view, NULL) : NULL;
    bool is_read = seen && hold(reader, seen) && read_numpy((PyArrayObject *)seen, array);
    Py_XDECREF(view);
    Py_XDECREF(seen);
    return is_read;
}

static bool read_array(pyc_python_reader *reader, PyObject *object, pyc_layout layout,
                       pyc_array *array) {
    if ((PyObject *)Py_TYPE(object) == known.array_type)
        return read_numpy((PyArrayObject *)object, array);
    if (PyBytes_CheckExact(object)) {
        *array = (pyc_array){.data = PyBytes_AsString(object),
                             .count = (uint64_t)Py_SIZE(object),
                             .item_bytes = 1,
                             .rows = (uint64_t)Py_SIZE(object),
                             .dtype = PYC_DTYPE_UINT8,
                             .is_read_only = true};
        return true;
    }
    return (PyObject *)Py_TYPE(object) == torch.type
               ? read_torch(reader, object, layout == PYC_LAYOUT_SPLIT, array)
               : read_buffer(reader, object, array);
}

/* ---- Operands ---- */

/* More are a mistake, which Python reports without going through them. */
enum { MOST_ROWS = 1 << 16 };

/* An array in place of a list stands for its rows. */
static bool read_rows(pyc_python_reader *reader, PyArrayObject *object, pyc_operand *operand) {
    pyc_array whole;
    if (!read_numpy(object, &whole) || PyArray_NDIM(object) == 0 || whole.count == 0 ||
        whole.rows > MOST_ROWS)
        return false;
    pyc_array *rows = allocate(reader, whole.rows * sizeof *rows), row = whole;
    row.count /= whole.rows;
    row.rows = PyArray_NDIM(object) > 1 ? (uint64_t)whole.shape[1] : 1;
    row.axes -= whole.axes > 0;
    row.shape++;
    row.strides++;
    for (uint64_t i = 0; rows && i < whole.rows; i++) {
        rows[i] = row;
        rows[i].data += (int64_t)i * whole.strides[0];
    }
    operand->count = (int64_t)whole.rows;
    return (operand->arrays = rows) != NULL;
}

bool pyc_python_read_operand(pyc_python_reader *reader, pyc_layout layout, PyObject **object,
                             pyc_operand *operand) {
    bool is_list = layout == PYC_LAYOUT_LIST || layout == PYC_LAYOUT_COALESCED;
    PyObject *given = *object =
        is_list && PyList_CheckExact(*object) ? PyList_AsTuple(*object) : Py_NewRef(*object);
    if (given && layout == PYC_LAYOUT_LIST && (PyObject *)Py_TYPE(given) == known.array_type)
        return read_rows(reader, (PyArrayObject *)given, operand);
    if (!given || (is_list && !PyTuple_CheckExact(given)))
        return layout == PYC_LAYOUT_LIST && given == Py_None;
    operand->count = is_list ? Py_SIZE(given) : 1;
    pyc_array *arrays = allocate(reader, (size_t)operand->count * sizeof *arrays);
    for (int64_t i = 0; arrays && i < operand->count; i++) {
        if (!read_array(reader, is_list ? PyTuple_GetItem(given, i) : given, layout, &arrays[i]))
            return false;
    }
    return (operand->arrays = arrays) != NULL;
}

bool pyc_python_read_integer(PyObject *object, int64_t *value) {
    int overflow = 1;
    if (PyLong_CheckExact(object))
        *value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow;
}

bool pyc_python_read_splits(pyc_python_reader *reader, PyObject *object, pyc_operand *operand) {
    if (object == Py_None)
        return true;
    bool is_list = PyList_CheckExact(object);
    if (!is_list && !PyTuple_CheckExact(object))
        return false;
    operand->split_count = Py_SIZE(object);
    int64_t *splits = allocate(reader, (size_t)operand->split_count * sizeof *splits);
    for (int64_t i = 0; splits && i < operand->split_count; i++) {
        if (!pyc_python_read_integer((is_list ? PyList_GetItem : PyTuple_GetItem)(object, i),
                                     &splits[i]))
            return false;
    }
    return (operand->splits = splits) != NULL;
}

/* ---- The rest ---- */

bool pyc_python_read_op(PyObject *object, pyc_arguments *arguments) {
    for (arguments->op = 0; arguments->op < PYC_OP_PREMUL_SUM; arguments->op++) {
        if (object == known.ops[arguments->op])
            return true;
    }
    /* Of the others, only PREMUL_SUM(factor) has a factor. */
    PyObject *factor = Py_TYPE(object) == Py_TYPE(known.ops[0])
                           ? PyObject_GetAttr(object, known.factor_name)
                           : NULL;
    bool has_factor = factor && PyFloat_CheckExact(factor);
    arguments->factor = has_factor ? PyFloat_AsDouble(factor) : 0;
    Py_XDECREF(factor);
    return has_factor;
}

bool pyc_python_read_algorithm(PyObject *object, pyc_arguments *arguments) {
    for (; PyUnicode_CheckExact(object) && arguments->algorithm < PYC_ALGORITHM_COUNT;
         arguments->algorithm++) {
        if (PyUnicode_CompareWithASCIIString(object, pyc_algorithm_name(arguments->algorithm)) == 0)
            return pyc_collective_has_algorithm(arguments->spec->collective, arguments->algorithm);
    }
    return false;
}
