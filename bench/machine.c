/* What this machine allows two processes on its first two CPUs, without pyc10d.
 *
 *     cc -O2 bench/machine.c -o /tmp/machine && /tmp/machine
 */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { TURNS = 21, MIB = 1 << 20, LARGEST_BYTES = 64 * MIB };

static struct {
    _Alignas(128) _Atomic long value;
} *flags;
static int self, connection;
static char *source, *target;

static void require(bool holds, const char *what) {
    if (!holds) {
        perror(what);
        exit(1);
    }
}

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void meet(size_t unused) {
    static long meetings;
    (void)unused;
    atomic_store_explicit(&flags[self].value, ++meetings, memory_order_release);
    while (atomic_load_explicit(&flags[!self].value, memory_order_acquire) < meetings) {
    }
}

static void copy(size_t bytes) {
    memcpy(target, source, bytes);
    __asm__ volatile("" ::: "memory");
}

static void exchange(size_t bytes) {
    for (size_t sent = 0, received = 0; sent < bytes || received < bytes;) {
        ssize_t moved = 0;
        if (sent < bytes &&
            (moved = send(connection, source + sent, bytes - sent, MSG_DONTWAIT)) > 0)
            sent += (size_t)moved;
        if (received < bytes) {
            moved = recv(connection, target + received, bytes - received, MSG_DONTWAIT);
            require(moved != 0, "the other process has gone");
            received += moved > 0 ? (size_t)moved : 0;
        }
    }
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void measure(const char *name, void (*work)(size_t), size_t bytes, int repeats) {
    double times_us[TURNS];
    for (int turn = 0; turn < TURNS; turn++) {
        usleep(20000); /* so that a virtual CPU may move */
        meet(0);
        double start_us = now_us();
        for (int i = 0; i < repeats; i++)
            work(bytes);
        times_us[turn] = (now_us() - start_us) / repeats;
    }
    qsort(times_us, TURNS, sizeof *times_us, compare);
    if (self == 0)
        printf("%-36s %10.2f %10.2f %10.2f\n", name, times_us[0], times_us[TURNS / 2],
               times_us[TURNS - 1]);
}

static void take_cpu(void) {
    cpu_set_t allowed, own;
    require(sched_getaffinity(0, sizeof allowed, &allowed) == 0 && CPU_COUNT(&allowed) > 1,
            "two CPUs");
    CPU_ZERO(&own);
    for (int cpu = 0, skipped = 0; CPU_COUNT(&own) == 0; cpu++) {
        if (CPU_ISSET(cpu, &allowed) && skipped++ == self)
            CPU_SET(cpu, &own);
    }
    require(sched_setaffinity(0, sizeof own, &own) == 0, "bind to a CPU");
}

static void fork_connected(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *place = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), dialer = socket(AF_INET, SOCK_STREAM, 0);
    require(!bind(listener, place, length) && !listen(listener, 1) &&
                !getsockname(listener, place, &length) && !connect(dialer, place, length),
            "connect on loopback");
    int accepted = accept(listener, NULL, NULL);
    pid_t child = fork();
    require(accepted >= 0 && child >= 0, "start the other process");
    self = child == 0;
    connection = self ? dialer : accepted;
    close(self ? accepted : dialer);
    setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

static char *touched_memory(void) {
    char *memory = aligned_alloc(2 * MIB, LARGEST_BYTES);
    require(memory, "allocate");
    madvise(memory, LARGEST_BYTES, MADV_HUGEPAGE); /* as NumPy does */
    return memset(memory, 1, LARGEST_BYTES);
}

int main(void) {
    flags =
        mmap(NULL, 2 * sizeof *flags, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(flags != MAP_FAILED, "map");
    fork_connected();
    take_cpu();
    source = touched_memory();
    target = touched_memory();
    if (self == 0)
        printf("%-36s %10s %10s %10s\n", "microseconds, both at once", "least", "median", "most");
    measure("set a flag and see the other's", meet, 0, 20000);
    measure("memcpy of 1 MiB", copy, MIB, 100);
    measure("memcpy of 64 MiB", copy, LARGEST_BYTES, 2);
    measure("8 B each way over TCP", exchange, 8, 500);
    measure("1 MiB each way over TCP", exchange, MIB, 20);
    measure("64 MiB each way over TCP", exchange, LARGEST_BYTES, 1);
    wait(NULL);
}
