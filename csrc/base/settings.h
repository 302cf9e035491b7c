/* Environment variables as people type them: any case, stray spaces, empty for unset. *value stays
 * as it is if the variable is unset or wrong. */
#ifndef PYC_BASE_SETTINGS_H
#define PYC_BASE_SETTINGS_H

#include "include/pyc10d.h"

pyc_status pyc_setting_switch(const char *variable, bool *value);
pyc_status pyc_setting_number(const char *variable, int least, int most, int *value);

#endif
