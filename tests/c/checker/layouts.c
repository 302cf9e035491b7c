#include "../noise.h"
#include "checker.h"
#include "schedule/shape.h"

static int32_t least_divisor_from_root(int32_t size) {
    int32_t divisor = 1;
    while (divisor * divisor < size || size % divisor != 0)
        divisor++;
    return divisor;
}

static int32_t host_key(host_layout layout, int32_t size, int32_t rank) {
    switch (layout) {
    case ONE_RANK_A_HOST:
        return -rank;
    case EQUAL_HOSTS:
        return rank / least_divisor_from_root(size);
    case UNEQUAL_HOSTS: /* scattered, and each host about half as full as the one before */
        return __builtin_ctzll(noise((uint64_t)size << 32 | (uint64_t)rank) | 32);
    case ROUND_ROBIN:
        return rank % (2 + size % 5);
    default:
        return 7;
    }
}

pyc_topology make_topology(host_layout layout, int32_t size, int32_t **words) {
    *words = malloc(pyc_topology_words(size) * sizeof **words);
    CHECK(*words);
    for (int32_t rank = 0; rank < size; rank++)
        (*words)[rank] = host_key(layout, size, rank);
    pyc_topology topology = pyc_topology_build(size, *words);
    topology.shares_memory = true;
    return topology;
}

void shrink_plan(const trial *setup, pyc_plan *plan) {
    plan->chunk_count = TRIAL_CHUNK_COUNT;
    plan->scratch_count = trial_scratch_count(setup);
    plan->most_lanes =
        pyc_topology_has_segments(setup->topology) ? (uint64_t)setup->topology->lanes : 1;
    plan->least_lane_count = 2;
    plan->lane_count = plan->scratch_count / 4;
    plan->stripe_count = plan->lane_count * (uint64_t)PYC_MIN(setup->topology->lanes, 3);
    plan->slot_count = trial_slot_count(setup);
    plan->slot_header_count = 1;
    pyc_schedule_prepare(setup->schedule, plan);
}

uint64_t trial_block_count(const trial *setup, int32_t from, int32_t to) {
    if (setup->blocks == EVEN_BLOCKS || pyc_is_scan(setup->collective))
        return setup->count;
    bool goes_by_receiver = setup->collective == PYC_COLLECTIVE_SCATTER ||
                            setup->collective == PYC_COLLECTIVE_REDUCE_SCATTER;
    int32_t block = goes_by_receiver ? to : from;
    if (setup->blocks == SPARSE_BLOCKS)
        return block % (setup->size / 3 + 1) == 1 ? setup->count : 0;
    if (setup->collective == PYC_COLLECTIVE_ALL_TO_ALL)
        block = from * setup->size + to;
    uint64_t bits = noise((uint64_t)setup->size << 32 | (uint64_t)block);
    return bits % 4 == 0 ? 0 : bits / 4 % (setup->count + 1);
}
