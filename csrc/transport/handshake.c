#include "transport/handshake.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

static const pyc_greeting GREETING = {.magic = "pyc10d link", .version = PYC_PROTOCOL_VERSION};

/* A proof covers everything said before it. The two differ in length, so neither can stand in for
 * the other. */
#define REQUEST_PROVEN_BYTES offsetof(pyc_handshake, request.proof)
#define VERDICT_PROVEN_BYTES offsetof(pyc_handshake, verdict.proof)
_Static_assert(VERDICT_PROVEN_BYTES == 32 + 80 + 4, "padding would be hashed");

void pyc_random_bytes(void *bytes, size_t count) {
    while (getrandom(bytes, count, 0) != (ssize_t)count) {
        if (errno != EINTR)
            abort(); /* a kernel without getrandom; a guessable nonce would be worse */
    }
}

void pyc_handshake_greet(pyc_handshake *handshake) {
    handshake->greeting = GREETING;
    pyc_random_bytes(handshake->greeting.nonce, PYC_NONCE_BYTES);
}

bool pyc_handshake_greeting_is_ours(const pyc_handshake *handshake) {
    return memcmp(&handshake->greeting, &GREETING, offsetof(pyc_greeting, nonce)) == 0;
}

void pyc_handshake_request(pyc_handshake *handshake, const uint8_t *key, pyc_purpose purpose) {
    handshake->request.purpose = purpose;
    pyc_random_bytes(handshake->request.nonce, PYC_NONCE_BYTES);
    pyc_hmac(key, handshake, REQUEST_PROVEN_BYTES, handshake->request.proof);
}

bool pyc_handshake_request_is_proven(const pyc_handshake *handshake, const uint8_t *key) {
    return pyc_hmac_verify(key, handshake, REQUEST_PROVEN_BYTES, handshake->request.proof);
}

void pyc_handshake_answer(pyc_handshake *handshake, const uint8_t *key, pyc_answer answer) {
    handshake->verdict = (pyc_verdict){.answer = answer};
    if (answer != PYC_DENIED)
        pyc_hmac(key, handshake, VERDICT_PROVEN_BYTES, handshake->verdict.proof);
}

pyc_answer pyc_handshake_proven_answer(const pyc_handshake *handshake, const uint8_t *key) {
    uint32_t answer = handshake->verdict.answer;
    bool is_proven =
        pyc_hmac_verify(key, handshake, VERDICT_PROVEN_BYTES, handshake->verdict.proof);
    return is_proven && answer <= PYC_CROSSED ? (pyc_answer)answer : PYC_DENIED;
}
