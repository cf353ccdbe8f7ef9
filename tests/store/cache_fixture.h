/* One cache with no threads and no I/O, whose calls and jobs a test steps through. */
#ifndef KVF_TESTS_STORE_CACHE_FIXTURE_H
#define KVF_TESTS_STORE_CACHE_FIXTURE_H

#include "store/cache_model.h"

enum { RAW_BYTES = 4096, MOST_KEYS = 128 };

typedef struct cache_fixture {
    kvf_header header;
    kvf_cache *cache;
} cache_fixture;

extern cache_fixture store;
extern kvf_store_job job;

typedef struct flight {
    kvf_put put;
    uint32_t count;
    kvf_id ids[MOST_KEYS];
    kvf_location locations[MOST_KEYS];
} flight;

void close_store(void);
void open_store(const kvf_group_desc *groups, uint32_t count, uint64_t host_bytes,
                uint64_t disk_bytes, bool has_remote);
/* The second group needs its `last` blocks. */
void open_raw(uint32_t groups, uint64_t last, uint64_t blocks);
void begin(flight *call, uint32_t group, uint32_t first, uint32_t count);
void commit(flight *call, uint64_t percent_with_tails);
void put(uint32_t group, uint32_t first, uint32_t count);
bool has(uint32_t group, uint32_t number);
void finish_job(kvf_outcome outcome);
void finish_all(kvf_queue_kind queue);

#endif
