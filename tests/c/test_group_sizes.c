/* Every algorithm moves every element to its place, at the sizes where arrays are cut. Slots,
 * chunks and segments are powers of two, or that shared among the ranks, or that for each rank.
 * Trying all of those keeps the test true when they are tuned. */
#include "job.h"
#include "noise.h"

enum { MAX_SIZE = 5, LARGEST_CUT_COUNT = 128 * 1024, GUARD_COUNT = 32 };
#define GUARD UINT32_C(0xa5a5a5a5)

/* Rank r holds noise times weight(r), so a missing or doubled rank changes the sum. */
static uint32_t weight(int32_t rank) {
    return (uint32_t)noise((uint64_t)rank) | 1;
}

static void check_call(const job_rank *self, pyc_call call, uint64_t count) {
    static uint64_t calls;
    uint64_t seed = ++calls << 32;
    uint32_t result_weight = 0;
    if (call.collective == PYC_COLLECTIVE_BROADCAST) {
        /* Not in turn, which would give each root the same side of every boundary. */
        call.root = (int32_t)(noise(seed) % (uint64_t)self->size);
        result_weight = weight(call.root);
    } else {
        for (int32_t rank = 0; rank < self->size; rank++)
            result_weight += weight(rank);
    }
    NAME_CASE("rank %d of %d: %s by %s, root %d, count %ju", self->rank, self->size,
              pyc_collective_name(call.collective), pyc_algorithm_name(call.algorithm), call.root,
              (uintmax_t)count);

    uint32_t *memory = malloc((count + 2 * GUARD_COUNT) * sizeof *memory);
    CHECK(memory);
    uint32_t *data = memory + GUARD_COUNT, own_weight = weight(self->rank);
    for (size_t i = 0; i < GUARD_COUNT; i++)
        memory[i] = data[count + i] = GUARD;
    for (size_t i = 0; i < count; i++)
        data[i] = (uint32_t)noise(seed + i) * own_weight;
    call.data = data;
    call.count = count;
    CHECK_OK(pyc_group_call(self->group, &call));
    for (size_t i = 0; i < count; i++)
        CHECK_THAT(data[i] == (uint32_t)noise(seed + i) * result_weight, "element %zu is wrong", i);
    for (size_t i = 0; i < GUARD_COUNT; i++)
        CHECK(memory[i] == GUARD && data[count + i] == GUARD);
    free(memory);
}

static void check_round(const job_rank *self, pyc_call call, uint64_t boundary) {
    for (uint64_t count = boundary - 1; count <= boundary + 1; count++)
        check_call(self, call, count);
}

static void check_counts(const job_rank *self, pyc_call call) {
    uint64_t size = (uint64_t)self->size;
    bool size_is_power_of_two = (size & (size - 1)) == 0;
    for (uint64_t count = 0; count <= size + 1; count++)
        check_call(self, call, count);
    for (uint64_t cut = 16; cut <= LARGEST_CUT_COUNT; cut *= 2) {
        check_round(self, call, cut);
        if (!size_is_power_of_two && cut <= LARGEST_CUT_COUNT / 8)
            check_round(self, call, cut / size);
    }
    check_round(self, call, LARGEST_CUT_COUNT / 2 * size);
    /* Enough blocks to reuse every buffer, and an odd last one. */
    check_call(self, call, LARGEST_CUT_COUNT * size + 12345);
}

static void check_algorithms(const job_rank *self) {
    static const pyc_collective collectives[] = {PYC_COLLECTIVE_ALL_REDUCE,
                                                 PYC_COLLECTIVE_BROADCAST};
    for (size_t i = 0; i < LENGTH(collectives); i++) {
        pyc_call call = {.collective = collectives[i], .dtype = PYC_DTYPE_UINT32};
        CHECK(pyc_collective_has_algorithm(call.collective, PYC_ALGORITHM_AUTO));
        CHECK(pyc_collective_has_algorithm(call.collective, PYC_ALGORITHM_RING));
        for (; call.algorithm < PYC_ALGORITHM_COUNT; call.algorithm++) {
            if (pyc_collective_has_algorithm(call.collective, call.algorithm))
                check_counts(self, call);
        }
    }
}

int main(int argument_count, char **arguments) {
    job_options options = {.layout = job_layout_from(argument_count, arguments)};
    for (options.size = 1; options.size <= MAX_SIZE; options.size++)
        job_run(options, check_algorithms);
}
