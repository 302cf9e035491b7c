#include "schedule/patterns.h"

/* If one rank led its host for every root, it would get a link from each rank of several hosts. */
static int32_t leader_local_rank(const pyc_plan *plan, int32_t host) {
    const pyc_topology *topology = plan->topology;
    return pyc_local_rank_of(topology, plan->root) % pyc_host_size(topology, host);
}

/* Places count from the root: hosts from its host, and the ranks of a host from their leader. */
static int32_t host_place(const pyc_plan *plan) {
    const pyc_topology *topology = plan->topology;
    return pyc_ring_step(topology->host_of[plan->rank], -topology->host_of[plan->root],
                         topology->host_count);
}

static int32_t local_place(const pyc_plan *plan) {
    int32_t host = plan->topology->host_of[plan->rank];
    return pyc_ring_step(pyc_local_rank_of(plan->topology, plan->rank),
                         -leader_local_rank(plan, host), pyc_host_size(plan->topology, host));
}

static int32_t host_at(const pyc_plan *plan, int32_t place) {
    return pyc_ring_step(plan->topology->host_of[plan->root], place, plan->topology->host_count);
}

static int32_t rank_at(const pyc_plan *plan, int32_t host, int32_t place) {
    int32_t local_rank =
        pyc_ring_step(leader_local_rank(plan, host), place, pyc_host_size(plan->topology, host));
    return pyc_rank_on_host(plan->topology, host, local_rank);
}

pyc_chain_link pyc_chain_link_of(const pyc_plan *plan) {
    const pyc_topology *topology = plan->topology;
    int32_t host = topology->host_of[plan->rank], root_host = topology->host_of[plan->root];
    int32_t place = local_place(plan), far_place = host_place(plan);
    int32_t on_earlier_hosts =
        pyc_ring_step(topology->host_start[host], -topology->host_start[root_host], plan->size);
    pyc_chain_link link = {PYC_NOBODY, PYC_NOBODY, plan->size - 1 - on_earlier_hosts - place};
    if (plan->rank != plan->root)
        link.inward = rank_at(plan, place > 0 ? host : host_at(plan, far_place - 1), place - 1);
    if (place + 1 < pyc_host_size(topology, host))
        link.outward = rank_at(plan, host, place + 1);
    else if (link.ranks_beyond > 0)
        link.outward = rank_at(plan, host_at(plan, far_place + 1), 0);
    return link;
}

pyc_tree_node pyc_tree_node_of(const pyc_plan *plan) {
    const pyc_topology *topology = plan->topology;
    int32_t host = topology->host_of[plan->rank], place = local_place(plan);
    pyc_tree_node node = {.parent = PYC_NOBODY,
                          .near_children =
                              pyc_binomial_children(place, pyc_host_size(topology, host)),
                          .is_leader = place == 0};
    if (!node.is_leader) {
        node.parent = rank_at(plan, host, pyc_binomial_parent(place));
        return node;
    }
    int32_t far_place = host_place(plan);
    node.far_children = pyc_binomial_children(far_place, topology->host_count);
    if (far_place > 0)
        node.parent = rank_at(plan, host_at(plan, pyc_binomial_parent(far_place)), 0);
    return node;
}

pyc_tree_child pyc_tree_child_of(const pyc_plan *plan, pyc_tree_node node, int32_t index) {
    const pyc_topology *topology = plan->topology;
    if (index < node.near_children) {
        int32_t host = topology->host_of[plan->rank], place = local_place(plan) + (1 << index);
        return (pyc_tree_child){rank_at(plan, host, place),
                                pyc_binomial_children(place, pyc_host_size(topology, host)) == 0};
    }
    int32_t place = host_place(plan) + (1 << (index - node.near_children));
    int32_t host = host_at(plan, place);
    return (pyc_tree_child){rank_at(plan, host, 0),
                            pyc_host_size(topology, host) == 1 &&
                                pyc_binomial_children(place, topology->host_count) == 0};
}

static void lift_range(pyc_range lane, pyc_range *range) {
    if (range->space == PYC_SPACE_DATA)
        range->offset += lane.offset;
}

static void lift_transfer(const pyc_plan *plan, int32_t local_rank, pyc_range lane,
                          pyc_transfer *transfer) {
    if (transfer->peer == PYC_NOBODY)
        return;
    transfer->peer = pyc_rank_on_host(plan->topology, transfer->peer, local_rank);
    lift_range(lane, &transfer->range);
}

void pyc_lift_host_round(const pyc_plan *plan, int32_t local_rank, pyc_range lane,
                         pyc_round *round) {
    const pyc_topology *topology = plan->topology;
    pyc_reduce_step *args = &round->reduce;
    if (args->received_count > 0) {
        /* A host's sum is still an untouched input only if the host has one rank. */
        bool own_is_input = pyc_host_size(topology, topology->host_of[plan->rank]) == 1;
        bool operand_is_input = pyc_host_size(topology, round->receive.peer) == 1;
        args->stage.first_is_fresh &= args->own_position == 0 ? own_is_input : operand_is_input;
        args->stage.rest_are_fresh &= args->own_position == 0 ? operand_is_input : own_is_input;
        lift_range(lane, &args->target);
        lift_range(lane, &args->own);
    }
    lift_transfer(plan, local_rank, lane, &round->send);
    lift_transfer(plan, local_rank, lane, &round->receive);
}
