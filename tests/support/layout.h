/* Random layouts and id lists. */
#ifndef KVF_SUPPORT_LAYOUT_H
#define KVF_SUPPORT_LAYOUT_H

#include "support/model.h"

/* No layout of a geometry needs more. */
#define LAYOUT_BYTES (16 * MIB)

/* What the two sides of a copy share. */
typedef struct geometry {
    uint64_t items;
    uint32_t planes;
    uint64_t heads;
    uint64_t head_bytes[MAX_TEST_PLANES];
    uint64_t alignment; /* of sizes, paddings and bases */
} geometry;

uint64_t random_alignment(void);
uint64_t random_size(uint64_t alignment, uint64_t limit); /* every magnitude alike */
uint64_t random_budget(void);                             /* now and then several MiB */
void random_geometry(geometry *shape);

/* Fills in a pool's items and planes, and the bytes that each of its buffers needs. Returns the
 * name of the layout. */
const char *random_layout(const geometry *shape, bool in_file, model_pool *pool, uint64_t *bytes);

/* Fills ids[0..items) with every id once: in sequence, backwards, in runs or at random. */
void random_order(int64_t *ids, uint64_t items);

#endif
