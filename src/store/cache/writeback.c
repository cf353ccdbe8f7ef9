/* Writes to the disk tier. A block takes a free extent, or that of a victim of its own size. Other
 * victims are erased first, so that no free byte of a drive holds anything. */
#include "store/cache/state.h"

/* How long a drive is believed to be full. */
#define FULL_NS INT64_C(30000000000)
/* Victims of other sizes are erased some at a time, up to this share of the tier. */
#define ERASE_AHEAD_DIVISOR 64

typedef enum verdict { PLACED, REFUSED, BLOCKED } verdict;

bool kvf_may_pin_unwritten(const kvf_cache *cache, kvf_id id, kvf_level level)
{
    const kvf_local_tier *tier = &cache->tiers[level];
    uint64_t held = tier->unwritten_bytes + (level == KVF_IN_HOST ? cache->uploads.host_bytes : 0);
    return held + kvf_group_of(cache, id)->nominal_bytes <= tier->bytes / 2 ||
           (level == KVF_IN_HOST && !kvf_host_keeps(cache));
}

static void enqueue(kvf_cache *cache, kvf_id id, unsigned pin)
{
    const kvf_entry *entry = kvf_entry_of(cache, id);
    if (!kvf_has_disk(cache) || kvf_state(entry, KVF_ON_DISK) == KVF_FILLING ||
        (kvf_state(entry, KVF_ON_DISK) == KVF_READY && !kvf_has(entry, KVF_VERIFY_DISK))) {
        return;
    }
    if (!kvf_has(entry, KVF_WRITE_QUEUED)) {
        kvf_hold(cache, id);
        kvf_queue_push(&cache->disk.writes, &cache->index, id);
        kvf_time_queue(cache, &cache->disk.writes, &cache->disk.lag);
    }
    kvf_set_flags(cache, id, KVF_WRITE_QUEUED | pin, 0);
}

void kvf_queue_write(kvf_cache *cache, kvf_id id, bool must_pin)
{
    bool pins = must_pin || kvf_may_pin_unwritten(cache, id, KVF_IN_HOST);
    enqueue(cache, id, pins ? KVF_PINNED_TO_WRITE : 0);
}

void kvf_queue_promotion(kvf_cache *cache, kvf_id id)
{
    enqueue(cache, id, KVF_PINNED_TO_PROMOTE);
    cache->disk.may_be_promoting = true;
}

bool kvf_unpin_slow_promotions(kvf_cache *cache)
{
    if (!cache->disk.may_be_promoting || !kvf_is_slow(cache, KVF_DISK_WRITES)) {
        return false;
    }
    cache->disk.may_be_promoting = false;
    kvf_unpin_queue(cache, &cache->disk.writes, KVF_PINNED_TO_PROMOTE);
    return true;
}

static void dequeue(kvf_cache *cache)
{
    kvf_id id = kvf_queue_pop(&cache->disk.writes, &cache->index);
    const kvf_entry *entry = kvf_entry_of(cache, id);
    cache->uploads.strands |=
        kvf_has(entry, KVF_HOST_PINNED_TO_UPLOAD) && kvf_state(entry, KVF_ON_DISK) != KVF_FILLING;
    kvf_set_flags(cache, id, 0,
                  KVF_WRITE_QUEUED | KVF_PINNED_TO_WRITE | KVF_PINNED_TO_PROMOTE | KVF_VERIFY_DISK);
    kvf_drop(cache, id);
    kvf_time_queue(cache, &cache->disk.writes, &cache->disk.lag);
    cache->version++;
}

typedef struct spot {
    uint32_t drive, record, bytes;
    uint64_t offset;
    bool is_taken_over;
} spot;

/* Drives take turns, so that a prefix is read from all of them. */
static bool take_free(kvf_cache *cache, spot *found, bool past_limit)
{
    kvf_disk *disk = &cache->disk;
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        found->drive = disk->next_drive++ % disk->drive_count;
        kvf_space *space = &disk->spaces[found->drive];
        if (cache->now - space->full_at > FULL_NS) {
            space->limit = space->capacity;
        }
        if (kvf_space_take(space, found->bytes, past_limit ? space->capacity : space->limit,
                           &found->offset, &found->record)) {
            return true;
        }
    }
    return false;
}

/* Whether work that is under way will free a part of the disk. A slow server's does not count. */
static bool may_free_space(const kvf_cache *cache, const kvf_store_job *job)
{
    const kvf_local_tier *tier = &cache->tiers[KVF_ON_DISK];
    return cache->disk.stale_bytes > 0 || job->count > 0 || kvf_is_running(cache, KVF_DISK_READS) ||
           kvf_is_running(cache, KVF_DISK_WRITES) ||
           ((tier->busy > 0 || tier->unwritten_bytes > 0) &&
            !kvf_is_slow(cache, KVF_REMOTE_WRITES));
}

static verdict find_spot(kvf_cache *cache, const kvf_store_job *job, spot *found)
{
    const kvf_local_tier *tier = &cache->tiers[KVF_ON_DISK];
    uint64_t enough =
        kvf_max(found->bytes, kvf_min(KVF_JOB_BYTES, tier->bytes / ERASE_AHEAD_DIVISOR));
    if (take_free(cache, found, false)) {
        return PLACED;
    }
    while (cache->disk.stale_bytes < enough) {
        kvf_id victim = kvf_victim(cache, KVF_ON_DISK);
        if (victim == KVF_NO_ID && kvf_unpin_slow_uploads(cache, KVF_ON_DISK)) {
            continue;
        }
        if (victim == KVF_NO_ID) {
            break;
        }
        const kvf_entry *entry = kvf_entry_of(cache, victim);
        const kvf_replica *replica = &entry->replicas[KVF_ON_DISK];
        if (replica->extent_bytes == found->bytes) {
            *found = (spot){entry->drive, entry->record, found->bytes, replica->offset, true};
            kvf_evict(cache, victim, KVF_ON_DISK, KVF_VACANT);
            return PLACED;
        }
        kvf_evict(cache, victim, KVF_ON_DISK, KVF_STALE);
    }
    if (may_free_space(cache, job)) {
        return BLOCKED;
    }
    /* With nothing to evict, it is worth finding out whether the drive is still full. */
    return take_free(cache, found, true) ? PLACED : REFUSED;
}

static verdict place(kvf_cache *cache, kvf_id id, kvf_store_job *job)
{
    kvf_entry *entry = kvf_entry_of(cache, id);
    const kvf_group *group = kvf_group_of(cache, id);
    uint32_t length = entry->replicas[KVF_IN_HOST].length;
    spot found = {.bytes = (uint32_t)kvf_max(group->main_bytes, kvf_extent_for(group, length))};
    kvf_id parent = entry->parent;
    if (parent != KVF_NO_ID && kvf_has(kvf_entry_of(cache, parent), KVF_REFUSED)) {
        return REFUSED;
    }
    /* A tail that does not fit would only evict its own head. */
    kvf_shield(cache, parent, KVF_ON_DISK, 1);
    verdict result = find_spot(cache, job, &found);
    kvf_shield(cache, parent, KVF_ON_DISK, -1);
    if (result == PLACED) {
        entry->drive = (uint8_t)found.drive;
        entry->record = found.record;
        entry->replicas[KVF_ON_DISK].offset = found.offset;
        entry->replicas[KVF_ON_DISK].extent_bytes = found.bytes;
        kvf_set_state(cache, id, KVF_ON_DISK, KVF_FILLING);
        kvf_space_stamp(&cache->disk.spaces[found.drive], found.record, entry->stamp);
        kvf_job_add(cache, job, id)->replaces = found.is_taken_over;
    }
    return result;
}

/* Adds the block to the job if it needs a write. False if it must stay in the queue. */
static bool take_one(kvf_cache *cache, kvf_id id, kvf_store_job *job)
{
    kvf_entry *entry = kvf_entry_of(cache, id);
    kvf_replica_state on_disk = kvf_state(entry, KVF_ON_DISK);
    uint64_t *refusals = &kvf_group_of(cache, id)->stats[KVF_STAT_DISK_EVICTIONS];
    if (!kvf_has(entry, KVF_LISTED) || on_disk == KVF_FILLING) {
        return true;
    }
    if (kvf_state(entry, KVF_IN_HOST) != KVF_READY) {
        /* A put that is still filling it queues it again. */
        *refusals += on_disk != KVF_READY && kvf_state(entry, KVF_IN_HOST) != KVF_FILLING;
        return true;
    }
    if (on_disk == KVF_STALE) {
        bool is_stuck = !may_free_space(cache, job);
        *refusals += is_stuck;
        if (is_stuck && entry->replicas[KVF_ON_DISK].references == 0) {
            kvf_cache_note_error(cache, KVF_LOCAL, &cache->disk.erase_error);
        }
        return is_stuck;
    }
    if (on_disk == KVF_READY) {
        kvf_job_add(cache, job, id)->verifies = true;
        kvf_refer(cache, id, KVF_ON_DISK, 1);
    } else {
        verdict result = place(cache, id, job);
        if (result != PLACED) {
            *refusals += result == REFUSED;
            entry->flags |= result == REFUSED ? KVF_REFUSED : 0;
            return result == REFUSED;
        }
    }
    job->items[job->count - 1].location = kvf_location_of(cache, id);
    job->bytes += entry->replicas[KVF_IN_HOST].extent_bytes;
    kvf_refer(cache, id, KVF_IN_HOST, 1);
    return true;
}

void kvf_take_writes(kvf_cache *cache, kvf_store_job *job)
{
    kvf_queue *queue = &cache->disk.writes;
    job->queue_position = queue->popped;
    while (kvf_queue_length(queue) > 0 &&
           kvf_job_has_room(job, kvf_group_of(cache, queue->first)->main_bytes, KVF_JOB_BYTES) &&
           take_one(cache, queue->first, job)) {
        dequeue(cache);
    }
}

static void write_again(kvf_cache *cache, kvf_id id)
{
    const kvf_entry *entry = kvf_entry_of(cache, id);
    if (kvf_has(entry, KVF_LISTED) && kvf_state(entry, KVF_IN_HOST) == KVF_READY) {
        kvf_queue_write(cache, id, true);
        cache->disk.retries++;
    }
}

static void finish_verified(kvf_cache *cache, const kvf_job_item *item)
{
    kvf_note_disk_read(cache, item->id, item->outcome);
    if (item->outcome != KVF_DONE) {
        if (kvf_state(kvf_entry_of(cache, item->id), KVF_ON_DISK) == KVF_READY) {
            kvf_set_state(cache, item->id, KVF_ON_DISK, KVF_STALE);
        }
        write_again(cache, item->id);
    }
    kvf_refer(cache, item->id, KVF_ON_DISK, -1);
}

static void finish_written(kvf_cache *cache, const kvf_job_item *item)
{
    kvf_entry *entry = kvf_entry_of(cache, item->id);
    kvf_space *space = &cache->disk.spaces[item->drive];
    entry->checksum = item->record.envelope.checksum;
    entry->encoding = (uint8_t)item->record.envelope.encoding;
    entry->replicas[KVF_ON_DISK].length = item->record.envelope.length;
    entry->read_errors = 0;
    kvf_cache_count(cache, entry->group, KVF_STAT_DISK_WRITES, 1);
    kvf_cache_count(cache, entry->group, KVF_STAT_DISK_WRITE_BYTES, item->record.extent_bytes);
    kvf_set_state(cache, item->id, KVF_ON_DISK, kvf_has(entry, KVF_LISTED) ? KVF_READY : KVF_STALE);
    if (space->ready_bytes > space->limit) {
        space->limit = space->capacity;
    }
    if (kvf_has(entry, KVF_HOST_PINNED_TO_UPLOAD)) {
        kvf_set_flags(cache, item->id, KVF_DISK_PINNED_TO_UPLOAD, KVF_HOST_PINNED_TO_UPLOAD);
    }
}

/* A drive that is full before disk_bytes is reached goes on as a smaller one. */
static void finish_failed(kvf_cache *cache, const kvf_job_item *item)
{
    kvf_entry *entry = kvf_entry_of(cache, item->id);
    kvf_space *space = &cache->disk.spaces[item->drive];
    kvf_set_state(cache, item->id, KVF_ON_DISK, KVF_STALE);
    cache->uploads.strands |= kvf_has(entry, KVF_HOST_PINNED_TO_UPLOAD);
    /* The victim has left the index, so its removal finds nothing else to wait for. */
    if (item->replaces) {
        kvf_await_erasure(cache, item->id);
    }
    if (kvf_is_out_of_space(item->os_error)) {
        space->limit = space->ready_bytes;
        space->full_at = cache->now;
        if (!kvf_has(entry, KVF_RETRIED)) {
            entry->flags |= KVF_RETRIED;
            write_again(cache, item->id);
        }
    }
}

void kvf_finish_writes(kvf_cache *cache, kvf_store_job *job)
{
    for (uint32_t i = 0; i < job->count; i++) {
        const kvf_job_item *item = &job->items[i];
        if (item->verifies) {
            finish_verified(cache, item);
        } else if (item->outcome == KVF_DONE) {
            finish_written(cache, item);
        } else {
            kvf_cache_note_error(cache, KVF_LOCAL, &job->error);
            finish_failed(cache, item);
        }
        kvf_refer(cache, item->id, KVF_IN_HOST, -1);
    }
}

void kvf_cache_drop_writes(kvf_cache *cache)
{
    while (kvf_queue_length(&cache->disk.writes) > 0) {
        dequeue(cache);
    }
    while (kvf_queue_length(&cache->uploads.queue) > 0) {
        kvf_dequeue_upload(cache);
    }
    kvf_put_off_erasures(cache);
}
