/* How the ranks of a C program find each other. The process that makes a unique id runs a thread,
 * the root. Each rank connects to it and proves the id's key, and they all-gather small records
 * through it until they have a peer table. The root then ends.
 *
 *   rank -> root   a pyc_bootstrap_message
 *   root -> rank   once all have sent theirs, a pyc_error; if that is PYC_OK, the records follow */
#ifndef PYC_WIREUP_BOOTSTRAP_H
#define PYC_WIREUP_BOOTSTRAP_H

#include "wireup/unique_id.h"

enum { PYC_BOOTSTRAP_MOST_RANKS = 1 << 16, PYC_BOOTSTRAP_RECORD_BYTES = 256 };

typedef struct {
    int32_t rank, size;
    uint32_t bytes, is_last; /* equal on all ranks */
    int64_t left_ns;         /* of this rank's timeout */
    uint8_t record[PYC_BOOTSTRAP_RECORD_BYTES];
} pyc_bootstrap_message;

/* Fills in `address`, and starts the thread. */
pyc_status pyc_bootstrap_root_start(pyc_reach reach, pyc_root_address *address);

/* One end of a connection between a rank and the root. */
typedef struct {
    int fd;
    int64_t deadline_ns;
    bool (*is_interrupted)(void); /* or NULL */
} pyc_bootstrap_socket;

/* These give PYC_ERROR_TIMEOUT, PYC_ERROR_INTERRUPTED or PYC_ERROR_NETWORK and leave errno, 0 for
 * the end of the stream. Only the caller knows enough to describe the error. */
pyc_status pyc_bootstrap_send(const pyc_bootstrap_socket *socket, const void *data, size_t bytes);
pyc_status pyc_bootstrap_receive(const pyc_bootstrap_socket *socket, void *data, size_t bytes);

typedef struct {
    pyc_bootstrap_socket socket; /* the caller sets all but `fd`, and closes that in the end */
    int32_t rank, size;
    pyc_ip root_ip; /* by which it has reached the root; empty on the root's host */
} pyc_bootstrap;

pyc_status pyc_bootstrap_connect(pyc_bootstrap *self, const pyc_root_address *root);
/* `all` has room for a record of `bytes` from each rank. */
pyc_status pyc_bootstrap_all_gather(pyc_bootstrap *self, const void *own, size_t bytes, void *all,
                                    bool is_last);

#endif
