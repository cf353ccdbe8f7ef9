/* The disk tier: its table, the index file that mirrors it, and batches of blocks. */
#include <stdlib.h>

#include "store/store.h"

#define PAGE_RECORDS 64

typedef struct loading {
    kvf_store *store;
    uint32_t used_slots;
    uint64_t records, damaged;
} loading;

void kvf_disk_mark(kvf_disk *disk, uint32_t slot)
{
    kvf_set_bit(disk->dirty_pages, slot / PAGE_RECORDS);
}

void kvf_disk_forget(kvf_disk *disk, uint32_t slot)
{
    kvf_table_unlist(&disk->table, slot);
    kvf_disk_mark(disk, slot);
}

uint32_t kvf_disk_find(const kvf_disk *disk, const kvf_key *key)
{
    uint32_t slot = disk != NULL ? kvf_table_find(&disk->table, key) : KVF_NO_SLOT;
    return slot == KVF_NO_SLOT || kvf_slot_is(&disk->table, slot, KVF_SLOT_FILLING) ? KVF_NO_SLOT
                                                                                    : slot;
}

kvf_status kvf_disk_fail(kvf_store *store, const char *verb, int os_error)
{
    kvf_set_os_error(os_error, "the store in %s: cannot %s: %s", store->disk->directory.path, verb,
                     kvf_os_error_text(os_error));
    kvf_trouble_note(&store->local_loss, KVF_ERROR_IO, os_error);
    kvf_store_complain(store, KVF_TALLY_DISK_ERRORS, 1);
    return KVF_ERROR_IO;
}

/* ---- Opening ---- */

static size_t dirty_words(const kvf_disk *disk)
{
    return kvf_divide_up(disk->table.capacity, PAGE_RECORDS * 32);
}

static void load_record(void *state, uint64_t slot, kvf_record_state found,
                        const kvf_record *record, bool present)
{
    loading *load = state;
    kvf_disk *disk = load->store->disk;
    if (slot >= disk->table.capacity) {
        return;
    }
    load->used_slots = (uint32_t)slot + 1;
    load->records++;
    if (found == KVF_RECORD_DAMAGED || !present) {
        load->damaged++;
        return;
    }
    disk->table.slots[slot] =
        (kvf_slot){.key = record->key, .stamp = record->stamp, .flags = KVF_SLOT_LISTED};
    disk->checksums[slot] = record->checksum;
    load->store->clock = kvf_max(load->store->clock, record->stamp);
}

static kvf_status load_index(kvf_store *store)
{
    kvf_disk *disk = store->disk;
    loading load = {.store = store};
    KVF_TRY(kvf_directory_scan(&disk->directory, &store->schema, load_record, &load));
    kvf_table_adopt(&disk->table, load.used_slots);
    /* A record that was left out must not come back at the next opening. */
    for (uint32_t slot = 0; disk->table.listed < load.records && slot < load.used_slots; slot++) {
        if (!kvf_slot_is(&disk->table, slot, KVF_SLOT_LISTED)) {
            kvf_disk_mark(disk, slot);
        }
    }
    if (load.damaged > 0) {
        kvf_set_error("the store in %s has damaged or truncated files; %zu blocks are dropped",
                      disk->directory.path, (size_t)load.damaged);
        kvf_store_complain(store, KVF_TALLY_DAMAGED, load.damaged);
    }
    return KVF_OK;
}

kvf_status kvf_disk_open(kvf_store *store, const char *path, uint32_t capacity)
{
    kvf_disk *disk = store->disk = calloc(1, sizeof *disk);
    if (disk == NULL) {
        return kvf_out_of_memory("the disk tier");
    }
    pthread_mutex_init(&disk->index_lock, NULL);
    KVF_TRY(kvf_directory_open(&disk->directory, path, &store->schema));
    KVF_TRY(kvf_table_init(&disk->table, capacity));
    disk->checksums = calloc(capacity, sizeof *disk->checksums);
    disk->dirty_pages = calloc(dirty_words(disk), sizeof *disk->dirty_pages);
    if (disk->checksums == NULL || disk->dirty_pages == NULL) {
        return kvf_out_of_memory("the index of a store");
    }
    KVF_TRY(kvf_directory_trim(&disk->directory, &store->schema, capacity));
    kvf_directory_go_direct(&disk->directory, &store->schema);
    return load_index(store);
}

void kvf_disk_close(kvf_disk *disk)
{
    if (disk != NULL) {
        kvf_directory_close(&disk->directory);
        kvf_table_free(&disk->table);
        pthread_mutex_destroy(&disk->index_lock);
        free(disk->checksums);
        free(disk->dirty_pages);
        free(disk);
    }
}

/* ---- The index file ---- */

static int save_page(kvf_store *store, uint32_t page)
{
    kvf_disk *disk = store->disk;
    uint8_t records[PAGE_RECORDS][KVF_RECORD_BYTES] = {0};
    uint32_t first = page * PAGE_RECORDS;
    uint32_t count = kvf_min(PAGE_RECORDS, disk->table.first_fresh - first);
    for (uint32_t i = 0; i < count; i++) {
        const kvf_slot *slot = &disk->table.slots[first + i];
        if ((slot->flags & (KVF_SLOT_LISTED | KVF_SLOT_FILLING)) == KVF_SLOT_LISTED) {
            kvf_record record = {slot->key, disk->checksums[first + i], slot->stamp};
            kvf_record_encode(records[i], &record, &store->schema, first + i);
        }
    }
    pthread_mutex_unlock(&store->lock);
    struct iovec part = {records, count * sizeof records[0]};
    int error =
        kvf_file_move(disk->directory.index, true, &part, 1, first * sizeof records[0], NULL);
    pthread_mutex_lock(&store->lock);
    return error;
}

kvf_status kvf_disk_save_index(kvf_store *store)
{
    kvf_disk *disk = store->disk;
    pthread_mutex_unlock(&store->lock);
    pthread_mutex_lock(&disk->index_lock);
    pthread_mutex_lock(&store->lock);
    int failure = 0;
    for (uint32_t word = 0; word < dirty_words(disk); word++) {
        for (uint32_t pages = disk->dirty_pages[word]; pages != 0; pages &= pages - 1) {
            uint32_t page = 32 * word + (uint32_t)__builtin_ctz(pages);
            disk->dirty_pages[word] &= ~(1u << page % 32);
            int error = save_page(store, page);
            if (error != 0) {
                failure = error;
                kvf_set_bit(disk->dirty_pages, page);
            }
        }
    }
    pthread_mutex_unlock(&disk->index_lock);
    return failure == 0 ? KVF_OK : kvf_disk_fail(store, "write the index", failure);
}

/* ---- Blocks ---- */

static bool is_sound(const kvf_store *store, const kvf_parcel *parcel, uint32_t slot)
{
    return kvf_block_checksum(&store->schema, parcel->key, parcel->block) ==
           store->disk->checksums[slot];
}

/* Neighbours on disk share one call. After a failure, the next call starts past the bad block. */
int kvf_disk_run(const kvf_store *store, bool writes, kvf_parcel *parcels, const uint32_t *slots,
                 uint32_t count)
{
    uint64_t block_bytes = store->schema.block_bytes;
    struct iovec parts[KVF_MAX_BATCH];
    int first_error = 0;
    for (uint32_t at = 0; at < count;) {
        if (slots[at] == KVF_NO_SLOT) {
            at++;
            continue;
        }
        uint32_t run = 0;
        for (; at + run < count && slots[at + run] == slots[at] + run; run++) {
            parts[run] = (struct iovec){parcels[at + run].block, block_bytes};
        }
        uint64_t moved = 0;
        int error = kvf_file_move(store->disk->directory.blocks, writes, parts, run,
                                  slots[at] * block_bytes, &moved);
        for (; moved >= block_bytes; moved -= block_bytes, at++) {
            parcels[at].outcome =
                writes || is_sound(store, &parcels[at], slots[at]) ? KVF_DONE : KVF_DAMAGED;
        }
        if (error != 0) {
            parcels[at++].outcome = KVF_DAMAGED;
            first_error = first_error != 0 ? first_error : error;
        }
    }
    return first_error;
}
