/* Certainty that a process has ended. One that is killed with bytes unread resets its TCP links,
 * which a firewall can do too. So neighbours on different hosts also keep a connection that never
 * carries a byte, and that only the other's kernel closes in order. With the node's lock. */
#ifndef PYC_ENGINE_LIFELINE_H
#define PYC_ENGINE_LIFELINE_H

#include "api/group.h"

void pyc_lifelines_connect(pyc_group *group);
/* A process that leaves in order may have finished the job without the other, so it sends a byte.
 */
void pyc_lifelines_announce_closing(const pyc_context *node);
/* False if it is known to have left in order, and until all that it sent has been read. */
bool pyc_peer_has_surely_gone(const pyc_context *node, int32_t peer);

#endif
