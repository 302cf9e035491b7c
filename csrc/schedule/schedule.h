/* An algorithm is a pure function from a plan and a round's number to that round's steps. It makes
 * no system call and touches no array, so the executor and the checker run the same function. */
#ifndef PYC_SCHEDULE_SCHEDULE_H
#define PYC_SCHEDULE_SCHEDULE_H

#include "base/numbers.h"
#include "reduce/reduction.h"
#include "schedule/topology.h"

enum { PYC_NOBODY = -1 };

/* How a hierarchical schedule cuts its call; see hierarchy.h. */
typedef struct {
    int32_t host, host_count;
    int32_t local_rank, local_size;
    int32_t lanes, blocks;
    uint64_t chunk_count; /* of one block, in one lane of a stripe */
    uint64_t stripes;
    uint64_t buffers; /* how many stripes take turns in the sums and in the results */
} pyc_striping;

/* Sizes are in elements. */
typedef struct {
    int32_t rank, size, root;
    const pyc_topology *topology;
    /* As in pyc_call: the length of a lone block, and of each block of a side without a table. */
    uint64_t count;
    const pyc_part *input_parts, *data_parts; /* a schedule reads only their counts */
    /* For all_gather and reduce_scatter, where all ranks know all blocks: their sum and maximum.
     * For other calls both are `count`. */
    uint64_t total_count, largest_count;
    uint64_t chunk_count;   /* the most that one round should reduce or pass on in a pipeline */
    uint64_t scratch_count; /* at least 4 chunks, and at least 4 elements a rank */
    uint64_t element_bytes;
    bool has_wide_sums; /* a half type is reduced, so a sum that is kept exact is twice as long */

    /* The limits of a hierarchical schedule. A lane has room for an element a rank. */
    uint64_t most_lanes, least_lane_count, lane_count, stripe_count;
    /* A slot carries a block's length in its header, and the block too if it has room. The scratch
     * space holds two slots a rank. */
    uint64_t slot_count, slot_header_count;

    uint64_t phase, phase_count;
    pyc_striping striping;
} pyc_plan;

/* The last three are in the host's segment. Each local rank has a block of two stripes to stage its
 * input in; the sums and the results have room for three. */
typedef enum {
    PYC_SPACE_DATA,
    PYC_SPACE_INPUT,
    PYC_SPACE_SCRATCH,
    PYC_SPACE_STAGED,
    PYC_SPACE_SUMS,
    PYC_SPACE_RESULTS,
    PYC_SPACE_COUNT,
} pyc_space;

enum { PYC_STAGED_STRIPES = 2, PYC_SHARED_STRIPES = 3 };

/* `count` elements from `offset` in block number `block`, which is 0 where there is only one. In a
 * transfer, a range of a side with a block a rank may run on through the blocks after that one,
 * and from the last to the first. */
typedef struct {
    pyc_space space;
    int32_t block;
    uint64_t offset, count;
} pyc_range;

typedef struct {
    int32_t peer; /* or PYC_NOBODY. An empty range still carries the signature. */
    pyc_range range;
} pyc_transfer;

/* Reduces `own` with the `received_count` ranges of its length that lie side by side in the scratch
 * space, from `received_offset` on. `own` is operand number `own_position`. The target may be an
 * operand.
 */
typedef struct {
    pyc_range target, own; /* an empty target means no reduction */
    uint64_t received_offset;
    int32_t received_count, own_position;
    pyc_reduce_stage stage;
} pyc_reduce_step;

typedef struct {
    pyc_range target, source; /* of one length; empty for no copy */
} pyc_copy_step;

/* The send, the receive and the copy run side by side, and the reduction after them. No schedule
 * relies on a send being buffered. A transfer is one frame, whose length the receiver checks. */
typedef struct {
    pyc_transfer send, receive;
    pyc_copy_step copy;
    pyc_reduce_step reduce;
} pyc_round;

#define PYC_IDLE_ROUND ((pyc_round){.send.peer = PYC_NOBODY, .receive.peer = PYC_NOBODY})

typedef enum {
    PYC_STEP_COPY,
    /* Reduces what each local rank has staged at `staged_offset`, in their order. `source` stands
     * in for this rank's own. */
    PYC_STEP_REDUCE,
    PYC_STEP_PACK,   /* a block into a slot */
    PYC_STEP_UNPACK, /* the reverse, which compares the length that `peer` gave with the target's */
} pyc_step_kind;

/* Work on memory alone. */
typedef struct {
    pyc_step_kind kind;
    int32_t peer;
    pyc_range target, source;
    uint64_t staged_offset;
    uint64_t padding_count; /* zeros to write after the target */
} pyc_local_step;

/* What follows one after another in a call: messages and elements that go between hosts (far) and
 * over links within a host (near), and elements that are copied or reduced. */
typedef struct {
    uint64_t far_rounds, far_count;
    uint64_t near_rounds, near_count;
    uint64_t copied_count, barriers;
    bool is_unfit; /* the schedule is not for this call or layout */
} pyc_cost;

/* A schedule runs in phases, most in only one. A phase's rounds follow one another, and so do its
 * local steps, but the two sequences run side by side. */
typedef struct {
    /* Fills in an idle round, or returns false if the phase's rounds have ended before `index`. */
    bool (*make_round)(const pyc_plan *plan, uint64_t index, pyc_round *round);
    bool stores_partials; /* some reduction is not final */
    /* It uses the host's segment, so a phase begins when all local ranks have ended the one before.
     * The first does not wait, and may overlap the last of an earlier call: so it leaves the sums
     * alone, and the last phase uses only the results. The sums and the scratch space hold half
     * types as float32. */
    bool is_hierarchical;
    bool links_to_all; /* some rank needs a link to every other */
    /* Each may be NULL. `prepare` sets the plan's number of phases, and its striping. */
    void (*prepare)(pyc_plan *plan);
    bool (*make_step)(const pyc_plan *plan, uint64_t index, pyc_local_step *step);
    pyc_cost (*estimate)(const pyc_plan *plan); /* alike on all ranks */
} pyc_schedule;

extern const pyc_schedule pyc_alone_idle, pyc_alone_copy, pyc_alone_reduce, pyc_alone_reduce_input;
extern const pyc_schedule pyc_all_reduce_ring, pyc_all_reduce_recursive_doubling,
    pyc_all_reduce_direct, pyc_all_reduce_hierarchical_ring, pyc_all_reduce_hierarchical_doubling;
extern const pyc_schedule pyc_broadcast_ring, pyc_broadcast_tree, pyc_barrier_dissemination;
extern const pyc_schedule pyc_reduce_ring, pyc_reduce_tree, pyc_reduce_direct;
extern const pyc_schedule pyc_all_gather_ring, pyc_all_gather_bruck;
extern const pyc_schedule pyc_reduce_scatter_ring, pyc_reduce_scatter_direct;
extern const pyc_schedule pyc_gather_direct, pyc_scatter_direct, pyc_all_to_all_direct;
extern const pyc_schedule pyc_gather_tree, pyc_scatter_tree, pyc_all_to_all_bruck;
extern const pyc_schedule pyc_all_reduce_hierarchical_halving, pyc_all_gather_hierarchical,
    pyc_reduce_scatter_hierarchical;
extern const pyc_schedule pyc_broadcast_hierarchical_chain, pyc_reduce_hierarchical_chain,
    pyc_reduce_hierarchical_tree;
extern const pyc_schedule pyc_scan_recursive_doubling, pyc_scan_direct,
    pyc_exscan_recursive_doubling, pyc_exscan_direct;

static inline void pyc_schedule_prepare(const pyc_schedule *schedule, pyc_plan *plan) {
    plan->phase = 0;
    plan->phase_count = 1;
    if (schedule->prepare)
        schedule->prepare(plan);
}

static inline bool pyc_fits_slot(const pyc_plan *plan, uint64_t count) {
    return count <= plan->slot_count - plan->slot_header_count;
}

static inline pyc_range pyc_data_range(uint64_t offset, uint64_t count) {
    return (pyc_range){.space = PYC_SPACE_DATA, .offset = offset, .count = count};
}

static inline pyc_range pyc_scratch_range(uint64_t offset, uint64_t count) {
    return (pyc_range){.space = PYC_SPACE_SCRATCH, .offset = offset, .count = count};
}

static inline pyc_range pyc_input_range(uint64_t offset, uint64_t count) {
    return (pyc_range){.space = PYC_SPACE_INPUT, .offset = offset, .count = count};
}

/* All of one rank's block, on a side with a block a rank. */
static inline pyc_range pyc_block_of(const pyc_plan *plan, pyc_space space, int32_t rank) {
    const pyc_part *parts = space == PYC_SPACE_INPUT ? plan->input_parts : plan->data_parts;
    uint64_t count = parts ? parts[rank].count : plan->count;
    return (pyc_range){.space = space, .block = rank, .count = count};
}

static inline pyc_range pyc_padding_of(const pyc_local_step *step) {
    pyc_range target = step->target;
    return (pyc_range){target.space, target.block, target.offset + target.count,
                       step->padding_count};
}

/* An empty range has one chunk too, so that the signatures are still compared. */
static inline uint64_t pyc_chunk_total(uint64_t count, uint64_t chunk_count) {
    return count ? pyc_divide_up(count, chunk_count) : 1;
}

/* Chunk `index` of a range cut every `chunk_count` elements; empty past the end. */
static inline pyc_range pyc_chunk(pyc_range whole, uint64_t chunk_count, uint64_t index) {
    uint64_t start = PYC_MIN(index * chunk_count, whole.count);
    whole.offset += start;
    whole.count = PYC_MIN(chunk_count, whole.count - start);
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
