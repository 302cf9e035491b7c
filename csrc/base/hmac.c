#include "base/hmac.h"

#include <string.h>

enum { BLOCK_BYTES = 64 };

typedef struct {
    uint32_t state[8];
    uint8_t block[BLOCK_BYTES];
    uint64_t total_bytes;
} sha256;

/* The first 32 fractional bits of the square roots of the first 8 primes, and of the cube roots of
 * the first 64. */
static const sha256 INITIAL = {.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f,
                                         0x9b05688c, 0x1f83d9ab, 0x5be0cd19}};
static const uint32_t ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static uint32_t rotate(uint32_t word, int bits) {
    return word >> bits | word << (32 - bits);
}

static void compress(sha256 *hash) {
    uint32_t words[64] = {0}, v[8];
    for (int i = 0; i < BLOCK_BYTES; i++)
        words[i / 4] = words[i / 4] << 8 | hash->block[i];
    for (int i = 16; i < 64; i++) {
        uint32_t far = words[i - 15], near = words[i - 2];
        words[i] = words[i - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) + words[i - 7] +
                   (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
    }
    memcpy(v, hash->state, sizeof v);
    for (int i = 0; i < 64; i++) {
        uint32_t choice = (v[4] & v[5]) ^ (~v[4] & v[6]);
        uint32_t majority = (v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]);
        uint32_t mixed = v[7] + (rotate(v[4], 6) ^ rotate(v[4], 11) ^ rotate(v[4], 25)) + choice +
                         ROUND_CONSTANTS[i] + words[i];
        memmove(v + 1, v, 7 * sizeof *v);
        v[4] += mixed;
        v[0] = mixed + (rotate(v[1], 2) ^ rotate(v[1], 13) ^ rotate(v[1], 22)) + majority;
    }
    for (int i = 0; i < 8; i++)
        hash->state[i] += v[i];
}

static void absorb_byte(sha256 *hash, uint8_t byte) {
    hash->block[hash->total_bytes++ % BLOCK_BYTES] = byte;
    if (hash->total_bytes % BLOCK_BYTES == 0)
        compress(hash);
}

/* The hash of the padded key followed by the message. `digest` may be `message`. */
static void hash_keyed(const uint8_t *key, uint8_t pad, const uint8_t *message, size_t bytes,
                       uint8_t *digest) {
    sha256 hash = INITIAL;
    for (int i = 0; i < BLOCK_BYTES; i++)
        absorb_byte(&hash, (i < PYC_KEY_BYTES ? key[i] : 0) ^ pad);
    for (size_t i = 0; i < bytes; i++)
        absorb_byte(&hash, message[i]);

    uint64_t total_bits = 8 * hash.total_bytes;
    absorb_byte(&hash, 0x80);
    while (hash.total_bytes % BLOCK_BYTES != BLOCK_BYTES - sizeof total_bits)
        absorb_byte(&hash, 0);
    for (int shift = 56; shift >= 0; shift -= 8)
        absorb_byte(&hash, (uint8_t)(total_bits >> shift));
    for (int i = 0; i < PYC_MAC_BYTES; i++)
        digest[i] = (uint8_t)(hash.state[i / 4] >> (24 - 8 * (i % 4)));
}

void pyc_hmac(const uint8_t *key, const void *message, size_t bytes, uint8_t *mac) {
    hash_keyed(key, 0x36, message, bytes, mac);
    hash_keyed(key, 0x5c, mac, PYC_MAC_BYTES, mac);
}

bool pyc_hmac_verify(const uint8_t *key, const void *message, size_t bytes, const uint8_t *mac) {
    uint8_t expected[PYC_MAC_BYTES];
    volatile uint8_t difference = 0; /* no early exit, which would time the first wrong byte */
    pyc_hmac(key, message, bytes, expected);
    for (int i = 0; i < PYC_MAC_BYTES; i++)
        difference |= expected[i] ^ mac[i];
    return difference == 0;
}
