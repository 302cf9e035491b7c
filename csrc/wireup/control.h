/* Messages over control links. Everything here is called with the node's lock. */
#ifndef PYC_ENGINE_CONTROL_H
#define PYC_ENGINE_CONTROL_H

#include "wireup/connection.h"

/* Never blocks: connects first if need be, and queues what the socket does not take. A message to
 * a peer that has gone is dropped. */
void pyc_control_send(pyc_context *node, int32_t peer, const pyc_message *message);

/* For connection.c. */
void pyc_control_open(pyc_context *node, pyc_connection *connection, bool has_dialled);
void pyc_control_serve(pyc_context *node, pyc_connection *connection);
void pyc_control_announce_closing(pyc_context *node, pyc_connection *connection);

#endif
