/* What a unique id says: how to reach its bootstrap root, and the key to prove there. As text:
 *
 *   pyc10d-VERSION,IP@PORT,IP@PORT,KEY
 *
 * There may be no addresses. The key is last, so that a cut anywhere is noticed. */
#ifndef PYC_WIREUP_UNIQUE_ID_H
#define PYC_WIREUP_UNIQUE_ID_H

#include "transport/addresses.h"
#include "transport/socket.h"

typedef struct {
    pyc_ip_list addresses;
    uint16_t ports[PYC_MOST_ADDRESSES];
    uint8_t key[PYC_KEY_BYTES];
} pyc_root_address;

void pyc_unique_id_format(const pyc_root_address *root, pyc_unique_id *id);
pyc_status pyc_unique_id_parse(const char *text, pyc_root_address *root);
/* Where the ranks of the root's own host reach it. */
pyc_address pyc_root_unix_address(const pyc_root_address *root);

#endif
