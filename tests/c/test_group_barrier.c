/* No rank leaves a barrier before the last has entered it. */
#include "job.h"

#include <stdatomic.h>
#include <unistd.h>

enum { MAX_SIZE = 5, LATENESS_US = 20000 };

static _Atomic int32_t *entries;

static void each_rank_is_late_once(const job_rank *self) {
    for (int32_t late = 0; late < self->size; late++) {
        NAME_CASE("rank %d of %d, with rank %d late", self->rank, self->size, late);
        if (self->rank == late)
            usleep(LATENESS_US);
        ++*entries;
        job_barrier(self->group);
        CHECK(*entries >= (late + 1) * self->size);
    }
}

int main(int argument_count, char **arguments) {
    job_options options = {.layout = job_layout_from(argument_count, arguments)};
    entries = job_shared_memory(sizeof *entries);
    for (options.size = 1; options.size <= MAX_SIZE; options.size++) {
        *entries = 0;
        job_run(options, each_rank_is_late_once);
    }
}
