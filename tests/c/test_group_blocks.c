/* Every algorithm of reduce and of the collectives with blocks, in every form of arguments. */
#include "exercise.h"

/* The longest takes three segments, so that both places in the scratch space are used again.
 * It is slow under a sanitizer, and so is tried at two sizes only. */
enum { MAX_SIZE = 5, SEVERAL_SEGMENTS = 2 * 128 * 1024 + 12345 };

static void check_counts(const job_rank *self, exercise task) {
    static const uint64_t counts[] = {0, 1, 2, 7, 5001};
    static uint64_t calls;
    for (task.form = 0; task.form < BLOCK_FORM_COUNT; task.form++) {
        for (size_t i = 0; i < 2 * LENGTH(counts); i++) {
            task.count = counts[i / 2];
            task.is_in_place = i % 2;
            task.seed = ++calls;
            exercise_run(self->group, task);
        }
        task.count = SEVERAL_SEGMENTS;
        task.is_in_place = self->size == 2;
        if (self->size % 2 == 0 && task.form != BLOCKS_EVEN_IN_TABLES)
            exercise_run(self->group, task);
        if (task.collective == PYC_COLLECTIVE_REDUCE)
            return;
    }
}

static void check_algorithms(const job_rank *self) {
    exercise task = {.collective = PYC_COLLECTIVE_REDUCE, .rank = self->rank, .size = self->size};
    for (; task.collective < PYC_COLLECTIVE_COUNT; task.collective++) {
        CHECK(pyc_collective_has_algorithm(task.collective, PYC_ALGORITHM_AUTO));
        for (task.algorithm = 0; task.algorithm < PYC_ALGORITHM_COUNT; task.algorithm++) {
            if (pyc_collective_has_algorithm(task.collective, task.algorithm))
                check_counts(self, task);
        }
    }
}

int main(int argument_count, char **arguments) {
    job_options options = {.layout = job_layout_from(argument_count, arguments)};
    for (options.size = 1; options.size <= MAX_SIZE; options.size++)
        job_run(options, check_algorithms);
}
