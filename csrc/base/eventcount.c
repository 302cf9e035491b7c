#include "base/eventcount.h"

#include "base/clock.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void pyc_bell_wake(pyc_bell *bell) {
    atomic_fetch_add(&bell->rings, 1);
    syscall(SYS_futex, &bell->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void pyc_bell_sleep(pyc_bell *bell, const _Atomic uint64_t *counter, uint64_t value,
                    int64_t timeout_ns) {
    /* Read first: a ring after this point makes the futex return at once. */
    uint32_t rings = atomic_load(&bell->rings);
    atomic_fetch_add(&bell->sleepers, 1);
    if (atomic_load(counter) < value) {
        struct timespec timeout = pyc_timespec(timeout_ns);
        syscall(SYS_futex, &bell->rings, FUTEX_WAIT, rings, &timeout, NULL, 0);
    }
    atomic_fetch_sub(&bell->sleepers, 1);
}
