#include "support/model.h"

#include <stdlib.h>
#include <string.h>

#define ID_ROOM (2 * MIB)

/* Device id lists take turns in one buffer of each kind. */
static struct {
    buffer *room;
    uint64_t used;
} id_rooms[MEMORY_KINDS];

uint64_t plane_item_bytes(const kvf_plane *plane)
{
    return (plane->segments == 0 ? 1 : plane->segments) * plane->segment_bytes;
}

model_pool *pool_describe(memory_kind kind, uint64_t items, uint32_t planes, uint64_t item_bytes)
{
    model_pool *pool = scratch(sizeof *pool);
    *pool = (model_pool){.items = items, .plane_count = planes, .stripes = 1};
    for (uint32_t i = 0; i < planes; i++) {
        pool->planes[i] = (kvf_plane){
            .base = kind == IN_FILE ? i * item_bytes : GUARD_BYTES + i * items * item_bytes,
            .item_stride = kind == IN_FILE ? planes * item_bytes : item_bytes,
            .segment_bytes = item_bytes};
    }
    pool->buffers[0] = buffer_new(kind, planes * items * item_bytes + 2 * GUARD_BYTES);
    return pool;
}

/* Each base is split at random between the plane and a table entry, which planes may share. */
static void move_bases_to_table(kvf_plane *planes, const model_pool *pool, buffer *table)
{
    uint64_t start = buffer_device_address(pool->buffers[0]);
    uint64_t shared_entries = one_in(3) ? random_between(1, pool->plane_count) : 0;
    bool backwards = one_in(3);
    for (uint32_t i = 0; i < pool->plane_count; i++) {
        uint64_t index = backwards ? pool->plane_count - 1 - i : i;
        planes[i].base = one_in(2) ? 0 : random_below(pool->planes[i].base + 1);
        if (shared_entries != 0) {
            index = random_below(shared_entries);
            planes[i].base = pool->planes[i].base + index;
        }
        planes[i].base_entry = table->address + index * sizeof(uint64_t);
        uint64_t entry = start + pool->planes[i].base - planes[i].base;
        memcpy(table->model + index * sizeof entry, &entry, sizeof entry);
    }
    buffer_store(table, 0, pool->plane_count * sizeof(uint64_t));
}

kvf_status pool_try_open(model_pool *pool, uint32_t flags, buffer *table)
{
    static kvf_plane planes[MAX_TEST_PLANES];
    const char *paths[MAX_STRIPES];
    kvf_pool_desc desc = {.size = sizeof desc,
                          .place = place_of(pool->buffers[0]->kind),
                          .items = pool->hidden_items + pool->items,
                          .planes = planes,
                          .plane_count = pool->plane_count,
                          .flags = flags};
    for (uint32_t i = 0; i < pool->plane_count; i++) {
        planes[i] = pool->planes[i];
        planes[i].base += pool->buffers[0]->address - pool->hidden_items * planes[i].item_stride;
    }
    if (table != NULL) {
        move_bases_to_table(planes, pool, table);
    }
    for (uint32_t i = 0; desc.place == KVF_FILE && i < pool->stripes; i++) {
        paths[desc.path_count++] = pool->buffers[i]->path;
        desc.paths = paths;
    }
    kvf_status status = desc.place == KVF_FILE ? kvf_pool_create(rig.context, &desc, &pool->handle)
                                               : kvf_pool_wrap(rig.context, &desc, &pool->handle);
    memset(planes, 0xee, pool->plane_count * sizeof *planes);
    return status;
}

void pool_open(model_pool *pool, uint32_t flags)
{
    assert_ok(pool_try_open(pool, flags, NULL));
}

model_pool *pool_new(memory_kind kind, uint64_t items, uint32_t planes, uint64_t item_bytes)
{
    model_pool *pool = pool_describe(kind, items, planes, item_bytes);
    pool_open(pool, 0);
    return pool;
}

model_pool *pool_created(kvf_pool_desc desc, uint64_t item_bytes)
{
    model_pool *pool = scratch(sizeof *pool);
    *pool = (model_pool){.items = desc.items, .plane_count = 1, .stripes = 1};
    pool->planes[0] = (kvf_plane){.item_stride = item_bytes, .segment_bytes = item_bytes};
    desc.size = sizeof desc;
    desc.planes = pool->planes;
    desc.plane_count = 1;
    assert_ok(kvf_pool_create(rig.context, &desc, &pool->handle));
    pool->buffers[0] = buffer_over(desc.place == KVF_DEVICE ? ON_DEVICE : PINNED,
                                   pool_info(pool).planes[0].base, desc.items * item_bytes);
    return pool;
}

kvf_pool_info pool_info(const model_pool *pool)
{
    kvf_pool_info info = {.size = sizeof info};
    assert_ok(kvf_pool_query(rig.context, pool->handle, &info));
    return info;
}

void pool_refill(model_pool *pool)
{
    for (uint32_t i = 0; i < pool->stripes; i++) {
        buffer_refill(pool->buffers[i], pool->buffers[i]->bytes);
    }
}

void assert_pool(const model_pool *pool)
{
    for (uint32_t i = 0; i < pool->stripes; i++) {
        assert_buffer(pool->buffers[i]);
    }
}

request whole_copy(model_pool *dst, model_pool *src)
{
    bool on_device = dst->buffers[0]->kind == ON_DEVICE || src->buffers[0]->kind == ON_DEVICE;
    return (request){.dst = dst,
                     .src = src,
                     .count = dst->items,
                     .options = {.stream = on_device ? rig.stream : NULL, .io = rig.io}};
}

int64_t id_at(const id_list *ids, uint64_t position)
{
    return ids->values == NULL ? (int64_t)position : ids->values[position];
}

int64_t *random_ids(uint64_t count, uint64_t items)
{
    require(count <= items, "more ids than items");
    int64_t *ids = scratch(items * sizeof *ids);
    for (uint64_t i = 0; i < items; i++) {
        ids[i] = (int64_t)i;
    }
    shuffle(ids, items);
    return ids;
}

static void forget_id_rooms(void *unused)
{
    (void)unused;
    memset(id_rooms, 0, sizeof id_rooms);
}

void set_device_up(void)
{
    pool_new(ON_DEVICE, 1, 1, 1);
}

void prepare_device_ids(void)
{
    if (id_rooms[ON_DEVICE].room == NULL) {
        defer(forget_id_rooms, NULL);
        id_rooms[ON_DEVICE].room = buffer_new(ON_DEVICE, ID_ROOM);
        id_rooms[PINNED].room = buffer_new(PINNED, ID_ROOM);
    }
}

static const void *upload_ids(memory_kind kind, const void *ids, uint64_t bytes)
{
    prepare_device_ids();
    buffer *room = id_rooms[kind].room;
    uint64_t offset = id_rooms[kind].used + bytes < ID_ROOM ? id_rooms[kind].used : 0;
    id_rooms[kind].used = (offset + bytes + 7) / 8 * 8;
    memcpy(room->model + offset, ids, bytes);
    buffer_store(room, offset, bytes);
    return (const void *)(room->address + offset);
}

static kvf_items items_of(const request *copy, const model_pool *pool, const id_list *ids,
                          void *encoded)
{
    for (uint64_t i = 0; i < copy->count; i++) {
        int64_t id = id_at(ids, i) + (int64_t)pool->hidden_items;
        if (ids->type == KVF_INT32) {
            ((int32_t *)encoded)[i] = (int32_t)id;
        } else {
            ((int64_t *)encoded)[i] = id;
        }
    }
    uint64_t bytes = copy->count * (ids->type == KVF_INT32 ? sizeof(int32_t) : sizeof(int64_t));
    bool on_host = ids->kind == PAGEABLE;
    return (kvf_items){.size = sizeof(kvf_items),
                       .pool = pool->handle,
                       .ids = on_host ? encoded : upload_ids(ids->kind, encoded, bytes),
                       .count = copy->count,
                       .id_type = ids->type,
                       .id_place = on_host ? KVF_HOST : KVF_DEVICE,
                       .first_plane = copy->first_plane,
                       .plane_count = copy->plane_count};
}

kvf_status submit(const request *copy, kvf_ticket **ticket)
{
    size_t bytes = (2 * copy->count + 1) * sizeof(int64_t);
    int64_t *encoded = malloc(bytes);
    require(encoded != NULL, "out of memory");
    kvf_items dst = items_of(copy, copy->dst, &copy->dst_ids, encoded);
    kvf_items src = items_of(copy, copy->src, &copy->src_ids, encoded + copy->count);
    kvf_copy_options options = copy->options;
    options.size = sizeof options;
    kvf_status status = kvf_copy(rig.context, &dst, &src, &options, ticket);
    explicit_bzero(encoded, bytes);
    free(encoded);
    return status;
}

static uint8_t *item_in_model(const model_pool *pool, const kvf_plane *plane, uint64_t id)
{
    require(pool->stripes > 0, "a pool has no buffer");
    uint64_t item = id / pool->stripes;
    uint64_t page = plane->page_items == 0 ? 0 : item / plane->page_items;
    uint64_t in_page = plane->page_items == 0 ? item : item % plane->page_items;
    return pool->buffers[id % pool->stripes]->model + plane->base + page * plane->page_stride +
           in_page * plane->item_stride;
}

/* The oracle: one byte at a time. It touches only models, so the sanitizers need not watch it. */
__attribute__((no_sanitize("address", "thread", "undefined"))) static void
copy_item(uint8_t *dst, kvf_plane to, const uint8_t *src, kvf_plane from, uint64_t bytes)
{
    for (uint64_t i = 0; i < bytes; i++) {
        dst[i / to.segment_bytes * to.segment_stride + i % to.segment_bytes] =
            src[i / from.segment_bytes * from.segment_stride + i % from.segment_bytes];
    }
}

static uint64_t copy_position(const request *copy, const model_pool *src, uint64_t src_id,
                              uint64_t dst_id)
{
    uint32_t end =
        copy->plane_count == 0 ? src->plane_count : copy->first_plane + copy->plane_count;
    uint64_t moved = 0;
    for (uint32_t i = copy->first_plane;
         i < end && dst_id < copy->dst->items && src_id < src->items; i++) {
        const kvf_plane *to = &copy->dst->planes[i];
        const kvf_plane *from = &src->planes[i];
        copy_item(item_in_model(copy->dst, to, dst_id), *to, item_in_model(src, from, src_id),
                  *from, plane_item_bytes(to));
        moved += plane_item_bytes(to);
    }
    return moved;
}

uint64_t reference_copy(const request *copy)
{
    uint64_t moved = 0;
    for (uint64_t i = 0; i < copy->count; i++) {
        moved += copy_position(copy, copy->src, (uint64_t)id_at(&copy->src_ids, i),
                               (uint64_t)id_at(&copy->dst_ids, i));
    }
    return moved;
}

kvf_ticket *start(const request *copy)
{
    kvf_ticket *ticket = NULL;
    assert_ok(submit(copy, &ticket));
    reference_copy(copy);
    return ticket;
}

kvf_route try_copy(const request *copy)
{
    kvf_ticket *ticket = NULL;
    kvf_route route = KVF_ROUTE_AUTO;
    kvf_status status = submit(copy, &ticket);
    if (status != KVF_ERROR_UNAVAILABLE || copy->options.route == KVF_ROUTE_AUTO) {
        assert_ok(status);
        reference_copy(copy);
        route = ticket_info(ticket).route;
        assert_finishes(ticket);
    }
    assert_pool(copy->dst);
    assert_pool(copy->src);
    return route;
}

kvf_route assert_copy(const request *copy)
{
    kvf_route route = try_copy(copy);
    require(route != KVF_ROUTE_AUTO, "the route declined: %s", kvf_last_error());
    return route;
}

void assert_refused(const request *copy, kvf_status status, const char *words)
{
    kvf_ticket *ticket = NULL;
    assert_error(submit(copy, &ticket), status, words);
    assert_null(ticket);
    assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
    assert_pool(copy->dst);
    assert_pool(copy->src);
}

void assert_rest_arrived(const request *copy, kvf_ticket *ticket)
{
    /* The bytes of a failed position are unspecified, so the model takes them as they are. */
    model_pool *actual = scratch(sizeof *actual);
    *actual = *copy->dst;
    for (uint32_t i = 0; i < actual->stripes; i++) {
        actual->buffers[i] = scratch(sizeof(buffer));
        actual->buffers[i]->model = scratch(copy->dst->buffers[i]->bytes);
        buffer_fetch(copy->dst->buffers[i], actual->buffers[i]->model);
    }
    reference_copy(copy);
    kvf_ticket_info info = ticket_info(ticket);
    for (uint64_t i = 0; i < info.failed_count; i++) {
        require(info.failed[i] < copy->count, "a failed position is past the end of the lists");
        uint64_t id = (uint64_t)id_at(&copy->dst_ids, info.failed[i]);
        copy_position(copy, actual, id, id);
    }
    assert_pool(copy->dst);
}
