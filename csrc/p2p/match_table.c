#include "p2p/match_table.h"

#include "base/signature.h"

#include <stdlib.h>

/* Where the key's oldest entry is, or would be put. */
static pyc_match_entry **find(pyc_match_table *table, int32_t peer, int64_t tag) {
    uint64_t hash = pyc_hash_word(pyc_hash_word(1, (uint64_t)tag), (uint64_t)peer) >> 16;
    pyc_match_entry **place =
        table->buckets ? &table->buckets[hash & table->mask] : &table->lone_bucket;
    while (*place && ((*place)->tag != tag || (*place)->peer != peer))
        place = &(*place)->next;
    return place;
}

static void grow(pyc_match_table *table) {
    pyc_match_table old = *table;
    pyc_match_entry **buckets = calloc(4 * (old.mask + 1), sizeof *buckets);
    if (!buckets)
        return;
    table->buckets = buckets;
    table->mask = 4 * old.mask + 3;
    for (uint64_t i = 0; i <= old.mask; i++) {
        for (pyc_match_entry *each = old.buckets ? old.buckets[i] : old.lone_bucket, *next; each;
             each = next) {
            next = each->next;
            each->next = NULL;
            *find(table, each->peer, each->tag) = each;
        }
    }
    free(old.buckets);
}

void pyc_match_add(pyc_match_table *table, pyc_match_entry *entry, int32_t peer, int64_t tag) {
    *entry = (pyc_match_entry){.table = table, .tag = tag, .peer = peer};
    pyc_match_entry **place = find(table, peer, tag);
    if (*place) {
        pyc_list_insert_before(&(*place)->queue, &entry->queue);
        return;
    }
    pyc_list_init(&entry->queue);
    *place = entry;
    if (++table->key_count > table->mask + 1)
        grow(table);
}

pyc_match_entry *pyc_match_oldest(pyc_match_table *table, int32_t peer, int64_t tag) {
    return table->key_count ? *find(table, peer, tag) : NULL;
}

void pyc_match_remove(pyc_match_entry *entry) {
    if (!entry->table)
        return;
    pyc_match_entry **place = find(entry->table, entry->peer, entry->tag);
    if (pyc_list_is_empty(&entry->queue)) {
        *place = entry->next;
        entry->table->key_count--;
    } else if (*place == entry) {
        *place = PYC_CONTAINER_OF(entry->queue.next, pyc_match_entry, queue);
        (*place)->next = entry->next;
    }
    pyc_list_remove(&entry->queue);
    entry->table = NULL;
}

void pyc_match_table_destroy(pyc_match_table *table) {
    free(table->buckets);
}
