/* Many ranges, and the newest of them to meet another. One large tree would miss the cache at each
 * level, so a large set hashes its short ranges into many small ones. */
#ifndef KVF_CORE_INTERVAL_SET_H
#define KVF_CORE_INTERVAL_SET_H

#include "core/interval_tree.h"

/* Zeroed, it is empty. */
typedef struct kvf_interval_set {
    kvf_interval *rest;     /* long ranges, and those that came before the buckets */
    kvf_interval **buckets; /* by the cell in which a range starts; may be NULL */
    uint64_t cell;          /* the longest range in a bucket */
    size_t count;
} kvf_interval_set;

void kvf_interval_set_insert(kvf_interval_set *set, kvf_interval *node);
void kvf_interval_set_remove(kvf_interval_set *set, const kvf_interval *node);

/* As kvf_interval_newest. */
const kvf_interval *kvf_interval_set_newest(const kvf_interval_set *set, kvf_range range,
                                            uint64_t limit, const kvf_interval *best);

#endif
