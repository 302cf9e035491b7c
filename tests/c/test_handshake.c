/* Each end has its own record of the handshake, and an assignment stands for the wire. */
#include "check.h"
#include "transport/handshake.h"

#include <string.h>

static const uint8_t KEY[PYC_KEY_BYTES] = {1, 2, 3};
static const uint8_t OTHER_KEY[PYC_KEY_BYTES] = {1, 2, 3, [PYC_KEY_BYTES - 1] = 1};
static const pyc_purpose PURPOSE = {11, 22, 33, 4, 1, 0};

typedef struct {
    pyc_handshake listener, dialer;
} connection;

static connection send_request(const uint8_t *dialer_key) {
    connection ends = {0};
    pyc_handshake_greet(&ends.listener);
    ends.dialer.greeting = ends.listener.greeting;
    CHECK(pyc_handshake_greeting_is_ours(&ends.dialer));
    pyc_handshake_request(&ends.dialer, dialer_key, PURPOSE);
    ends.listener.request = ends.dialer.request;
    return ends;
}

static pyc_answer send_verdict(connection *ends, const uint8_t *listener_key, pyc_answer answer) {
    pyc_handshake_answer(&ends->listener, listener_key, answer);
    ends->dialer.verdict = ends->listener.verdict;
    return pyc_handshake_proven_answer(&ends->dialer, KEY);
}

static void flip_bit(void *memory, size_t bit) {
    ((uint8_t *)memory)[bit / 8] ^= 1 << bit % 8;
}

static void right_key_carries_every_answer(void) {
    for (pyc_answer answer = PYC_DENIED; answer <= PYC_CROSSED; answer++) {
        connection ends = send_request(KEY);
        CHECK(pyc_handshake_request_is_proven(&ends.listener, KEY));
        CHECK(memcmp(&ends.listener.request.purpose, &PURPOSE, sizeof PURPOSE) == 0);
        CHECK_EQUAL(send_verdict(&ends, KEY, answer), answer);
    }
}

static void dialer_with_wrong_key_learns_nothing(void) {
    connection ends = send_request(OTHER_KEY);
    CHECK(!pyc_handshake_request_is_proven(&ends.listener, KEY));
    send_verdict(&ends, KEY, PYC_DENIED);
    CHECK(memcmp(ends.dialer.verdict.proof, (uint8_t[PYC_MAC_BYTES]){0}, PYC_MAC_BYTES) == 0);
}

static void listener_with_wrong_key_is_not_believed(void) {
    connection ends = send_request(KEY);
    CHECK_EQUAL(send_verdict(&ends, OTHER_KEY, PYC_ACCEPTED), PYC_DENIED);
}

static void replayed_request_is_refused(void) {
    connection recorded = send_request(KEY), fresh = send_request(KEY);
    fresh.listener.request = recorded.dialer.request;
    CHECK(!pyc_handshake_request_is_proven(&fresh.listener, KEY));
}

static void replayed_greeting_and_verdict_are_refused(void) {
    connection recorded = send_request(KEY);
    CHECK_EQUAL(send_verdict(&recorded, KEY, PYC_ACCEPTED), PYC_ACCEPTED);
    pyc_handshake dialer = {.greeting = recorded.listener.greeting};
    pyc_handshake_request(&dialer, KEY, PURPOSE);
    dialer.verdict = recorded.listener.verdict;
    CHECK_EQUAL(pyc_handshake_proven_answer(&dialer, KEY), PYC_DENIED);
}

static void reflected_proofs_are_refused(void) {
    connection ends = send_request(KEY);
    CHECK_EQUAL(send_verdict(&ends, KEY, PYC_ACCEPTED), PYC_ACCEPTED);
    memcpy(ends.dialer.verdict.proof, ends.dialer.request.proof, PYC_MAC_BYTES);
    CHECK_EQUAL(pyc_handshake_proven_answer(&ends.dialer, KEY), PYC_DENIED);
    memcpy(ends.listener.request.proof, ends.listener.verdict.proof, PYC_MAC_BYTES);
    CHECK(!pyc_handshake_request_is_proven(&ends.listener, KEY));
}

static void any_changed_bit_is_noticed(void) {
    connection ends = send_request(KEY);
    CHECK_EQUAL(send_verdict(&ends, KEY, PYC_ACCEPTED), PYC_ACCEPTED);
    for (size_t bit = 0; bit < 8 * offsetof(pyc_handshake, verdict); bit++) {
        pyc_handshake changed = ends.listener;
        flip_bit(&changed, bit);
        CHECK_THAT(!pyc_handshake_request_is_proven(&changed, KEY), "bit %zu may change", bit);
    }
    for (size_t bit = 0; bit < 8 * sizeof(pyc_verdict); bit++) {
        pyc_handshake changed = ends.dialer;
        flip_bit(&changed.verdict, bit);
        CHECK_EQUAL(pyc_handshake_proven_answer(&changed, KEY), PYC_DENIED);
    }
    ends.dialer.verdict.answer = PYC_CROSSED;
    CHECK_EQUAL(pyc_handshake_proven_answer(&ends.dialer, KEY), PYC_DENIED);
}

static void unknown_answer_is_a_denial(void) {
    connection ends = send_request(KEY);
    CHECK_EQUAL(send_verdict(&ends, KEY, PYC_CROSSED + 1), PYC_DENIED);
}

static void other_version_or_program_is_refused(void) {
    connection ends = send_request(KEY);
    CHECK_EQUAL(ends.dialer.greeting.version, PYC_PROTOCOL_VERSION);
    ends.dialer.greeting.version++;
    CHECK(!pyc_handshake_greeting_is_ours(&ends.dialer));
    ends.dialer.greeting.version--;
    ends.dialer.greeting.magic[0]++;
    CHECK(!pyc_handshake_greeting_is_ours(&ends.dialer));
}

int main(void) {
    right_key_carries_every_answer();
    dialer_with_wrong_key_learns_nothing();
    listener_with_wrong_key_is_not_believed();
    replayed_request_is_refused();
    replayed_greeting_and_verdict_are_refused();
    reflected_proofs_are_refused();
    any_changed_bit_is_noticed();
    unknown_answer_is_a_denial();
    other_version_or_program_is_refused();
}
