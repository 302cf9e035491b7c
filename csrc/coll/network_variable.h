/* The variable by which a user tells the cost model about the network. */
#ifndef PYC_COLL_NETWORK_VARIABLE_H
#define PYC_COLL_NETWORK_VARIABLE_H

#include "schedule/topology.h"

#define PYC_NETWORK_VARIABLE "PYC10D_NETWORK"

/* Reads a latency, a bandwidth or both, as in "50us,25Gbit/s". What is not given stays as it is. */
pyc_status pyc_network_parse(const char *text, pyc_network *network);

#endif
