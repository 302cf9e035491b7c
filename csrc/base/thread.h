#ifndef PYC_BASE_THREAD_H
#define PYC_BASE_THREAD_H

#include "include/pyc10d.h"

#include <pthread.h>

/* The thread blocks all signals, so that they go to the program's own threads. */
pyc_status pyc_thread_start(const char *name, void *(*run)(void *), void *argument,
                            pthread_t *thread);

/* Its timed waits then count on the clock of pyc_now_ns. */
void pyc_steady_condition_init(pthread_cond_t *condition);

#endif
