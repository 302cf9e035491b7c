/* An algorithm is a pure function from a plan and a round's number to that round's steps. It makes
 * no system call and touches no array, so the executor and the checker run the same function. */
#ifndef PYC_SCHEDULE_SCHEDULE_H
#define PYC_SCHEDULE_SCHEDULE_H

#include "base/numbers.h"
#include "reduce/reduction.h"

enum { PYC_NOBODY = -1 };

/* Sizes are in elements. All but `rank` is equal on all ranks. */
typedef struct {
    int32_t rank, size, root;
    uint64_t count;
    uint64_t segment_count; /* the most that one round should move; fits the scratch space */
    uint64_t scratch_count; /* at least `size` */
} pyc_plan;

typedef enum { PYC_SPACE_DATA, PYC_SPACE_SCRATCH } pyc_space;

typedef struct {
    pyc_space space;
    uint64_t offset, count;
} pyc_range;

typedef struct {
    int32_t peer; /* or PYC_NOBODY. An empty range still carries the signature. */
    pyc_range range;
} pyc_transfer;

/* Folds `own` with the `arrivals` ranges of its length that lie side by side from the start of the
 * scratch space. `own` is operand number `own_position`. */
typedef struct {
    pyc_range target, own; /* an empty target means no fold */
    int32_t arrivals, own_position;
    pyc_fold_stage stage;
} pyc_fold_step;

/* The send and the receive run side by side, and the fold after both. No schedule relies on a send
 * being buffered. */
typedef struct {
    pyc_transfer send, receive;
    pyc_fold_step fold;
} pyc_round;

#define PYC_IDLE_ROUND ((pyc_round){.send.peer = PYC_NOBODY, .receive.peer = PYC_NOBODY})

typedef struct {
    /* Fills in an idle round, or returns false if the schedule has ended before `index`. */
    bool (*make_round)(const pyc_plan *plan, uint64_t index, pyc_round *round);
    bool stores_partials; /* some fold is not final */
} pyc_schedule;

extern const pyc_schedule pyc_alone, pyc_all_reduce_ring, pyc_all_reduce_recursive_doubling,
    pyc_all_reduce_direct, pyc_broadcast_ring, pyc_broadcast_tree, pyc_barrier_dissemination;

static inline pyc_range pyc_data_range(uint64_t offset, uint64_t count) {
    return (pyc_range){.space = PYC_SPACE_DATA, .offset = offset, .count = count};
}

static inline pyc_range pyc_scratch_range(uint64_t offset, uint64_t count) {
    return (pyc_range){.space = PYC_SPACE_SCRATCH, .offset = offset, .count = count};
}

/* An empty range has one piece too, so that the signatures are still compared. */
static inline uint64_t pyc_piece_total(uint64_t count, uint64_t piece_count) {
    return count ? pyc_divide_up(count, piece_count) : 1;
}

/* Piece `index` of a range cut every `piece_count` elements; empty past the end. */
static inline pyc_range pyc_piece(pyc_range whole, uint64_t piece_count, uint64_t index) {
    uint64_t start = PYC_MIN(index * piece_count, whole.count);
    whole.offset += start;
    whole.count = PYC_MIN(piece_count, whole.count - start);
    return whole;
}

/* Slice `index` of a range cut into `slices` parts whose lengths differ by one at most. */
static inline pyc_range pyc_slice(pyc_range whole, int32_t slices, int32_t index) {
    uint64_t shorter = whole.count / (uint64_t)slices, longer = whole.count % (uint64_t)slices;
    whole.offset += (uint64_t)index * shorter + PYC_MIN((uint64_t)index, longer);
    whole.count = shorter + ((uint64_t)index < longer);
    return whole;
}

/* The position `steps` further on a ring; steps may be negative. */
static inline int32_t pyc_ring_step(int32_t position, int64_t steps, int32_t size) {
    return (int32_t)((position + steps % size + size) % size);
}

/* The least k for which 2^k is at least `size`. */
static inline int32_t pyc_log2_up(int32_t size) {
    return size > 1 ? 32 - __builtin_clz((unsigned)size - 1) : 0;
}

#endif
