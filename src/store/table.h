/* The slots of one tier: which key each holds, and which goes next. It has no lock of its own.
 *
 * A slot is listed while its key finds it, and pinned while something uses its bytes. It is free
 * when it is neither, and can be evicted when it is listed and not pinned. */
#ifndef KVF_STORE_TABLE_H
#define KVF_STORE_TABLE_H

#include "core/util.h"
#include "kvferry_store.h"

#define KVF_NO_SLOT UINT32_MAX
#define KVF_MAX_STAMP ((UINT64_C(1) << 55) - 1) /* in a file; the field has a bit to spare */

enum {
    KVF_SLOT_LISTED = 1u << 0,
    KVF_SLOT_PINNED = 1u << 1,
    KVF_SLOT_FILLING = 1u << 2, /* its bytes are on their way */
    KVF_SLOT_FETCHED = 1u << 3, /* they come from a lower tier, which may not have them */
    KVF_SLOT_FAILED = 1u << 4,  /* they never came */
    KVF_SLOT_QUEUED = 1u << 5,  /* to be written down */
    KVF_SLOT_SHARED = 1u << 6,  /* the remote tier was seen to have them */
    KVF_SLOT_DOUBTED = 1u << 7  /* instead of SHARED: that was before the latest put */
};

typedef struct kvf_slot {
    kvf_key key;
    uint64_t stamp : 56; /* the lowest is evicted first */
    uint64_t flags : 8;
    uint32_t next; /* in its bucket, or in the free list */
    union {
        uint32_t pins;
        uint32_t heap_index; /* while it can be evicted */
    };
} kvf_slot;

typedef struct kvf_table {
    kvf_slot *slots;
    uint32_t *buckets;
    uint32_t *heap; /* the slots that can be evicted, by stamp */
    uint32_t capacity, listed, heap_count;
    uint32_t first_free;
    uint32_t first_fresh; /* no slot from here on was ever used, so its memory is untouched */
    uint64_t seed;
    uint64_t evictions;
} kvf_table;

kvf_status kvf_table_init(kvf_table *table, uint32_t capacity);
void kvf_table_free(kvf_table *table);

/* These return a slot, or KVF_NO_SLOT. */
uint32_t kvf_table_find(const kvf_table *table, const kvf_key *key);
/* Lists a key that is not listed, pinned once and FILLING, in a free slot or in place of the oldest
 * block, if the stamp of that block is at most `newest_victim`. */
uint32_t kvf_table_claim(kvf_table *table, const kvf_key *key, uint64_t stamp,
                         uint64_t newest_victim);
bool kvf_table_has_room(const kvf_table *table);

void kvf_table_pin(kvf_table *table, uint32_t slot);
void kvf_table_unpin(kvf_table *table, uint32_t slot);
void kvf_table_unlist(kvf_table *table, uint32_t slot);
void kvf_table_touch(kvf_table *table, uint32_t slot, uint64_t stamp); /* only ever raises it */

/* Loading: write the key and stamp of each used slot and flag it LISTED, then call this. Of slots
 * with the same key, the newest stays listed. */
void kvf_table_adopt(kvf_table *table, uint32_t used_slots);

static inline bool kvf_slot_is(const kvf_table *table, uint32_t slot, unsigned flags)
{
    return (table->slots[slot].flags & flags) != 0;
}

#endif
