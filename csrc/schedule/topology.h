/* Which ranks of a group share a host. Hosts are numbered in the order of their lowest ranks. */
#ifndef PYC_SCHEDULE_TOPOLOGY_H
#define PYC_SCHEDULE_TOPOLOGY_H

#include "base/tuning.h"
#include "include/pyc10d.h"

/* What the cost model takes the network to be. Integers, so that no CPU or floating-point mode
 * makes a rank choose otherwise. Neither is 0. */
typedef struct {
    uint64_t latency_ns;   /* of a message, one way */
    uint64_t bytes_per_ms; /* of one host's link, each way */
} pyc_network;

#define PYC_DEFAULT_NETWORK ((pyc_network){PYC_NETWORK_LATENCY_NS, PYC_NETWORK_BYTES_PER_MS})

typedef struct {
    pyc_network network;
    bool shares_memory; /* the ranks of a host do */
    int32_t host_count;
    int32_t lanes, fullest;    /* the fewest ranks that a host has, and the most */
    const int32_t *host_of;    /* by rank */
    const int32_t *order;      /* the ranks, host after host, rising within each */
    const int32_t *position;   /* by rank: its index in `order` */
    const int32_t *host_start; /* by host, and one more: where its ranks start in `order` */
} pyc_topology;

/* Whether the hierarchical schedules work on segments. If not, each rank acts as a host of its own.
 */
static inline bool pyc_topology_has_segments(const pyc_topology *topology) {
    return topology->shares_memory && topology->host_count > 1;
}

static inline size_t pyc_topology_words(int32_t size) {
    return 4 * (size_t)size + 1;
}

/* `words` has pyc_topology_words(size) entries, and the result points into it. On entry its first
 * `size` entries are any numbers that are equal just for the ranks that share a host. The network
 * is the default one, and no memory is shared. */
pyc_topology pyc_topology_build(int32_t size, int32_t *words);

#endif
