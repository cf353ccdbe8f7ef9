/* Reads from the lower tiers. A job owns the host memory that it fills, so a put of the same key
 * never waits for it. */
#include "store/cache/state.h"

/* A server builds every reply that it is asked for at once, and Redis loses two thirds of its speed
 * when they pass some 16 MiB. So little is asked of each at a time, over several connections. */
#define WINDOW_BYTES (12 * KVF_MIB)
#define CONNECTION_BYTES (2 * KVF_MIB)

static bool is_wanted(const kvf_entry *entry)
{
    return kvf_has(entry, KVF_LISTED) && entry->replicas[KVF_IN_HOST].pins > 0 &&
           kvf_state(entry, KVF_IN_HOST) == KVF_VACANT;
}

static void count_backlog(kvf_cache *cache, kvf_id id, bool from_disk, int64_t change)
{
    cache->stats[from_disk ? KVF_STAT_DISK_READ_BACKLOG : KVF_STAT_REMOTE_READ_BACKLOG] +=
        (uint64_t)(change * kvf_group_of(cache, id)->nominal_bytes);
}

static kvf_speed *speed_of(kvf_cache *cache, const kvf_store_job *job)
{
    return &cache->fetches.speeds[job->queue == KVF_DISK_READS ? KVF_LOCAL : KVF_REMOTE];
}

static void enqueue(kvf_cache *cache, kvf_id id, bool from_disk)
{
    count_backlog(cache, id, from_disk, 1);
    kvf_entry_of(cache, id)->flags |= from_disk ? KVF_READING_DISK : KVF_READING_REMOTE;
    kvf_hold(cache, id);
    kvf_pin(cache, id, KVF_ON_DISK, from_disk);
    kvf_queue_push(from_disk ? &cache->fetches.from_disk : &cache->fetches.from_remote,
                   &cache->index, id);
}

/* The disk may have got the block since a server was asked, and need not wait for the answer. */
bool kvf_fetch(kvf_cache *cache, kvf_id id)
{
    kvf_entry *entry = kvf_entry_of(cache, id);
    bool is_on_disk = kvf_state(entry, KVF_ON_DISK) == KVF_READY;
    if (is_on_disk ? !kvf_has(entry, KVF_READING_DISK)
                   : cache->settings.has_remote && !kvf_has(entry, KVF_FETCHING)) {
        entry->origin = KVF_NOT_FOUND;
        enqueue(cache, id, is_on_disk);
    }
    return kvf_has(entry, KVF_FETCHING);
}

/* The servers may have what the disk did not give. */
static void move_on(kvf_cache *cache, kvf_id id, bool from_disk, bool is_over)
{
    kvf_entry *entry = kvf_entry_of(cache, id);
    if (from_disk && !is_over && cache->settings.has_remote && is_wanted(entry) &&
        !kvf_has(entry, KVF_READING_REMOTE)) {
        enqueue(cache, id, false);
    }
    entry->flags &= ~(from_disk ? KVF_READING_DISK : KVF_READING_REMOTE);
    cache->version++;
    count_backlog(cache, id, from_disk, -1);
    kvf_pin(cache, id, KVF_ON_DISK, -from_disk);
    kvf_drop(cache, id);
}

/* The bytes that this job may ask for. */
static uint64_t remote_share(const kvf_cache *cache, uint32_t servers, const kvf_group *group)
{
    uint64_t block_bytes = group->main_bytes;
    uint64_t blocks = kvf_unleasable_host_bytes(cache) / 2 / (block_bytes + group->overflow_bytes);
    uint64_t window =
        kvf_min(kvf_max(WINDOW_BYTES, 2 * block_bytes) * servers, blocks * block_bytes);
    uint64_t asked = cache->fetches.remote_bytes;
    if (asked > 0 && asked + block_bytes > window) {
        return 0;
    }
    uint64_t share = kvf_max(window / cache->settings.threads, CONNECTION_BYTES);
    return kvf_max(kvf_min(share, window - kvf_min(asked, window)), block_bytes);
}

static bool needs_overflow(const kvf_group *group, const kvf_entry *entry)
{
    return entry->encoding < KVF_COMPACT_ENCODING ||
           entry->replicas[KVF_ON_DISK].length > group->main_bytes;
}

void kvf_take_fetches(kvf_cache *cache, uint32_t servers, kvf_store_job *job)
{
    bool from_disk = job->queue == KVF_DISK_READS;
    kvf_queue *queue = from_disk ? &cache->fetches.from_disk : &cache->fetches.from_remote;
    uint64_t share = kvf_divide_up(kvf_queue_length(queue), cache->settings.threads);
    bool is_starved = false;
    /* A request to a server costs the same for a few small blocks as for many. */
    uint64_t fewest_bytes = from_disk ? 0 : CONNECTION_BYTES;
    while (kvf_queue_length(queue) > 0 && (job->count < share || job->bytes < fewest_bytes)) {
        kvf_id id = queue->first;
        const kvf_entry *entry = kvf_entry_of(cache, id);
        const kvf_group *group = kvf_group_of(cache, id);
        if (!is_wanted(entry) || (from_disk && kvf_state(entry, KVF_ON_DISK) != KVF_READY)) {
            move_on(cache, kvf_queue_pop(queue, &cache->index), from_disk, false);
            continue;
        }
        uint64_t bytes = group->main_bytes;
        uint64_t limit = from_disk ? KVF_JOB_BYTES : remote_share(cache, servers, group);
        kvf_location location;
        if (limit == 0 || !kvf_job_has_room(job, bytes, limit)) {
            break;
        }
        if (!kvf_host_take(cache, group, !from_disk || needs_overflow(group, entry), &location)) {
            if (job->count == 0 && kvf_leases_fill_host(cache)) {
                kvf_entry_of(cache, id)->origin = KVF_NO_ROOM;
                move_on(cache, kvf_queue_pop(queue, &cache->index), from_disk, true);
                continue;
            }
            /* Puts give way to it, so it must not be a worker that a server may then keep. */
            is_starved = from_disk || job->count == 0;
            break;
        }
        kvf_job_add(cache, job, kvf_queue_pop(queue, &cache->index))->location = location;
        job->bytes += bytes;
        if (from_disk) {
            kvf_refer(cache, id, KVF_ON_DISK, 1);
        }
    }
    cache->version += cache->fetches.starved[job->queue] && !is_starved;
    cache->fetches.starved[job->queue] = is_starved;
    cache->fetches.remote_bytes += from_disk ? 0 : job->bytes;
    if (job->count > 0) {
        job->speed_start = kvf_speed_begin(speed_of(cache, job), cache->now, job->bytes);
    }
}

static void install(kvf_cache *cache, kvf_job_item *item, bool from_disk)
{
    kvf_entry *entry = kvf_entry_of(cache, item->id);
    kvf_host_trim(cache, kvf_group_of(cache, item->id), &item->location);
    kvf_set_location(cache, item->id, &item->location);
    entry->origin = from_disk ? KVF_FROM_DISK : KVF_FROM_REMOTE;
    if (!from_disk) {
        kvf_set_flags(cache, item->id, entry->read_errors > 0 ? KVF_VERIFY_DISK : 0, KVF_REFUSED);
        kvf_queue_promotion(cache, item->id);
    }
    kvf_set_state(cache, item->id, KVF_IN_HOST, KVF_READY);
}

static void finish_one(kvf_cache *cache, kvf_job_item *item, bool from_disk)
{
    kvf_entry *entry = kvf_entry_of(cache, item->id);
    if (from_disk) {
        kvf_note_disk_read(cache, item->id, item->outcome);
        kvf_refer(cache, item->id, KVF_ON_DISK, -1);
    }
    if (item->outcome == KVF_DONE) {
        kvf_cache_count(cache, entry->group,
                        from_disk ? KVF_STAT_DISK_READ_BYTES : KVF_STAT_REMOTE_READ_BYTES,
                        item->record.envelope.length);
    }
    bool is_vacant = kvf_state(entry, KVF_IN_HOST) == KVF_VACANT;
    if (item->outcome == KVF_DONE && is_vacant && kvf_has(entry, KVF_LISTED)) {
        install(cache, item, from_disk);
        return;
    }
    kvf_host_give(cache, &item->location);
    if (is_vacant && item->outcome == KVF_DAMAGED) {
        entry->origin = KVF_FOUND_DAMAGED;
    } else if (is_vacant && item->outcome == KVF_FAILED) {
        entry->origin = from_disk ? KVF_DISK_FAILED : KVF_REMOTE_FAILED;
    }
}

/* An answer that the blocks are absent says nothing about the tier's speed. */
static void time_job(kvf_cache *cache, const kvf_store_job *job)
{
    uint64_t delivered = 0;
    for (uint32_t i = 0; i < job->count; i++) {
        delivered += job->items[i].outcome == KVF_DONE ? job->items[i].record.envelope.length : 0;
    }
    kvf_speed_end(speed_of(cache, job), cache->now, job->speed_start, job->bytes);
    if (delivered > 0 || job->error.status != KVF_OK) {
        kvf_speed_learn(speed_of(cache, job), job->speed_start, delivered);
    }
}

void kvf_finish_fetches(kvf_cache *cache, kvf_store_job *job)
{
    bool from_disk = job->queue == KVF_DISK_READS;
    if (job->error.status != KVF_OK) {
        cache->fetches.errors[from_disk ? KVF_LOCAL : KVF_REMOTE] = job->error;
    }
    cache->fetches.remote_bytes -= from_disk ? 0 : job->bytes;
    time_job(cache, job);
    for (uint32_t i = 0; i < job->count; i++) {
        kvf_job_item *item = &job->items[i];
        finish_one(cache, item, from_disk);
        move_on(cache, item->id, from_disk, item->outcome == KVF_DONE);
    }
}
