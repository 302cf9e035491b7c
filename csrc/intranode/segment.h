/* The memory that the ranks of one host share: one region per rank. Flags only grow, and all
 * but the summaries have one writer, the region's owner. */
#ifndef PYC_INTRANODE_SEGMENT_H
#define PYC_INTRANODE_SEGMENT_H

#include "base/eventcount.h"
#include "base/numbers.h"
#include "base/signature.h"
#include "reduce/copy.h"
#include "transport/single_copy.h"

#include <stddef.h>

/* Every call starts by posting its signature here, whatever its size, so ranks that disagree still
 * meet. A small payload follows in the same cache lines. No rank posts before it has seen all
 * ranks' slots of the last call, so once a rank is in a call, nobody reads the slots of the call
 * before last. */
typedef struct {
    _Atomic uint64_t stamp; /* the number of the call on this segment, stored last */
    pyc_signature signature;
    char payload[];
} pyc_slot;

/* Starts the payload of a call that uses chunks, and of any that has a block for each rank. */
typedef struct {
    uint64_t array_id; /* of the shared array that the rank exposes; or 0, or PYC_OFFER */
    union {
        uint64_t offset; /* in its part of that */
        uint64_t rounds; /* that an offer may take */
    };
} pyc_preface;

#define PYC_OFFER UINT64_MAX

typedef struct {
    uint64_t bytes;
    uint64_t place; /* an offset from the offer's start, or an address in the giver's process */
} pyc_offered_block;

/* The payload of an exchange: the blocks that the rank gives, and how they travel. */
typedef struct {
    pyc_preface preface;
    uint32_t mode, chunk_bytes;
    pyc_exposure exposure;
    pyc_offered_block blocks[];
} pyc_offer;

/* Larger arrays pass through the staging buffers in chunks, numbered through all calls. A rank
 * counts those that it has copied in, and those that it has read from the others. */
typedef enum { PYC_STAGED, PYC_SERVED, PYC_FLAG_COUNT } pyc_flag_kind;

typedef struct {
    _Alignas(PYC_APART_BYTES) _Atomic uint64_t value;
} pyc_flag;

typedef struct {
    _Alignas(PYC_APART_BYTES) pyc_eventcount eventcount; /* notified for every flag of the region */
    _Atomic bool has_revoked; /* the owner has left a call, but could not revoke its array */
    _Atomic int32_t cpu;      /* a hint: 1 more than where the owner last waited for long */
    _Alignas(PYC_APART_BYTES) pyc_exposure probe; /* set once, with `pid`, before the first call */
    int32_t pid;
    _Atomic bool cannot_read; /* the owner, from the others' processes. Published by PYC_SERVED. */
    _Atomic uint64_t direct_reads; /* a sign of progress for the others' timeouts: orders nothing */
    pyc_flag flags[PYC_FLAG_COUNT];
    /* In the first region of each PYC_RANKS_PER_SUMMARY: a value that all their flags have reached.
     */
    pyc_flag summaries[PYC_FLAG_COUNT];
} pyc_region;

/* Large arrays start near the start of a page, and copies are slowest between like offsets. So the
 * buffers start in the middle of one. */
enum { PYC_STAGING_BUFFERS = 2, PYC_BUFFER_SHIFT_BYTES = 2048 };

/* Between calls each rank is free to write its own buffers, once their last readers have served
 * them. But a write is far cheaper for the rank that last read the lines, so within a run of calls
 * of one kind, that rank writes them next. It must have been their only reader, since it stages
 * before it knows that the others have moved on. */
typedef enum {
    PYC_STAGING_OWN,      /* no rank writes another's buffers */
    PYC_STAGING_ONE_WAY,  /* between two ranks, in the buffers of the run's first giver */
    PYC_STAGING_EXCHANGE, /* each two ranks swap their places whenever a buffer is used again */
    PYC_STAGING_UNEVEN,   /* likewise, but in every second call, since their rounds differ */
} pyc_staging;

/* One rank's view of the segment. */
typedef struct {
    char *memory;
    uint64_t serial; /* tells it from all others in this process */
    int32_t rank, size;
    size_t payload_bytes, slot_bytes, buffer_bytes, region_bytes;
    uint64_t calls, chunks; /* begun so far; equal on all ranks between calls */
    /* Likewise equal: the latest run of calls that used chunks. */
    pyc_staging staging;
    uint64_t run_first_chunk, run_calls;
    int32_t run_first_giver;
    int32_t met; /* the slots of the ranks below this one have been checked */
    /* The last call ended before all had come, so the next checks their slots for it. */
    bool has_left_early;
    pyc_signature early_signature;
    /* The ranks that may still be reading what this one staged in its last call: from, up to. */
    int32_t next_reader, end_reader;
    _Atomic uint64_t token, probe_token;
    pyc_stager stagers[PYC_STAGING_UNEVEN + 1];
    size_t direct_min_bytes;
    uint64_t flag_reads; /* that found what they looked for; tests hold the cost to a bound */

    /* Room for `size` pointers each, lent by the owner for the operands of a reduction. */
    const void **sources;
    void **targets;
} pyc_segment;

/* Fills in the sizes. The caller then supplies `memory`, zeroed, and the operand arrays. */
pyc_segment pyc_segment_layout(int32_t rank, int32_t size);

/* Maps the memory, or leaves it NULL. Each rank reserves its own region, which then lies near its
 * CPU; no other is touched before all have done so. */
void pyc_segment_map(pyc_segment *segment, int fd);

static inline size_t pyc_segment_bytes(const pyc_segment *segment) {
    return segment->region_bytes * (size_t)segment->size;
}

static inline pyc_region *pyc_region_of(const pyc_segment *segment, int32_t rank) {
    return (pyc_region *)(segment->memory + (size_t)rank * segment->region_bytes);
}

static inline _Atomic uint64_t *pyc_flag_of(const pyc_segment *segment, int32_t rank,
                                            pyc_flag_kind kind) {
    return &pyc_region_of(segment, rank)->flags[kind].value;
}

/* The slot of the call in progress. */
static inline pyc_slot *pyc_slot_of(const pyc_segment *segment, int32_t rank) {
    char *slots = (char *)(pyc_region_of(segment, rank) + 1);
    return (pyc_slot *)(slots + segment->calls % 2 * segment->slot_bytes);
}

/* A rank's buffers adjoin. */
static inline char *pyc_buffer_of(const pyc_segment *segment, int32_t rank, uint64_t chunk) {
    char *region_end = (char *)pyc_region_of(segment, rank) + segment->region_bytes;
    return region_end - PYC_BUFFER_SHIFT_BYTES -
           (PYC_STAGING_BUFFERS - chunk % PYC_STAGING_BUFFERS) * segment->buffer_bytes;
}

#endif
