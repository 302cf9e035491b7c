/* The expected values come from Python's hmac module. */
#include "base/hmac.h"
#include "check.h"

#include <string.h>

static void check_mac(const uint8_t *key, const void *message, size_t bytes, const char *expected) {
    uint8_t mac[PYC_MAC_BYTES];
    char hex[2 * PYC_MAC_BYTES + 1];
    pyc_hmac(key, message, bytes, mac);
    for (size_t i = 0; i < sizeof mac; i++)
        snprintf(hex + 2 * i, 3, "%02x", mac[i]);
    CHECK_THAT(strcmp(hex, expected) == 0, "%zu bytes give %s, not %s", bytes, hex, expected);

    CHECK(pyc_hmac_verify(key, message, bytes, mac));
    for (size_t bit = 0; bit < 8 * sizeof mac; bit++) {
        mac[bit / 8] ^= 1 << bit % 8;
        CHECK(!pyc_hmac_verify(key, message, bytes, mac));
        mac[bit / 8] ^= 1 << bit % 8;
    }
}

/* HMAC pads a key with zeros, so the short keys of these cases fit our fixed length. */
static void check_rfc_4231_inputs(void) {
    uint8_t key[PYC_KEY_BYTES] = {0}, message[50];
    memset(key, 0x0b, 20);
    check_mac(key, "Hi There", 8,
              "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");

    check_mac((uint8_t[PYC_KEY_BYTES]){"Jefe"}, "what do ya want for nothing?", 28,
              "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");

    memset(key, 0xaa, 20);
    memset(message, 0xdd, sizeof message);
    check_mac(key, message, sizeof message,
              "773ea91e36800e46854db8ebd09181a72959098b3ef8c122d9635514ced565fe");

    for (uint8_t i = 0; i < 25; i++)
        key[i] = i + 1;
    memset(message, 0xcd, sizeof message);
    check_mac(key, message, sizeof message,
              "82558a389a443c0ea4cc819899f2083a85f0faa3e578f8077a2e3ff46729665b");
}

/* SHA-256 needs another block for its padding from 56 bytes of a block on. */
static void check_lengths_round_a_block(void) {
    static const struct {
        size_t bytes;
        const char *mac;
    } cases[] = {
        {0, "a057b48054a9ca9bfb46b594224d97a70c098aa9b43698d01a01872a3d739fe5"},
        {55, "9c62d6077cd58ae38778194fe6749d3f9289b4d9751425e38ac80b873a5c5085"},
        {56, "ea13ebb5bd77b43c6c7c5a6c6c86d5defb1ac2edc75b1636d2eba8692c88ca3e"},
        {63, "b2c2fc6335be278aded76035dc72c7c67305d8e0c40b806f531f5b7f8678d426"},
        {64, "83779a6067241d306b2b3e4a421c2f9ddd066c07d2c769746f4ac57f6eb9c353"},
        {65, "cbc5dd2765166b1c61863de1790124e1e7973aba6009524bb723f1d41ba6bb3f"},
        {119, "ceb00ef2dacc76ccc43df5e0b8b0b1741dd85f5db5f2fa0957eace726445607c"},
        {120, "f4f216ee41e792365e265f2064884707a690dd405e5a40c51f2a55b71d95a940"},
        {1000, "f9850669ac9e7ff1de0014074f197ea0bb611bc129b363feb0d748c7f3fe8703"},
    };
    uint8_t key[PYC_KEY_BYTES], message[1000];
    for (size_t i = 0; i < sizeof key; i++)
        key[i] = (uint8_t)(200 + i);
    for (size_t i = 0; i < sizeof message; i++)
        message[i] = (uint8_t)i;
    for (size_t i = 0; i < LENGTH(cases); i++)
        check_mac(key, message, cases[i].bytes, cases[i].mac);
}

int main(void) {
    check_rfc_4231_inputs();
    check_lengths_round_a_block();
}
