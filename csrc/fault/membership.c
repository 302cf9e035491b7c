#include "fault/membership.h"

#include "base/error.h"
#include "base/thread.h"
#include "base/wait.h"
#include "fault/describe.h"
#include "fault/roll_call.h"
#include "wireup/control.h"
#include "wireup/lifeline.h"

#include <stdlib.h>

/* A frozen neighbour delays a farewell by this much. */
#define FAREWELL_NS (250 * PYC_MS)
/* A roll call that is younger than this serves a further asker too. */
#define FRESH_NS (250 * PYC_MS)

static const pyc_listener_methods LISTENER;

static pyc_membership *membership_of(pyc_listener *listener) {
    return PYC_CONTAINER_OF(listener, pyc_membership, listener);
}

/* NULL if that listener of the context is something else. */
static pyc_membership *membership_at(pyc_list *node) {
    pyc_listener *listener = PYC_CONTAINER_OF(node, pyc_listener, node);
    return listener->methods == &LISTENER ? membership_of(listener) : NULL;
}

static void raise_alarm(pyc_membership *self) {
    /* Relaxed: it only sends readers to the lock. */
    atomic_store_explicit(&self->is_troubled, true, memory_order_relaxed);
    pyc_context_report_news(self->team->context, self->team->scope);
}

/* ---- Telling the others ---- */

static pyc_control_message message_of(uint64_t scope, pyc_topic topic, const pyc_news *news) {
    pyc_control_message message = {.kind = topic == PYC_TOPIC_PROBE      ? PYC_CONTROL_POLL
                                           : topic == PYC_TOPIC_FAREWELL ? PYC_CONTROL_QUERY
                                                                         : PYC_CONTROL_NOTICE,
                                   .topic = topic,
                                   .scope = scope};
    memcpy(message.body, news, sizeof message.body);
    return message;
}

static void tell(const pyc_membership *self, int32_t rank, pyc_topic topic, const pyc_news *news) {
    pyc_control_message message = message_of(self->team->scope, topic, news);
    pyc_control_send(self->team->context, self->team->peers[rank], &message);
}

static bool is_neighbour(const pyc_membership *self, int32_t rank) {
    return pyc_team_remote(self->team, rank)->control != NULL;
}

static void tell_neighbours(const pyc_membership *self, pyc_topic topic, const pyc_news *news) {
    for (int32_t rank = 0; rank < self->team->size; rank++) {
        if (is_neighbour(self, rank))
            tell(self, rank, topic, news);
    }
}

static pyc_news news_of_failure(uint64_t sequence, const pyc_error *error) {
    pyc_news news = {0};
    news.failure = (pyc_failure){sequence, *error};
    return news;
}

static pyc_news news_of_calls(const pyc_membership *self) {
    pyc_news news = {0};
    pyc_recorder_excerpt(&self->recorder, &news.excerpt);
    return news;
}

static pyc_news news_of_death(const pyc_membership *self, int32_t rank) {
    pyc_news news = {0};
    news.dead_peer = self->team->peers[rank];
    return news;
}

static void repeat_news(const pyc_membership *self, int32_t rank) {
    if (self->dead_rank != PYC_NOBODY) {
        pyc_news news = news_of_death(self, self->dead_rank);
        tell(self, rank, PYC_TOPIC_DEATH, &news);
        for (int32_t dead = 0; self->keeps_going && dead < self->team->size; dead++) {
            if (dead == self->dead_rank || !self->members[dead].has_died)
                continue;
            news = news_of_death(self, dead);
            tell(self, rank, PYC_TOPIC_DEATH, &news);
        }
    }
    if (self->has_failed) {
        pyc_news news = news_of_failure(self->failure.sequence, &self->failure.error);
        tell(self, rank, PYC_TOPIC_FAILURE, &news);
    }
}

static void connect_lifelines(const pyc_team *team) {
    for (int64_t distance = 1; distance < team->size; distance *= 2)
        pyc_lifeline_want(team->context,
                          team->peers[pyc_ring_step(team->rank, distance, team->size)]);
}

void pyc_membership_probe(pyc_membership *self, int32_t rank) {
    pyc_news news = news_of_calls(self);
    tell(self, rank, PYC_TOPIC_PROBE, &news);
}

void pyc_membership_post_note(pyc_membership *self, int32_t rank, const pyc_note *note) {
    pyc_membership_lock(self);
    tell(self, rank, PYC_TOPIC_NOTE, &(pyc_news){.note = *note});
    pyc_membership_unlock(self);
}

static void abandon(pyc_context *context, uint64_t scope, const pyc_error *error) {
    pyc_news news = news_of_failure(0, error);
    pyc_control_message notice = message_of(scope, PYC_TOPIC_FAILURE, &news);
    pyc_control_abandon_scope(context, &notice);
}

void pyc_membership_abandon(pyc_context *context, uint64_t scope, const pyc_error *error) {
    pyc_context_lock(context);
    abandon(context, scope, error);
    pyc_context_unlock(context);
}

/* ---- Roll calls ---- */

static pyc_activity own_activity(const pyc_membership *self) {
    return (pyc_activity){.calls = pyc_recorder_calls(&self->recorder),
                          .is_blocked = pyc_now_ns() - self->blocked_ns < 4 * PYC_TICK_NS,
                          .awaited_rank = self->awaited_rank,
                          .is_member = true,
                          .blocked_in = self->blocked_in};
}

/* A neighbour that is outside the group cannot report on itself. */
static void report_outsider(pyc_membership *self, int32_t rank) {
    const pyc_member *member = &self->members[rank];
    bool has_left = member->farewell || pyc_team_remote(self->team, rank)->gone_ns;
    if (has_left || (member->alive_ns >= self->roll_call_ns && !member->activity.is_member))
        pyc_roll_call_keep(
            self, &(pyc_report){.rank = rank, .has_left = has_left, .roll_call = self->roll_call});
}

static void probe_neighbours(pyc_membership *self) {
    for (int32_t rank = 0; rank < self->team->size; rank++) {
        if (pyc_roll_call_are_neighbours(self->team, self->team->rank, rank)) {
            pyc_membership_probe(self, rank);
            report_outsider(self, rank);
        }
    }
}

static void take_part(pyc_membership *self, uint64_t roll_call) {
    self->roll_call = roll_call;
    self->roll_call_ns = pyc_now_ns();
    pyc_roll_call_keep(self, &(pyc_report){.rank = self->team->rank,
                                           .roll_call = roll_call,
                                           .activity = own_activity(self)});
    probe_neighbours(self);
}

static bool roll_call_is_fresh(const pyc_membership *self) {
    return self->roll_call && pyc_now_ns() - self->roll_call_ns < FRESH_NS;
}

uint64_t pyc_membership_call_roll(pyc_membership *self) {
    if (pyc_roll_call_needs_reports(self->team) && !roll_call_is_fresh(self))
        take_part(self, self->roll_call + 1);
    else
        probe_neighbours(self);
    return self->roll_call;
}

static void hear_reports(pyc_membership *self, int32_t sender, const pyc_reports *reports) {
    for (const pyc_report *each = reports->each; each < reports->each + reports->count; each++) {
        const pyc_report *before = &self->members[each->rank].report;
        /* It has joined since the last roll call, and so takes an old number for a new one. */
        bool is_behind = each->rank == sender && before->roll_call && !before->activity.is_member &&
                         !roll_call_is_fresh(self);
        if (each->roll_call > self->roll_call || is_behind)
            take_part(self, PYC_MAX(each->roll_call, self->roll_call + 1));
        if (each->rank != self->team->rank)
            pyc_roll_call_keep(self, each);
    }
}

/* Reports would fill a frozen neighbour's socket, so they wait until it has answered its probes. */
static void pass_reports_on(pyc_listener *listener) {
    pyc_membership *self = membership_of(listener);
    for (int32_t rank = 0; self->report_version && rank < self->team->size; rank++) {
        if (self->members[rank].told_version == self->report_version ||
            !pyc_roll_call_are_neighbours(self->team, self->team->rank, rank) ||
            pyc_team_remote(self->team, rank)->unanswered_polls)
            continue;
        pyc_news news = {0};
        for (int32_t next = 0; pyc_roll_call_next_batch(self, rank, &next, &news.reports);)
            tell(self, rank, PYC_TOPIC_REPORTS, &news);
        self->members[rank].told_version = self->report_version;
    }
}

/* ---- Failures ---- */

void pyc_membership_fail(pyc_membership *self, uint64_t sequence, const pyc_error *error) {
    if (self->has_failed)
        return;
    self->has_failed = true;
    pyc_news news = news_of_failure(sequence, error);
    self->failure = news.failure;
    tell_neighbours(self, PYC_TOPIC_FAILURE, &news);
    connect_lifelines(self->team); /* the cause may have reset them, and a shrink will need them */
    raise_alarm(self);
}

static void fail_here(pyc_membership *self, const pyc_error *cause) {
    pyc_error named =
        pyc_describe_own_failure(self->team->context, self->team->names[self->team->rank], cause);
    uint64_t calls = pyc_recorder_calls(&self->recorder);
    pyc_membership_fail(self, calls ? calls - 1 : 0, &named);
}

static bool is_loss(const pyc_error *error) {
    return error->status == PYC_ERROR_PEER_LOST || error->status == PYC_ERROR_TIMEOUT;
}

pyc_status pyc_membership_conclude(pyc_membership *self) {
    if (!self->is_final && is_loss(&self->failure.error)) {
        PYC_LIST_FOR_EACH (node, &self->team->context->listeners) {
            if (membership_at(node))
                membership_at(node)->loss_elsewhere = self->failure.error;
        }
    }
    self->is_final = true;
    return pyc_fail_with(&self->failure.error);
}

pyc_error pyc_membership_abort(pyc_membership *self, const pyc_error *cause) {
    pyc_membership_lock(self);
    fail_here(self, cause);
    self->is_final = true;
    pyc_error failure = self->failure.error;
    pyc_membership_unlock(self);
    return failure;
}

void pyc_membership_note_seen(pyc_membership *self, const pyc_error *error, bool of_transfer) {
    pyc_membership_lock(self);
    /* This rank is about to give up, so the others must hear the first cause. */
    if (of_transfer && error->status == PYC_ERROR_PEER_LOST && !self->is_closed)
        pyc_membership_fail(self, pyc_recorder_calls(&self->recorder), error);
    self->was_seen |= error->status == PYC_ERROR_MISMATCH;
    pyc_membership_unlock(self);
}

pyc_error pyc_membership_retire(pyc_membership *self) {
    static const pyc_error shrinking = {.status = PYC_ERROR_PEER_LOST,
                                        .message = "it is making a new group, as shrink_group() "
                                                   "and grow_group() do. Make the same call too."};
    pyc_membership_lock(self);
    self->is_retired = true;
    pyc_error reason =
        is_loss(&self->loss_elsewhere)
            ? self->loss_elsewhere
            : pyc_describe_own_failure(self->team->context, self->team->names[self->team->rank],
                                       &shrinking);
    pyc_membership_fail(self, pyc_recorder_calls(&self->recorder), &reason);
    self->is_final = self->was_seen = true;
    reason = self->failure.error;
    pyc_membership_unlock(self);
    return reason;
}

pyc_membership *pyc_membership_parent(const pyc_membership *self) {
    PYC_LIST_FOR_EACH (node, &self->team->context->listeners) {
        pyc_membership *oldest = membership_at(node);
        if (oldest)
            return oldest != self && !oldest->is_final ? oldest : NULL;
    }
    return NULL;
}

void pyc_membership_compare(pyc_membership *self, int32_t rank, const pyc_excerpt *excerpt) {
    pyc_signature own, their;
    if (!self->has_failed &&
        pyc_recorder_first_difference(&self->recorder, excerpt, &own, &their)) {
        pyc_error error = pyc_describe_mismatch(self->team, &own, rank, &their);
        pyc_membership_fail(self, own.sequence, &error);
    }
}

int32_t pyc_membership_note_senders(pyc_membership *self, int32_t *ranks) {
    int32_t count = 0;
    pyc_membership_lock(self);
    for (int32_t rank = 0; rank < self->team->size; rank++) {
        if (self->members[rank].note)
            ranks[count++] = rank;
    }
    pyc_membership_unlock(self);
    return count;
}

pyc_member_state pyc_membership_state_of(pyc_membership *self, int32_t rank) {
    const pyc_team *team = self->team;
    pyc_membership_lock(self);
    const pyc_member *member = &self->members[rank];
    pyc_member_state state = {
        .has_ended = member->farewell ? !member->has_retired
                                      : pyc_peer_has_surely_gone(team->context, team->peers[rank]),
        .is_unreachable = pyc_team_remote(team, rank)->gone_ns || member->farewell,
        .answered_ns = member->alive_ns};
    if (member->note)
        state.note = *member->note;
    pyc_membership_unlock(self);
    return state;
}

/* ---- Hearing from the others ---- */

static void note_death(pyc_membership *self, int32_t peer) {
    int32_t rank = self->team->rank_of_peer[peer];
    if (rank == PYC_NOBODY || self->members[rank].farewell || self->members[rank].has_died ||
        (self->dead_rank != PYC_NOBODY && !self->keeps_going))
        return;
    self->members[rank].has_died = true;
    if (self->dead_rank == PYC_NOBODY) {
        self->dead_rank = rank;
        self->death_ns = pyc_now_ns();
    }
    pyc_news news = news_of_death(self, rank);
    tell_neighbours(self, PYC_TOPIC_DEATH, &news);
    raise_alarm(self);
}

static bool are_valid(const pyc_team *team, const pyc_reports *reports) {
    for (uint64_t i = 0; i < reports->count; i++) {
        if (i == PYC_LENGTH(reports->each) || reports->each[i].rank < 0 ||
            reports->each[i].rank >= team->size)
            return false;
    }
    return true;
}

static bool is_valid(const pyc_team *team, uint32_t topic, const pyc_news *news) {
    const pyc_error *error = &news->failure.error;
    if (topic == PYC_TOPIC_FAILURE || topic == PYC_TOPIC_CAUSE)
        return error->status >= PYC_ERROR_MISMATCH && error->status <= PYC_ERROR_SYSTEM &&
               error->rank_count >= 0 && error->rank_count <= PYC_ERROR_MAX_RANKS &&
               memchr(error->message, 0, sizeof error->message);
    if (topic == PYC_TOPIC_DEATH)
        return news->dead_peer >= 0 && news->dead_peer < team->context->peer_count;
    return topic == PYC_TOPIC_REPORTS ? are_valid(team, &news->reports) : topic < PYC_TOPIC_COUNT;
}

/* Without memory the news is lost. A departure then shows later, as a link that has closed. */
static void *keep(void *kept, const void *news, size_t bytes) {
    return kept || (kept = malloc(bytes)) ? memcpy(kept, news, bytes) : NULL;
}

static void hear(pyc_membership *self, int32_t rank, uint32_t topic, const pyc_news *news) {
    pyc_member *member = &self->members[rank];
    if (topic == PYC_TOPIC_PROBE || topic == PYC_TOPIC_FAREWELL) {
        repeat_news(self, rank); /* its control link may be younger than the news */
        pyc_membership_compare(self, rank, &news->excerpt);
    }
    if (topic == PYC_TOPIC_FAREWELL && !member->farewell) {
        member->farewell = keep(NULL, &news->excerpt, sizeof news->excerpt);
        raise_alarm(self);
    } else if (topic == PYC_TOPIC_RETIRED) {
        member->has_retired = true;
    } else if (topic == PYC_TOPIC_CAUSE) {
        member->cause = keep(member->cause, &news->failure.error, sizeof *member->cause);
    } else if (topic == PYC_TOPIC_NOTE) {
        member->note = keep(member->note, &news->note, sizeof *member->note);
    } else if (topic == PYC_TOPIC_REPORTS) {
        hear_reports(self, rank, &news->reports);
    } else if (topic == PYC_TOPIC_DEATH) {
        note_death(self, news->dead_peer);
    } else if (topic == PYC_TOPIC_FAILURE) {
        pyc_membership_fail(self, news->failure.sequence, &news->failure.error);
    }
}

static bool on_message(pyc_listener *listener, int32_t peer, const pyc_control_message *message,
                       pyc_control_message *answer) {
    pyc_membership *self = membership_of(listener);
    pyc_news news;
    memcpy(&news, message->body, sizeof news);
    int32_t rank = self->team->rank_of_peer[peer];
    if (!is_valid(self->team, message->topic, &news))
        return false;
    if (rank == PYC_NOBODY)
        return true;
    if (message->kind != PYC_CONTROL_ANSWER) {
        hear(self, rank, message->topic, &news);
        pyc_activity activity = own_activity(self);
        memcpy(answer->body, &activity, sizeof activity);
    } else if (message->topic == PYC_TOPIC_PROBE) {
        self->members[rank].alive_ns = pyc_now_ns();
        self->members[rank].activity = news.activity;
        report_outsider(self, rank);
        pyc_roll_call_catch_up(self, rank);
    } else {
        self->members[rank].owes_answer = false;
        pthread_cond_signal(&self->answered);
    }
    return true;
}

static void on_peer_gone(pyc_listener *listener, int32_t peer, bool has_died) {
    if (has_died)
        note_death(membership_of(listener), peer);
    pthread_cond_signal(&membership_of(listener)->answered);
}

static void on_reconnected(pyc_listener *listener, int32_t peer) {
    pyc_membership *self = membership_of(listener);
    int32_t rank = self->team->rank_of_peer[peer];
    if (rank != PYC_NOBODY) {
        repeat_news(self, rank);
        self->members[rank].told_version = 0;
        pyc_roll_call_catch_up(self, rank);
    }
    connect_lifelines(self->team);
}

static void on_failure(pyc_listener *listener, const pyc_error *error) {
    fail_here(membership_of(listener), error);
}

static const pyc_listener_methods LISTENER = {.on_message = on_message,
                                              .on_peer_gone = on_peer_gone,
                                              .on_reconnected = on_reconnected,
                                              .on_failure = on_failure,
                                              .on_timer = pass_reports_on};

/* ---- Joining and leaving ---- */

pyc_status pyc_membership_join(pyc_membership *self, const pyc_team *team, bool is_traced) {
    self->team = team;
    self->dead_rank = PYC_NOBODY;
    self->listener = (pyc_listener){.methods = &LISTENER, .scope = team->scope};
    pyc_steady_condition_init(&self->answered);
    self->members = calloc((size_t)team->size, sizeof *self->members);
    self->is_closed = !self->members || !pyc_recorder_init(&self->recorder, is_traced);
    if (self->is_closed)
        return pyc_fail_errno("allocate a group");

    pyc_membership_lock(self);
    pyc_list_insert_before(&team->context->listeners, &self->listener.node);
    for (int64_t distance = 1; distance < team->size; distance *= 2) {
        pyc_connection_want_control(team->context,
                                    team->peers[pyc_ring_step(team->rank, distance, team->size)]);
        pyc_connection_want_control(team->context,
                                    team->peers[pyc_ring_step(team->rank, -distance, team->size)]);
    }
    connect_lifelines(team);
    pyc_membership_unlock(self);
    return PYC_OK;
}

bool pyc_membership_close(pyc_membership *self) {
    pyc_membership_lock(self);
    bool was_closed = self->is_closed;
    self->is_closed = true;
    raise_alarm(self);
    pyc_membership_unlock(self);
    return was_closed;
}

static void say_farewell(pyc_membership *self) {
    for (int32_t rank = 0; rank < self->team->size; rank++) {
        pyc_member *member = &self->members[rank];
        if (member->farewell)
            pyc_membership_compare(self, rank, member->farewell);
        member->owes_answer = is_neighbour(self, rank);
        /* It may have had no link, or not yet the group, and would take this for a plain exit. */
        if (member->owes_answer)
            repeat_news(self, rank);
    }
    pyc_news news = news_of_failure(0, &self->loss_elsewhere);
    if (self->is_retired)
        tell_neighbours(self, PYC_TOPIC_RETIRED, &news);
    else if (!self->has_failed && is_loss(&self->loss_elsewhere))
        tell_neighbours(self, PYC_TOPIC_CAUSE, &news);
    news = news_of_calls(self);
    tell_neighbours(self, PYC_TOPIC_FAREWELL, &news);
}

static void await_answers(pyc_membership *self) {
    struct timespec deadline = pyc_timespec(pyc_now_ns() + FAREWELL_NS);
    for (int32_t rank = 0; rank < self->team->size; rank++) {
        while (self->members[rank].owes_answer && is_neighbour(self, rank)) {
            if (pthread_cond_timedwait(&self->answered, &self->team->context->lock, &deadline) != 0)
                return;
        }
    }
}

/* A rank that only sends can finish a call that `other` never makes. */
static void check_surplus(pyc_membership *self, int32_t rank, const pyc_excerpt *excerpt,
                          int32_t other, uint64_t other_calls) {
    for (uint64_t i = 0; i < pyc_excerpt_length(excerpt) && !self->has_failed; i++) {
        const pyc_signature *call = &excerpt->latest[i];
        if (call->sequence >= other_calls && !(call->collective & PYC_SIGNATURE_REFUSED_BIT)) {
            pyc_error error = pyc_describe_surplus(self->team, rank, call, other);
            pyc_membership_fail(self, call->sequence, &error);
        }
    }
}

pyc_status pyc_membership_leave(pyc_membership *self) {
    const pyc_team *team = self->team;
    pyc_membership_lock(self);
    say_farewell(self);
    await_answers(self);
    pyc_excerpt own;
    pyc_recorder_excerpt(&self->recorder, &own);
    for (int32_t rank = 0; rank < team->size; rank++) {
        const pyc_excerpt *their = self->members[rank].farewell;
        if (their) {
            check_surplus(self, team->rank, &own, rank, their->calls);
            check_surplus(self, rank, their, team->rank, own.calls);
        }
    }
    /* Members that come to the group's creation only now would wait for this one in vain. */
    if (self->has_failed && own.calls <= 1 && !self->is_retired)
        abandon(team->context, team->scope, &self->failure.error);
    pyc_list_remove(&self->listener.node);
    pyc_connections_end_scope(team->context, team->scope);
    bool is_news =
        self->has_failed && !self->was_seen && self->failure.error.status == PYC_ERROR_MISMATCH;
    pyc_status status = is_news ? pyc_membership_conclude(self) : PYC_OK;
    pyc_membership_unlock(self);
    return status;
}

void pyc_membership_destroy(pyc_membership *self) {
    for (int32_t rank = 0; self->members && rank < self->team->size; rank++) {
        free(self->members[rank].farewell);
        free(self->members[rank].note);
        free(self->members[rank].cause);
    }
    free(self->members);
    pyc_recorder_destroy(&self->recorder);
    pthread_cond_destroy(&self->answered);
}
