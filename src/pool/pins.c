/* Pinning borrowed memory, which several pools may ask for. A registration belongs to one pool, and
 * never outlives it unless another has all of its bytes: the caller may free the rest. */
#include "context/device.h"
#include "core/sort.h"
#include "host/memory.h"
#include "pool/pool.h"

/* Registrations are the process's, so this list is too. Its lock also guards the pools' pins. It is
 * held across driver calls, and taken before any context's. */
static LIST_HEAD(, kvf_pool_state) pinning_pools;
static pthread_mutex_t pinning_lock = PTHREAD_MUTEX_INITIALIZER;

static void forget_parents_pools(void)
{
    LIST_INIT(&pinning_pools);
    pthread_mutex_init(&pinning_lock, NULL);
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_parents_pools);
}

/* Planes that share a page must share a registration. Moves `index` past the extents it takes. */
static kvf_range next_stretch(const kvf_layout *layout, size_t *index)
{
    kvf_range stretch = layout->extents[(*index)++];
    while (*index < layout->extent_count &&
           layout->extents[*index].start < kvf_round_up(stretch.end, kvf_page_bytes())) {
        stretch.end = layout->extents[(*index)++].end;
    }
    return stretch;
}

static kvf_status check_interrupt(void *context, uint64_t bytes_left)
{
    (void)bytes_left;
    return kvf_context_check_interrupt(context);
}

static kvf_status pin_extents(kvf_pool_state *pool, kvf_device *device, kvf_progress_fn progress)
{
    for (size_t index = 0; index < pool->layout.extent_count;) {
        KVF_TRY(kvf_pins_add(device, &pool->pins, next_stretch(&pool->layout, &index), progress));
    }
    pool->pinned_items = pool->layout.items;
    return KVF_OK;
}

kvf_status kvf_pool_pin(kvf_pool_state *pool, kvf_device *device)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&pinning_lock);
    LIST_INSERT_HEAD(&pinning_pools, pool, pinning_link);
    pool->pins_borrowed = true;
    kvf_status status = pin_extents(pool, device, check_interrupt);
    pthread_mutex_unlock(&pinning_lock);
    return status;
}

static void inherit(kvf_pool_state *heir, kvf_pins *pins)
{
    for (size_t index = 0; index < heir->layout.extent_count && pins->count > 0;) {
        kvf_pins_hand_over(&heir->pins, pins, next_stretch(&heir->layout, &index));
    }
}

static bool relies_on(const kvf_pool_state *pool, const kvf_pins *pins)
{
    for (size_t i = 0; i < pins->count; i++) {
        if (kvf_ranges_meet(pool->layout.extents, pool->layout.extent_count, pins->ranges[i])) {
            return true;
        }
    }
    return false;
}

/* Its copies must not meet the moment at which it is not pinned. The monitor retires them. */
static void pause_copies(kvf_pool_state *pool)
{
    kvf_context *context = pool->context;
    pthread_mutex_lock(&context->lock);
    pool->paused = true;
    while (pool->users > 0) {
        pthread_cond_wait(&context->changed, &context->lock);
    }
    pthread_mutex_unlock(&context->lock);
}

static void pin_again_and_resume(kvf_pool_state *pool)
{
    kvf_context *context = pool->context;
    kvf_device *device = NULL;
    void *previous = NULL;
    context->unpinnings++;
    kvf_status status = kvf_device_enter(context, pool->device, &device, &previous);
    if (status == KVF_OK) {
        status = pin_extents(pool, device, NULL);
        kvf_device_leave(device, previous);
    }
    if (status != KVF_OK) {
        pool->pinned_items = 0;
        kvf_fall_back(context, KVF_COUNT_PIN_STOPPED, kvf_last_error());
    }
    pthread_mutex_lock(&context->lock);
    pool->paused = false;
    pthread_cond_broadcast(&context->changed);
    pthread_mutex_unlock(&context->lock);
}

void kvf_pool_unpin(kvf_pool_state *pool, kvf_device *device)
{
    if (!pool->pins_borrowed) {
        kvf_pins_undo(device, &pool->pins);
        return;
    }
    kvf_pool_state *other = NULL;
    pthread_mutex_lock(&pinning_lock);
    LIST_REMOVE(pool, pinning_link);
    LIST_FOREACH(other, &pinning_pools, pinning_link)
    {
        /* Another context may not have the driver, or the device, that a registration needs. */
        if (other->context == pool->context) {
            inherit(other, &pool->pins);
        }
    }
    LIST_FOREACH(other, &pinning_pools, pinning_link)
    {
        if (relies_on(other, &pool->pins)) {
            pause_copies(other);
        }
    }
    kvf_pins_undo(device, &pool->pins);
    LIST_FOREACH(other, &pinning_pools, pinning_link)
    {
        if (other->paused) {
            pin_again_and_resume(other);
        }
    }
    pthread_mutex_unlock(&pinning_lock);
}
