#ifndef PYC_BASE_YIELD_H
#define PYC_BASE_YIELD_H

#include <stdint.h>

/* Yields the CPU. If another task keeps taking it for `taken_ns` or more, this thread moves to
 * another of its CPUs. Of two that wait for each other only one should call this. */
void pyc_yield_or_move(int64_t taken_ns);

#endif
