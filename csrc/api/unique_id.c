/* From a unique id to a group: the hosts, who listens where, and the links' key. It is for C
 * programs what pyc10d/rendezvous/join.py is for Python's. */
#include "api/work.h"
#include "base/clock.h"
#include "base/hmac.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "wireup/bootstrap.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

static const char *const TRANSPORT_NAMES[] = {
    [PYC_TRANSPORT_AUTO] = "auto", [PYC_TRANSPORT_SHM] = "shm", [PYC_TRANSPORT_TCP] = "tcp"};

typedef struct {
    uint64_t id, transport;
    cpu_set_t cpus;
    pyc_ip root_ip;
} hello;

_Static_assert(PYC_MAX(sizeof(hello), sizeof(pyc_peer)) <= PYC_BOOTSTRAP_RECORD_BYTES,
               "each must fit in a record");

typedef struct {
    pyc_bootstrap bootstrap;
    pyc_context *context;
    pyc_transport transport;
    pyc_ip chosen_ip;
    uint16_t first_port, last_port;
    /* By rank. A host's number is that of its first rank. */
    hello *hellos;
    pyc_peer *peers;
    int32_t *hosts, *members;
} joiner;

pyc_status pyc_unique_id_create(pyc_reach reach, pyc_unique_id *id) {
    if (!id || (reach != PYC_REACH_THIS_HOST && reach != PYC_REACH_ANY_HOST))
        return pyc_fail(PYC_ERROR_VALUE, "pyc_unique_id_create takes PYC_REACH_THIS_HOST or "
                                         "PYC_REACH_ANY_HOST, and a place for the id");
    pyc_root_address root;
    PYC_TRY(pyc_bootstrap_root_start(reach, &root));
    pyc_unique_id_format(&root, id);
    return PYC_OK;
}

static pyc_status read_settings(joiner *self) {
    PYC_TRY(pyc_address_chosen_by_user(&self->chosen_ip));
    PYC_TRY(pyc_setting_ports("PYC10D_PORT_RANGE", &self->first_port, &self->last_port));
    pyc_setting_text name = pyc_setting("PYC10D_TRANSPORT");
    for (self->transport = 0; self->transport < PYC_LENGTH(TRANSPORT_NAMES); self->transport++) {
        if (!name.text[0] || strcasecmp(name.text, TRANSPORT_NAMES[self->transport]) == 0)
            return PYC_OK;
    }
    return pyc_fail(PYC_ERROR_VALUE,
                    "PYC10D_TRANSPORT is '%s'. Set it to auto, shm or tcp, or unset it.",
                    name.text);
}

static pyc_status exchange_hellos(joiner *self) {
    hello own = {.id = pyc_context_id(self->context),
                 .transport = self->transport,
                 .root_ip = self->bootstrap.root_ip};
    if (sched_getaffinity(0, sizeof own.cpus, &own.cpus) != 0)
        memset(&own.cpus, 0xff, sizeof own.cpus); /* the host has more CPUs than a set holds */
    PYC_TRY(pyc_bootstrap_all_gather(&self->bootstrap, &own, sizeof own, self->hellos, false));
    for (int32_t rank = 1; rank < self->bootstrap.size; rank++) {
        if (self->hellos[rank].transport != self->hellos[0].transport)
            return pyc_fail(PYC_ERROR_MISMATCH,
                            "ranks 0 and %d differ in PYC10D_TRANSPORT. Set it alike on all ranks.",
                            rank);
    }
    return PYC_OK;
}

static pyc_status exchange_hosts(joiner *self) {
    int32_t host = 0;
    while (host < self->bootstrap.rank && !pyc_context_is_near(self->hellos[host].id))
        host++;
    return pyc_bootstrap_all_gather(&self->bootstrap, &host, sizeof host, self->hosts, false);
}

/* Across hosts, an address that has carried a connection to the root is known to work. */
static pyc_status choose_ip(const joiner *self, pyc_ip *ip) {
    bool spans_hosts = false;
    for (int32_t rank = 0; rank < self->bootstrap.size; rank++)
        spans_hosts |= self->hosts[rank] != 0;
    if (spans_hosts && self->transport == PYC_TRANSPORT_SHM)
        return pyc_fail(PYC_ERROR_NETWORK, "PYC10D_TRANSPORT=shm needs all ranks on one host. Use "
                                           "auto, which adds TCP between hosts.");
    *ip = self->chosen_ip.text[0] ? self->chosen_ip
                                  : pyc_address_of_socket(self->bootstrap.socket.fd);
    for (int32_t rank = 0; !ip->text[0] && rank < self->bootstrap.size; rank++)
        *ip = self->hellos[rank].root_ip;
    ip->text[sizeof ip->text - 1] = 0;
    return spans_hosts && ip->text[0] ? PYC_OK : pyc_address_of_loopback(ip);
}

static pyc_status exchange_peers(joiner *self) {
    pyc_peer own;
    memset(&own, 0, sizeof own); /* its padding is sent too */
    own.id = pyc_context_id(self->context);
    own.host = self->hosts[self->bootstrap.rank];
    char host_name[65] = "";
    gethostname(host_name, sizeof host_name - 1);
    snprintf(own.label, sizeof own.label, "pid %d on %s", getpid(), host_name);
    pyc_ip ip;
    PYC_TRY(choose_ip(self, &ip));
    if (self->transport != PYC_TRANSPORT_SHM) {
        strcpy(own.ip, ip.text);
        PYC_TRY(pyc_context_listen(self->context, own.ip, self->first_port, self->last_port,
                                   &own.port));
    }
    return pyc_bootstrap_all_gather(&self->bootstrap, &own, sizeof own, self->peers, true);
}

/* The same on all ranks of a host, since they choose their methods by it. */
static bool is_oversubscribed(const joiner *self) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    int count = 0;
    for (int32_t rank = 0; rank < self->bootstrap.size; rank++) {
        if (self->hosts[rank] == self->hosts[self->bootstrap.rank]) {
            CPU_OR(&cpus, &cpus, &self->hellos[rank].cpus);
            count++;
        }
    }
    return count > CPU_COUNT(&cpus);
}

static pyc_status join(joiner *self, const pyc_root_address *root, int64_t timeout_ns,
                       pyc_group **group) {
    int32_t size = self->bootstrap.size;
    if (!self->hellos || !self->peers || !self->hosts || !self->members)
        return pyc_fail_errno("allocate the peer table");
    PYC_TRY(read_settings(self));
    PYC_TRY(pyc_context_create(&self->context));
    PYC_TRY(pyc_bootstrap_connect(&self->bootstrap, root));
    PYC_TRY(exchange_hellos(self));
    PYC_TRY(exchange_hosts(self));
    PYC_TRY(exchange_peers(self));

    /* A key of their own, so that no proof for the root can stand in for one of the links. */
    uint8_t key[PYC_MAC_BYTES];
    pyc_hmac(root->key, "links", strlen("links"), key);
    PYC_TRY(pyc_context_start(self->context, self->peers, size, self->bootstrap.rank,
                              self->transport, key));
    for (int32_t rank = 0; rank < size; rank++)
        self->members[rank] = rank;
    pyc_group_options options = {.id = 1,
                                 .members = self->members,
                                 .size = size,
                                 .timeout_ns = timeout_ns,
                                 .oversubscribed = is_oversubscribed(self)};
    PYC_TRY(pyc_group_create(self->context, &options, group));
    (*group)->own_context = self->context;
    self->context = NULL;
    return PYC_OK;
}

pyc_status pyc_group_create_from_id(const char *id, int32_t rank, int32_t size, int64_t timeout_ns,
                                    pyc_group **group) {
    if (!group || timeout_ns <= 0)
        return pyc_fail(PYC_ERROR_VALUE, "pyc_group_create_from_id needs a positive timeout, in "
                                         "nanoseconds, and a place for the group");
    *group = NULL;
    if (rank < 0 || rank >= size || size > PYC_BOOTSTRAP_MOST_RANKS)
        return pyc_fail(PYC_ERROR_VALUE,
                        "there is no rank %d of %d. Ranks count from 0, and a group has 1 to %d.",
                        rank, size, PYC_BOOTSTRAP_MOST_RANKS);
    pyc_root_address root;
    PYC_TRY(pyc_unique_id_parse(id, &root));
    pyc_bootstrap_socket socket = {.fd = -1,
                                   .deadline_ns = pyc_now_ns() + pyc_bounded_ns(timeout_ns),
                                   .is_interrupted = pyc_wait_is_interrupted};
    joiner self = {.bootstrap = {.socket = socket, .rank = rank, .size = size},
                   .hellos = calloc((size_t)size, sizeof *self.hellos),
                   .peers = calloc((size_t)size, sizeof *self.peers),
                   .hosts = calloc((size_t)size, sizeof *self.hosts),
                   .members = calloc((size_t)size, sizeof *self.members)};
    pyc_status status = join(&self, &root, timeout_ns, group);
    pyc_error cause = *pyc_last_error();
    pyc_descriptor_close(&self.bootstrap.socket.fd);
    pyc_context_free(self.context);
    free(self.hellos);
    free(self.peers);
    free(self.hosts);
    free(self.members);
    return status == PYC_OK ? PYC_OK : pyc_fail_with(&cause);
}
