#include "check.h"
#include "transport/single_copy.h"

#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* In a PID namespace, the owner's id may be the reader's own. If both were forked from one parent,
 * the reader even has a token at the same address. */
static void test_a_namesake_is_not_read(void) {
    static _Atomic uint64_t token;
    pyc_expose(&token); /* the parent has had a group */
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    CHECK(child >= 0);
    pyc_exposure own = pyc_expose(&token), theirs;
    if (child == 0)
        _exit(write(ends[1], &own, sizeof own) != sizeof own);
    CHECK(read(ends[0], &theirs, sizeof theirs) == sizeof theirs);
    CHECK(waitpid(child, NULL, 0) == child);
    CHECK(!pyc_single_copy_read(getpid(), theirs, NULL, 0, 0));
}

static void test_every_offset_between_the_arrays(void) {
    enum { PAGE_BYTES = 4096, MOST_LEAD = 130, UNTOUCHED = 0xff };
    static _Alignas(PAGE_BYTES) unsigned char source[2 * PAGE_BYTES], target[3 * PAGE_BYTES];
    static _Atomic uint64_t token;
    pyc_exposure exposure = pyc_expose(&token);
    if (!pyc_single_copy_read(getpid(), exposure, NULL, 0, 0))
        return; /* an emulator lacks the system call */
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (unsigned char)(i % 251);
    static const size_t lengths[] = {1, 63, 64, 65, 128, 129, sizeof source};
    for (size_t lead = 0; lead < MOST_LEAD; lead++) {
        for (size_t k = 0; k < sizeof lengths / sizeof *lengths; k++) {
            size_t bytes = lengths[k];
            memset(target, UNTOUCHED, sizeof target);
            CHECK(
                pyc_single_copy_read(getpid(), exposure, target + lead, (uintptr_t)source, bytes));
            for (size_t i = 0; i < sizeof target; i++)
                CHECK(target[i] == (i >= lead && i < lead + bytes ? source[i - lead] : UNTOUCHED));
        }
    }
}

int main(void) {
    test_a_namesake_is_not_read();
    test_every_offset_between_the_arrays();
}
