/* The main sizes at which one method gives way to another. docs/tuning.md says how each was found.
 * A limit that concerns only one folder is defined there. */
#ifndef PYC_BASE_TUNING_H
#define PYC_BASE_TUNING_H

#include "base/numbers.h"

/* ---- On one host ---- */

/* Every rank reads every slot's payload, so their total is what counts. */
#define PYC_ALL_PAYLOADS_BYTES (16 * PYC_KIB)
#define PYC_STAGING_BUFFER_BYTES (512 * PYC_KIB)
#define PYC_SLICE_BYTES (16 * PYC_KIB) /* a buffer grows to hold one for each rank, up to: */
#define PYC_LARGEST_STAGING_BUFFER_BYTES (2 * PYC_MIB)
#define PYC_SUMMARY_MIN_RANKS 16
#define PYC_RANKS_PER_SUMMARY 8
#define PYC_SHARE_MAX_BYTES (256 * PYC_KIB)
#define PYC_PREFETCH_BYTES (4 * PYC_KIB)
#define PYC_STRING_COPY_MIN_BYTES (1 * PYC_KIB)
#define PYC_NON_TEMPORAL_MIN_BYTES (8 * PYC_MIB) /* of all that a call writes */

#define PYC_STAGER_MIN_BYTES (4 * PYC_KIB)
#define PYC_MEMORY_READ_NS_PER_KIB 100 /* what a non-temporal store is taken to cost its reader */
#define PYC_SINGLE_COPY_MIN_BYTES (4 * PYC_MIB) /* of one block or transfer */
/* Between two steps a rank attends to its peers, to errors and to signals. */
#define PYC_SINGLE_COPY_STEP_BYTES (4 * PYC_MIB)
#define PYC_OWN_COPY_STEP_BYTES (64 * PYC_KIB)

/* ---- Over links ---- */

#define PYC_RING_PIECE_BYTES (16 * PYC_KIB)
#define PYC_RING_PREFETCH_BYTES (2 * PYC_KIB)
#define PYC_CHUNK_BYTES (512 * PYC_KIB)
#define PYC_LONGEST_SEND_BYTES (PYC_CHUNK_BYTES + PYC_KIB) /* with room for a header */
#define PYC_STRIPE_MAX_BYTES (2 * PYC_MIB)
#define PYC_LANE_MIN_BYTES (256 * PYC_KIB)
#define PYC_RANKS_A_LANE 2
#define PYC_SLOT_BLOCK_BYTES 256
#define PYC_DIRECT_MAX_RANKS 8

/* ---- The cost model ---- */

#define PYC_NETWORK_LATENCY_NS 25000
#define PYC_NETWORK_BYTES_PER_MS 1250000 /* 10 Gbit/s */
#define PYC_MEMORY_LATENCY_NS 1000
#define PYC_MEMORY_BYTES_PER_MS 8000000

#endif
