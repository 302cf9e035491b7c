/* What identifies a call. It travels with all data, and nothing is accepted under another. */
#ifndef PYC_BASE_SIGNATURE_H
#define PYC_BASE_SIGNATURE_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Values of `collective` beside those of pyc_collective. */
enum { PYC_SIGNATURE_CREATE = 0x7f, PYC_SIGNATURE_REFUSED_BIT = 0x80 };

typedef struct {
    uint64_t sequence; /* creating the group is call 0 */
    uint64_t history;  /* a hash of all earlier calls */
    uint64_t count;
    uint64_t detail; /* the op's factor, or the label of a dtype that is moved as bytes */
    int32_t root;
    uint8_t collective, op, dtype, algorithm;
} pyc_signature;

enum { PYC_SIGNATURE_WORDS = 5 };
_Static_assert(sizeof(pyc_signature) == 8 * PYC_SIGNATURE_WORDS, "padding would be compared");

static inline bool pyc_signature_equal(const pyc_signature *a, const pyc_signature *b) {
    return memcmp(a, b, sizeof *a) == 0;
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
    for (int i = 0; i < PYC_SIGNATURE_WORDS; i++)
        hash = pyc_hash_word(hash, words[i]);
    return hash;
}

#endif
