/* The rings, chains and trees that schedules lay over the hosts. In the schedules' headers, P is
 * the number of ranks, H of hosts, L of ranks on the fullest host, and n of elements. */
#ifndef PYC_SCHEDULE_PATTERNS_H
#define PYC_SCHEDULE_PATTERNS_H

#include "schedule/cost.h"

static inline int32_t pyc_host_size(const pyc_topology *topology, int32_t host) {
    return topology->host_start[host + 1] - topology->host_start[host];
}

/* A local rank is a rank's number among the ranks of its host. */
static inline int32_t pyc_local_rank_of(const pyc_topology *topology, int32_t rank) {
    return topology->position[rank] - topology->host_start[topology->host_of[rank]];
}

static inline int32_t pyc_rank_on_host(const pyc_topology *topology, int32_t host,
                                       int32_t local_rank) {
    return topology->order[topology->host_start[host] + local_rank];
}

/* The rank `steps` further on the ring that visits each host once; steps may be negative. */
static inline int32_t pyc_ring_neighbour(const pyc_plan *plan, int64_t steps) {
    const pyc_topology *topology = plan->topology;
    return topology->order[pyc_ring_step(topology->position[plan->rank], steps, plan->size)];
}

/* A chain starts at the root, takes in the rest of its host, and then visits each other host once.
 */
typedef struct {
    int32_t inward, outward; /* PYC_NOBODY at the root, and at the far end */
    int32_t ranks_beyond;
} pyc_chain_link;

pyc_chain_link pyc_chain_link_of(const pyc_plan *plan);

/* The children of a place in a binomial tree are 1, 2, 4, ... further on, below its lowest bit. */
static inline int32_t pyc_binomial_children(int32_t place, int32_t size) {
    int32_t that_fit = pyc_log2_up(size - place);
    return place ? PYC_MIN(__builtin_ctz((unsigned)place), that_fit) : that_fit;
}

static inline int32_t pyc_binomial_parent(int32_t place) {
    return place & (place - 1);
}

/* A binomial tree over one leader a host, and below each leader another over its host. The root
 * leads its own host, and the rank with its local rank each of the others. */
typedef struct {
    int32_t parent; /* or PYC_NOBODY */
    int32_t near_children, far_children;
    bool is_leader;
} pyc_tree_node;

pyc_tree_node pyc_tree_node_of(const pyc_plan *plan);

typedef struct {
    int32_t rank;
    bool is_leaf;
} pyc_tree_child;

/* The children on this host come first; within each kind, the smaller subtrees do. */
pyc_tree_child pyc_tree_child_of(const pyc_plan *plan, pyc_tree_node node, int32_t index);

/* How much of each other rank's input can wait in the scratch space for one reduction of them all.
 */
static inline uint64_t pyc_direct_slice_count(const pyc_plan *plan) {
    return PYC_MIN(plan->chunk_count, plan->scratch_count / (uint64_t)(plan->size - 1));
}

/* Receives the input of `from` into its place, in rank order, for pyc_reduce_in_rank_order. */
static inline pyc_transfer pyc_operand_from(const pyc_plan *plan, int32_t from, uint64_t count) {
    uint64_t operand = (uint64_t)(from - (from > plan->rank));
    return (pyc_transfer){from, pyc_scratch_range(operand * count, count)};
}

static inline pyc_reduce_step pyc_reduce_in_rank_order(const pyc_plan *plan, pyc_range target,
                                                       pyc_range own) {
    return (pyc_reduce_step){.target = target,
                             .own = own,
                             .received_count = plan->size - 1,
                             .own_position = plan->rank,
                             .stage = PYC_WHOLE_REDUCTION};
}

/* The ring allreduce in plain rank order, which needs no topology. */
bool pyc_plain_ring_round(const pyc_plan *plan, uint64_t index, pyc_round *round);
/* The rounds that recursive doubling takes for a chunk. It needs no topology either. */
int32_t pyc_doubling_rounds(int32_t size);

/* Turns a round of an allreduce among the hosts, whose ranks are host numbers and whose array is
 * `lane`, into that of the rank in `local_rank`. Each host has already reduced its own ranks'
 * inputs. */
void pyc_lift_host_round(const pyc_plan *plan, int32_t local_rank, pyc_range lane,
                         pyc_round *round);

/* The plan of that allreduce. */
static inline pyc_plan pyc_plan_among_hosts(const pyc_plan *plan, pyc_range lane) {
    return (pyc_plan){.rank = plan->topology->host_of[plan->rank],
                      .size = plan->topology->host_count,
                      .count = lane.count,
                      .chunk_count = plan->chunk_count,
                      .scratch_count = plan->scratch_count};
}

#endif
