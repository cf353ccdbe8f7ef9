/* A request from its arguments to its ticket. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/descriptor.h"
#include "store/store.h"

/* CUDA's name for the stream of whichever thread uses it. */
#define PER_THREAD_STREAM ((void *)2)

static int compare_words(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static void free_lists(kvf_store_ticket *request)
{
    free(request->keys);
    free(request->ids);
    free(request->wanted.holds);
    free(request->following.holds);
    free(request->moves.holds);
    free(request->move_slots);
    free(request->move_ids);
    free(request->copies);
}

static void drop(kvf_store_ticket *request)
{
    if (--request->holders == 0) {
        pthread_cond_destroy(&request->ended);
        pthread_mutex_destroy(&request->lock);
        free(request->failed);
        free(request);
    }
}

/* ---- Arguments ---- */

kvf_status kvf_keys_check(const kvf_store *store, const kvf_key *keys, uint64_t count)
{
    KVF_TRY(kvf_store_check(store));
    if (count > KVF_STORE_MAX_KEYS) {
        return kvf_fail(KVF_ERROR_INVALID, "there are %" PRIu64 " keys; the limit is %llu", count,
                        KVF_STORE_MAX_KEYS);
    }
    return keys == NULL && count > 0 ? kvf_fail(KVF_ERROR_INVALID, "keys is NULL") : KVF_OK;
}

static kvf_status check_pool(const kvf_store *store, kvf_store_ticket *request,
                             const kvf_pool_info *pool)
{
    const kvf_schema *schema = &store->schema;
    if (pool->plane_count != schema->plane_count) {
        return kvf_fail(KVF_ERROR_INVALID, "the pool has %u planes, and the store's blocks have %u",
                        pool->plane_count, schema->plane_count);
    }
    /* A copy of nothing has the library check the planes, the options and the pool's rights. */
    kvf_items theirs = request->items;
    theirs.count = 0;
    kvf_items ours = theirs;
    ours.pool = store->slots;
    bool gets = request->kind == KVF_GETTING;
    KVF_TRY(kvf_copy(store->context, gets ? &theirs : &ours, gets ? &ours : &theirs,
                     &request->options, NULL));
    uint32_t planes =
        theirs.plane_count != 0 ? theirs.plane_count : pool->plane_count - theirs.first_plane;
    if (!gets && planes != pool->plane_count) {
        return kvf_fail(KVF_ERROR_INVALID, "a put takes whole blocks, not a range of planes");
    }
    for (uint32_t i = 0; i < planes; i++) {
        request->bytes += request->count * kvf_schema_plane_bytes(schema, theirs.first_plane + i);
    }
    return KVF_OK;
}

static kvf_status check_id_list(const kvf_store *store, const kvf_items *items)
{
    if (items->count == 0) {
        return KVF_OK;
    }
    if (items->ids == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "ids is NULL");
    }
    kvf_address_info where = {.size = sizeof where};
    KVF_TRY(kvf_address_query(store->context, (uintptr_t)items->ids, &where));
    return items->id_place == KVF_HOST && where.place == KVF_HOST
               ? KVF_OK
               : kvf_fail(KVF_ERROR_INVALID, "a store needs its ids in host memory");
}

static kvf_status take_ids(kvf_store_ticket *request, uint64_t pool_items)
{
    const char *ids = request->items.ids;
    for (uint32_t i = 0; i < request->count; i++) {
        int32_t narrow = 0;
        if (request->items.id_type == KVF_INT32) {
            memcpy(&narrow, ids + i * sizeof narrow, sizeof narrow);
            request->ids[i] = narrow;
        } else {
            memcpy(&request->ids[i], ids + i * sizeof(int64_t), sizeof(int64_t));
        }
        if ((uint64_t)request->ids[i] >= pool_items) {
            return kvf_fail(KVF_ERROR_RANGE,
                            "ids[%u] is %" PRId64 ", and the pool has %" PRIu64 " items", i,
                            request->ids[i], pool_items);
        }
    }
    return KVF_OK;
}

/* The library would see a repeat only within one of the copies that a get becomes. */
static kvf_status check_get(kvf_store_ticket *request)
{
    if (request->options.stream == PER_THREAD_STREAM) {
        return kvf_fail(KVF_ERROR_INVALID,
                        "a get goes on in other threads, so it cannot use the per-thread stream");
    }
    int64_t *sorted = memcpy(request->move_ids, request->ids, request->count * sizeof *sorted);
    qsort(sorted, request->count, sizeof *sorted, compare_words);
    for (uint32_t i = 1; i < request->count; i++) {
        if (sorted[i] == sorted[i - 1]) {
            return kvf_fail(KVF_ERROR_INVALID, "ids has %" PRId64 " twice", sorted[i]);
        }
    }
    return KVF_OK;
}

static kvf_status allocate_lists(kvf_store_ticket *request)
{
    size_t count = request->count + 1;
    bool made = (request->failed = malloc(count * sizeof *request->failed)) != NULL &&
                (request->keys = malloc(count * sizeof *request->keys)) != NULL &&
                (request->ids = malloc(count * sizeof *request->ids)) != NULL &&
                (request->wanted.holds = malloc(count * sizeof(kvf_hold))) != NULL &&
                (request->following.holds = malloc(count * sizeof(kvf_hold))) != NULL &&
                (request->moves.holds = malloc(count * sizeof(kvf_hold))) != NULL &&
                (request->move_slots = malloc(count * sizeof *request->move_slots)) != NULL &&
                (request->move_ids = malloc(count * sizeof *request->move_ids)) != NULL &&
                (request->copies = malloc(count * sizeof *request->copies)) != NULL;
    return made ? KVF_OK : kvf_out_of_memory("a request");
}

static kvf_status take_arguments(const kvf_store *store, kvf_store_ticket *request,
                                 const kvf_key *keys, const kvf_items *items,
                                 const kvf_copy_options *options)
{
    bool gets = request->kind == KVF_GETTING;
    KVF_TRY(kvf_read_descriptor(&request->items, items, gets ? "dst" : "src"));
    if (options != NULL) {
        KVF_TRY(kvf_read_descriptor(&request->options, options, "options"));
    }
    request->options.size = sizeof *options;
    if ((request->options.flags & ~(KVF_COPY_NO_KERNELS | (gets ? 0 : KVF_STORE_NO_WAIT))) != 0) {
        return kvf_fail(KVF_ERROR_INVALID,
                        "options.flags is %#x, but a store takes only KVF_COPY_NO_KERNELS and, in "
                        "a put, KVF_STORE_NO_WAIT",
                        request->options.flags);
    }
    request->no_wait = (request->options.flags & KVF_STORE_NO_WAIT) != 0;
    request->options.flags &= ~KVF_STORE_NO_WAIT;
    KVF_TRY(kvf_keys_check(store, keys, request->items.count));
    request->count = (uint32_t)request->items.count;
    kvf_pool_info pool = {.size = sizeof pool};
    KVF_TRY(kvf_pool_query(store->context, request->items.pool, &pool));
    KVF_TRY(check_pool(store, request, &pool));
    KVF_TRY(check_id_list(store, &request->items));
    KVF_TRY(allocate_lists(request));
    for (uint32_t i = 0; i < request->count; i++) {
        request->keys[i] = keys[i];
    }
    KVF_TRY(take_ids(request, pool.items));
    return gets ? check_get(request) : KVF_OK;
}

kvf_status kvf_request_make(kvf_store *store, kvf_request_kind kind, const kvf_key *keys,
                            const kvf_items *items, const kvf_copy_options *options,
                            kvf_store_ticket **request)
{
    KVF_TRY(kvf_store_check(store));
    kvf_store_ticket *made = calloc(1, sizeof *made);
    if (made == NULL) {
        return kvf_out_of_memory("a request");
    }
    pthread_mutex_init(&made->lock, NULL);
    kvf_condition_init(&made->ended);
    made->holders = 1;
    made->process = store->process;
    made->kind = kind;
    kvf_status status =
        kind == KVF_FLUSHING ? KVF_OK : take_arguments(store, made, keys, items, options);
    if (status != KVF_OK) {
        free_lists(made);
        drop(made);
        return status;
    }
    *request = made;
    return KVF_OK;
}

/* ---- In the store ---- */

void kvf_request_admit(kvf_store *store, kvf_store_ticket *request)
{
    while (store->request_count >= KVF_STORE_MAX_IN_FLIGHT && !request->no_wait) {
        pthread_cond_wait(&store->changed, &store->lock);
    }
    TAILQ_INSERT_TAIL(&store->requests, request, link);
    store->request_count++;
    request->open = request->count + 1;
    request->first_stamp = kvf_store_use(store, request->keys, request->count);
}

void kvf_request_offer(kvf_store *store, kvf_store_ticket *request)
{
    request->for_workers = true;
    store->requests_for_workers++;
}

kvf_status kvf_request_hand_out(kvf_store *store, kvf_store_ticket *request, bool refused,
                                kvf_store_ticket **ticket)
{
    kvf_status status = KVF_OK;
    if (refused) {
        status = kvf_fail_os(request->trouble.status, request->trouble.os_error, "%s",
                             request->trouble.message);
    } else if (ticket != NULL) {
        request->holders++;
        *ticket = request;
    }
    kvf_request_resolve(store, request, 1);
    kvf_store_wake(store);
    pthread_mutex_unlock(&store->lock);
    return status;
}

void kvf_request_resolve(kvf_store *store, kvf_store_ticket *request, uint32_t count)
{
    request->open -= count;
    if (request->open > 0) {
        return;
    }
    TAILQ_REMOVE(&store->requests, request, link);
    store->request_count--;
    store->requests_for_workers -= request->for_workers;
    if (request->failed_count > 0) {
        qsort(request->failed, request->failed_count, sizeof *request->failed, compare_words);
    }
    pthread_mutex_lock(&request->lock);
    request->done = true;
    pthread_cond_broadcast(&request->ended);
    pthread_mutex_unlock(&request->lock);
    free_lists(request);
    drop(request);
}

/* A real failure is reported before a miss, and of each the lowest position. */
static bool outranks(const kvf_store_ticket *request, uint32_t position, kvf_status status)
{
    bool is_miss = status == KVF_ERROR_MISS;
    bool was_miss = request->trouble.status == KVF_ERROR_MISS;
    return request->failed_count == 0 ||
           (is_miss == was_miss ? position < request->lowest_failed : was_miss);
}

void kvf_request_fail(kvf_store *store, kvf_store_ticket *request, uint32_t position,
                      kvf_status status, int os_error)
{
    if (outranks(request, position, status)) {
        request->trouble.status = KVF_OK;
        request->lowest_failed = position;
        kvf_trouble_note(&request->trouble, status, os_error);
    }
    request->failed[request->failed_count++] = position;
    kvf_request_resolve(store, request, 1);
}

/* ---- The caller's view ---- */

static kvf_status await(kvf_store_ticket *ticket, int64_t timeout_ns)
{
    if (ticket == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "ticket is NULL");
    }
    if (ticket->process != getpid()) {
        return kvf_fail(KVF_ERROR_FORKED, "the ticket was made before a fork");
    }
    int64_t deadline = kvf_deadline(timeout_ns);
    pthread_mutex_lock(&ticket->lock);
    while (!ticket->done && kvf_now() < deadline) {
        kvf_condition_wait(&ticket->ended, &ticket->lock, deadline);
    }
    bool done = ticket->done;
    pthread_mutex_unlock(&ticket->lock);
    return done ? KVF_OK : kvf_fail(KVF_PENDING, "the request is still running");
}

kvf_status kvf_store_ticket_wait(kvf_store_ticket *ticket, int64_t timeout_ns)
{
    KVF_TRY(await(ticket, timeout_ns));
    ticket->awaited = true;
    const kvf_trouble *trouble = &ticket->trouble;
    return trouble->status == KVF_OK
               ? KVF_OK
               : kvf_fail_os(trouble->status, trouble->os_error, "%s", trouble->message);
}

kvf_status kvf_store_ticket_query(kvf_store_ticket *ticket, kvf_ticket_info *info)
{
    kvf_status status = await(ticket, 0);
    KVF_TRY(status == KVF_PENDING ? KVF_OK : status);
    kvf_ticket_info found = {.status = status,
                             .bytes = ticket->bytes,
                             .reason = "each copy of a store takes a route of its own",
                             .message = ""};
    if (status == KVF_OK) {
        found.status = ticket->trouble.status;
        found.os_error = ticket->trouble.os_error;
        found.message = ticket->trouble.message;
        found.failed = ticket->failed;
        found.failed_count = ticket->failed_count;
    }
    return kvf_write_descriptor(info, &found, "info");
}

void kvf_store_ticket_release(kvf_store_ticket *ticket)
{
    if (ticket != NULL && ticket->process == getpid()) {
        drop(ticket);
    }
}
