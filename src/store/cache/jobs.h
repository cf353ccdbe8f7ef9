/* The cache's work for the lower tiers. A job holds all that it needs, so a worker runs it with no
 * lock, and brings the results back. */
#ifndef KVF_STORE_CACHE_JOBS_H
#define KVF_STORE_CACHE_JOBS_H

#include <sys/queue.h>

#include "store/backend/backend.h"
#include "store/cache/cache.h"
#include "store/format/record.h"

/* Each has threads of its own, so that none holds up another. */
typedef enum kvf_queue_kind {
    KVF_DISK_READS,
    KVF_DISK_WRITES,
    KVF_REMOTE_READS,
    KVF_REMOTE_WRITES,
    KVF_REMOTE_LOOKUPS,
    KVF_QUEUES
} kvf_queue_kind;

typedef struct kvf_job_item {
    kvf_id id;
    kvf_record record; /* the key and the group; the rest if the disk takes part */
    uint32_t drive, record_number;
    kvf_location location;

    bool replaces;  /* a write takes over another block's record and extent */
    bool verifies;  /* a write leaves a sound block alone, but reads it to find out */
    bool sends;     /* an upload does more than tell the server of a use */
    bool from_disk; /* its source */

    /* The results. A write that found damage and did not mend it is KVF_DAMAGED. */
    kvf_outcome outcome;
    bool written, saw_damage;
    int os_error;
} kvf_job_item;

typedef struct kvf_store_job {
    kvf_queue_kind queue;
    bool erases; /* a job of the disk's writers */
    uint32_t count;
    uint64_t bytes;
    kvf_error error;    /* the first, as a result */
    int64_t elapsed_ns; /* a result too */

    /* The cache's own. */
    LIST_ENTRY(kvf_store_job) link;
    uint64_t number, queue_position, lease;
    int64_t taken_at;
    double speed_start;
    bool released_disk; /* a slow upload's sources may be replaced before it reads them */

    kvf_job_item items[KVF_MAX_BATCH];
} kvf_store_job;

/* Whether a take is worth trying. It may still find no room. */
bool kvf_cache_has_work(const kvf_cache *cache, kvf_queue_kind queue);
bool kvf_cache_take_job(kvf_cache *cache, kvf_queue_kind queue, uint32_t servers,
                        kvf_store_job *job);
void kvf_cache_finish_job(kvf_cache *cache, kvf_store_job *job);

/* A point in the cache's history. */
typedef struct kvf_mark {
    uint64_t writes, uploads, erasures, retries, jobs;
    uint32_t moves;
} kvf_mark;

kvf_mark kvf_cache_mark(const kvf_cache *cache);

/* Whether all that was queued by then has been written, or has failed. It moves the mark of a write
 * that had to queue again. */
bool kvf_cache_is_written(const kvf_cache *cache, kvf_mark *mark);
bool kvf_cache_is_uploaded(const kvf_cache *cache, const kvf_mark *mark);

/* Whether the jobs of that queue that had begun by then have ended. */
bool kvf_cache_jobs_have_ended(const kvf_cache *cache, kvf_queue_kind queue, const kvf_mark *mark);

/* Whether the disk has dealt with what was removed by then. `error` says if any of it is left. */
bool kvf_cache_is_erased(const kvf_cache *cache, const kvf_mark *mark, kvf_error *error);
void kvf_cache_retry_erasures(kvf_cache *cache);

/* Forgets the writes and erasures that have not begun. */
void kvf_cache_drop_writes(kvf_cache *cache);

/* The stamps of a drive's records are saved by the page. Copies the first changed page from `page`
 * on, and returns how many stamps it has, or 0. */
#define KVF_PAGE_STAMPS 512
uint32_t kvf_cache_take_stamps(kvf_cache *cache, uint32_t drive, uint32_t *page,
                               uint64_t stamps[KVF_PAGE_STAMPS]);

#endif
