#include "schedule/topology.h"

#include <string.h>

/* For each rank, the lowest rank with its key. `slots` is room for a hash table of 2 * size. */
static void find_lowest_ranks(int32_t size, const int32_t *keys, int32_t *slots, int32_t *lowest) {
    enum { EMPTY = -1 };
    uint64_t slot_count = 2 * (uint64_t)size;
    for (uint64_t slot = 0; slot < slot_count; slot++)
        slots[slot] = EMPTY;
    for (int32_t rank = 0; rank < size; rank++) {
        uint32_t hash = (uint32_t)keys[rank] * UINT32_C(0x9e3779b1); /* 2^32 / the golden ratio */
        uint64_t slot = hash * slot_count >> 32;
        while (slots[slot] != EMPTY && keys[slots[slot]] != keys[rank])
            slot = (slot + 1) % slot_count;
        if (slots[slot] == EMPTY)
            slots[slot] = rank;
        lowest[rank] = slots[slot];
    }
}

pyc_topology pyc_topology_build(int32_t size, int32_t *words) {
    int32_t *host_of = words, *order = host_of + size, *position = order + size;
    int32_t *host_start = position + size;

    /* The three later tables are free to work in until the hosts have their numbers. */
    int32_t *lowest = host_start, host_count = 0;
    find_lowest_ranks(size, words, order, lowest);
    for (int32_t rank = 0; rank < size; rank++)
        host_of[rank] = lowest[rank] == rank ? host_count++ : host_of[lowest[rank]];

    memset(host_start, 0, ((size_t)size + 1) * sizeof *host_start);
    for (int32_t rank = 0; rank < size; rank++)
        position[rank] = host_start[host_of[rank] + 1]++;
    int32_t lanes = size, fullest = 0;
    for (int32_t host = 0; host < host_count; host++) {
        lanes = PYC_MIN(lanes, host_start[host + 1]);
        fullest = PYC_MAX(fullest, host_start[host + 1]);
        host_start[host + 1] += host_start[host];
    }
    for (int32_t rank = 0; rank < size; rank++) {
        position[rank] += host_start[host_of[rank]];
        order[position[rank]] = rank;
    }
    return (pyc_topology){.network = PYC_DEFAULT_NETWORK,
                          .host_count = host_count,
                          .lanes = lanes,
                          .fullest = fullest,
                          .host_of = host_of,
                          .order = order,
                          .position = position,
                          .host_start = host_start};
}
