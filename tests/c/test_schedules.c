/* Every schedule that a call can get passes the checker. The argument picks the sizes. */
#include "checker/checker.h"
#include "schedule/shape.h"

#include <string.h>

static uint64_t trials_passed;

static void check_trial(trial setup, block_lengths blocks, uint64_t count, bool is_in_place) {
    /* It pads the blocks, so empty ones save it no time or memory. */
    if (setup.schedule->is_hierarchical && blocks == UNEVEN_BLOCKS && setup.size > 24)
        return;
    if (setup.schedule->is_hierarchical && blocks == SPARSE_BLOCKS) {
        count = 1;
        blocks = EVEN_BLOCKS;
    }
    setup.blocks = blocks;
    setup.count = count;
    setup.is_in_place = is_in_place;
    cost measured;
    const char *fault = find_fault(&setup, &measured);
    if (!fault)
        fault = find_false_claim(&setup, &measured);
    CHECK_THAT(!fault, "root %d, count %ju, block_lengths %d%s: %s", setup.root, (uintmax_t)count,
               blocks, is_in_place ? ", in place" : "", fault);
    trials_passed++;
}

static bool has_blocks(const trial *setup) {
    return pyc_shape_of(setup->collective)->input != PYC_NO_BLOCK;
}

static void check_many_counts(trial setup) {
    uint64_t size = (uint64_t)setup.size, chunk = TRIAL_CHUNK_COUNT;
    check_trial(setup, EVEN_BLOCKS, 0, false);
    if (has_blocks(&setup)) {
        check_trial(setup, EVEN_BLOCKS, size % 2 ? 1 : chunk + 1, size % 4 < 2);
        check_trial(setup, UNEVEN_BLOCKS, 2 * chunk + 1, false);
        check_trial(setup, UNEVEN_BLOCKS, chunk + 1, true);
    } else if (setup.collective == PYC_COLLECTIVE_ALL_REDUCE) {
        check_trial(setup, EVEN_BLOCKS, size / 2 + 1, false);
        check_trial(setup, EVEN_BLOCKS, chunk * size + 3, false);
    } else if (setup.collective != PYC_COLLECTIVE_BARRIER) {
        check_trial(setup, EVEN_BLOCKS, 1, false);
        check_trial(setup, EVEN_BLOCKS, 3 * chunk + 2, false);
    }
}

/* Up to three times what all ranks take in one round, so that every kind of last block occurs. */
static void check_every_count(trial setup) {
    uint64_t sharers = has_blocks(&setup) ? 1 : (uint64_t)setup.size;
    uint64_t most =
        setup.collective == PYC_COLLECTIVE_BARRIER ? 0 : 3 * TRIAL_CHUNK_COUNT * sharers;
    for (uint64_t count = 0; count <= most; count++) {
        check_trial(setup, EVEN_BLOCKS, count, false);
        if (has_blocks(&setup))
            check_trial(setup, UNEVEN_BLOCKS, count, count % 2);
    }
}

static void check_tiny_count(trial setup) {
    if (setup.collective == PYC_COLLECTIVE_ALL_TO_ALL)
        check_trial(setup, EVEN_BLOCKS, setup.size <= 512, false);
    else if (has_blocks(&setup))
        check_trial(setup, SPARSE_BLOCKS, 2, false);
    else
        check_trial(setup, EVEN_BLOCKS, setup.collective == PYC_COLLECTIVE_BARRIER ? 0 : 3, false);
}

/* Whether every rank has work in proportion to the size, at least in some layouts. */
static bool is_quadratic(const pyc_schedule *schedule) {
    return schedule == &pyc_all_reduce_ring || schedule == &pyc_all_reduce_direct ||
           schedule == &pyc_all_reduce_hierarchical_ring || schedule == &pyc_all_gather_ring ||
           schedule == &pyc_reduce_scatter_ring || schedule == &pyc_reduce_scatter_direct ||
           schedule == &pyc_scan_direct || schedule == &pyc_exscan_direct ||
           schedule == &pyc_all_to_all_direct || schedule == &pyc_all_to_all_bruck ||
           schedule == &pyc_all_gather_hierarchical || schedule == &pyc_reduce_scatter_hierarchical;
}

static void check_if_quadratic(trial setup) {
    if (is_quadratic(setup.schedule))
        check_tiny_count(setup);
}

static void check_unless_quadratic(trial setup) {
    if (!is_quadratic(setup.schedule))
        check_tiny_count(setup);
}

static void check_roots(trial setup, void (*check_counts)(trial)) {
    int32_t roots = pyc_shape_of(setup.collective)->has_root ? PYC_MIN(setup.size, 3) : 1;
    for (int32_t i = 0; i < roots; i++) {
        setup.root = i * (setup.size - 1) / PYC_MAX(roots - 1, 1);
        check_counts(setup);
    }
}

static void check_schedule(trial setup, pyc_topology topology, void (*check_counts)(trial)) {
    setup.topology = &topology;
    check_roots(setup, check_counts);
    if (setup.schedule->is_hierarchical && topology.host_count > 1 && topology.fullest > 1 &&
        setup.size <= 16) {
        topology.shares_memory = false;
        check_roots(setup, check_counts);
    }
}

static void check_layout(int32_t size, host_layout layout, void (*check_counts)(trial)) {
    int32_t *words;
    pyc_topology topology = make_topology(layout, size, &words);
    trial setup = {.size = size};
    for (; setup.collective < PYC_COLLECTIVE_COUNT; setup.collective++) {
        const pyc_candidate *all = pyc_candidates_of(setup.collective);
        for (const pyc_candidate *each = all; each->schedule; each++) {
            if (each->algorithm == PYC_ALGORITHM_ORDERED && each[-1].schedule == each->schedule)
                continue;
            NAME_CASE("%s by %s (candidate %td), %d ranks, host_layout %d",
                      pyc_collective_name(setup.collective), pyc_algorithm_name(each->algorithm),
                      each - all, size, layout);
            pyc_call call = {.collective = setup.collective};
            pyc_plan plan = pyc_plan_for(&call, 0, size, &topology);
            setup.schedule = size == 1 ? pyc_schedule_for(&call, &plan) : each->schedule;
            setup.needs_rank_order =
                each->algorithm == PYC_ALGORITHM_DIRECT || each->algorithm == PYC_ALGORITHM_ORDERED;
            check_schedule(setup, topology, check_counts);
        }
    }
    free(words);
}

static void check_size(int32_t size, void (*check_counts)(trial)) {
    for (host_layout layout = 0; layout < HOST_LAYOUT_COUNT; layout++)
        check_layout(size, layout, check_counts);
}

int main(int argument_count, char **arguments) {
    CHECK_EQUAL(argument_count, 2);
    if (strcmp(arguments[1], "up_to_64") == 0) {
        for (int32_t size = 1; size <= 64; size++)
            check_size(size, size <= 8 ? check_every_count : check_many_counts);
    } else if (strcmp(arguments[1], "up_to_4096") == 0) {
        check_size(100, check_many_counts);
        check_size(257, check_tiny_count);
        check_size(1000, check_unless_quadratic);
        check_layout(1000, UNEQUAL_HOSTS, check_if_quadratic);
        check_size(2049, check_unless_quadratic);
        check_size(4096, check_unless_quadratic);
    } else if (strcmp(arguments[1], "quadratic_4096") == 0) {
        check_layout(4096, EQUAL_HOSTS, check_if_quadratic);
    }
    CHECK(trials_passed > 0);
    printf("%ju trials passed\n", (uintmax_t)trials_passed);
}
