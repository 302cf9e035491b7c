/* Reductions one element at a time, in plain arithmetic. No code or table of the core is used. */
#ifndef TESTS_REFERENCE_H
#define TESTS_REFERENCE_H

#include "reduce/kernels.h"

enum { LARGEST_ELEMENT_BYTES = 16 };

size_t element_bytes(pyc_dtype dtype);
bool is_floating(pyc_dtype dtype);
bool is_complex(pyc_dtype dtype);
bool op_is_defined(pyc_op op, pyc_dtype dtype);

/* A part is a real element, or one half of a complex one. Writing rounds to nearest even. */
double read_part(pyc_dtype dtype, const void *array, size_t index);
void write_part(pyc_dtype dtype, void *array, size_t index, double value);

/* Mixes ordinary values with extreme and special ones, and with arbitrary bits. */
void fill_with_awkward_values(pyc_dtype dtype, void *array, size_t count, uint64_t seed);

/* Ignores the reduction's targets. `result` overlaps no source. */
void reference_reduce(pyc_dtype dtype, pyc_op op, const pyc_reduce_args *args, void *result);

/* Compares bits, except that one NaN is as good as another: CPUs differ in which they make. */
void check_elements(pyc_dtype dtype, const void *actual, const void *expected, size_t count);

#endif
