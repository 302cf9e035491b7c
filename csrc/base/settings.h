/* Environment variables as people type them: any case, stray spaces, empty for unset. *value stays
 * as it is if the variable is unset or wrong. */
#ifndef PYC_BASE_SETTINGS_H
#define PYC_BASE_SETTINGS_H

#include "include/pyc10d.h"

pyc_status pyc_setting_switch(const char *variable, bool *value);
pyc_status pyc_setting_number(const char *variable, int least, int most, int *value);
/* Two ports, as in 50000-50100, or one for both. */
pyc_status pyc_setting_ports(const char *variable, uint16_t *first, uint16_t *last);

typedef struct {
    char text[256];
} pyc_setting_text;

/* Empty if it is unset. */
pyc_setting_text pyc_setting(const char *variable);

#endif
