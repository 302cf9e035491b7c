/* Groups that are made from a unique id, and what goes wrong on the way. */
#include "job.h"

#include <dirent.h>
#include <netinet/in.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define SHORT_NS INT64_C(300000000)

enum { MANY_RANKS = 24 };

static struct {
    pthread_barrier_t barrier;
    pyc_unique_id id;
} *shared;

/* Process 0 makes the id, and lives until all are done. */
static void run(int count, pyc_reach reach, void (*body)(int index, const char *id)) {
    job_barrier_init(&shared->barrier, count);
    for (int index = 0; index < count; index++) {
        pid_t pid = fork();
        CHECK(pid >= 0);
        if (pid)
            continue;
        CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
        if (index == 0)
            CHECK_OK(pyc_unique_id_create(reach, &shared->id));
        pthread_barrier_wait(&shared->barrier);
        body(index, shared->id.text);
        pthread_barrier_wait(&shared->barrier);
        exit(EXIT_SUCCESS);
    }
    for (int status; count--;)
        CHECK(wait(&status) > 0 && status == 0);
    pthread_barrier_destroy(&shared->barrier);
}

static void check_error(pyc_status status, pyc_status expected, const char *words) {
    const char *message = pyc_last_error()->message;
    CHECK_THAT(status == expected && strstr(message, words), "status %d: %s", status, message);
}

static pyc_status fail_to_join(const char *id, int rank, int size, int64_t timeout_ns) {
    pyc_group *group = NULL;
    pyc_status status = pyc_group_create_from_id(id, rank, size, timeout_ns, &group);
    CHECK(!group);
    return status;
}

static pyc_group *join_and_sum(const char *id, int rank, int size) {
    pyc_group *group;
    CHECK_OK(pyc_group_create_from_id(id, rank, size, JOB_TIMEOUT_NS, &group));
    CHECK(pyc_group_rank(group) == rank && pyc_group_size(group) == size);
    int32_t value = rank + 1;
    CHECK_OK(
        pyc_group_call(group, &(pyc_call){.dtype = PYC_DTYPE_INT32, .data = &value, .count = 1}));
    CHECK_EQUAL(value, size * (size + 1) / 2);
    return group;
}

static int count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static void alone(int index, const char *id) {
    job_end_group(join_and_sum(id, index, 1));
    check_error(fail_to_join(id, 0, 1, JOB_TIMEOUT_NS), PYC_ERROR_NETWORK, "serves one attempt");
}

/* The id's maker is not rank 0 here, and the others make a second group with an id of their own. */
static void two_groups(int index, const char *id) {
    int before = count_descriptors(), rank = 4 - index;
    pyc_group *all = join_and_sum(id, rank, 5);
    CHECK_EQUAL(pyc_group_uses_shared_memory(all), !getenv("PYC10D_TRANSPORT"));
    pyc_unique_id second;
    if (rank == 0)
        CHECK_OK(pyc_unique_id_create(PYC_REACH_THIS_HOST, &second));
    CHECK_OK(pyc_group_call(all, &(pyc_call){.collective = PYC_COLLECTIVE_BROADCAST,
                                             .dtype = PYC_DTYPE_BYTES,
                                             .data = &second,
                                             .count = sizeof second}));
    if (rank < 2)
        job_end_group(join_and_sum(second.text, rank, 2));
    job_barrier(all);
    job_end_group(all);
    if (index && rank) /* a root's thread closes its own in its own time */
        CHECK_EQUAL(count_descriptors(), before);
}

static void maker_is_no_rank(int index, const char *id) {
    char line[sizeof(pyc_unique_id) + 4];
    snprintf(line, sizeof line, " %s\r\n", id);
    if (index)
        job_end_group(join_and_sum(line, index - 1, 2));
}

static void many(int index, const char *id) {
    job_end_group(join_and_sum(id, index, MANY_RANKS));
}

static void missing_ranks(int index, const char *id) {
    check_error(fail_to_join(id, index, 3, SHORT_NS), PYC_ERROR_TIMEOUT, "waiting for ranks 1, 2.");
    CHECK(pyc_last_error()->rank_count == 2 && pyc_last_error()->ranks[1] == 2);
}

static void same_rank(int index, const char *id) {
    (void)index;
    check_error(fail_to_join(id, 1, 2, JOB_TIMEOUT_NS), PYC_ERROR_MISMATCH, "they are rank 1");
}

static void other_size(int index, const char *id) {
    check_error(fail_to_join(id, index, 2 + index, JOB_TIMEOUT_NS), PYC_ERROR_MISMATCH, "size");
}

static void other_transport(int index, const char *id) {
    setenv("PYC10D_TRANSPORT", index ? "tcp" : "shm", true);
    check_error(fail_to_join(id, index, 2, JOB_TIMEOUT_NS), PYC_ERROR_MISMATCH, "PYC10D_TRANSPORT");
}

/* Rank 1 finds its only port taken, after it has met the others. */
static void rank_leaves(int index, const char *id) {
    if (index != 1) {
        check_error(fail_to_join(id, index, 3, JOB_TIMEOUT_NS), PYC_ERROR_PEER_LOST, "rank 1 has");
        return;
    }
    pyc_context *holder;
    uint16_t port;
    CHECK_OK(pyc_context_create(&holder));
    CHECK_OK(pyc_context_listen(holder, "127.0.0.1", 0, 0, &port));
    char range[8];
    snprintf(range, sizeof range, "%u", port);
    setenv("PYC10D_PORT_RANGE", range, true);
    check_error(fail_to_join(id, index, 3, JOB_TIMEOUT_NS), PYC_ERROR_NETWORK, "widen");
    pyc_context_free(holder);
}

static bool say_yes(void) {
    return true;
}

static void interrupted(int index, const char *id) {
    pyc_set_interrupt_check(say_yes);
    CHECK_EQUAL(fail_to_join(id, index, 2, JOB_TIMEOUT_NS), PYC_ERROR_INTERRUPTED);
}

/* Silent connections, junk and a wrong key all leave the id good for the real ranks. */
static void strangers(int index, const char *id) {
    if (index == 1) {
        struct sockaddr_in root = {.sin_family = AF_INET,
                                   .sin_port = htons((uint16_t)atoi(strchr(id, '@') + 1)),
                                   .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
        for (int i = 0; i < 300; i++) {
            int fd = socket(AF_INET, SOCK_STREAM, 0);
            CHECK(connect(fd, (struct sockaddr *)&root, sizeof root) == 0);
            if (i % 10 == 0)
                send(fd, (char[200]){1}, (size_t)i % 200, MSG_NOSIGNAL);
        }
        pyc_unique_id wrong = shared->id;
        char *digit = wrong.text + strlen(id) - 1;
        *digit = *digit == '0' ? '1' : '0';
        check_error(fail_to_join(wrong.text, 1, 2, JOB_TIMEOUT_NS), PYC_ERROR_NETWORK, "rejected");
    }
    job_end_group(join_and_sum(id, index, 2));
}

static void bad_input(int index, const char *id) {
    for (size_t length = 0; length < strlen(id); length++) {
        pyc_unique_id cut = shared->id;
        cut.text[length] = 0;
        check_error(fail_to_join(cut.text, 0, 1, SHORT_NS), PYC_ERROR_VALUE, "not a unique id");
    }
    check_error(fail_to_join(NULL, 0, 1, SHORT_NS), PYC_ERROR_VALUE, "not a unique id");
    check_error(fail_to_join("pyc10d-1,00", 0, 1, SHORT_NS), PYC_ERROR_VALUE, "same version");
    check_error(fail_to_join(id, 2, 2, SHORT_NS), PYC_ERROR_VALUE, "no rank 2 of 2");
    check_error(fail_to_join(id, -1, 2, SHORT_NS), PYC_ERROR_VALUE, "no rank -1");
    check_error(fail_to_join(id, 0, 1, 0), PYC_ERROR_VALUE, "timeout");
    const char *settings[][2] = {{"PYC10D_TRANSPORT", "udp"},
                                 {"PYC10D_PORT_RANGE", "9-8"},
                                 {"PYC10D_PORT_RANGE", "80-"},
                                 {"PYC10D_PORT_RANGE", "1-70000"},
                                 {"PYC10D_SOCKET_IFNAME", "nothing0"}};
    for (size_t i = 0; i < LENGTH(settings); i++) {
        setenv(settings[i][0], settings[i][1], true);
        check_error(fail_to_join(id, 0, 1, SHORT_NS), PYC_ERROR_VALUE, settings[i][0]);
        unsetenv(settings[i][0]);
    }
    setenv("PYC10D_PORT_RANGE", " 20000 \u2013 20999 ", true);
    job_end_group(join_and_sum(id, index, 1));
}

int main(void) {
    shared = job_shared_memory(sizeof *shared);
    unsetenv("PYC10D_TRANSPORT");
    setenv("PYC10D_SOCKET_IFNAME", "nothing0, LO", true);
    run(1, PYC_REACH_THIS_HOST, alone);
    CHECK(!strchr(shared->id.text, '@'));
    run(5, PYC_REACH_THIS_HOST, two_groups);
    run(3, PYC_REACH_ANY_HOST, maker_is_no_rank);
    run(1, PYC_REACH_THIS_HOST, missing_ranks);
    run(2, PYC_REACH_THIS_HOST, same_rank);
    run(2, PYC_REACH_THIS_HOST, other_size);
    run(2, PYC_REACH_THIS_HOST, other_transport);
    run(3, PYC_REACH_THIS_HOST, rank_leaves);
    run(1, PYC_REACH_THIS_HOST, interrupted);
    run(2, PYC_REACH_ANY_HOST, strangers);
    run(1, PYC_REACH_ANY_HOST, bad_input);
    setenv("PYC10D_TRANSPORT", " TCP ", true);
    run(5, PYC_REACH_THIS_HOST, two_groups);
    /* The root then has room for a few arrivals at a time, and the others must dial again. */
    rlim_t descriptors = 4 * MANY_RANKS + 32;
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){descriptors, descriptors}) == 0);
    run(MANY_RANKS, PYC_REACH_THIS_HOST, many);
    munmap(shared, sizeof *shared);
}
