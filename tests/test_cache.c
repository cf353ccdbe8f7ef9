/* The cache's core, with no threads and no I/O: against a model, and in exact cases. */
#include <stdio.h>
#include <string.h>

#include "store/cache_model.h"

enum { STEPS = 800, RAW_BYTES = 4096, MOST_KEYS = 128 };

static struct {
    kvf_header header;
    kvf_cache *cache;
} store;

TEST(random_calls_and_jobs_agree_with_the_model)
{
    coverage seen = {0};
    for (uint64_t round = 0; round < rig.rounds / 2 + 50; round++) {
        run_world(rig.seed * 1000000 + round, STEPS, &seen);
    }
    require(seen.hits > 0 && seen.checked_puts > 0 && seen.leased_gets > 0 && seen.moves > 0,
            "some checks never ran");
}

static void close_store(void)
{
    kvf_cache_destroy(store.cache);
    kvf_header_free(&store.header);
}

static void open_store(const kvf_group_desc *groups, uint32_t count, uint64_t host_bytes,
                       uint64_t disk_bytes, bool has_remote)
{
    assert_ok(kvf_header_make(&store.header, groups, count, (kvf_bytes){0}));
    kvf_cache_settings settings = {.header = &store.header,
                                   .host_bytes = host_bytes,
                                   .disk_bytes = disk_bytes,
                                   .drive_count = disk_bytes > 0,
                                   .has_remote = has_remote,
                                   .threads = 1,
                                   .eviction = KVF_EVICTION_LRU};
    assert_ok(kvf_cache_create(&settings, &store.cache));
    if (disk_bytes > 0) {
        assert_ok(kvf_cache_end_loading(store.cache, &(kvf_loader){0}));
    }
}

/* The second group needs its `last` blocks. */
static void open_raw(uint32_t groups, uint64_t last, uint64_t blocks)
{
    static const kvf_plane plane = {.segment_bytes = RAW_BYTES};
    const kvf_group_desc descs[] = {{&plane, 1, KVF_PACKING_NONE, 0},
                                    {&plane, 1, KVF_PACKING_NONE, last}};
    open_store(descs, groups, blocks * RAW_BYTES, 0, false);
}

typedef struct flight {
    kvf_put put;
    uint32_t count;
    kvf_id ids[MOST_KEYS];
    kvf_location locations[MOST_KEYS];
} flight;

static void begin(flight *call, uint32_t group, uint32_t first, uint32_t count)
{
    kvf_key keys[MOST_KEYS];
    for (uint32_t i = 0; i < count; i++) {
        keys[i] = key_of(first + i);
    }
    call->put = (kvf_put){.waits = true};
    call->count = 0;
    assert_ok(kvf_cache_begin_put(store.cache, &(kvf_call){keys, count, group, NULL}, call->ids));
    for (uint32_t i = 0; i < count; i++) {
        kvf_id id = call->ids[call->count] = call->ids[i];
        kvf_placement placement =
            kvf_cache_reserve(store.cache, &call->put, id, &call->locations[call->count]);
        require(placement == KVF_RESERVED || placement == KVF_PRESENT, "a put found no room");
        call->count += placement == KVF_RESERVED;
    }
}

static void commit(flight *call, uint64_t percent_with_tails)
{
    for (uint32_t i = 0; i < call->count; i++) {
        bool has_tails = random_below(100) < percent_with_tails;
        call->locations[i].tail_bytes = has_tails ? 16 * (uint32_t)random_between(8, 50) : 0;
        kvf_cache_commit(store.cache, &call->put, call->ids[i], &call->locations[i]);
    }
    call->count = 0;
}

static void put(uint32_t group, uint32_t first, uint32_t count)
{
    flight call;
    begin(&call, group, first, count);
    commit(&call, 0);
}

static bool has(uint32_t group, uint32_t number)
{
    kvf_key key = key_of(number);
    kvf_tier tier = KVF_TIER_NONE;
    kvf_cache_locate(store.cache, &(kvf_call){&key, 1, group, NULL}, &tier);
    return tier != KVF_TIER_NONE;
}

TEST(a_put_that_relied_on_a_failed_one_leaves_an_error)
{
    open_raw(1, 0, 4);
    for (int is_relied_on = 0; is_relied_on < 2; is_relied_on++) {
        flight failing;
        begin(&failing, 0, 0, 1);
        put(0, 0, (uint32_t)is_relied_on);
        kvf_cache_commit(store.cache, &failing.put, failing.ids[0], NULL);
        assert_false(has(0, 0));
        assert_int_equal(kvf_cache_take_error(store.cache, KVF_LOCAL, &(kvf_error){0}),
                         is_relied_on);
    }
    close_store();
}

static void touch(uint32_t number)
{
    kvf_key key = key_of(number);
    assert_ok(kvf_cache_touch(store.cache, KVF_ALL_GROUPS, &key, 1));
}

static uint32_t match(uint32_t count)
{
    kvf_key keys[MOST_KEYS];
    for (uint32_t i = 0; i < count; i++) {
        keys[i] = key_of(i);
    }
    bool is_final = false;
    return kvf_cache_match(store.cache, &(kvf_lease_desc){.keys = keys, .count = count}, &is_final);
}

TEST(lru_evicts_as_a_list_of_times_does)
{
    enum { ROOM = 13 };
    uint32_t used[KEYS + 1] = {[KEYS] = UINT32_MAX}; /* 0: absent */
    open_raw(1, 0, ROOM);
    for (uint32_t time = 1; time < 3000; time++) {
        uint32_t key = (uint32_t)random_below(KEYS);
        if (one_in(3)) {
            touch(key);
            used[key] = used[key] > 0 ? time : 0;
            continue;
        }
        put(0, key, 1);
        used[key] = time;
        uint32_t oldest = KEYS, count = 0;
        for (uint32_t i = 0; i < KEYS; i++) {
            count += used[i] > 0;
            oldest = used[i] > 0 && used[i] < used[oldest] ? i : oldest;
        }
        used[oldest] = count > ROOM ? 0 : used[oldest];
        for (uint32_t i = 0; i < KEYS; i++) {
            assert_int_equal(has(0, i), used[i] > 0);
        }
    }
    close_store();
}

static uint64_t match_doubled(uint32_t count)
{
    uint64_t before = stat_of(store.cache, KVF_STAT_LOOKUP_DOUBLED_HITS);
    match(count);
    return stat_of(store.cache, KVF_STAT_LOOKUP_DOUBLED_HITS) - before;
}

TEST(twice_the_memory_would_have_the_latest_victims_unless_they_were_removed)
{
    open_raw(1, 0, 10);
    put(0, 0, 10);
    put(0, 20, 10);
    assert_int_equal(match_doubled(12), 10);
    put(0, 30, 3);
    assert_int_equal(match_doubled(12), 7);
    put(0, 0, 2);
    assert_int_equal(stat_of(store.cache, KVF_STAT_HOST_REFILLS), 2);
    kvf_key key = key_of(4);
    kvf_cache_remove(store.cache, KVF_ALL_GROUPS, &key, 1);
    assert_int_equal(match_doubled(12), 4);
    kvf_cache_remove(store.cache, KVF_ALL_GROUPS, NULL, 0);
    put(0, 0, 2);
    assert_int_equal(match_doubled(12), 2);
    close_store();
}

TEST(twice_the_memory_would_still_need_a_whole_window)
{
    open_raw(2, 2, 12);
    put(0, 0, 8);
    put(1, 3, 2);
    put(1, 7, 1);
    put(0, 20, 12);
    assert_int_equal(match(8), 0);
    assert_int_equal(match_doubled(8), 5);
    close_store();
}

TEST(a_victims_age_is_known_after_many_later_uses)
{
    const int64_t step_ms = 20;
    for (int64_t age_ms = 5000, bucket = 0; bucket <= KVF_AGE_BUCKETS; bucket++) {
        open_raw(1, 0, 2);
        put(0, 1, 1);
        for (int64_t ms = 0; ms < 2 * age_ms; ms += step_ms + age_ms / 20000) {
            kvf_cache_set_time(store.cache, ms * 1000000);
            put(0, ms <= age_ms ? 0 : 1, 1);
        }
        put(0, 2, 1);
        assert_in_range(stat_of(store.cache, KVF_STAT_HOST_VICTIM_MILLISECONDS), age_ms * 99 / 100,
                        age_ms * 16 / 15);
        for (int i = 0; i < KVF_AGE_BUCKETS; i++) {
            assert_int_equal(stat_of(store.cache, KVF_STAT_HOST_VICTIMS_10S + i), i >= bucket);
        }
        close_store();
        age_ms = bucket < KVF_AGE_BUCKETS ? kvf_age_limits[bucket] * INT64_C(1100) : 0;
    }
}

TEST(a_hit_refreshes_its_ancestors)
{
    open_raw(1, 0, 6);
    put(0, 0, 3);
    put(0, 10, 1);
    put(0, 20, 1);
    touch(2);
    put(0, 30, 1);
    touch(10);
    touch(2);
    /* 20, 30 and 10 go first, and only then the prefix, from its end. */
    put(0, 40, 4);
    assert_int_equal(match(3), 2);
    assert_false(has(0, 10) || has(0, 20) || has(0, 30));
    close_store();

    /* The ancestors outlive a block that is newer than their own last use. */
    open_raw(1, 0, 4);
    put(0, 0, 3);
    put(0, 10, 1);
    touch(2);
    kvf_key leaf = key_of(2);
    kvf_cache_remove(store.cache, KVF_ALL_GROUPS, &leaf, 1);
    put(0, 20, 2);
    assert_int_equal(match(3), 2);
    assert_false(has(0, 10));
    close_store();
}

TEST(the_ranks_of_a_key_are_evicted_together)
{
    open_raw(2, 0, 6);
    put(0, 0, 3);
    put(1, 0, 3);
    put(0, 10, 1);
    assert_false(has(0, 2) || has(1, 2));
    assert_int_equal(match(3), 2);
    close_store();
}

TEST(a_window_needs_only_its_last_blocks)
{
    open_raw(2, 2, 20);
    put(0, 0, 8);
    assert_int_equal(match(8), 0);
    put(1, 0, 1);
    assert_int_equal(match(8), 1);
    put(1, 3, 2);
    put(1, 6, 1);
    assert_int_equal(match(8), 5);
    assert_int_equal(match(4), 1);
    put(1, 7, 3);
    assert_int_equal(match(10), 8);
    close_store();
}

enum { BITMAP_BYTES = 600 };

/* The size of the smallest free run that can take the extent, or 0. */
static uint64_t best_run(const bool *used, uint64_t bytes, uint64_t alignment)
{
    uint64_t best = 0;
    for (uint64_t start = 0, end = 0; start < BITMAP_BYTES; start = ++end) {
        while (end < BITMAP_BYTES && !used[end]) {
            end++;
        }
        if (kvf_round_up(start, alignment) + bytes <= end && (best == 0 || end - start < best)) {
            best = end - start;
        }
    }
    return best;
}

TEST(the_allocator_agrees_with_a_bitmap)
{
    bool used[BITMAP_BYTES] = {0};
    kvf_range taken[16] = {0};
    kvf_extents extents = {0};
    assert_true(kvf_extents_give(&extents, 0, BITMAP_BYTES));
    for (int step = 0; step < 10000; step++) {
        kvf_range *range = &RANDOM_OF(taken);
        assert_true(kvf_extents_give(&extents, range->start, range->end - range->start));
        memset(used + range->start, 0, range->end - range->start);
        *range = (kvf_range){0};
        uint64_t bytes = random_between(1, 80), alignment = 1u << random_below(4);
        uint64_t best = best_run(used, bytes, alignment);
        uint64_t start = kvf_extents_take(&extents, bytes, alignment, one_in(2));
        assert_int_equal(start == KVF_NO_EXTENT, best == 0);
        if (start == KVF_NO_EXTENT) {
            continue;
        }
        kvf_range run = {start, start};
        while (run.start > 0 && !used[run.start - 1]) {
            run.start--;
        }
        while (run.end < BITMAP_BYTES && !used[run.end]) {
            run.end++;
        }
        assert_true(start % alignment == 0 && start + bytes <= run.end);
        assert_int_equal(run.end - run.start, best);
        memset(used + start, 1, bytes);
        *range = (kvf_range){start, start + bytes};
    }
    kvf_extents_destroy(&extents);
}

static kvf_store_job job;

static void finish_job(kvf_outcome outcome)
{
    for (uint32_t i = 0; i < job.count; i++) {
        job.items[i].outcome = outcome;
    }
    kvf_cache_finish_job(store.cache, &job);
}

static void write_everything(void)
{
    while (kvf_cache_take_job(store.cache, KVF_DISK_WRITES, 1, &job)) {
        finish_job(KVF_DONE);
    }
}

static void open_tiers(uint64_t host_blocks, uint64_t disk_blocks, bool has_remote)
{
    static const kvf_plane plane = {.segment_bytes = RAW_BYTES};
    open_store(&(kvf_group_desc){&plane, 1, KVF_PACKING_NONE, 0}, 1, host_blocks * RAW_BYTES,
               disk_blocks * RAW_BYTES, has_remote);
}

static void put_on_disk(uint32_t first, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        put(0, first + i, 1);
        write_everything();
    }
}

TEST(a_waiting_put_keeps_its_blocks_until_the_next_tier_has_them)
{
    for (int has_remote = 0; has_remote < 2; has_remote++) {
        open_tiers(4, has_remote ? 0 : 10, has_remote);
        put(0, 0, 4);
        kvf_key key = key_of(10);
        kvf_id id = KVF_NO_ID;
        kvf_put call = {.waits = true};
        kvf_location location;
        assert_ok(kvf_cache_begin_put(store.cache, &(kvf_call){&key, 1, 0, NULL}, &id));
        assert_int_equal(kvf_cache_reserve(store.cache, &call, id, &location), KVF_NOT_YET);
        assert_true(kvf_cache_take_job(store.cache,
                                       has_remote ? KVF_REMOTE_WRITES : KVF_DISK_WRITES, 1, &job));
        finish_job(KVF_DONE);
        assert_int_equal(kvf_cache_reserve(store.cache, &call, id, &location), KVF_RESERVED);
        close_store();
    }
}

TEST(a_try_for_room_that_fails_wakes_nobody)
{
    flight other;
    open_raw(1, 0, 2);
    put(0, 0, 1);
    begin(&other, 0, 10, 1);
    const kvf_key keys[] = {key_of(0), key_of(1)};
    kvf_id id = KVF_NO_ID;
    kvf_location location;
    assert_ok(kvf_cache_begin_put(store.cache, &(kvf_call){keys + 1, 1, 0, keys}, &id));
    uint64_t version = kvf_cache_version(store.cache);
    assert_int_equal(kvf_cache_reserve(store.cache, &(kvf_put){.waits = true}, id, &location),
                     KVF_NOT_YET);
    assert_int_equal(kvf_cache_version(store.cache), version);
    close_store();
}

TEST(a_removal_waits_for_the_extent_of_a_failed_takeover)
{
    open_tiers(1, 1, false);
    put_on_disk(0, 1);
    put(0, 1, 1);
    assert_true(kvf_cache_take_job(store.cache, KVF_DISK_WRITES, 1, &job) && job.items[0].replaces);
    kvf_key victim = key_of(0);
    kvf_cache_remove(store.cache, KVF_ALL_GROUPS, &victim, 1);
    kvf_mark mark = kvf_cache_mark(store.cache);
    kvf_error error;
    finish_job(KVF_FAILED);
    assert_false(kvf_cache_is_erased(store.cache, &mark, &error));
    write_everything();
    assert_true(kvf_cache_is_erased(store.cache, &mark, &error));
    close_store();
}

enum { BACKLOG = 3 * KVF_MAX_BATCH };

/* The second half of the blocks has replaced older ones, so their ids are not in the disk's order.
 */
static void clear_a_large_disk(void)
{
    open_tiers(1, BACKLOG, false);
    put_on_disk(0, BACKLOG + BACKLOG / 2);
    kvf_cache_remove(store.cache, KVF_ALL_GROUPS, NULL, 0);
}

TEST(a_clear_erases_in_the_order_of_the_disk_and_takes_turns_with_writes)
{
    clear_a_large_disk();
    put(0, 0, 1);
    assert_true(kvf_cache_take_job(store.cache, KVF_DISK_WRITES, 1, &job) && job.erases);
    for (uint32_t i = 0; i < KVF_MAX_BATCH; i++) {
        assert_int_equal(job.items[i].record.offset, i * RAW_BYTES);
    }
    finish_job(KVF_DONE);
    assert_true(kvf_cache_take_job(store.cache, KVF_DISK_WRITES, 1, &job) && !job.erases);
    close_store();
}

TEST(an_interrupted_close_leaves_the_erasures_to_the_next_opening)
{
    clear_a_large_disk();
    kvf_cache_drop_writes(store.cache);
    kvf_mark mark = kvf_cache_mark(store.cache);
    kvf_error left;
    assert_true(kvf_cache_is_written(store.cache, &mark));
    assert_true(kvf_cache_is_erased(store.cache, &mark, &left) && left.status != KVF_OK);
    close_store();
}

TEST(a_lease_keeps_a_block_on_disk_when_its_prefetch_fails)
{
    open_tiers(2, 4, false);
    put_on_disk(0, 3);
    kvf_key key = key_of(0);
    kvf_lease_desc desc = {.keys = &key, .count = 1, .prefetch = 1, .timeout_ns = KVF_FOREVER};
    uint64_t lease = 0, hits = 0;
    assert_ok(kvf_cache_lease(store.cache, &desc, true, NULL, &lease));
    assert_true(kvf_cache_take_job(store.cache, KVF_DISK_READS, 1, &job));
    finish_job(KVF_FAILED);
    assert_true(kvf_cache_lease_is_done(store.cache, lease, &hits) && hits == 1);
    put_on_disk(10, 8);
    assert_true(has(0, 0));
    close_store();
}

static kvf_answer acquire(kvf_claim *claim)
{
    kvf_location location;
    const char *why = NULL;
    return kvf_cache_acquire(store.cache, 0, claim, true, &location, &why);
}

/* Of a block that is not in host memory. */
static kvf_claim start_fetch(uint32_t number)
{
    kvf_key key = key_of(number);
    kvf_claim claim;
    assert_ok(kvf_cache_begin_get(store.cache, &(kvf_call){&key, 1, 0, NULL}, true, &claim));
    assert_int_equal(acquire(&claim), KVF_AWAITED);
    return claim;
}

TEST(a_block_that_is_removed_during_its_read_is_a_miss)
{
    open_tiers(1, 4, false);
    put_on_disk(0, 2);
    kvf_claim claim = start_fetch(0);
    assert_true(kvf_cache_take_job(store.cache, KVF_DISK_READS, 1, &job));
    kvf_cache_remove(store.cache, KVF_ALL_GROUPS, &job.items[0].record.key, 1);
    finish_job(KVF_DONE);
    assert_int_equal(acquire(&claim), KVF_MISSED);
    close_store();
}

/* Says whether there was room to read it. */
static bool get_from_a_server(uint32_t number)
{
    kvf_claim claim = start_fetch(number);
    bool has_room = kvf_cache_take_job(store.cache, KVF_REMOTE_READS, 1, &job);
    if (has_room) {
        finish_job(KVF_DONE);
    }
    kvf_cache_abandon(store.cache, &claim);
    return has_room;
}

TEST(a_slow_disk_holds_up_no_get_from_a_server_and_loses_no_put)
{
    open_tiers(3, 10, true);
    put(0, 0, 1);
    assert_true(kvf_cache_take_job(store.cache, KVF_REMOTE_WRITES, 1, &job));
    finish_job(KVF_DONE);
    assert_true(get_from_a_server(1) && get_from_a_server(2) && !get_from_a_server(3));
    kvf_cache_set_time(store.cache, 500 * MILLISECOND);
    for (uint32_t number = 4; number < 10; number++) {
        assert_true(get_from_a_server(number));
    }
    write_everything();
    assert_true(has(0, 0));
    assert_int_equal(stat_of(store.cache, KVF_STAT_DISK_BLOCKS), 3);
    close_store();
}

static void finish_uploads(void)
{
    while (kvf_cache_take_job(store.cache, KVF_REMOTE_WRITES, 1, &job)) {
        finish_job(KVF_DONE);
    }
}

/* A block that is held keeps its ancestors too, so one is enough to fill the disk. */
static void replace_the_source_of_an_upload(uint64_t host_blocks, bool is_deleted)
{
    static kvf_store_job upload;
    open_tiers(host_blocks, 4, true);
    put(0, 0, 4);
    write_everything();
    finish_uploads();
    put(0, 3, 1);
    write_everything();
    assert_true(kvf_cache_take_job(store.cache, KVF_REMOTE_WRITES, 1, &upload));
    assert_true(upload.count == 1 && upload.items[0].from_disk);
    put_on_disk(10, 1);
    assert_int_equal(stat_of(store.cache, KVF_STAT_DISK_WRITES), 4);
    kvf_cache_set_time(store.cache, 500 * MILLISECOND);
    write_everything();
    assert_int_equal(stat_of(store.cache, KVF_STAT_DISK_WRITES), 5);
    assert_int_equal(has(0, 3), host_blocks > 0);
    kvf_cache_remove(store.cache, KVF_ALL_GROUPS, &upload.items[0].record.key, is_deleted);
    upload.items[0].outcome = KVF_DAMAGED; /* it has read the new block */
    kvf_cache_finish_job(store.cache, &upload);
}

TEST(a_slow_upload_from_the_disk_leaves_it_to_new_blocks)
{
    for (int variant = 0; variant < 4; variant++) {
        bool is_deleted = variant % 2 != 0;
        replace_the_source_of_an_upload(variant < 2 ? 0 : 6, is_deleted);
        assert_int_equal(stat_of(store.cache, KVF_STAT_DAMAGED), 0);
        assert_int_equal(stat_of(store.cache, KVF_STAT_REMOTE_SKIPPED), !is_deleted);
        assert_int_equal(kvf_cache_take_error(store.cache, KVF_REMOTE, &(kvf_error){0}),
                         !is_deleted);
        close_store();
    }
}

TEST(a_read_from_a_server_does_not_keep_its_key_on_disk)
{
    static kvf_store_job fetch;
    open_tiers(4, 1, true);
    kvf_claim claim = start_fetch(0);
    assert_true(kvf_cache_take_job(store.cache, KVF_REMOTE_READS, 1, &fetch));
    kvf_cache_abandon(store.cache, &claim);
    for (uint32_t number = 0; number < 2; number++) {
        put_on_disk(number, 1);
        finish_uploads();
    }
    assert_int_equal(stat_of(store.cache, KVF_STAT_DISK_WRITES), 2);
    close_store();
}

/* The mean number of blocks in a full tier between bursts of puts, against raw ones. */
static double capacity_under_churn(kvf_level level, uint64_t percent_with_tails)
{
    enum { RAW_BLOCKS = 4096, PLANES = 64, BURSTS = 120 };
    static flight calls[4];
    kvf_plane planes[PLANES];
    for (uint32_t i = 0; i < PLANES; i++) {
        planes[i] = (kvf_plane){.segment_bytes = 32 * KIB};
    }
    uint64_t bytes = 2 * MIB * RAW_BLOCKS;
    open_store(&(kvf_group_desc){planes, PLANES, KVF_PACKING_BF16, 0}, 1, bytes,
               level == KVF_ON_DISK ? bytes : 0, false);
    uint64_t sum = 0;
    for (uint32_t burst = 0, next = 0; burst < 2 * BURSTS; burst++) {
        uint64_t count = random_between(1, COUNT_OF(calls));
        for (uint64_t i = 0; i < count; i++, next += MOST_KEYS) {
            begin(&calls[i], 0, next, (uint32_t)random_between(1, MOST_KEYS));
        }
        for (uint64_t i = 0, first = random_below(count); i < count; i++) {
            commit(&calls[(first + i) % count], percent_with_tails);
        }
        write_everything();
        kvf_stat blocks = level == KVF_ON_DISK ? KVF_STAT_DISK_BLOCKS : KVF_STAT_HOST_BLOCKS;
        sum += burst >= BURSTS ? stat_of(store.cache, blocks) : 0;
    }
    close_store();
    return (double)sum / BURSTS / RAW_BLOCKS;
}

TEST(packed_blocks_add_capacity_under_churn)
{
    for (int level = 0; level < KVF_LEVELS; level++) {
        for (uint64_t percent = 0; percent <= 40; percent += 40) {
            double ratio = capacity_under_churn(level, percent);
            printf("%s, %d%% with tails: %.3f times the raw blocks\n",
                   level == KVF_IN_HOST ? "host" : "disk", (int)percent, ratio);
            require(ratio >= 1.38, "the tier holds too little");
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(lru_evicts_as_a_list_of_times_does),
        CASE(twice_the_memory_would_have_the_latest_victims_unless_they_were_removed),
        CASE(twice_the_memory_would_still_need_a_whole_window),
        CASE(a_victims_age_is_known_after_many_later_uses),
        CASE(a_put_that_relied_on_a_failed_one_leaves_an_error),
        CASE(a_hit_refreshes_its_ancestors),
        CASE(the_ranks_of_a_key_are_evicted_together),
        CASE(a_window_needs_only_its_last_blocks),
        CASE(the_allocator_agrees_with_a_bitmap),
        CASE(a_waiting_put_keeps_its_blocks_until_the_next_tier_has_them),
        CASE(a_try_for_room_that_fails_wakes_nobody),
        CASE(a_removal_waits_for_the_extent_of_a_failed_takeover),
        CASE(a_clear_erases_in_the_order_of_the_disk_and_takes_turns_with_writes),
        CASE(an_interrupted_close_leaves_the_erasures_to_the_next_opening),
        CASE(a_lease_keeps_a_block_on_disk_when_its_prefetch_fails),
        CASE(a_block_that_is_removed_during_its_read_is_a_miss),
        CASE(a_slow_disk_holds_up_no_get_from_a_server_and_loses_no_put),
        CASE(a_slow_upload_from_the_disk_leaves_it_to_new_blocks),
        CASE(a_read_from_a_server_does_not_keep_its_key_on_disk),
        CASE(packed_blocks_add_capacity_under_churn),
        CASE(random_calls_and_jobs_agree_with_the_model),
    };
    return run_suite("cache", NO_DRIVER, tests, COUNT_OF(tests));
}
