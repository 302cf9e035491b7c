/* A rank whose thread flushes denormals and rounds upwards gets the bits of any other. */
#include "job.h"
#include "noise.h"
#include "reduce/float_mode.h"

#if defined(__x86_64__)
#define ODD_MODE (PYC_DEFAULT_FLOAT_MODE | 0x8000 | 0x4000 | 0x40) /* FTZ, upwards, DAZ */
#else
#define ODD_MODE (UINT64_C(1) << 24 | UINT64_C(1) << 22) /* FZ, upwards */
#endif

/* Leaves denormals of every width. */
#define DENORMAL_BITS UINT64_C(0x000f007f007f007f)
enum { WORDS = 600 };

static bool flushes_denormals(void) {
    volatile float least_normal = 0x1p-126f, half = least_normal / 2;
    uint32_t bits;
    memcpy(&bits, (const float *)&half, sizeof bits);
    return bits == 0;
}

static void reduce(const job_rank *self, pyc_call call, uint64_t mode, bool is_background,
                   uint64_t *words) {
    for (uint64_t i = 0; i < WORDS; i++)
        words[i] =
            noise(i * JOB_MAX_RANKS + (uint64_t)self->rank) & (i % 2 ? ~0ull : DENORMAL_BITS);
    call.data = words;
    pyc_set_float_mode(mode);
    if (is_background) {
        pyc_work *work;
        CHECK_OK(pyc_group_start_call(self->group, &call, &work));
        job_poll_until_done(work);
        CHECK_OK(pyc_work_wait(work, 0));
        pyc_work_free(work);
    } else {
        CHECK_OK(pyc_group_call(self->group, &call));
    }
    CHECK_EQUAL(pyc_float_mode() & PYC_FLOAT_MODE_BITS, mode);
    CHECK_EQUAL(flushes_denormals(), mode == ODD_MODE);
    pyc_set_float_mode(PYC_DEFAULT_FLOAT_MODE);
}

static void run_rank(const job_rank *self) {
    static const uint64_t BYTES[] = {2, 2, 4, 8, 8, 16}; /* from PYC_DTYPE_FLOAT16 on */
    uint64_t mode = self->rank % 2 ? PYC_DEFAULT_FLOAT_MODE : ODD_MODE;
    pyc_call call = {.collective = PYC_COLLECTIVE_ALL_REDUCE};
    for (call.dtype = PYC_DTYPE_FLOAT16; call.dtype <= PYC_DTYPE_COMPLEX128; call.dtype++) {
        call.count = WORDS * sizeof(uint64_t) / BYTES[call.dtype - PYC_DTYPE_FLOAT16];
        for (int choice = 0; choice < 2 * PYC_OP_COUNT; choice++) {
            call.op = (pyc_op)(choice / 2);
            call.algorithm = choice % 2 ? PYC_ALGORITHM_RING : PYC_ALGORITHM_AUTO;
            call.factor = call.op == PYC_OP_PREMUL_SUM ? 0.7 : 0; /* its nearest float is lower */
            if (!pyc_op_supports(call.op, call.dtype))
                continue;
            NAME_CASE("%s of %s", pyc_op_name(call.op), pyc_dtype_name(call.dtype));
            uint64_t expected[WORDS], actual[WORDS];
            reduce(self, call, PYC_DEFAULT_FLOAT_MODE, false, expected);
            /* The progress thread inherits the mode of the thread that starts it. */
            for (int is_background = 0; is_background < 2; is_background++) {
                reduce(self, call, mode, is_background, actual);
                CHECK(memcmp(expected, actual, sizeof actual) == 0);
            }
        }
    }
}

int main(int argument_count, char **arguments) {
    for (int32_t size = 1; size <= 3; size++)
        job_run((job_options){.layout = job_layout_from(argument_count, arguments), .size = size},
                run_rank);
    return 0;
}
