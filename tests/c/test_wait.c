/* A thread whose yields keep being taken changes its CPU mask only if it may. */
#include "base/wait.h"
#include "check.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

static int mask_changes;

int __wrap_sched_getaffinity(pid_t pid, size_t bytes, cpu_set_t *mask) {
    (void)pid;
    memset(mask, 0xff, bytes);
    return 0;
}

int __wrap_sched_setaffinity(pid_t pid, size_t bytes, const cpu_set_t *mask) {
    (void)pid, (void)bytes, (void)mask;
    mask_changes++;
    return 0;
}

static int changes_under(const char *setting) {
    CHECK(setenv("PYC10D_SET_AFFINITY", setting, 1) == 0);
    CHECK_EQUAL(pyc_wait_configure(), PYC_OK);
    for (int i = 0; i < 20; i++)
        pyc_wait_yield(1); /* any yield takes a nanosecond */
    return mask_changes;
}

int main(void) {
    CHECK_EQUAL(changes_under("0"), 0);
    CHECK_EQUAL(changes_under(" Off\n"), 0);
    CHECK(changes_under("") > 0);
}
