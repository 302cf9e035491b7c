/* Which ranks of a group share a host. Hosts are numbered in the order of their lowest ranks. */
#ifndef PYC_SCHEDULE_TOPOLOGY_H
#define PYC_SCHEDULE_TOPOLOGY_H

#include "include/pyc10d.h"

typedef struct {
    int32_t host_count;
    int32_t lanes;             /* the fewest ranks that a host has */
    const int32_t *host_of;    /* by rank */
    const int32_t *order;      /* the ranks, host after host, rising within each */
    const int32_t *position;   /* by rank: its index in `order` */
    const int32_t *host_start; /* by host, and one more: where its ranks start in `order` */
} pyc_topology;

static inline size_t pyc_topology_words(int32_t size) {
    return 4 * (size_t)size + 1;
}

/* `words` has pyc_topology_words(size) entries, and the result points into it. On entry its first
 * `size` entries are any numbers that are equal just for the ranks that share a host. */
pyc_topology pyc_topology_build(int32_t size, int32_t *words);

#endif
