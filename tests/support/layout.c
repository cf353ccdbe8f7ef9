#include "support/layout.h"

#include <string.h>

#define MAX_ITEMS 3000u

uint64_t random_alignment(void)
{
    static const uint64_t alignments[] = {1, 1, 2, 4, 8, 16, 16, 16, 128, 512, 4096};
    return RANDOM_OF(alignments);
}

uint64_t random_size(uint64_t alignment, uint64_t limit)
{
    uint64_t most = limit / alignment;
    uint64_t magnitudes = most == 0 ? 1 : 64 - (uint64_t)__builtin_clzll(most);
    return alignment * (1 + random_below(most >> random_below(magnitudes)));
}

uint64_t random_budget(void)
{
    return one_in(16) ? random_between(2 * MIB, 4 * MIB) : random_between(4 * KIB, 192 * KIB);
}

void random_geometry(geometry *shape)
{
    static const uint64_t heads[] = {1, 1, 1, 2, 4, 6, 8, 12};
    static const uint32_t planes[] = {1, 1, 2, 2, 3, 4, 5, 8, 12, 33, 224, 225, MAX_TEST_PLANES};
    uint64_t budget = random_budget();
    bool huge_items = budget > MIB && one_in(3);
    shape->planes = huge_items ? 1 : RANDOM_OF(planes);
    shape->heads = RANDOM_OF(heads);
    uint64_t room = budget / (2 * shape->heads * shape->planes);
    do {
        shape->alignment = random_alignment();
    } while (shape->alignment > 1 && shape->alignment > room);

    bool unequal = one_in(4);
    uint64_t usual = random_size(shape->alignment, room);
    uint64_t item_bytes = 0;
    for (uint32_t i = 0; i < shape->planes; i++) {
        shape->head_bytes[i] = unequal && one_in(2) ? random_size(shape->alignment, usual) : usual;
        if (huge_items) {
            shape->head_bytes[i] = room / shape->alignment * shape->alignment;
        }
        item_bytes += shape->heads * shape->head_bytes[i];
    }
    uint64_t items = item_bytes == 0 ? 0 : budget / item_bytes;
    shape->items = items < 2 ? 2 : items > MAX_ITEMS ? MAX_ITEMS : items;
}

/* What the layouts below choose once for all their planes. */
typedef struct choices {
    uint64_t items, page_items, pages;
    uint64_t padding;
} choices;

/* Lays one plane out from offset 0, and returns its extent. */
typedef uint64_t (*plane_layout)(kvf_plane *plane, const choices *chosen);

static uint64_t rows(kvf_plane *plane, const choices *chosen)
{
    plane->item_stride = plane_item_bytes(plane) + chosen->padding;
    return chosen->items * plane->item_stride;
}

static uint64_t padded_pages(kvf_plane *plane, const choices *chosen)
{
    plane->page_items = chosen->page_items;
    plane->item_stride = plane_item_bytes(plane);
    plane->page_stride = plane->page_items * plane->item_stride + chosen->padding;
    return chosen->pages * plane->page_stride;
}

static uint64_t head_major_pages(kvf_plane *plane, const choices *chosen)
{
    uint64_t extent = padded_pages(plane, chosen);
    plane->item_stride = plane->segment_bytes;
    plane->segment_stride = plane->page_items * plane->segment_bytes;
    return extent;
}

static uint64_t head_slices(kvf_plane *plane, const choices *chosen)
{
    plane->segment_stride = 2 * plane->segment_bytes;
    plane->item_stride = 2 * plane_item_bytes(plane);
    return chosen->items * plane->item_stride;
}

static uint64_t heads_apart(kvf_plane *plane, const choices *chosen)
{
    plane->item_stride = plane->segment_bytes;
    plane->segment_stride = chosen->items * plane->segment_bytes + chosen->padding;
    return plane->segments * plane->segment_stride;
}

static uint64_t lay_out_apart(model_pool *pool, const choices *chosen, plane_layout layout)
{
    int64_t order[MAX_TEST_PLANES] = {0};
    random_order(order, pool->plane_count);
    uint64_t end = 0;
    for (uint32_t i = 0; i < pool->plane_count; i++) {
        kvf_plane *plane = &pool->planes[order[i]];
        plane->base = end;
        end += layout(plane, chosen) + chosen->padding;
    }
    return end;
}

/* Every `step`th plane from `first` shares pages. A page of 0 items is an item-major layout. */
static uint64_t interleave(model_pool *pool, const choices *chosen, uint32_t first, uint32_t step,
                           uint64_t start)
{
    uint64_t stride = 0;
    for (uint32_t i = first; i < pool->plane_count; i += step) {
        pool->planes[i].base = start + stride;
        stride += plane_item_bytes(&pool->planes[i]) * (chosen->page_items + !chosen->page_items);
    }
    stride += chosen->padding;
    for (uint32_t i = first; i < pool->plane_count; i += step) {
        kvf_plane *plane = &pool->planes[i];
        plane->page_items = chosen->page_items;
        plane->page_stride = chosen->page_items == 0 ? 0 : stride;
        plane->item_stride = chosen->page_items == 0 ? stride : plane_item_bytes(plane);
    }
    return start + stride * (chosen->page_items == 0 ? chosen->items : chosen->pages);
}

static const char *lay_out_memory(model_pool *pool, choices chosen, uint64_t *bytes)
{
    static const struct {
        const char *name;
        plane_layout layout;
    } apart[] = {{"layer-first", rows},        {"layer-first", rows},
                 {"paged", padded_pages},      {"head-major pages", head_major_pages},
                 {"head slices", head_slices}, {"heads apart", heads_apart}};
    uint64_t pick = random_below(COUNT_OF(apart) + 4);
    if (pick < COUNT_OF(apart)) {
        *bytes = lay_out_apart(pool, &chosen, apart[pick].layout);
        return apart[pick].name;
    }
    chosen.page_items = one_in(3) ? chosen.page_items : 0;
    if (pick == COUNT_OF(apart)) {
        *bytes = interleave(pool, &chosen, 1, 2, interleave(pool, &chosen, 0, 2, 0));
        return "K and V halves";
    }
    *bytes = interleave(pool, &chosen, 0, 1, 0);
    return chosen.page_items == 0 ? "item-major" : "page-first";
}

static uint64_t random_divisor(uint64_t number)
{
    uint64_t divisor = random_between(1, number);
    while (number % divisor != 0) {
        divisor--;
    }
    return divisor;
}

const char *random_layout(const geometry *shape, bool in_file, model_pool *pool, uint64_t *bytes)
{
    pool->items = shape->items;
    pool->plane_count = shape->planes;
    pool->stripes = in_file && one_in(3) ? (uint32_t)random_between(2, MAX_STRIPES) : 1;
    uint64_t segments = in_file ? 1 : random_divisor(shape->heads);
    uint64_t smallest = UINT64_MAX;
    for (uint32_t i = 0; i < shape->planes; i++) {
        uint64_t segment_bytes = shape->heads / segments * shape->head_bytes[i];
        pool->planes[i] = (kvf_plane){
            .segments = segments, .segment_bytes = segment_bytes, .segment_stride = segment_bytes};
        smallest = segment_bytes < smallest ? segment_bytes : smallest;
    }
    if (in_file) {
        choices packed = {.items = (shape->items + pool->stripes - 1) / pool->stripes};
        *bytes = interleave(pool, &packed, 0, 1, 0) + (one_in(2) ? GUARD_BYTES : 0);
        return pool->stripes == 1 ? "one file" : "striped";
    }
    choices chosen = {.items = shape->items};
    chosen.page_items = random_between(1, shape->items < 16 ? shape->items : 16);
    chosen.pages = (chosen.items + chosen.page_items - 1) / chosen.page_items;
    chosen.padding = one_in(3) ? random_size(shape->alignment, smallest) : 0;
    const char *name = lay_out_memory(pool, chosen, bytes);

    uint64_t shift = one_in(8) ? random_below(256) : random_below(16) * shape->alignment % 4096;
    for (uint32_t i = 0; i < shape->planes; i++) {
        pool->planes[i].base += GUARD_BYTES + shift;
    }
    *bytes += 2 * GUARD_BYTES + shift;
    return name;
}

static void reverse(int64_t *ids, uint64_t count)
{
    for (uint64_t i = 0; i < count / 2; i++) {
        int64_t id = ids[i];
        ids[i] = ids[count - 1 - i];
        ids[count - 1 - i] = id;
    }
}

void random_order(int64_t *ids, uint64_t items)
{
    uint64_t offset = one_in(2) ? 0 : random_below(items);
    for (uint64_t i = 0; i < items; i++) {
        ids[i] = (int64_t)((i + offset) % items);
    }
    uint64_t style = random_below(8);
    if (style < 3) {
        shuffle(ids, items);
    } else if (style < 6) {
        reverse(ids, items);
    }
    /* Turning pieces of a backward list forward again makes runs. */
    for (uint64_t done = 0; (style == 4 || style == 5) && done < items;) {
        uint64_t run = random_size(1, items - done);
        reverse(ids + done, run);
        done += run;
    }
}
