/* What depends on the process's exit status, which Python's atexit can neither see nor change. */
#include "exit_status.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* Written with the GIL, and read when only the exiting thread runs Python. */
static pid_t owner;
static bool must_fail;
static int pmi_fd = -1;
static ino_t pmi_inode;

static void finish(int status, void *unused) {
    (void)unused;
    if (getpid() != owner || (status == 0 && !must_fail))
        return;
    fflush(NULL);
    struct stat now; /* MPI_Finalize closes the socket, and the number may have been reused */
    if (pmi_fd >= 0 && fstat(pmi_fd, &now) == 0 && now.st_ino == pmi_inode) {
        char request[40];
        int length =
            snprintf(request, sizeof request, "cmd=abort exitcode=%d\n", status ? status : 1);
        send(pmi_fd, request, (size_t)length, MSG_NOSIGNAL | MSG_DONTWAIT);
    }
    if (status == 0)
        _exit(1);
}

#ifndef __GLIBC__
static void finish_without_status(void) {
    finish(0, NULL);
}
#endif

static void watch_exit(void) {
    if (owner == getpid())
        return;
    owner = getpid();
    must_fail = false;
    pmi_fd = -1;
#ifdef __GLIBC__
    on_exit(finish, NULL);
#else
    atexit(finish_without_status);
#endif
}

void pyc_python_fail_at_exit(void) {
    watch_exit();
    must_fail = true;
}

void pyc_python_abort_job_on_failure(int fd) {
    struct stat now;
    watch_exit();
    if (fstat(fd, &now) == 0) {
        pmi_fd = fd;
        pmi_inode = now.st_ino;
    }
}

#ifdef __GLIBC__
static int (*mpi_is_finalized)(int *), (*mpi_finalize)(void);

static void finish_mpi(int status, void *pid) {
    int is_finalized = 1;
    if (getpid() == (pid_t)(intptr_t)pid && status == 0 && !must_fail)
        mpi_is_finalized(&is_finalized);
    if (!is_finalized)
        mpi_finalize();
}

bool pyc_python_finalize_mpi_on_success(uintptr_t is_finalized, uintptr_t finalize) {
    mpi_is_finalized = (int (*)(int *))is_finalized;
    mpi_finalize = (int (*)(void))finalize;
    return on_exit(finish_mpi, (void *)(intptr_t)getpid()) == 0;
}
#else
bool pyc_python_finalize_mpi_on_success(uintptr_t is_finalized, uintptr_t finalize) {
    (void)is_finalized, (void)finalize;
    return false;
}
#endif
