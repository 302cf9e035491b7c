/* What identifies a call. It travels with all data, and nothing is accepted under another. */
#ifndef PYC_BASE_SIGNATURE_H
#define PYC_BASE_SIGNATURE_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Values of `collective` beside those of pyc_collective. Those of transfers only word errors. */
enum {
    PYC_SIGNATURE_SEND = 0x7d,
    PYC_SIGNATURE_RECEIVE,
    PYC_SIGNATURE_CREATE,
    PYC_SIGNATURE_REFUSED_BIT,
};

/* Values of a receive's `op`, beside 0. */
enum { PYC_SIGNATURE_PROBES = 1, PYC_SIGNATURE_ANY_COUNT };

typedef struct {
    uint64_t sequence; /* creating the group is call 0 */
    union {
        uint64_t history; /* a hash of all earlier calls */
        int64_t tag;      /* of a transfer */
    };
    uint64_t count;  /* of a block, or of all if they are uneven */
    uint64_t detail; /* the op's factor, or the label of a dtype that is moved as bytes */
    union {
        int32_t root;        /* or a transfer's peer */
        uint32_t unevenness; /* a hash of the blocks' lengths, or 0 if they are equal */
    };
    uint8_t collective, dtype, algorithm;
    uint8_t op : 4, intent : 3;
    uint8_t count_is_local
        : 1; /* it is there for messages; each frame's length is checked instead */
} pyc_signature;

enum { PYC_SIGNATURE_WORDS = 5, PYC_SIGNATURE_COUNT_WORD = 2 };
_Static_assert(sizeof(pyc_signature) == 8 * PYC_SIGNATURE_WORDS, "padding would be compared");

static inline bool pyc_signature_equal(const pyc_signature *a, const pyc_signature *b) {
    if (!a->count_is_local)
        return memcmp(a, b, sizeof *a) == 0;
    pyc_signature recounted = *a;
    recounted.count = b->count;
    return memcmp(&recounted, b, sizeof *a) == 0;
}

static inline bool pyc_signature_is_transfer(const pyc_signature *signature) {
    return signature->collective == PYC_SIGNATURE_SEND ||
           signature->collective == PYC_SIGNATURE_RECEIVE;
}

/* For a fixed word this permutes the hashes, so a difference never heals by equal later calls. */
static inline uint64_t pyc_hash_word(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ (hash >> 29);
}

/* The history of the call that follows this one. */
static inline uint64_t pyc_signature_hash(const pyc_signature *signature) {
    uint64_t words[PYC_SIGNATURE_WORDS], hash = 0;
    memcpy(words, signature, sizeof words);
    if (signature->count_is_local)
        words[PYC_SIGNATURE_COUNT_WORD] = 0;
    for (int i = 0; i < PYC_SIGNATURE_WORDS; i++)
        hash = pyc_hash_word(hash, words[i]);
    return hash;
}

#endif
