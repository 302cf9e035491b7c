/* What a group knows about deaths, departures and failures, and how that news spreads.
 *
 * Each member has control links to those 1, 2, 4, ... ranks away on either side, and passes the
 * first death and the first failure on over all its links. So the first cause reaches everybody,
 * ahead of the news that some neighbour gave up because of it.
 *
 * Everything here is called with the node's lock. */
#ifndef PYC_ENGINE_HEALTH_H
#define PYC_ENGINE_HEALTH_H

#include "api/group.h"

void pyc_health_join(pyc_group *group);
/* Refuses new calls and ends any in progress. Returns whether the group was closed already. */
bool pyc_health_close(pyc_group *group);
/* Fails the group because it is closed during a call. */
void pyc_health_abandon_call(pyc_group *group);
void pyc_health_say_farewell(pyc_group *group);
bool pyc_health_farewell_is_noted(const pyc_group *group);
/* Returns a mismatch that no call has reported. */
pyc_status pyc_health_leave(pyc_group *group);

/* Breaks the group on all ranks from call `sequence` on, unless it is broken already. */
void pyc_health_fail(pyc_group *group, uint64_t sequence, const pyc_error *error);
/* The same, for an error whose cause is this process. */
void pyc_health_fail_here(pyc_group *group, const pyc_error *error);
void pyc_health_fail_node(pyc_context *node, const pyc_error *error);
/* Breaks the group for a shrink. The others are told of the loss that led to it, if there was one.
 */
void pyc_health_retire(pyc_group *group);
/* The node's first group, from which the others are made. NULL for that group itself, and once the
 * caller knows it to be broken. */
pyc_group *pyc_health_parent(const pyc_group *group);
/* Makes the group's failure this thread's last error. */
pyc_status pyc_health_report(pyc_group *group);

void pyc_health_probe(pyc_group *group, int32_t rank);
/* Fails the group if the rank's calls differ from this one's. */
void pyc_health_compare(pyc_group *group, int32_t rank, const pyc_excerpt *excerpt);

/* News from the connections. */
void pyc_health_hear(pyc_context *node, int32_t peer, const pyc_message *message);
void pyc_health_peer_has_gone(pyc_context *node, int32_t peer, bool has_died);
/* Sends again what a reset of the control link may have lost. */
void pyc_health_repeat_news(pyc_context *node, int32_t peer);
void pyc_health_wake(pyc_context *node, uint64_t group_id);

#endif
