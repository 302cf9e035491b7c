/* Warnings about calls that have stalled. They are written under the core's locks, and wait here
 * until a thread that holds none takes them. */
#ifndef PYC_BASE_STALL_LOG_H
#define PYC_BASE_STALL_LOG_H

#include "include/pyc10d.h"

/* `report` may be NULL, for a binding that takes the warnings itself. */
void pyc_stall_log_configure(void (*report)(const char *text), int64_t period_ns);
/* After how long a stall is worth a warning; 0 for never. */
int64_t pyc_stall_log_period_ns(void);
/* Drops the warning if many are waiting. */
void pyc_stall_log_add(const char *text);
/* `text` has room for PYC_ERROR_MESSAGE_BYTES. */
bool pyc_stall_log_take(char *text);
/* Passes what is waiting to `report`, if there is one. Without any lock. */
void pyc_stall_log_deliver(void);

#endif
