/* In a PID namespace, the owner's id may be the reader's own. If both were forked from one parent,
 * the reader even has a token at the same address. */
#include "check.h"
#include "transport/single_copy.h"

#include <sys/wait.h>
#include <unistd.h>

int main(void) {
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
