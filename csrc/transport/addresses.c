#include "transport/addresses.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "transport/socket.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <string.h>
#include <strings.h>

static pyc_ip ip_of(const struct sockaddr *address) {
    pyc_ip ip;
    socklen_t bytes =
        address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    if (address->sa_family == AF_UNIX ||
        getnameinfo(address, bytes, ip.text, sizeof ip.text, NULL, 0, NI_NUMERICHOST) != 0)
        return (pyc_ip){""};
    return ip;
}

/* A link-local address means nothing without an interface of the host that dials it. */
static bool is_usable(const struct ifaddrs *entry, int family) {
    return entry->ifa_flags & IFF_UP && entry->ifa_addr && entry->ifa_addr->sa_family == family &&
           (family == AF_INET ||
            !IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)entry->ifa_addr)->sin6_addr));
}

/* Of the interface with that name, or with NULL of all but loopback. */
static pyc_status list_addresses(const char *name, pyc_ip_list *list) {
    static const int FAMILIES[] = {AF_INET, AF_INET6};
    *list = (pyc_ip_list){0};
    struct ifaddrs *entries;
    if (getifaddrs(&entries) != 0)
        return pyc_fail_errno("list this host's addresses");
    for (size_t i = 0; i < PYC_LENGTH(FAMILIES); i++) {
        for (const struct ifaddrs *each = entries; each; each = each->ifa_next) {
            bool is_wanted =
                name ? strcasecmp(each->ifa_name, name) == 0 : !(each->ifa_flags & IFF_LOOPBACK);
            if (is_wanted && is_usable(each, FAMILIES[i]) && list->count < PYC_MOST_ADDRESSES)
                list->ips[list->count++] = ip_of(each->ifa_addr);
        }
    }
    freeifaddrs(entries);
    return PYC_OK;
}

pyc_status pyc_addresses_of_this_host(pyc_ip_list *list) {
    return list_addresses(NULL, list);
}

pyc_status pyc_address_chosen_by_user(pyc_ip *ip) {
    *ip = (pyc_ip){""};
    pyc_setting_text wanted = pyc_setting("PYC10D_SOCKET_IFNAME"), names = wanted;
    if (!wanted.text[0])
        return PYC_OK;
    char *rest;
    for (char *name = strtok_r(names.text, ", ", &rest); name; name = strtok_r(NULL, ", ", &rest)) {
        pyc_ip_list list;
        PYC_TRY(list_addresses(name, &list));
        if (list.count) {
            *ip = list.ips[0];
            return PYC_OK;
        }
    }
    return pyc_fail(PYC_ERROR_VALUE,
                    "PYC10D_SOCKET_IFNAME=%s names no interface with an address on this host; "
                    "`ip address` lists them",
                    wanted.text);
}

pyc_status pyc_address_of_loopback(pyc_ip *ip) {
    pyc_ip_list list;
    PYC_TRY(list_addresses("lo", &list));
    *ip = list.ips[0];
    return list.count ? PYC_OK
                      : pyc_fail(PYC_ERROR_NETWORK,
                                 "this host has no loopback address; try `ip link set lo up`");
}

pyc_ip pyc_address_of_socket(int fd) {
    struct sockaddr_storage own = {.ss_family = AF_UNIX};
    getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own});
    return ip_of((struct sockaddr *)&own);
}

pyc_status pyc_listen_in_range(const char *ip, uint16_t first_port, uint16_t last_port, int *fd) {
    uint32_t candidate = first_port;
    do {
        pyc_address address;
        if (!pyc_tcp_address(ip, (uint16_t)candidate, &address))
            return pyc_fail(PYC_ERROR_VALUE, "'%s' is not a numeric IP address", ip);
        *fd = pyc_socket_listen(&address);
    } while (*fd < 0 && errno == EADDRINUSE && first_port && ++candidate <= last_port);

    if (*fd >= 0)
        return PYC_OK;
    if (errno == EADDRINUSE && first_port)
        return pyc_fail(PYC_ERROR_NETWORK,
                        "every port from %u to %u is taken on %s. Each rank of a host needs one: "
                        "widen PYC10D_PORT_RANGE.",
                        first_port, last_port, ip);
    return pyc_fail(PYC_ERROR_NETWORK, "cannot listen on %s: %s", ip, strerror(errno));
}
