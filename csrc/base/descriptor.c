#include "base/descriptor.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

unsigned pyc_fork_generation;

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static bool *is_ours; /* indexed by descriptor */
static size_t capacity;

static void lock_list(void) {
    pthread_mutex_lock(&list_lock);
}

static void unlock_list(void) {
    pthread_mutex_unlock(&list_lock);
}

static void close_all_in_child(void) {
    for (size_t fd = 0; fd < capacity; fd++) {
        if (is_ours[fd])
            close((int)fd);
        is_ours[fd] = false;
    }
    pyc_fork_generation++;
    unlock_list();
}

static void watch_forks(void) {
    pthread_atfork(lock_list, unlock_list, close_all_in_child);
}

static bool make_room_for(size_t fd) {
    if (fd < capacity)
        return true;
    size_t grown_capacity = 2 * fd + 64;
    bool *grown = realloc(is_ours, grown_capacity);
    if (!grown)
        return false;
    memset(grown + capacity, 0, grown_capacity - capacity);
    is_ours = grown;
    capacity = grown_capacity;
    return true;
}

void pyc_descriptor_begin_open(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    lock_list();
}

int pyc_descriptor_end_open(int fd) {
    int error_number = errno;
    if (fd >= 0 && make_room_for((size_t)fd)) {
        is_ours[fd] = true;
    } else if (fd >= 0) {
        close(fd);
        fd = -1;
        error_number = ENOMEM;
    }
    unlock_list();
    errno = error_number;
    return fd;
}

void pyc_descriptor_close(int *fd) {
    if (*fd < 0)
        return;
    int error_number = errno;
    lock_list();
    is_ours[*fd] = false;
    close(*fd);
    unlock_list();
    *fd = -1;
    errno = error_number;
}

int pyc_descriptor_limit(void) {
    struct rlimit files = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    return files.rlim_cur < INT_MAX ? (int)files.rlim_cur : INT_MAX;
}

int pyc_event_open(void) {
    return PYC_OPEN(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

void pyc_event_signal(int fd) {
    eventfd_write(fd, 1);
}

void pyc_event_clear(int fd) {
    eventfd_t ignored;
    eventfd_read(fd, &ignored);
}
