/* A failed check leaves through _Exit, which libFuzzer would not notice; it saves the input only of
 * a crash. Linked with --wrap=_Exit. */
#include <stdlib.h>

_Noreturn void __wrap__Exit(int status) {
    (void)status;
    abort();
}
