/* Chooses a store, and what happens to it next. */
#include "store/cache_model.h"

#include <stdlib.h>
#include <string.h>

#define MOST_ROUNDS 5000
/* Room for what a frozen server keeps, beside a block of a local call. */
#define ROOMY_BLOCKS 16

static uint64_t largest_block(const world *w)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < w->header.group_count; i++) {
        bytes = kvf_max(bytes, w->header.groups[i].raw_bytes);
    }
    return bytes;
}

static uint64_t random_size(const world *w)
{
    static const uint64_t blocks[] = {1, 2, 3, 6, ROOMY_BLOCKS, 30, 100};
    return RANDOM_OF(blocks) * largest_block(w) + (one_in(2) ? random_below(5000) : 0);
}

static void choose_store(world *w)
{
    static const kvf_plane planes[] = {
        {.segment_bytes = 8192}, {.segment_bytes = 20000}, {.segment_bytes = 131072}};
    kvf_group_desc groups[GROUPS];
    uint32_t count = one_in(2) ? 1 : (uint32_t)random_between(2, GROUPS);
    for (uint32_t i = 0; i < count; i++) {
        groups[i] = (kvf_group_desc){&RANDOM_OF(planes), 1,
                                     one_in(2) ? KVF_PACKING_BF16 : KVF_PACKING_NONE, 0};
        groups[i] = i > 0 && one_in(2) ? groups[0] : groups[i];
        groups[i].last = w->last[i] = one_in(4) ? (uint32_t)random_between(1, 3) : 0;
    }
    assert_ok(kvf_header_make(&w->header, groups, count, (kvf_bytes){0}));
    uint64_t tiers = random_between(1, 7);
    uint32_t drives = (tiers & 2) != 0 ? (uint32_t)random_between(1, DRIVES) : 0;
    w->settings = (kvf_cache_settings){.header = &w->header,
                                       .drive_count = drives,
                                       .has_remote = (tiers & 4) != 0,
                                       .threads = THREADS};
    w->settings.host_bytes = (tiers & 1) != 0 ? random_size(w) : 0;
    w->settings.disk_bytes = drives > 0 ? kvf_max(random_size(w), drives * largest_block(w)) : 0;
    w->settings.eviction = one_in(2) ? KVF_EVICTION_LRU : KVF_EVICTION_DENSITY;
    w->settings.seed = random_below(UINT64_MAX);
    for (uint32_t key = 0; key < KEYS; key++) {
        w->parents[key] = key == 0 || one_in(8) ? KEYS
                          : one_in(4)           ? (uint32_t)random_below(key)
                                                : key - 1;
    }
}

static void pass_time(world *w, int64_t nanoseconds)
{
    kvf_cache_set_time(w->cache, w->now += nanoseconds);
}

static bool checked(world *w, bool has_moved)
{
    if (has_moved) {
        check_world(w);
    }
    return has_moved;
}

/* Until nothing happens, and the version, on which real threads sleep, stands still. */
static void run_until_quiet(world *w)
{
    for (uint32_t round = 0, moves = 1; moves > 0; round++) {
        require(round < MOST_ROUNDS, "the cache never comes to rest");
        uint64_t version = kvf_cache_version(w->cache);
        moves = checked(w, step_removal(w));
        for (uint32_t i = 0; i < CALLS; i++) {
            moves += checked(w, step_put(w, &w->puts[i]));
            moves += checked(w, step_get(w, &w->gets[i]));
        }
        for (uint32_t i = 0; i < KVF_QUEUES * THREADS; i++) {
            moves += checked(w, step_worker(w, i / THREADS, &w->workers[i / THREADS][i % THREADS]));
        }
        if (moves == 0 && w->is_frozen) {
            pass_time(w, 1000 * MILLISECOND);
        }
        moves += version != kvf_cache_version(w->cache);
    }
}

/* Above a lower tier, only the lease protects what a get has yet to acquire from host memory. */
static void end_lease(world *w, lease_call *call)
{
    kvf_cache_end_lease(w->cache, call->id);
    for (uint32_t i = 0; (w->settings.drive_count > 0 || w->settings.has_remote) && i < CALLS;
         i++) {
        w->gets[i].must_hit &= w->gets[i].lease != call->id;
    }
    call->id = 0;
}

static void end_leases(world *w)
{
    for (uint32_t i = 0; i < CALLS; i++) {
        end_lease(w, &w->leases[i]);
    }
}

static void drain(world *w)
{
    w->is_frozen = false;
    run_until_quiet(w);
    for (uint32_t i = 0; i < CALLS; i++) {
        uint64_t hits = 0;
        require(w->puts[i].stage == IDLE, "a put is stuck at stage %d", w->puts[i].stage);
        require(w->gets[i].stage == IDLE, "a get is stuck");
        require(kvf_cache_lease_is_done(w->cache, w->leases[i].id, &hits), "a lease is stuck");
    }
    require(w->removal.stage == IDLE, "a removal is stuck");
}

/* An entry has one place in host memory, and an upload may still be sending a damaged block. */
static bool has_stale_memory(const kvf_cache *cache)
{
    for (kvf_id id = 0; id < cache->index.used; id++) {
        const kvf_entry *entry = kvf_entry_of(cache, id);
        if (kvf_has(entry, KVF_LISTED) && kvf_state(entry, KVF_IN_HOST) == KVF_STALE) {
            return true;
        }
    }
    return false;
}

static void check_local_progress(world *w)
{
    if (w->settings.drive_count == 0 ||
        kvf_cache_arena_bytes(w->cache) < ROOMY_BLOCKS * largest_block(w)) {
        return;
    }
    end_leases(w);
    run_until_quiet(w);
    for (uint32_t i = 0; !has_stale_memory(w->cache) && i < CALLS; i++) {
        const get_call *get = &w->gets[i];
        require(w->puts[i].stage == IDLE || w->puts[i].stage == WRITTEN,
                "a server holds a put up, at stage %d", w->puts[i].stage);
        for (uint32_t n = 0; get->stage != IDLE && n < get->path.count; n++) {
            require(get->blocks[n] == IDLE ||
                        kvf_tier_of(w->cache, get->claims[n].id) == KVF_TIER_NONE ||
                        kvf_entry_of(w->cache, get->claims[n].id)->read_errors > 0,
                    "a server holds up the get of a local block");
        }
    }
}

/* Once the calls have let go, a write that needs room can have all of the disk. */
static void check_disk_is_free(world *w)
{
    end_leases(w);
    for (uint32_t i = 0; i < CALLS; i++) {
        abandon_get(w, &w->gets[i]);
    }
    run_until_quiet(w);
    while (checked(w, kvf_unpin_slow_uploads(w->cache, KVF_ON_DISK))) {
    }
    for (kvf_id id = 0; id < w->cache->index.used; id++) {
        const kvf_replica *replica = &kvf_entry_of(w->cache, id)->replicas[KVF_ON_DISK];
        require(replica->pins + replica->references == 0, "a server keeps a block on disk");
    }
}

static void kill_and_reload(world *w)
{
    kvf_cache_destroy(w->cache);
    memset(w->puts, 0, sizeof w->puts);
    memset(w->gets, 0, sizeof w->gets);
    memset(w->leases, 0, sizeof w->leases);
    memset(w->linked, 0, sizeof w->linked);
    memset(w->was_ready, 0, sizeof w->was_ready);
    for (uint32_t i = 0; i < KVF_QUEUES * THREADS; i++) {
        w->workers[i / THREADS][i % THREADS].is_busy = false;
    }
    w->removal.stage = IDLE;
    w->host.count = 0;
    if (one_in(2)) {
        w->settings.disk_bytes =
            kvf_max(w->settings.disk_bytes / 2, w->settings.drive_count * largest_block(w));
    }
    open_cache(w);
}

static void rare_step(world *w)
{
    uint64_t choice = random_below(12);
    kvf_error error;
    if (choice < 4 && w->removal.stage == IDLE) {
        start_removal(w, choice == 0);
    } else if (choice == 4) {
        kill_and_reload(w);
    } else if (choice == 5 || choice == 6) {
        drain(w);
        w->mishaps += kvf_cache_take_error(w->cache, KVF_LOCAL, &error);
        w->mishaps += kvf_cache_take_error(w->cache, KVF_REMOTE, &error);
    } else if (choice > 6 && w->is_frozen) {
        check_local_progress(w);
        if (choice == 7) {
            check_disk_is_free(w);
        }
    } else if (choice > 9) {
        w->is_frozen = w->settings.has_remote;
    }
}

static void step(world *w)
{
    uint64_t choice = random_below(100);
    put_call *put = &w->puts[random_below(CALLS)];
    get_call *get = &w->gets[random_below(CALLS)];
    lease_call *lease = &w->leases[random_below(CALLS)];
    if (choice < 35 && put->stage == IDLE) {
        start_put(w, put);
    } else if (choice < 35) {
        for (uint64_t n = random_between(1, 4); n > 0 && checked(w, step_put(w, put));) {
            n--;
        }
    } else if (choice < 70) {
        kvf_queue_kind queue = one_in(3) ? KVF_DISK_WRITES : random_below(KVF_QUEUES);
        step_worker(w, queue, &w->workers[queue][random_below(THREADS)]);
    } else if (choice < 73 && get->stage == IDLE) {
        path keys = random_path(w);
        start_get(w, get, &keys);
    } else if (choice < 82) {
        step_get(w, get);
    } else if (choice < 83) {
        abandon_get(w, get);
    } else if (choice < 86) {
        end_lease(w, lease);
        start_lease(w, lease);
    } else if (choice < 90) {
        use_lease(w, lease, get);
    } else if (choice < 93) {
        look_up(w);
    } else if (choice < 95) {
        pass_time(w, (int64_t)random_below(one_in(20) ? 40000 : 300) * MILLISECOND);
    } else if (choice < 98) {
        step_removal(w);
    } else {
        rare_step(w);
    }
}

/* An erasure that failed is tried again by the clear. */
static void check_nothing_is_left(world *w)
{
    w->has_faults = false;
    drain(w);
    end_leases(w);
    start_removal(w, true);
    check_world(w);
    drain(w);
    const kvf_cache *cache = w->cache;
    require(cache->index.count == 0, "%u entries are left", cache->index.count);
    require(cache->arena.free_bytes == kvf_cache_arena_bytes(cache), "host memory is in use");
    require(cache->tiers[KVF_IN_HOST].unwritten_bytes + cache->tiers[KVF_ON_DISK].unwritten_bytes +
                    cache->disk.stale_bytes + cache->uploads.host_bytes +
                    cache->fetches.remote_bytes + stat_of(cache, KVF_STAT_LEASED_BLOCKS) ==
                0,
            "a sum is left");
    for (uint32_t i = 0; i < w->settings.drive_count; i++) {
        require(cache->disk.spaces[i].extents.free_bytes == kvf_cache_drive_bytes(cache),
                "a drive is in use");
    }
}

void run_world(uint64_t seed, uint32_t steps, coverage *seen)
{
    world *w = calloc(1, sizeof *w);
    assert_non_null(w);
    seed_random(seed);
    choose_store(w);
    w->has_faults = one_in(2);
    describe_case("world %llu: host %llu, disk %llu on %u drives, %s, %u groups, %s",
                  (unsigned long long)seed, (unsigned long long)w->settings.host_bytes,
                  (unsigned long long)w->settings.disk_bytes, w->settings.drive_count,
                  w->settings.has_remote ? "a server" : "no server", w->header.group_count,
                  w->has_faults ? "faults" : "no faults");
    open_cache(w);
    for (uint32_t i = 0; i < steps; i++) {
        step(w);
        check_world(w);
    }
    check_nothing_is_left(w);
    *seen = (coverage){seen->hits + w->hits, seen->checked_puts + w->checked_puts,
                       seen->leased_gets + w->leased_gets, seen->moves + w->moves};
    kvf_cache_destroy(w->cache);
    kvf_header_free(&w->header);
    free(w);
}
