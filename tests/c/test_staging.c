/* Long jobs on one segment, in one thread, in which a rank runs as far ahead of the others as it
 * may. A rank that stages where another has yet to read then spoils a result. */
#include "base/memory.h"
#include "check.h"
#include "intranode/call.h"
#include "noise.h"
#include "schedule/shape.h"

enum { MOST_RANKS = 5, MOST_COUNT = 20000, CALLS = 3000 };

typedef struct {
    pyc_segment segment;
    const void *sources[MOST_RANKS];
    void *targets[MOST_RANKS];
    int calls_done;
    bool is_in_call, is_blocked;
    pyc_call call;
    pyc_signature signature;
    pyc_intranode_call host;
    size_t count; /* of the longest block */
    pyc_part input_parts[MOST_RANKS], data_parts[MOST_RANKS];
    uint32_t input[MOST_RANKS * MOST_COUNT], data[MOST_RANKS * MOST_COUNT];
} member;

static member members[MOST_RANKS];

static uint32_t element(int call, int32_t rank, size_t index) {
    return (uint32_t)(call * 1000003u + rank * 100003u + index * 7);
}

/* In an uneven call, a block is shorter if it is the last rank's own or, in half of them, by
 * chance. */
static size_t count_of(const member *self, int32_t giver, int32_t taker) {
    const pyc_call *call = &self->call;
    int32_t last = self->segment.size - 1;
    uint64_t choice = noise(self->calls_done + 2 * CALLS);
    if (call->collective == PYC_COLLECTIVE_ALL_GATHER)
        taker = giver;
    else if (call->collective == PYC_COLLECTIVE_REDUCE_SCATTER)
        giver = taker;
    else if (call->collective != PYC_COLLECTIVE_ALL_TO_ALL)
        return call->count;
    if (choice % 4 == 0) /* the others stage before they learn of it */
        return call->count - (giver == last && taker == last);
    return choice % 4 == 1 ? noise(choice + giver * MOST_RANKS + taker) % (call->count + 1)
                           : call->count;
}

static void begin(member *self, size_t most_count) {
    static const pyc_collective COLLECTIVES[] = {
        PYC_COLLECTIVE_ALL_REDUCE,     PYC_COLLECTIVE_BROADCAST,  PYC_COLLECTIVE_BROADCAST,
        PYC_COLLECTIVE_REDUCE_SCATTER, PYC_COLLECTIVE_ALL_GATHER, PYC_COLLECTIVE_ALL_TO_ALL,
        PYC_COLLECTIVE_REDUCE,         PYC_COLLECTIVE_GATHER,     PYC_COLLECTIVE_SCATTER};
    int number = self->calls_done;
    int32_t rank = self->segment.rank, size = self->segment.size;
    pyc_call *call = &self->call;
    *call = (pyc_call){.collective = COLLECTIVES[noise(number) % LENGTH(COLLECTIVES)],
                       .dtype = PYC_DTYPE_UINT32,
                       .op = PYC_OP_SUM,
                       .count = 1 + noise(number + CALLS) % (noise(~number) % 4 ? most_count : 16),
                       .input = self->input,
                       .data = self->data};
    const pyc_shape *shape = pyc_shape_of(call->collective);
    if (shape->has_root)
        call->root = (int32_t)(noise(number + 3 * CALLS) % (uint64_t)size);
    for (size_t i = 0; i < call->count * (size_t)size; i++)
        self->input[i] = self->data[i] = element(number, rank, i);
    for (int32_t i = 0; i < size; i++) {
        self->input_parts[i] = (pyc_part){self->input + i * call->count, count_of(self, rank, i)};
        self->data_parts[i] = (pyc_part){self->data + i * call->count, count_of(self, i, rank)};
    }
    if (shape->input >= PYC_ALL_BLOCKS && !shape->has_root)
        call->input_parts = self->input_parts;
    if (shape->data >= PYC_ALL_BLOCKS && !shape->has_root)
        call->data_parts = self->data_parts;
    self->count = call->count;
    self->signature = (pyc_signature){.sequence = (uint64_t)number,
                                      .count = call->count,
                                      .root = call->root,
                                      .collective = (uint8_t)call->collective};
    if (call->collective != PYC_COLLECTIVE_ALL_TO_ALL)
        call->count = count_of(self, rank, rank);
    pyc_intranode_begin(&self->host, &self->segment, call, &self->signature);
}

static uint32_t sum_of_elements(const member *self, size_t index) {
    uint32_t sum = 0;
    for (int32_t rank = 0; rank < self->segment.size; rank++)
        sum += element(self->calls_done, rank, index);
    return sum;
}

static uint32_t expected(const member *self, int32_t block, size_t i) {
    const pyc_call *call = &self->call;
    int number = self->calls_done;
    int32_t rank = self->segment.rank;
    size_t own = (size_t)rank * self->count;
    uint32_t untouched = element(number, rank, block * self->count + i);
    if (i >= count_of(self, block, rank) ||
        (block && pyc_shape_of(call->collective)->data < PYC_ALL_BLOCKS))
        return untouched;
    switch (call->collective) {
    case PYC_COLLECTIVE_ALL_REDUCE:
        return sum_of_elements(self, i);
    case PYC_COLLECTIVE_REDUCE:
        return rank == call->root ? sum_of_elements(self, i) : untouched;
    case PYC_COLLECTIVE_REDUCE_SCATTER:
        return sum_of_elements(self, own + i);
    case PYC_COLLECTIVE_BROADCAST:
        return element(number, call->root, i);
    case PYC_COLLECTIVE_SCATTER:
        return element(number, call->root, own + i);
    case PYC_COLLECTIVE_GATHER:
        return rank == call->root ? element(number, block, i) : untouched;
    case PYC_COLLECTIVE_ALL_GATHER:
        return element(number, block, i);
    default:
        return element(number, block, own + i);
    }
}

static void check_result(member *self) {
    NAME_CASE("rank %d of %d, call %d", self->segment.rank, self->segment.size, self->calls_done);
    self->call.count = self->count;
    for (int32_t block = 0; block < self->segment.size; block++) {
        for (size_t i = 0; i < self->count; i++)
            CHECK_EQUAL(self->data[block * self->count + i], expected(self, block, i));
    }
}

/* Returns whether the rank got any further. */
static bool step(member *self, size_t most_count) {
    if (self->calls_done == CALLS)
        return false;
    if (!self->is_in_call) {
        begin(self, most_count);
        return self->is_in_call = true;
    }
    /* As in a real wait, it sleeps on one flag. */
    if (self->is_blocked && *self->host.awaited_flag < self->host.awaited_value)
        return false;
    pyc_progress progress = pyc_intranode_advance(&self->host);
    self->is_blocked = progress == PYC_BLOCKED;
    CHECK(progress != PYC_DISAGREED);
    if (progress == PYC_DONE) {
        check_result(self);
        self->is_in_call = false;
        self->calls_done++;
    }
    return true;
}

static void run_job(int32_t size, size_t buffer_bytes, size_t most_count) {
    pyc_segment layout = pyc_segment_layout(0, size);
    layout.memory = pyc_private_memory_map(pyc_segment_bytes(&layout));
    CHECK(layout.memory);
    layout.payload_bytes = PYC_CACHE_LINE_BYTES;
    layout.buffer_bytes = buffer_bytes;
    layout.direct_min_bytes = most_count * 2;

    for (int32_t rank = 0; rank < size; rank++) {
        member *self = &members[rank];
        self->segment = layout;
        self->segment.rank = rank;
        self->segment.sources = self->sources;
        self->segment.targets = self->targets;
        self->calls_done = 0;
        pyc_intranode_introduce(&self->segment);
    }
    /* The others take a step only when the leader is blocked, or now and then. */
    for (uint64_t turn = 0;; turn++) {
        int32_t leader = (int32_t)(noise(turn / 50) % (uint64_t)size);
        /* From then on reads fail, which each taker finds out in the middle of a call. */

        if (members[leader].calls_done > CALLS / 2 + 100 * leader)
            pyc_region_of(&layout, leader)->pid = 0;
        bool has_moved = noise(~turn) % 8 && step(&members[leader], most_count);
        for (int32_t i = 0; i < size && !has_moved; i++)
            has_moved = step(&members[(noise(turn) % 64 + i) % (uint64_t)size], most_count);
        if (!has_moved)
            break;
    }
    for (int32_t rank = 0; rank < size; rank++)
        CHECK_EQUAL(members[rank].calls_done, CALLS);
    pyc_memory_unmap(layout.memory, pyc_segment_bytes(&layout));
}

/* A call that does not move times out, and the giver of a direct block only waits. */
static void test_a_direct_read_moves_the_giver(void) {
    pyc_segment layout = pyc_segment_layout(0, 2);
    layout.memory = pyc_private_memory_map(pyc_segment_bytes(&layout));
    CHECK(layout.memory);
    layout.direct_min_bytes = 1;
    for (int32_t rank = 0; rank < 2; rank++) {
        member *self = &members[rank];
        self->segment = layout;
        self->segment.rank = rank;
        self->segment.sources = self->sources;
        self->call = (pyc_call){.collective = PYC_COLLECTIVE_SCATTER,
                                .dtype = PYC_DTYPE_UINT32,
                                .count = MOST_COUNT,
                                .input = self->input,
                                .data = self->input};
        self->signature = (pyc_signature){0};
        pyc_intranode_introduce(&self->segment);
        pyc_intranode_begin(&self->host, &self->segment, &self->call, &self->signature);
    }
    members[1].call.data = members[1].data;
    pyc_intranode_call *giver = &members[0].host, *taker = &members[1].host;
    CHECK_EQUAL(pyc_intranode_advance(giver), PYC_BLOCKED);
    CHECK_EQUAL(pyc_intranode_advance(taker), PYC_MOVED);
    CHECK_EQUAL(pyc_intranode_advance(giver), PYC_MOVED);
    CHECK_EQUAL(pyc_intranode_advance(giver), PYC_BLOCKED);
    pyc_memory_unmap(layout.memory, pyc_segment_bytes(&layout));
}

int main(void) {
    test_a_direct_read_moves_the_giver();
    for (int32_t size = 2; size <= MOST_RANKS; size++)
        run_job(size, (size_t)size * PYC_APART_BYTES, 400);
    run_job(2, 24 * PYC_KIB, MOST_COUNT); /* a broadcast's chunks are smaller than a buffer */
}
