/* Passes the descriptor of a host's lowest rank, or word that it has none, to its other ranks, down
 * a binomial tree of Unix sockets. A resumable state machine that never waits. */
#ifndef PYC_COLL_FD_BROADCAST_H
#define PYC_COLL_FD_BROADCAST_H

#include "msg/worker.h"

typedef struct {
    const pyc_team *team;
    const pyc_topology *topology;
    pyc_channel channel;
    /* By the logarithm of the distance, and -1 until claimed. They stay open for the next use. */
    int sockets[32];
    int *fd;
    int level; /* of the parent until `has_heard`, and then of the next child */
    bool has_heard;
} pyc_fd_broadcast;

void pyc_fd_broadcast_init(pyc_fd_broadcast *broadcast, const pyc_team *team,
                           const pyc_topology *topology, pyc_channel channel);
void pyc_fd_broadcast_close(pyc_fd_broadcast *broadcast);
/* The caller closes *fd whatever the outcome. */
void pyc_fd_broadcast_begin(pyc_fd_broadcast *broadcast, int *fd);
pyc_progress pyc_fd_broadcast_step(pyc_fd_broadcast *broadcast, pyc_need *need);

#endif
