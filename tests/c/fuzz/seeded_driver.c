/* Stands in for libFuzzer, so that every build runs the targets. */
#include "fuzz.h"
#include "noise.h"

enum { INPUTS = 2000, MOST_BYTES = 512 };

int main(void) {
    for (uint64_t seed = 0; seed < INPUTS; seed++) {
        NAME_CASE("input %ju", (uintmax_t)seed);
        uint8_t input[MOST_BYTES];
        size_t bytes = noise(seed) % sizeof input;
        fill_with_noise(input, bytes, seed * sizeof input);
        LLVMFuzzerTestOneInput(input, bytes);
    }
    return 0;
}
