#include "coll/network_variable.h"

#include "base/error.h"

#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"
#define BLANKS " \t\r\n\"'"
#define SEPARATORS BLANKS ",;"

static const struct {
    const char *name;
    bool is_latency;
    uint64_t scale; /* to nanoseconds, or to bytes a millisecond */
} UNITS[] = {
    {"ns", true, 1},           {"us", true, 1000},       {"\xc2\xb5s", true, 1000},
    {"\xce\xbcs", true, 1000}, {"ms", true, 1000000},    {"s", true, 1000000000},
    {"Mbit/s", false, 125},    {"Mbit", false, 125},     {"Mbps", false, 125},
    {"Gbit/s", false, 125000}, {"Gbit", false, 125000},  {"Gbps", false, 125000},
    {"MB/s", false, 1000},     {"GB/s", false, 1000000}, {"Mb/s", false, 125},
    {"Gb/s", false, 125000},
};

/* The case of a letter counts only where it tells bytes from bits. */
static bool is_unit(const char *text, size_t length, const char *name) {
    return strlen(name) == length && strncasecmp(text, name, length) == 0 &&
           (length != 4 || name[2] != '/' || text[1] == name[1]);
}

/* Not by strtod, for which the decimal point depends on the program's locale. */
static bool read_thousandths(const char **text, uint64_t *value) {
    enum { MOST_DIGITS = 6 };
    size_t whole = strspn(*text, DIGITS);
    bool has_point = (*text)[whole] == '.';
    const char *fraction = *text + whole + has_point;
    size_t decimals = strspn(fraction, DIGITS);
    *value = 0;
    for (size_t i = 0; i < whole + 3; i++) {
        char digit = i < whole ? (*text)[i] : i - whole < decimals ? fraction[i - whole] : '0';
        *value = *value * 10 + (uint64_t)(digit - '0');
    }
    *text = fraction + decimals;
    return whole <= MOST_DIGITS;
}

/* Into that of `given` which its unit names, unless that has been read already. */
static bool read_quantity(const char **text, pyc_network *given) {
    uint64_t thousandths;
    if (!read_thousandths(text, &thousandths))
        return false;
    const char *unit = *text + strspn(*text, BLANKS);
    size_t length = strcspn(unit, SEPARATORS);
    *text = unit + length;
    for (size_t i = 0; i < PYC_LENGTH(UNITS); i++) {
        uint64_t *place = UNITS[i].is_latency ? &given->latency_ns : &given->bytes_per_ms;
        if (is_unit(unit, length, UNITS[i].name) && !*place)
            return (*place = thousandths * UNITS[i].scale / 1000) > 0;
    }
    return false;
}

pyc_status pyc_network_parse(const char *text, pyc_network *network) {
    pyc_network given = {0};
    for (const char *rest = text; *(rest += strspn(rest, SEPARATORS));) {
        if (!read_quantity(&rest, &given))
            return pyc_fail(PYC_ERROR_VALUE,
                            PYC_NETWORK_VARIABLE
                            " is '%.80s'. Give a latency in ns, us or ms, a "
                            "bandwidth in Mbit/s, Gbit/s, MB/s or GB/s, or one of each, and above "
                            "zero: for example '50us,25Gbit/s'.",
                            text);
    }
    network->latency_ns = given.latency_ns ? given.latency_ns : network->latency_ns;
    network->bytes_per_ms = given.bytes_per_ms ? given.bytes_per_ms : network->bytes_per_ms;
    return PYC_OK;
}
