#include "wireup/unique_id.h"

#include "base/error.h"
#include "base/hmac.h"

#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

_Static_assert(sizeof "pyc10d-4294967295," +
                       PYC_MOST_ADDRESSES * (INET6_ADDRSTRLEN + sizeof "@65535") +
                       2 * PYC_KEY_BYTES <=
                   sizeof(pyc_unique_id),
               "the longest id must fit");

void pyc_unique_id_format(const pyc_root_address *root, pyc_unique_id *id) {
    *id = (pyc_unique_id){""};
    char *end = id->text + sprintf(id->text, "pyc10d-%d,", PYC_PROTOCOL_VERSION);
    for (int i = 0; i < root->addresses.count; i++)
        end += sprintf(end, "%s@%u,", root->addresses.ips[i].text, root->ports[i]);
    for (int i = 0; i < PYC_KEY_BYTES; i++)
        end += sprintf(end, "%02x", root->key[i]);
}

/* The text holds a secret, so the error does not repeat it. */
static pyc_status refuse(void) {
    return pyc_fail(PYC_ERROR_VALUE, "this is not a unique id, or only a part of one. Pass the "
                                     "whole text that pyc_unique_id_create has written.");
}

pyc_status pyc_unique_id_parse(const char *text, pyc_root_address *root) {
    *root = (pyc_root_address){0};
    int version, length = 0;
    if (!text || sscanf(text, " pyc10d-%9d,%n", &version, &length) != 1 || !length)
        return refuse();
    if (version != PYC_PROTOCOL_VERSION)
        return pyc_fail(PYC_ERROR_VALUE,
                        "the unique id is for pyc10d's protocol %d, and this library has %d. "
                        "Install the same version everywhere.",
                        version, PYC_PROTOCOL_VERSION);
    for (text += length; strchr(text, '@'); text += length) {
        int i = root->addresses.count++;
        length = 0;
        if (i == PYC_MOST_ADDRESSES)
            return refuse();
        char *ip = root->addresses.ips[i].text;
        if (sscanf(text, "%45[^@]@%5hu,%n", ip, &root->ports[i], &length) != 2 || !length ||
            !pyc_tcp_address(ip, root->ports[i], &(pyc_address){0}))
            return refuse();
    }
    if (strspn(text, "0123456789abcdef") != 2 * PYC_KEY_BYTES)
        return refuse();
    for (int i = 0; i < PYC_KEY_BYTES; i++, text += 2)
        sscanf(text, "%2hhx", &root->key[i]);
    return text[strspn(text, " \t\r\n")] ? refuse() : PYC_OK;
}

pyc_address pyc_root_unix_address(const pyc_root_address *root) {
    /* Anybody on the host can list the sockets' names, so the name must not give the key away. */
    uint8_t digest[PYC_MAC_BYTES];
    pyc_hmac(root->key, "socket", strlen("socket"), digest);
    uint64_t name;
    memcpy(&name, digest, sizeof name);
    return pyc_unix_address(name);
}
