#include "base/stall_log.h"

#include "base/numbers.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void (*_Atomic reporter)(const char *text);
static _Atomic int64_t stall_period_ns;
/* No lock, so that a fork at any moment leaves these usable. */
static char *_Atomic warnings[8];

void pyc_stall_log_configure(void (*report)(const char *text), int64_t period_ns) {
    stall_period_ns = period_ns;
    reporter = report;
}

int64_t pyc_stall_log_period_ns(void) {
    return stall_period_ns;
}

void pyc_stall_log_add(const char *text) {
    char *copy = strdup(text);
    for (size_t i = 0; i < PYC_LENGTH(warnings); i++) {
        if (atomic_compare_exchange_strong(&warnings[i], &(char *){NULL}, copy))
            return;
    }
    free(copy);
}

bool pyc_stall_log_take(char *text) {
    for (size_t i = 0; i < PYC_LENGTH(warnings); i++) {
        char *warning = warnings[i] ? atomic_exchange(&warnings[i], NULL) : NULL;
        if (warning) {
            snprintf(text, PYC_ERROR_MESSAGE_BYTES, "%s", warning);
            free(warning);
            return true;
        }
    }
    return false;
}

void pyc_stall_log_deliver(void) {
    void (*report)(const char *text) = reporter;
    for (char text[PYC_ERROR_MESSAGE_BYTES]; report && pyc_stall_log_take(text);)
        report(text);
}
