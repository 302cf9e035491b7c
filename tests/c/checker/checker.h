/* Runs a schedule's own make_round for every rank of a group, in one process, on symbolic arrays
 * and over links that buffer nothing. */
#ifndef TESTS_CHECKER_CHECKER_H
#define TESTS_CHECKER_CHECKER_H

#include "../check.h"
#include "schedule/selection.h"

typedef enum {
    ONE_HOST,
    ONE_RANK_A_HOST,
    EQUAL_HOSTS,
    UNEQUAL_HOSTS,
    ROUND_ROBIN,
    HOST_LAYOUT_COUNT,
} host_layout;

/* The caller frees `*words`. The hosts have segments. */
pyc_topology make_topology(host_layout layout, int32_t size, int32_t **words);

typedef enum {
    EVEN_BLOCKS,   /* odd ranks give a table all the same */
    UNEVEN_BLOCKS, /* of up to `count` elements, and many empty */
    SPARSE_BLOCKS, /* all but three are empty, so that thousands of ranks fit in memory */
} block_lengths;

typedef struct {
    pyc_collective collective;
    const pyc_schedule *schedule;
    const pyc_topology *topology;
    int32_t size, root;
    uint64_t count;
    block_lengths blocks;
    bool is_in_place; /* a lone block is the same memory as the rank's own on the other side */
    bool needs_rank_order;
} trial;

/* Small, so that short arrays take several of each. Past five ranks the scratch space is what
 * limits a direct exchange. */
enum { TRIAL_CHUNK_COUNT = 5 };

static inline uint64_t trial_scratch_count(const trial *setup) {
    return 4 * (uint64_t)PYC_MAX(TRIAL_CHUNK_COUNT, setup->size);
}

/* A slot has a header of one element. Many ranks get room for no more, to fit in memory. */
static inline uint64_t trial_slot_count(const trial *setup) {
    return setup->size <= 1000 ? 2 : 1;
}

/* Gives a plan the trial's small sizes, and prepares it. */
void shrink_plan(const trial *setup, pyc_plan *plan);

/* The length of what `from` contributes to the result of `to`. */
uint64_t trial_block_count(const trial *setup, int32_t from, int32_t to);

typedef struct {
    uint64_t rounds;        /* of the rank that has the most, idle ones included */
    uint64_t serial_rounds; /* the longest run of transfers of which each waits for the last */
    uint64_t sent, sent_between_hosts, most_sent_by_a_rank;
    uint64_t frames;
    int32_t ranks_sending_between_hosts;
    bool some_rank_has_several_targets;
} cost;

/* Each gives the first fault that it finds, or NULL. */
const char *find_fault(const trial *setup, cost *measured);
/* Times a call of any size on the topology's network, without its elements: the longest run of work
 * of which each part waits for the last, or the time that the busiest host's link needs if that is
 * more. It gives up, with some time above the limit, once that has passed. */
uint64_t time_schedule(const trial *setup, pyc_dtype dtype, uint64_t limit_ns);
const char *find_false_claim(const trial *setup, const cost *measured);

#endif
