/* A job in one process. Each rank is a coroutine that makes real calls on an offline group, and one
 * seed decides everything: the calls, the fault, and who runs when on the virtual clock. */
#ifndef TESTS_SIMULATOR_WORLD_H
#define TESTS_SIMULATOR_WORLD_H

#include "exercise.h"
#include "noise.h"
#include "offline_group.h"

#include <ucontext.h>

enum { USUAL_MOST_CALLS = 4, MOST_CALLS = 24 };
#define NEVER INT64_MAX
#define SIMULATED_TIMEOUT_NS (2 * PYC_SECOND)

typedef enum { NO_FAULT, DEATH, MISMATCH, FAULT_COUNT } fault_kind;
typedef enum {
    OTHER_DTYPE, /* of the same width, so only the signature tells */
    OTHER_COUNT,
    OTHER_ALGORITHM,
    OTHER_ROOT,
    OTHER_COLLECTIVE,
    DIFFERENCE_COUNT,
} difference;

typedef struct {
    int32_t size, hosts[JOB_MAX_RANKS];
    bool has_segment;
    bool has_host_segments; /* on each of several hosts */
    bool strains_buffers;   /* a long job on a segment whose staging buffers are tiny */
    int call_count;
    uint64_t call_seeds[MOST_CALLS], largest_count;
    size_t pipe_bytes;
    int64_t longest_delay_ns;

    fault_kind fault;
    int32_t faulty_rank;
    int faulty_call;
    uint64_t steps_before_death; /* from the start of the faulty call */
    difference difference;
} scenario;

/* One direction of a link. The three counts are of all bytes ever. */
typedef struct {
    char *bytes;
    uint8_t *stamps; /* for each byte, its sender's `stamp` */
    uint64_t written, arrived, read;
    int64_t arrival_ns; /* of the bytes under way */
} pipe_state;

typedef struct world world;
typedef struct simulated_rank simulated_rank;

typedef struct {
    pyc_link link;
    simulated_rank *owner, *peer;
    pipe_state incoming;
    int64_t connected_ns; /* 0 until it is wanted */
    short armed;          /* what its rank sleeps on */
} simulated_link;

struct simulated_rank {
    world *world;
    int32_t rank;
    pyc_group *group;
    simulated_link links[JOB_MAX_RANKS];
    exercise calls[MOST_CALLS];
    int calls_begun;
    uint64_t steps_left;
    pyc_status status;

    ucontext_t context;
    int64_t wake_ns;
    const pyc_need *need; /* while it waits */
    bool has_ended, has_died;

    /* What really happened in the current call, to hold its outcome against. */
    uint8_t stamp;                    /* equal on two ranks just if their calls agree */
    uint32_t heard_other, saw_closed; /* a bit for each peer */
};

typedef struct {
    uint64_t digest; /* of every turn, transfer and outcome */
    uint64_t steps, successes, mismatches, losses, timeouts, deaths, segment_runs, pipeline_runs;
} tally;

struct world {
    scenario scenario;
    simulated_rank ranks[JOB_MAX_RANKS];
    ucontext_t scheduler;
    simulated_rank *running;
    int64_t now_ns;
    uint64_t draws;
    tally tally;
};

static inline uint64_t draw_below(uint64_t *draws, uint64_t limit) {
    return noise((*draws)++) % limit;
}

static inline int64_t draw_delay(world *self) {
    return 1 + (int64_t)draw_below(&self->draws, (uint64_t)self->scenario.longest_delay_ns);
}

static inline void note_event(world *self, uint64_t event) {
    self->tally.digest = pyc_hash_word(self->tally.digest + 1, event);
}

/* ---- world.c ---- */

/* Runs a seed's job to its end. A broken promise ends the process. */
tally simulate(uint64_t seed);
simulated_rank *running_rank(void);
/* Lets the others run until then, or until the need, if there is one, is met. */
void suspend(simulated_rank *self, int64_t wake_ns, const pyc_need *need);

/* ---- scenario.c ---- */

scenario draw_scenario(uint64_t *draws);
bool difference_lasts(const scenario *plan);
/* Readies the rank's next call, and returns its stamp. */
uint8_t prepare_call(const scenario *plan, int32_t rank, int index, exercise *task);

/* ---- rank.c ---- */

void run_rank(simulated_rank *self);
/* Once all ranks have ended. Frees the arrays. */
void check_arrays_were_left_alone(simulated_rank *self);

/* ---- links.c ---- */

void open_links(simulated_rank *self);
/* Before a step, and after it: a link connects some time after the core has asked for it. */
void connect_links(simulated_rank *self);
void want_links(simulated_rank *self);
/* For a rank that dies: a reset may drop what it has sent. */
void cut_links(simulated_rank *self);
void free_links(simulated_rank *self);
/* When the links will let the waiting rank move, unless another rank acts first. */
int64_t links_ready_ns(const simulated_rank *self);

#endif
