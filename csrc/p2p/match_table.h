/* Queues by peer and tag, for matching in constant time however many requests are outstanding. */
#ifndef PYC_P2P_MATCH_TABLE_H
#define PYC_P2P_MATCH_TABLE_H

#include "base/list.h"

#include <stdint.h>

typedef struct pyc_match_table pyc_match_table;

/* Starts out zeroed. */
typedef struct pyc_match_entry {
    pyc_list queue;               /* those with the same key, in a ring from the oldest */
    struct pyc_match_entry *next; /* of the oldest: the next key's in its bucket */
    pyc_match_table *table;       /* NULL while it is in none */
    int64_t tag;
    int32_t peer;
} pyc_match_entry;

/* Starts out zeroed. It needs no memory, but is quicker with some. */
struct pyc_match_table {
    pyc_match_entry **buckets, *lone_bucket;
    uint64_t mask, key_count;
};

void pyc_match_add(pyc_match_table *table, pyc_match_entry *entry, int32_t peer, int64_t tag);
pyc_match_entry *pyc_match_oldest(pyc_match_table *table, int32_t peer, int64_t tag);
void pyc_match_remove(pyc_match_entry *entry);
void pyc_match_table_destroy(pyc_match_table *table);

#endif
