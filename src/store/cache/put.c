/* A put reserves room for the worst case, and its commit gives back what the block did not need. */
#include "store/cache/state.h"

/* The margin doubles once more than 2% of blocks need that, up to a share of the main part. */
#define MARGIN_WINDOW 100
#define TOLERATED_NEAR_MISSES 2
#define LARGEST_MARGIN_DIVISOR 32

kvf_status kvf_cache_begin_put(kvf_cache *cache, const kvf_call *call, kvf_id *ids)
{
    KVF_TRY(kvf_cache_make_room(cache, call->count + 1));
    kvf_use(cache, call, KVF_USE_CREATES | KVF_USE_PUTS | KVF_USE_LINKS | KVF_USE_COUNTS, ids);
    return KVF_OK;
}

/* A put mends damage that no get has met, for which it must read the lower tiers' blocks back.
 * Callers put a prefix again with every turn, so only the 1st, 2nd, 4th... of those puts does. */
static unsigned checks_due(const kvf_entry *entry, const kvf_put *put)
{
    bool is_due = put->waits && (entry->puts & (entry->puts - 1)) == 0;
    bool needs_revalidation = is_due || entry->read_errors > 0;
    return (is_due ? KVF_VERIFY_REMOTE : 0) |
           (needs_revalidation && kvf_state(entry, KVF_ON_DISK) == KVF_READY ? KVF_VERIFY_DISK : 0);
}

static void queue_for_lower_tiers(kvf_cache *cache, const kvf_put *put, kvf_id id)
{
    bool must_pin = put->waits || kvf_has(kvf_entry_of(cache, id), KVF_PUT_WAITS);
    kvf_queue_write(cache, id, must_pin);
    kvf_queue_upload(cache, id, must_pin);
}

static kvf_placement find_room(kvf_cache *cache, const kvf_put *put, kvf_id id,
                               kvf_location *location)
{
    const kvf_group *group = kvf_group_of(cache, id);
    const kvf_entry *entry = kvf_entry_of(cache, id);
    bool is_last_tier = !kvf_has_disk(cache) && !cache->settings.has_remote;
    /* A get that waits for room comes first. */
    bool may_take = !cache->fetches.starved[KVF_DISK_READS] &&
                    !cache->fetches.starved[KVF_REMOTE_READS] &&
                    kvf_state(entry, KVF_IN_HOST) == KVF_VACANT;
    /* Without a tier below, a tail that does not fit would only evict its own head. */
    kvf_id parent = is_last_tier ? entry->parent : KVF_NO_ID;
    kvf_shield(cache, parent, KVF_IN_HOST, 1);
    bool found = may_take && kvf_host_take(cache, group, true, location);
    kvf_shield(cache, parent, KVF_IN_HOST, -1);
    if (found) {
        return KVF_RESERVED;
    }
    if (put->waits && !is_last_tier && may_take && kvf_leases_fill_host(cache)) {
        static const kvf_error no_room = {KVF_ERROR_NO_MEMORY, 0,
                                          "leases left no room for a block in host memory"};
        kvf_log_once(cache, KVF_STAT_HOST_EVICTIONS, no_room.message);
        kvf_cache_note_error(cache, KVF_LOCAL, &no_room);
        return KVF_LEFT_OUT;
    }
    /* Its own copies give back only their overflow. */
    uint32_t own = group->overflow_bytes > 0 ? 0 : put->filling;
    bool may_come = !is_last_tier || cache->tiers[KVF_IN_HOST].busy > own;
    return put->waits && may_come ? KVF_NOT_YET : KVF_LEFT_OUT;
}

kvf_placement kvf_cache_reserve(kvf_cache *cache, kvf_put *put, kvf_id id, kvf_location *location)
{
    kvf_entry *entry = kvf_entry_of(cache, id);
    kvf_group *group = kvf_group_of(cache, id);
    unsigned checks = checks_due(entry, put);
    bool is_on_disk = kvf_state(entry, KVF_ON_DISK) == KVF_READY;
    kvf_placement placement = KVF_PRESENT;
    /* One that was removed since the call began counts as put, and then removed. */
    if (kvf_has(entry, KVF_LISTED) && !kvf_is_resident(entry, KVF_IN_HOST) &&
        (!is_on_disk || (checks & KVF_VERIFY_DISK) != 0)) {
        placement = put->leaves_out ? KVF_LEFT_OUT : find_room(cache, put, id, location);
    }
    if (placement == KVF_NOT_YET) {
        return placement;
    }
    if (placement == KVF_LEFT_OUT) {
        put->leaves_out = true;
        group->stats[KVF_STAT_HOST_EVICTIONS]++;
        kvf_feeds_note(cache, id);
        kvf_drop(cache, id);
        return placement;
    }
    entry->puts += put->waits;
    kvf_set_flags(cache, id, checks, KVF_REFUSED | KVF_RETRIED);
    group->stats[KVF_STAT_PUT_PRESENT] += placement == KVF_PRESENT || is_on_disk;
    if (placement == KVF_RESERVED) {
        put->filling++;
        kvf_set_location(cache, id, location);
        kvf_set_state(cache, id, KVF_IN_HOST, KVF_FILLING);
        return placement;
    }
    if (put->waits && kvf_state(entry, KVF_IN_HOST) == KVF_FILLING) {
        entry->flags |= KVF_PUT_WAITS;
    }
    if (kvf_has(entry, KVF_LISTED)) {
        queue_for_lower_tiers(cache, put, id);
    }
    kvf_drop(cache, id);
    return placement;
}

void kvf_cache_abandon_put(kvf_cache *cache, kvf_id id)
{
    kvf_drop(cache, id);
}

/* Blocks that keep an overflow extent break the arena up, which costs more than a margin. */
static void adapt_margin(const kvf_cache *cache, kvf_group *group, uint32_t tail_bytes)
{
    uint64_t fixed = group->schema->layout.main_bytes;
    uint64_t largest = fixed + fixed / LARGEST_MARGIN_DIVISOR;
    group->near_misses += fixed + tail_bytes > group->main_bytes && fixed + tail_bytes <= largest;
    if (group->near_misses > TOLERATED_NEAR_MISSES) {
        uint32_t grown =
            kvf_extent_for(group, kvf_min(2 * (uint64_t)group->main_bytes - fixed + 1, largest));
        if ((uint64_t)grown + group->overflow_bytes <= cache->tiers[KVF_IN_HOST].bytes) {
            group->main_bytes = grown;
        }
    } else if (++group->commits < MARGIN_WINDOW) {
        return;
    }
    group->commits = group->near_misses = 0;
}

void kvf_cache_commit(kvf_cache *cache, kvf_put *put, kvf_id id, const kvf_location *location)
{
    kvf_entry *entry = kvf_entry_of(cache, id);
    kvf_group *group = kvf_group_of(cache, id);
    kvf_location kept = kvf_location_of(cache, id);
    kept.tail_bytes = location != NULL ? location->tail_bytes : 0;
    kvf_host_trim(cache, group, &kept);
    kvf_set_location(cache, id, &kept);
    put->filling--;
    if (location != NULL && kvf_state(entry, KVF_ON_DISK) != KVF_READY) {
        group->stats[KVF_STAT_PUT_BLOCKS]++;
        group->stats[KVF_STAT_PUT_BYTES] += group->schema->raw_bytes;
        group->stats[KVF_STAT_PUT_STORED_BYTES] += entry->replicas[KVF_IN_HOST].length;
        adapt_margin(cache, group, kept.tail_bytes);
    }
    bool is_kept = location != NULL && kvf_has(entry, KVF_LISTED);
    entry->origin = KVF_FROM_PUT;
    if (is_kept) {
        queue_for_lower_tiers(cache, put, id);
    }
    if (location == NULL && kvf_has(entry, KVF_LISTED) && kvf_has(entry, KVF_PUT_WAITS)) {
        static const kvf_error lost = {KVF_ERROR_UNAVAILABLE, 0,
                                       "a put left a block to another put, whose copy failed"};
        kvf_cache_note_error(cache, KVF_LOCAL, &lost);
    }
    entry->flags &= ~KVF_PUT_WAITS;
    cache->removals += location == NULL; /* a lease may have counted it */
    kvf_set_state(cache, id, KVF_IN_HOST, is_kept ? KVF_READY : KVF_STALE);
    kvf_drop(cache, id);
}
