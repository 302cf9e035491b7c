/* Every schedule that a call can get passes the checker. The argument picks the sizes. */
#include "checker/checker.h"
#include "schedule/shape.h"

#include <string.h>

typedef struct {
    const pyc_schedule *schedule;
    pyc_algorithm algorithm; /* one that leads to it */
    bool needs_rank_order;
} candidate;

/* Each algorithm is asked for a short and a long array, of a half type and another. */
enum { MAX_CANDIDATES = 4 * PYC_ALGORITHM_COUNT };

typedef struct {
    candidate entries[MAX_CANDIDATES];
    size_t count;
} candidates;

static void add_candidate(candidates *found, const trial *setup, pyc_call call) {
    pyc_plan plan = pyc_plan_for(&call, 0, setup->size, setup->topology);
    const pyc_schedule *schedule = pyc_schedule_for(&call, &plan);
    candidate *entry = found->entries;
    while (entry < found->entries + found->count && entry->schedule != schedule)
        entry++;
    found->count += entry == found->entries + found->count;
    entry->schedule = schedule;
    entry->algorithm = call.algorithm;
    entry->needs_rank_order |=
        call.algorithm == PYC_ALGORITHM_DIRECT || call.algorithm == PYC_ALGORITHM_ORDERED;
}

static candidates candidates_for(const trial *setup) {
    candidates found = {0};
    pyc_call call = {.collective = setup->collective};
    for (; call.algorithm < PYC_ALGORITHM_COUNT; call.algorithm++) {
        if (!pyc_collective_has_algorithm(call.collective, call.algorithm))
            continue;
        for (int variant = 0; variant < 4; variant++) {
            call.count = variant & 1 ? UINT64_C(1) << 32 : 1;
            call.dtype = variant & 2 ? PYC_DTYPE_FLOAT16 : PYC_DTYPE_FLOAT32;
            add_candidate(&found, setup, call);
        }
    }
    CHECK(found.count > 0);
    return found;
}

static uint64_t trials_passed;

static void check_trial(trial setup, block_lengths blocks, uint64_t count, bool is_in_place) {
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

/* Whether every rank has rounds in proportion to the size, at least in some layouts. */
static bool is_quadratic(const pyc_schedule *schedule) {
    return schedule == &pyc_all_reduce_ring || schedule == &pyc_all_reduce_direct ||
           schedule == &pyc_all_reduce_hierarchical_ring || schedule == &pyc_all_gather_ring ||
           schedule == &pyc_reduce_scatter_ring || schedule == &pyc_reduce_scatter_direct ||
           schedule == &pyc_all_to_all_direct;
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

static void check_layout(int32_t size, host_layout layout, void (*check_counts)(trial)) {
    int32_t *words;
    pyc_topology topology = make_topology(layout, size, &words);
    trial setup = {.size = size, .topology = &topology};
    for (; setup.collective < PYC_COLLECTIVE_COUNT; setup.collective++) {
        candidates found = candidates_for(&setup);
        for (const candidate *entry = found.entries; entry < found.entries + found.count; entry++) {
            NAME_CASE("%s by %s, %d ranks, host_layout %d", pyc_collective_name(setup.collective),
                      pyc_algorithm_name(entry->algorithm), size, layout);
            setup.schedule = entry->schedule;
            setup.needs_rank_order = entry->needs_rank_order;
            check_roots(setup, check_counts);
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
