/* When the last rank's call differs, every rank gets an error that shows both calls. */
#include "job.h"

enum { LARGE_COUNT = 3000001 };

typedef struct {
    pyc_call usual, odd;
    const char *usual_words, *odd_words;
    /* A rank may finish the call without hearing from the other side, and learn in the next. */
    bool may_come_late;
    bool odd_is_refused;
} disagreement;

#define CALL(kind, type, ...)                                                                      \
    {.collective = PYC_COLLECTIVE_##kind, .dtype = PYC_DTYPE_##type, __VA_ARGS__}
#define SUM_OF_13 CALL(ALL_REDUCE, FLOAT32, .count = 13)

static const disagreement DISAGREEMENTS[] = {
    {.usual = SUM_OF_13,
     .odd = CALL(ALL_REDUCE, FLOAT32, .count = LARGE_COUNT),
     .usual_words = "count=13",
     .odd_words = "count=3000001"},
    {.usual = SUM_OF_13,
     .odd = CALL(ALL_REDUCE, FLOAT32, .count = 0),
     .usual_words = "count=13",
     .odd_words = "count=0"},
    {.usual = SUM_OF_13,
     .odd = CALL(ALL_REDUCE, INT32, .count = 13),
     .usual_words = "dtype=float32",
     .odd_words = "dtype=int32"},
    {.usual = SUM_OF_13,
     .odd = CALL(ALL_REDUCE, FLOAT32, .count = 13, .op = PYC_OP_MAX),
     .usual_words = "op=SUM",
     .odd_words = "op=MAX"},
    {.usual = CALL(ALL_REDUCE, FLOAT32, .count = 13, .op = PYC_OP_PREMUL_SUM, .factor = 0.5),
     .odd = CALL(ALL_REDUCE, FLOAT32, .count = 13, .op = PYC_OP_PREMUL_SUM, .factor = 0.25),
     .usual_words = "PREMUL_SUM(0.5)",
     .odd_words = "PREMUL_SUM(0.25)"},
    {.usual = SUM_OF_13,
     .odd = CALL(ALL_REDUCE, FLOAT32, .count = 13, .algorithm = PYC_ALGORITHM_RING),
     .usual_words = "count=13)",
     .odd_words = "algorithm=ring"},
    {.usual = SUM_OF_13,
     .odd = {.collective = PYC_COLLECTIVE_BARRIER},
     .usual_words = "all_reduce(",
     .odd_words = "barrier("},
    /* Of two ranks, each waits for the other as root, and then each acts as root. */
    {.usual = CALL(BROADCAST, FLOAT32, .count = 13, .root = 1),
     .odd = CALL(BROADCAST, FLOAT32, .count = 13, .root = 0),
     .usual_words = "root=1",
     .odd_words = "root=0",
     .may_come_late = true},
    {.usual = CALL(BROADCAST, FLOAT32, .count = 13, .root = 0),
     .odd = CALL(BROADCAST, FLOAT32, .count = 13, .root = 1),
     .usual_words = "root=0",
     .odd_words = "root=1",
     .may_come_late = true},
    {.usual = SUM_OF_13,
     .odd = CALL(ALL_REDUCE, FLOAT32, .count = 13, .op = PYC_OP_BXOR),
     .usual_words = "op=SUM",
     .odd_words = "refused",
     .odd_is_refused = true},
};

static void disagree(const job_rank *self) {
    static float data[LARGE_COUNT];
    const disagreement *calls = self->argument;
    int32_t odd_rank = self->size - 1;
    NAME_CASE("rank %d of %d: %s against %s", self->rank, self->size, calls->usual_words,
              calls->odd_words);
    pyc_call call = self->rank == odd_rank ? calls->odd : calls->usual, next = SUM_OF_13;
    call.data = next.data = data;

    pyc_status status = pyc_group_call(self->group, &call);
    if (calls->odd_is_refused && self->rank == odd_rank) {
        CHECK_STATUS(status, PYC_ERROR_TYPE);
        status = pyc_group_call(self->group, &next);
    } else if (calls->may_come_late && status == PYC_OK) {
        status = pyc_group_call(self->group, &next);
    }
    CHECK_STATUS(status, PYC_ERROR_MISMATCH);
    CHECK_ERROR_SAYS(calls->usual_words);
    CHECK_ERROR_SAYS(calls->odd_words);
    pyc_error first = *pyc_last_error();
    CHECK_EQUAL(first.rank_count, 2);
    CHECK_EQUAL(first.ranks[1], odd_rank);

    CHECK_STATUS(pyc_group_call(self->group, &next), PYC_ERROR_MISMATCH);
    CHECK_ERROR_SAYS(first.message);
}

int main(int argument_count, char **arguments) {
    static const int32_t sizes[] = {2, 3, 5};
    job_options options = {.layout = job_layout_from(argument_count, arguments)};
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        options.size = sizes[i];
        for (size_t j = 0; j < LENGTH(DISAGREEMENTS); j++) {
            options.argument = &DISAGREEMENTS[j];
            job_run(options, disagree);
        }
    }
}
