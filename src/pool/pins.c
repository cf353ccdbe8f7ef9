/* Pinning borrowed memory, which several pools may ask for. A registration belongs to one pool, and
 * never outlives it unless another has all of its bytes: the caller may free the rest. */
#include "context/device.h"
#include "core/sort.h"
#include "host/memory.h"
#include "pool/pool.h"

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

static kvf_status pin_extents(kvf_pool_state *pool, kvf_device *device)
{
    for (size_t index = 0; index < pool->layout.extent_count;) {
        KVF_TRY(kvf_pins_add(device, &pool->pins, next_stretch(&pool->layout, &index)));
    }
    pool->pinned_items = pool->layout.items;
    return KVF_OK;
}

kvf_status kvf_pool_pin(kvf_pool_state *pool, kvf_device *device)
{
    kvf_context *context = pool->context;
    pthread_mutex_lock(&context->pinning_lock);
    LIST_INSERT_HEAD(&context->pinning_pools, pool, pinning_link);
    pool->pins_borrowed = true;
    kvf_status status = pin_extents(pool, device);
    pthread_mutex_unlock(&context->pinning_lock);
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

static void pin_again(kvf_pool_state *pool)
{
    kvf_device *device = NULL;
    void *previous = NULL;
    kvf_status status = kvf_device_enter(pool->context, pool->device, &device, &previous);
    if (status == KVF_OK) {
        status = pin_extents(pool, device);
        kvf_device_leave(device, previous);
    }
    if (status != KVF_OK) {
        kvf_fall_back(pool->context, KVF_COUNT_PIN_STOPPED, kvf_last_error());
    }
}

void kvf_pool_unpin(kvf_pool_state *pool, kvf_device *device)
{
    if (!pool->pins_borrowed) {
        kvf_pins_undo(device, &pool->pins);
        return;
    }
    kvf_context *context = pool->context;
    kvf_pool_state *other = NULL;
    pthread_mutex_lock(&context->pinning_lock);
    LIST_REMOVE(pool, pinning_link);
    LIST_FOREACH(other, &context->pinning_pools, pinning_link)
    {
        inherit(other, &pool->pins);
    }
    LIST_FOREACH(other, &context->pinning_pools, pinning_link)
    {
        if (relies_on(other, &pool->pins)) {
            other->pinned_items = 0;
        }
    }
    kvf_pins_undo(device, &pool->pins);
    LIST_FOREACH(other, &context->pinning_pools, pinning_link)
    {
        if (other->pinned_items == 0) {
            pin_again(other);
        }
    }
    pthread_mutex_unlock(&context->pinning_lock);
}
