/* The checks that calls on memory and calls on arrays share. */
#ifndef PYC_API_CALLS_H
#define PYC_API_CALLS_H

#include "api/group.h"

/* No more than this, in all of a call's arrays, takes microseconds. */
#define PYC_SMALL_CALL_BYTES (32 * PYC_KIB)

/* `sample` is one of the call's arrays, if it was made of such, and words the errors. */
pyc_status pyc_check_op(pyc_op op, pyc_dtype dtype, const pyc_array *sample);
/* All but the op and the pointers. */
pyc_status pyc_check_call(const pyc_team *team, const pyc_call *call, const pyc_array *sample);
pyc_status pyc_check_transfer(const pyc_team *team, const pyc_p2p_op *op, bool is_background);

static inline const char *pyc_element_name(pyc_dtype dtype, const pyc_array *sample) {
    return sample && sample->element ? sample->element->name : pyc_dtype_name(dtype);
}

#endif
