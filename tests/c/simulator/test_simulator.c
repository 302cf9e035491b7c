/* test_simulator              the usual seeds
 * test_simulator SEED         replays one
 * test_simulator FIRST COUNT  searches further
 * test_simulator replays      shows that a seed always runs the same way */
#include "world.h"

#include <inttypes.h>
#include <signal.h>
#include <unistd.h>

enum { USUAL_SEEDS = 1500, REPLAYED_SEEDS = 100 };

static char advice[80]; /* worded ahead, since a signal handler writes it */

static void give_advice(void) {
    ssize_t written = write(STDERR_FILENO, advice, strlen(advice));
    (void)written;
}

_Noreturn void __real__Exit(int status);

/* Where every failed check ends. */
_Noreturn void __wrap__Exit(int status) {
    give_advice();
    __real__Exit(status);
}

static void advise_on_crash(int signal_number) {
    give_advice();
    raise(signal_number);
}

__attribute__((weak)) void __sanitizer_set_death_callback(void (*callback)(void));

static void watch_for_crashes(void) {
    static const int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGABRT};
    if (__sanitizer_set_death_callback) {
        __sanitizer_set_death_callback(give_advice);
        return;
    }
    struct sigaction action = {.sa_handler = advise_on_crash, .sa_flags = SA_RESETHAND};
    for (size_t i = 0; i < LENGTH(SIGNALS); i++)
        CHECK(sigaction(SIGNALS[i], &action, NULL) == 0);
}

static tally run_seed(uint64_t seed) {
    snprintf(advice, sizeof advice, "To replay this: test_simulator %" PRIu64 "\n", seed);
    return simulate(seed);
}

static tally run_seeds(uint64_t first, uint64_t count) {
    tally sum = {0};
    for (uint64_t seed = first; seed - first < count; seed++) {
        tally one = run_seed(seed);
        sum.digest = pyc_hash_word(sum.digest, one.digest);
        sum.steps += one.steps;
        sum.successes += one.successes;
        sum.mismatches += one.mismatches;
        sum.losses += one.losses;
        sum.timeouts += one.timeouts;
        sum.deaths += one.deaths;
        sum.segment_runs += one.segment_runs;
        sum.pipeline_runs += one.pipeline_runs;
    }
    advice[0] = 0;
    printf("%" PRIu64 " seeds, %" PRIu64 " steps, digest %016" PRIx64 "\ncalls: %" PRIu64
           " right, %" PRIu64 " killed, %" PRIu64 " mismatched, %" PRIu64 " lost a peer, %" PRIu64
           " timed out; %" PRIu64 " of all ran on one host's segment, and %" PRIu64
           " on those of several\n",
           count, sum.steps, sum.digest, sum.successes, sum.deaths, sum.mismatches, sum.losses,
           sum.timeouts, sum.segment_runs, sum.pipeline_runs);
    return sum;
}

static void check_replays(void) {
    tally first[REPLAYED_SEEDS];
    for (int seed = 0; seed < REPLAYED_SEEDS; seed++)
        first[seed] = run_seed((uint64_t)seed);
    /* In another order, so that nothing may carry over from the seed before. */
    for (int seed = REPLAYED_SEEDS - 1; seed >= 0; seed--) {
        tally again = run_seed((uint64_t)seed);
        CHECK(memcmp(&again, &first[seed], sizeof again) == 0);
        CHECK(seed == 0 || again.digest != first[seed - 1].digest);
    }
}

static uint64_t number_from(const char *text) {
    char *end;
    uint64_t number = strtoull(text, &end, 10);
    CHECK_THAT(*text && !*end, "'%s' is not a number", text);
    return number;
}

int main(int argument_count, char **arguments) {
    watch_for_crashes();
    if (argument_count == 1) {
        tally sum = run_seeds(0, USUAL_SEEDS);
        CHECK(sum.successes && sum.deaths && sum.mismatches && sum.losses && sum.timeouts &&
              sum.segment_runs && sum.pipeline_runs);
    } else if (strcmp(arguments[1], "replays") == 0) {
        check_replays();
    } else {
        run_seeds(number_from(arguments[1]), argument_count > 2 ? number_from(arguments[2]) : 1);
    }
    return 0;
}
