#include "store/table.h"

#include <stdlib.h>
#include <string.h>

#include "core/error.h"
#include "host/thread.h"
#include "store/digest.h"

/* Chains and the free list hold slot + 1, so that untouched memory is an empty table. */
#define END 0

kvf_status kvf_table_init(kvf_table *table, uint32_t capacity)
{
    *table = (kvf_table){.capacity = capacity, .seed = (uint64_t)kvf_now() ^ (uintptr_t)table};
    table->slots = calloc(capacity, sizeof *table->slots);
    table->buckets = calloc(capacity, sizeof *table->buckets);
    table->heap = calloc(capacity, sizeof *table->heap);
    bool made = table->slots != NULL && table->buckets != NULL && table->heap != NULL;
    return made ? KVF_OK : kvf_out_of_memory("the index of a store");
}

void kvf_table_free(kvf_table *table)
{
    free(table->slots);
    free(table->buckets);
    free(table->heap);
}

/* ---- Keys ---- */

static uint32_t *bucket_of(const kvf_table *table, const kvf_key *key)
{
    return &table->buckets[(kvf_xxh3(key, sizeof *key, table->seed) >> 32) * table->capacity >> 32];
}

/* The link that leads to the key, or the end of its chain. */
static uint32_t *link_to(const kvf_table *table, const kvf_key *key)
{
    uint32_t *link = bucket_of(table, key);
    while (*link != END && memcmp(&table->slots[*link - 1].key, key, sizeof *key) != 0) {
        link = &table->slots[*link - 1].next;
    }
    return link;
}

uint32_t kvf_table_find(const kvf_table *table, const kvf_key *key)
{
    return *link_to(table, key) - 1;
}

static void release(kvf_table *table, uint32_t slot)
{
    table->slots[slot].flags = 0;
    table->slots[slot].next = table->first_free;
    table->first_free = slot + 1;
}

/* ---- Order ---- */

static uint64_t stamp_at(const kvf_table *table, uint64_t index)
{
    return table->slots[table->heap[index]].stamp;
}

static void place(kvf_table *table, uint64_t index, uint32_t slot)
{
    table->heap[index] = slot;
    table->slots[slot].heap_index = (uint32_t)index;
}

static void sink(kvf_table *table, uint64_t index, uint32_t slot)
{
    for (uint64_t child; (child = 2 * index + 1) < table->heap_count; index = child) {
        child +=
            child + 1 < table->heap_count && stamp_at(table, child + 1) < stamp_at(table, child);
        if (stamp_at(table, child) >= table->slots[slot].stamp) {
            break;
        }
        place(table, index, table->heap[child]);
    }
    place(table, index, slot);
}

/* Puts `slot` where it belongs, starting from the hole at `index`. */
static void settle(kvf_table *table, uint64_t index, uint32_t slot)
{
    for (; index > 0 && stamp_at(table, (index - 1) / 2) > table->slots[slot].stamp;
         index = (index - 1) / 2) {
        place(table, index, table->heap[(index - 1) / 2]);
    }
    sink(table, index, slot);
}

static void leave_heap(kvf_table *table, uint32_t slot)
{
    uint32_t last = table->heap[--table->heap_count];
    if (last != slot) {
        settle(table, table->slots[slot].heap_index, last);
    }
}

void kvf_table_touch(kvf_table *table, uint32_t slot, uint64_t stamp)
{
    if (stamp > table->slots[slot].stamp) {
        table->slots[slot].stamp = stamp;
        if (!kvf_slot_is(table, slot, KVF_SLOT_PINNED)) {
            sink(table, table->slots[slot].heap_index, slot);
        }
    }
}

/* ---- The life of a slot ---- */

void kvf_table_pin(kvf_table *table, uint32_t slot)
{
    if (!kvf_slot_is(table, slot, KVF_SLOT_PINNED)) {
        leave_heap(table, slot);
        table->slots[slot].flags |= KVF_SLOT_PINNED;
        table->slots[slot].pins = 0;
    }
    table->slots[slot].pins++;
}

void kvf_table_unpin(kvf_table *table, uint32_t slot)
{
    if (--table->slots[slot].pins > 0) {
        return;
    }
    table->slots[slot].flags &= ~KVF_SLOT_PINNED;
    if (kvf_slot_is(table, slot, KVF_SLOT_LISTED)) {
        settle(table, table->heap_count++, slot);
    } else {
        release(table, slot);
    }
}

void kvf_table_unlist(kvf_table *table, uint32_t slot)
{
    if (!kvf_slot_is(table, slot, KVF_SLOT_LISTED)) {
        return;
    }
    *link_to(table, &table->slots[slot].key) = table->slots[slot].next;
    table->slots[slot].flags &= ~KVF_SLOT_LISTED;
    table->listed--;
    if (!kvf_slot_is(table, slot, KVF_SLOT_PINNED)) {
        leave_heap(table, slot);
        release(table, slot);
    }
}

static bool has_free_slot(const kvf_table *table)
{
    return table->first_free != END || table->first_fresh < table->capacity;
}

bool kvf_table_has_room(const kvf_table *table)
{
    return has_free_slot(table) || table->heap_count > 0;
}

uint32_t kvf_table_claim(kvf_table *table, const kvf_key *key, uint64_t stamp,
                         uint64_t newest_victim)
{
    if (!has_free_slot(table)) {
        if (table->heap_count == 0 || stamp_at(table, 0) > newest_victim) {
            return KVF_NO_SLOT;
        }
        kvf_table_unlist(table, table->heap[0]);
        table->evictions++;
    }
    uint32_t slot = table->first_free - 1;
    if (table->first_free != END) {
        table->first_free = table->slots[slot].next;
    } else {
        slot = table->first_fresh++;
    }
    uint32_t *bucket = bucket_of(table, key);
    table->slots[slot] = (kvf_slot){.key = *key,
                                    .stamp = stamp,
                                    .flags = KVF_SLOT_LISTED | KVF_SLOT_PINNED | KVF_SLOT_FILLING,
                                    .next = *bucket,
                                    .pins = 1};
    *bucket = slot + 1;
    table->listed++;
    return slot;
}

static void link_loaded(kvf_table *table, uint32_t slot)
{
    kvf_slot *loaded = &table->slots[slot];
    uint32_t *link = link_to(table, &loaded->key);
    if (*link != END) {
        kvf_slot *twin = &table->slots[*link - 1];
        if (twin->stamp >= loaded->stamp) {
            loaded->flags = 0;
            return;
        }
        twin->flags = 0;
        loaded->next = twin->next;
    }
    *link = slot + 1;
}

/* A large table is far beyond the caches, so its buckets, and then their first slots, are fetched
 * ahead. */
static void link_all(kvf_table *table, uint32_t count)
{
    enum { AHEAD = 8 };
    for (uint32_t slot = 0; slot < count; slot++) {
        if (count - slot > 2 * AHEAD) {
            __builtin_prefetch(bucket_of(table, &table->slots[slot + 2 * AHEAD].key));
            uint32_t first = *bucket_of(table, &table->slots[slot + AHEAD].key);
            __builtin_prefetch(&table->slots[first - (first != END)]);
        }
        if (kvf_slot_is(table, slot, KVF_SLOT_LISTED)) {
            link_loaded(table, slot);
        }
    }
}

void kvf_table_adopt(kvf_table *table, uint32_t used_slots)
{
    link_all(table, used_slots);
    table->first_fresh = used_slots;
    for (uint32_t slot = used_slots; slot-- > 0;) {
        if (kvf_slot_is(table, slot, KVF_SLOT_LISTED)) {
            place(table, table->heap_count++, slot);
        } else {
            release(table, slot);
        }
    }
    table->listed = table->heap_count;
    for (uint32_t index = table->heap_count / 2; index-- > 0;) {
        sink(table, index, table->heap[index]);
    }
}
