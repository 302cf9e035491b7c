#include "base/settings.h"

#include "base/error.h"
#include "base/numbers.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Gives the length of the value without the spaces around it. */
static size_t trimmed(const char *variable, const char **text) {
    const char *start = getenv(variable);
    if (!start)
        return 0;
    while (isspace((unsigned char)*start))
        start++;
    size_t length = strlen(*text = start);
    while (length && isspace((unsigned char)start[length - 1]))
        length--;
    return length;
}

pyc_status pyc_setting_switch(const char *variable, bool *value) {
    static const char *const WORDS[] = {"0", "1", "off", "on", "no", "yes", "false", "true"};
    const char *text;
    size_t length = trimmed(variable, &text);
    if (!length)
        return PYC_OK;
    for (size_t i = 0; i < PYC_LENGTH(WORDS); i++) {
        if (length == strlen(WORDS[i]) && strncasecmp(text, WORDS[i], length) == 0) {
            *value = i % 2;
            return PYC_OK;
        }
    }
    return pyc_fail(PYC_ERROR_VALUE, "%s is '%s'. Set it to 0 or 1, or unset it.", variable, text);
}

pyc_status pyc_setting_number(const char *variable, int least, int most, int *value) {
    const char *text;
    size_t length = trimmed(variable, &text);
    if (!length)
        return PYC_OK;
    char *end;
    long number = strtol(text, &end, 10);
    if (end != text + length || number < least || number > most)
        return pyc_fail(PYC_ERROR_VALUE,
                        "%s is '%s'. Set it to a whole number from %d to %d, or unset it.",
                        variable, text, least, most);
    *value = (int)number;
    return PYC_OK;
}

pyc_status pyc_setting_ports(const char *variable, uint16_t *first, uint16_t *last) {
    pyc_setting_text value = pyc_setting(variable);
    if (!value.text[0])
        return PYC_OK;
    char *end;
    long low = strtol(value.text, &end, 10), high = low;
    if (*end)
        high = strtol(end + strspn(end, " -:\u2013"), &end, 10);
    if (*end || low < 1 || high < low || high > UINT16_MAX)
        return pyc_fail(PYC_ERROR_VALUE,
                        "%s is '%s'. Set it to two ports from 1 to %d, the lower first, as in "
                        "50000-50100, or unset it.",
                        variable, value.text, UINT16_MAX);
    *first = (uint16_t)low;
    *last = (uint16_t)high;
    return PYC_OK;
}

pyc_setting_text pyc_setting(const char *variable) {
    pyc_setting_text value;
    const char *text = "";
    size_t length = trimmed(variable, &text);
    snprintf(value.text, sizeof value.text, "%.*s", (int)PYC_MIN(length, sizeof value.text - 1),
             text);
    return value;
}
