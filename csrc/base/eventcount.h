/* Lets threads or processes sleep until a counter with one writer has reached a value. The writer
 * makes a system call only when somebody sleeps. */
#ifndef PYC_BASE_EVENTCOUNT_H
#define PYC_BASE_EVENTCOUNT_H

#include <stdatomic.h>
#include <stdint.h>

typedef struct {
    _Atomic uint32_t sleepers;
    _Atomic uint32_t epoch; /* the futex word */
} pyc_eventcount;

void pyc_eventcount_wake(pyc_eventcount *eventcount);

/* Call after storing to the counter. */
static inline void pyc_eventcount_notify(pyc_eventcount *eventcount) {
    /* Orders the counter's store before this load, as pyc_eventcount_wait orders its increment
     * before its load of the counter: one of the two sides sees the other. */
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&eventcount->sleepers, memory_order_relaxed))
        pyc_eventcount_wake(eventcount);
}

/* May return early, and does for any wake since `epoch` was read. */
void pyc_eventcount_wait_since(pyc_eventcount *eventcount, const _Atomic uint64_t *counter,
                               uint64_t value, uint32_t epoch, int64_t timeout_ns);

static inline void pyc_eventcount_wait(pyc_eventcount *eventcount, const _Atomic uint64_t *counter,
                                       uint64_t value, int64_t timeout_ns) {
    pyc_eventcount_wait_since(eventcount, counter, value, eventcount->epoch, timeout_ns);
}

#endif
