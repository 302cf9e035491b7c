/* One copy between two processes of a host: the receiver reads the sender's memory with
 * process_vm_readv. Nobody writes to another process.
 *
 * The sender exposes its array under a token, a word of its own memory, and revokes that before the
 * array is its caller's again. Each read ends with the token, and counts only if that is intact. So
 * nothing is accepted from an array that has been reused, nor from another process with that id. */
#ifndef PYC_TRANSPORT_SINGLE_COPY_H
#define PYC_TRANSPORT_SINGLE_COPY_H

#include "include/pyc10d.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What a reader needs beside the array's address. Zeros if nothing is exposed. */
typedef struct {
    uint64_t token_address, token;
} pyc_exposure;

/* Whether this process may expose and read. */
extern _Atomic bool pyc_single_copy_is_allowed;

/* Sets that from PYC10D_SINGLE_COPY. */
pyc_status pyc_single_copy_configure(void);

/* *token stays where it is until it has been revoked. */
pyc_exposure pyc_expose(_Atomic uint64_t *token);

static inline void pyc_revoke(_Atomic uint64_t *token) {
    /* Sequentially consistent, so that it is seen before any later write to the array. */
    if (atomic_load_explicit(token, memory_order_relaxed))
        atomic_exchange(token, 0);
}

/* False if Yama, seccomp or a PID namespace forbids it, or if the owner has revoked or died. The
 * target may then hold anything. */
bool pyc_single_copy_read(int32_t pid, pyc_exposure exposure, void *target, uint64_t address,
                          size_t bytes);

#endif
