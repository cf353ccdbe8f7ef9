/* Opening and closing a store, its workers' loop, and what all requests share. */
#include "store/store.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/descriptor.h"

/* Large enough for a disk and a socket, and small enough that a request spreads over the workers.
 */
#define BATCH_BYTES (8 * KVF_MIB)

kvf_status kvf_store_check(const kvf_store *store)
{
    if (store == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "store is NULL");
    }
    return store->process == getpid()
               ? KVF_OK
               : kvf_fail(KVF_ERROR_FORKED, "the store was opened before a fork; open a new one");
}

void kvf_trouble_note(kvf_trouble *trouble, kvf_status status, int os_error)
{
    if (trouble->status == KVF_OK) {
        trouble->status = status;
        trouble->os_error = os_error;
        snprintf(trouble->message, sizeof trouble->message, "%s", kvf_last_error());
    }
}

/* One worker is enough: each that finds work wakes the next. */
void kvf_store_wake(kvf_store *store)
{
    if (store->requests_for_workers > 0 || store->queue_head < store->queue_tail) {
        pthread_cond_signal(&store->work);
    }
    pthread_cond_broadcast(&store->changed);
}

void kvf_store_unpin(kvf_store *store, uint32_t host_slot)
{
    if (!store->host_keeps && store->host.slots[host_slot].pins == 1) {
        kvf_table_unlist(&store->host, host_slot);
    }
    kvf_table_unpin(&store->host, host_slot);
}

void kvf_store_fill(kvf_store *store, uint32_t host_slot, bool filled)
{
    kvf_slot *slot = &store->host.slots[host_slot];
    slot->flags &= ~(KVF_SLOT_FILLING | KVF_SLOT_FETCHED);
    if (!filled) {
        slot->flags |= KVF_SLOT_FAILED;
        kvf_table_unlist(&store->host, host_slot);
    }
}

uint64_t kvf_store_use(kvf_store *store, const kvf_key *keys, uint64_t count)
{
    store->clock += count;
    for (uint64_t i = 0; i < count; i++) {
        uint32_t slot = kvf_table_find(&store->host, &keys[i]);
        if (slot != KVF_NO_SLOT) {
            kvf_table_touch(&store->host, slot, store->clock - i);
        }
        slot = store->disk != NULL ? kvf_table_find(&store->disk->table, &keys[i]) : KVF_NO_SLOT;
        if (slot != KVF_NO_SLOT) {
            kvf_table_touch(&store->disk->table, slot, store->clock - i);
            kvf_disk_mark(store->disk, slot);
        }
    }
    return store->clock;
}

/* ---- Workers ---- */

static bool advance_a_request(kvf_store *store)
{
    kvf_store_ticket *request = NULL;
    TAILQ_FOREACH(request, &store->requests, link)
    {
        if (request->for_workers &&
            (request->kind == KVF_GETTING ? kvf_get_advance : kvf_flush_advance)(store, request)) {
            return true;
        }
    }
    return false;
}

/* Writes come first, as they free slots, but only ever take half of the workers. */
static void *work(void *state)
{
    kvf_store_worker *worker = state;
    kvf_store *store = worker->store;
    pthread_mutex_lock(&store->lock);
    while (!store->stopping) {
        if (kvf_write_advance(worker) || advance_a_request(store)) {
            kvf_store_wake(store);
        } else {
            pthread_cond_wait(&store->work, &store->lock);
        }
    }
    pthread_mutex_unlock(&store->lock);
    return NULL;
}

static kvf_status start_threads(kvf_store *store, uint32_t workers)
{
    KVF_TRY(kvf_thread_start(&store->reaper, "kvf-store-reap", kvf_store_reap, store));
    store->reaper_started = true;
    kvf_status status = KVF_OK;
    pthread_mutex_lock(&store->lock);
    while (status == KVF_OK && store->worker_count < workers) {
        kvf_store_worker *worker = &store->workers[store->worker_count];
        *worker = (kvf_store_worker){.store = store, .writing_from = UINT64_MAX};
        status = kvf_thread_start(&worker->thread, "kvf-store", work, worker);
        store->worker_count += status == KVF_OK;
    }
    pthread_mutex_unlock(&store->lock);
    return status;
}

static void stop_threads(kvf_store *store)
{
    pthread_mutex_lock(&store->lock);
    store->stopping = true;
    pthread_cond_broadcast(&store->work);
    pthread_cond_signal(&store->moving);
    pthread_mutex_unlock(&store->lock);
    for (uint32_t i = 0; i < store->worker_count; i++) {
        pthread_join(store->workers[i].thread, NULL);
    }
    if (store->reaper_started) {
        pthread_join(store->reaper, NULL);
    }
}

/* ---- Opening and closing ---- */

static kvf_status check_desc(const kvf_store_desc *desc)
{
    if (desc->plane_count == 0 || desc->plane_count > KVF_MAX_PLANES) {
        return kvf_fail(KVF_ERROR_INVALID, "plane_count is %u; it must be from 1 to %u",
                        desc->plane_count, KVF_MAX_PLANES);
    }
    if (desc->planes == NULL || (desc->name_space == NULL && desc->name_space_bytes > 0)) {
        return kvf_fail(KVF_ERROR_INVALID, "%s is NULL", desc->planes ? "name_space" : "planes");
    }
    if (desc->name_space_bytes > KVF_STORE_MAX_NAMESPACE_BYTES) {
        return kvf_fail(KVF_ERROR_INVALID, "the namespace has %zu bytes; the limit is %u",
                        desc->name_space_bytes, KVF_STORE_MAX_NAMESPACE_BYTES);
    }
    if ((desc->path == NULL) != (desc->disk_bytes == 0)) {
        return kvf_fail(KVF_ERROR_INVALID, "path and disk_bytes must be given together");
    }
    if (desc->host_bytes == 0 && desc->path == NULL && desc->remote == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "a store needs a tier: host_bytes, path or remote");
    }
    if (desc->remote == NULL && (desc->password != NULL || desc->tls_ca_file != NULL ||
                                 desc->tls_cert_file != NULL || desc->tls_key_file != NULL)) {
        return kvf_fail(KVF_ERROR_INVALID, "a password or a TLS file is given without remote");
    }
    if (desc->threads == 1 || desc->threads > KVF_STORE_MAX_THREADS) {
        return kvf_fail(KVF_ERROR_INVALID, "threads is %u; it must be 0, or from 2 to %u",
                        desc->threads, KVF_STORE_MAX_THREADS);
    }
    return KVF_OK;
}

static kvf_status count_blocks(const kvf_store *store, const char *name, uint64_t bytes,
                               uint32_t *blocks)
{
    uint64_t count = bytes / store->schema.block_bytes;
    if (bytes > 0 && (count == 0 || count > KVF_STORE_MAX_BLOCKS)) {
        return kvf_fail(KVF_ERROR_INVALID,
                        "%s is %" PRIu64 "; it must hold from 1 to %llu blocks of %" PRIu64
                        " bytes",
                        name, bytes, KVF_STORE_MAX_BLOCKS, store->schema.block_bytes);
    }
    *blocks = (uint32_t)count;
    return KVF_OK;
}

static kvf_status make_pool(const kvf_store *store, const kvf_store_desc *desc, uint32_t items,
                            kvf_pool *pool, kvf_pool_info *info)
{
    kvf_pool_desc wanted = {.size = sizeof wanted,
                            .place = KVF_HOST,
                            .device = desc->device,
                            .items = items,
                            .planes = desc->planes,
                            .plane_count = desc->plane_count,
                            .packed = desc->packed};
    *info = (kvf_pool_info){.size = sizeof *info};
    KVF_TRY(kvf_pool_create(store->context, &wanted, pool));
    return kvf_pool_query(store->context, *pool, info);
}

/* Only a packed pool can say how large its slots are. */
static kvf_status measure_block(const kvf_store *store, const kvf_store_desc *desc, uint64_t *bytes)
{
    for (uint32_t i = 0; i < desc->plane_count; i++) {
        *bytes += kvf_min(kvf_plane_item_bytes(&desc->planes[i]), KVF_MAX_ITEM_BYTES);
    }
    KVF_TRY(kvf_block_check(*bytes));
    if (desc->packed == KVF_PACKING_NONE) {
        return KVF_OK;
    }
    kvf_pool sample = 0;
    kvf_pool_info info;
    KVF_TRY(make_pool(store, desc, 1, &sample, &info));
    *bytes = info.slot_bytes;
    return kvf_pool_close(store->context, sample);
}

static kvf_status make_slots(kvf_store *store, const kvf_store_desc *desc, uint32_t count)
{
    kvf_pool_info info;
    KVF_TRY(make_pool(store, desc, count, &store->slots, &info));
    store->slot_memory = kvf_pointer(info.planes[0].base);
    store->queue = calloc(count, sizeof *store->queue);
    return store->queue != NULL ? kvf_table_init(&store->host, count)
                                : kvf_out_of_memory("the queue of a store");
}

/* The directory comes last, so that a bad argument leaves none behind. */
static kvf_status build(kvf_store *store, const kvf_store_desc *desc)
{
    uint64_t block_bytes = 0;
    KVF_TRY(measure_block(store, desc, &block_bytes));
    KVF_TRY(kvf_schema_make(&store->schema, desc, block_bytes));
    uint32_t host_blocks = 0;
    uint32_t disk_blocks = 0;
    KVF_TRY(count_blocks(store, "host_bytes", desc->host_bytes, &host_blocks));
    KVF_TRY(count_blocks(store, "disk_bytes", desc->disk_bytes, &disk_blocks));
    uint32_t threads = desc->threads != 0 ? desc->threads : kvf_clamp(kvf_usable_cores(), 4, 16);
    store->batch_blocks = kvf_clamp(BATCH_BYTES / store->schema.block_bytes, 1, KVF_MAX_BATCH);
    store->host_keeps = host_blocks > 0;
    if (desc->remote != NULL) {
        KVF_TRY(kvf_remote_open(desc, &store->schema, &store->remote));
    }
    KVF_TRY(make_slots(store, desc,
                       store->host_keeps ? host_blocks : 2 * threads * store->batch_blocks));
    if (desc->path != NULL) {
        KVF_TRY(kvf_disk_open(store, desc->path, disk_blocks));
    }
    return start_threads(store, store->disk != NULL || store->remote != NULL ? threads : 1);
}

static void destroy(kvf_store *store)
{
    stop_threads(store);
    kvf_store_ticket_release(store->failed_flush);
    kvf_disk_close(store->disk);
    kvf_remote_close(store->remote);
    if (store->slots != 0) {
        kvf_pool_close(store->context, store->slots);
    }
    kvf_table_free(&store->host);
    kvf_schema_free(&store->schema);
    free(store->queue);
    pthread_cond_destroy(&store->moving);
    pthread_cond_destroy(&store->work);
    pthread_cond_destroy(&store->changed);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

static kvf_status destroy_and_report(kvf_store *store, const kvf_trouble *trouble)
{
    destroy(store);
    return trouble->status == KVF_OK
               ? KVF_OK
               : kvf_fail_os(trouble->status, trouble->os_error, "%s", trouble->message);
}

kvf_status kvf_store_open(kvf_context *context, const kvf_store_desc *desc, kvf_store **store)
{
    KVF_TRY(kvf_context_counters(context, NULL, 0)); /* refuses NULL, and a parent's */
    kvf_store_desc known;
    KVF_TRY(kvf_read_descriptor(&known, desc, "desc"));
    KVF_TRY(check_desc(&known));
    if (store == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "store is NULL");
    }
    kvf_store *made = calloc(1, sizeof *made);
    if (made == NULL) {
        return kvf_out_of_memory("a store");
    }
    made->context = context;
    made->process = getpid();
    made->log = known.log;
    made->log_user = known.log_user;
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->changed, NULL);
    pthread_cond_init(&made->work, NULL);
    pthread_cond_init(&made->moving, NULL);
    TAILQ_INIT(&made->requests);
    TAILQ_INIT(&made->moves);
    kvf_status status = build(made, &known);
    if (status != KVF_OK) {
        kvf_trouble trouble = {0};
        kvf_trouble_note(&trouble, status, kvf_last_os_error());
        return destroy_and_report(made, &trouble);
    }
    *store = made;
    return KVF_OK;
}

kvf_status kvf_store_close(kvf_store *store)
{
    if (store == NULL) {
        return KVF_OK;
    }
    KVF_TRY(kvf_store_check(store));
    pthread_mutex_lock(&store->lock);
    while (store->request_count > 0 || !kvf_written_through(store, store->queue_tail)) {
        pthread_cond_wait(&store->changed, &store->lock);
    }
    kvf_store_sync(store);
    kvf_trouble loss = store->local_loss;
    pthread_mutex_unlock(&store->lock);
    return destroy_and_report(store, &loss);
}
