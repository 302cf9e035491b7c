#include "base/memory.h"

#include "base/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

bool pyc_shared_memory_resize(int fd, size_t bytes) {
    /* Growing past this limit would raise SIGXFSZ, which ends a process that does not ignore it. */
    struct rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur < bytes) {
        errno = EFBIG;
        return false;
    }
    return ftruncate(fd, (off_t)bytes) == 0;
}

int pyc_shared_memory_create_unreserved(size_t bytes) {
    int fd = PYC_OPEN(memfd_create("pyc10d", MFD_CLOEXEC));
    if (fd >= 0 && !pyc_shared_memory_resize(fd, bytes))
        pyc_descriptor_close(&fd);
    return fd;
}

/* The kernel does not weigh shared pages in advance: it would run out, and kill something. */
static bool would_be_granted(size_t bytes) {
    void *trial = pyc_private_memory_map(bytes);
    pyc_memory_unmap(trial, bytes);
    return trial != NULL;
}

bool pyc_shared_memory_reserve(int fd, size_t offset, size_t bytes) {
    /* A signal undoes the step that it interrupts. */
    const size_t step_bytes = 1 << 20;
    if (bytes > step_bytes && !would_be_granted(bytes))
        return false;
    for (size_t end = offset + bytes; offset < end;) {
        size_t step = end - offset < step_bytes ? end - offset : step_bytes;
        if (fallocate(fd, 0, (off_t)offset, (off_t)step) == 0)
            offset += step;
        else if (errno != EINTR)
            return false;
    }
    return true;
}

bool pyc_shared_memory_populate(void *memory, size_t bytes) {
    size_t lead_bytes = (uintptr_t)memory % (size_t)sysconf(_SC_PAGESIZE);
    if (madvise((char *)memory - lead_bytes, lead_bytes + bytes, MADV_POPULATE_WRITE) == 0)
        return true;
    if (errno == EFAULT) /* in place of the SIGBUS */
        errno = ENOMEM;
    return false;
}

int pyc_shared_memory_create(size_t bytes) {
    int fd = pyc_shared_memory_create_unreserved(bytes);
    if (fd >= 0 && !pyc_shared_memory_reserve(fd, 0, bytes))
        pyc_descriptor_close(&fd);
    return fd;
}

static void *map(size_t bytes, int flags, int fd) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, bytes, MADV_DONTFORK);
    return memory;
}

void *pyc_shared_memory_map(int fd, size_t bytes) {
    struct stat status;
    if (fstat(fd, &status) != 0)
        return NULL;
    if ((size_t)status.st_size != bytes) {
        errno = EINVAL;
        return NULL;
    }
    return map(bytes, MAP_SHARED, fd);
}

void *pyc_private_memory_map(size_t bytes) {
    return map(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

void pyc_memory_unmap(void *memory, size_t bytes) {
    if (memory && bytes)
        munmap(memory, bytes);
}

void *pyc_array_memory_allocate(size_t bytes) {
    const size_t least_advised_bytes = 4 << 20, page_bytes = (size_t)getpagesize();
    char *memory = malloc(bytes ? bytes : 1);
    if (memory && bytes >= least_advised_bytes) {
        size_t lead = -(uintptr_t)memory % page_bytes;
        madvise(memory + lead, bytes - lead, MADV_HUGEPAGE);
    }
    return memory;
}
