#include "base/thread.h"

#include "base/error.h"

#include <signal.h>
#include <string.h>

pyc_status pyc_thread_start(const char *name, void *(*run)(void *), void *argument,
                            pthread_t *thread) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error_number = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error_number) {
        return pyc_fail(PYC_ERROR_SYSTEM,
                        "cannot start a thread: %s. Free some memory, or raise the limit on "
                        "processes with `ulimit -u`.",
                        strerror(error_number));
    }
    pthread_setname_np(*thread, name);
    return PYC_OK;
}

void pyc_steady_condition_init(pthread_cond_t *condition) {
    pthread_condattr_t steady;
    pthread_condattr_init(&steady);
    pthread_condattr_setclock(&steady, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &steady);
    pthread_condattr_destroy(&steady);
}
