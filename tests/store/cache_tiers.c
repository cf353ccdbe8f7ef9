/* The simulated memory, drives and server, and the workers that move blocks between them. */
#include <errno.h>

#include "store/cache_model.h"

/* Whatever it touches is lost. A block with no version only erases. */
static void write_medium(medium *to, uint64_t start, uint64_t bytes, content block)
{
    for (uint32_t i = to->count; bytes > 0 && i-- > 0;) {
        if (to->extents[i].range.start < start + bytes && start < to->extents[i].range.end) {
            to->extents[i] = to->extents[--to->count];
        }
    }
    if (bytes > 0 && block.version > 0) {
        require(to->count < MOST_EXTENTS, "the model has too few extents");
        to->extents[to->count++] = (extent){{start, start + bytes}, block};
    }
}

content read_medium(const medium *from, uint64_t start)
{
    for (uint32_t i = 0; i < from->count; i++) {
        if (from->extents[i].range.start == start) {
            return from->extents[i].holds;
        }
    }
    return (content){0};
}

static uint32_t length_of(const world *w, content block)
{
    return (uint32_t)w->header.groups[block.group].layout.main_bytes + block.tail_bytes;
}

void write_host(world *w, const kvf_location *location, content block)
{
    write_medium(&w->host, location->offset, location->main_bytes, block);
    write_medium(&w->host, location->overflow_offset, location->overflow_bytes, (content){0});
    if (length_of(w, block) > location->main_bytes) {
        require(block.tail_bytes <= location->overflow_bytes, "the tails have no room");
        write_medium(&w->host, location->overflow_offset, block.tail_bytes, block);
    }
}

content read_host(const world *w, const kvf_location *location, uint32_t group, uint32_t key)
{
    content block = read_medium(&w->host, location->offset);
    require(block.version > 0 && block.group == group && block.key == key &&
                block.tail_bytes == location->tail_bytes,
            "host memory does not hold key %u", key);
    if (length_of(w, block) > location->main_bytes) {
        content tails = read_medium(&w->host, location->overflow_offset);
        require(tails.version == block.version && tails.key == key, "key %u lost its tails", key);
    }
    return block;
}

static bool fault(world *w)
{
    bool strikes = w->has_faults && one_in(12);
    w->mishaps += strikes;
    return strikes;
}

static bool fails(world *w, kvf_store_job *job, kvf_job_item *item, kvf_status status)
{
    if (!fault(w)) {
        return false;
    }
    item->outcome = KVF_FAILED;
    item->os_error = status == KVF_ERROR_IO && one_in(2) ? ENOSPC : EIO;
    if (job->error.status == KVF_OK) {
        job->error = (kvf_error){status, item->os_error, "a simulated failure"};
    }
    return true;
}

static kvf_envelope envelope_of(const world *w, content block)
{
    kvf_packing packed = w->header.groups[block.group].packed;
    return (kvf_envelope){block.version, length_of(w, block),
                          packed == KVF_PACKING_NONE ? 0 : KVF_COMPACT_ENCODING + packed};
}

static content read_disk(world *w, kvf_store_job *job, kvf_job_item *item)
{
    content block = read_medium(&w->drives[item->drive].bytes, item->record.offset);
    bool is_there = block.key == number_of(&item->record.key) &&
                    block.group == item->record.group &&
                    block.version == item->record.envelope.checksum &&
                    length_of(w, block) == item->record.envelope.length;
    require(is_there || job->released_disk, "the drive does not hold key %u",
            number_of(&item->record.key));
    if (!fails(w, job, item, KVF_ERROR_IO)) {
        item->outcome = !is_there || fault(w) ? KVF_DAMAGED : KVF_DONE;
    }
    return block;
}

static content source_of(const world *w, const kvf_job_item *item)
{
    return read_host(w, &item->location, item->record.group, number_of(&item->record.key));
}

static void write_disk(world *w, kvf_store_job *job, kvf_job_item *item)
{
    drive *to = &w->drives[item->drive];
    require(item->record_number > 0 && item->record_number < RECORDS, "a record is out of range");
    kvf_record *record = &to->records[item->record_number];
    require(job->erases || item->replaces == (record->kind == KVF_RECORD_USED),
            "a write is wrong about the record that it takes");
    if (fails(w, job, item, KVF_ERROR_IO)) {
        return;
    }
    content block = job->erases ? (content){0} : source_of(w, item);
    require(job->erases || length_of(w, block) <= item->record.extent_bytes, "an extent is short");
    write_medium(&to->bytes, item->record.offset, item->record.extent_bytes, block);
    item->record.envelope = envelope_of(w, block);
    *record = job->erases ? (kvf_record){0} : item->record;
    item->outcome = KVF_DONE;
    item->written = true;
}

static void upload(world *w, kvf_store_job *job, kvf_job_item *item, content *stored)
{
    content block = item->from_disk ? read_disk(w, job, item) : source_of(w, item);
    if ((item->from_disk && item->outcome != KVF_DONE) ||
        fails(w, job, item, KVF_ERROR_UNAVAILABLE)) {
        return;
    }
    item->outcome = KVF_DONE;
    item->written = stored->version == 0;
    item->record.envelope = envelope_of(w, block);
    *stored = item->written ? block : *stored;
}

static void run_item(world *w, kvf_store_job *job, kvf_job_item *item)
{
    content *stored = &w->server[item->record.group][number_of(&item->record.key)];
    /* Until the server has removed a key, a read could bring it back, and a put send it again. */
    bool is_hidden = w->removal.stage == STARTED && w->removal.keys[number_of(&item->record.key)];
    content block = is_hidden ? (content){0} : *stored;
    if (job->queue == KVF_DISK_WRITES && !item->verifies) {
        write_disk(w, job, item);
    } else if (job->queue == KVF_DISK_WRITES || job->queue == KVF_DISK_READS) {
        block = read_disk(w, job, item);
    } else if (item->sends) {
        upload(w, job, item, stored);
    } else if (!fails(w, job, item, KVF_ERROR_UNAVAILABLE)) {
        item->saw_damage = job->queue == KVF_REMOTE_READS && block.version > 0 && fault(w);
        item->outcome = item->saw_damage ? KVF_DAMAGED : block.version > 0 ? KVF_DONE : KVF_ABSENT;
    }
    if (job->queue == KVF_DISK_READS || job->queue == KVF_REMOTE_READS) {
        block = item->outcome == KVF_DONE ? block : (content){.group = item->record.group};
        write_host(w, &item->location, block);
        item->location.tail_bytes = block.tail_bytes;
        item->record.envelope = envelope_of(w, block);
    }
}

bool step_worker(world *w, kvf_queue_kind queue, worker *thread)
{
    if (!thread->is_busy) {
        thread->has_run = false;
        thread->is_busy = kvf_cache_has_work(w->cache, queue) &&
                          kvf_cache_take_job(w->cache, queue, 1, &thread->job);
        return thread->is_busy;
    }
    if (w->is_frozen && queue >= KVF_REMOTE_READS) {
        return false;
    }
    if (thread->has_run) {
        /* The cache learns of a fault only now. */
        for (uint32_t i = 0; i < thread->job.count; i++) {
            kvf_outcome outcome = thread->job.items[i].outcome;
            w->mishaps += outcome == KVF_FAILED || outcome == KVF_DAMAGED;
        }
        kvf_cache_finish_job(w->cache, &thread->job);
        thread->is_busy = false;
        return true;
    }
    for (uint32_t i = 0; i < thread->job.count; i++) {
        run_item(w, &thread->job, &thread->job.items[i]);
    }
    return thread->has_run = true;
}

static kvf_status forget(void *state, uint32_t number, uint32_t record)
{
    ((world *)state)->drives[number].records[record] = (kvf_record){0};
    return KVF_OK;
}

static kvf_status move(void *state, const kvf_job_item *from, const kvf_job_item *to)
{
    world *w = state;
    content block = read_medium(&w->drives[from->drive].bytes, from->record.offset);
    drive *target = &w->drives[to->drive];
    require(target->records[to->record_number].kind != KVF_RECORD_USED, "a move takes a record");
    write_medium(&target->bytes, to->record.offset, to->record.extent_bytes, block);
    target->records[to->record_number] = to->record;
    w->moves++;
    return forget(w, from->drive, from->record_number);
}

void open_cache(world *w)
{
    const kvf_loader loader = {forget, move, w};
    assert_ok(kvf_cache_create(&w->settings, &w->cache));
    kvf_cache_set_time(w->cache, w->now);
    if (w->settings.drive_count == 0) {
        return;
    }
    for (uint32_t d = 0; d < w->settings.drive_count; d++) {
        for (uint32_t i = 1; i < RECORDS; i++) {
            const kvf_record record = w->drives[d].records[i];
            if (record.kind == KVF_RECORD_USED) {
                require(record.envelope.checksum >= w->floors[number_of(&record.key)],
                        "a removed block is still on a drive");
                assert_ok(kvf_cache_load(w->cache, &loader, d, i, &record));
            }
        }
    }
    assert_ok(kvf_cache_end_loading(w->cache, &loader));
    for (uint32_t d = 0; d < w->settings.drive_count; d++) {
        drive *disk = &w->drives[d];
        for (kvf_range range = {0};
             (range = kvf_cache_next_free(w->cache, d, range.end)).end > 0;) {
            write_medium(&disk->bytes, range.start, range.end - range.start, (content){0});
        }
        write_medium(&disk->bytes, kvf_cache_drive_bytes(w->cache), GIB, (content){0});
        for (uint32_t i = 1; i < RECORDS; i++) {
            const kvf_record *record = &disk->records[i];
            if (record->kind == KVF_RECORD_USED) {
                w->linked[record->group][number_of(&record->key)] = record->has_parent;
            }
        }
    }
}
