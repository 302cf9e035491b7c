/* One rank's part in a call of any collective, on data from which it can derive the result. */
#ifndef TESTS_EXERCISE_H
#define TESTS_EXERCISE_H

#include "job.h"

typedef enum {
    BLOCKS_SIDE_BY_SIDE,
    BLOCKS_EVEN_IN_TABLES, /* on odd ranks only, since the ranks need not agree on that */
    BLOCKS_UNEVEN,         /* of up to `count` elements, and some empty */
    BLOCK_FORM_COUNT,
} block_form;

typedef struct {
    pyc_part parts[JOB_MAX_RANKS];
    int32_t part_count;
    void *allocations[JOB_MAX_RANKS]; /* to be freed */
} exercise_side;

typedef struct {
    /* The caller sets these, and all but the rank alike on every rank. */
    pyc_collective collective;
    pyc_algorithm algorithm;
    int32_t rank, size;
    uint64_t count, seed; /* the seed also picks the root */
    block_form form;
    bool is_in_place;

    pyc_call call;
    exercise_side input, data;
} exercise;

/* If the collective has one. */
int32_t exercise_root(const exercise *task);

/* The exercise must stay where it is from here on. */
void exercise_prepare(exercise *task);
/* Checks the result, and that all else is unchanged. */
void exercise_check(const exercise *task);
/* Checks, and frees the arrays. */
void exercise_finish(exercise *task);
void exercise_discard(exercise *task);

/* All of that round a blocking call. */
void exercise_run(pyc_group *group, exercise task);

/* Any collective, algorithm, form and count, as the seed has it. */
exercise exercise_from_seed(int32_t rank, int32_t size, uint64_t seed);

#endif
