/* Copies between host slots and the caller's pools, and the thread that sees them end. */
#include "store/store.h"

/* The reaper spins this long after a change, and from then on sleeps between polls. */
#define EAGER_NS (50 * KVF_MICROSECOND)
#define MOST_POLLED 256

/* The thread's last error is the cause of any failure. With no list, every position has failed. */
static void conclude(kvf_store *store, const kvf_move *move, const kvf_ticket_info *result)
{
    kvf_store_ticket *request = move->request;
    request->open++; /* it holds `move` */
    for (uint32_t i = 0, next_failed = 0; i < move->count; i++) {
        kvf_hold hold = request->moves.holds[move->first + i];
        bool listed = next_failed < result->failed_count && result->failed[next_failed] == i;
        bool failed = listed || (result->status != KVF_OK && result->failed == NULL);
        next_failed += listed;
        if (request->kind == KVF_PUTTING) {
            kvf_store_fill(store, hold.slot, !failed);
            kvf_write_enqueue(store, hold.slot);
            store->tallies[KVF_TALLY_PUT_BLOCKS] += !failed;
        }
        kvf_store_unpin(store, hold.slot);
        if (failed) {
            kvf_request_fail(store, request, hold.position, result->status, result->os_error);
        } else {
            kvf_request_resolve(store, request, 1);
        }
    }
    kvf_request_resolve(store, request, 1);
    kvf_store_wake(store);
}

static kvf_status submit(const kvf_store *store, kvf_move *move)
{
    const kvf_store_ticket *request = move->request;
    int64_t *slots = request->move_slots + move->first;
    int64_t *ids = request->move_ids + move->first;
    for (uint32_t i = 0; i < move->count; i++) {
        kvf_hold hold = request->moves.holds[move->first + i];
        slots[i] = hold.slot;
        ids[i] = request->ids[hold.position];
    }
    kvf_items theirs = request->items;
    theirs.ids = ids;
    theirs.id_type = KVF_INT64;
    theirs.count = move->count;
    kvf_items ours = theirs;
    ours.pool = store->slots;
    ours.ids = slots;
    bool gets = request->kind == KVF_GETTING;
    return kvf_copy(store->context, gets ? &theirs : &ours, gets ? &ours : &theirs,
                    &request->options, &move->copy);
}

kvf_status kvf_move_start(kvf_store *store, kvf_store_ticket *request)
{
    kvf_holds *moves = &request->moves;
    if (moves->next == moves->count) {
        return KVF_OK;
    }
    kvf_move *move = &request->copies[request->copy_count++];
    *move =
        (kvf_move){.request = request, .first = moves->next, .count = moves->count - moves->next};
    moves->next = moves->count;
    kvf_store_wake(store);
    pthread_mutex_unlock(&store->lock);
    kvf_status status = submit(store, move);
    pthread_mutex_lock(&store->lock);
    if (status == KVF_OK) {
        TAILQ_INSERT_TAIL(&store->moves, move, link);
        pthread_cond_signal(&store->moving);
    } else {
        conclude(store, move, &(kvf_ticket_info){.status = status});
    }
    return status;
}

/* ---- The reaper ---- */

/* Called without the lock. */
static bool reap(kvf_store *store, kvf_move *move)
{
    kvf_ticket *copy = move->copy;
    kvf_ticket_info result = {.size = sizeof result, .status = kvf_ticket_wait(copy, 0)};
    if (result.status == KVF_PENDING) {
        return false;
    }
    if (result.status != KVF_OK) {
        kvf_ticket_query(copy, &result);
        kvf_ticket_wait(copy, 0); /* for the last error */
    }
    pthread_mutex_lock(&store->lock);
    if (result.status != KVF_OK && move->request->kind == KVF_PUTTING) {
        kvf_trouble_note(&store->local_loss, result.status, result.os_error);
    }
    TAILQ_REMOVE(&store->moves, move, link);
    conclude(store, move, &result);
    pthread_mutex_unlock(&store->lock);
    kvf_ticket_release(copy);
    return true;
}

/* Copies end in any order, so all are polled. Only this thread takes one off the list. */
static bool reap_all(kvf_store *store)
{
    bool any = false;
    for (kvf_move *next = TAILQ_FIRST(&store->moves); next != NULL;) {
        kvf_move *polled[MOST_POLLED];
        size_t count = 0;
        for (; next != NULL && count < MOST_POLLED; next = TAILQ_NEXT(next, link)) {
            polled[count++] = next;
        }
        pthread_mutex_unlock(&store->lock);
        for (size_t i = 0; i < count; i++) {
            any |= reap(store, polled[i]);
        }
        pthread_mutex_lock(&store->lock);
    }
    return any;
}

void *kvf_store_reap(void *state)
{
    kvf_store *store = state;
    pthread_mutex_lock(&store->lock);
    for (int64_t since = kvf_now(); !store->stopping;) {
        if (TAILQ_EMPTY(&store->moves)) {
            pthread_cond_wait(&store->moving, &store->lock);
        } else if (!reap_all(store)) {
            pthread_mutex_unlock(&store->lock);
            kvf_pause(since, EAGER_NS);
            pthread_mutex_lock(&store->lock);
            continue;
        }
        since = kvf_now();
    }
    pthread_mutex_unlock(&store->lock);
    return NULL;
}
