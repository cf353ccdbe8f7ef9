/* A put claims host slots and starts their copies in the caller's thread, so that they take the
 * call's place in its stream. */
#include "store/store.h"

/* Whether the store has the key, or will from an earlier put. */
static bool keep_existing(kvf_store *store, const kvf_key *key)
{
    uint32_t slot = kvf_table_find(&store->host, key);
    if (slot != KVF_NO_SLOT && !kvf_slot_is(&store->host, slot, KVF_SLOT_FETCHED)) {
        if (!kvf_slot_is(&store->host, slot, KVF_SLOT_FILLING)) {
            if (kvf_slot_is(&store->host, slot, KVF_SLOT_SHARED)) {
                store->host.slots[slot].flags ^= KVF_SLOT_SHARED | KVF_SLOT_DOUBTED;
            }
            kvf_write_enqueue(store, slot); /* a lower tier may have dropped it, or failed */
        }
        return true;
    }
    /* The disk does not know what a server has. */
    if (store->remote == NULL && kvf_disk_find(store->disk, key) != KVF_NO_SLOT) {
        return true;
    }
    if (slot != KVF_NO_SLOT) {
        kvf_table_unlist(&store->host, slot); /* that fetch may come back empty */
    }
    return false;
}

/* False if there is no slot for it yet. */
static bool place(kvf_store *store, kvf_store_ticket *request, uint32_t position)
{
    const kvf_key *key = &request->keys[position];
    kvf_tally skipped = KVF_TALLY_PUT_PRESENT;
    if (!keep_existing(store, key)) {
        /* With no tier below, a tail that does not fit would only evict its own head. */
        bool last_tier = store->disk == NULL && store->remote == NULL;
        bool full = request->moves.count == store->host.capacity;
        uint64_t stamp = request->first_stamp - position;
        bool over_limit = request->no_wait && store->request_count > KVF_STORE_MAX_IN_FLIGHT;
        uint32_t slot =
            over_limit ? KVF_NO_SLOT
                       : kvf_table_claim(&store->host, key, stamp, last_tier ? stamp : UINT64_MAX);
        if (slot != KVF_NO_SLOT) {
            kvf_holds_add(&request->moves, position, slot);
            return true;
        }
        if (!request->no_wait && (!last_tier || !(full || kvf_table_has_room(&store->host)))) {
            return false;
        }
        skipped = KVF_TALLY_HOST_EVICTIONS;
    }
    store->tallies[skipped]++;
    kvf_request_resolve(store, request, 1);
    return true;
}

kvf_status kvf_store_put(kvf_store *store, const kvf_key *keys, const kvf_items *src,
                         const kvf_copy_options *options, kvf_store_ticket **ticket)
{
    kvf_store_ticket *request = NULL;
    KVF_TRY(kvf_request_make(store, KVF_PUTTING, keys, src, options, &request));
    pthread_mutex_lock(&store->lock);
    kvf_request_admit(store, request);
    kvf_status status = KVF_OK;
    uint32_t position = 0;
    while (status == KVF_OK && position < request->count) {
        while (position < request->count && place(store, request, position)) {
            position++;
        }
        if (request->moves.next < request->moves.count) {
            status = kvf_move_start(store, request);
        } else if (position < request->count) {
            kvf_store_wake(store);
            pthread_cond_wait(&store->changed, &store->lock);
        }
    }
    for (; position < request->count; position++) {
        kvf_request_fail(store, request, position, status, 0);
    }
    bool refused = status != KVF_OK && request->copy_count == 1;
    if (status != KVF_OK && !refused) {
        kvf_trouble_note(&store->local_loss, status, 0);
    }
    return kvf_request_hand_out(store, request, refused, ticket);
}
