#include "transport/single_copy.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "base/tuning.h"
#include "reduce/copy.h"
#include "transport/handshake.h"

#include <string.h>
#include <sys/uio.h>

_Atomic bool pyc_single_copy_is_allowed = true;

pyc_status pyc_single_copy_configure(void) {
    bool is_allowed = true;
    PYC_TRY(pyc_setting_switch("PYC10D_SINGLE_COPY", &is_allowed));
    pyc_single_copy_is_allowed = is_allowed;
    return PYC_OK;
}

pyc_exposure pyc_expose(_Atomic uint64_t *token) {
    /* Drawn each time: children of one parent would count alike, and at like addresses. */
    uint64_t value;
    pyc_random_bytes(&value, sizeof value);
    value |= 1; /* never 0 */
    /* Relaxed: readers learn of it through a release, of a flag or of a link's bytes. */
    atomic_store_explicit(token, value, memory_order_relaxed);
    return (pyc_exposure){(uintptr_t)token, value};
}

bool pyc_single_copy_read(int32_t pid, pyc_exposure exposure, void *target, uint64_t address,
                          size_t bytes) {
    /* In place of an aliased copy, the bytes land a cache line further on and are moved back. */
    char last[PYC_CACHE_LINE_BYTES];
    bool is_shifted = bytes > sizeof last && pyc_string_copy_is_aliased((uintptr_t)target, address);
    size_t shift = is_shifted ? sizeof last : 0;
    char *landing = is_shifted ? (char *)target + shift : target;
    /* The kernel copies one range after the other, and unpinning the first's pages is a barrier. */
    uint64_t token = 0;
    struct iovec own[] = {{landing, bytes - shift}, {last, shift}, {&token, sizeof token}};
    struct iovec theirs[] = {{(void *)(uintptr_t)address, bytes},
                             {(void *)(uintptr_t)exposure.token_address, sizeof token}};
    if (!pyc_single_copy_is_allowed || pid <= 0 ||
        process_vm_readv(pid, own, PYC_LENGTH(own), theirs, PYC_LENGTH(theirs), 0) !=
            (ssize_t)(bytes + sizeof token) ||
        token != exposure.token)
        return false;
    if (is_shifted) {
        memmove(target, landing, bytes - shift);
        memcpy((char *)target + bytes - shift, last, shift);
    }
    return true;
}
