/* The calls that move no block: lookup, locate, touch and delete. They run in the caller's
 * thread. */
#include "store/store.h"

static kvf_tier local_tier(const kvf_store *store, const kvf_key *key)
{
    uint32_t slot = kvf_table_find(&store->host, key);
    if (slot != KVF_NO_SLOT && !kvf_slot_is(&store->host, slot, KVF_SLOT_FETCHED)) {
        return KVF_TIER_HOST;
    }
    return kvf_disk_find(store->disk, key) != KVF_NO_SLOT ? KVF_TIER_DISK : KVF_TIER_NONE;
}

static kvf_status ask(kvf_store *store, kvf_verb verb, kvf_parcel *parcels, uint32_t count)
{
    pthread_mutex_unlock(&store->lock);
    kvf_status status = kvf_remote_run(store->remote, verb, parcels, count);
    pthread_mutex_lock(&store->lock);
    if (status != KVF_OK) {
        kvf_store_complain(store, KVF_TALLY_REMOTE_ERRORS, 1);
    }
    return status;
}

static uint64_t count_leading(kvf_store *store, const kvf_key *keys, uint64_t count)
{
    kvf_parcel parcels[KVF_MAX_BATCH];
    for (uint64_t next = 0; next < count;) {
        uint32_t asked = 0;
        for (; next < count && asked < KVF_MAX_BATCH; next++) {
            if (local_tier(store, &keys[next]) != KVF_TIER_NONE) {
                continue;
            }
            if (store->remote == NULL) {
                return next;
            }
            parcels[asked++] = (kvf_parcel){.key = &keys[next]};
        }
        if (asked > 0) {
            ask(store, KVF_EXISTS, parcels, asked);
        }
        for (uint32_t i = 0; i < asked; i++) {
            if (parcels[i].outcome != KVF_DONE) {
                return (uint64_t)(parcels[i].key - keys);
            }
        }
    }
    return count;
}

kvf_status kvf_store_lookup(kvf_store *store, const kvf_key *keys, uint64_t count, uint64_t *hits)
{
    KVF_TRY(kvf_keys_check(store, keys, count));
    if (hits == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "hits is NULL");
    }
    pthread_mutex_lock(&store->lock);
    *hits = count_leading(store, keys, count);
    store->tallies[KVF_TALLY_LOOKUP_KEYS] += count;
    store->tallies[KVF_TALLY_LOOKUP_HITS] += *hits;
    pthread_mutex_unlock(&store->lock);
    return KVF_OK;
}

kvf_status kvf_store_locate(kvf_store *store, const kvf_key *keys, uint64_t count, kvf_tier *tiers)
{
    KVF_TRY(kvf_keys_check(store, keys, count));
    if (tiers == NULL && count > 0) {
        return kvf_fail(KVF_ERROR_INVALID, "tiers is NULL");
    }
    pthread_mutex_lock(&store->lock);
    for (uint64_t i = 0; i < count; i++) {
        tiers[i] = local_tier(store, &keys[i]);
    }
    pthread_mutex_unlock(&store->lock);
    return KVF_OK;
}

kvf_status kvf_store_touch(kvf_store *store, const kvf_key *keys, uint64_t count)
{
    KVF_TRY(kvf_keys_check(store, keys, count));
    pthread_mutex_lock(&store->lock);
    kvf_store_use(store, keys, count);
    pthread_mutex_unlock(&store->lock);
    return KVF_OK;
}

static void forget(kvf_store *store, const kvf_key *keys, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) {
        uint32_t slot = kvf_table_find(&store->host, &keys[i]);
        if (slot != KVF_NO_SLOT) {
            kvf_table_unlist(&store->host, slot);
        }
        slot = store->disk != NULL ? kvf_table_find(&store->disk->table, &keys[i]) : KVF_NO_SLOT;
        if (slot != KVF_NO_SLOT) {
            kvf_disk_forget(store->disk, slot);
        }
    }
}

static void delete_remotely(kvf_store *store, const kvf_key *keys, uint64_t count,
                            kvf_trouble *trouble)
{
    /* A write that has begun would land after the delete. */
    for (uint64_t begun = store->queue_head; !kvf_written_through(store, begun);) {
        pthread_cond_wait(&store->changed, &store->lock);
    }
    kvf_parcel parcels[KVF_MAX_BATCH];
    for (uint64_t next = 0; next < count;) {
        uint32_t asked = 0;
        while (next < count && asked < KVF_MAX_BATCH) {
            parcels[asked++] = (kvf_parcel){.key = &keys[next++]};
        }
        kvf_trouble_note(trouble, ask(store, KVF_DEL, parcels, asked), 0);
    }
    forget(store, keys, count); /* a get may have brought them back meanwhile */
}

kvf_status kvf_store_delete(kvf_store *store, const kvf_key *keys, uint64_t count)
{
    KVF_TRY(kvf_keys_check(store, keys, count));
    kvf_trouble trouble = {0};
    pthread_mutex_lock(&store->lock);
    forget(store, keys, count);
    if (store->remote != NULL) {
        delete_remotely(store, keys, count, &trouble);
    }
    if (store->disk != NULL) {
        kvf_status status = kvf_disk_save_index(store);
        kvf_trouble_note(&trouble, status, kvf_last_os_error());
    }
    pthread_mutex_unlock(&store->lock);
    return trouble.status == KVF_OK
               ? KVF_OK
               : kvf_fail_os(trouble.status, trouble.os_error, "%s", trouble.message);
}
