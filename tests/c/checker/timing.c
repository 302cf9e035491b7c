/* How long a schedule takes at the cost model's rates, found by running its rounds and not from
 * what it states. So it can judge the choice that those statements lead to. */
#include "model.h"

struct timing {
    uint64_t limit_ns, longest_ns;
    uint64_t *sending_ns, *receiving_ns; /* by host */
};

static uint64_t note(model *group, uint64_t ns) {
    struct timing *timing = group->timing;
    timing->longest_ns = PYC_MAX(timing->longest_ns, ns);
    require(group, ns <= timing->limit_ns, "the limit has passed");
    return ns;
}

static uint64_t ns_for(const model *group, const model_rank *rank, pyc_range range,
                       uint64_t bytes_per_ms) {
    bool is_wide = rank->plan.has_wide_sums && group->setup->schedule->is_hierarchical &&
                   range.space == PYC_SPACE_SUMS;
    return range.count * (is_wide ? sizeof(float) : rank->plan.element_bytes) * 1000000 /
           bytes_per_ms;
}

uint64_t time_frame(model *group, const model_rank *sender, const model_rank *receiver,
                    uint64_t start_ns) {
    const pyc_topology *topology = group->setup->topology;
    int32_t from = topology->host_of[sender->plan.rank],
            to = topology->host_of[receiver->plan.rank];
    pyc_range range = sender->round.send.range;
    if (from == to)
        return note(group, start_ns + PYC_MEMORY_LATENCY_NS +
                               2 * ns_for(group, sender, range, PYC_MEMORY_BYTES_PER_MS));
    uint64_t ns = ns_for(group, sender, range, topology->network.bytes_per_ms);
    note(group, group->timing->sending_ns[from] += ns);
    note(group, group->timing->receiving_ns[to] += ns);
    return note(group, start_ns + topology->network.latency_ns + ns);
}

void time_reduction(model *group, model_rank *rank) {
    const pyc_reduce_step *step = &rank->round.reduce;
    rank->busy_until +=
        (uint64_t)step->received_count * ns_for(group, rank, step->own, PYC_MEMORY_BYTES_PER_MS);
    note(group, rank->busy_until);
}

void time_local_step(model *group, model_rank *rank, const pyc_local_step *step) {
    uint64_t sources = step->kind == PYC_STEP_REDUCE ? (uint64_t)rank->plan.striping.local_size : 1;
    note(group,
         rank->steps_until += sources * ns_for(group, rank, step->source, PYC_MEMORY_BYTES_PER_MS));
}

static void run_until_limit(model *group) {
    if (setjmp(group->at_fault) == 0)
        run_all_rounds(group);
}

uint64_t time_schedule(const trial *setup, pyc_dtype dtype, uint64_t limit_ns) {
    uint64_t size = (uint64_t)setup->size, *link_ns = allocate_zeroed(2 * size, sizeof *link_ns);
    struct timing timing = {limit_ns, 0, link_ns, link_ns + size};
    model group = {.setup = setup,
                   .measured = &(cost){0},
                   .timing = &timing,
                   .ranks = allocate_zeroed(size, sizeof *group.ranks),
                   .queue = allocate_zeroed(size, sizeof *group.queue)};
    pyc_call call = {.collective = setup->collective,
                     .dtype = dtype,
                     .root = setup->root,
                     .count = setup->count};
    for (int32_t rank = 0; rank < setup->size; rank++) {
        group.ranks[rank].plan = pyc_plan_for(&call, rank, setup->size, setup->topology);
        pyc_schedule_prepare(setup->schedule, &group.ranks[rank].plan);
    }
    run_until_limit(&group);
    CHECK_THAT(!group.fault || timing.longest_ns > limit_ns, "%s", group.fault);
    free(group.queue);
    free(group.ranks);
    free(link_ns);
    return timing.longest_ns;
}
