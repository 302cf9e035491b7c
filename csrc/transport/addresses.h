/* Where to listen: this host's addresses, and the ports that the user allows. */
#ifndef PYC_TRANSPORT_ADDRESSES_H
#define PYC_TRANSPORT_ADDRESSES_H

#include "include/pyc10d.h"

enum { PYC_MOST_ADDRESSES = 8 };

typedef struct {
    char text[sizeof((pyc_peer *)0)->ip];
} pyc_ip;

typedef struct {
    pyc_ip ips[PYC_MOST_ADDRESSES];
    int count;
} pyc_ip_list;

/* Those that another host might reach, IPv4 first. */
pyc_status pyc_addresses_of_this_host(pyc_ip_list *list);
/* That of the first interface in PYC10D_SOCKET_IFNAME that has one; empty if it is unset. */
pyc_status pyc_address_chosen_by_user(pyc_ip *ip);
pyc_status pyc_address_of_loopback(pyc_ip *ip);
/* This end of a connection; empty for a Unix socket. */
pyc_ip pyc_address_of_socket(int fd);

/* On a free port of the range, or on any if `first_port` is 0. */
pyc_status pyc_listen_in_range(const char *ip, uint16_t first_port, uint16_t last_port, int *fd);

#endif
