/* HMAC-SHA-256 with a key of PYC_KEY_BYTES. It is written out here because the service thread
 * needs it without Python, and linking a crypto library would tie the wheel to one system. */
#ifndef PYC_BASE_HMAC_H
#define PYC_BASE_HMAC_H

#include "include/pyc10d.h"

enum { PYC_MAC_BYTES = 32 };

void pyc_hmac(const uint8_t *key, const void *message, size_t bytes, uint8_t *mac);
bool pyc_hmac_verify(const uint8_t *key, const void *message, size_t bytes, const uint8_t *mac);

#endif
