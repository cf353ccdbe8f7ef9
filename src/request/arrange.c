/* Puts a request in the address order of its far side. Random host addresses cost an address
 * translation each, and neighbours merge into one DMA or one file operation. */
#include <stdlib.h>

#include "core/sort.h"
#include "request/request.h"

static int distance(kvf_place place)
{
    return place == KVF_FILE ? 2 : place == KVF_HOST;
}

static kvf_status sort_pairs(kvf_request *request)
{
    uint32_t count = request->pair_count;
    const kvf_pair *pairs = request->pairs;
    bool sorted = true;
    for (uint32_t i = 1; i < count; i++) {
        sorted &= pairs[i - 1].views[request->far].base <= pairs[i].views[request->far].base;
    }
    if (sorted || request->sides[request->far].indirect) {
        return KVF_OK;
    }
    kvf_range *order = malloc(count * sizeof *order);
    kvf_pair *moved = malloc(count * sizeof *moved);
    for (uint32_t i = 0; i < count && order != NULL; i++) {
        order[i] = (kvf_range){pairs[i].views[request->far].base, i};
    }
    sorted = order != NULL && moved != NULL && kvf_sort_ranges(order, count);
    for (uint32_t i = 0; i < count && sorted; i++) {
        moved[i] = pairs[order[i].end];
    }
    free(order);
    free(request->pairs);
    request->pairs = moved;
    return sorted ? KVF_OK : kvf_out_of_memory("the planes");
}

/* Where bases are in a table, an item stride with room for more planes is taken to hold them. */
static bool joins_bundle(const kvf_pair *first, const kvf_pair *pair, int far)
{
    const kvf_view *start = &first->views[far];
    const kvf_view *view = &pair->views[far];
    if (!kvf_shape_equal(&start->shape, &view->shape) ||
        (start->entry == 0) != (view->entry == 0)) {
        return false;
    }
    uint64_t offset = view->entry != 0 ? pair->before - first->before : view->base - start->base;
    return offset < view->shape.item_stride;
}

static bool is_gapless(const kvf_pair *pairs, uint32_t count, int side)
{
    const kvf_view *start = &pairs[0].views[side];
    for (uint32_t i = 0; i < count; i++) {
        const kvf_view *view = &pairs[i].views[side];
        if (view->shape.segment_bytes != 0 || view->entry != start->entry ||
            view->base != start->base + (pairs[i].before - pairs[0].before) ||
            !kvf_shape_equal(&view->shape, &start->shape)) {
            return false;
        }
    }
    return true;
}

static void find_bundles(kvf_request *request)
{
    kvf_pair *pairs = request->pairs;
    for (uint32_t i = 0; i < request->pair_count; i++) {
        pairs[i].before = i == 0 ? 0 : pairs[i - 1].before + pairs[i - 1].bytes;
    }
    for (uint32_t first = 0, end = 1; first < request->pair_count; first = end++) {
        while (end < request->pair_count &&
               joins_bundle(&pairs[first], &pairs[end], request->far)) {
            end++;
        }
        bool dst_gapless = is_gapless(pairs + first, end - first, KVF_DST);
        bool src_gapless = is_gapless(pairs + first, end - first, KVF_SRC);
        for (uint32_t i = first; i < end; i++) {
            pairs[i].bundle_first = first;
            pairs[i].bundle_end = end;
            pairs[i].gapless[KVF_DST] = dst_gapless;
            pairs[i].gapless[KVF_SRC] = src_gapless;
        }
    }
}

/* Rewrites `values` in the given order. The keys have been saved, so their room is the buffer. */
static void permute(uint64_t *values, kvf_range *order, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        order[i].start = values[order[i].end];
    }
    for (uint32_t i = 0; i < count; i++) {
        values[i] = order[i].start;
    }
}

static kvf_status reorder(kvf_request *request, kvf_range *order, uint32_t count)
{
    uint32_t *origins = malloc(request->count * sizeof *origins);
    if (origins == NULL || !kvf_sort_ranges(order, count)) {
        free(origins);
        return kvf_out_of_memory("the id lists");
    }
    for (uint32_t i = 0; i < count; i++) {
        request->sides[request->far].ids[i] = (int64_t)order[i].start;
        origins[i] = kvf_request_origin(request, (uint32_t)order[i].end);
    }
    permute((uint64_t *)request->sides[!request->far].ids, order, count);
    if (request->lengths != NULL) {
        permute(request->lengths, order, count);
    }
    free(request->origins);
    request->origins = origins;
    request->count = count;
    return KVF_OK;
}

static kvf_status sort_positions(kvf_request *request)
{
    const int64_t *ids = request->sides[request->far].ids;
    bool sorted = ids[0] >= 0;
    for (uint32_t i = 1; i < request->count && sorted; i++) {
        sorted = ids[i - 1] <= ids[i];
    }
    if (sorted) {
        return KVF_OK;
    }
    kvf_range *order = malloc(request->count * sizeof *order);
    if (order == NULL) {
        return kvf_out_of_memory("the id lists");
    }
    uint32_t count = 0;
    for (uint32_t i = 0; i < request->count; i++) {
        order[count] = (kvf_range){(uint64_t)ids[i], i};
        count += ids[i] >= 0;
    }
    kvf_status status = reorder(request, order, count);
    free(order);
    return status;
}

static bool is_followed(const kvf_request *request, const kvf_side *side, uint32_t position)
{
    uint64_t step = side->pool != NULL         ? 1
                    : request->lengths != NULL ? request->lengths[position]
                                               : request->pairs[0].bytes;
    return position + 1 < request->count && side->ids[position] >= 0 &&
           (uint64_t)side->ids[position] + step == (uint64_t)side->ids[position + 1];
}

void kvf_request_find_runs(kvf_request *request)
{
    if (request->sides[KVF_DST].ids == NULL && request->sides[KVF_SRC].ids == NULL) {
        return;
    }
    for (uint32_t position = request->count; position-- > 0;) {
        bool both = true;
        for (int i = 0; i < KVF_SIDES; i++) {
            kvf_side *side = &request->sides[i];
            bool followed = side->ids != NULL && is_followed(request, side, position);
            if (side->runs != NULL) {
                side->runs[position] = followed ? side->runs[position + 1] + 1 : 1;
            }
            side->run_count += !followed;
            both &= followed;
        }
        request->run_count += !both;
    }
}

kvf_status kvf_request_arrange(kvf_request *request)
{
    const kvf_side *sides = request->sides;
    request->far =
        distance(sides[KVF_SRC].place) > distance(sides[KVF_DST].place) ? KVF_SRC : KVF_DST;
    KVF_TRY(sort_pairs(request));
    find_bundles(request);
    if (sides[request->far].place != KVF_DEVICE && !kvf_request_has_device_ids(request)) {
        KVF_TRY(sort_positions(request));
    }
    kvf_request_find_runs(request);
    return KVF_OK;
}
