/* The messages that open every connection, and their checks. There is no I/O here.
 *
 *   listener -> dialer   greeting   version and a challenge
 *   dialer -> listener   request    what it wants, its own challenge, and proof of the key
 *   listener -> dialer   verdict    and proof of the key
 *
 * The dialer proves itself first, so a stranger gets nothing to test guesses of the key against. */
#ifndef PYC_TRANSPORT_HANDSHAKE_H
#define PYC_TRANSPORT_HANDSHAKE_H

#include "base/hmac.h"

enum { PYC_NONCE_BYTES = 16 };

typedef struct {
    char magic[12];
    uint32_t version;
    uint8_t nonce[PYC_NONCE_BYTES];
} pyc_greeting;

/* What a connection is for. */
typedef struct {
    uint64_t from_id, to_id, scope;
    int32_t from_index;
    uint16_t channel, stream;
} pyc_purpose;

typedef struct {
    pyc_purpose purpose;
    uint8_t nonce[PYC_NONCE_BYTES];
    uint8_t proof[PYC_MAC_BYTES];
} pyc_request;

typedef enum {
    PYC_DENIED,
    PYC_ACCEPTED,
    PYC_CROSSED, /* the listener is dialling for the same purpose, and that connection will serve */
} pyc_answer;

typedef struct {
    uint32_t answer;
    uint8_t proof[PYC_MAC_BYTES];
} pyc_verdict;

/* Each message is read into its place here, and then checked. */
typedef struct {
    pyc_greeting greeting;
    pyc_request request;
    pyc_verdict verdict;
} pyc_handshake;

void pyc_random_bytes(void *bytes, size_t count);

void pyc_handshake_greet(pyc_handshake *handshake);
bool pyc_handshake_greeting_is_ours(const pyc_handshake *handshake);
void pyc_handshake_request(pyc_handshake *handshake, const uint8_t *key, pyc_purpose purpose);
bool pyc_handshake_request_is_proven(const pyc_handshake *handshake, const uint8_t *key);
void pyc_handshake_answer(pyc_handshake *handshake, const uint8_t *key, pyc_answer answer);
/* PYC_DENIED too if the listener has not proved that it holds the key. */
pyc_answer pyc_handshake_proven_answer(const pyc_handshake *handshake, const uint8_t *key);

#endif
