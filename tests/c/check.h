/* Checks that stay in under NDEBUG. The first to fail ends the process. */
#ifndef TESTS_CHECK_H
#define TESTS_CHECK_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* Printed with a failure. Weak, so that all files of a test share one. */
__attribute__((weak)) _Thread_local char check_case[256];
#define NAME_CASE(...) snprintf(check_case, sizeof check_case, __VA_ARGS__)

#define CHECK_THAT(condition, format, ...)                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fflush(stdout);                                                                        \
            fprintf(stderr, "%s:%d: [%s] " format "\n", __FILE__, __LINE__, check_case,            \
                    __VA_ARGS__);                                                                  \
            _Exit(EXIT_FAILURE);                                                                   \
        }                                                                                          \
    } while (0)

#define CHECK(condition) CHECK_THAT(condition, "%s is false", #condition)

#define CHECK_EQUAL(actual, expected)                                                              \
    do {                                                                                           \
        intmax_t actual_ = (intmax_t)(actual), expected_ = (intmax_t)(expected);                   \
        CHECK_THAT(actual_ == expected_, "%s is %jd, not %jd", #actual, actual_, expected_);       \
    } while (0)

#endif
