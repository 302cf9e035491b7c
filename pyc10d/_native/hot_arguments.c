#include "hot_arguments.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/ndarraytypes.h>

#include "reduce/table.h"
#include "schedule/shape.h"

static struct {
    PyObject *array_type, *ops[PYC_OP_PREMUL_SUM], *auto_name;
    int8_t dtypes[NPY_NTYPES_LEGACY]; /* by NumPy's type number; -1 for the slow path */
    long bfloat16_number;             /* or 0 */
} known;

static struct {
    PyObject *type, *dtypes; /* a dict of our codes */
    PyObject *dtype, *is_cpu, *is_nested, *is_contiguous, *is_neg, *data_ptr, *numel;
    PyObject *storage_offset, *untyped_storage, *nbytes;
} torch;

bool pyc_hot_learn_numpy(PyObject *array_type, PyObject *dtypes, PyObject *ops,
                         PyObject *auto_name) {
    known.array_type = array_type;
    known.auto_name = auto_name;
    for (int op = 0; op < PYC_OP_PREMUL_SUM; op++)
        known.ops[op] = PyTuple_GetItem(ops, op);
    for (int number = 0; number < NPY_NTYPES_LEGACY && !PyErr_Occurred(); number++)
        known.dtypes[number] = (int8_t)PyLong_AsLong(PyTuple_GetItem(dtypes, number));
    return !PyErr_Occurred();
}

PyObject *pyc_hot_learn_bfloat16(PyObject *Py_UNUSED(module), PyObject *type_number) {
    known.bfloat16_number = PyLong_AsLong(type_number);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyObject *pyc_hot_learn_torch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "OOUUUUUUUUUU", &torch.type, &torch.dtypes, &torch.dtype,
                          &torch.is_cpu, &torch.is_nested, &torch.is_contiguous, &torch.is_neg,
                          &torch.data_ptr, &torch.numel, &torch.storage_offset,
                          &torch.untyped_storage, &torch.nbytes))
        return NULL;
    Py_INCREF(arguments);
    return Py_NewRef(Py_None);
}

/* ---- One array ---- */

typedef struct {
    pyc_dtype dtype;
    char *data;
    uint64_t count;
} plain_array;

static bool read_numpy(PyArrayObject *array, bool is_written, plain_array *plain) {
    int flags = NPY_ARRAY_C_CONTIGUOUS | (is_written ? NPY_ARRAY_WRITEABLE : 0);
    const PyArray_Descr *element = PyArray_DESCR(array);
    int dtype = (unsigned)element->type_num < NPY_NTYPES_LEGACY ? known.dtypes[element->type_num]
                : element->type_num == known.bfloat16_number    ? PYC_DTYPE_BFLOAT16
                                                                : -1;
    if ((PyArray_FLAGS(array) & flags) != flags || element->byteorder == NPY_OPPBYTE || dtype < 0)
        return false;
    *plain = (plain_array){(pyc_dtype)dtype, PyArray_DATA(array), 1};
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        plain->count *= (uint64_t)PyArray_DIM(array, axis);
    return true;
}

/* Takes the reference. -1 stands for an error. */
static int64_t number_from(PyObject *answer) {
    int64_t number = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    if (number < 0)
        PyErr_Clear();
    return number;
}

static int64_t ask(PyObject *tensor, PyObject *method) {
    return number_from(PyObject_CallMethodObjArgs(tensor, method, NULL));
}

static int64_t storage_bytes(PyObject *tensor) {
    PyObject *storage = PyObject_CallMethodObjArgs(tensor, torch.untyped_storage, NULL);
    int64_t bytes = storage ? ask(storage, torch.nbytes) : number_from(NULL);
    Py_XDECREF(storage);
    return bytes;
}

/* A tensor of another layout is not contiguous, or has no pointer. */
static bool read_torch(PyObject *tensor, plain_array *plain) {
    PyObject *dtype = PyObject_GetAttr(tensor, torch.dtype);
    int64_t code = number_from(dtype ? Py_XNewRef(PyDict_GetItem(torch.dtypes, dtype)) : NULL);
    Py_XDECREF(dtype);
    if (code < 0 || number_from(PyObject_GetAttr(tensor, torch.is_cpu)) != 1 ||
        number_from(PyObject_GetAttr(tensor, torch.is_nested)) != 0 ||
        ask(tensor, torch.is_contiguous) != 1 || ask(tensor, torch.is_neg) != 0)
        return false;
    int64_t address = ask(tensor, torch.data_ptr), count = ask(tensor, torch.numel);
    *plain = (plain_array){(pyc_dtype)code, (char *)(uintptr_t)address, (uint64_t)count};
    return address > 0 && count > 0 &&
           storage_bytes(tensor) / (int64_t)pyc_dtype_bytes(plain->dtype) >=
               ask(tensor, torch.storage_offset) + count;
}

static bool read_plain(PyObject *object, bool is_written, plain_array *plain) {
    if ((PyObject *)Py_TYPE(object) == known.array_type)
        return read_numpy((PyArrayObject *)object, is_written, plain);
    return (PyObject *)Py_TYPE(object) == torch.type && read_torch(object, plain);
}

bool pyc_hot_read_array(PyObject *object, pyc_call *call) {
    plain_array array;
    if (!read_plain(object, true, &array))
        return false;
    call->dtype = array.dtype;
    call->data = array.data;
    call->count = array.count;
    return true;
}

/* ---- Several ---- */

static bool are_apart(pyc_dtype dtype, pyc_part a, pyc_part b) {
    size_t element_bytes = pyc_dtype_bytes(dtype);
    return (char *)a.data + a.count * element_bytes <= (char *)b.data ||
           (char *)b.data + b.count * element_bytes <= (char *)a.data;
}

static bool has_rows_for(PyObject *object, uint64_t size) {
    int64_t rows = (PyObject *)Py_TYPE(object) == known.array_type
                       ? PyObject_Size(object)
                       : number_from(PyObject_CallMethod(object, "size", "i", 0));
    if (rows < 0)
        PyErr_Clear();
    return rows >= 0 && (uint64_t)rows % size == 0;
}

bool pyc_hot_read_stacked(const pyc_group *group, PyObject *output, PyObject *input,
                          pyc_call *call) {
    plain_array to, from;
    if (!read_plain(output, true, &to) || !read_plain(input, false, &from) ||
        to.dtype != from.dtype)
        return false;
    uint64_t rank = (uint64_t)pyc_group_rank(group), size = (uint64_t)pyc_group_size(group);
    bool is_apart =
        are_apart(to.dtype, (pyc_part){to.data, to.count}, (pyc_part){from.data, from.count});
    call->dtype = to.dtype;
    call->data = to.data;
    call->input = from.data;
    if (call->collective == PYC_COLLECTIVE_ALL_TO_ALL) {
        call->count = from.count / size;
        return is_apart && to.count == from.count && has_rows_for(output, size) &&
               has_rows_for(input, size);
    }
    bool gathers = call->collective == PYC_COLLECTIVE_ALL_GATHER;
    const plain_array *piece = gathers ? &from : &to, *whole = gathers ? &to : &from;
    call->count = piece->count;
    return whole->count == piece->count * size &&
           (is_apart ||
            piece->data == whole->data + rank * piece->count * pyc_dtype_bytes(to.dtype));
}

static bool read_part(PyObject *object, bool is_written, pyc_call *call, pyc_part *part) {
    plain_array array;
    if (!read_plain(object, is_written, &array) ||
        (call->dtype != PYC_DTYPE_COUNT && call->dtype != array.dtype))
        return false;
    call->dtype = array.dtype;
    *part = (pyc_part){array.data, array.count};
    return true;
}

/* Gives the number of parts, or -1. */
static int32_t read_side(const pyc_group *group, PyObject *object, bool is_written,
                         pyc_hot_tables *tables, pyc_call *call) {
    const pyc_shape *shape = pyc_shape_of(call->collective);
    pyc_side side = is_written ? shape->data : shape->input;
    pyc_part *parts = is_written ? tables->data : tables->input;
    int32_t size = pyc_group_size(group);
    if (side == PYC_ALL_PIECES_AT_ROOT && call->root != pyc_group_rank(group))
        return object == Py_None ? 0 : -1;
    if (side == PYC_ONE_PIECE) {
        if (!read_part(object, is_written, call, parts))
            return -1;
        call->count = parts->count;
        *(is_written ? (const void **)&call->data : &call->input) = parts->data;
        return 1;
    }
    if (!PyList_CheckExact(object) || Py_SIZE(object) != size || size > PYC_HOT_MOST_PARTS)
        return -1;
    PyObject *items = tables->held[is_written] = PyList_AsTuple(object);
    if (!items)
        PyErr_Clear();
    for (int32_t rank = 0; rank < size; rank++) {
        if (!items || Py_SIZE(items) != size ||
            !read_part(PyTuple_GetItem(items, rank), is_written, call, &parts[rank]))
            return -1;
    }
    *(is_written ? &call->data_parts : &call->input_parts) = parts;
    return size;
}

bool pyc_hot_read_listed(const pyc_group *group, PyObject *output, PyObject *input,
                         pyc_hot_tables *tables, pyc_call *call) {
    call->dtype = PYC_DTYPE_COUNT;
    int32_t outputs = read_side(group, output, true, tables, call);
    int32_t inputs = outputs < 0 ? -1 : read_side(group, input, false, tables, call);
    if (inputs < 0)
        return false;
    for (int32_t i = 0; i < outputs; i++) {
        for (int32_t other = 0; other < i + inputs; other++) {
            pyc_part part = other < i ? tables->data[other] : tables->input[other - i];
            if (!are_apart(call->dtype, tables->data[i], part))
                return false;
        }
    }
    int32_t rank = pyc_group_rank(group);
    return !outputs || !inputs ||
           tables->data[call->data_parts ? rank : 0].count ==
               tables->input[call->input_parts ? rank : 0].count;
}

/* ---- The rest ---- */

bool pyc_hot_read_op(PyObject *object, pyc_call *call) {
    for (call->op = 0; call->op < PYC_OP_PREMUL_SUM; call->op++) {
        if (object == known.ops[call->op])
            return true;
    }
    return false;
}

bool pyc_hot_read_algorithm(PyObject *object, pyc_call *call) {
    if (object == known.auto_name)
        return true;
    for (; PyUnicode_CheckExact(object) && call->algorithm < PYC_ALGORITHM_COUNT;
         call->algorithm++) {
        if (PyUnicode_CompareWithASCIIString(object, pyc_algorithm_name(call->algorithm)) == 0)
            return pyc_collective_has_algorithm(call->collective, call->algorithm);
    }
    return false;
}

bool pyc_hot_read_root(const pyc_group *group, PyObject *object, pyc_call *call) {
    int overflow;
    long root = PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : -1;
    call->root = (int32_t)root;
    return root >= 0 && root < pyc_group_size(group);
}
