/* The cache's jobs for the disk and the servers, in exact cases: failed, slow and overtaken. */
#include "store/cache_fixture.h"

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
        finish_all(KVF_DISK_WRITES);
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
    finish_all(KVF_DISK_WRITES);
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
    finish_all(KVF_DISK_WRITES);
    assert_true(has(0, 0));
    assert_int_equal(stat_of(store.cache, KVF_STAT_DISK_BLOCKS), 3);
    close_store();
}

/* A block that is held keeps its ancestors too, so one is enough to fill the disk. */
static void replace_the_source_of_an_upload(uint64_t host_blocks, bool is_deleted)
{
    static kvf_store_job upload;
    open_tiers(host_blocks, 4, true);
    put(0, 0, 4);
    finish_all(KVF_DISK_WRITES);
    finish_all(KVF_REMOTE_WRITES);
    put(0, 3, 1);
    finish_all(KVF_DISK_WRITES);
    assert_true(kvf_cache_take_job(store.cache, KVF_REMOTE_WRITES, 1, &upload));
    assert_true(upload.count == 1 && upload.items[0].from_disk);
    put_on_disk(10, 1);
    assert_int_equal(stat_of(store.cache, KVF_STAT_DISK_WRITES), 4);
    kvf_cache_set_time(store.cache, 500 * MILLISECOND);
    finish_all(KVF_DISK_WRITES);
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
        finish_all(KVF_REMOTE_WRITES);
    }
    assert_int_equal(stat_of(store.cache, KVF_STAT_DISK_WRITES), 2);
    close_store();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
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
    };
    return run_suite("cache_jobs", NO_DRIVER, tests, COUNT_OF(tests));
}
