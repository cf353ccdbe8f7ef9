/* A get copies what is in host memory at once. Workers fetch the rest a batch each, so that reads,
 * checksums and copies overlap, and a block reaches the caller's pool only after its check. */
#include "store/store.h"

/* A server builds every reply that it is asked for at once, and Redis loses two thirds of its speed
 * when they pass some 16 MiB. So little is asked of each at a time, over several connections. */
#define WINDOW_BYTES (12 * KVF_MIB)
#define CONNECTION_BYTES (2 * KVF_MIB)

typedef struct batch {
    uint32_t count;
    uint32_t in_window;            /* those that only a server can have */
    kvf_hold holds[KVF_MAX_BATCH]; /* host slots */
    uint32_t disk_slots[KVF_MAX_BATCH];
    kvf_parcel parcels[KVF_MAX_BATCH];
    bool remote[KVF_MAX_BATCH];  /* it was asked of a server */
    bool damaged[KVF_MAX_BATCH]; /* in some tier */
    kvf_trouble remote_trouble;
} batch;

static void miss(kvf_store *store, kvf_store_ticket *request, uint32_t position, const char *why)
{
    store->tallies[KVF_TALLY_MISSES]++;
    kvf_request_fail(store, request, position,
                     kvf_fail(KVF_ERROR_MISS, "keys[%u] is a miss: %s", position, why), 0);
}

static bool take_from_host(kvf_store *store, kvf_store_ticket *request, uint32_t position)
{
    uint32_t slot = kvf_table_find(&store->host, &request->keys[position]);
    if (slot == KVF_NO_SLOT) {
        return false;
    }
    kvf_table_pin(&store->host, slot);
    bool ready = !kvf_slot_is(&store->host, slot, KVF_SLOT_FILLING);
    kvf_holds_add(ready ? &request->moves : &request->following, position, slot);
    store->tallies[KVF_TALLY_HOST_HITS] += ready;
    return true;
}

/* Pins the block's disk slot, if it has one. False if no lower tier can have the block. */
static bool find_below(kvf_store *store, kvf_store_ticket *request, uint32_t position,
                       uint32_t *slot)
{
    *slot = kvf_disk_find(store->disk, &request->keys[position]);
    if (*slot != KVF_NO_SLOT) {
        kvf_table_pin(&store->disk->table, *slot);
    } else if (store->remote == NULL) {
        miss(store, request, position, "the store does not have it");
        return false;
    }
    return true;
}

static uint32_t next_wanted(kvf_store *store, kvf_store_ticket *request)
{
    kvf_hold hold = request->wanted.holds[request->wanted.next++];
    if (hold.slot != KVF_NO_SLOT) {
        kvf_table_unpin(&store->disk->table, hold.slot);
    }
    return hold.position;
}

static void cancel(kvf_store *store, kvf_store_ticket *request)
{
    while (request->wanted.next < request->wanted.count) {
        next_wanted(store, request);
    }
    for (uint32_t i = 0; i < request->following.count; i++) {
        kvf_store_unpin(store, request->following.holds[i].slot);
    }
    kvf_request_resolve(store, request, request->wanted.count + request->following.count);
}

kvf_status kvf_store_get(kvf_store *store, const kvf_key *keys, const kvf_items *dst,
                         const kvf_copy_options *options, kvf_store_ticket **ticket)
{
    kvf_store_ticket *request = NULL;
    KVF_TRY(kvf_request_make(store, KVF_GETTING, keys, dst, options, &request));
    pthread_mutex_lock(&store->lock);
    kvf_request_admit(store, request);
    for (uint32_t position = 0, slot; position < request->count; position++) {
        if (!take_from_host(store, request, position) &&
            find_below(store, request, position, &slot)) {
            kvf_holds_add(&request->wanted, position, slot);
        }
    }
    bool refused = kvf_move_start(store, request) != KVF_OK;
    if (refused) {
        cancel(store, request);
    } else if (request->wanted.count + request->following.count > 0) {
        kvf_request_offer(store, request);
    }
    return kvf_request_hand_out(store, request, refused, ticket);
}

/* ---- In a worker ---- */

static bool collect_followed(kvf_store *store, kvf_store_ticket *request)
{
    kvf_holds *following = &request->following;
    uint32_t first = following->next;
    for (uint32_t i = first; i < following->count; i++) {
        kvf_hold hold = following->holds[i];
        if (kvf_slot_is(&store->host, hold.slot, KVF_SLOT_FILLING)) {
            continue;
        }
        following->holds[i] = following->holds[following->next++];
        if (kvf_slot_is(&store->host, hold.slot, KVF_SLOT_FAILED)) {
            kvf_store_unpin(store, hold.slot);
            miss(store, request, hold.position, "the put or the get that was bringing it failed");
        } else {
            kvf_holds_add(&request->moves, hold.position, hold.slot);
            store->tallies[KVF_TALLY_HOST_HITS]++;
        }
    }
    return following->next > first;
}

/* How many blocks this worker may ask of the servers now. */
static uint64_t open_window(const kvf_store *store)
{
    if (store->remote == NULL) {
        return UINT64_MAX;
    }
    uint64_t block_bytes = store->schema.block_bytes;
    uint64_t window = kvf_max(WINDOW_BYTES / block_bytes, 2) * kvf_remote_servers(store->remote);
    uint64_t part =
        kvf_max(kvf_divide_up(window, store->worker_count), CONNECTION_BYTES / block_bytes);
    return window > store->in_window ? kvf_min(window - store->in_window, part) : 0;
}

/* Tiers are searched again, as blocks have come and gone since the submit. */
static bool claim_batch(kvf_store *store, kvf_store_ticket *request, batch *taken)
{
    kvf_holds *wanted = &request->wanted;
    uint32_t first = wanted->next;
    uint64_t share =
        kvf_min(kvf_divide_up(wanted->count, store->worker_count), store->batch_blocks);
    uint64_t window = open_window(store);
    while (wanted->next < wanted->count && taken->count < share &&
           kvf_table_has_room(&store->host) &&
           (taken->in_window < window || wanted->holds[wanted->next].slot != KVF_NO_SLOT)) {
        uint32_t position = next_wanted(store, request);
        if (take_from_host(store, request, position) ||
            !find_below(store, request, position, &taken->disk_slots[taken->count])) {
            continue;
        }
        const kvf_key *key = &request->keys[position];
        uint32_t slot =
            kvf_table_claim(&store->host, key, request->first_stamp - position, UINT64_MAX);
        store->host.slots[slot].flags |= KVF_SLOT_FETCHED;
        taken->in_window += taken->disk_slots[taken->count] == KVF_NO_SLOT;
        taken->holds[taken->count] = (kvf_hold){position, slot};
        taken->parcels[taken->count++] =
            (kvf_parcel){key, kvf_slot_memory(store, slot), 0, KVF_ABSENT};
    }
    store->in_window += taken->in_window;
    return wanted->next > first;
}

/* Called without the lock. */
static void fetch(const kvf_store *store, batch *taken)
{
    kvf_disk_run(store, false, taken->parcels, taken->disk_slots, taken->count);
    kvf_parcel rest[KVF_MAX_BATCH];
    uint32_t rest_count = 0;
    for (uint32_t i = 0; i < taken->count; i++) {
        bool done = taken->parcels[i].outcome == KVF_DONE;
        taken->damaged[i] = !done && taken->disk_slots[i] != KVF_NO_SLOT;
        taken->remote[i] = !done && store->remote != NULL;
        if (taken->remote[i]) {
            rest[rest_count++] = taken->parcels[i];
        }
    }
    taken->remote_trouble.status = KVF_OK;
    if (rest_count > 0) {
        kvf_trouble_note(&taken->remote_trouble,
                         kvf_remote_run(store->remote, KVF_GET, rest, rest_count), 0);
    }
    for (uint32_t i = 0, next = 0; i < taken->count && next < rest_count; i++) {
        if (taken->remote[i]) {
            taken->parcels[i] = rest[next++];
        }
    }
}

static void release_disk_slot(kvf_store *store, uint32_t slot, bool damaged)
{
    if (damaged) {
        kvf_set_error("slot %u of the store in %s is damaged or cannot be read, and is dropped",
                      slot, store->disk->directory.path);
        kvf_store_complain(store, KVF_TALLY_DAMAGED, 1);
        kvf_disk_forget(store->disk, slot);
    }
    kvf_table_unpin(&store->disk->table, slot);
}

static void deliver(kvf_store *store, kvf_store_ticket *request, const batch *taken, uint32_t index)
{
    kvf_hold hold = taken->holds[index];
    kvf_outcome outcome = taken->parcels[index].outcome;
    if (taken->disk_slots[index] != KVF_NO_SLOT) {
        release_disk_slot(store, taken->disk_slots[index], taken->damaged[index]);
    }
    if (taken->remote[index] && outcome == KVF_DAMAGED) {
        kvf_set_error("a server holds a damaged block; a put of its key replaces it");
        kvf_store_complain(store, KVF_TALLY_DAMAGED, 1);
    }
    kvf_store_fill(store, hold.slot, outcome == KVF_DONE);
    if (outcome != KVF_DONE) {
        kvf_store_unpin(store, hold.slot);
        miss(store, request, hold.position,
             taken->damaged[index] || outcome == KVF_DAMAGED ? "its block is damaged"
             : outcome == KVF_ABSENT                         ? "the store does not have it"
                                                             : taken->remote_trouble.message);
        return;
    }
    store->tallies[taken->remote[index] ? KVF_TALLY_REMOTE_HITS : KVF_TALLY_DISK_HITS]++;
    if (taken->remote[index]) {
        store->host.slots[hold.slot].flags |= KVF_SLOT_SHARED;
        kvf_write_enqueue(store, hold.slot);
    }
    kvf_holds_add(&request->moves, hold.position, hold.slot);
}

bool kvf_get_advance(kvf_store *store, kvf_store_ticket *request)
{
    batch taken;
    taken.count = taken.in_window = 0;
    request->open++; /* it must outlast its last position */
    bool advanced = collect_followed(store, request) || claim_batch(store, request, &taken);
    kvf_move_start(store, request);
    if (taken.count > 0) {
        kvf_store_wake(store);
        pthread_mutex_unlock(&store->lock);
        fetch(store, &taken);
        pthread_mutex_lock(&store->lock);
        store->in_window -= taken.in_window;
        if (taken.remote_trouble.status != KVF_OK) {
            kvf_set_error("%s", taken.remote_trouble.message);
            kvf_store_complain(store, KVF_TALLY_REMOTE_ERRORS, 1);
        }
        for (uint32_t i = 0; i < taken.count; i++) {
            deliver(store, request, &taken, i);
        }
        kvf_move_start(store, request);
    }
    kvf_request_resolve(store, request, 1);
    return advanced;
}
