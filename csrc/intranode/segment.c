#include "intranode/segment.h"

#include "base/memory.h"
#include "base/tuning.h"

#define LEAST_PAYLOAD_BYTES 64
#define PAGE_BYTES (4 * PYC_KIB)

pyc_segment pyc_segment_layout(int32_t rank, int32_t size) {
    static _Atomic uint64_t serials;
    pyc_segment segment = {.serial = ++serials, .rank = rank, .size = size};
    size_t wanted_bytes = PYC_MIN((size_t)size * PYC_SLICE_BYTES, PYC_LARGEST_STAGING_BUFFER_BYTES);
    segment.buffer_bytes =
        PYC_MAX(PYC_MAX(PYC_STAGING_BUFFER_BYTES, wanted_bytes), (size_t)size * PYC_APART_BYTES);
    segment.payload_bytes = PYC_MAX(PYC_ALL_PAYLOADS_BYTES / (size_t)size, LEAST_PAYLOAD_BYTES);
    segment.direct_min_bytes = PYC_SINGLE_COPY_MIN_BYTES;
    size_t offer_bytes = sizeof(pyc_offer) + (size_t)size * sizeof(pyc_offered_block);
    segment.slot_bytes =
        pyc_round_up(sizeof(pyc_slot) + offer_bytes + segment.payload_bytes, PYC_APART_BYTES);
    segment.region_bytes =
        pyc_round_up(sizeof(pyc_region) + 2 * segment.slot_bytes, PAGE_BYTES) +
        pyc_round_up(PYC_STAGING_BUFFERS * segment.buffer_bytes + PYC_BUFFER_SHIFT_BYTES,
                     PAGE_BYTES);
    /* A reduction reads the same offset of every region. At one offset within the page, those
     * lines would all compete for one set of the cache. */
    segment.region_bytes += PYC_APART_BYTES;
    return segment;
}

void pyc_segment_map(pyc_segment *segment, int fd) {
    size_t bytes = segment->region_bytes;
    if (pyc_shared_memory_reserve(fd, (size_t)segment->rank * bytes, bytes))
        segment->memory = pyc_shared_memory_map(fd, pyc_segment_bytes(segment));
}
