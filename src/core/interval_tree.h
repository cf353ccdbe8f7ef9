/* An interval tree that finds the newest range to meet another. The caller owns the nodes. */
#ifndef KVF_CORE_INTERVAL_TREE_H
#define KVF_CORE_INTERVAL_TREE_H

#include "core/util.h"

typedef struct kvf_interval {
    kvf_range range;
    uint64_t sequence;
    void *owner;

    /* The tree's own. */
    struct kvf_interval **root, *children[2];
    uint64_t highest_end, oldest, newest; /* in the subtree */
} kvf_interval;

/* An empty tree is NULL. */
void kvf_interval_insert(kvf_interval **tree, kvf_interval *node);
void kvf_interval_remove(const kvf_interval *node);

/* Visits the owner of each node that meets the range. */
void kvf_interval_visit(const kvf_interval *tree, kvf_range range,
                        void (*visit)(void *state, void *owner), void *state);

/* Of the nodes that meet the range and have a sequence up to `limit`, the newest. `best` may be
 * NULL, and is returned unless one is newer still. */
const kvf_interval *kvf_interval_newest(const kvf_interval *tree, kvf_range range, uint64_t limit,
                                        const kvf_interval *best);

#endif
