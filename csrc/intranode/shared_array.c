#include "intranode/shared_array.h"

#include "base/descriptor.h"
#include "base/memory.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* The arrays that are still shared. Only `first` is read without the lock, to see if it is NULL. */
static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static pyc_shared_array *_Atomic first;

static size_t whole_pages(uint64_t bytes) {
    return pyc_round_up(PYC_MAX(bytes, 1), (size_t)sysconf(_SC_PAGESIZE));
}

static void unlist(pyc_shared_array *array) {
    if (first == array)
        first = array->next;
    for (pyc_shared_array *each = first; each; each = each->next) {
        if (each->next == array)
            each->next = array->next;
    }
}

static void *copy_of(const pyc_shared_array *array) {
    void *copy =
        mmap(NULL, array->own_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED)
        return NULL;
    madvise(copy, array->own_bytes, MADV_HUGEPAGE);
    return array->is_left_out_of_forks ? copy : memcpy(copy, array->own, array->own_bytes);
}

static bool move_over_own_part(const pyc_shared_array *array, void *copy) {
    size_t bytes = array->own_bytes;
    if (copy && mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, array->own) != MAP_FAILED)
        return true;
    pyc_memory_unmap(copy, bytes);
    return false;
}

static void let_go_of_other_parts(pyc_shared_array *array) {
    size_t before = (size_t)(array->own - array->mapping);
    pyc_memory_unmap(array->mapping, before);
    pyc_memory_unmap(array->own + array->own_bytes,
                     array->mapping_bytes - before - array->own_bytes);
    array->mapping = NULL;
    pyc_descriptor_close(&array->fd);
    unlist(array);
}

/* ---- Forks. The parent copies, since it may write again before the child could. ---- */

static void take_snapshots(void) {
    pthread_mutex_lock(&list_lock);
    for (pyc_shared_array *each = first; each; each = each->next)
        each->snapshot = copy_of(each);
}

static void drop_snapshots(void) {
    for (pyc_shared_array *each = first; each; each = each->next)
        pyc_memory_unmap(each->snapshot, each->own_bytes);
    pthread_mutex_unlock(&list_lock);
}

static void adopt_snapshots(void) {
    for (pyc_shared_array *each; (each = first);) {
        /* Without memory for a copy, the child may at least not change its parent's array. */
        if (!move_over_own_part(each, each->snapshot))
            mprotect(each->own, each->own_bytes, PROT_READ);
        each->fd = -1; /* the child closes all of the core's descriptors */
        let_go_of_other_parts(each);
    }
    pthread_mutex_unlock(&list_lock);
}

static void watch_forks(void) {
    pthread_atfork(take_snapshots, drop_snapshots, adopt_snapshots);
}

/* ---- The interface ---- */

/* Arrays never take the last of the program's descriptors, nor make the search long. */
static bool is_scarce(int fd) {
    enum { HIGHEST_FD = 2048 };
    struct rlimit files;
    return getrlimit(RLIMIT_NOFILE, &files) != 0 || (rlim_t)fd > files.rlim_cur / 2 ||
           fd > HIGHEST_FD;
}

int pyc_shared_array_open(pyc_shared_place place, uint64_t largest_bytes) {
    if (largest_bytes > INT64_MAX / 2 / (uint64_t)place.host_size)
        return -1;
    return pyc_shared_memory_create_unreserved(whole_pages(largest_bytes) *
                                               (size_t)place.host_size);
}

pyc_shared_array *pyc_shared_array_map(pyc_shared_place place, uint64_t id, int *fd,
                                       uint64_t largest_bytes, uint64_t own_bytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    size_t stride = whole_pages(largest_bytes), start = stride * (size_t)place.local_rank;
    pyc_shared_array *array = malloc(sizeof *array);
    if (!array || is_scarce(*fd) ||
        !pyc_shared_memory_reserve(*fd, start, whole_pages(own_bytes))) {
        free(array);
        return NULL;
    }
    *array = (pyc_shared_array){.place = place,
                                .id = id,
                                .own_bytes = whole_pages(own_bytes),
                                .stride = stride,
                                .mapping_bytes = stride * (size_t)place.host_size};
    pthread_mutex_lock(&list_lock);
    /* A child inherits it, or something else could take the address before the copy does. */
    array->mapping = mmap(NULL, array->mapping_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    if (array->mapping == MAP_FAILED) {
        free(array);
        array = NULL;
    } else {
        array->own = array->mapping + start;
        array->fd = *fd;
        *fd = -1;
        array->next = first;
        first = array;
    }
    pthread_mutex_unlock(&list_lock);
    return array;
}

pyc_shared_array *pyc_shared_array_find(const pyc_segment *segment, const void *data,
                                        size_t bytes) {
    if (!atomic_load_explicit(&first, memory_order_relaxed))
        return NULL;
    pthread_mutex_lock(&list_lock);
    pyc_shared_array *array = first;
    for (; array; array = array->next) {
        size_t offset = (uintptr_t)data - (uintptr_t)array->own;
        if (array->place.segment_serial == segment->serial && offset < array->own_bytes &&
            bytes <= array->own_bytes - offset)
            break;
    }
    pthread_mutex_unlock(&list_lock);
    return array;
}

static bool map_own_part(const pyc_shared_array *array, int flags) {
    return mmap(array->own, array->own_bytes, PROT_READ | PROT_WRITE, flags | MAP_FIXED, array->fd,
                array->own - array->mapping) != MAP_FAILED;
}

/* Copy-on-write loses nothing that another thread, or another group's call, writes meanwhile. */
bool pyc_shared_array_revoke(pyc_shared_array *array, size_t offset, size_t bytes) {
    pthread_mutex_lock(&list_lock);
    bool was_shared = array->mapping != NULL;
    bool is_private = !was_shared || map_own_part(array, MAP_PRIVATE | MAP_NORESERVE);
    if (!is_private) /* the failure may have left a hole */
        map_own_part(array, MAP_SHARED);
    array->may_be_in_use = true;
    if (was_shared && is_private)
        let_go_of_other_parts(array);
    pthread_mutex_unlock(&list_lock);
    /* Only bytes of the range are written to, since those are the failed call's. */
    for (size_t at = offset; was_shared && is_private && at < offset + bytes;
         at = whole_pages(at + 1))
        ((volatile char *)array->own)[at] = array->own[at];
    return is_private;
}

void pyc_shared_array_leave_out_of_forks(pyc_shared_array *array) {
    pthread_mutex_lock(&list_lock);
    array->is_left_out_of_forks = true;
    pthread_mutex_unlock(&list_lock);
}

void *pyc_shared_array_data(const pyc_shared_array *array) {
    return array->own;
}

bool pyc_shared_array_map_parts(pyc_shared_array *array, pyc_shared_parts *parts) {
    pthread_mutex_lock(&list_lock);
    void *data = array->mapping ? mmap(NULL, array->mapping_bytes, PROT_READ | PROT_WRITE,
                                       MAP_SHARED, array->fd, 0)
                                : MAP_FAILED;
    array->may_be_in_use |= data != MAP_FAILED;
    pthread_mutex_unlock(&list_lock);
    *parts = (pyc_shared_parts){array->id,         data,
                                array->stride,     array->mapping_bytes,
                                array->place.host, array->place.local_rank};
    return data != MAP_FAILED;
}

void pyc_shared_parts_unmap(const pyc_shared_parts *parts) {
    pyc_memory_unmap(parts->data, parts->bytes);
}

void pyc_shared_array_free(pyc_shared_array *array) {
    if (!array)
        return;
    pthread_mutex_lock(&list_lock);
    if (array->mapping) {
        /* Or the pages would stay for as long as any rank keeps its array. */
        if (!array->may_be_in_use)
            madvise(array->own, array->own_bytes, MADV_REMOVE);
        let_go_of_other_parts(array);
    }
    pyc_memory_unmap(array->own, array->own_bytes);
    pthread_mutex_unlock(&list_lock);
    free(array);
}
