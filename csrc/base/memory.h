/* Large memory. What is mapped, a forked child does not inherit. Failures set errno. */
#ifndef PYC_BASE_MEMORY_H
#define PYC_BASE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>

/* A descriptor of zeroed memory without a name, so nothing outlives its users, or -1. The pages
 * are reserved now: a shortage is an error here and not a SIGBUS later. */
int pyc_shared_memory_create(size_t bytes);
/* The same in two steps, so that each user can reserve its own range, near its own CPU. */
int pyc_shared_memory_create_unreserved(size_t bytes);
bool pyc_shared_memory_reserve(int fd, size_t offset, size_t bytes);
/* Gives it that size. Several users may, if they agree on it. */
bool pyc_shared_memory_resize(int fd, size_t bytes);
/* Reserves a range through its mapping. Before Linux 5.14 this fails with EINVAL. */
bool pyc_shared_memory_populate(void *memory, size_t bytes);
/* NULL on failure, or if the memory is not of that size. */
void *pyc_shared_memory_map(int fd, size_t bytes);
/* Zeroed pages that cost nothing until they are touched, or NULL. */
void *pyc_private_memory_map(size_t bytes);
void pyc_memory_unmap(void *memory, size_t bytes);

/* malloc(), for what may become a program's array. A large one gets huge pages, as NumPy's do. */
void *pyc_array_memory_allocate(size_t bytes);

#endif
