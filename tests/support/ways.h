/* One copy for each way that bytes can take to, from or within a device. */
#ifndef KVF_SUPPORT_WAYS_H
#define KVF_SUPPORT_WAYS_H

#include "support/model.h"

typedef struct way {
    memory_kind dst, src;
    kvf_route route;
} way;

/* Steps through the ways that this build has, from NULL to NULL, and names each in failures. */
const way *next_way(const way *previous);
#define EACH_WAY(name) for (const way *name = NULL; (name = next_way(name)) != NULL;) /* NOLINT */

/* New pools of two planes, and shuffled ids on one side, on the test's stream. */
request copy_along(const way *path, uint64_t items, uint64_t item_bytes);

#endif
