/* The service thread. It sleeps in epoll, and runs only to connect or to hear a control message.
 * Both functions are called without the context's lock. */
#ifndef PYC_WIREUP_SERVICE_H
#define PYC_WIREUP_SERVICE_H

#include "wireup/context.h"

pyc_status pyc_service_start(pyc_context *context);
/* Also says goodbye to the peers, and closes every socket that has not been claimed. */
void pyc_service_stop(pyc_context *context);

#endif
