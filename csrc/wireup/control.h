/* Messages over control links. All with the context's lock. */
#ifndef PYC_WIREUP_CONTROL_H
#define PYC_WIREUP_CONTROL_H

#include "wireup/connection.h"

/* Never blocks: connects first if need be, and queues what the socket does not take. A message to
 * a peer that has gone is dropped. */
void pyc_control_send(pyc_context *context, int32_t peer, const pyc_control_message *message);
/* From now on, whoever asks about the notice's scope is sent the notice. */
void pyc_control_abandon_scope(pyc_context *context, const pyc_control_message *notice);

/* ---- For the rest of wire-up ---- */

void pyc_control_open(pyc_context *context, pyc_connection *connection, bool has_dialled);
void pyc_control_serve(pyc_context *context, pyc_connection *connection);
void pyc_control_announce_closing(pyc_context *context, pyc_connection *connection);

#endif
