/* A group's state. In the engine a "rank" counts within the group, and a "peer" is an index of the
 * node's peer table. */
#ifndef PYC_ENGINE_GROUP_H
#define PYC_ENGINE_GROUP_H

#include "coll/executor.h"
#include "coll/queue.h"
#include "fault/trace.h"
#include "intranode/segment.h"
#include "p2p/p2p.h"
#include "wireup/connection.h"

typedef struct {
    int32_t peer;
    int32_t name;    /* its rank in messages for people */
    pyc_link *link;  /* used in turn */
    int handover_fd; /* likewise */

    /* With the node's lock. */
    pyc_excerpt *farewell; /* its last calls, once it has left */
    pyc_note *note;        /* its latest */
    pyc_error *cause;      /* the loss in another group that came before its farewell */
    bool has_retired;
    int32_t awaited_rank; /* in a transfer, when it last answered; else its own */
    bool owes_answer;     /* it has not answered this rank's farewell */
    int64_t alive_ns;     /* when it last answered a probe */
    uint64_t alive_calls; /* how many calls it had begun then */
} pyc_member;

/* What is known to be wrong. With the node's lock. */
typedef struct {
    bool is_closed, is_retired;
    int32_t awaited_rank; /* by a stalled transfer, as of `awaited_ns` */
    int64_t awaited_ns;
    bool has_failed, was_reported;
    pyc_failure failure;
    int32_t dead_rank; /* the first to die, or PYC_NOBODY */
    int64_t death_ns;
    pyc_error loss_elsewhere; /* the latest that a call in another group has reported */
} pyc_health;

/* Calls run one at a time, in the order of their tickets. */
typedef struct {
    _Atomic uint64_t next_ticket, serving;
    pyc_eventcount eventcount;
    _Atomic int interruptions; /* threads inside the interrupt check; spares calls a look at TLS */
} pyc_turns;

struct pyc_group {
    /* Constant once the group has been created. */
    pyc_context *node;
    uint64_t id;
    int32_t rank, size;
    int64_t timeout_ns;
    unsigned fork_generation;
    bool is_crowded, uses_shared_memory;
    pyc_member *members;
    int32_t *rank_of_peer; /* PYC_NOBODY for those outside */
    pyc_topology topology;
    int32_t *topology_words;

    pyc_turns turns;
    pyc_queue queue;
    pyc_mailbox mailbox;
    /* Set when health is worth a look, so that a call in a sound group takes no lock. */
    _Atomic bool is_troubled;

    /* Used in turn. */
    pyc_channel channel;
    pyc_segment segment; /* without memory unless all ranks share a host and a segment */
    pyc_workspace workspace;
    void (*on_delay)(void *context); /* of a prompt call, until it has run */
    void *delay_context;
    pyc_recorder recorder;
    pyc_journal *journal; /* NULL unless the group is traced */

    /* With the node's lock; the thread in turn may also use `wake_fd` without it. */
    pyc_group *next;
    pyc_health health;
    int wake_fd;
};

/* A group that the node knows, but that has not yet met its members. */
pyc_status pyc_group_allocate(pyc_context *node, const pyc_group_options *options,
                              pyc_group **group);
/* The socket to a rank on a channel, or -1 while it is being connected. */
int pyc_group_claim_socket(pyc_group *group, int32_t rank, pyc_channel channel, bool is_unix);
/* Takes over the socket, which is a Unix one just if the two share memory. */
pyc_status pyc_group_open_link(const pyc_group *group, int32_t rank, int fd, pyc_link **link);

static inline bool pyc_group_shares_memory_with(const pyc_group *group, int32_t rank) {
    return group->uses_shared_memory &&
           pyc_context_is_local(group->node, group->members[rank].peer);
}

/* In turn. */
void pyc_group_close_links(pyc_group *group);
void pyc_group_drop_segment(pyc_group *group);

static inline void pyc_group_note_delay(pyc_group *group) {
    void (*on_delay)(void *) = group->on_delay;
    group->on_delay = NULL;
    if (on_delay)
        on_delay(group->delay_context);
}

/* Runs a recorded call on the segment or over links. In turn; in group_call.c. */
pyc_status pyc_group_execute(pyc_group *group, const pyc_call *call,
                             const pyc_signature *signature);
/* Records the signature, and runs the call unless it is NULL. In turn. */
pyc_status pyc_group_run_in_turn(pyc_group *group, const pyc_call *call, pyc_signature *signature);
/* Takes a turn for that. */
pyc_status pyc_group_submit(pyc_group *group, const pyc_call *call, pyc_signature *signature);

#endif
