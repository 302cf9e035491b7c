/* What "auto" picks is within a stated factor of the quickest schedule that it could have picked,
 * when the checker times them all. The argument picks the sizes. */
#include "checker/checker.h"
#include "schedule/shape.h"

#include <string.h>

/* docs/scale.md states it. */
#define FACTOR 2.5

static const pyc_network NETWORKS[] = {
    {PYC_NETWORK_LATENCY_NS, PYC_NETWORK_BYTES_PER_MS},
    {5000, 12500000},  /* 100 Gbit/s */
    {1000000, 125000}, /* 1 Gbit/s, and far */
};

static double worst_ratio;

static bool is_rival(const pyc_schedule *schedule, const pyc_plan *plan) {
    return pyc_schedule_rounds_once(schedule, plan) &&
           !(schedule->links_to_all && plan->size > PYC_DIRECT_MAX_RANKS);
}

static void check_call(trial setup, pyc_dtype dtype, uint64_t bytes) {
    bool is_scan = pyc_is_scan(setup.collective);
    if (is_scan && pyc_dtype_is_half(dtype) && setup.size > PYC_DIRECT_MAX_RANKS)
        return; /* the only one that rounds once links to all */
    bool has_blocks = pyc_shape_of(setup.collective)->input != PYC_NO_BLOCK && !is_scan;
    setup.count =
        pyc_divide_up(bytes / pyc_dtype_bytes(dtype), has_blocks ? (uint64_t)setup.size : 1);
    pyc_call call = {.collective = setup.collective, .dtype = dtype, .count = setup.count};
    pyc_plan plan = pyc_plan_for(&call, 0, setup.size, setup.topology);
    const pyc_schedule *chosen = setup.schedule = pyc_schedule_for(&call, &plan);
    plan = pyc_plan_for(&call, setup.size - 1, setup.size, setup.topology);
    CHECK(pyc_schedule_for(&call, &plan) == chosen && is_rival(chosen, &plan));
    uint64_t chosen_ns = time_schedule(&setup, dtype, UINT64_MAX);
    const pyc_candidate *all = pyc_candidates_of(setup.collective);
    for (const pyc_candidate *each = all; each->schedule; each++) {
        if ((setup.schedule = each->schedule) == chosen || !is_rival(setup.schedule, &plan))
            continue;
        /* Only a rival that would be the worst so far needs to run to its end. */
        uint64_t limit_ns = (uint64_t)((double)chosen_ns / PYC_MAX(worst_ratio, 1));
        double ratio = (double)chosen_ns / (double)time_schedule(&setup, dtype, limit_ns);
        CHECK_THAT(ratio <= FACTOR, "%s of %ju bytes of %s: candidate %td is %.2f times as quick",
                   pyc_collective_name(setup.collective), (uintmax_t)bytes, pyc_dtype_name(dtype),
                   each - all, ratio);
        worst_ratio = PYC_MAX(worst_ratio, ratio);
    }
}

static void check_layout(int32_t size, host_layout layout, size_t networks, uint64_t most_bytes) {
    static const pyc_collective BY_COST[] = {
        PYC_COLLECTIVE_ALL_REDUCE, PYC_COLLECTIVE_BROADCAST,      PYC_COLLECTIVE_REDUCE,
        PYC_COLLECTIVE_ALL_GATHER, PYC_COLLECTIVE_REDUCE_SCATTER, PYC_COLLECTIVE_SCAN,
        PYC_COLLECTIVE_EXSCAN};
    int32_t *words;
    pyc_topology topology = make_topology(layout, size, &words);
    for (size_t network = 0; network < networks && topology.host_count > 1; network++) {
        NAME_CASE("%d ranks, host_layout %d, network %zu", size, layout, network);
        topology.network = NETWORKS[network];
        for (size_t i = 0; i < LENGTH(BY_COST); i++) {
            trial setup = {.collective = BY_COST[i], .topology = &topology, .size = size};
            for (uint64_t bytes = most_bytes; bytes >= 4; bytes /= bytes > 16 * PYC_KIB ? 8 : 512) {
                check_call(setup, PYC_DTYPE_FLOAT32, bytes);
                if (pyc_shape_of(setup.collective)->reduces)
                    check_call(setup, PYC_DTYPE_FLOAT16, bytes);
            }
        }
    }
    free(words);
}

static void check_size(int32_t size, size_t networks, uint64_t most_bytes) {
    for (host_layout layout = ONE_RANK_A_HOST; layout < HOST_LAYOUT_COUNT; layout++)
        check_layout(size, layout, networks, most_bytes);
}

int main(int argument_count, char **arguments) {
    CHECK_EQUAL(argument_count, 2);
    if (strcmp(arguments[1], "up_to_39") == 0) {
        for (int32_t size = 2; size <= 39; size += size < 9 ? 1 : size + 1)
            check_size(size, LENGTH(NETWORKS), (size <= 9 ? 64 : 8) * PYC_MIB);
    } else {
        check_size(64, LENGTH(NETWORKS), 64 * PYC_MIB);
        check_size(256, 1, 8 * PYC_MIB);
        check_size(1024, 1, 8 * PYC_MIB);
        check_layout(4096, EQUAL_HOSTS, 1, 8 * PYC_MIB);
    }
    CHECK(worst_ratio > 0);
    printf("at worst, the choice takes %.2f times as long as the quickest\n", worst_ratio);
}
