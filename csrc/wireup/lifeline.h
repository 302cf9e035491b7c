/* Certainty that a process has ended. One that is killed with bytes unread resets its TCP links,
 * which a firewall can do too. So neighbours on different hosts also keep a connection that never
 * carries a byte, and that only the other's kernel closes in order. With the context's lock. */
#ifndef PYC_WIREUP_LIFELINE_H
#define PYC_WIREUP_LIFELINE_H

#include "wireup/connection.h"

void pyc_lifeline_want(pyc_context *context, int32_t peer);
/* A process that leaves in order may have finished the job without the other, so it sends a byte.
 */
void pyc_lifelines_announce_closing(const pyc_context *context);
/* False if it is known to have left in order, and until all that it sent has been read. */
bool pyc_peer_has_surely_gone(const pyc_context *context, int32_t peer);
/* Whether this user's context with that id listens on this host. Without the lock; keeps errno. */
bool pyc_peer_listens_here(uint64_t id);

#endif
