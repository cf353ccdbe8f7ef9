/* Queues, rings, room for lists and descriptors are bounded. A copy that finds none left waits or
 * takes another route, and is still exact. */
#include "support/gate.h"
#include "support/ways.h"

#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

TEST(a_full_context_waits_for_room)
{
    enum { COPIES = KVF_MAX_IN_FLIGHT + 200 };
    if (rig.is_fake) {
        fake.set("queue_depth", 10 * COPIES);
    }
    request copy = whole_copy(pool_new(ON_DEVICE, COPIES, 1, 8), pool_new(PINNED, COPIES, 1, 8));
    copy.count = 1;
    copy.options.route = KVF_ROUTE_DMA;
    stall_stream(rig.stream, 200);
    for (int64_t id = 0; id < COPIES; id++) {
        copy.dst_ids.values = copy.src_ids.values = &id;
        kvf_ticket_release(start(&copy));
    }
    assert_in_range(counter("in_flight"), 0, KVF_MAX_IN_FLIGHT);
    assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
    assert_pool(copy.dst);
}

TEST(more_streams_than_rings_share_them)
{
    enum { STREAMS = 10 };
    void *streams[STREAMS];
    request copies[STREAMS];
    for (int i = 0; i < STREAMS; i++) {
        streams[i] = new_stream(KVF_CU_STREAM_NON_BLOCKING);
    }
    EACH_WAY(path)
    {
        if (path->route == KVF_ROUTE_DMA || path->route == KVF_ROUTE_KERNEL) {
            continue;
        }
        for (int i = 0; i < STREAMS; i++) {
            copies[i] = copy_along(path, 12, 8 * KIB);
            copies[i].options.stream = streams[i];
        }
        for (int i = 0; i < STREAMS; i++) {
            stall_stream(streams[i], 20 - i);
            kvf_ticket_release(start(&copies[i]));
        }
        assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
        for (int i = 0; i < STREAMS; i++) {
            assert_pool(copies[i].dst);
        }
    }
}

/* Large enough that the planner would stage it. */
static request long_scattered_load(void)
{
    enum { ITEMS = 512 };
    request copy =
        whole_copy(pool_new(ON_DEVICE, ITEMS, 1, 32 * KIB), pool_new(PINNED, ITEMS, 1, 32 * KIB));
    copy.dst_ids.values = random_ids(ITEMS, ITEMS);
    return copy;
}

TEST(a_copy_does_without_a_ring_where_stalled_streams_hold_them_all)
{
    need_kernels();
    request copy = long_scattered_load();
    assert_int_equal(assert_copy(&copy), KVF_ROUTE_STAGED);
    request holders[8];
    gate *gates[COUNT_OF(holders)];
    for (size_t i = 0; i < COUNT_OF(holders); i++) {
        holders[i] = copy_along(&(way){ON_DEVICE, PINNED, KVF_ROUTE_STAGED}, 4, KIB);
        holders[i].options.stream = new_stream(KVF_CU_STREAM_NON_BLOCKING);
    }
    for (size_t i = 0; i < COUNT_OF(holders); i++) {
        gates[i] = gate_close(holders[i].options.stream);
        kvf_ticket_release(start(&holders[i]));
    }
    uint64_t fallbacks = counter("fallback_staging_busy");
    pool_refill(copy.src);
    assert_int_equal(assert_copy(&copy), KVF_ROUTE_KERNEL);
    assert_int_equal(counter("fallback_staging_busy"), fallbacks + 1);
    for (size_t i = 0; i < COUNT_OF(holders); i++) {
        gate_open(gates[i]);
    }
    assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
    for (size_t i = 0; i < COUNT_OF(holders); i++) {
        assert_pool(holders[i].dst);
    }
}

TEST(a_copy_does_without_a_ring_where_the_device_is_full)
{
    need_fake();
    need_kernels();
    request copy = long_scattered_load();
    copy.options.route = KVF_ROUTE_KERNEL;
    assert_finishes(start(&copy));
    fake.fail_call("cuMemAlloc", 1, INT32_MAX, KVF_CU_OUT_OF_MEMORY);
    copy.options.route = KVF_ROUTE_STAGED;
    assert_refused(&copy, KVF_ERROR_NO_MEMORY, "OUT_OF_MEMORY");
    copy.options.route = KVF_ROUTE_AUTO;
    pool_refill(copy.src);
    assert_int_equal(assert_copy(&copy), KVF_ROUTE_KERNEL);
    assert_int_equal(counter("fallback_staging_busy"), 1);
}

TEST(id_lists_wait_for_room_and_may_be_larger_than_all_of_it)
{
    enum { ITEMS = 40000 };
    need_kernels();
    request copy = copy_along(&(way){ON_DEVICE, PINNED, KVF_ROUTE_KERNEL}, ITEMS, 4);
    const int64_t *ids = copy.dst_ids.values;
    copy.count = ITEMS / 40;
    stall_stream(rig.stream, 100);
    for (uint64_t first = 0; first < ITEMS; first += copy.count) {
        copy.dst_ids.values = copy.src_ids.values = ids + first;
        kvf_ticket_release(start(&copy));
    }
    assert_in_range(counter("host_staging_bytes"), 1, MIB / 8);
    assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
    assert_pool(copy.dst);

    copy.count = ITEMS;
    copy.dst_ids.values = ids;
    copy.src_ids.values = NULL;
    assert_copy(&copy);
}

typedef struct cost {
    int64_t nanoseconds, bytes;
} cost;

static int64_t thread_nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 * MILLISECOND + now.tv_nsec;
}

static int64_t bytes_held(void)
{
    return heap_bytes() +
           (int64_t)(counter("host_staging_bytes") + counter("device_staging_bytes"));
}

/* What the first copy holds while it waits for its stream, and the least CPU time of a submit. */
static cost cost_of(const way *path, uint64_t items)
{
    use_context(small_staging());
    set_device_up();
    request copy = copy_along(path, items, 4);
    cost least = {INT64_MAX, 0};
    for (int i = 0; i < 3; i++) {
        kvf_ticket *ticket = NULL;
        gate *closed = gate_close(rig.stream);
        cost before = {.bytes = bytes_held(), .nanoseconds = thread_nanoseconds()};
        assert_ok(submit(&copy, &ticket));
        int64_t spent = thread_nanoseconds() - before.nanoseconds;
        least.nanoseconds = spent < least.nanoseconds ? spent : least.nanoseconds;
        least.bytes = i == 0 ? bytes_held() - before.bytes : least.bytes;
        gate_open(closed);
        assert_finishes(ticket);
    }
    return least;
}

/* Lists grow in powers of two, and long ones leave the cache. A square would cost 100 times. */
TEST(ten_times_the_ids_cost_about_ten_times_the_time_and_memory)
{
    enum { ITEMS = 8192 };
    static const way ways[] = {{ON_DEVICE, PINNED, KVF_ROUTE_KERNEL},
                               {PINNED, ON_DEVICE, KVF_ROUTE_STAGED},
                               {PINNED, PINNED, KVF_ROUTE_CPU},
                               {ON_DEVICE, IN_FILE, KVF_ROUTE_FILE}};
    need_fake();
    need_kernels();
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        describe_case("route %s", kvf_route_name(ways[i].route));
        cost usual = cost_of(&ways[i], ITEMS);
        cost tenfold = cost_of(&ways[i], 10 * ITEMS);
        assert_in_range(tenfold.bytes, usual.bytes, 20 * usual.bytes);
        assert_in_range(tenfold.nanoseconds, 0, 50 * usual.nanoseconds);
    }
}

static void limit_descriptors(void *most)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = most != NULL ? (uintptr_t)most : limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static kvf_status write_byte(const buffer *file, const buffer *memory, uint64_t offset)
{
    uint64_t address = memory->address + offset;
    kvf_copy_options options = {.size = sizeof options, .stream = rig.stream};
    return kvf_copy_spans(rig.context,
                          &(kvf_spans){sizeof(kvf_spans), KVF_FILE, &offset, &file->fd},
                          &(kvf_spans){sizeof(kvf_spans), KVF_HOST, &address, NULL}, &(uint64_t){1},
                          1, &options, NULL);
}

TEST(spans_wait_for_the_descriptors_of_earlier_copies)
{
    buffer *file = buffer_new(IN_FILE, 100);
    buffer *memory = buffer_new(PAGEABLE, 100);
    set_device_up();
    int lowest_free = dup(file->fd);
    close(lowest_free);
    defer_early(limit_descriptors, NULL);
    limit_descriptors((void *)(intptr_t)lowest_free);
    assert_error(write_byte(file, memory, 0), KVF_ERROR_NO_MEMORY, "descriptor");

    limit_descriptors((void *)(intptr_t)(lowest_free + 10));
    stall_stream(rig.stream, 50);
    for (uint64_t offset = 0; offset < 100; offset++) {
        assert_ok(write_byte(file, memory, offset));
    }
    assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
    memcpy(file->model, memory->model, 100);
    assert_buffer(file);
}

TEST(a_copy_may_name_1024_descriptors_and_no_more)
{
    enum { SPANS = KVF_MAX_FILES + 1 };
    static uint64_t offsets[SPANS], addresses[SPANS], bytes[SPANS];
    static int32_t fds[SPANS];
    limit_descriptors(NULL);
    buffer *file = buffer_new(IN_FILE, SPANS);
    buffer *memory = buffer_new(PAGEABLE, SPANS);
    for (uint64_t i = 0; i < SPANS; i++) {
        offsets[i] = i;
        addresses[i] = memory->address + i;
        bytes[i] = 1;
        fds[i] = open_for_test(file->path, O_RDONLY);
    }
    kvf_spans dst = {sizeof dst, KVF_HOST, addresses, NULL};
    kvf_spans src = {sizeof src, KVF_FILE, offsets, fds};
    assert_error(kvf_copy_spans(rig.context, &dst, &src, bytes, SPANS, NULL, NULL),
                 KVF_ERROR_INVALID, "1024");
    assert_ok(kvf_copy_spans(rig.context, &dst, &src, bytes, SPANS - 1, NULL, NULL));
    assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
    memcpy(memory->model, file->model, SPANS - 1);
    assert_buffer(memory);
}

/* Nobody asks about the copies that have ended, so only the library can find that out. */
TEST(a_stream_does_not_share_the_ring_of_a_stalled_one_while_another_is_idle)
{
    enum { STREAMS = 9 };
    request copies[STREAMS];
    need_fake();
    fake.set("latency_us", 500); /* so that each stream ends after its workers */
    for (int i = 0; i < STREAMS; i++) {
        copies[i] = copy_along(&(way){ON_DEVICE, PAGEABLE, KVF_ROUTE_CPU}, 2, KIB);
        copies[i].options.stream = new_stream(KVF_CU_STREAM_NON_BLOCKING);
    }
    gate *closed = gate_close(copies[0].options.stream);
    kvf_ticket_release(start(&copies[0]));
    for (int i = 1; i < STREAMS; i++) {
        kvf_ticket_release(start(&copies[i]));
        assert_cuda(cuda.cuStreamSynchronize(copies[i].options.stream));
    }
    gate_open(closed);
    assert_int_equal(counter("fallback_staging_busy"), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_full_context_waits_for_room),
        CASE(more_streams_than_rings_share_them),
        CASE(a_copy_does_without_a_ring_where_stalled_streams_hold_them_all),
        CASE(a_copy_does_without_a_ring_where_the_device_is_full),
        CASE(id_lists_wait_for_room_and_may_be_larger_than_all_of_it),
        CASE(ten_times_the_ids_cost_about_ten_times_the_time_and_memory),
        CASE(spans_wait_for_the_descriptors_of_earlier_copies),
        CASE(a_copy_may_name_1024_descriptors_and_no_more),
        CASE(a_stream_does_not_share_the_ring_of_a_stalled_one_while_another_is_idle),
    };
    return run_suite("limits", ANY_DRIVER, tests, COUNT_OF(tests));
}
