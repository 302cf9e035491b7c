#include "base/eventcount.h"

#include "base/clock.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void pyc_eventcount_wake(pyc_eventcount *eventcount) {
    atomic_fetch_add(&eventcount->epoch, 1);
    syscall(SYS_futex, &eventcount->epoch, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void pyc_eventcount_wait_since(pyc_eventcount *eventcount, const _Atomic uint64_t *counter,
                               uint64_t value, uint32_t epoch, int64_t timeout_ns) {
    atomic_fetch_add(&eventcount->sleepers, 1);
    if (atomic_load(counter) < value) {
        struct timespec timeout = pyc_timespec(timeout_ns);
        syscall(SYS_futex, &eventcount->epoch, FUTEX_WAIT, epoch, &timeout, NULL, 0);
    }
    atomic_fetch_sub(&eventcount->sleepers, 1);
}
