/* What the files of the cache share. No entry's address outlasts a kvf_cache_make_room. */
#ifndef KVF_STORE_CACHE_STATE_H
#define KVF_STORE_CACHE_STATE_H

#include "store/cache/ages.h"
#include "store/cache/ghosts.h"
#include "store/cache/jobs.h"
#include "store/cache/policy.h"
#include "store/cache/queue.h"
#include "store/cache/space.h"
#include "store/cache/speed.h"

/* Enough for a drive or a socket, and little enough that a request spreads over the workers. */
#define KVF_JOB_BYTES (8 * KVF_MIB)

/* After so many failed reads in a row a block is no hit, so that a put comes to replace it. */
#define KVF_MAX_READ_ERRORS 3

/* The flags of an entry, after KVF_LISTED. */
enum {
    KVF_READING_DISK = 1u << 1, /* queued, or in a job */
    KVF_WRITE_QUEUED = 1u << 2,
    KVF_UPLOAD_QUEUED = 1u << 3,
    KVF_PINNED_TO_WRITE = 1u << 4,
    KVF_HOST_PINNED_TO_UPLOAD = 1u << 5,
    KVF_DISK_PINNED_TO_UPLOAD = 1u << 6,
    KVF_SEND = 1u << 7, /* if the server lacks it */
    KVF_VERIFY_DISK = 1u << 8,
    KVF_VERIFY_REMOTE = 1u << 9,
    KVF_REFUSED = 1u << 10, /* the disk had no room, so its children are of no use there */
    KVF_RETRIED = 1u << 11,
    KVF_ERASURE_AWAITED = 1u << 12, /* its extent may hold a block that was removed */
    KVF_PUT_WAITS = 1u << 13,       /* a put that waits has left it to the one that fills it */
    KVF_READING_REMOTE = 1u << 14,
    KVF_PINNED_TO_PROMOTE = 1u << 15, /* from a server to the disk */
    KVF_FETCHING = KVF_READING_DISK | KVF_READING_REMOTE
};

/* Where the bytes in host memory came from, or why they did not come. */
typedef enum kvf_origin {
    KVF_FROM_PUT,
    KVF_FROM_DISK,
    KVF_FROM_REMOTE,
    KVF_NOT_FOUND,
    KVF_FOUND_DAMAGED,
    KVF_DISK_FAILED,
    KVF_REMOTE_FAILED,
    KVF_NO_ROOM
} kvf_origin;

typedef struct kvf_group {
    const kvf_schema *schema;
    kvf_groups store; /* those that share its keys */
    uint32_t users;   /* of the store, in its first group */
    uint32_t last;
    uint32_t nominal_bytes;              /* of a block, for budgets */
    uint32_t main_bytes, overflow_bytes; /* that a put reserves; the first may grow */
    uint32_t commits, near_misses;       /* lately; the tails of the second wanted more margin */
    uint64_t stats[KVF_STATS];
} kvf_group;

typedef struct kvf_local_tier {
    uint64_t bytes; /* 0: there is none */
    kvf_candidates candidates;
    uint32_t busy;            /* replicas that a copy or a job will let go of */
    uint64_t unwritten_bytes; /* pinned until a lower tier has them */
    uint64_t leased_bytes;
} kvf_local_tier;

typedef struct kvf_fetches {
    kvf_queue from_disk, from_remote;
    uint64_t remote_bytes; /* in jobs */
    bool starved[KVF_QUEUES];
    kvf_error errors[KVF_ERROR_PLACES]; /* the latest */
    kvf_speed speeds[KVF_ERROR_PLACES];
} kvf_fetches;

/* A position in a queue, and when it was the last. */
typedef struct kvf_lag {
    uint64_t position;
    int64_t since;
} kvf_lag;

typedef struct kvf_disk {
    kvf_space *spaces;
    uint32_t drive_count, next_drive;
    kvf_queue writes, erasures, failed_erasures;
    kvf_lag lag; /* of the writes */
    bool may_be_promoting;
    uint64_t stale_bytes; /* that are about to be free */
    uint64_t retries;
    uint32_t removed; /* awaited erasures that have not been tried */
    kvf_error erase_error;
    bool has_just_erased;
} kvf_disk;

typedef struct kvf_uploads {
    kvf_queue queue;
    uint64_t host_bytes; /* that jobs hold */
    kvf_lag lag;
    bool strands; /* host memory may be pinned for a block that the disk did not take */
} kvf_uploads;

typedef struct kvf_leases kvf_leases;

struct kvf_cache {
    kvf_cache_settings settings;
    uint32_t group_count;
    kvf_group *groups;
    uint64_t stats[KVF_STATS];         /* those that belong to no group */
    uint64_t retired_stats[KVF_STATS]; /* of the groups that have lost their place */
    kvf_index index;
    kvf_policy *policy;
    kvf_local_tier tiers[KVF_LEVELS];
    kvf_extents arena;
    int64_t now;
    uint64_t stamp, version, removals, next_job;
    LIST_HEAD(, kvf_store_job) jobs;
    kvf_fetches fetches;
    kvf_disk disk;
    kvf_uploads uploads;
    kvf_leases *leases;
    LIST_HEAD(, kvf_feed) feeds;
    kvf_error errors[KVF_ERROR_PLACES];
    bool logged[KVF_STATS];
    kvf_timeline timeline;
    kvf_ghosts ghosts;
};

static inline kvf_entry *kvf_entry_of(const kvf_cache *cache, kvf_id id)
{
    return &cache->index.entries[id];
}

static inline kvf_group *kvf_group_of(const kvf_cache *cache, kvf_id id)
{
    return &cache->groups[kvf_entry_of(cache, id)->group];
}

static inline uint32_t kvf_end_of(const kvf_cache *cache, kvf_groups groups)
{
    return (uint32_t)kvf_min(groups.first + groups.count, cache->group_count);
}

static inline bool kvf_has(const kvf_entry *entry, unsigned flags)
{
    return (entry->flags & flags) != 0;
}

static inline kvf_replica_state kvf_state(const kvf_entry *entry, kvf_level level)
{
    return entry->replicas[level].state;
}

static inline bool kvf_is_resident(const kvf_entry *entry, kvf_level level)
{
    return kvf_state(entry, level) == KVF_FILLING || kvf_state(entry, level) == KVF_READY;
}

static inline bool kvf_host_keeps(const kvf_cache *cache)
{
    return cache->settings.host_bytes > 0;
}

/* What leases can never take. Reads from the servers get half of it, and uploads beside a disk a
 * quarter, so a server that stops answering leaves room for local calls. */
static inline uint64_t kvf_unleasable_host_bytes(const kvf_cache *cache)
{
    return cache->tiers[KVF_IN_HOST].bytes / (kvf_host_keeps(cache) ? 2 : 1);
}

static inline bool kvf_has_disk(const kvf_cache *cache)
{
    return cache->disk.drive_count > 0;
}

/* ---- cache.c ---- */

/* For so many new entries. */
kvf_status kvf_cache_make_room(kvf_cache *cache, uint64_t entries);
kvf_tier kvf_tier_of(const kvf_cache *cache, kvf_id id);

/* ---- groups.c ---- */

kvf_status kvf_make_groups(kvf_cache *cache);
void kvf_configure_policy(kvf_cache *cache, uint32_t newest);

/* Rounds the length of a compact block up to a size that drives and DMA like. */
uint32_t kvf_extent_for(const kvf_group *group, uint64_t length);

/* ---- counters.c ---- */

/* The first message of each kind. */
void kvf_log_once(kvf_cache *cache, kvf_stat kind, const char *message);

/* ---- entries.c: the tree of prefixes, and an entry's life ---- */

/* An entry is freed with its last hold, unless a tier has it. */
void kvf_hold(kvf_cache *cache, kvf_id id);
void kvf_drop(kvf_cache *cache, kvf_id id);

/* Each of these needs a hold, which keeps the entry while its replica may go. */
void kvf_set_state(kvf_cache *cache, kvf_id id, kvf_level level, kvf_replica_state state);
void kvf_pin(kvf_cache *cache, kvf_id id, kvf_level level, int change);
void kvf_refer(kvf_cache *cache, kvf_id id, kvf_level level, int change);
/* A pin that ends within one operation, and so wakes nobody. `id` may be KVF_NO_ID. */
void kvf_shield(kvf_cache *cache, kvf_id id, kvf_level level, int change);
/* Changes the flags, and with them the pins that they stand for. */
void kvf_set_flags(kvf_cache *cache, kvf_id id, unsigned set, unsigned clear);

/* Gives a block that has no parent one, unless that would close a circle. */
void kvf_adopt(kvf_cache *cache, kvf_id id, kvf_id parent);

typedef enum kvf_use_flags {
    KVF_USE_CREATES = 1, /* entries for unknown keys; the index must have room for count + 1 */
    KVF_USE_PUTS = 2,
    KVF_USE_LINKS = 4,  /* the keys are a prefix, even those that were put apart */
    KVF_USE_COUNTS = 8, /* for the policy */
    KVF_USE_TOUCHES = 16
} kvf_use_flags;

/* Finds the entries of a call, and holds each. Those that it does not find are KVF_NO_ID. */
void kvf_use(kvf_cache *cache, const kvf_call *call, unsigned flags, kvf_id *ids);
void kvf_drop_all(kvf_cache *cache, const kvf_id *ids, uint32_t count);

/* ---- eviction.c ---- */

/* KVF_NO_ID if every block is in use, or is the ancestor of one that is. */
kvf_id kvf_victim(kvf_cache *cache, kvf_level level);
/* With the same key's blocks of the other ranks. `state` is what its own replica becomes. */
void kvf_evict(kvf_cache *cache, kvf_id id, kvf_level level, kvf_replica_state state);

/* For a block that is back in host memory, or deleted. Says whether it had a ghost. */
bool kvf_forget_ghost(kvf_cache *cache, const kvf_key *key, uint32_t group);

/* Reserves host memory, and evicts for it. */
bool kvf_host_take(kvf_cache *cache, const kvf_group *group, bool with_overflow,
                   kvf_location *location);
void kvf_host_give(kvf_cache *cache, const kvf_location *location);
/* Frees the part of the overflow that the tails do not need. */
void kvf_host_trim(kvf_cache *cache, const kvf_group *group, kvf_location *location);
/* After a take has failed: whether nothing but the end of a lease can make room. */
bool kvf_leases_fill_host(const kvf_cache *cache);
kvf_location kvf_location_of(const kvf_cache *cache, kvf_id id);
void kvf_set_location(kvf_cache *cache, kvf_id id, const kvf_location *location);

/* ---- feed.c ---- */

/* For a block that a tier has lost or has left out. It does nothing if the other tier has it. */
void kvf_feeds_note(kvf_cache *cache, kvf_id id);
void kvf_feeds_note_clear(kvf_cache *cache, kvf_groups groups);

/* ---- fetch.c ---- */

/* For a block that is pinned in host memory and is not there. False if no tier can have it. */
bool kvf_fetch(kvf_cache *cache, kvf_id id);
void kvf_take_fetches(kvf_cache *cache, uint32_t servers, kvf_store_job *job);
void kvf_finish_fetches(kvf_cache *cache, kvf_store_job *job);

/* ---- writeback.c ---- */

/* Whether host memory may keep one more block for the lower tiers, for a put that does not wait. */
bool kvf_may_pin_unwritten(const kvf_cache *cache, kvf_id id, kvf_level level);
void kvf_queue_write(kvf_cache *cache, kvf_id id, bool must_pin);
/* For a block from a server. The disk may do without it, once it is slow and room is short. */
void kvf_queue_promotion(kvf_cache *cache, kvf_id id);
bool kvf_unpin_slow_promotions(kvf_cache *cache);
void kvf_take_writes(kvf_cache *cache, kvf_store_job *job);
void kvf_finish_writes(kvf_cache *cache, kvf_store_job *job);

/* ---- load.c ---- */

/* The offset and the id of each block on disk, in order. NULL without memory; else free it. */
kvf_range *kvf_list_by_offset(const kvf_cache *cache, size_t *count);

/* ---- erase.c ---- */

/* For a stale replica that nothing uses. */
void kvf_queue_erasure(kvf_cache *cache, kvf_id id);
/* Makes removals wait until the entry's extent has been erased. */
void kvf_await_erasure(kvf_cache *cache, kvf_id id);
/* Those that have not begun count as failed. */
void kvf_put_off_erasures(kvf_cache *cache);
void kvf_take_erasures(kvf_cache *cache, kvf_store_job *job);
void kvf_finish_erasures(kvf_cache *cache, kvf_store_job *job);

/* ---- upload.c ---- */

void kvf_queue_upload(kvf_cache *cache, kvf_id id, bool must_pin);
/* Tells the servers of a use, unless they have just heard of one. */
void kvf_refresh(kvf_cache *cache, kvf_id id);
/* If the servers are slow, and there is a disk, lets a tier evict what they have yet to take. */
bool kvf_unpin_slow_uploads(kvf_cache *cache, kvf_level level);
void kvf_dequeue_upload(kvf_cache *cache);
void kvf_take_uploads(kvf_cache *cache, kvf_store_job *job);
void kvf_finish_uploads(kvf_cache *cache, kvf_store_job *job);

/* ---- leases.c ---- */

kvf_status kvf_leases_create(kvf_cache *cache);
void kvf_leases_destroy(kvf_cache *cache);
void kvf_leases_expire(kvf_cache *cache);
bool kvf_has_lookups(const kvf_cache *cache);
void kvf_take_lookups(kvf_cache *cache, kvf_store_job *job);
void kvf_finish_lookups(kvf_cache *cache, kvf_store_job *job);

/* ---- jobs.c ---- */

/* Describes the entry, and its place on disk. */
kvf_job_item kvf_item_of(const kvf_cache *cache, kvf_id id);
/* Makes that the job's next item. The job gets a hold. */
kvf_job_item *kvf_job_add(kvf_cache *cache, kvf_store_job *job, kvf_id id);
bool kvf_job_has_room(const kvf_store_job *job, uint64_t bytes, uint64_t limit);
bool kvf_is_running(const kvf_cache *cache, kvf_queue_kind queue);
/* After each push and pop. */
void kvf_time_queue(const kvf_cache *cache, const kvf_queue *queue, kvf_lag *lag);
/* Of KVF_DISK_WRITES or KVF_REMOTE_WRITES. */
bool kvf_is_slow(const kvf_cache *cache, kvf_queue_kind kind);
/* Clears the flags of each entry in the queue. */
void kvf_unpin_queue(kvf_cache *cache, const kvf_queue *queue, unsigned flags);
bool kvf_is_erasing_before(const kvf_cache *cache, uint64_t position);
/* After a read: drops a damaged replica, and remembers a failure. */
void kvf_note_disk_read(kvf_cache *cache, kvf_id id, kvf_outcome outcome);

#endif
