/* Arrays that the ranks of a host can reach in place: one mapping, with a part for each rank. */
#ifndef PYC_INTRANODE_SHARED_ARRAY_H
#define PYC_INTRANODE_SHARED_ARRAY_H

#include "include/pyc10d.h"
#include "intranode/segment.h"

/* A rank's place among its group's ranks on its host. */
typedef struct {
    uint64_t segment_serial; /* of the group, whose segment may have no memory */
    int32_t host, host_size, local_rank;
} pyc_shared_place;

struct pyc_shared_array {
    pyc_shared_array *next;
    pyc_shared_place place;
    uint64_t id; /* not 0, and equal on all ranks */
    char *own;
    size_t own_bytes;
    char *mapping; /* NULL once the array is private */
    size_t stride, mapping_bytes;
    int fd; /* for a revocation */
    bool is_left_out_of_forks, may_be_in_use;
    void *snapshot; /* during a fork */
};

/* A descriptor for parts of up to `largest_bytes`, or -1. Each rank reserves its own pages. */
int pyc_shared_array_open(pyc_shared_place place, uint64_t largest_bytes);
/* Takes over *fd, or gives NULL if memory or descriptors are scarce. */
pyc_shared_array *pyc_shared_array_map(pyc_shared_place place, uint64_t id, int *fd,
                                       uint64_t largest_bytes, uint64_t own_bytes);

/* The segment's array whose own part holds that range, or NULL. */
pyc_shared_array *pyc_shared_array_find(const pyc_segment *segment, const void *data, size_t bytes);
/* Makes the own part private, at the same address, and moves the range that was exposed out of the
 * other ranks' reach. They keep the old pages, so a late reader still finds what it was promised.
 * Fails only under a strict limit on private memory. */
bool pyc_shared_array_revoke(pyc_shared_array *array, size_t offset, size_t bytes);

#endif
