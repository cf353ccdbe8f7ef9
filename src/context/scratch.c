#include "context/scratch.h"

#include <stdlib.h>

#include "context/device.h"

#define SHARE_OF_STAGING 16
#define BLOCKS_IN_BUDGET 8
#define ALIGNMENT 64

static uint64_t capacity(const kvf_scratch_block *block)
{
    return block->host.range.end - block->host.range.start;
}

void kvf_scratch_init(kvf_scratch *scratch, const kvf_context_desc *settings)
{
    pthread_mutex_init(&scratch->lock, NULL);
    scratch->budget =
        kvf_min(settings->host_staging_bytes, settings->device_staging_bytes) / SHARE_OF_STAGING;
}

static void free_block(kvf_device *device, kvf_scratch_block *block)
{
    if (block->device != 0) {
        device->accel->ops->release(device->accel, block->device);
    }
    kvf_pinned_destroy(device, &block->host);
    free(block);
}

void kvf_scratch_close(kvf_device *device)
{
    while (device->scratch.blocks != NULL) {
        kvf_scratch_block *block = device->scratch.blocks;
        device->scratch.blocks = block->next;
        free_block(device, block);
    }
    pthread_mutex_destroy(&device->scratch.lock);
}

static kvf_status add_block(kvf_device *device, uint64_t bytes, kvf_scratch_block **added)
{
    kvf_scratch_block *block = calloc(1, sizeof *block);
    if (block == NULL) {
        return kvf_out_of_memory("the id lists");
    }
    kvf_status status = kvf_pinned_create(device, bytes, &block->host);
    if (status == KVF_OK) {
        status = device->accel->ops->allocate(device->accel, capacity(block), &block->device);
    }
    if (status != KVF_OK) {
        free_block(device, block);
        return status;
    }
    kvf_count(device->context, KVF_COUNT_HOST_STAGING, capacity(block));
    kvf_count(device->context, KVF_COUNT_DEVICE_STAGING, capacity(block));
    block->next = device->scratch.blocks;
    *added = device->scratch.blocks = block;
    return KVF_OK;
}

static kvf_status find_room(kvf_device *device, uint64_t bytes, kvf_scratch_block **found)
{
    kvf_scratch *scratch = &device->scratch;
    uint64_t held = 0;
    for (kvf_scratch_block *block = scratch->blocks; block != NULL; block = block->next) {
        if (block->leases == 0) {
            block->used = 0;
        }
        if (capacity(block) - block->used >= bytes) {
            *found = block;
            return KVF_OK;
        }
        held += block->used != 0 ? capacity(block) : 0;
    }
    uint64_t size = scratch->budget / BLOCKS_IN_BUDGET;
    while (size < bytes) {
        size *= 2;
    }
    /* One list larger than the budget must not wait for the small ones of a stalled stream. */
    return held >= scratch->budget ? KVF_PENDING : add_block(device, size, found);
}

kvf_status kvf_scratch_lease(kvf_device *device, uint64_t bytes, kvf_lease *lease)
{
    bytes = kvf_round_up(bytes, ALIGNMENT);
    kvf_scratch_block *block = NULL;
    pthread_mutex_lock(&device->scratch.lock);
    kvf_status status = find_room(device, bytes, &block);
    if (status == KVF_OK) {
        uint64_t host = block->host.range.start + block->used;
        *lease = (kvf_lease){block, host, host + block->host.alias, block->device + block->used};
        block->used += bytes;
        block->leases++;
    }
    pthread_mutex_unlock(&device->scratch.lock);
    return status;
}

void kvf_scratch_return(kvf_lease *lease)
{
    if (lease->block != NULL) {
        lease->block->leases--;
        lease->block = NULL;
    }
}
