/* The checker's picture of a group, shared among its parts. */
#ifndef TESTS_CHECKER_MODEL_H
#define TESTS_CHECKER_MODEL_H

#include "../noise.h"
#include "checker.h"
#include "schedule/shape.h"

#include <setjmp.h>

/* What an element holds. Every input element has a random name. */
typedef struct {
    uint64_t name_sum;   /* tells which inputs went in, and how often, in any order */
    uint32_t expression; /* tells the order and the bracketing too */
    uint16_t inputs;     /* 0 if it was never written */
    bool is_reduced, is_final;
} element;

/* The `inputs` of an element that only fills a shorter block's place in a lane. */
enum { PADDING = UINT16_MAX };

/* Who has used an element in the latest phase that did. A user is one rank's rounds, or its steps.
 */
typedef struct {
    uint32_t phase; /* counted from 1 */
    uint16_t user;  /* or SEVERAL_USERS */
    bool is_written;
} usage;

enum { SEVERAL_USERS = UINT16_MAX };

static inline element combine(element left, element right) {
    return (element){.name_sum = left.name_sum + right.name_sum,
                     .expression =
                         (uint32_t)noise((uint64_t)left.expression << 32 | right.expression),
                     .inputs = (uint16_t)(left.inputs + right.inputs)};
}

typedef struct {
    pyc_part *parts;
    uint64_t *starts; /* by block, and one more */
} block_table;

typedef struct {
    element *elements;
    uint64_t count;
    const block_table *table; /* NULL for a lone block */
    bool is_read_only, is_borrowed;
    usage *usages; /* by element, from the first use */
} space;

/* Where a range lies: its second half is what wraps round to the first block. */
typedef struct {
    element *starts[2];
    uint64_t counts[2];
} place;

typedef struct {
    pyc_round round;
    place leaving, arriving;
    bool is_sending, is_receiving, has_ended, is_queued;
    bool is_in_phase, is_stepping;
    int32_t arrivals; /* at the first local rank: of all, at the barrier */
    uint64_t rounds, next_round, opened_at, busy_until; /* in rounds, or in ns if it is timed */
    uint64_t steps_until;
    /* A bit for each of up to 64 witnesses, whose signature has reached this rank. */
    uint64_t heard, heard_at_opening;
    uint64_t sent;
    int32_t last_target;
    bool has_sent_between_hosts;
    pyc_plan plan;
    space spaces[PYC_SPACE_COUNT];
    block_table own_input_table, own_data_table; /* where the ranks' tables differ */
} model_rank;

typedef struct {
    const trial *setup;
    model_rank *ranks;
    block_table shared_table;
    int32_t *queue, queued;
    cost *measured;
    struct timing *timing; /* if there are no elements */
    const char *fault;
    jmp_buf at_fault;
} model;

static inline void require(model *group, bool condition, const char *fault) {
    if (!condition) {
        group->fault = fault;
        longjmp(group->at_fault, 1);
    }
}

static inline void *allocate_zeroed(uint64_t count, size_t bytes) {
    void *memory = calloc(count + 1, bytes);
    CHECK(memory);
    return memory;
}

static inline model_rank *local_rank_of(const model *group, const model_rank *rank,
                                        int32_t local_rank) {
    const pyc_topology *topology = group->setup->topology;
    int32_t first = topology->position[rank->plan.rank] - rank->plan.striping.local_rank;
    return &group->ranks[topology->order[first + local_rank]];
}

/* progress.c */
void run_all_rounds(model *group);

/* timing.c: in place of the steps, these move a rank's clock on. */
uint64_t time_frame(model *group, const model_rank *sender, const model_rank *receiver,
                    uint64_t start_ns);
void time_reduction(model *group, model_rank *rank);
void time_local_step(model *group, model_rank *rank, const pyc_local_step *step);

/* arrays.c */
void create_ranks(model *group);
void free_ranks(model *group);
void check_results(model *group);

/* steps.c */
/* Checks a new round's ranges and hazards, finds its transfers' places, and runs its copy. */
void begin_steps(model *group, model_rank *rank);
void move_elements(model *group, place target, place source);
void run_reduction(model *group, model_rank *rank);
void run_local_step(model *group, model_rank *rank, const pyc_local_step *step);

#endif
