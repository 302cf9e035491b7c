/* What each collective reads and writes; the table at pyc_call, for code. */
#ifndef PYC_SCHEDULE_SHAPE_H
#define PYC_SCHEDULE_SHAPE_H

#include "include/pyc10d.h"

typedef enum { PYC_NO_BLOCK, PYC_ONE_BLOCK, PYC_ALL_BLOCKS, PYC_ALL_BLOCKS_AT_ROOT } pyc_side;

typedef struct {
    pyc_side input, data;
    bool reduces, has_root;
    bool counts_by_pair; /* only the two ends of a transfer know its length */
} pyc_shape;

static inline const pyc_shape *pyc_shape_of(pyc_collective collective) {
    static const pyc_shape shapes[PYC_COLLECTIVE_COUNT] = {
        [PYC_COLLECTIVE_ALL_REDUCE] = {.data = PYC_ONE_BLOCK, .reduces = true},
        [PYC_COLLECTIVE_BROADCAST] = {.data = PYC_ONE_BLOCK, .has_root = true},
        [PYC_COLLECTIVE_REDUCE] = {.data = PYC_ONE_BLOCK, .reduces = true, .has_root = true},
        [PYC_COLLECTIVE_ALL_GATHER] = {.input = PYC_ONE_BLOCK, .data = PYC_ALL_BLOCKS},
        [PYC_COLLECTIVE_GATHER] = {.input = PYC_ONE_BLOCK,
                                   .data = PYC_ALL_BLOCKS_AT_ROOT,
                                   .has_root = true,
                                   .counts_by_pair = true},
        [PYC_COLLECTIVE_SCATTER] = {.input = PYC_ALL_BLOCKS_AT_ROOT,
                                    .data = PYC_ONE_BLOCK,
                                    .has_root = true,
                                    .counts_by_pair = true},
        [PYC_COLLECTIVE_REDUCE_SCATTER] = {.input = PYC_ALL_BLOCKS,
                                           .data = PYC_ONE_BLOCK,
                                           .reduces = true},
        [PYC_COLLECTIVE_ALL_TO_ALL] = {.input = PYC_ALL_BLOCKS,
                                       .data = PYC_ALL_BLOCKS,
                                       .counts_by_pair = true},
        [PYC_COLLECTIVE_SCAN] = {.input = PYC_ONE_BLOCK, .data = PYC_ONE_BLOCK, .reduces = true},
        [PYC_COLLECTIVE_EXSCAN] = {.input = PYC_ONE_BLOCK, .data = PYC_ONE_BLOCK, .reduces = true},
    };
    return &shapes[collective];
}

static inline bool pyc_is_scan(pyc_collective collective) {
    return collective == PYC_COLLECTIVE_SCAN || collective == PYC_COLLECTIVE_EXSCAN;
}

static inline bool pyc_only_receives(const pyc_call *call, int32_t rank) {
    bool spreads =
        call->collective == PYC_COLLECTIVE_BROADCAST || call->collective == PYC_COLLECTIVE_SCATTER;
    return pyc_shape_of(call->collective)->has_root && spreads != (call->root == rank);
}

#endif
