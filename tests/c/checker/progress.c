/* Moves the ranks through their rounds. A frame moves only while both of its ends are in the round
 * that names it. Each step waits for one particular peer, so the order in which the ranks get their
 * turns cannot change the outcome, and one order stands for all. */
#include "model.h"

/* The witnesses are all ranks, or 64 spread evenly. The first is the root. */
static uint64_t witness_bit(const trial *setup, int32_t rank) {
    int32_t spacing = (setup->size + 63) / 64;
    int32_t from_root = (rank - setup->root + setup->size) % setup->size;
    return from_root % spacing == 0 ? UINT64_C(1) << from_root / spacing : 0;
}

static void enqueue_if_done(model *group, model_rank *rank) {
    if (rank->is_sending || rank->is_receiving || rank->is_queued)
        return;
    rank->is_queued = true;
    group->queue[group->queued++] = rank->plan.rank;
}

static void record_frame(model *group, model_rank *sender, model_rank *receiver, uint64_t count) {
    cost *measured = group->measured;
    const int32_t *host_of = group->setup->topology->host_of;
    uint64_t start = PYC_MAX(sender->opened_at, receiver->opened_at);
    uint64_t end = group->timing ? time_frame(group, sender, receiver, start) : start + 1;
    sender->busy_until = PYC_MAX(sender->busy_until, end);
    receiver->busy_until = PYC_MAX(receiver->busy_until, end);
    measured->serial_rounds = PYC_MAX(measured->serial_rounds, end);
    measured->frames++;
    measured->sent += count;
    sender->sent += count;
    measured->most_sent_by_a_rank = PYC_MAX(measured->most_sent_by_a_rank, sender->sent);
    if (sender->last_target != PYC_NOBODY && sender->last_target != receiver->plan.rank)
        measured->some_rank_has_several_targets = true;
    sender->last_target = receiver->plan.rank;
    if (host_of[sender->plan.rank] != host_of[receiver->plan.rank]) {
        measured->sent_between_hosts += count;
        measured->ranks_sending_between_hosts += !sender->has_sent_between_hosts;
        sender->has_sent_between_hosts = true;
    }
}

static bool is_sum(pyc_range range, const model *group) {
    return group->setup->schedule->is_hierarchical && range.space != PYC_SPACE_RESULTS;
}

static void try_transfer(model *group, model_rank *sender, model_rank *receiver) {
    if (!sender->is_sending || sender->round.send.peer != receiver->plan.rank ||
        !receiver->is_receiving || receiver->round.receive.peer != sender->plan.rank)
        return;
    uint64_t count = sender->round.send.range.count;
    require(group, count == receiver->round.receive.range.count, "a frame's two lengths differ");
    require(group,
            is_sum(sender->round.send.range, group) == is_sum(receiver->round.receive.range, group),
            "a frame's two widths differ");
    if (!group->timing)
        move_elements(group, receiver->arriving, sender->leaving);
    receiver->heard |= sender->heard_at_opening;
    record_frame(group, sender, receiver, count);
    sender->is_sending = receiver->is_receiving = false;
    enqueue_if_done(group, sender);
    enqueue_if_done(group, receiver);
}

static void enter_phase(model *group, model_rank *rank) {
    const pyc_schedule *schedule = group->setup->schedule;
    rank->is_in_phase = rank->is_stepping = true;
    rank->next_round = 0;
    rank->steps_until = rank->busy_until;
    pyc_local_step step;
    uint64_t steps = 0;
    for (; schedule->make_step && schedule->make_step(&rank->plan, steps, &step); steps++)
        (group->timing ? time_local_step : run_local_step)(group, rank, &step);
    rank->is_stepping = false;
    pyc_round round = PYC_IDLE_ROUND;
    require(group,
            !steps || schedule->is_hierarchical || !schedule->make_round(&rank->plan, 0, &round),
            "local steps may race with the rounds of their phase");
    enqueue_if_done(group, rank);
}

/* The last of a host's ranks to arrive lets all of them in. */
static void arrive(model *group, model_rank *rank) {
    if (!group->setup->schedule->is_hierarchical || rank->plan.phase == 0) {
        enter_phase(group, rank);
        return;
    }
    int32_t size = rank->plan.striping.local_size;
    model_rank *first = local_rank_of(group, rank, 0);
    if (++first->arrivals < size)
        return;
    first->arrivals = 0;
    uint64_t heard = 0, latest = 0;
    for (int32_t i = 0; i < size; i++) {
        const model_rank *each = local_rank_of(group, rank, i);
        require(group, each->plan.phase_count == rank->plan.phase_count,
                "the ranks of a host have different phases");
        heard |= each->heard;
        latest = PYC_MAX(latest, each->busy_until);
    }
    for (int32_t i = 0; i < size; i++) {
        model_rank *each = local_rank_of(group, rank, i);
        each->heard = heard;
        each->busy_until = latest + (group->timing && size > 1 ? PYC_MEMORY_LATENCY_NS : 0);
        enter_phase(group, each);
    }
}

static void open_next_round(model *group, model_rank *rank) {
    rank->round = PYC_IDLE_ROUND;
    if (!rank->is_in_phase) {
        arrive(group, rank);
        return;
    }
    if (!group->setup->schedule->make_round(&rank->plan, rank->next_round++, &rank->round)) {
        rank->round = PYC_IDLE_ROUND;
        rank->is_in_phase = false;
        rank->busy_until = PYC_MAX(rank->busy_until, rank->steps_until);
        rank->has_ended = ++rank->plan.phase == rank->plan.phase_count;
        if (!rank->has_ended)
            arrive(group, rank);
        return;
    }
    rank->rounds++;
    group->measured->rounds = PYC_MAX(group->measured->rounds, rank->rounds);
    rank->opened_at = rank->busy_until;
    rank->heard_at_opening = rank->heard;
    if (!group->timing)
        begin_steps(group, rank);

    rank->is_sending = rank->round.send.peer != PYC_NOBODY;
    rank->is_receiving = rank->round.receive.peer != PYC_NOBODY;
    if (rank->is_sending)
        try_transfer(group, rank, &group->ranks[rank->round.send.peer]);
    if (rank->is_receiving)
        try_transfer(group, &group->ranks[rank->round.receive.peer], rank);
    enqueue_if_done(group, rank);
}

void run_all_rounds(model *group) {
    const trial *setup = group->setup;
    for (int32_t number = 0; number < setup->size; number++) {
        group->ranks[number].heard = witness_bit(setup, number);
        group->ranks[number].last_target = PYC_NOBODY;
        enqueue_if_done(group, &group->ranks[number]);
    }
    while (group->queued > 0) {
        model_rank *rank = &group->ranks[group->queue[--group->queued]];
        rank->is_queued = false;
        (group->timing ? time_reduction : run_reduction)(group, rank);
        open_next_round(group, rank);
    }
    for (int32_t number = 0; number < setup->size; number++)
        require(group, group->ranks[number].has_ended, "the ranks deadlock");
}

/* Otherwise a call that differs could go unnoticed where there are no elements to miss. */
static void check_signatures_spread(model *group) {
    const trial *setup = group->setup;
    uint64_t everyone = 0;
    for (int32_t rank = 0; rank < setup->size; rank++)
        everyone |= witness_bit(setup, rank);
    bool flows_from_root = setup->collective == PYC_COLLECTIVE_BROADCAST ||
                           setup->collective == PYC_COLLECTIVE_SCATTER;
    bool flows_to_root = pyc_shape_of(setup->collective)->has_root && !flows_from_root;
    uint64_t needed = flows_from_root ? witness_bit(setup, setup->root) : everyone;
    for (int32_t rank = 0; rank < setup->size; rank++) {
        if (!flows_to_root || rank == setup->root)
            require(group, (group->ranks[rank].heard & needed) == needed,
                    "a rank never hears from one that its result depends on");
    }
}

static void run_until_fault(model *group) {
    if (setjmp(group->at_fault) != 0)
        return;
    run_all_rounds(group);
    check_results(group);
    check_signatures_spread(group);
}

const char *find_fault(const trial *setup, cost *measured) {
    *measured = (cost){0};
    model group = {.setup = setup,
                   .measured = measured,
                   .queue = allocate_zeroed((uint64_t)setup->size, sizeof *group.queue)};
    create_ranks(&group);
    run_until_fault(&group);
    free_ranks(&group);
    free(group.queue);
    return group.fault;
}
