/* Writes to the servers. A block that is on disk leaves host memory free, and is read back when its
 * turn comes, so a slow server holds nothing up. */
#include "store/cache/state.h"

#define UPLOAD_PINS (KVF_HOST_PINNED_TO_UPLOAD | KVF_DISK_PINNED_TO_UPLOAD)
#define UPLOAD_FLAGS (KVF_UPLOAD_QUEUED | KVF_SEND | KVF_VERIFY_REMOTE | UPLOAD_PINS)

static uint16_t this_second(const kvf_cache *cache)
{
    return (uint16_t)(cache->now / 1000000000);
}

static void enqueue(kvf_cache *cache, kvf_id id, unsigned flags)
{
    kvf_entry *entry = kvf_entry_of(cache, id);
    if (!kvf_has(entry, KVF_UPLOAD_QUEUED)) {
        kvf_hold(cache, id);
        kvf_queue_push(&cache->uploads.queue, &cache->index, id);
        kvf_time_queue(cache, &cache->uploads.queue, &cache->uploads.lag);
    }
    entry->refreshed = this_second(cache);
    kvf_set_flags(cache, id, KVF_UPLOAD_QUEUED | flags, 0);
}

void kvf_queue_upload(kvf_cache *cache, kvf_id id, bool must_pin)
{
    if (!cache->settings.has_remote) {
        return;
    }
    const kvf_entry *entry = kvf_entry_of(cache, id);
    bool from_disk = kvf_state(entry, KVF_ON_DISK) == KVF_READY;
    bool pins =
        !kvf_has(entry, UPLOAD_PINS) &&
        (must_pin || kvf_may_pin_unwritten(cache, id, from_disk ? KVF_ON_DISK : KVF_IN_HOST));
    enqueue(cache, id,
            KVF_SEND | (!pins       ? 0
                        : from_disk ? KVF_DISK_PINNED_TO_UPLOAD
                                    : KVF_HOST_PINNED_TO_UPLOAD));
}

void kvf_refresh(kvf_cache *cache, kvf_id id)
{
    if (cache->settings.has_remote && kvf_entry_of(cache, id)->refreshed != this_second(cache) &&
        kvf_tier_of(cache, id) != KVF_TIER_NONE) {
        enqueue(cache, id, 0);
    }
}

/* Safe while the job runs, since it checks what it reads against each block's checksum. */
static bool release_disk(kvf_cache *cache, kvf_store_job *job)
{
    bool has_released = false;
    for (uint32_t i = 0; !job->released_disk && i < job->count; i++) {
        if (job->items[i].from_disk) {
            kvf_refer(cache, job->items[i].id, KVF_ON_DISK, -1);
            has_released = true;
        }
    }
    job->released_disk = true;
    return has_released;
}

/* A job's few blocks can fill the disk, since they keep their ancestors there. */
static bool release_a_running_upload(kvf_cache *cache)
{
    kvf_store_job *job = NULL;
    LIST_FOREACH(job, &cache->jobs, link)
    {
        if (job->queue == KVF_REMOTE_WRITES && release_disk(cache, job)) {
            return true;
        }
    }
    return false;
}

bool kvf_unpin_slow_uploads(kvf_cache *cache, kvf_level level)
{
    bool in_host = level == KVF_IN_HOST;
    if (!kvf_is_slow(cache, KVF_REMOTE_WRITES)) {
        return false;
    }
    if (!(in_host ? cache->uploads.strands : cache->tiers[level].unwritten_bytes > 0)) {
        return !in_host && release_a_running_upload(cache);
    }
    cache->uploads.strands = cache->uploads.strands && !in_host;
    kvf_unpin_queue(cache, &cache->uploads.queue,
                    in_host ? KVF_HOST_PINNED_TO_UPLOAD : KVF_DISK_PINNED_TO_UPLOAD);
    return true;
}

void kvf_dequeue_upload(kvf_cache *cache)
{
    kvf_id id = kvf_queue_pop(&cache->uploads.queue, &cache->index);
    kvf_set_flags(cache, id, 0, UPLOAD_FLAGS);
    kvf_drop(cache, id);
    kvf_time_queue(cache, &cache->uploads.queue, &cache->uploads.lag);
    cache->version++;
}

static void note_skipped(kvf_cache *cache, kvf_id id)
{
    static const kvf_error skipped = {
        KVF_ERROR_UNAVAILABLE, 0, "a block was evicted before the servers were ready to take it"};
    kvf_group_of(cache, id)->stats[KVF_STAT_REMOTE_SKIPPED]++;
    kvf_log_once(cache, KVF_STAT_REMOTE_SKIPPED, skipped.message);
    kvf_cache_note_error(cache, KVF_REMOTE, &skipped);
}

/* Adds the block to the job if it needs anything. False if it must stay in the queue. */
static bool take_one(kvf_cache *cache, kvf_id id, kvf_store_job *job)
{
    const kvf_entry *entry = kvf_entry_of(cache, id);
    uint32_t bytes = kvf_group_of(cache, id)->nominal_bytes;
    bool in_host = kvf_state(entry, KVF_IN_HOST) == KVF_READY;
    bool on_disk = kvf_state(entry, KVF_ON_DISK) == KVF_READY;
    /* A put that is still filling it queues it again. */
    if (!kvf_has(entry, KVF_LISTED) || (kvf_state(entry, KVF_IN_HOST) == KVF_FILLING && !on_disk)) {
        return true;
    }
    if (!kvf_has(entry, KVF_SEND)) {
        kvf_job_add(cache, job, id);
        return true;
    }
    if (!in_host && !on_disk) {
        note_skipped(cache, id);
        return true;
    }
    bool takes_too_much = cache->uploads.host_bytes + bytes > kvf_unleasable_host_bytes(cache) / 4;
    bool must_wait = kvf_has_disk(cache) ? takes_too_much && !on_disk
                                         : !kvf_has(entry, KVF_HOST_PINNED_TO_UPLOAD) &&
                                               !kvf_may_pin_unwritten(cache, id, KVF_IN_HOST);
    if (!kvf_job_has_room(job, bytes, KVF_JOB_BYTES) ||
        (must_wait && cache->uploads.host_bytes > 0)) {
        return false;
    }
    kvf_job_item *item = kvf_job_add(cache, job, id);
    item->sends = true;
    item->verifies = kvf_has(entry, KVF_VERIFY_REMOTE);
    item->from_disk = !in_host || (on_disk && takes_too_much);
    if (!item->from_disk) {
        item->location = kvf_location_of(cache, id);
        cache->uploads.host_bytes += bytes;
    }
    kvf_refer(cache, id, item->from_disk ? KVF_ON_DISK : KVF_IN_HOST, 1);
    job->bytes += bytes;
    return true;
}

void kvf_take_uploads(kvf_cache *cache, kvf_store_job *job)
{
    kvf_queue *queue = &cache->uploads.queue;
    job->queue_position = queue->popped;
    while (kvf_queue_length(queue) > 0 && job->count < KVF_MAX_BATCH &&
           take_one(cache, queue->first, job)) {
        kvf_dequeue_upload(cache);
    }
}

static void finish_one(kvf_cache *cache, const kvf_store_job *job, const kvf_job_item *item)
{
    kvf_group *group = kvf_group_of(cache, item->id);
    if (item->outcome == KVF_DAMAGED && job->released_disk) {
        /* Its extent may be another's by now. A retry could fare the same, past any flush. */
        if (kvf_has(kvf_entry_of(cache, item->id), KVF_LISTED)) {
            note_skipped(cache, item->id);
        }
    } else if (item->outcome == KVF_DAMAGED) {
        kvf_note_disk_read(cache, item->id, KVF_DAMAGED);
        if (kvf_state(kvf_entry_of(cache, item->id), KVF_IN_HOST) == KVF_READY) {
            kvf_queue_write(cache, item->id, true);
            kvf_queue_upload(cache, item->id, true);
            cache->disk.retries++;
        } else {
            note_skipped(cache, item->id);
        }
    } else if (item->outcome != KVF_DONE) {
        bool is_local = job->error.status != KVF_ERROR_UNAVAILABLE;
        kvf_cache_note_error(cache, is_local ? KVF_LOCAL : KVF_REMOTE, &job->error);
    } else if (item->written) {
        group->stats[KVF_STAT_REMOTE_WRITES]++;
        group->stats[KVF_STAT_REMOTE_WRITE_BYTES] += item->record.envelope.length;
    } else {
        group->stats[KVF_STAT_REMOTE_PRESENT]++;
    }
    if (!item->from_disk) {
        cache->uploads.host_bytes -= group->nominal_bytes;
        kvf_refer(cache, item->id, KVF_IN_HOST, -1);
    }
}

void kvf_finish_uploads(kvf_cache *cache, kvf_store_job *job)
{
    for (uint32_t i = 0; i < job->count; i++) {
        if (job->items[i].sends) {
            finish_one(cache, job, &job->items[i]);
        }
    }
    release_disk(cache, job);
}
