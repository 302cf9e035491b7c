/* One block has another length at one end than at the other. The rank that would have received it
 * is told in that call, and every rank by the next. */
#include "job.h"

enum { MOST_COUNT = 200000, SENDER = 1, RECEIVER = 0 };

typedef struct {
    pyc_collective collective;
    uint64_t sent, expected;
} disagreement;

static uint32_t input[JOB_MAX_RANKS][MOST_COUNT], data[JOB_MAX_RANKS][MOST_COUNT];

static void fill_tables(const job_rank *self, uint64_t count, pyc_part *input_parts,
                        pyc_part *data_parts) {
    for (int32_t peer = 0; peer < self->size; peer++) {
        input_parts[peer] = (pyc_part){input[peer], count};
        data_parts[peer] = (pyc_part){data[peer], count};
    }
}

static void one_pair_disagrees(const job_rank *self) {
    const disagreement *odd = self->argument;
    NAME_CASE("rank %d of %d: %s, %ju for %ju", self->rank, self->size,
              pyc_collective_name(odd->collective), (uintmax_t)odd->sent, (uintmax_t)odd->expected);
    pyc_part input_parts[JOB_MAX_RANKS], data_parts[JOB_MAX_RANKS];
    fill_tables(self, odd->expected, input_parts, data_parts);
    if (self->rank == SENDER)
        input_parts[RECEIVER].count = odd->sent;
    pyc_call call = {.collective = odd->collective, .dtype = PYC_DTYPE_UINT32};
    if (odd->collective == PYC_COLLECTIVE_GATHER) {
        call.root = RECEIVER;
        call.input = input;
        call.count = input_parts[RECEIVER].count;
        call.data_parts = self->rank == call.root ? data_parts : NULL;
    } else if (odd->collective == PYC_COLLECTIVE_SCATTER) {
        call.root = SENDER;
        call.data = data;
        call.count = odd->expected;
        call.input_parts = self->rank == call.root ? input_parts : NULL;
    } else {
        call.input_parts = input_parts;
        call.data_parts = data_parts;
    }

    pyc_status status = pyc_group_call(self->group, &call);
    if (self->rank != RECEIVER && status == PYC_OK)
        status = pyc_group_call(self->group, &(pyc_call){.collective = PYC_COLLECTIVE_BARRIER});
    CHECK_STATUS(status, PYC_ERROR_MISMATCH);
    char words[96];
    snprintf(words, sizeof words, "rank %d sends %ju elements where rank %d expects %ju", SENDER,
             (uintmax_t)odd->sent, RECEIVER, (uintmax_t)odd->expected);
    CHECK_ERROR_SAYS(words);
}

/* The totals agree, and so does the length of the odd rank's own block. */
static void tables_disagree(const job_rank *self) {
    pyc_call call = {.collective = *(const pyc_collective *)self->argument,
                     .dtype = PYC_DTYPE_UINT32};
    NAME_CASE("rank %d of %d: %s", self->rank, self->size, pyc_collective_name(call.collective));
    pyc_part input_parts[JOB_MAX_RANKS], data_parts[JOB_MAX_RANKS];
    fill_tables(self, 5, input_parts, data_parts);
    bool gathers = call.collective == PYC_COLLECTIVE_ALL_GATHER;
    pyc_part *table = gathers ? data_parts : input_parts;
    table[self->rank == self->size - 1 ? 0 : 1].count = 9;
    call.count = table[self->rank].count;
    call.input = gathers ? input : NULL;
    call.data = gathers ? NULL : data;
    *(gathers ? &call.data_parts : &call.input_parts) = table;
    CHECK_STATUS(pyc_group_call(self->group, &call), PYC_ERROR_MISMATCH);
    CHECK_ERROR_SAYS("uneven blocks");
}

static void own_block_disagrees(const job_rank *self) {
    pyc_part input_parts[JOB_MAX_RANKS], data_parts[JOB_MAX_RANKS];
    fill_tables(self, 5, input_parts, data_parts);
    data_parts[self->rank].count = 4;
    pyc_call call = {.collective = PYC_COLLECTIVE_ALL_TO_ALL,
                     .dtype = PYC_DTYPE_UINT32,
                     .input_parts = input_parts,
                     .data_parts = data_parts};
    CHECK_STATUS(pyc_group_call(self->group, &call), PYC_ERROR_VALUE);
    CHECK_ERROR_SAYS("own block");
    job_barrier(self->group);
}

int main(int argument_count, char **arguments) {
    static const pyc_collective pairwise[] = {PYC_COLLECTIVE_GATHER, PYC_COLLECTIVE_SCATTER,
                                              PYC_COLLECTIVE_ALL_TO_ALL};
    static const pyc_collective tabled[] = {PYC_COLLECTIVE_ALL_GATHER,
                                            PYC_COLLECTIVE_REDUCE_SCATTER};
    static const uint64_t lengths[][2] = {{4, 5}, {0, 5}, {5, 0}, {MOST_COUNT, 5}};
    job_options options = {.layout = job_layout_from(argument_count, arguments)};
    for (options.size = 2; options.size <= 4; options.size += 2) {
        for (size_t i = 0; i < LENGTH(pairwise); i++) {
            for (size_t j = 0; j < LENGTH(lengths); j++) {
                options.argument = &(disagreement){pairwise[i], lengths[j][0], lengths[j][1]};
                job_run(options, one_pair_disagrees);
            }
        }
    }
    options.size = 3;
    for (size_t i = 0; i < LENGTH(tabled); i++) {
        options.argument = &tabled[i];
        job_run(options, tables_disagree);
    }
    job_run(options, own_block_disagrees);
}
