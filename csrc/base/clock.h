#ifndef PYC_BASE_CLOCK_H
#define PYC_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

#define PYC_US INT64_C(1000)
#define PYC_MS (1000 * PYC_US)
#define PYC_SECOND (1000 * PYC_MS)

/* Longer timeouts count as this, some 73 years, so that sums of a few times cannot overflow. */
#define PYC_FOREVER_NS (INT64_MAX / 4)

static inline int64_t pyc_bounded_ns(int64_t timeout_ns) {
    return timeout_ns < PYC_FOREVER_NS ? timeout_ns : PYC_FOREVER_NS;
}

static inline int64_t pyc_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * PYC_SECOND + now.tv_nsec;
}

static inline struct timespec pyc_timespec(int64_t ns) {
    return (struct timespec){.tv_sec = ns / PYC_SECOND, .tv_nsec = ns % PYC_SECOND};
}

#endif
