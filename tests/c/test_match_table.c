/* The match table against a plain list, under seeded random operations. */
#include "check.h"
#include "noise.h"
#include "p2p/match_table.h"

#include <string.h>

enum { SEEDS = 40, OPERATIONS = 4000, ENTRIES = 300 };

typedef struct {
    pyc_match_entry entry;
    uint64_t added; /* the number of the operation, or 0 while it is not in the table */
    int32_t peer;
    int64_t tag;
} item;

static item items[ENTRIES];

static pyc_match_entry *oldest_in_list(int32_t peer, int64_t tag) {
    item *oldest = NULL;
    for (item *each = items; each < items + ENTRIES; each++) {
        if (each->added && each->peer == peer && each->tag == tag &&
            (!oldest || each->added < oldest->added))
            oldest = each;
    }
    return oldest ? &oldest->entry : NULL;
}

static void run_seed(uint64_t seed) {
    pyc_match_table table = {0};
    memset(items, 0, sizeof items);
    /* From a few long queues to many keys, with tags that differ in any of their bits. */
    uint64_t tags = 1 + noise(seed) % (seed % 2 ? 4 : 500), draws = seed << 32;
    for (uint64_t number = 1; number <= OPERATIONS; number++) {
        NAME_CASE("seed %ju, operation %ju", (uintmax_t)seed, (uintmax_t)number);
        item *chosen = &items[noise(draws++) % ENTRIES];
        int32_t peer = (int32_t)(noise(draws++) % 3) - 1;
        int64_t tag = (int64_t)(noise(draws++) % tags << seed * 7 % 64);
        CHECK(pyc_match_oldest(&table, peer, tag) == oldest_in_list(peer, tag));
        if (chosen->added || noise(draws++) % 8 == 0) {
            pyc_match_remove(&chosen->entry);
            chosen->added = 0;
        } else {
            *chosen = (item){.added = number, .peer = peer, .tag = tag};
            pyc_match_add(&table, &chosen->entry, peer, tag);
        }
        CHECK(pyc_match_oldest(&table, chosen->peer, chosen->tag) ==
              oldest_in_list(chosen->peer, chosen->tag));
    }
    for (item *each = items; each < items + ENTRIES; each++)
        pyc_match_remove(&each->entry);
    CHECK_EQUAL(table.key_count, 0);
    pyc_match_table_destroy(&table);
}

int main(void) {
    for (uint64_t seed = 0; seed < SEEDS; seed++)
        run_seed(seed);
    return 0;
}
