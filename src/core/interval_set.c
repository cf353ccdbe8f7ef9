#include "core/interval_set.h"

#include <stdlib.h>

#define FEWEST_TO_HASH 1024
#define BUCKETS 32749 /* a prime, so that strides spread */

void kvf_interval_set_insert(kvf_interval_set *set, kvf_interval *node)
{
    uint64_t length = node->range.end - node->range.start;
    if (++set->count >= FEWEST_TO_HASH && set->buckets == NULL) {
        set->buckets = calloc(BUCKETS, sizeof(kvf_interval *)); /* it works without them too */
        set->cell = length;
    }
    bool hashed = set->buckets != NULL && length <= set->cell;
    kvf_interval_insert(
        hashed ? &set->buckets[node->range.start / set->cell % BUCKETS] : &set->rest, node);
}

void kvf_interval_set_remove(kvf_interval_set *set, const kvf_interval *node)
{
    kvf_interval_remove(node);
    if (--set->count == 0) {
        free(set->buckets);
        set->buckets = NULL;
    }
}

const kvf_interval *kvf_interval_set_newest(const kvf_interval_set *set, kvf_range range,
                                            uint64_t limit, const kvf_interval *best)
{
    if (set->buckets != NULL) {
        uint64_t first = (range.start - kvf_min(range.start, set->cell - 1)) / set->cell;
        uint64_t cells = kvf_min((range.end - 1) / set->cell - first + 1, BUCKETS);
        for (uint64_t i = 0; i < cells; i++) {
            best = kvf_interval_newest(set->buckets[(first + i) % BUCKETS], range, limit, best);
        }
    }
    return kvf_interval_newest(set->rest, range, limit, best);
}
