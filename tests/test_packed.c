/* Packed pools: every way in and out gives the bytes of the reference copy. */
#include "codec/block.h"
#include "codec/samples.h"
#include "support/layout.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LABEL_BYTES = 4096, HEAD_BYTES = 5760, TAIL_BYTES = 2448 };

typedef struct packed_pool {
    model_pool model; /* of the unpacked items */
    kvf_plane planes[MAX_TEST_PLANES];
    const char *paths[MAX_STRIPES];
    kvf_pool_desc desc;
} packed_pool;

static packed_pool *describe_packed(const model_pool *like, kvf_place place, kvf_packing packing)
{
    packed_pool *pool = scratch(sizeof *pool);
    model_pool *model = &pool->model;
    *model = (model_pool){.items = like->items, .plane_count = like->plane_count, .stripes = 1};
    buffer *bytes = model->buffers[0] = scratch(sizeof *bytes);
    for (uint32_t i = 0; i < like->plane_count; i++) {
        uint64_t size = plane_item_bytes(&like->planes[i]);
        model->planes[i] =
            (kvf_plane){.base = bytes->bytes, .item_stride = size, .segment_bytes = size};
        bytes->bytes += size * like->items;
    }
    bytes->model = scratch(bytes->bytes);
    for (int i = 0; i < MAX_STRIPES && place == KVF_FILE; i++) {
        pool->paths[i] = new_path();
    }
    pool->desc = (kvf_pool_desc){.size = sizeof pool->desc,
                                 .place = place,
                                 .items = like->items,
                                 .planes = memcpy(pool->planes, like->planes, sizeof pool->planes),
                                 .plane_count = like->plane_count,
                                 .paths = pool->paths,
                                 .path_count = place == KVF_FILE,
                                 .packed = packing};
    return pool;
}

static kvf_status create(packed_pool *pool)
{
    return kvf_pool_create(rig.context, &pool->desc, &pool->model.handle);
}

static packed_pool *new_packed(const model_pool *like, kvf_place place)
{
    packed_pool *pool = describe_packed(like, place, KVF_PACKING_BF16);
    assert_ok(create(pool));
    return pool;
}

/* Reads or writes the start of a slot behind the library's back. */
static void access_slot(const packed_pool *pool, uint64_t item, uint8_t *bytes, bool writes)
{
    kvf_pool_info info = pool_info(&pool->model);
    if (pool->desc.place == KVF_HOST) {
        uint8_t *slot = (uint8_t *)(uintptr_t)info.planes[0].base + item * info.slot_bytes;
        memcpy(writes ? slot : bytes, writes ? bytes : slot, info.slot_bytes);
        return;
    }
    int fd = open(pool->paths[item % pool->desc.path_count], O_RDWR);
    off_t at = (off_t)(LABEL_BYTES + item / pool->desc.path_count * info.slot_bytes);
    assert_int_equal(writes ? pwrite(fd, bytes, info.slot_bytes, at)
                            : pread(fd, bytes, info.slot_bytes, at),
                     info.slot_bytes);
    assert_int_equal(writes ? fdatasync(fd) : 0, 0);
    close(fd);
}

/* Every slot is laid out as docs/packed-format.md says, and holds what the CPU codec writes. */
static void assert_slots(const packed_pool *pool)
{
    const model_pool *model = &pool->model;
    const kvf_codec codec = kvf_codec_for(pool->desc.packed);
    const uint32_t whole = kvf_codec_block_bytes(codec.code);
    static const uint8_t zeros[KVF_MAX_SLOT_BYTES];
    uint8_t *slot = scratch(pool_info(model).slot_bytes);
    uint64_t all_heads = 0;
    for (uint32_t i = 0; i < model->plane_count; i++) {
        for (uint64_t at = 0, size = model->planes[i].segment_bytes; at < size; at += whole) {
            all_heads += kvf_head_bytes(
                codec.code, kvf_codec_block_groups(
                                codec.code, kvf_codec_block_length(codec.code, size, at / whole)));
        }
    }
    for (uint64_t item = 0; item < model->items; item++) {
        access_slot(pool, item, slot, false);
        const uint8_t *head = slot;
        const uint8_t *tail = slot + all_heads;
        for (const kvf_plane *plane = model->planes; plane < model->planes + model->plane_count;
             plane++) {
            const uint8_t *raw = model->buffers[0]->model + plane->base + item * plane->item_stride;
            for (uint64_t at = 0; at < plane->segment_bytes; at += whole) {
                uint32_t bytes =
                    kvf_codec_block_length(codec.code, plane->segment_bytes, at / whole);
                uint32_t groups = kvf_codec_block_groups(codec.code, bytes);
                uint32_t head_bytes = kvf_head_bytes(codec.code, groups);
                uint8_t own[KVF_MAX_SLOT_BYTES];
                uint32_t spill = kvf_pack_block(codec, own, own + head_bytes, raw + at, bytes);
                bool unwritten =
                    memcmp(head, zeros, head_bytes) == 0 && memcmp(raw + at, zeros, bytes) == 0;
                require(unwritten || (memcmp(head, own, head_bytes) == 0 &&
                                      memcmp(tail, own + head_bytes, spill) == 0),
                        "item %llu, plane %td: the block at %llu differs", (unsigned long long)item,
                        plane - model->planes, (unsigned long long)at);
                head += head_bytes;
                tail += kvf_tail_bytes(codec.code, groups);
            }
        }
    }
}

/* SAMPLE_KINDS: stretches of every kind. */
static void fill_values(model_pool *pool, kvf_packing packing, sample_kind kind)
{
    for (uint32_t i = 0; i < pool->stripes; i++) {
        buffer *target = pool->buffers[i];
        for (uint64_t at = 0, bytes; at < target->bytes; at += bytes) {
            bytes = kind == SAMPLE_KINDS ? 2 * random_between(1, 16 * KIB) : target->bytes;
            bytes = bytes < target->bytes - at ? bytes : target->bytes - at;
            sample_kind mixed = one_in(2) ? SAMPLE_NARROW : (sample_kind)random_below(SAMPLE_KINDS);
            fill_sample(target->model + at, bytes, packing, kind == SAMPLE_KINDS ? mixed : kind,
                        random_below(UINT32_MAX));
        }
        buffer_store(target, 0, target->bytes);
    }
}

static bool has_kernels(void)
{
    return context_info().no_kernels == NULL;
}

static request between(model_pool *dst, model_pool *src)
{
    return (request){.dst = dst, .src = src, .count = dst->items, .options.stream = rig.stream};
}

/* ---- Random copies ---- */

static model_pool *random_raw_pool(const geometry *shape)
{
    static const memory_kind kinds[] = {ON_DEVICE, ON_DEVICE, ON_DEVICE,
                                        ON_DEVICE, PAGEABLE,  IN_FILE};
    memory_kind kind = RANDOM_OF(kinds);
    model_pool *pool = scratch(sizeof *pool);
    uint64_t bytes = 0;
    random_layout(shape, kind == IN_FILE, pool, &bytes);
    for (uint32_t i = 0; i < pool->stripes; i++) {
        pool->buffers[i] = buffer_new(kind, bytes);
    }
    pool_open(pool, kind == IN_FILE && one_in(2) ? KVF_POOL_DIRECT : 0);
    return pool;
}

static packed_pool *random_packed_pool(const model_pool *like, kvf_packing packing)
{
    packed_pool *pool = describe_packed(like, one_in(3) ? KVF_FILE : KVF_HOST, packing);
    if (pool->desc.place == KVF_FILE) {
        pool->desc.path_count = one_in(3) ? MAX_STRIPES : 1;
        pool->desc.flags = one_in(2) ? KVF_POOL_DIRECT : 0;
    }
    assert_ok(create(pool));
    return pool;
}

/* A forced route may decline, and then the planner chooses. */
static void random_copy(model_pool *dst, model_pool *src, uint64_t *routes)
{
    int64_t *dst_ids = scratch(dst->items * sizeof *dst_ids);
    int64_t *src_ids = random_ids(src->items, src->items);
    random_order(dst_ids, dst->items);
    request copy = between(dst, src);
    copy.count = one_in(3) ? random_between(1, copy.count) : copy.count;
    copy.dst_ids = (id_list){dst_ids, KVF_INT64, has_kernels() && one_in(6) ? ON_DEVICE : PAGEABLE};
    copy.src_ids = (id_list){src_ids, KVF_INT32, has_kernels() && one_in(6) ? ON_DEVICE : PAGEABLE};
    if (one_in(3)) {
        copy.first_plane = (uint32_t)random_below(dst->plane_count);
        copy.plane_count = (uint32_t)random_between(0, dst->plane_count - copy.first_plane);
    }
    if (copy.count > 1 && one_in(5)) {
        copy.options.flags |= KVF_COPY_SKIP_NEGATIVE;
        (one_in(2) ? dst_ids : src_ids)[random_below(copy.count)] = -1;
    }
    if (copy.dst_ids.kind == PAGEABLE && copy.src_ids.kind == PAGEABLE && one_in(6)) {
        copy.options.flags |= KVF_COPY_NO_KERNELS;
    }
    static const kvf_route forced[] = {KVF_ROUTE_STAGED, KVF_ROUTE_STAGED, KVF_ROUTE_KERNEL,
                                       KVF_ROUTE_CPU, KVF_ROUTE_DMA};
    copy.options.route = RANDOM_OF(forced);
    copy.options.progress = copy.count % 3;
    copy.options.max_blocks = one_in(3) ? (uint32_t)random_between(1, 3) : 0;
    kvf_ticket *ticket = NULL;
    kvf_status status = submit(&copy, &ticket);
    if (status == KVF_ERROR_UNAVAILABLE) {
        copy.options.route = KVF_ROUTE_AUTO;
        status = submit(&copy, &ticket);
    }
    assert_ok(status);
    reference_copy(&copy);
    routes[ticket_info(ticket).route]++;
    assert_finishes(ticket);
}

static void run_random_chains(uint64_t salt)
{
    uint64_t routes[KVF_ROUTE_FILE + 1] = {0};
    const uint64_t rounds = rig.rounds / 8;
    for (uint64_t round = 0; round < rounds; round++) {
        seed_random(mix(rig.seed) + mix(salt << 32 | round));
        describe_case("seed %llu, round %llu", (unsigned long long)rig.seed,
                      (unsigned long long)round);
        kvf_packing packing = one_in(2)
                                  ? KVF_PACKING_BF16
                                  : (kvf_packing)random_between(KVF_PACKING_FP16, KVF_PACKING_FP8);
        geometry *shape = scratch(sizeof *shape);
        random_geometry(shape);
        shape->items = shape->items < 300 ? shape->items : 300;
        model_pool *origin = random_raw_pool(shape);
        model_pool *goal = random_raw_pool(shape);
        packed_pool *first = random_packed_pool(origin, packing);
        packed_pool *second = random_packed_pool(origin, packing);
        for (int pass = 0; pass < 2; pass++) {
            fill_values(origin, packing, SAMPLE_KINDS);
            random_copy(&first->model, origin, routes);
            random_copy(&second->model, &first->model, routes);
            random_copy(goal, &(pass == 0 ? first : second)->model, routes);
            assert_pool(goal);
        }
        assert_slots(first);
        assert_slots(second);
        assert_pool(origin);
        const kvf_pool pools[] = {origin->handle, goal->handle, first->model.handle,
                                  second->model.handle};
        for (size_t i = 0; i < COUNT_OF(pools); i++) {
            assert_ok(kvf_pool_close(rig.context, pools[i]));
        }
    }
    assert_int_equal(routes[KVF_ROUTE_DMA], 0);
    for (int route = has_kernels() ? KVF_ROUTE_STAGED : KVF_ROUTE_CPU; route <= KVF_ROUTE_FILE;
         route++) {
        require(routes[route] >= rounds / 10, "the %s route is rare", kvf_route_name(route));
    }
}

TEST(random_chains_through_small_rings)
{
    run_random_chains(1);
}

TEST(random_chains_through_default_rings)
{
    if (rig.is_fake) {
        fake.set("aliases", 1);
    }
    use_context((kvf_context_desc){0});
    run_random_chains(2);
}

/* ---- Chosen cases ---- */

typedef struct packed_way {
    kvf_place place;
    kvf_route route;
    uint32_t flags;
} packed_way;

static void for_each_way(void (*test)(packed_way way))
{
    static const packed_way ways[] = {
        {KVF_HOST, KVF_ROUTE_STAGED, 0}, {KVF_HOST, KVF_ROUTE_KERNEL, 0},
        {KVF_HOST, KVF_ROUTE_CPU, 0},    {KVF_HOST, KVF_ROUTE_CPU, KVF_COPY_NO_KERNELS},
        {KVF_FILE, KVF_ROUTE_FILE, 0},   {KVF_FILE, KVF_ROUTE_FILE, KVF_COPY_NO_KERNELS}};
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        describe_case("route %s, flags %u", kvf_route_name(ways[i].route), ways[i].flags);
        if (ways[i].route >= KVF_ROUTE_CPU || has_kernels()) {
            test(ways[i]);
        }
    }
}

static request along(packed_way way, model_pool *dst, model_pool *src)
{
    request copy = between(dst, src);
    copy.options.route = way.route;
    copy.options.flags = way.flags;
    return copy;
}

static void run(request copy)
{
    assert_finishes(start(&copy));
}

static void round_trip(packed_way way, model_pool *cache)
{
    packed_pool *pool = new_packed(cache, way.place);
    fill_values(cache, KVF_PACKING_BF16, SAMPLE_KINDS);
    run(along(way, &pool->model, cache));
    assert_slots(pool);
    pool_refill(cache);
    run(along(way, cache, &pool->model));
    assert_pool(cache);
}

static void move_large_items(packed_way way)
{
    round_trip(way, pool_new(ON_DEVICE, 2, 2, 700 * KIB + 6));
}

TEST(items_larger_than_a_ring_are_cut_between_blocks)
{
    for_each_way(move_large_items);
}

static void move_many_planes(packed_way way)
{
    static const uint32_t counts[] = {80, 81, 224, 225};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        round_trip(way, pool_new(ON_DEVICE, 2, counts[i], KIB));
    }
}

TEST(each_entry_point_of_the_kernels_takes_its_planes)
{
    for_each_way(move_many_planes);
}

static void load_damaged_items(packed_way way)
{
    model_pool *cache = pool_new(ON_DEVICE, 40, 2, 8 * KIB);
    packed_pool *pool = new_packed(cache, way.place);
    fill_values(cache, KVF_PACKING_BF16, SAMPLE_NARROW);
    run(along(way, &pool->model, cache));
    /* A low byte, the length of the unary codes, and the type. */
    static const uint64_t items[] = {38, 33, 2};
    static const uint32_t places[] = {HEAD_BYTES + 100, 5, 7};
    uint8_t *slot = scratch(2 * (HEAD_BYTES + TAIL_BYTES));
    for (size_t i = 0; i < COUNT_OF(items); i++) {
        access_slot(pool, items[i], slot, false);
        slot[places[i]] ^= 0x82;
        access_slot(pool, items[i], slot, true);
    }
    int64_t backwards[40];
    for (int i = 0; i < 40; i++) {
        backwards[i] = 39 - i;
    }
    pool_refill(cache);
    request load = along(way, cache, &pool->model);
    load.src_ids.values = backwards;
    kvf_ticket *ticket = NULL;
    assert_ok(submit(&load, &ticket));
    assert_error(kvf_ticket_wait(ticket, PATIENCE), KVF_ERROR_DAMAGED, "is damaged");
    assert_failed_positions(ticket, (const uint64_t[]){1, 6, 37}, 3);
    assert_int_equal(ticket_info(ticket).os_error, 0);
    assert_rest_arrived(&load, ticket);
    kvf_ticket_release(ticket);
}

TEST(a_damaged_item_fails_alone)
{
    for_each_way(load_damaged_items);
}

TEST(a_bad_device_id_fails_alone)
{
    need_kernels();
    model_pool *cache = pool_new(ON_DEVICE, 4, 2, 9000);
    fill_values(cache, KVF_PACKING_BF16, SAMPLE_KINDS);
    for (kvf_place place = KVF_HOST; place <= KVF_FILE; place += KVF_FILE) {
        packed_pool *pool = new_packed(cache, place);
        for (int loads = 0; loads < 2; loads++) {
            request copy = loads ? between(cache, &pool->model) : between(&pool->model, cache);
            copy.dst_ids = (id_list){(const int64_t[]){3, 4, 0, 1}, KVF_INT64, ON_DEVICE};
            kvf_ticket *ticket = start(&copy);
            assert_error(kvf_ticket_wait(ticket, PATIENCE), KVF_ERROR_RANGE, "dst.ids[1] is 4");
            assert_failed_positions(ticket, (const uint64_t[]){1}, 1);
            kvf_ticket_release(ticket);
            assert_slots(pool);
            assert_pool(cache);
        }
    }
}

TEST(a_growing_pool_works_at_once)
{
    model_pool *cache = pool_new(ON_DEVICE, 64, 2, 32 * KIB);
    packed_pool *pool = describe_packed(cache, KVF_HOST, KVF_PACKING_BF16);
    pool->desc.flags = KVF_POOL_GROW;
    pool->desc.initial_items = 1;
    assert_ok(create(pool));
    run(between(&pool->model, cache));
    assert_slots(pool);
}

/* With the tails cut off, a read that strays into them would meet the end of the file. */
TEST(only_heads_are_read_where_no_tail_is_in_use)
{
    model_pool *cache = pool_new(ON_DEVICE, 1, 4, 32 * KIB);
    packed_pool *pool = new_packed(cache, KVF_FILE);
    fill_values(cache, KVF_PACKING_BF16, SAMPLE_NARROW);
    run(between(&pool->model, cache));
    assert_int_equal(truncate(pool->paths[0], LABEL_BYTES + 16 * HEAD_BYTES), 0);
    pool_refill(cache);
    run(between(cache, &pool->model));
    assert_pool(cache);
}

/* Tasks cut these items, and an odd number of planes would end within a sector. */
TEST(whole_items_of_a_usual_shape_need_no_fallback)
{
    use_context((kvf_context_desc){0});
    model_pool *cache = pool_new(ON_DEVICE, 2, 64, 32 * KIB);
    packed_pool *pool = new_packed(cache, KVF_FILE);
    fill_values(cache, KVF_PACKING_BF16, SAMPLE_KINDS);
    run(between(&pool->model, cache));
    assert_slots(pool);
    run(between(cache, &pool->model));
    assert_int_equal(counter("fallback_unaligned"), 0);
}

TEST(near_tails_share_an_operation)
{
    model_pool *cache = pool_new(PAGEABLE, 1, 16, 8 * KIB);
    packed_pool *pool = new_packed(cache, KVF_FILE);
    fill_values(cache, KVF_PACKING_BF16, SAMPLE_NARROW);
    uint64_t operations[4];
    static const uint32_t random_planes[] = {0, 4, 15};
    for (size_t i = 0; i < COUNT_OF(operations); i++) {
        buffer *values = cache->buffers[0];
        if (i > 0) {
            uint64_t at = cache->planes[random_planes[i - 1]].base;
            fill_sample(values->model + at, 8 * KIB, KVF_PACKING_BF16, SAMPLE_RANDOM, rig.seed);
            buffer_store(values, at, 8 * KIB);
        }
        uint64_t before = counter("file_operations");
        run(between(&pool->model, cache));
        operations[i] = counter("file_operations") - before;
        assert_slots(pool);
    }
    assert_int_equal(operations[1], operations[0] + 1);
    assert_int_equal(operations[2], operations[0] + 1);
    assert_int_equal(operations[3], operations[0] + 2);
}

TEST(a_missing_tail_is_an_io_error)
{
    model_pool *cache = pool_new(ON_DEVICE, 2, 1, 32 * KIB);
    packed_pool *pool = new_packed(cache, KVF_FILE);
    run(between(&pool->model, cache));
    assert_int_equal(truncate(pool->paths[0], LABEL_BYTES + 8 * HEAD_BYTES + 5 * TAIL_BYTES), 0);
    pool_refill(cache);
    request load = between(cache, &pool->model);
    kvf_ticket *ticket = NULL;
    assert_ok(submit(&load, &ticket));
    assert_error(kvf_ticket_wait(ticket, PATIENCE), KVF_ERROR_IO, "end of file");
    assert_failed_positions(ticket, (const uint64_t[]){1}, 1);
    assert_rest_arrived(&load, ticket);
    kvf_ticket_release(ticket);
}

TEST(a_file_reopens_only_as_what_it_is)
{
    model_pool *cache = pool_new(ON_DEVICE, 6, 2, 20000);
    packed_pool *pool = describe_packed(cache, KVF_FILE, KVF_PACKING_BF16);
    pool->desc.path_count = 2;
    assert_ok(create(pool));
    fill_values(cache, KVF_PACKING_BF16, SAMPLE_KINDS);
    run(between(&pool->model, cache));
    use_context(small_staging());

    pool->desc.packed = KVF_PACKING_FP16;
    assert_error(create(pool), KVF_ERROR_INVALID, "is packed as bf16, not fp16");
    pool->desc.packed = KVF_PACKING_BF16;
    pool->planes[1].segment_bytes--;
    assert_error(create(pool), KVF_ERROR_INVALID, "was made for other planes");
    pool->planes[1].segment_bytes++;
    pool->desc.paths = (const char *[]){pool->paths[1], pool->paths[0]};
    assert_error(create(pool), KVF_ERROR_INVALID, "was made as desc.paths[1] of 2");
    pool->desc.paths = (const char *[]){buffer_new(IN_FILE, MIB)->path, pool->paths[1]};
    assert_error(create(pool), KVF_ERROR_INVALID, "is not a packed pool");
    pool->desc.paths = pool->paths;
    pool->desc.items++;
    assert_error(create(pool), KVF_ERROR_INVALID, "is too small");
    pool->desc.items--;

    pool->desc.flags = KVF_POOL_READ_ONLY;
    assert_ok(create(pool));
    cache = pool_new(ON_DEVICE, 6, 2, 20000);
    run(between(cache, &pool->model));
    assert_pool(cache);

    assert_int_equal(pwrite(open_for_test(pool->paths[0], O_WRONLY), "\2", 1, 8), 1);
    assert_error(create(pool), KVF_ERROR_INVALID, "version 2 of the packed format");
}

TEST(a_pool_reports_its_unpacked_planes_and_its_slots)
{
    model_pool *cache = pool_new(PAGEABLE, 2, 64, 32 * KIB);
    kvf_pool_info info = pool_info(&new_packed(cache, KVF_HOST)->model);
    assert_int_equal(info.packed, KVF_PACKING_BF16);
    assert_int_equal(info.item_bytes, 2 * MIB);
    assert_int_equal(info.slot_bytes, 2 * MIB + 4 * KIB);
    assert_int_equal(plane_item_bytes(&info.planes[63]), 32 * KIB);
    assert_int_equal(pool_info(cache).slot_bytes, 0);
}

TEST(what_cannot_be_packed_is_refused)
{
    model_pool *cache = pool_new(PAGEABLE, 2, 1, 100);
    packed_pool *pool = describe_packed(cache, KVF_HOST, (kvf_packing)4);
    assert_error(create(pool), KVF_ERROR_INVALID, "desc.packed is 4");
    pool->desc.packed = KVF_PACKING_FP8;
    assert_error(kvf_pool_wrap(rig.context, &pool->desc, &pool->model.handle), KVF_ERROR_INVALID,
                 "only a created host or file pool");
    pool->desc.place = KVF_DEVICE;
    assert_error(create(pool), KVF_ERROR_INVALID, "only a created host or file pool");
    pool->desc.place = KVF_HOST;
    assert_ok(create(pool));

    request copy = between(&new_packed(cache, KVF_FILE)->model, &pool->model);
    assert_error(submit(&copy, NULL), KVF_ERROR_INVALID, "packed as bf16 and src.pool as fp8");
    copy.src = cache;
    copy.options.io = KVF_IO_URING;
    assert_error(submit(&copy, NULL), KVF_ERROR_UNAVAILABLE, "needs threads");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_pool_reports_its_unpacked_planes_and_its_slots),
        CASE(what_cannot_be_packed_is_refused),
        CASE(items_larger_than_a_ring_are_cut_between_blocks),
        CASE(each_entry_point_of_the_kernels_takes_its_planes),
        CASE(a_damaged_item_fails_alone),
        CASE(a_bad_device_id_fails_alone),
        CASE(a_growing_pool_works_at_once),
        CASE(only_heads_are_read_where_no_tail_is_in_use),
        CASE(whole_items_of_a_usual_shape_need_no_fallback),
        CASE(near_tails_share_an_operation),
        CASE(a_missing_tail_is_an_io_error),
        CASE(a_file_reopens_only_as_what_it_is),
        CASE(random_chains_through_small_rings),
        CASE(random_chains_through_default_rings),
    };
    return run_suite("packed", ANY_DRIVER, tests, COUNT_OF(tests));
}
