#include "store/cache_fixture.h"

cache_fixture store;
kvf_store_job job;

void close_store(void)
{
    kvf_cache_destroy(store.cache);
    kvf_header_free(&store.header);
}

void open_store(const kvf_group_desc *groups, uint32_t count, uint64_t host_bytes,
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

void open_raw(uint32_t groups, uint64_t last, uint64_t blocks)
{
    static const kvf_plane plane = {.segment_bytes = RAW_BYTES};
    const kvf_group_desc descs[] = {{&plane, 1, KVF_PACKING_NONE, 0},
                                    {&plane, 1, KVF_PACKING_NONE, last}};
    open_store(descs, groups, blocks * RAW_BYTES, 0, false);
}

void begin(flight *call, uint32_t group, uint32_t first, uint32_t count)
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

void commit(flight *call, uint64_t percent_with_tails)
{
    for (uint32_t i = 0; i < call->count; i++) {
        bool has_tails = random_below(100) < percent_with_tails;
        call->locations[i].tail_bytes = has_tails ? 16 * (uint32_t)random_between(8, 50) : 0;
        kvf_cache_commit(store.cache, &call->put, call->ids[i], &call->locations[i]);
    }
    call->count = 0;
}

void put(uint32_t group, uint32_t first, uint32_t count)
{
    flight call;
    begin(&call, group, first, count);
    commit(&call, 0);
}

bool has(uint32_t group, uint32_t number)
{
    kvf_key key = key_of(number);
    kvf_tier tier = KVF_TIER_NONE;
    kvf_cache_locate(store.cache, &(kvf_call){&key, 1, group, NULL}, &tier);
    return tier != KVF_TIER_NONE;
}

void finish_job(kvf_outcome outcome)
{
    for (uint32_t i = 0; i < job.count; i++) {
        job.items[i].outcome = outcome;
    }
    kvf_cache_finish_job(store.cache, &job);
}

void finish_all(kvf_queue_kind queue)
{
    while (kvf_cache_take_job(store.cache, queue, 1, &job)) {
        finish_job(KVF_DONE);
    }
}
