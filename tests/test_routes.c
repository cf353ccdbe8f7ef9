/* Every memory route gives the bytes of the reference copy. */
#include "support/scenario.h"

static const kvf_route memory_routes[] = {KVF_ROUTE_AUTO, KVF_ROUTE_DMA, KVF_ROUTE_STAGED,
                                          KVF_ROUTE_KERNEL, KVF_ROUTE_CPU};
static const struct {
    memory_kind dst, src;
} directions[] = {{ON_DEVICE, PINNED}, {PINNED, ON_DEVICE}, {ON_DEVICE, ON_DEVICE}};

static void assert_every_route(request copy)
{
    for (size_t i = 0; i < COUNT_OF(memory_routes); i++) {
        copy.options.route = memory_routes[i];
        if (try_copy(&copy) != KVF_ROUTE_AUTO) {
            pool_refill(copy.dst);
        }
    }
}

TEST(random_pools_through_small_rings)
{
    run_random_pools((scenario){.rounds = rig.rounds, .salt = 1});
}

/* The fake also gives each registration an alias of its own here, and runs streams unevenly. */
TEST(random_pools_through_default_rings_with_no_batch_call)
{
    if (rig.is_fake) {
        fake.set("aliases", 1);
        fake.set("jitter_us", 2);
    }
    use_context((kvf_context_desc){.flags = KVF_CONTEXT_NO_BATCH, .favor = KVF_FAVOR_COPY});
    run_random_pools((scenario){.rounds = rig.rounds / 3, .salt = 2});
}

TEST(random_spans)
{
    kvf_context_desc desc = small_staging();
    desc.favor = KVF_FAVOR_MODEL;
    use_context(desc);
    run_random_spans((scenario){.rounds = rig.rounds / 2, .salt = 3});
}

static void reshape(model_pool *pool, uint64_t items, uint64_t item_bytes, uint64_t gap,
                    uint64_t shift)
{
    assert_ok(kvf_pool_close(rig.context, pool->handle));
    pool->items = items;
    pool->planes[0] = (kvf_plane){
        .base = GUARD_BYTES + shift, .item_stride = item_bytes + gap, .segment_bytes = item_bytes};
    buffer_refill(pool->buffers[0], items * (item_bytes + gap) + shift + 2 * GUARD_BYTES);
    pool_open(pool, 0);
}

TEST(odd_sizes_at_shifted_bases)
{
    static const unsigned sizes[] = {1, 7, 132, 576, 584};
    static const unsigned shifts[] = {0, 1, 4, 8};
    for (size_t way = 0; way < COUNT_OF(directions); way++) {
        request copy = {.dst = pool_new(directions[way].dst, 8, 1, KIB),
                        .src = pool_new(directions[way].src, 8, 1, KIB),
                        .count = 5,
                        .dst_ids = IDS(7, 0, 1, 4, 2),
                        .src_ids = IDS(3, 4, 5, 0, 7),
                        .options.stream = rig.stream};
        for (size_t i = 0; i < COUNT_OF(sizes) * 16; i++) {
            describe_case("direction %zu, %u bytes, shifts %u and %u", way, sizes[i / 16],
                          shifts[i / 4 % 4], shifts[i % 4]);
            reshape(copy.dst, 8, sizes[i / 16], 0, shifts[i / 4 % 4]);
            reshape(copy.src, 8, sizes[i / 16], 0, shifts[i % 4]);
            assert_every_route(copy);
        }
    }
}

/* Sizes on both sides of a word, a cache line, a warp's batch and a piece. The shift sets the word
 * width, and a gap or shuffled ids make a tile scattered on either side. */
TEST(kernel_corners)
{
    static const unsigned sizes[] = {1,    2,    3,    4,    8,     12,    15,    16,     17,
                                     32,   48,   63,   64,   65,    112,   127,   128,    129,
                                     132,  256,  496,  512,  656,   1152,  2047,  2048,   4080,
                                     4096, 4097, 4112, 8192, 12304, 32768, 65537, 262160, 1048592};
    static const unsigned shifts[] = {0, 16, 112, 8, 4, 2, 1, 127};
    static const uint32_t caps[] = {1, 2, 5, 0, 4096};
    need_kernels();
    for (size_t way = 0; way < COUNT_OF(directions); way++) {
        request copy = {.dst = pool_new(directions[way].dst, 1, 1, 4 * MIB),
                        .src = pool_new(directions[way].src, 1, 1, 4 * MIB),
                        .options = {.stream = rig.stream, .route = KVF_ROUTE_KERNEL}};
        for (size_t i = 0; i < COUNT_OF(sizes) * COUNT_OF(shifts); i++) {
            unsigned bytes = sizes[i / COUNT_OF(shifts)];
            unsigned shift = shifts[i % COUNT_OF(shifts)];
            if (bytes > 64 * KIB && i % COUNT_OF(shifts) % 3 != way) {
                continue;
            }
            copy.count = bytes > 32 * KIB ? 2 : random_between(1, 64 * KIB / (bytes + 48) + 1);
            copy.dst_ids.values = one_in(2) ? NULL : random_ids(copy.count, copy.count);
            copy.src_ids.values = one_in(2) ? NULL : random_ids(copy.count, copy.count);
            copy.src_ids.kind = one_in(3) ? ON_DEVICE : PAGEABLE;
            copy.options.max_blocks = RANDOM_OF(caps);
            describe_case("direction %zu, %llu x %u bytes, shift %u, %u blocks", way,
                          (unsigned long long)copy.count, bytes, shift, copy.options.max_blocks);
            uint64_t where = random_below(3);
            reshape(copy.dst, copy.count, bytes, one_in(3) ? 16 : 0, where != 0 ? shift : 0);
            reshape(copy.src, copy.count, bytes, one_in(3) ? 48 : 0, where != 1 ? shift : 0);
            assert_copy(&copy);
        }
    }
}

TEST(each_entry_point_of_the_kernel_takes_its_planes)
{
    static const uint32_t counts[] = {4, 5, 80, 81, 224, 225};
    need_kernels();
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        describe_case("%u planes", counts[i]);
        request copy = {.dst = pool_new(ON_DEVICE, 3, counts[i], 48),
                        .src = pool_new(PINNED, 3, counts[i], 48),
                        .count = 3,
                        .dst_ids.values = random_ids(3, 3),
                        .options = {.stream = rig.stream, .route = KVF_ROUTE_KERNEL}};
        assert_copy(&copy);
    }
}

TEST(a_grid_of_many_blocks_ends_before_its_ticket_does)
{
    need_kernels();
    enum { ITEMS = 2048 };
    request copy = {.dst = pool_new(PINNED, ITEMS, 2, 2 * KIB),
                    .src = pool_new(ON_DEVICE, ITEMS, 2, 2 * KIB),
                    .count = ITEMS,
                    .dst_ids.values = random_ids(ITEMS, ITEMS),
                    .options = {.stream = rig.stream, .route = KVF_ROUTE_KERNEL}};
    for (copy.options.max_blocks = 1; copy.options.max_blocks < 1000;
         copy.options.max_blocks *= 7) {
        pool_refill(copy.dst);
        assert_copy(&copy);
    }
}

/* The modelled items are the last of a pool of more than 4 GiB. Its first bytes are the guard. */
static model_pool *pool_past_4_gib(memory_kind kind, buffer **guard)
{
    model_pool *pool = pool_describe(kind, 16, 1, 4 * KIB);
    uint64_t bytes = pool->buffers[0]->bytes;
    uint64_t base =
        kind == ON_DEVICE ? device_memory(4 * GIB + bytes) : (uintptr_t)map_pages(4 * GIB + bytes);
    *guard = buffer_over(kind, base, bytes);
    pool->buffers[0] = buffer_over(kind, base + 4 * GIB, bytes);
    pool->hidden_items = 4 * GIB / (4 * KIB);
    if (kind == PINNED) {
        pin(base + 4 * GIB, bytes);
    }
    pool_open(pool, 0);
    return pool;
}

TEST(offsets_past_4_gib)
{
    buffer *guards[3];
    model_pool *pools[] = {pool_past_4_gib(ON_DEVICE, &guards[0]),
                           pool_past_4_gib(PINNED, &guards[1]),
                           pool_past_4_gib(PAGEABLE, &guards[2]), pool_new(PINNED, 16, 1, 4 * KIB)};
    bool has_kernels = context_info().no_kernels == NULL;
    for (size_t i = 0; i < COUNT_OF(pools) * COUNT_OF(pools); i++) {
        describe_case("pair %zu", i);
        request copy = {.dst = pools[i / COUNT_OF(pools)],
                        .src = pools[i % COUNT_OF(pools)],
                        .count = 4,
                        .dst_ids = IDS(15, 2, 3, 0),
                        .src_ids = IDS(5, 6, 7, 14)};
        copy.dst_ids.type = KVF_INT32;
        assert_every_route(copy);
        if (has_kernels && i == 3) {
            copy.dst_ids.kind = copy.src_ids.kind = ON_DEVICE;
            assert_every_route(copy);
        }
    }
    for (size_t i = 0; i < COUNT_OF(guards); i++) {
        assert_buffer(guards[i]);
    }
}

/* Small pieces that lie gigabytes apart on the host are sorted coarsely. Only the pages of this
 * pool exist; each is checked as a pool of its own, for which the ids of the others are out of
 * range. */
TEST(small_pieces_far_apart_on_the_host)
{
    enum { PAGES = 12, PAGE_ITEMS = 50, ITEMS = PAGES * PAGE_ITEMS, ITEM_BYTES = 132 };
    const uint64_t page_stride = 200 * MIB;
    uint64_t base = (uintptr_t)map_pages(PAGES * page_stride);
    model_pool *pages[PAGES];
    for (int i = 0; i < PAGES; i++) {
        pages[i] = pool_describe(PAGEABLE, PAGE_ITEMS, 1, ITEM_BYTES);
        pages[i]->buffers[0] =
            buffer_over(PINNED, base + i * page_stride, pages[i]->buffers[0]->bytes);
        pin(base + i * page_stride, pages[i]->buffers[0]->bytes);
    }
    model_pool *host = scratch(sizeof *host);
    *host = *pages[0];
    host->items = ITEMS;
    host->planes[0].page_items = PAGE_ITEMS;
    host->planes[0].page_stride = page_stride;
    pool_open(host, 0);

    request store = whole_copy(host, pool_new(ON_DEVICE, ITEMS, 1, ITEM_BYTES));
    store.options.flags = KVF_COPY_SKIP_NEGATIVE;
    size_t routes = context_info().no_kernels == NULL ? COUNT_OF(memory_routes) : 2;
    routes = rig.is_ascend ? 1 : routes; /* there, the caller's registrations take the cpu route */
    for (size_t route = 0; route < routes; route++) {
        int64_t *ids = random_ids(ITEMS, ITEMS);
        ids[0] = ids[77] = route % 2 == 0 ? -1 : ids[0];
        store.count = route % 2 == 0 ? ITEMS : 77;
        store.dst_ids.values = ids;
        store.options.route = memory_routes[route];
        kvf_ticket *ticket = NULL;
        assert_ok(submit(&store, &ticket));
        assert_finishes(ticket);
        for (int i = 0; i < PAGES; i++) {
            request part = store;
            part.dst = pages[i];
            reference_copy(&part);
            assert_pool(pages[i]);
            for (int position = 0; position < ITEMS; position++) {
                ids[position] -= PAGE_ITEMS;
            }
        }
    }
}

/* Drivers have crashed on big batches. The fake refuses one of more than 8,192 entries. */
TEST(tens_of_thousands_of_scattered_pieces)
{
    static const struct {
        uint64_t count, bytes;
    } cases[] = {{4097, 512}, {8193, 200}, {51828, 64}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t count = cases[i].count;
        request copy = {.dst = pool_new(ON_DEVICE, count, 1, cases[i].bytes),
                        .src = pool_new(PINNED, count, 1, cases[i].bytes),
                        .count = count,
                        .dst_ids.values = random_ids(count, count),
                        .options = {.stream = rig.stream, .route = KVF_ROUTE_DMA}};
        /* Real drivers have crashed on batches that were repeated, so there it is 100 times. */
        for (uint64_t repeat = 0; repeat < rig.rounds / (rig.is_fake ? 200 : 4); repeat++) {
            assert_ok(submit(&copy, NULL));
        }
        assert_every_route(copy);
    }
}

TEST(the_no_kernel_mode_launches_nothing)
{
    enum { ITEMS = 500 };
    for (size_t way = 0; way < COUNT_OF(directions); way++) {
        request copy = {.dst = pool_new(directions[way].dst, ITEMS, 3, 64),
                        .src = pool_new(directions[way].src, ITEMS, 3, 64),
                        .count = ITEMS,
                        .dst_ids.values = random_ids(ITEMS, ITEMS),
                        .options = {.stream = rig.stream, .flags = KVF_COPY_NO_KERNELS}};
        assert_copy(&copy);
        copy.options.route = KVF_ROUTE_KERNEL;
        assert_refused(&copy, KVF_ERROR_UNAVAILABLE, "");
    }
    assert_int_equal(counter("kernel_launches"), 0);
    assert_true(!rig.is_fake || fake.get("largest_grid") == 0);
}

TEST(staging_stays_within_its_bounds)
{
    enum { ITEMS = 3000 };
    request copy = {.dst = pool_new(ON_DEVICE, ITEMS, 2, KIB),
                    .src = pool_new(PINNED, ITEMS, 2, KIB),
                    .count = ITEMS,
                    .dst_ids.values = random_ids(ITEMS, ITEMS),
                    .options.stream = rig.stream};
    assert_every_route(copy);
    copy.src = pool_new(PAGEABLE, ITEMS, 2, KIB);
    assert_int_equal(assert_copy(&copy), KVF_ROUTE_CPU);
    assert_true(counter("fallback_pageable") > 0);
    assert_in_range(counter("host_staging_bytes"), 1, MIB);
    assert_in_range(counter("device_staging_bytes"), context_info().no_kernels == NULL, MIB);
}

TEST(neighbouring_items_move_as_one_piece)
{
    request copy = {.dst = pool_new(ON_DEVICE, 64, 1, 4 * KIB),
                    .src = pool_new(PINNED, 64, 1, 4 * KIB),
                    .count = 7,
                    .dst_ids = IDS(8, 9, 10, 11, 40, 41, 42),
                    .src_ids = IDS(0, 1, 2, 3, 4, 5, 6),
                    .options = {.stream = rig.stream, .route = KVF_ROUTE_DMA}};
    assert_copy(&copy);
    assert_int_equal(counter("dma_pieces"), 2);
    assert_int_equal(counter("dma_copies"), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(neighbouring_items_move_as_one_piece),
        CASE(odd_sizes_at_shifted_bases),
        CASE(kernel_corners),
        CASE(each_entry_point_of_the_kernel_takes_its_planes),
        CASE(a_grid_of_many_blocks_ends_before_its_ticket_does),
        CASE(offsets_past_4_gib),
        CASE(small_pieces_far_apart_on_the_host),
        CASE(tens_of_thousands_of_scattered_pieces),
        CASE(the_no_kernel_mode_launches_nothing),
        CASE(staging_stays_within_its_bounds),
        CASE(random_pools_through_small_rings),
        CASE(random_pools_through_default_rings_with_no_batch_call),
        CASE(random_spans),
    };
    return run_suite("routes", ANY_DRIVER, tests, COUNT_OF(tests));
}
