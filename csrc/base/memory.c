#include "base/memory.h"

#include "base/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

int pyc_shared_memory_create(size_t bytes) {
    /* Growing past this limit would raise SIGXFSZ, which ends a process that does not ignore it. */
    struct rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur < bytes) {
        errno = EFBIG;
        return -1;
    }
    int fd = PYC_OPEN(memfd_create("pyc10d", MFD_CLOEXEC));
    while (fd >= 0 && fallocate(fd, 0, 0, (off_t)bytes) != 0) {
        if (errno != EINTR)
            pyc_descriptor_close(&fd);
    }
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
    if (memory)
        munmap(memory, bytes);
}
