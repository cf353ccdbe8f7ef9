/* The cache's core, with no threads and no I/O: against a model, and in exact cases. */
#include <stdio.h>
#include <string.h>

#include "store/cache_fixture.h"

enum { STEPS = 800 };

TEST(random_calls_and_jobs_agree_with_the_model)
{
    coverage seen = {0};
    for (uint64_t round = 0; round < rig.rounds / 2 + 50; round++) {
        run_world(rig.seed * 1000000 + round, STEPS, &seen);
    }
    require(seen.hits > 0 && seen.checked_puts > 0 && seen.leased_gets > 0 && seen.moves > 0,
            "some checks never ran");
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
        finish_all(KVF_DISK_WRITES);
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
        CASE(packed_blocks_add_capacity_under_churn),
        CASE(random_calls_and_jobs_agree_with_the_model),
    };
    return run_suite("cache", NO_DRIVER, tests, COUNT_OF(tests));
}
