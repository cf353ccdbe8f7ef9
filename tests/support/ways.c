#include "support/ways.h"

static const way ways[] = {
    {ON_DEVICE, PINNED, KVF_ROUTE_DMA},       {PINNED, ON_DEVICE, KVF_ROUTE_DMA},
    {ON_DEVICE, PINNED, KVF_ROUTE_STAGED},    {PINNED, ON_DEVICE, KVF_ROUTE_STAGED},
    {ON_DEVICE, PINNED, KVF_ROUTE_KERNEL},    {PINNED, ON_DEVICE, KVF_ROUTE_KERNEL},
    {ON_DEVICE, ON_DEVICE, KVF_ROUTE_KERNEL}, {ON_DEVICE, ON_DEVICE, KVF_ROUTE_DMA},
    {ON_DEVICE, PAGEABLE, KVF_ROUTE_CPU},     {PAGEABLE, ON_DEVICE, KVF_ROUTE_CPU},
    {PINNED, PINNED, KVF_ROUTE_CPU},          {ON_DEVICE, IN_FILE, KVF_ROUTE_FILE},
    {IN_FILE, ON_DEVICE, KVF_ROUTE_FILE},     {PINNED, IN_FILE, KVF_ROUTE_FILE},
    {IN_FILE, PINNED, KVF_ROUTE_FILE},        {IN_FILE, IN_FILE, KVF_ROUTE_FILE},
};

const way *next_way(const way *previous)
{
    bool has_kernels = context_info().no_kernels == NULL;
    for (const way *next = previous == NULL ? ways : previous + 1; next < ways + COUNT_OF(ways);
         next++) {
        if (has_kernels || (next->route != KVF_ROUTE_STAGED && next->route != KVF_ROUTE_KERNEL)) {
            describe_case("to %s from %s by %s", kind_name(next->dst), kind_name(next->src),
                          kvf_route_name(next->route));
            return next;
        }
    }
    return NULL;
}

request copy_along(const way *path, uint64_t items, uint64_t item_bytes)
{
    request copy = {.dst = pool_new(path->dst, items, 2, item_bytes),
                    .src = pool_new(path->src, items, 2, item_bytes),
                    .count = items,
                    .options = {.stream = rig.stream, .route = path->route}};
    (path->src == ON_DEVICE ? &copy.src_ids : &copy.dst_ids)->values = random_ids(items, items);
    return copy;
}
