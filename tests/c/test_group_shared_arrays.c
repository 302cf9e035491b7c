/* Shared arrays of unequal sizes, reduced in place and beside an ordinary one. */
#include "job.h"

enum { COUNT = 150001 };

static void reduce_at(const job_rank *self, int32_t *data) {
    for (int32_t i = 0; i < COUNT; i++)
        data[i] = i + self->rank;
    CHECK_OK(pyc_group_call(self->group,
                            &(pyc_call){.dtype = PYC_DTYPE_INT32, .data = data, .count = COUNT}));
    for (int32_t i = 0; i < COUNT; i++)
        CHECK_EQUAL(data[i], self->size * i + self->size * (self->size - 1) / 2);
}

static void share_and_reduce(const job_rank *self) {
    static int32_t ordinary[COUNT];
    for (int round = 0; round < 3; round++) {
        pyc_shared_array *array;
        int32_t skipped = 5000 * self->rank;
        CHECK_OK(pyc_group_share_array(self->group, sizeof(int32_t) * (uint64_t)(COUNT + skipped),
                                       &array));
        CHECK(array != NULL);
        int32_t *data = (int32_t *)pyc_shared_array_data(array) + skipped;
        reduce_at(self, data);
        reduce_at(self, self->rank == round ? ordinary : data);
        pyc_shared_array_free(array);
    }
}

int main(int argument_count, char **arguments) {
    job_layout layout = job_layout_from(argument_count, arguments);
    for (int32_t size = 2; size <= 5; size++)
        job_run((job_options){.layout = layout, .size = size}, share_and_reduce);
}
