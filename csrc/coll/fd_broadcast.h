#ifndef PYC_ENGINE_HANDOVER_H
#define PYC_ENGINE_HANDOVER_H

#include "api/group.h"

/* Passes rank 0's *fd, or word that it is -1, to the other ranks, which share its host. The caller
 * closes it whatever the outcome. The sockets stay open for the channel's next use. In turn. */
pyc_status pyc_group_hand_down(pyc_group *group, pyc_channel channel,
                               const pyc_signature *signature, int64_t timeout_ns, int *fd);
void pyc_group_close_handover(pyc_group *group);

#endif
