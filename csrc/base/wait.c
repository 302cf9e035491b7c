/* The kernel tends to wake a task on its waker's CPU, and may leave two that take turns there for
 * hundreds of milliseconds. They then run at half speed or less, with cold caches. */
#include "base/wait.h"

#include "base/clock.h"
#include "base/numbers.h"

#include <sched.h>
#include <stdbool.h>

/* Between two attempts. It grows for as long as they do not help. */
#define LEAST_PAUSE_NS (1 * PYC_MS)
#define LONGEST_PAUSE_NS (1 * PYC_SECOND)
#define CALM_NS (10 * PYC_MS)
enum { TAKEN_YIELDS_BEFORE_A_MOVE = 3 };

static _Thread_local struct {
    int taken_yields; /* in a row */
    int64_t pause_ns, next_attempt_ns;
} own;

/* The thread's mask is the same afterwards. Whether another CPU is idle cannot be told in advance:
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

void pyc_yield_or_move(int64_t taken_ns) {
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
