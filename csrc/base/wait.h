/* How a thread waits: it spins, then yields, and then sleeps. Spinning answers in a fraction of a
 * microsecond, and being woken takes some tens. Yielding lies between, and lets a rank that shares
 * the CPU run. */
#ifndef PYC_BASE_WAIT_H
#define PYC_BASE_WAIT_H

#include "base/clock.h"
#include "include/pyc10d.h"

#include <stdatomic.h>
#include <stdbool.h>

#define PYC_SPIN_NS (50 * PYC_US)
#define PYC_YIELD_NS (1 * PYC_MS)
/* In place of that under a CPU quota. There a yield finds an idle CPU, and so is a spin. */
#define PYC_THROTTLED_YIELD_NS (10 * PYC_US)
/* No sleep of a caller is longer, so signals and deadlines are seen this often. */
#define PYC_TICK_NS (50 * PYC_MS)

/* Times count from when the thread last made progress. */
typedef struct {
    int64_t spin_ns, yield_ns; /* until when it does each */
    /* If another task keeps taking its yields for this long, it moves to another CPU. 0 for never.
     * Of two threads that wait for each other, only one should. */
    int64_t taken_ns;
} pyc_wait_policy;

/* Where two ranks say which CPU they are on. Each writes its own. */
typedef struct {
    _Atomic int32_t *own, *awaited;
} pyc_cpu_hints;

/* Reads PYC10D_SET_AFFINITY, which says whether a thread may move. */
pyc_status pyc_wait_configure(void);
bool pyc_wait_should_spin(const pyc_wait_policy *policy, int64_t idle_ns, pyc_cpu_hints hints);
void pyc_wait_yield(int64_t taken_ns);

static inline void pyc_cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Spins for a microsecond or two at most. Without a flag, it only pauses. */
static inline void pyc_wait_spin(const _Atomic uint64_t *flag, uint64_t value) {
    enum { MOST_SPINS = 64 };
    if (!flag)
        pyc_cpu_relax();
    /* Relaxed: the caller reads the flag again, with acquire. */
    for (int i = 0;
         flag && i < MOST_SPINS && atomic_load_explicit(flag, memory_order_relaxed) < value; i++)
        pyc_cpu_relax();
}

#endif
