#include "base/wait.h"

#include "base/numbers.h"
#include "base/settings.h"

#include <sched.h>

#define USUAL_WAIT_NS (1 * PYC_US)

/* Between two attempts to move. It grows for as long as they do not help. */
#define LEAST_PAUSE_NS (1 * PYC_MS)
#define LONGEST_PAUSE_NS (1 * PYC_SECOND)
#define CALM_NS (10 * PYC_MS)
enum { TAKEN_YIELDS_BEFORE_A_MOVE = 3 };

static _Thread_local struct {
    int taken_yields; /* in a row */
    int64_t pause_ns, next_attempt_ns;
} own;

static _Atomic bool may_set_affinity = true;

pyc_status pyc_wait_configure(void) {
    bool may = true;
    pyc_status status = pyc_setting_switch("PYC10D_SET_AFFINITY", &may);
    may_set_affinity = may;
    return status;
}

/* Beside other programs, two ranks may be on one CPU although each could have its own. */
static bool shares_cpu(pyc_cpu_hints hints) {
    if (!hints.own)
        return false;
    int32_t cpu = sched_getcpu() + 1;
    if (atomic_load_explicit(hints.own, memory_order_relaxed) != cpu)
        atomic_store_explicit(hints.own, cpu, memory_order_relaxed);
    return cpu == atomic_load_explicit(hints.awaited, memory_order_relaxed);
}

bool pyc_wait_should_spin(const pyc_wait_policy *policy, int64_t idle_ns, pyc_cpu_hints hints) {
    return idle_ns < policy->spin_ns && (idle_ns < USUAL_WAIT_NS || !shares_cpu(hints));
}

/* The kernel tends to wake a task on its waker's CPU, and may leave two that take turns there for
 * hundreds of milliseconds. They then run at half speed or less, with cold caches.
 *
 * The thread's mask is the same afterwards. Whether another CPU is idle cannot be told in advance:
 * the kernel's count of running tasks includes some that have gone to sleep. */
static void move(void) {
    cpu_set_t allowed;
    int cpu = sched_getcpu();
    if (cpu < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < 2)
        return;
    cpu_set_t others = allowed;
    CPU_CLR((size_t)cpu, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
}

void pyc_wait_yield(int64_t taken_ns) {
    if (!taken_ns || !may_set_affinity) {
        sched_yield();
        return;
    }
    int64_t now_ns = pyc_now_ns();
    if (own.taken_yields == TAKEN_YIELDS_BEFORE_A_MOVE && now_ns >= own.next_attempt_ns) {
        move();
        own.taken_yields = 0;
        bool last_has_helped = now_ns - own.next_attempt_ns > own.pause_ns + CALM_NS;
        own.pause_ns =
            last_has_helped ? LEAST_PAUSE_NS : PYC_MIN(2 * own.pause_ns, LONGEST_PAUSE_NS);
        own.next_attempt_ns = now_ns + own.pause_ns;
        return;
    }
    sched_yield();
    bool was_taken = pyc_now_ns() - now_ns >= taken_ns;
    own.taken_yields = was_taken ? PYC_MIN(own.taken_yields + 1, TAKEN_YIELDS_BEFORE_A_MOVE) : 0;
}
