#include "context/pin.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "context/device.h"
#include "host/memory.h"

kvf_status kvf_map_near(kvf_device *device, uint64_t bytes, kvf_range *range, int *node)
{
    bool huge_pages = (device->context->settings.flags & KVF_CONTEXT_NO_HUGE_PAGES) == 0;
    KVF_TRY(kvf_memory_map(bytes, huge_pages, range));
    /* Otherwise a fork copies every pinned page. */
    madvise(kvf_pointer(range->start), range->end - range->start, MADV_DONTFORK);
    *node = device->info.numa_node;
    if (*node >= 0 && !kvf_memory_prefer_node(*range, *node)) {
        kvf_fall_back(device->context, KVF_COUNT_UNBOUND, NULL);
        *node = -1;
    }
    return KVF_OK;
}

static kvf_status pin_own(kvf_device *device, kvf_pinned *pinned)
{
    kvf_accel *accel = device->accel;
    kvf_memory_touch(pinned->range, device->context->settings.cpu_threads, NULL, NULL);
    KVF_TRY(accel->ops->pin(accel, pinned->range));
    pinned->registered = true;
    kvf_region region = accel->ops->locate(accel, pinned->range.start, true);
    if (region.kind != KVF_PINNED) {
        return kvf_fail(KVF_ERROR_DRIVER, "the driver does not map the memory that it pinned");
    }
    pinned->alias = region.alias;
    return KVF_OK;
}

kvf_status kvf_pinned_create(kvf_device *device, uint64_t bytes, kvf_pinned *pinned)
{
    kvf_accel *accel = device->accel;
    if (accel->ops->allocate_pinned != NULL) {
        KVF_TRY(accel->ops->allocate_pinned(accel, bytes, &pinned->range));
        pinned->registered = true;
        return KVF_OK;
    }
    int node = -1;
    KVF_TRY(kvf_map_near(device, bytes, &pinned->range, &node));
    kvf_status status = pin_own(device, pinned);
    if (status != KVF_OK) {
        kvf_pinned_destroy(device, pinned);
    }
    return status == KVF_ERROR_RANGE ? KVF_ERROR_DRIVER : status;
}

void kvf_pinned_unpin(kvf_device *device, kvf_pinned *pinned)
{
    kvf_accel *accel = device->accel;
    if (pinned->registered && accel->ops->release_pinned != NULL) {
        accel->ops->release_pinned(accel, pinned->range);
        pinned->range = (kvf_range){0};
    } else if (pinned->registered) {
        accel->ops->unpin(accel, pinned->range.start);
    }
    pinned->registered = false;
}

void kvf_pinned_destroy(kvf_device *device, kvf_pinned *pinned)
{
    kvf_pinned_unpin(device, pinned);
    kvf_memory_unmap(pinned->range);
    *pinned = (kvf_pinned){0};
}

static kvf_status reserve_one(kvf_pins *pins)
{
    kvf_range *ranges = realloc(pins->ranges, (pins->count + 1) * sizeof *ranges);
    if (ranges == NULL) {
        return kvf_out_of_memory("the list of registrations");
    }
    pins->ranges = ranges;
    return KVF_OK;
}

/* Pins a front part of `range` and moves its start past that part. The driver does not say where
 * the caller's next registration begins, so the part is halved until it stops short of it. */
static kvf_status pin_front(kvf_device *device, kvf_pins *pins, kvf_range *range)
{
    KVF_TRY(reserve_one(pins));
    uint64_t page = kvf_page_bytes();
    uint64_t limit = kvf_round_down(range->start + device->context->settings.pin_chunk_bytes, page);
    kvf_range part = {range->start, kvf_min(range->end, limit)};
    kvf_status status = device->accel->ops->pin(device->accel, part);
    while (status == KVF_ERROR_RANGE) {
        uint64_t middle = kvf_round_up(part.start + (part.end - part.start) / 2, page);
        middle = middle < part.end ? middle : middle - page;
        if (middle <= part.start) {
            range->start = part.end; /* the page is shared with another registration */
            return KVF_OK;
        }
        part.end = middle;
        status = device->accel->ops->pin(device->accel, part);
    }
    if (status != KVF_OK) {
        return kvf_fail(status, "cannot pin %" PRIu64 " bytes at %#" PRIx64 ": %s",
                        part.end - part.start, part.start, kvf_last_error());
    }
    pins->ranges[pins->count++] = part;
    kvf_count(device->context, KVF_COUNT_PINNED, part.end - part.start);
    range->start = part.end;
    return KVF_OK;
}

kvf_status kvf_pins_add(kvf_device *device, kvf_pins *pins, kvf_range range,
                        kvf_progress_fn progress)
{
    kvf_context *context = device->context;
    KVF_TRY(kvf_memory_touch(range, context->settings.cpu_threads, progress, context));
    while (range.start < range.end) {
        KVF_TRY(progress != NULL ? progress(context, 0) : KVF_OK);
        kvf_region region = device->accel->ops->locate(device->accel, range.start, true);
        if (region.kind == KVF_PAGEABLE) {
            KVF_TRY(pin_front(device, pins, &range));
        } else {
            range.start = region.range.end;
        }
    }
    return KVF_OK;
}

void kvf_pins_hand_over(kvf_pins *to, kvf_pins *from, kvf_range within)
{
    size_t kept = 0;
    for (size_t i = 0; i < from->count; i++) {
        if (kvf_range_holds(within, from->ranges[i]) && reserve_one(to) == KVF_OK) {
            to->ranges[to->count++] = from->ranges[i];
        } else {
            from->ranges[kept++] = from->ranges[i];
        }
    }
    from->count = kept;
}

void kvf_pins_undo(kvf_device *device, kvf_pins *pins)
{
    for (size_t i = 0; i < pins->count; i++) {
        device->accel->ops->unpin(device->accel, pins->ranges[i].start);
        kvf_count(device->context, KVF_COUNT_PINNED, pins->ranges[i].start - pins->ranges[i].end);
    }
    device->context->unpinnings += pins->count;
    free(pins->ranges);
    *pins = (kvf_pins){0};
}
