/* What a group knows about deaths, departures and failures, and how that news spreads.
 *
 * Each member has control links to those 1, 2, 4, ... ranks away on either side, and passes the
 * first death and the first failure on over all its links. So the first cause reaches everybody,
 * ahead of the news that some neighbour gave up because of it. */
#ifndef PYC_FAULT_MEMBERSHIP_H
#define PYC_FAULT_MEMBERSHIP_H

#include "fault/recorder.h"
#include "msg/team.h"

#include <stdatomic.h>

typedef struct {
    uint64_t sequence; /* the first call that cannot succeed */
    pyc_error error;
} pyc_failure;

/* The answer to a probe. */
typedef struct {
    uint64_t calls; /* that the rank has begun */
    int32_t awaited_rank;
    uint16_t is_blocked;
    uint16_t is_member; /* 0 if it has not created the group yet, or has left it */
    pyc_signature blocked_in;
} pyc_activity;

/* What a roll call has found out about one rank. */
typedef struct {
    int32_t rank;
    uint32_t has_left;
    uint64_t roll_call; /* its number */
    pyc_activity activity;
} pyc_report;

typedef struct {
    uint64_t count;
    pyc_report each[(PYC_NOTE_BYTES - sizeof(uint64_t)) / sizeof(pyc_report)];
} pyc_reports;

typedef enum {
    PYC_TOPIC_PROBE,    /* excerpt: the sender is waiting; do our calls agree? */
    PYC_TOPIC_FAREWELL, /* excerpt: it makes no more calls. The answer follows any failure. */
    PYC_TOPIC_DEATH,    /* dead_peer; passed on once by each member */
    PYC_TOPIC_FAILURE,  /* failure; passed on once by each member */
    PYC_TOPIC_NOTE,     /* note; kept for a layer above */
    PYC_TOPIC_RETIRED,  /* before a farewell: the sender may be going on in another group */
    PYC_TOPIC_CAUSE,    /* failure; before a farewell: what it last suffered in another group */
    PYC_TOPIC_REPORTS,  /* reports; each is passed on once by each member */
    PYC_TOPIC_COUNT,
} pyc_topic;

/* The body of a control message. */
typedef union {
    pyc_note note; /* the largest comes first, so that an initializer zeroes all */
    pyc_failure failure;
    pyc_excerpt excerpt;
    pyc_activity activity;
    pyc_reports reports;
    int32_t dead_peer;
} pyc_news;

_Static_assert(sizeof(pyc_news) == PYC_NOTE_BYTES, "it is a control message's body");

typedef struct {
    pyc_excerpt *farewell; /* its last calls, once it has left */
    pyc_note *note;        /* its latest */
    pyc_error *cause;      /* the loss in another group that came before its farewell */
    bool has_retired;
    bool has_died;    /* known only of the first, unless the group keeps going */
    bool owes_answer; /* to this rank's farewell */
    int64_t alive_ns; /* when it last answered a probe */
    pyc_activity activity;

    /* See roll_call.h. The two versions are values of `report_version`. */
    pyc_report report;
    uint64_t heard_version; /* when `report` came */
    uint64_t told_version;  /* it has been sent the reports up to this */
} pyc_member;

typedef struct {
    const pyc_team *team;
    bool keeps_going; /* its transfers outlast a death. Set before it is joined. */
    pyc_recorder recorder;
    /* Set when the rest is worth a look, so that a call in a sound group takes no lock. */
    _Atomic bool is_troubled;
    _Atomic bool is_closed; /* set with the context's lock */

    /* With the context's lock. */
    pyc_listener listener;
    pyc_member *members;
    pthread_cond_t answered;
    bool is_retired;
    pyc_signature blocked_in; /* the call that had stalled at `blocked_ns` */
    int64_t blocked_ns;
    int32_t awaited_rank; /* by that call */
    bool has_failed;
    bool is_final; /* the failure has ended a call here, so no other goes on */
    bool was_seen; /* the program has been given it */
    pyc_failure failure;
    int32_t dead_rank; /* the first to die, or PYC_NOBODY */
    int64_t death_ns;
    pyc_error loss_elsewhere; /* the latest that has ended a call in another group */
    uint64_t roll_call;       /* the number of the latest */
    int64_t roll_call_ns;     /* when that began here */
    uint64_t report_version;  /* counts the reports that were new */
    int64_t reported_ns;      /* when the latest of them came */
} pyc_membership;

static inline bool pyc_membership_is_troubled(const pyc_membership *membership) {
    return atomic_load_explicit(&membership->is_troubled, memory_order_relaxed);
}

static inline void pyc_membership_lock(const pyc_membership *membership) {
    pyc_context_lock(membership->team->context);
}

static inline void pyc_membership_unlock(const pyc_membership *membership) {
    pyc_context_unlock(membership->team->context);
}

/* ---- Without the context's lock ---- */

/* `membership` is zeroed. Destroy it whatever the outcome. */
pyc_status pyc_membership_join(pyc_membership *membership, const pyc_team *team, bool is_traced);
/* Refuses new calls. Returns whether it did so already. */
bool pyc_membership_close(pyc_membership *membership);
/* Waits until the neighbours have compared their calls with this rank's last ones. Returns a
 * mismatch that the program has not seen. */
pyc_status pyc_membership_leave(pyc_membership *membership);
void pyc_membership_destroy(pyc_membership *membership);

/* Breaks the group on all ranks for a cause in this process, unless it is broken already. Gives the
 * group's failure, for the calls that end with it. */
pyc_error pyc_membership_abort(pyc_membership *membership, const pyc_error *cause);
/* Says that a call's error has reached the program. */
void pyc_membership_note_seen(pyc_membership *membership, const pyc_error *error, bool of_transfer);
/* Breaks the group for a shrink, and gives its failure. The others are told of the loss that led to
 * it, if there was one. */
pyc_error pyc_membership_retire(pyc_membership *membership);
void pyc_membership_post_note(pyc_membership *membership, int32_t rank, const pyc_note *note);
/* Lists the ranks from which a note has come, and returns their number. */
int32_t pyc_membership_note_senders(pyc_membership *membership, int32_t *ranks);
pyc_member_state pyc_membership_state_of(pyc_membership *membership, int32_t rank);
/* Gives that error to any member of the group that waits for this process to create it. */
void pyc_membership_abandon(pyc_context *context, uint64_t scope, const pyc_error *error);

/* ---- With it ---- */

/* Breaks the group on all ranks from call `sequence` on, unless it is broken already. */
void pyc_membership_fail(pyc_membership *membership, uint64_t sequence, const pyc_error *error);
/* Makes the group's failure final, and this thread's last error. */
pyc_status pyc_membership_conclude(pyc_membership *membership);
/* That of the context's first group, from which the others are made. NULL for that group itself,
 * and once the caller knows it to be broken. */
pyc_membership *pyc_membership_parent(const pyc_membership *membership);
void pyc_membership_probe(pyc_membership *membership, int32_t rank);
/* Probes the neighbours, and has the others report. Gives the number for a pyc_roll_call. */
uint64_t pyc_membership_call_roll(pyc_membership *membership);
/* Fails the group if the rank's calls differ from this one's. */
void pyc_membership_compare(pyc_membership *membership, int32_t rank, const pyc_excerpt *excerpt);

#endif
