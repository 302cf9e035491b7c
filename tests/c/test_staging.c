/* Long jobs on one segment, in one thread, in which a rank runs as far ahead of the others as it
 * may. A rank that stages where another has yet to read then spoils a result. */
#include "base/memory.h"
#include "check.h"
#include "intranode/call.h"
#include "noise.h"

enum { MOST_RANKS = 4, MOST_COUNT = 20000, CALLS = 3000 };

typedef struct {
    pyc_segment segment;
    const void *sources[MOST_RANKS];
    void *targets[MOST_RANKS];
    int calls_done;
    bool is_in_call;
    pyc_call call;
    pyc_signature signature;
    pyc_intranode_call host;
    pyc_part parts[MOST_RANKS];
    uint32_t input[MOST_RANKS * MOST_COUNT], data[MOST_RANKS * MOST_COUNT];
} member;

static member members[MOST_RANKS];

static uint32_t element(int call, int32_t rank, size_t index) {
    return (uint32_t)(call * 1000003u + rank * 100003u + index * 7);
}

static bool is_uneven(const pyc_call *call, int number) {
    return call->collective == PYC_COLLECTIVE_ALL_TO_ALL && noise(number + 2 * CALLS) % 4 == 0;
}

static void begin(member *self, size_t most_count) {
    static const pyc_collective COLLECTIVES[] = {
        PYC_COLLECTIVE_ALL_REDUCE,     PYC_COLLECTIVE_BROADCAST,  PYC_COLLECTIVE_BROADCAST,
        PYC_COLLECTIVE_REDUCE_SCATTER, PYC_COLLECTIVE_ALL_GATHER, PYC_COLLECTIVE_ALL_TO_ALL};
    int number = self->calls_done;
    int32_t rank = self->segment.rank, size = self->segment.size;
    pyc_call *call = &self->call;
    *call = (pyc_call){.collective = COLLECTIVES[noise(number) % LENGTH(COLLECTIVES)],
                       .dtype = PYC_DTYPE_UINT32,
                       .op = PYC_OP_SUM,
                       .count = 1 + noise(number + CALLS) % most_count,
                       .input = self->input,
                       .data = self->data};
    if (call->collective == PYC_COLLECTIVE_BROADCAST)
        call->root = (int32_t)(noise(number + 3 * CALLS) % (uint64_t)size);
    for (size_t i = 0; i < call->count * (size_t)size; i++)
        self->input[i] = self->data[i] = element(number, rank, i);
    /* Only the last rank's own block is shorter, so the others stage before they learn of it. */
    if (is_uneven(call, number) && rank == size - 1) {
        for (int32_t i = 0; i < size; i++)
            self->parts[i] = (pyc_part){self->data + i * call->count, call->count - (i == rank)};
        call->input_parts = call->data_parts = self->parts;
    }
    self->signature = (pyc_signature){.sequence = (uint64_t)number, .count = call->count};
    pyc_intranode_begin(&self->host, &self->segment, call, &self->signature);
}

static uint32_t sum_of_elements(const member *self, size_t index) {
    uint32_t sum = 0;
    for (int32_t rank = 0; rank < self->segment.size; rank++)
        sum += element(self->calls_done, rank, index);
    return sum;
}

static void check_result(const member *self) {
    const pyc_call *call = &self->call;
    int number = self->calls_done;
    NAME_CASE("rank %d of %d, call %d", self->segment.rank, self->segment.size, number);
    CHECK_EQUAL(self->host.has_declined, is_uneven(call, number));
    size_t count = call->count, own = (size_t)self->segment.rank * count;
    for (size_t i = 0; i < count && !self->host.has_declined; i++) {
        if (call->collective == PYC_COLLECTIVE_ALL_REDUCE) {
            CHECK_EQUAL(self->data[i], sum_of_elements(self, i));
        } else if (call->collective == PYC_COLLECTIVE_REDUCE_SCATTER) {
            CHECK_EQUAL(self->data[i], sum_of_elements(self, own + i));
        } else if (call->collective == PYC_COLLECTIVE_BROADCAST) {
            CHECK_EQUAL(self->data[i], element(number, call->root, i));
        } else {
            size_t source = call->collective == PYC_COLLECTIVE_ALL_GATHER ? i : own + i;
            for (int32_t rank = 0; rank < self->segment.size; rank++)
                CHECK_EQUAL(self->data[rank * count + i], element(number, rank, source));
        }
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
    pyc_progress progress = pyc_intranode_advance(&self->host);
    CHECK(progress != PYC_DISAGREED);
    if (progress == PYC_DONE) {
        check_result(self);
        self->is_in_call = false;
        self->calls_done++;
    }
    return progress != PYC_BLOCKED;
}

static void run_job(int32_t size, size_t buffer_bytes, size_t most_count) {
    pyc_segment layout = pyc_segment_layout(0, size);
    layout.memory = pyc_private_memory_map(pyc_segment_bytes(&layout));
    CHECK(layout.memory);
    layout.payload_bytes = PYC_CACHE_LINE_BYTES;
    layout.buffer_bytes = buffer_bytes;
    for (int32_t rank = 0; rank < size; rank++) {
        member *self = &members[rank];
        self->segment = layout;
        self->segment.rank = rank;
        self->segment.sources = self->sources;
        self->segment.targets = self->targets;
        self->calls_done = 0;
    }
    /* The others take a step only when the leader is blocked, or now and then. */
    for (uint64_t turn = 0;; turn++) {
        int32_t leader = (int32_t)(noise(turn / 50) % (uint64_t)size);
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

int main(void) {
    for (int32_t size = 2; size <= MOST_RANKS; size++)
        run_job(size, (size_t)size * PYC_APART_BYTES, 400);
    run_job(2, 24 * PYC_KIB, MOST_COUNT); /* a broadcast's chunks are smaller than a buffer */
}
