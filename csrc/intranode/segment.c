#include "intranode/segment.h"

#include "base/tuning.h"

#define LEAST_PAYLOAD_BYTES 64
#define PAGE_BYTES (4 * PYC_KIB)

pyc_segment pyc_segment_layout(int32_t rank, int32_t size) {
    static _Atomic uint64_t serials;
    pyc_segment segment = {.serial = ++serials, .rank = rank, .size = size};
    segment.buffer_bytes = PYC_MAX(PYC_STAGING_BUFFER_BYTES, (size_t)size * PYC_APART_BYTES);
    segment.payload_bytes = PYC_MAX(PYC_ALL_PAYLOADS_BYTES / (size_t)size, LEAST_PAYLOAD_BYTES);
    segment.direct_min_bytes = PYC_SINGLE_COPY_MIN_BYTES;
    size_t offer_bytes = sizeof(pyc_offer) + (size_t)size * sizeof(pyc_offered_block);
    segment.slot_bytes =
        pyc_round_up(sizeof(pyc_slot) + offer_bytes + segment.payload_bytes, PYC_APART_BYTES);
    segment.region_bytes =
        pyc_round_up(sizeof(pyc_region) + 2 * segment.slot_bytes, PAGE_BYTES) +
        pyc_round_up(PYC_STAGING_BUFFERS * segment.buffer_bytes + PYC_BUFFER_SHIFT_BYTES,
                     PAGE_BYTES);
    return segment;
}
