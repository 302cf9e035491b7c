/* Binomial-tree gather and scatter, on slots. The ranks are in the ring's order from the root on,
 * so a subtree's slots lie side by side, and the lowest levels stay within a host.
 *
 * Cost: ceil(log2 P) rounds, in which the root moves P-1 slots; then one more at the root for each
 * block that is too long for its slot. */
#include "schedule/slots.h"

enum { PACK, PASS_ON, UNPACK, LONG_BLOCKS, PHASES };

static void prepare(pyc_plan *plan) {
    plan->phase_count = PHASES;
}

typedef struct {
    int32_t place, children, edges;
} tree_node;

static tree_node node_of(const pyc_plan *plan) {
    const int32_t *position = plan->topology->position;
    int32_t place = pyc_ring_step(position[plan->rank], -position[plan->root], plan->size);
    int32_t children = pyc_binomial_children(place, plan->size);
    return (tree_node){place, children, children + (place > 0)};
}

/* The edges go to the children, the nearest first, and then to the parent. Slot k is that of the
 * rank k further on. */
static pyc_transfer edge_of(const pyc_plan *plan, tree_node node, int32_t edge) {
    int32_t beyond = plan->size - node.place;
    if (edge < node.children) {
        int32_t distance = 1 << edge;
        return (pyc_transfer){pyc_ring_neighbour(plan, distance),
                              pyc_slots(plan, distance, PYC_MIN(distance, beyond - distance))};
    }
    int32_t distance = node.place - pyc_binomial_parent(node.place);
    return (pyc_transfer){pyc_ring_neighbour(plan, -distance),
                          pyc_slots(plan, 0, PYC_MIN(distance, beyond))};
}

/* ---- Gather ---- */

static bool make_gather_step(const pyc_plan *plan, uint64_t index, pyc_local_step *step) {
    if (plan->rank != plan->root) {
        *step = pyc_pack_step(plan, pyc_input_range(0, plan->count), 0);
        return plan->phase == PACK && index == 0;
    }
    int32_t slot = (int32_t)index + 1, from = pyc_ring_neighbour(plan, slot);
    *step = pyc_unpack_step(plan, slot, from, pyc_block_of(plan, PYC_SPACE_DATA, from));
    return plan->phase == UNPACK && slot < plan->size;
}

static bool make_gather_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    if (plan->phase == LONG_BLOCKS)
        return pyc_long_blocks_round(&pyc_gather_direct, plan, index, round);
    tree_node node = node_of(plan);
    if (plan->phase != PASS_ON || index >= (uint64_t)node.edges)
        return false;
    int32_t edge = (int32_t)index;
    *(edge < node.children ? &round->receive : &round->send) = edge_of(plan, node, edge);
    return true;
}

const pyc_schedule pyc_gather_tree = {
    .make_round = make_gather_round, .prepare = prepare, .make_step = make_gather_step};

/* ---- Scatter ---- */

static bool make_scatter_step(const pyc_plan *plan, uint64_t index, pyc_local_step *step) {
    if (plan->rank != plan->root) {
        *step = pyc_unpack_step(plan, 0, plan->root, pyc_data_range(0, plan->count));
        return plan->phase == UNPACK && index == 0;
    }
    int32_t slot = (int32_t)index + 1;
    *step = pyc_pack_step(plan, pyc_block_of(plan, PYC_SPACE_INPUT, pyc_ring_neighbour(plan, slot)),
                          slot);
    return plan->phase == PACK && slot < plan->size;
}

static bool make_scatter_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    if (plan->phase == LONG_BLOCKS)
        return pyc_long_blocks_round(&pyc_scatter_direct, plan, index, round);
    tree_node node = node_of(plan);
    if (plan->phase != PASS_ON || index >= (uint64_t)node.edges)
        return false;
    int32_t edge = node.edges - 1 - (int32_t)index;
    *(edge < node.children ? &round->send : &round->receive) = edge_of(plan, node, edge);
    return true;
}

const pyc_schedule pyc_scatter_tree = {
    .make_round = make_scatter_round, .prepare = prepare, .make_step = make_scatter_step};
