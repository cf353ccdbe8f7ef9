/* The order of a request's positions, and their runs. Time spent here is part of the copy's. */
#include <string.h>

#include "request/request.h"

/* Sorting makes neighbours of positions that could merge. From here on it costs next to nothing. */
#define MIN_SORTED_POSITION_BYTES (256 * KVF_KIB)
/* A device translates about 40 million random host addresses a second, which holds back pieces
 * smaller than this; unless they lie close together, which a coarse sort sees to. */
#define MIN_UNHINDERED_BYTES (2 * KVF_KIB)
#define MAX_CLOSE_BYTES (512 * KVF_MIB)
/* Longer lists leave the CPU's cache, and then the sort takes longer than the translations. */
#define MAX_COARSE_COUNT (128 * 1024)
#define COARSE_BUCKET_BYTES (64 * KVF_MIB)
#define MAX_DIGIT_BITS 11

typedef struct lists {
    int64_t *slow, *fast;
    uint64_t *lengths;
    uint32_t *origins;
} lists;

typedef struct survey {
    uint64_t least, span; /* of the slow side's ids that are not left out */
    uint64_t low_bits;    /* of their differences */
    bool ascends;
} survey;

static survey survey_ids(const int64_t *ids, uint32_t count)
{
    survey found = {.least = UINT64_MAX, .ascends = true};
    int64_t most = 0;
    for (uint32_t i = 0; i < count; i++) {
        found.ascends &= ids[i] >= most;
        found.least = kvf_min(found.least, (uint64_t)ids[i]);
        most = ids[i] > most ? ids[i] : most;
        found.low_bits |= (uint64_t)(ids[i] ^ ids[0]);
    }
    found.span = (uint64_t)most - found.least;
    return found;
}

/* One stable pass of a radix sort. It drops the positions that are left out; returns the rest. */
static uint32_t sort_by_digit(lists to, lists from, uint32_t count, uint64_t least, int shift,
                              int bits)
{
    uint32_t starts[1 << MAX_DIGIT_BITS];
    uint32_t mask = (1u << bits) - 1;
    memset(starts, 0, (mask + 1) * sizeof starts[0]);
    for (uint32_t i = 0; i < count; i++) {
        starts[((uint64_t)from.slow[i] - least) >> shift & mask] += from.slow[i] >= 0;
    }
    uint32_t kept = 0;
    for (uint32_t digit = 0; digit <= mask; digit++) {
        kept += starts[digit];
        starts[digit] = kept - starts[digit];
    }
    for (uint32_t i = 0; i < count; i++) {
        if (from.slow[i] >= 0) {
            uint32_t at = starts[((uint64_t)from.slow[i] - least) >> shift & mask]++;
            to.slow[at] = from.slow[i];
            to.fast[at] = from.fast[i];
            to.origins[at] = from.origins != NULL ? from.origins[i] : i;
            if (from.lengths != NULL) {
                to.lengths[at] = from.lengths[i];
            }
        }
    }
    return kept;
}

/* Sorts by the bits of the slow side's ids from `low` up. It moves the lists themselves, because
 * making pairs for core/sort.h and gathering afterwards is slower. */
static void sort_positions(kvf_request *request, const survey *ids, int low)
{
    kvf_side *slow = &request->sides[request->slow];
    kvf_side *fast = &request->sides[!request->slow];
    lists from = {slow->ids, fast->ids, request->lengths, request->origins};
    lists to = {kvf_request_new_list(request, sizeof *to.slow),
                kvf_request_new_list(request, sizeof *to.fast),
                from.lengths != NULL ? kvf_request_new_list(request, sizeof *to.lengths) : NULL,
                NULL};
    int width = (int)kvf_max(64 - __builtin_clzll(ids->span | 1), low + 1) - low;
    int widest_digit = (int)kvf_clamp(32 - __builtin_clz(request->count), 4, MAX_DIGIT_BITS);
    int passes = (int)kvf_divide_up(width, widest_digit);
    int bits = (int)kvf_divide_up(width, passes);
    for (int pass = 0; pass < passes; pass++) {
        if (to.origins == NULL) {
            to.origins = kvf_request_new_list(request, sizeof *to.origins);
        }
        request->count =
            sort_by_digit(to, from, request->count, ids->least, low + pass * bits, bits);
        lists sorted = to;
        to = from;
        from = sorted;
    }
    slow->ids = from.slow;
    fast->ids = from.fast;
    request->lengths = from.lengths;
    request->origins = from.origins;
}

void kvf_request_order_positions(kvf_request *request)
{
    const kvf_side *slow = &request->sides[request->slow];
    const kvf_plane_mapping *last =
        &request->stored_planes[request->stored_planes[0].group_end - 1];
    bool fine =
        slow->place == KVF_FILE || request->bytes / request->count >= MIN_SORTED_POSITION_BYTES;
    bool coarse = request->sides[!request->slow].place == KVF_DEVICE &&
                  last->before + last->bytes < MIN_UNHINDERED_BYTES &&
                  request->count <= MAX_COARSE_COUNT;
    const kvf_shape *shape = &last->views[request->slow].shape;
    uint64_t step = kvf_max(
        shape->page_items != 0 ? shape->page_stride / shape->page_items : shape->item_stride, 1);
    if (slow->place == KVF_DEVICE || kvf_request_has_device_ids(request) ||
        !(fine || (coarse && slow->items > MAX_CLOSE_BYTES / step))) {
        return;
    }
    survey ids = survey_ids(slow->ids, request->count);
    if (!ids.ascends && fine) {
        sort_positions(request, &ids, __builtin_ctzll(ids.low_bits));
    } else if (!ids.ascends && ids.span > MAX_CLOSE_BYTES / step) {
        sort_positions(request, &ids, 63 - __builtin_clzll(COARSE_BUCKET_BYTES / step | 1));
    }
}

/* An id that is left out is -1, and 0 does not follow it. */
static inline bool is_followed(const int64_t *ids, size_t position, uint64_t step)
{
    return (ids[position] >= 0) & ((uint64_t)ids[position] + step == (uint64_t)ids[position + 1]);
}

static void list_runs(kvf_request *request, kvf_side *side)
{
    uint32_t *runs = side->runs = kvf_request_new_list(request, sizeof *runs);
    uint32_t run = runs[request->count - 1] = 1;
    for (uint32_t position = request->count - 1; position-- > 0;) {
        runs[position] = run = is_followed(side->ids, position, 1) ? run + 1 : 1;
    }
}

typedef struct joins {
    uint64_t dst, src, both;
} joins;

KVF_VECTORISED static joins count_joins(const int64_t *dst, const int64_t *src, size_t count,
                                        uint64_t dst_step, uint64_t src_step)
{
    joins found = {0, 0, 0};
    for (size_t position = 0; position + 1 < count; position++) {
        uint64_t dst_followed = is_followed(dst, position, dst_step);
        uint64_t src_followed = is_followed(src, position, src_step);
        found = (joins){found.dst + dst_followed, found.src + src_followed,
                        found.both + (dst_followed & src_followed)};
    }
    return found;
}

static joins count_uneven_joins(const int64_t *dst, const int64_t *src, const kvf_request *request)
{
    joins found = {0, 0, 0};
    for (uint32_t position = 0; position + 1 < request->count; position++) {
        bool to = is_followed(dst, position, request->lengths[position]);
        bool from = is_followed(src, position, request->lengths[position]);
        found = (joins){found.dst + to, found.src + from, found.both + (to && from)};
    }
    return found;
}

/* From an id to that of the item behind it. */
static uint64_t step_of(const kvf_request *request, int which)
{
    const kvf_side *side = &request->sides[which];
    return side->pool == NULL ? request->stored_planes[0].bytes
           : side->in_extents ? side->pool->extent_bytes
                              : 1;
}

void kvf_request_find_runs(kvf_request *request)
{
    kvf_side *sides = request->sides;
    const int64_t *dst = sides[KVF_DST].ids != NULL ? sides[KVF_DST].ids : sides[KVF_SRC].ids;
    const int64_t *src = sides[KVF_SRC].ids != NULL ? sides[KVF_SRC].ids : dst;
    if (dst == NULL) {
        return;
    }
    bool spans = sides[KVF_DST].pool == NULL;
    joins found = request->lengths != NULL
                      ? count_uneven_joins(dst, src, request)
                      : count_joins(dst, src, request->count, step_of(request, KVF_DST),
                                    step_of(request, KVF_SRC));
    sides[KVF_DST].run_count = request->count - found.dst;
    sides[KVF_SRC].run_count = request->count - found.src;
    request->run_count = request->count - found.both;
    for (kvf_side *side = sides; side < sides + KVF_SIDES && !spans; side++) {
        if (side->in_extents) {
            continue;
        }
        side->runs = NULL;
        side->only_run = side->run_count == 1 ? request->count : 0;
        if (side->ids != NULL && side->run_count > 1 && side->run_count <= request->count / 2) {
            list_runs(request, side);
        }
    }
}
