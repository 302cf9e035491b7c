/* A large allreduce among many ranks of one host, simulated in one thread: that it is right when
 * flags are gathered in two levels, and how many flags a rank reads for each chunk. */
#include "base/memory.h"
#include "base/tuning.h"
#include "check.h"
#include "intranode/call.h"
#include "noise.h"

#include <stdio.h>

enum { MOST_RANKS = 128, CHUNKS = 20 };

typedef struct {
    pyc_segment segment;
    const void *sources[MOST_RANKS];
    void *targets[MOST_RANKS];
    pyc_call call;
    pyc_intranode_call host;
    pyc_progress progress;
    uint32_t data[CHUNKS * MOST_RANKS * PYC_APART_BYTES / sizeof(uint32_t)];
} member;

static member members[MOST_RANKS];

/* As in a real wait, a rank that is blocked sleeps on one flag. */
static bool can_move(const member *self) {
    return self->progress == PYC_MOVED ||
           (self->progress == PYC_BLOCKED && *self->host.awaited_flag >= self->host.awaited_value);
}

static void run_in_random_order(int32_t size) {
    for (uint64_t turn = 0;; turn++) {
        int32_t first = (int32_t)(noise(turn) % (uint64_t)size), skipped = 0;
        while (skipped < size && !can_move(&members[(first + skipped) % size]))
            skipped++;
        if (skipped == size)
            return;
        member *self = &members[(first + skipped) % size];
        self->progress = pyc_intranode_advance(&self->host);
    }
}

static double flag_reads_per_chunk(int32_t size) {
    static const pyc_signature signature = {0};
    NAME_CASE("%d ranks", size);
    pyc_segment layout = pyc_segment_layout(0, size);
    CHECK((layout.memory = pyc_private_memory_map(pyc_segment_bytes(&layout))));
    layout.buffer_bytes = (size_t)size * PYC_APART_BYTES;
    size_t count = CHUNKS * layout.buffer_bytes / sizeof(uint32_t);
    for (int32_t rank = 0; rank < size; rank++) {
        member *self = &members[rank];
        self->segment = layout;
        self->segment.rank = rank;
        self->segment.sources = self->sources;
        self->segment.targets = self->targets;
        for (size_t i = 0; i < count; i++)
            self->data[i] = (uint32_t)(i * (size_t)(rank + 1));
        self->call = (pyc_call){.collective = PYC_COLLECTIVE_ALL_REDUCE,
                                .dtype = PYC_DTYPE_UINT32,
                                .op = PYC_OP_SUM,
                                .count = count,
                                .data = self->data};
        self->progress = PYC_MOVED;
        pyc_intranode_begin(&self->host, &self->segment, &self->call, &signature);
    }
    run_in_random_order(size);
    uint64_t reads = 0;
    for (int32_t rank = 0; rank < size; rank++) {
        CHECK_EQUAL(members[rank].progress, PYC_DONE);
        for (size_t i = 0; i < count; i++)
            CHECK_EQUAL(members[rank].data[i], (uint32_t)(i * (size_t)(size * (size + 1) / 2)));
        reads += members[rank].segment.flag_reads - (uint64_t)(size - 1); /* the signatures */
    }
    pyc_memory_unmap(layout.memory, pyc_segment_bytes(&layout));
    return (double)reads / size / CHUNKS;
}

static void test_regions_lie_at_different_offsets_within_the_page(void) {
    pyc_segment layout = pyc_segment_layout(0, 32);
    CHECK_EQUAL(layout.region_bytes % (4 * PYC_KIB), PYC_APART_BYTES);
}

int main(void) {
    static const int32_t SIZES[] = {15, 16, 21, 64, 128};
    test_regions_lie_at_different_offsets_within_the_page();
    for (size_t i = 0; i < LENGTH(SIZES); i++) {
        int32_t size = SIZES[i];
        double reads = flag_reads_per_chunk(size);
        printf("%3d ranks: %5.1f flag reads per chunk; %d in one level\n", size, reads,
               2 * (size - 1));
        CHECK(size < 64 || reads < size);
    }
}
