/* Sums an array over several processes. Rank 0 makes a unique id, and a pipe passes it on:
 *
 *     ./all_reduce 0 3 | ./all_reduce 1 3 | ./all_reduce 2 3
 *     ./all_reduce 0 2 | ssh other-host ./all_reduce 1 2
 */
#include <pyc10d.h>
#include <stdio.h>
#include <stdlib.h>

#define TIMEOUT_NS INT64_C(60000000000)

static void check(pyc_status status) {
    if (status != PYC_OK) {
        fprintf(stderr, "error: %s\n", pyc_last_error()->message);
        exit(EXIT_FAILURE);
    }
}

int main(int argc, char **argv) {
    int rank, size;
    if (argc != 3 || sscanf(argv[1], "%d", &rank) != 1 || sscanf(argv[2], "%d", &size) != 1) {
        fprintf(stderr, "usage: %s RANK SIZE\n", argv[0]);
        return EXIT_FAILURE;
    }

    pyc_unique_id id;
    if (rank == 0) {
        check(pyc_unique_id_create(PYC_REACH_ANY_HOST, &id));
    } else if (scanf("%511s", id.text) != 1) {
        fprintf(stderr, "error: rank %d found no id on its standard input\n", rank);
        return EXIT_FAILURE;
    }
    if (rank < size - 1) {
        puts(id.text);
        fflush(stdout);
    }

    pyc_group *group;
    check(pyc_group_create_from_id(id.text, rank, size, TIMEOUT_NS, &group));

    double values[] = {1, rank};
    pyc_call sum = {.collective = PYC_COLLECTIVE_ALL_REDUCE,
                    .dtype = PYC_DTYPE_FLOAT64,
                    .op = PYC_OP_SUM,
                    .data = values,
                    .count = 2};
    check(pyc_group_call(group, &sum));
    if (rank == size - 1)
        printf("%g ranks, whose numbers add up to %g\n", values[0], values[1]);

    check(pyc_group_close(group));
    pyc_group_free(group);
    return EXIT_SUCCESS;
}
