/* How ranks are grouped into hosts, and which schedule "auto" picks for them. */
#include "checker/checker.h"
#include "coll/network_variable.h"
#include "noise.h"
#include "schedule/shape.h"

enum { MAX_SIZE = 200, SMALL = 16, LARGE = 1 << 24 };

static void check_topology(int32_t size, uint64_t distinct_keys) {
    NAME_CASE("%d ranks, up to %ju hosts", size, (uintmax_t)distinct_keys);
    int32_t keys[MAX_SIZE], *words = malloc(pyc_topology_words(size) * sizeof *words);
    CHECK(words);
    for (int32_t rank = 0; rank < size; rank++)
        words[rank] = keys[rank] = (int32_t)noise(noise((uint64_t)(size + rank)) % distinct_keys);
    pyc_topology topology = pyc_topology_build(size, words);

    int32_t hosts = 0, position = 0, fewest = size;
    for (int32_t lowest = 0; lowest < size; lowest++) {
        int32_t first = 0;
        while (keys[first] != keys[lowest])
            first++;
        if (first != lowest)
            continue;
        CHECK_EQUAL(topology.host_start[hosts], position);
        for (int32_t rank = lowest; rank < size; rank++) {
            if (keys[rank] != keys[lowest])
                continue;
            CHECK_EQUAL(topology.host_of[rank], hosts);
            CHECK_EQUAL(topology.order[position], rank);
            CHECK_EQUAL(topology.position[rank], position++);
        }
        fewest = PYC_MIN(fewest, position - topology.host_start[hosts]);
        hosts++;
    }
    CHECK_EQUAL(topology.host_count, hosts);
    CHECK_EQUAL(topology.host_start[hosts], size);
    CHECK_EQUAL(topology.lanes, fewest);
    free(words);
}

static const pyc_schedule *choice(pyc_call call, host_layout layout, int32_t rank, int32_t size) {
    int32_t *words;
    pyc_topology topology = make_topology(layout, size, &words);
    topology.shares_memory = layout != ONE_HOST; /* or "auto" would not run a schedule */
    pyc_plan plan = pyc_plan_for(&call, rank, size, &topology);
    const pyc_schedule *schedule = pyc_schedule_for(&call, &plan);
    free(words);
    return schedule;
}

#define CALL(kind, type, length)                                                                   \
    {.collective = PYC_COLLECTIVE_##kind, .dtype = PYC_DTYPE_##type, .count = length}

static const struct {
    pyc_call call;
    host_layout layout;
    int32_t size;
    const pyc_schedule *expected;
} CHOICES[] = {
    {CALL(ALL_REDUCE, FLOAT32, SMALL), ONE_HOST, 6, &pyc_all_reduce_recursive_doubling},
    {CALL(ALL_REDUCE, FLOAT32, LARGE), ONE_RANK_A_HOST, 6, &pyc_all_reduce_ring},
    {CALL(ALL_REDUCE, FLOAT32, SMALL), EQUAL_HOSTS, 6, &pyc_all_reduce_hierarchical_doubling},
    {CALL(ALL_REDUCE, FLOAT32, LARGE), ROUND_ROBIN, 9, &pyc_all_reduce_hierarchical_halving},
    {CALL(ALL_REDUCE, FLOAT16, LARGE), EQUAL_HOSTS, 6, &pyc_all_reduce_hierarchical_halving},
    {CALL(ALL_REDUCE, FLOAT16, 1), ONE_RANK_A_HOST, 32, &pyc_all_reduce_hierarchical_halving},
    {CALL(ALL_REDUCE, FLOAT32, 75000), ONE_RANK_A_HOST, 32, &pyc_all_reduce_hierarchical_halving},
    {CALL(BROADCAST, FLOAT32, 2), EQUAL_HOSTS, 4, &pyc_broadcast_tree},
    {CALL(BROADCAST, FLOAT32, LARGE), EQUAL_HOSTS, 64, &pyc_broadcast_hierarchical_chain},
    {CALL(REDUCE, FLOAT32, LARGE), EQUAL_HOSTS, 64, &pyc_reduce_hierarchical_chain},
    {CALL(REDUCE, FLOAT16, SMALL), EQUAL_HOSTS, 64, &pyc_reduce_hierarchical_tree},
    {CALL(ALL_GATHER, FLOAT32, LARGE), EQUAL_HOSTS, 64, &pyc_all_gather_hierarchical},
    {CALL(REDUCE_SCATTER, FLOAT32, LARGE), EQUAL_HOSTS, 64, &pyc_reduce_scatter_hierarchical},
    {CALL(REDUCE_SCATTER, FLOAT32, SMALL), ONE_RANK_A_HOST, 32, &pyc_reduce_scatter_hierarchical},
    {CALL(GATHER, FLOAT32, SMALL), EQUAL_HOSTS, 8, &pyc_gather_direct},
    {CALL(GATHER, FLOAT32, SMALL), EQUAL_HOSTS, 9, &pyc_gather_tree},
    {CALL(SCATTER, FLOAT32, LARGE), EQUAL_HOSTS, 9, &pyc_scatter_tree},
    {CALL(ALL_TO_ALL, FLOAT32, SMALL), EQUAL_HOSTS, 9, &pyc_all_to_all_bruck},
    {CALL(ALL_REDUCE, FLOAT16, LARGE), ONE_HOST, 2, &pyc_all_reduce_ring},
    {CALL(BROADCAST, FLOAT16, SMALL), ONE_HOST, 6, &pyc_broadcast_tree},
    {CALL(BROADCAST, FLOAT16, LARGE), ONE_HOST, 6, &pyc_broadcast_ring},
    {CALL(REDUCE, FLOAT32, SMALL), ONE_HOST, 6, &pyc_reduce_tree},
    {CALL(REDUCE, FLOAT32, LARGE), ONE_HOST, 6, &pyc_reduce_ring},
    {CALL(REDUCE, BFLOAT16, SMALL), ONE_HOST, 3, &pyc_reduce_direct},
    {CALL(ALL_GATHER, FLOAT32, SMALL), ONE_HOST, 6, &pyc_all_gather_bruck},
    {CALL(ALL_GATHER, FLOAT32, LARGE), ONE_HOST, 6, &pyc_all_gather_ring},
    {CALL(REDUCE_SCATTER, FLOAT32, LARGE), ONE_HOST, 6, &pyc_reduce_scatter_ring},
    {CALL(REDUCE_SCATTER, BFLOAT16, LARGE), ONE_HOST, 3, &pyc_reduce_scatter_direct},
};

static void ranks_with_other_arguments_agree(uint64_t count) {
    NAME_CASE("all_gather of %ju", (uintmax_t)count);
    pyc_part even[] = {{.count = count}, {.count = count}, {.count = count}};
    pyc_part uneven[] = {{.count = 0}, {.count = count}, {.count = 1}};
    pyc_call plain = CALL(ALL_GATHER, FLOAT32, count), first = plain, second = plain;
    first.data_parts = even;
    CHECK(choice(first, ONE_HOST, 0, 3) == choice(plain, ONE_HOST, 1, 3));
    first.data_parts = second.data_parts = uneven;
    first.count = 0;
    CHECK(choice(first, ONE_HOST, 0, 3) == choice(second, ONE_HOST, 1, 3));
}

static void uneven_blocks_are_padded_unless_that_costs_more(void) {
    enum { SIZE = 64 };
    pyc_part parts[SIZE] = {{.count = LARGE}};
    pyc_call gather = CALL(ALL_GATHER, FLOAT32, 0), scatter = CALL(REDUCE_SCATTER, FLOAT32, 0);
    gather.data_parts = scatter.input_parts = parts;
    NAME_CASE("%s", "one block, and the rest empty");
    CHECK(!choice(gather, EQUAL_HOSTS, 1, SIZE)->is_hierarchical);
    CHECK(!choice(scatter, EQUAL_HOSTS, 1, SIZE)->is_hierarchical);
    for (uint64_t count = SMALL; count <= LARGE; count *= 32) {
        NAME_CASE("blocks of about %ju", (uintmax_t)count);
        for (int32_t rank = 0; rank < SIZE; rank++)
            parts[rank].count = count - (rank > SIZE / 2);
        CHECK(choice(gather, EQUAL_HOSTS, 1, SIZE) == &pyc_all_gather_hierarchical);
        CHECK(choice(scatter, EQUAL_HOSTS, 1, SIZE) == &pyc_reduce_scatter_hierarchical);
    }
}

static void note_peers(pyc_call call, const pyc_topology *topology, int32_t rank, int32_t size,
                       bool *is_peer) {
    pyc_plan plan = pyc_plan_for(&call, rank, size, topology);
    const pyc_schedule *schedule = pyc_schedule_for(&call, &plan);
    for (; plan.phase < plan.phase_count; plan.phase++) {
        pyc_round round = PYC_IDLE_ROUND;
        for (uint64_t index = 0; schedule->make_round(&plan, index, &round); index++) {
            if (round.send.peer != PYC_NOBODY)
                is_peer[round.send.peer] = true;
            if (round.receive.peer != PYC_NOBODY)
                is_peer[round.receive.peer] = true;
            round = PYC_IDLE_ROUND;
        }
    }
}

/* docs/scale.md states the bound, for all calls together and whichever ranks are their roots. */
static void links_stay_few(host_layout layout, int32_t size) {
    NAME_CASE("%d ranks, host_layout %d", size, layout);
    int32_t *words;
    pyc_topology topology = make_topology(layout, size, &words);
    for (int32_t rank = 0; rank < size; rank += size / 3) {
        bool *is_peer = calloc((size_t)size, sizeof *is_peer);
        CHECK(is_peer);
        pyc_call call = {.dtype = PYC_DTYPE_FLOAT32};
        for (; call.collective < PYC_COLLECTIVE_COUNT; call.collective++) {
            const pyc_shape *shape = pyc_shape_of(call.collective);
            uint64_t most = shape->counts_by_pair ? 1 : 1 << 20;
            for (call.root = 0; call.root < (shape->has_root ? size : 1); call.root++) {
                for (call.count = 1; call.count <= most; call.count *= 1024)
                    note_peers(call, &topology, rank, size, is_peer);
            }
        }
        int32_t peers = 0;
        for (int32_t other = 0; other < size; other++)
            peers += is_peer[other];
        CHECK_THAT(peers <= 4 * pyc_log2_up(size), "rank %d has %d peers", rank, peers);
        free(is_peer);
    }
    free(words);
}

/* The hierarchical allreduce takes each host's leader from the plan's root. */
static void a_stray_root_is_ignored(void) {
    pyc_call call = {.collective = PYC_COLLECTIVE_ALL_REDUCE, .root = 2};
    CHECK_EQUAL(pyc_plan_for(&call, 0, 3, &(pyc_topology){0}).root, 0);
}

static void check_network_texts(void) {
    static const struct {
        const char *text;
        pyc_network expected; /* 0 where it is refused, and 1 where it stays */
    } CASES[] = {
        {"", {1, 1}},
        {"50us,25Gbit/s", {50000, 3125000}},
        {" 2.5 GB/s; 0.1 MS\r\n", {100000, 2500000}},
        {"'100gbps 7\xc2\xb5s'", {7000, 12500000}},
        {"8Gb/s", {1, 1000000}},
        {".5s", {500000000, 1}},
        {"50", {0}},
        {"us", {0}},
        {"0us", {0}},
        {"-1us", {0}},
        {"1us,2us", {0}},
        {"1,5ms", {0}},
        {"1e3us", {0}},
        {"10GB", {0}},
        {"99999999999999999999999us", {0}},
    };
    for (size_t i = 0; i < LENGTH(CASES); i++) {
        NAME_CASE("'%s'", CASES[i].text);
        pyc_network read = {1, 1}, expected = CASES[i].expected;
        CHECK_EQUAL(pyc_network_parse(CASES[i].text, &read),
                    expected.latency_ns ? PYC_OK : PYC_ERROR_VALUE);
        CHECK_EQUAL(read.latency_ns, PYC_MAX(expected.latency_ns, 1));
        CHECK_EQUAL(read.bytes_per_ms, PYC_MAX(expected.bytes_per_ms, 1));
    }
}

int main(void) {
    check_network_texts();
    a_stray_root_is_ignored();
    links_stay_few(EQUAL_HOSTS, 256);
    links_stay_few(EQUAL_HOSTS, 240);
    links_stay_few(ROUND_ROBIN, 252);
    uneven_blocks_are_padded_unless_that_costs_more();
    for (int32_t size = 1; size <= MAX_SIZE; size++) {
        for (uint64_t distinct_keys = 1; distinct_keys < 10000; distinct_keys *= 3)
            check_topology(size, distinct_keys);
    }
    for (size_t i = 0; i < LENGTH(CHOICES); i++) {
        NAME_CASE("choice %zu", i);
        CHECK(choice(CHOICES[i].call, CHOICES[i].layout, 0, CHOICES[i].size) ==
              CHOICES[i].expected);
    }
    for (uint64_t count = 1; count <= LARGE; count *= 2)
        ranks_with_other_arguments_agree(count);
}
