/* Copies to and from memory that another core uses. */
#ifndef PYC_REDUCE_COPY_H
#define PYC_REDUCE_COPY_H

#include <stddef.h>

typedef void pyc_copier(void *target, const void *source, size_t bytes);

pyc_copier pyc_copy;
/* For a target that would not stay in the cache anyway. */
pyc_copier pyc_copy_non_temporal;

#endif
