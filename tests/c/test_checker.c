/* The checker finds bugs that are planted in sound schedules, and names each for what it is. */
#include "checker/checker.h"

#include <string.h>

enum { SIZE = 8, COUNT = 43 };

static void swap_operands_on_one_rank(const pyc_plan *plan, pyc_round *round) {
    if (plan->rank == SIZE - 1)
        round->reduce.own_position = 0;
}

static void put_own_input_first(const pyc_plan *plan, pyc_round *round) {
    (void)plan;
    round->reduce.own_position = 0;
}

static void reduce_the_first_chunk_again(const pyc_plan *plan, pyc_round *round) {
    if (plan->rank == 3)
        round->reduce.own.offset = 0;
}

static void call_everything_fresh(const pyc_plan *plan, pyc_round *round) {
    (void)plan;
    round->reduce.stage.first_is_fresh = true;
}

static void call_nothing_final(const pyc_plan *plan, pyc_round *round) {
    (void)plan;
    round->reduce.stage.is_final = false;
}

static void sum_into_own_array(const pyc_plan *plan, pyc_round *round) {
    (void)plan;
    round->reduce.target = round->reduce.own;
}

static void use_one_scratch_place(const pyc_plan *plan, pyc_round *round) {
    (void)plan;
    round->receive.range.offset = round->reduce.received_offset = 0;
    if (round->reduce.target.space == PYC_SPACE_SCRATCH)
        round->reduce.target.offset = 0;
    if (round->send.range.space == PYC_SPACE_SCRATCH)
        round->send.range.offset = 0;
}

static void overrun_the_scratch_space(const pyc_plan *plan, pyc_round *round) {
    round->receive.range.offset += plan->scratch_count - 1;
}

static void overrun_the_array(const pyc_plan *plan, pyc_round *round) {
    (void)plan;
    round->send.range.offset++;
}

static void send_one_too_few(const pyc_plan *plan, pyc_round *round) {
    if (plan->rank == 2)
        round->send.range.count--;
}

static void forget_the_copy(const pyc_plan *plan, pyc_round *round) {
    (void)plan;
    round->copy = (pyc_copy_step){0};
}

static void skip_the_last_signal(const pyc_plan *plan, pyc_round *round) {
    if (round->send.peer == (plan->rank + SIZE / 2) % SIZE)
        *round = PYC_IDLE_ROUND;
}

static void receive_into_the_first_buffer(const pyc_plan *plan, pyc_round *round) {
    (void)plan;
    round->receive.range.offset = 0;
}

static void keep_sums_as_results(const pyc_plan *plan, pyc_round *round) {
    (void)plan;
    round->reduce.target.space = PYC_SPACE_RESULTS;
}

static void receive_into_the_first_slots(const pyc_plan *plan, pyc_round *round) {
    if (plan->rank == plan->root && round->receive.range.space == PYC_SPACE_SCRATCH)
        round->receive.range.offset = plan->slot_count;
}

typedef struct {
    pyc_collective collective;
    const pyc_schedule *sound;
    void (*spoil)(const pyc_plan *plan, pyc_round *round);
    const char *words;
} planted_bug;

static const planted_bug BUGS[] = {
    {PYC_COLLECTIVE_ALL_REDUCE, &pyc_all_reduce_recursive_doubling, swap_operands_on_one_rank,
     "different orders"},
    {PYC_COLLECTIVE_ALL_REDUCE, &pyc_all_reduce_direct, put_own_input_first, "rank order"},
    {PYC_COLLECTIVE_ALL_REDUCE, &pyc_all_reduce_ring, call_everything_fresh, "fresh flag"},
    {PYC_COLLECTIVE_ALL_REDUCE, &pyc_all_reduce_ring, call_nothing_final, "final flag"},
    {PYC_COLLECTIVE_REDUCE, &pyc_reduce_ring, reduce_the_first_chunk_again, "every input once"},
    {PYC_COLLECTIVE_REDUCE, &pyc_reduce_tree, sum_into_own_array, "may only read"},
    {PYC_COLLECTIVE_REDUCE, &pyc_reduce_tree, overrun_the_scratch_space, "outside the scratch"},
    {PYC_COLLECTIVE_REDUCE_SCATTER, &pyc_reduce_scatter_ring, use_one_scratch_place, "races"},
    {PYC_COLLECTIVE_BROADCAST, &pyc_broadcast_tree, overrun_the_array, "out of bounds"},
    {PYC_COLLECTIVE_GATHER, &pyc_gather_direct, send_one_too_few, "frame's two lengths"},
    {PYC_COLLECTIVE_ALL_TO_ALL, &pyc_all_to_all_direct, forget_the_copy, "not in its place"},
    {PYC_COLLECTIVE_ALL_GATHER, &pyc_all_gather_bruck, forget_the_copy, "never written"},
    {PYC_COLLECTIVE_BARRIER, &pyc_barrier_dissemination, skip_the_last_signal, "never hears"},
    {PYC_COLLECTIVE_BROADCAST, &pyc_broadcast_hierarchical_chain, receive_into_the_first_buffer,
     "races with another on the segment"},
    {PYC_COLLECTIVE_ALL_REDUCE, &pyc_all_reduce_hierarchical_halving, keep_sums_as_results,
     "rounded before the end"},
    {PYC_COLLECTIVE_GATHER, &pyc_gather_tree, receive_into_the_first_slots,
     "that of another block"},
};

static const planted_bug *planted;

static bool make_spoiled_round(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    if (!planted->sound->make_round(plan, index, round))
        return false;
    planted->spoil(plan, round);
    return true;
}

/* This works wherever a link buffers a frame. */
static bool send_before_receiving(const pyc_plan *plan, uint64_t index, pyc_round *round) {
    if (!pyc_all_to_all_direct.make_round(plan, index / 2, round))
        return false;
    (index % 2 ? &round->send : &round->receive)->peer = PYC_NOBODY;
    return true;
}

static void check_fault_says(const char *fault, const char *words) {
    CHECK_THAT(fault && strstr(fault, words), "expected '%s', found: %s", words,
               fault ? fault : "nothing");
}

static void planted_bugs_are_found(trial setup) {
    for (planted = BUGS; planted < BUGS + LENGTH(BUGS); planted++) {
        NAME_CASE("bug %td", planted - BUGS);
        cost measured;
        setup.collective = planted->collective;
        setup.schedule = planted->sound;
        setup.needs_rank_order = planted->sound == &pyc_all_reduce_direct;
        CHECK(!find_fault(&setup, &measured));
        pyc_schedule spoiled = *planted->sound;
        spoiled.make_round = make_spoiled_round;
        setup.schedule = &spoiled;
        check_fault_says(find_fault(&setup, &measured), planted->words);
    }
}

static void reliance_on_buffering_is_found(trial setup) {
    cost measured;
    setup.collective = PYC_COLLECTIVE_ALL_TO_ALL;
    setup.schedule = &(pyc_schedule){.make_round = send_before_receiving};
    check_fault_says(find_fault(&setup, &measured), "deadlock");
}

static void claim_is_refuted(trial setup, const pyc_schedule *run, const pyc_schedule *claimant,
                             const char *words) {
    cost measured;
    setup.schedule = run;
    CHECK(!find_fault(&setup, &measured));
    setup.schedule = claimant;
    check_fault_says(find_false_claim(&setup, &measured), words);
}

int main(void) {
    int32_t *words;
    pyc_topology topology = make_topology(ROUND_ROBIN, SIZE, &words);
    trial setup = {.topology = &topology, .size = SIZE, .count = COUNT};
    planted_bugs_are_found(setup);
    NAME_CASE("whole schedules");
    reliance_on_buffering_is_found(setup);
    claim_is_refuted(setup, &pyc_all_reduce_direct, &pyc_all_reduce_ring, "each host once");
    setup.collective = PYC_COLLECTIVE_BROADCAST;
    claim_is_refuted(setup, &pyc_broadcast_ring, &pyc_broadcast_tree, "more rounds");
    free(words);
}
