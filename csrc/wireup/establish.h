/* Dials, accepts and authenticates connections. For the service thread, with the context's lock. */
#ifndef PYC_WIREUP_ESTABLISH_H
#define PYC_WIREUP_ESTABLISH_H

#include "wireup/connection.h"

void pyc_establish_accept(pyc_context *context, pyc_socket_kind kind);
/* Reads what has come of a connection's handshake. */
void pyc_establish_serve(pyc_context *context, pyc_connection *connection);
/* Dials and expires what is due. Returns when to call again, or INT64_MAX. */
int64_t pyc_establish_tend(pyc_context *context);

#endif
