/* Host registrations: seams, aliases, partial failure, cost and growth. */
#include "support/gate.h"
#include "support/model.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* ---- The machine's NUMA layout is played by wrappers ---- */

static struct {
    bool pretend, forbid;
    uint64_t nodes, bytes;
} numa;

WRAPPED(FILE *, fopen64, (const char *path, const char *mode))
{
    static char node[] = "1\n";
    bool played = numa.pretend && strstr(path, "/numa_node") != NULL;
    return played ? fmemopen(node, 2, "r") : __real_fopen64(path, mode);
}

WRAPPED(long, syscall, (long number, long a, long b, long c, long d, long e, long f))
{
    if (number != SYS_mbind || !numa.pretend) {
        return __real_syscall(number, a, b, c, d, e, f);
    }
    numa.bytes = (uint64_t)b;
    numa.nodes = c == MPOL_PREFERRED ? *(const uint64_t *)d : 0;
    errno = EPERM;
    return numa.forbid ? -1 : 0;
}

static void stop_pretending(void *unused)
{
    (void)unused;
    memset(&numa, 0, sizeof numa);
}

/* ---- Helpers ---- */

static bool is_pinned(uint64_t address)
{
    kvf_address_info info = {.size = sizeof info};
    assert_ok(kvf_address_query(rig.context, address, &info));
    assert_int_equal(info.place, KVF_HOST);
    return info.pinned;
}

/* One plane from the first byte of pageable memory. */
static model_pool *flat_pool(uint64_t bytes, uint64_t item_bytes)
{
    model_pool *pool = pool_describe(PAGEABLE, bytes / item_bytes, 1, item_bytes);
    pool->planes[0].base = 0;
    pool->buffers[0] = buffer_new(PAGEABLE, bytes);
    return pool;
}

static void assert_both_ways(request load)
{
    request store = {load.src,     load.dst, load.count, load.src_ids,
                     load.dst_ids, 0,        0,          load.options};
    for (kvf_route route = KVF_ROUTE_AUTO; route < KVF_ROUTE_FILE; route++) {
        describe_case("route %s", kvf_route_name(route));
        load.options.route = store.options.route = route;
        bool loaded = try_copy(&load) != KVF_ROUTE_AUTO;
        pool_refill(load.dst);
        bool stored = try_copy(&store) != KVF_ROUTE_AUTO;
        pool_refill(load.src);
        assert_true((loaded && stored) || route != KVF_ROUTE_AUTO);
    }
}

static void use_chunks(uint64_t bytes, uint32_t flags)
{
    kvf_context_desc desc = small_staging();
    desc.pin_chunk_bytes = bytes;
    desc.flags = flags;
    use_context(desc);
    set_device_up();
}

static kvf_status create_host_pool(uint64_t mebibytes, model_pool *pool)
{
    kvf_pool_desc desc = {.size = sizeof desc,
                          .items = mebibytes,
                          .planes = &(kvf_plane){.segment_bytes = MIB},
                          .plane_count = 1};
    return kvf_pool_create(rig.context, &desc, &pool->handle);
}

/* ---- Tests ---- */

TEST(no_invalid_argument_where_a_block_spans_two_registrations)
{
    model_pool *host = flat_pool(2 * MIB, 48 * KIB);
    pin(host->buffers[0]->address, MIB);
    pin(host->buffers[0]->address + MIB, MIB);
    pool_open(host, 0);
    request load = whole_copy(pool_new(ON_DEVICE, 3, 1, 48 * KIB), host);
    load.src_ids = (id_list)IDS(20, 21, 22);
    load.options.route = KVF_ROUTE_DMA;
    assert_copy(&load);
    assert_int_equal(counter("dma_pieces"), 2);
    assert_both_ways(load);
    load.count = 1;
    load.src_ids = (id_list)IDS(21);
    assert_both_ways(load);
}

TEST(a_run_that_registrations_cut_up_on_the_null_stream_is_no_fallback)
{
    model_pool *host = flat_pool(4 * MIB, MIB);
    for (uint64_t at = 0; at < 4 * MIB; at += MIB) {
        pin(host->buffers[0]->address + at, MIB);
    }
    pool_open(host, 0);
    request load = whole_copy(pool_new(ON_DEVICE, 4, 1, MIB), host);
    load.options.stream = KVF_NULL_STREAM;
    assert_copy(&load);
    assert_int_equal(counter("dma_pieces"), 4);
    assert_int_equal(counter("fallback_no_batch"), context_info().no_batch != NULL);
}

TEST(write_back_does_not_fault_where_device_aliases_differ_from_host_addresses)
{
    need_fake();
    fake.set("aliases", 1);
    for (uint64_t bytes = 64 * KIB; bytes <= 128 * KIB; bytes *= 2) {
        model_pool *host = flat_pool(8 * MIB, bytes);
        pin(host->buffers[0]->address, 4 * MIB);
        pin(host->buffers[0]->address + 4 * MIB, 4 * MIB);
        pool_open(host, 0);
        int64_t seam = (int64_t)(4 * MIB / bytes);
        request load = whole_copy(pool_new(ON_DEVICE, 4, 1, bytes), host);
        load.src_ids = (id_list)IDS(seam + 5, seam - 1, seam, 0);
        assert_both_ways(load);
        if (context_info().no_kernels == NULL) {
            load.src_ids.kind = ON_DEVICE;
            assert_both_ways(load);
        }
    }
}

TEST(a_failed_registration_is_reported_now_and_undone)
{
    need_fake();
    use_chunks(MIB, 0);
    int64_t registrations = fake.get("registrations");
    model_pool *wrapped = flat_pool(4 * MIB, MIB);
    model_pool created = {0};
    fake.fail_call("cuMemHostRegister", 3, 1, KVF_CU_OUT_OF_MEMORY);
    assert_error(create_host_pool(4, &created), KVF_ERROR_NO_MEMORY, "cannot pin");
    fake.fail_call("cuMemHostRegister", 3, 1, KVF_CU_INVALID_VALUE);
    assert_error(pool_try_open(wrapped, KVF_POOL_PIN, NULL), KVF_ERROR_DRIVER, "cannot pin");
    assert_int_equal(fake.get("registrations"), registrations);
    assert_int_equal(counter("pinned_bytes"), 0);

    assert_ok(create_host_pool(4, &created));
    assert_int_equal(fake.get("registrations"), registrations + 4);
    assert_int_equal(counter("pinned_bytes"), 4 * MIB);
}

TEST(what_the_caller_pinned_is_never_unpinned)
{
    model_pool *host = flat_pool(4 * MIB, 256 * KIB);
    uint64_t base = host->buffers[0]->address;
    pin(base + MIB + (uint64_t)getpagesize(), MIB);
    pool_open(host, KVF_POOL_PIN);
    assert_true(is_pinned(base) && is_pinned(base + MIB) && is_pinned(base + 4 * MIB - 1));
    assert_int_equal(counter("pinned_bytes"), 3 * MIB);
    request load = whole_copy(pool_new(ON_DEVICE, 16, 1, 256 * KIB), host);
    load.options.route = KVF_ROUTE_DMA;
    assert_copy(&load);

    assert_ok(kvf_pool_close(rig.context, host->handle));
    assert_false(is_pinned(base) || is_pinned(base + 3 * MIB));
    assert_true(is_pinned(base + 2 * MIB));
}

TEST(a_range_pinned_by_two_pools_stays_pinned_until_the_last_closes)
{
    model_pool *first = flat_pool(MIB, 64 * KIB);
    model_pool second = *first;
    pool_open(first, KVF_POOL_PIN);
    pool_open(&second, KVF_POOL_PIN);
    request load = whole_copy(pool_new(ON_DEVICE, 16, 1, 64 * KIB), &second);
    load.options.route = context_info().no_kernels == NULL ? KVF_ROUTE_KERNEL : KVF_ROUTE_DMA;
    stall_stream(rig.stream, 10);
    kvf_ticket *ticket = start(&load);
    int64_t registrations = rig.is_fake ? fake.calls("cuMemHostRegister") : 0;
    assert_ok(kvf_pool_close(rig.context, first->handle));
    assert_true(!rig.is_fake || fake.calls("cuMemHostRegister") == registrations);
    assert_finishes(ticket);
    assert_pool(load.dst);
    assert_both_ways(load);
    assert_int_equal(pool_info(&second).pinned_items, 16);
    assert_int_equal(counter("fallback_pageable"), 0);
    assert_ok(kvf_pool_close(rig.context, second.handle));
    assert_false(is_pinned(second.buffers[0]->address));
    assert_int_equal(counter("pinned_bytes"), 0);
}

/* The caller may free the rest once the first pool has closed. */
TEST(a_pool_in_part_of_anothers_registration_keeps_only_its_part_or_says_that_it_lost_it)
{
    for (int refused = 0; refused <= rig.is_fake; refused++) {
        model_pool *whole = flat_pool(MIB, 64 * KIB);
        model_pool part = *whole;
        part.items = 4;
        pool_open(whole, KVF_POOL_PIN);
        pool_open(&part, KVF_POOL_PIN);
        if (refused) {
            fake.fail_call("cuMemHostRegister", 1, 1, KVF_CU_OUT_OF_MEMORY);
        }
        assert_ok(kvf_pool_close(rig.context, whole->handle));
        assert_false(is_pinned(whole->buffers[0]->address + 256 * KIB));
        assert_int_equal(counter("pinned_bytes"), refused ? 0 : 256 * KIB);
        assert_int_equal(counter("fallback_pin_stopped"), refused);
        assert_int_equal(pool_info(&part).pinned_items, refused ? 0 : 4);
        request load = whole_copy(pool_new(ON_DEVICE, 4, 1, 64 * KIB), &part);
        assert_int_equal(assert_copy(&load) == KVF_ROUTE_CPU, refused);
        assert_ok(kvf_pool_close(rig.context, part.handle));
    }
}

TEST(planes_that_share_pages_can_be_pinned)
{
    model_pool *host = pool_describe(PAGEABLE, 10, 5, 1000);
    for (uint32_t i = 0; i < host->plane_count; i++) {
        host->planes[i].base += 3 + i * 24;
    }
    pool_open(host, KVF_POOL_PIN);
    request load = whole_copy(pool_new(ON_DEVICE, 10, 5, 1000), host);
    assert_int_not_equal(assert_copy(&load), KVF_ROUTE_CPU);
    assert_both_ways(load);
}

TEST(a_pool_that_shares_a_page_with_the_callers_registration_works)
{
    model_pool *host = flat_pool(64 * KIB, KIB);
    pin(host->buffers[0]->address + 6000, 9000);
    pool_open(host, KVF_POOL_PIN);
    assert_both_ways(whole_copy(pool_new(ON_DEVICE, 64, 1, KIB), host));
}

TEST(a_pool_may_lie_in_hundreds_of_registrations)
{
    use_chunks(4 * KIB, 0);
    model_pool *host = flat_pool(300 * 4 * KIB, 3000);
    pool_open(host, KVF_POOL_PIN);
    request load = whole_copy(pool_new(ON_DEVICE, host->items, 1, 3000), host);
    load.src_ids.values = random_ids(host->items, host->items);
    assert_both_ways(load);
    assert_int_equal(counter("fallback_pageable"), 0);
}

TEST(memory_that_is_pinned_later_leaves_the_slow_route)
{
    model_pool *host = flat_pool(MIB, 64 * KIB);
    pool_open(host, 0);
    request load = whole_copy(pool_new(ON_DEVICE, 16, 1, 64 * KIB), host);
    assert_int_equal(assert_copy(&load), KVF_ROUTE_CPU);
    pin(host->buffers[0]->address, MIB);
    pool_refill(host);
    assert_int_not_equal(assert_copy(&load), KVF_ROUTE_CPU);
    assert_int_equal(counter("fallback_pageable"), 1);
    assert_true(!rig.is_fake || fake.calls("cuMemcpy") == 0);
}

TEST(a_pool_of_65_mib_does_not_take_128)
{
    need_madvise();
    use_chunks(0, 0);
    model_pool pool = {0};
    uint64_t before = resident_bytes();
    assert_ok(create_host_pool(65, &pool));
    assert_in_range(resident_bytes() - before, 63 * MIB, 75 * MIB);
    assert_int_equal(pool_info(&pool).pinned_items, 65);
    assert_ok(kvf_pool_close(rig.context, pool.handle));
    assert_in_range(resident_bytes(), 0, before + 10 * MIB);
}

static bool mapping_has_flag(uint64_t address, const char *flag)
{
    FILE *file = fopen("/proc/self/smaps", "re");
    require(file != NULL, "cannot read smaps");
    bool inside = false;
    bool found = false;
    for (char line[512]; fgets(line, sizeof line, file) != NULL;) {
        char *rest = NULL;
        uint64_t start = strtoull(line, &rest, 16);
        if (*rest == '-') {
            inside = start <= address && address < strtoull(rest + 1, NULL, 16);
        }
        found |= inside && strncmp(line, "VmFlags", 7) == 0 && strstr(line, flag) != NULL;
    }
    fclose(file);
    return found;
}

TEST(start_up_does_not_fault_pages_in_under_the_drivers_lock)
{
    need_madvise();
    need_fake();
    bool has_huge_pages = access("/sys/kernel/mm/transparent_hugepage", F_OK) == 0;
    for (uint32_t flags = 0; flags <= KVF_CONTEXT_NO_HUGE_PAGES;
         flags += KVF_CONTEXT_NO_HUGE_PAGES) {
        use_chunks(8 * MIB, flags);
        model_pool pool = {0};
        assert_ok(create_host_pool(64, &pool));
        assert_int_equal(fake.get("cold_pages"), 0);
        assert_int_equal(fake.get("largest_registration"), 8 * MIB);
        assert_int_equal(mapping_has_flag(pool_info(&pool).planes[0].base, " hg"),
                         has_huge_pages && flags == 0);
    }
    pin((uintptr_t)map_pages(MIB), MIB); /* the control */
    assert_true(fake.get("cold_pages") > 0);
}

TEST(speed_does_not_depend_on_the_socket_that_allocates)
{
    defer(stop_pretending, NULL);
    numa.pretend = true;
    use_chunks(0, 0);
    model_pool pool = {0};
    assert_ok(create_host_pool(8, &pool));
    assert_int_equal(pool_info(&pool).numa_node, 1);
    assert_int_equal(numa.nodes, 1 << 1);
    assert_int_equal(numa.bytes, 8 * MIB);
    assert_int_equal(counter("fallback_numa_unbound"), 0);

    numa.forbid = true;
    assert_ok(create_host_pool(8, &pool));
    assert_int_equal(pool_info(&pool).numa_node, -1);
    assert_int_equal(pool_info(&pool).pinned_items, 8);
    assert_int_equal(counter("fallback_numa_unbound"), 1);
}

TEST(a_growing_pool_can_be_used_while_it_grows)
{
    enum { ITEMS = 600, ITEM_BYTES = 10000 };
    use_chunks(64 * KIB, 0);
    model_pool *device = pool_new(ON_DEVICE, 8, 1, ITEM_BYTES);
    model_pool *host = scratch(sizeof *host);
    *host = (model_pool){.items = ITEMS, .plane_count = 1, .stripes = 1};
    host->planes[0] = (kvf_plane){.item_stride = ITEM_BYTES, .segment_bytes = ITEM_BYTES};
    host->buffers[0] = buffer_new(PAGEABLE, ITEMS * ITEM_BYTES);
    memset(host->buffers[0]->model, 0, ITEMS * ITEM_BYTES);
    kvf_pool_desc desc = {.size = sizeof desc,
                          .items = ITEMS,
                          .planes = host->planes,
                          .plane_count = 1,
                          .flags = KVF_POOL_GROW,
                          .initial_items = 10};
    assert_ok(kvf_pool_create(rig.context, &desc, &host->handle));
    assert_true(pool_info(host).pinned_items >= 10);
    host->buffers[0]->address = pool_info(host).planes[0].base;

    request store = whole_copy(host, device);
    store.count = 8;
    for (int round = 0; round < 40; round++) {
        store.dst_ids.values = random_ids(8, ITEMS);
        kvf_ticket_release(start(&store));
    }
    await(!pool_info(host).growing);
    assert_int_equal(pool_info(host).pinned_items, ITEMS);
    assert_int_not_equal(assert_copy(&store), KVF_ROUTE_CPU);
}

TEST(a_pool_that_cannot_grow_further_says_so_and_works)
{
    need_fake();
    use_chunks(MIB, 0);
    fake.fail_call("cuMemHostRegister", 3, 1, KVF_CU_OUT_OF_MEMORY);
    model_pool *host = pool_created(
        (kvf_pool_desc){.items = 64, .flags = KVF_POOL_GROW, .initial_items = 16}, 64 * KIB);
    await(!pool_info(host).growing);
    assert_int_equal(pool_info(host).pinned_items, 32);
    assert_int_equal(counter("fallback_pin_stopped"), 1);

    request load = whole_copy(pool_new(ON_DEVICE, 3, 1, 64 * KIB), host);
    load.src_ids = (id_list)IDS(0, 31, 7);
    assert_int_not_equal(assert_copy(&load), KVF_ROUTE_CPU);
    load.src_ids = (id_list)IDS(31, 32, 63);
    assert_int_equal(assert_copy(&load), KVF_ROUTE_CPU);
}

TEST(a_pool_can_be_closed_while_it_grows)
{
    use_chunks(64 * KIB, 0);
    kvf_pool pool = 0;
    kvf_pool_desc desc = {.size = sizeof desc,
                          .items = 256,
                          .planes = &(kvf_plane){.segment_bytes = MIB},
                          .plane_count = 1,
                          .flags = KVF_POOL_GROW};
    assert_ok(kvf_pool_create(rig.context, &desc, &pool));
    await(counter("pinned_bytes") > 0);
    assert_ok(kvf_pool_close(rig.context, pool));
    assert_int_equal(counter("pinned_bytes"), 0);
}

TEST(created_pools_copy_both_ways)
{
    model_pool *device = pool_created((kvf_pool_desc){.place = KVF_DEVICE, .items = 100}, 656);
    assert_int_equal(pool_info(device).device, 0);
    request load = whole_copy(device, pool_created((kvf_pool_desc){.items = 300}, 656));
    load.src_ids.values = random_ids(100, 300);
    assert_both_ways(load);
    assert_int_equal(counter("fallback_pageable"), 0);
}

/* The driver may refuse such memory, but touching its pages beforehand must not be a write. */
TEST(pinning_a_read_only_mapping_does_not_crash)
{
    kvf_plane plane = {
        .base = (uintptr_t)map_pages(8 * MIB), .item_stride = MIB, .segment_bytes = MIB};
    assert_int_equal(mprotect((void *)plane.base, 8 * MIB, PROT_READ), 0);
    kvf_pool_desc desc = {.size = sizeof desc,
                          .items = 8,
                          .planes = &plane,
                          .plane_count = 1,
                          .flags = KVF_POOL_PIN | KVF_POOL_READ_ONLY};
    kvf_status status = kvf_pool_wrap(rig.context, &desc, &(kvf_pool){0});
    if (status != KVF_OK) {
        assert_error(status, status, "cannot pin");
    }
    assert_int_equal(counter("pinned_bytes"), status == KVF_OK ? 8 * MIB : 0);
}

TEST(a_base_table_in_pinned_memory_is_read_where_the_device_maps_it)
{
    need_kernels();
    if (rig.is_fake) {
        fake.set("aliases", 1);
    }
    for (memory_kind kind = PINNED; kind <= ON_DEVICE; kind += ON_DEVICE - PINNED) {
        buffer *table = buffer_new(PAGEABLE, 4 * KIB);
        pin(table->address, table->bytes);
        model_pool *pool = pool_describe(kind, 8, 3, KIB);
        assert_ok(pool_try_open(pool, 0, table));
        assert_in_range(pool_info(pool).planes[0].base_entry - table->address, 0, 16);
        assert_both_ways(whole_copy(pool_new(ON_DEVICE, 8, 3, KIB), pool));
    }
}

static _Atomic bool copying;

static void *keep_copying(void *copy)
{
    kvf_status status = KVF_OK;
    while (copying && status == KVF_OK) {
        kvf_ticket *ticket = NULL;
        status = submit(copy, &ticket);
        status = status == KVF_OK ? kvf_ticket_wait(ticket, PATIENCE) : status;
        kvf_ticket_release(ticket);
    }
    return (void *)(uintptr_t)status;
}

static void close_context(void *context)
{
    kvf_context_close(context);
}

/* The pool that closes is first of the same context, and then of another. */
TEST(copies_never_meet_the_moment_at_which_their_pool_is_pinned_anew)
{
    kvf_context *contexts[] = {rig.context, NULL};
    assert_ok(kvf_context_create(NULL, &contexts[1]));
    defer_early(close_context, contexts[1]);
    model_pool *device = pool_new(ON_DEVICE, 8, 1, 4 * KIB);
    model_pool *part = flat_pool(MIB, 4 * KIB);
    part->items = 128;
    kvf_plane plane = part->planes[0];
    plane.base = part->buffers[0]->address;
    kvf_pool_desc whole = {.size = sizeof whole,
                           .items = 256,
                           .planes = &plane,
                           .plane_count = 1,
                           .flags = KVF_POOL_PIN};
    for (int round = 0; round < 60; round++) {
        kvf_pool first = 0;
        assert_ok(kvf_pool_wrap(contexts[round % 2], &whole, &first));
        pool_open(part, KVF_POOL_PIN);
        request load = whole_copy(device, part);
        load.src_ids.values = random_ids(8, 128);
        assert_copy(&load);
        copying = true;
        uint64_t copies = counter("copies");
        pthread_t thread = spawn(keep_copying, &load);
        await(counter("copies") > copies);
        kvf_status closed = kvf_pool_close(contexts[round % 2], first);
        copying = false;
        void *status = NULL;
        pthread_join(thread, &status);
        assert_ok(closed);
        assert_ok((kvf_status)(uintptr_t)status);
        assert_int_equal(counter("pinned_bytes"), MIB / 2);
        pool_refill(part);
        assert_copy(&load);
        assert_ok(kvf_pool_close(rig.context, part->handle));
    }
    assert_int_equal(counter("fallback_pageable"), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(no_invalid_argument_where_a_block_spans_two_registrations),
        CASE(a_run_that_registrations_cut_up_on_the_null_stream_is_no_fallback),
        CASE(write_back_does_not_fault_where_device_aliases_differ_from_host_addresses),
        CASE(a_failed_registration_is_reported_now_and_undone),
        CASE(what_the_caller_pinned_is_never_unpinned),
        CASE(a_range_pinned_by_two_pools_stays_pinned_until_the_last_closes),
        CASE(planes_that_share_pages_can_be_pinned),
        CASE(a_pool_that_shares_a_page_with_the_callers_registration_works),
        CASE(a_pool_may_lie_in_hundreds_of_registrations),
        CASE(memory_that_is_pinned_later_leaves_the_slow_route),
        CASE(a_pool_of_65_mib_does_not_take_128),
        CASE(start_up_does_not_fault_pages_in_under_the_drivers_lock),
        CASE(speed_does_not_depend_on_the_socket_that_allocates),
        CASE(a_growing_pool_can_be_used_while_it_grows),
        CASE(a_pool_that_cannot_grow_further_says_so_and_works),
        CASE(a_pool_can_be_closed_while_it_grows),
        CASE(created_pools_copy_both_ways),
        CASE(pinning_a_read_only_mapping_does_not_crash),
        CASE(a_pool_in_part_of_anothers_registration_keeps_only_its_part_or_says_that_it_lost_it),
        CASE(a_base_table_in_pinned_memory_is_read_where_the_device_maps_it),
        CASE(copies_never_meet_the_moment_at_which_their_pool_is_pinned_anew),
    };
    return run_suite("pinning", ANY_DRIVER, tests, COUNT_OF(tests));
}
