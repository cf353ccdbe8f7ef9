/* Blocks go from host memory to the lower tiers in the order in which they came, and a flush waits
 * for its place in that order. */
#include <errno.h>
#include <unistd.h>

#include "store/store.h"

typedef struct batch {
    uint32_t count;
    uint32_t host_slots[KVF_MAX_BATCH];
    uint32_t disk_slots[KVF_MAX_BATCH];
    kvf_parcel parcels[KVF_MAX_BATCH];
    bool to_server[KVF_MAX_BATCH];
    bool to_disk; /* any of them */
} batch;

static bool needs_sharing(const kvf_store *store, uint32_t host_slot)
{
    return store->remote != NULL && kvf_slot_is(&store->host, host_slot, KVF_SLOT_LISTED) &&
           !kvf_slot_is(&store->host, host_slot, KVF_SLOT_SHARED);
}

static bool needs_saving(const kvf_store *store, uint32_t host_slot)
{
    return store->disk != NULL && kvf_slot_is(&store->host, host_slot, KVF_SLOT_LISTED) &&
           kvf_table_find(&store->disk->table, &store->host.slots[host_slot].key) == KVF_NO_SLOT;
}

void kvf_write_enqueue(kvf_store *store, uint32_t host_slot)
{
    if (!kvf_slot_is(&store->host, host_slot, KVF_SLOT_QUEUED) &&
        (needs_sharing(store, host_slot) || needs_saving(store, host_slot))) {
        kvf_table_pin(&store->host, host_slot);
        store->host.slots[host_slot].flags |= KVF_SLOT_QUEUED;
        store->queue[store->queue_tail++ % store->host.capacity] = host_slot;
    }
}

bool kvf_written_through(const kvf_store *store, uint64_t mark)
{
    for (uint32_t i = 0; i < store->worker_count; i++) {
        if (store->workers[i].writing_from < mark) {
            return false;
        }
    }
    return store->queue_head >= mark;
}

/* A block that is older than all that the disk could drop is itself the one to go. */
static uint32_t claim_disk_slot(kvf_store *store, const kvf_slot *block)
{
    uint32_t slot = kvf_table_claim(&store->disk->table, &block->key, block->stamp, block->stamp);
    if (slot == KVF_NO_SLOT) {
        store->tallies[KVF_TALLY_DISK_EVICTIONS]++;
    } else {
        kvf_disk_mark(store->disk, slot);
    }
    return slot;
}

static void take_batch(kvf_store *store, batch *taken)
{
    taken->count = kvf_min(store->queue_tail - store->queue_head, store->batch_blocks);
    taken->to_disk = false;
    for (uint32_t i = 0; i < taken->count; i++) {
        uint32_t slot = store->queue[store->queue_head++ % store->host.capacity];
        const kvf_slot *block = &store->host.slots[slot];
        taken->host_slots[i] = slot;
        taken->disk_slots[i] =
            needs_saving(store, slot) ? claim_disk_slot(store, block) : KVF_NO_SLOT;
        taken->parcels[i] = (kvf_parcel){.key = &block->key, .block = kvf_slot_memory(store, slot)};
        taken->to_server[i] = needs_sharing(store, slot);
        taken->to_disk |= taken->disk_slots[i] != KVF_NO_SLOT;
    }
}

/* A slot's old record goes before its bytes change, and its new one comes after. So after a kill
 * the index lists only whole blocks. After a power cut it may not, and the checksums decide. */
static void save(kvf_store *store, batch *taken)
{
    kvf_disk *disk = store->disk;
    kvf_disk_save_index(store);
    pthread_mutex_unlock(&store->lock);
    int error = kvf_disk_run(store, true, taken->parcels, taken->disk_slots, taken->count);
    pthread_mutex_lock(&store->lock);
    if (error != 0) {
        kvf_disk_fail(store, "write a block", error);
    }
    for (uint32_t i = 0; i < taken->count; i++) {
        uint32_t slot = taken->disk_slots[i];
        if (slot == KVF_NO_SLOT) {
            continue;
        }
        if (taken->parcels[i].outcome == KVF_DONE) {
            disk->checksums[slot] = taken->parcels[i].checksum;
            disk->table.slots[slot].flags &= ~KVF_SLOT_FILLING;
            kvf_disk_mark(disk, slot);
            store->tallies[KVF_TALLY_DISK_WRITES]++;
        } else {
            kvf_table_unlist(&disk->table, slot);
        }
        kvf_table_unpin(&disk->table, slot);
    }
    kvf_disk_save_index(store);
}

/* Servers evict and restart unseen, so EXISTS asks about the blocks that they once had. SET sends
 * the rest. */
static void share(kvf_store *store, batch *taken, kvf_verb verb)
{
    kvf_parcel parcels[KVF_MAX_BATCH];
    uint32_t indices[KVF_MAX_BATCH];
    uint32_t count = 0;
    for (uint32_t i = 0; i < taken->count; i++) {
        uint32_t slot = taken->host_slots[i];
        if (taken->to_server[i] && needs_sharing(store, slot) &&
            (verb == KVF_SET || kvf_slot_is(&store->host, slot, KVF_SLOT_DOUBTED))) {
            store->host.slots[slot].flags &= ~KVF_SLOT_DOUBTED;
            parcels[count] = taken->parcels[i];
            indices[count++] = i;
        }
    }
    if (count == 0) {
        return;
    }
    pthread_mutex_unlock(&store->lock);
    kvf_status status = kvf_remote_run(store->remote, verb, parcels, count);
    pthread_mutex_lock(&store->lock);
    if (status != KVF_OK && verb == KVF_SET) {
        kvf_trouble_note(&store->remote_loss, status, 0);
        kvf_store_complain(store, KVF_TALLY_REMOTE_ERRORS, 1);
    }
    for (uint32_t i = 0; i < count; i++) {
        if (parcels[i].outcome == KVF_DONE) {
            store->host.slots[taken->host_slots[indices[i]]].flags |= KVF_SLOT_SHARED;
            taken->to_server[indices[i]] = false;
            store->tallies[KVF_TALLY_REMOTE_WRITES] += verb == KVF_SET;
        }
    }
}

bool kvf_write_advance(kvf_store_worker *worker)
{
    kvf_store *store = worker->store;
    if (store->queue_head == store->queue_tail || store->writers == store->worker_count / 2) {
        return false;
    }
    store->writers++;
    worker->writing_from = store->queue_head;
    batch taken;
    take_batch(store, &taken);
    kvf_store_wake(store);
    share(store, &taken, KVF_EXISTS);
    pthread_mutex_unlock(&store->lock);
    for (uint32_t i = 0; i < taken.count; i++) {
        kvf_parcel *parcel = &taken.parcels[i];
        if (taken.to_server[i] || taken.disk_slots[i] != KVF_NO_SLOT) {
            parcel->checksum = kvf_block_checksum(&store->schema, parcel->key, parcel->block);
        }
    }
    pthread_mutex_lock(&store->lock);
    if (taken.to_disk) {
        save(store, &taken);
    }
    share(store, &taken, KVF_SET);
    for (uint32_t i = 0; i < taken.count; i++) {
        store->host.slots[taken.host_slots[i]].flags &= ~KVF_SLOT_QUEUED;
        kvf_store_unpin(store, taken.host_slots[i]);
    }
    worker->writing_from = UINT64_MAX;
    store->writers--;
    return true;
}

/* ---- Flushing ---- */

void kvf_store_sync(kvf_store *store)
{
    if (store->disk != NULL) {
        const kvf_directory *directory = &store->disk->directory;
        kvf_disk_save_index(store);
        pthread_mutex_unlock(&store->lock);
        int error =
            fdatasync(directory->blocks) == 0 && fdatasync(directory->index) == 0 ? 0 : errno;
        pthread_mutex_lock(&store->lock);
        if (error != 0) {
            kvf_disk_fail(store, "sync", error);
        }
    }
    const kvf_store_ticket *failed = store->failed_flush;
    if (failed != NULL && !failed->awaited) {
        *(failed->loss_is_remote ? &store->remote_loss : &store->local_loss) = failed->trouble;
    }
}

/* Flushes end in any order, and it is the latest that a caller who tries again waits for. */
static void take_loss(kvf_store *store, kvf_store_ticket *flush)
{
    flush->loss_is_remote = store->local_loss.status == KVF_OK;
    flush->trouble = flush->loss_is_remote ? store->remote_loss : store->local_loss;
    store->local_loss = store->remote_loss = (kvf_trouble){0};
    kvf_store_ticket *failed = store->failed_flush;
    if (flush->trouble.status != KVF_OK &&
        (failed == NULL || failed->awaited || failed->flush_number < flush->flush_number)) {
        kvf_store_ticket_release(failed);
        flush->holders++;
        store->failed_flush = flush;
    }
}

static bool has_earlier_put(const kvf_store *store, const kvf_store_ticket *flush)
{
    const kvf_store_ticket *request = TAILQ_FIRST(&store->requests);
    while (request != flush && request->kind != KVF_PUTTING) {
        request = TAILQ_NEXT(request, link);
    }
    return request != flush;
}

bool kvf_flush_advance(kvf_store *store, kvf_store_ticket *request)
{
    if (request->flush_mark == UINT64_MAX && !has_earlier_put(store, request)) {
        request->flush_mark = store->queue_tail;
    }
    if (!kvf_written_through(store, request->flush_mark)) {
        return false;
    }
    request->for_workers = false;
    store->requests_for_workers--;
    kvf_store_wake(store);
    kvf_store_sync(store);
    take_loss(store, request);
    kvf_request_resolve(store, request, 1);
    return true;
}

kvf_status kvf_store_flush(kvf_store *store, kvf_store_ticket **ticket)
{
    if (ticket == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "ticket is NULL");
    }
    kvf_store_ticket *request = NULL;
    KVF_TRY(kvf_request_make(store, KVF_FLUSHING, NULL, NULL, NULL, &request));
    pthread_mutex_lock(&store->lock);
    kvf_request_admit(store, request);
    request->open++; /* for the worker that syncs */
    request->flush_mark = UINT64_MAX;
    request->flush_number = store->flushes++;
    kvf_request_offer(store, request);
    return kvf_request_hand_out(store, request, false, ticket);
}
