/* Which arrays travel together, for coalesced calls and for the binding's gradient buckets. */
#include "include/pyc10d_binding.h"

int64_t pyc_assign_buckets(int64_t count, const int64_t *kinds, const int64_t *bytes,
                           int64_t limit_bytes, int64_t largest_bytes, int64_t *buckets,
                           int64_t *scratch) {
    /* By kind: the bytes in its open bucket, and the latest array in it. Until a bucket ends, each
     * of its arrays points to the one before. */
    int64_t *used = scratch, *latest = scratch + count, total = 0;
    for (int64_t kind = 0; kind < count; kind++) {
        used[kind] = 0;
        latest[kind] = -1;
    }
    for (int64_t step = 0; step < 2 * count; step++) {
        bool is_array = step < count; /* the remaining steps end the open buckets */
        if (is_array && bytes[step] > largest_bytes) {
            buckets[step] = total++;
            continue;
        }
        int64_t kind = is_array ? kinds[step] : step - count;
        if (is_array) {
            buckets[step] = latest[kind];
            latest[kind] = step;
            used[kind] += bytes[step];
        }
        if (latest[kind] < 0 || (is_array && used[kind] < limit_bytes))
            continue;
        for (int64_t array; (array = latest[kind]) >= 0; buckets[array] = total)
            latest[kind] = buckets[array];
        used[kind] = 0;
        total++;
    }
    return total;
}
