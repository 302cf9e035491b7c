/* The kernel of a large allreduce on one host, with as many operands as a host has ranks: each a
 * slice of another region, as the segment lays them out, and as if all were at one page offset.
 *
 *     cc -O3 -D_GNU_SOURCE -Icsrc bench/reduction_kernel.c csrc/reduce/kernels*.c \
 *         csrc/intranode/segment.c csrc/base/{memory,descriptor,error}.c -lm -o /tmp/kernel
 *     /tmp/kernel
 */
#include "base/clock.h"
#include "base/memory.h"
#include "intranode/segment.h"
#include "reduce/kernels.h"

#include <stdio.h>

enum { MOST_RANKS = 128, TURNS = 200, PAGE_BYTES = 4096 };

static int64_t time_ns(const pyc_segment *segment, size_t stride_bytes) {
    void *slices[MOST_RANKS];
    for (int32_t rank = 0; rank < segment->size; rank++)
        slices[rank] = pyc_buffer_of(segment, 0, 0) + (size_t)rank * stride_bytes;
    pyc_reduce_args args = {.sources = (const void *const *)slices,
                            .targets = slices,
                            .source_count = segment->size,
                            .target_count = segment->size,
                            .count = segment->buffer_bytes / (size_t)segment->size / sizeof(float)};
    int64_t start_ns = pyc_now_ns();
    pyc_best_kernels->reduce[PYC_DTYPE_FLOAT32][PYC_OP_SUM](&args);
    return pyc_now_ns() - start_ns;
}

int main(void) {
    static const int32_t SIZES[] = {4, 16, 64, 128};
    printf("ranks  GB/s as laid out  at one offset\n");
    for (size_t i = 0; i < PYC_LENGTH(SIZES); i++) {
        pyc_segment segment = pyc_segment_layout(0, SIZES[i]);
        if (!(segment.memory = pyc_private_memory_map(pyc_segment_bytes(&segment)))) {
            perror("map a segment");
            return 1;
        }
        size_t strides[] = {segment.region_bytes, segment.region_bytes / PAGE_BYTES * PAGE_BYTES};
        int64_t best_ns[] = {INT64_MAX, INT64_MAX};
        for (int turn = 0; turn < TURNS; turn++) {
            int side = turn / 10 % 2;
            int64_t ns = time_ns(&segment, strides[side]);
            best_ns[side] = PYC_MIN(best_ns[side], ns);
        }
        printf("%5d  %16.1f  %13.1f\n", segment.size, (double)segment.buffer_bytes / best_ns[0],
               (double)segment.buffer_bytes / best_ns[1]);
        pyc_memory_unmap(segment.memory, pyc_segment_bytes(&segment));
    }
}
