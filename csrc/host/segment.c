#include "host/segment.h"

/* Every rank reads every payload, so their total is what counts. */
#define ALL_PAYLOADS_BYTES (8 * PYC_KIB)
#define LEAST_PAYLOAD_BYTES 64
#define BUFFER_BYTES (256 * PYC_KIB)
#define PAGE_BYTES (4 * PYC_KIB)

pyc_segment pyc_segment_layout(int32_t rank, int32_t size) {
    pyc_segment segment = {.rank = rank, .size = size, .buffer_bytes = BUFFER_BYTES};
    segment.payload_bytes = PYC_MAX(ALL_PAYLOADS_BYTES / (size_t)size, LEAST_PAYLOAD_BYTES);
    segment.slot_bytes = pyc_round_up(sizeof(pyc_slot) + segment.payload_bytes, PYC_APART_BYTES);
    segment.region_bytes = pyc_round_up(sizeof(pyc_region) + 2 * segment.slot_bytes, PAGE_BYTES) +
                           PYC_STAGING_BUFFERS * segment.buffer_bytes;
    return segment;
}
