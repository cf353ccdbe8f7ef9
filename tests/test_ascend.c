/* What is particular to the Ascend back end, against the fake CANN runtime. */
#include "accel/ascend/relay.h"
#include "support/ascend.h"
#include "support/gate.h"
#include "support/ways.h"

#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

static const char *kernel_release;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
int __real_uname(struct utsname *system);
int __wrap_uname(struct utsname *system);
int __wrap_uname(struct utsname *system)
{
    int result = __real_uname(system);
    snprintf(system->release, sizeof system->release, "%s",
             kernel_release != NULL ? kernel_release : "6.1.0");
    return result;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static bool is_old(void)
{
    return acl.aclrtMemcpyBatchAsync == NULL;
}

static request scattered_load(uint64_t items)
{
    return copy_along(&(way){ON_DEVICE, PINNED, KVF_ROUTE_AUTO}, items, 256);
}

TEST(it_is_found_and_described_without_touching_a_device)
{
    assert_ok(destroy_context());
    assert_ok(kvf_context_create(NULL, &rig.context));
    kvf_context_info info = context_info();
    assert_int_equal(info.accelerator, KVF_ACCELERATOR_ASCEND);
    assert_int_equal(info.device_count, 2);
    assert_non_null(info.no_kernels);
    assert_int_equal(info.no_batch != NULL, is_old());
    kvf_device_info device = {.size = sizeof device};
    assert_ok(kvf_device_query(rig.context, 1, &device));
    assert_non_null(strstr(device.name, "Ascend"));
    assert_int_equal(fake.get("devices_touched"), 0);
}

TEST(a_runtime_that_cannot_be_used_says_why)
{
    kvf_context *context = NULL;
    kvf_context_desc desc = {.size = sizeof desc, .accelerator = KVF_ACCELERATOR_ASCEND};
    fake.fail_call("aclInit", 1, 1, ACL_INTERNAL_ERROR);
    assert_error(kvf_context_create(&desc, &context), KVF_ERROR_UNAVAILABLE, "507000");
    fake.set("devices", 0);
    assert_error(kvf_context_create(&desc, &context), KVF_ERROR_UNAVAILABLE, "no device");
    fake.set("devices", 2);
}

TEST(scattered_pieces_go_in_batches_or_else_in_a_loop)
{
    request copy = scattered_load(5000);
    assert_int_equal(assert_copy(&copy), KVF_ROUTE_DMA);
    assert_int_equal(fake.calls("aclrtMemcpyBatchAsync") > 0, !is_old());
    assert_int_equal(counter("fallback_no_batch") > 0, is_old());

    int64_t batches = fake.calls("aclrtMemcpyBatchAsync");
    request within = copy_along(&(way){ON_DEVICE, ON_DEVICE, KVF_ROUTE_AUTO}, 100, 256);
    assert_copy(&within);
    assert_int_equal(fake.calls("aclrtMemcpyBatchAsync"), batches);
}

TEST(a_chip_that_refuses_the_batch_call_is_asked_once)
{
    request copy = scattered_load(1000);
    fake.fail_call("aclrtMemcpyBatchAsync", 1, INT32_MAX, KVF_ACL_FEATURE_NOT_SUPPORT);
    assert_copy(&copy);
    assert_int_equal(fake.calls("aclrtMemcpyBatchAsync"), !is_old());
    assert_true(counter("fallback_no_batch") > 0);
}

TEST(a_batch_that_fails_half_way_ends_after_its_earlier_entries)
{
    if (is_old()) {
        skip();
    }
    request copy = scattered_load(40);
    gate *closed = gate_close(rig.stream);
    fake.fail_call("batch entry", 20, 1, ACL_INTERNAL_ERROR);
    kvf_ticket *ticket = NULL;
    assert_ok(submit(&copy, &ticket));
    assert_status(kvf_ticket_wait(keep(ticket), 5 * MILLISECOND), KVF_PENDING);
    gate_open(closed);
    assert_error(kvf_ticket_wait(ticket, PATIENCE), KVF_ERROR_DRIVER, "aclrtMemcpyBatchAsync");
    assert_rest_arrived(&copy, ticket);
}

TEST(what_needs_a_kernel_is_refused)
{
    request copy = scattered_load(4);
    copy.dst_ids.kind = ON_DEVICE;
    assert_refused(&copy, KVF_ERROR_UNAVAILABLE, "no kernels for Ascend");
}

TEST(aligned_copies_work_where_the_runtime_asks_for_64_bytes)
{
    int64_t version = fake.get("version");
    EACH_WAY(path)
    {
        request copy = copy_along(path, 40, 4 * KIB);
        int64_t waits = fake.calls("aclrtLaunchCallback");
        gate *closed = gate_close(rig.stream);
        fake.set("version", ACL_VERSION_8_0);
        kvf_ticket *ticket = start(&copy);
        fake.set("version", version);
        gate_open(closed);
        assert_finishes(ticket);
        assert_pool(copy.dst);
        assert_int_equal(fake.calls("aclrtLaunchCallback") > waits, path->route != KVF_ROUTE_DMA);
    }
}

TEST(created_pools_are_the_runtimes_memory_aligned_for_direct_io)
{
    kernel_release = "5.10.0-136.oe2203";
    int64_t registrations = fake.get("registrations");
    model_pool *host = pool_created((kvf_pool_desc){.items = 9, .flags = KVF_POOL_GROW}, 1000);
    model_pool *device = pool_created((kvf_pool_desc){.place = KVF_DEVICE, .items = 9}, 1000);
    assert_int_equal(pool_info(host).planes[0].base % KVF_ACL_PAGE_BYTES, 0);
    assert_int_equal(pool_info(host).pinned_items, 9);
    assert_int_equal(fake.get("registrations"), registrations);
    request copy = whole_copy(device, host);
    assert_int_equal(assert_copy(&copy), KVF_ROUTE_DMA);
    assert_ok(kvf_pool_close(rig.context, host->handle));
    assert_int_equal(counter("pinned_bytes"), 0);

    model_pool *borrowed = pool_describe(PAGEABLE, 9, 1, 1000);
    kvf_status status = pool_try_open(borrowed, KVF_POOL_PIN, NULL);
    kernel_release = NULL;
    assert_error(status, KVF_ERROR_UNAVAILABLE, "Linux 5.10");
}

TEST(borrowed_memory_is_pinned_in_whole_pages_and_cut_at_the_seams)
{
    kvf_context_desc desc = small_staging();
    desc.pin_chunk_bytes = 16 * KIB; /* less than a page on some machines */
    use_context(desc);
    int64_t registrations = fake.get("registrations");
    uint64_t item = (uint64_t)getpagesize() + 904;
    request copy =
        whole_copy(pool_new(ON_DEVICE, 20, 1, item), pool_describe(PAGEABLE, 20, 1, item));
    pool_open(copy.src, KVF_POOL_PIN);
    assert_true(fake.get("registrations") > registrations + 5);
    assert_int_equal(assert_copy(&copy), KVF_ROUTE_DMA);
    assert_ok(kvf_pool_close(rig.context, copy.src->handle));
    assert_int_equal(fake.get("registrations"), registrations);
}

TEST(what_the_caller_registered_works_and_stays_registered)
{
    request copy =
        whole_copy(pool_new(ON_DEVICE, 20, 1, 5000), pool_describe(PAGEABLE, 20, 1, 5000));
    pin(copy.src->buffers[0]->address, copy.src->buffers[0]->bytes);
    int64_t registrations = fake.get("registrations");
    pool_open(copy.src, KVF_POOL_PIN);
    assert_int_equal(assert_copy(&copy), is_old() ? KVF_ROUTE_DMA : KVF_ROUTE_CPU);
    assert_ok(kvf_pool_close(rig.context, copy.src->handle));
    assert_int_equal(fake.get("registrations"), registrations);
}

static kvf_status create_on(int device, kvf_pool *pool)
{
    kvf_pool_desc desc = {.size = sizeof desc,
                          .place = KVF_DEVICE,
                          .device = device,
                          .items = 4,
                          .planes = &(kvf_plane){.segment_bytes = KIB},
                          .plane_count = 1};
    return kvf_pool_create(rig.context, &desc, pool);
}

TEST(another_device_is_used_and_the_callers_stays_current)
{
    model_pool *host = pool_new(PAGEABLE, 4, 1, KIB);
    model_pool far = *host;
    assert_ok(create_on(1, &far.handle));
    request out = whole_copy(&far, host);
    out.options.stream = rig.stream;
    assert_error(submit(&out, NULL), KVF_ERROR_INVALID, "stream");

    request back = whole_copy(pool_new(PAGEABLE, 4, 1, KIB), &far);
    out.options.stream = back.options.stream = NULL;
    assert_ok(submit(&out, NULL));
    assert_finishes(start(&back));
    assert_pool(back.dst);
    int32_t device = -1;
    assert_cuda(acl.aclrtGetDevice(&device));
    assert_int_equal(device, 0);
    assert_int_equal(fake.get("devices_touched"), 1 << 1);
}

TEST(more_streams_than_relays_are_parked_at_once)
{
    enum { STREAMS = KVF_MAX_RELAYS + 5 };
    request copies[STREAMS];
    gate *gates[STREAMS];
    for (int i = 0; i < STREAMS; i++) {
        copies[i] = whole_copy(pool_new(PAGEABLE, 2, 1, KIB), pool_new(PAGEABLE, 2, 1, KIB));
        copies[i].options.stream = new_stream(0);
        gates[i] = gate_close(copies[i].options.stream);
        kvf_ticket_release(start(&copies[i]));
    }
    assert_int_equal(fake.calls("aclrtSubscribeReport"), KVF_MAX_RELAYS);
    for (int i = STREAMS; i-- > 0;) {
        gate_open(gates[i]);
    }
    for (int i = 0; i < STREAMS; i++) {
        assert_cuda(cuda.cuStreamSynchronize(copies[i].options.stream));
        assert_pool(copies[i].dst);
    }
}

static void close_table(void *accel)
{
    ((kvf_accel *)accel)->ops->close(accel);
}

/* No copy of a size for a test has 65,536 chunks, so this calls the table. */
TEST(a_stream_stores_any_number)
{
    static const uint32_t numbers[] = {1, 65535, 65536, 0x1ffff, 0x20000, 0xfedcba98};
    kvf_accel *accel = NULL;
    const char *no_kernels = NULL;
    assert_ok(kvf_ascend_open(&accel));
    defer(close_table, accel);
    assert_ok(accel->ops->attach(accel, 0, &no_kernels));
    buffer *memory = buffer_new(PINNED, sizeof(uint32_t));
    kvf_flag flag = {.word = kvf_pointer(memory->address)};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        assert_ok(accel->ops->write_value(accel, flag, numbers[i], rig.stream));
        assert_cuda(cuda.cuStreamSynchronize(rig.stream));
        assert_int_equal(*flag.word, numbers[i]);
    }
}

TEST(the_fake_refuses_what_the_runtime_forbids)
{
    void *device = kvf_pointer(device_memory(KIB));
    char *host = kvf_pointer(buffer_new(PINNED, KIB)->address);
    void *event = NULL;
    assert_cuda(acl.aclrtCreateEventExWithFlag(&event, 0));
    const int errors[] = {
        acl.aclrtMemcpyAsync(device, 8, host, 16, KVF_ACL_HOST_TO_DEVICE, rig.stream),
        acl.aclrtMemcpyAsync(device, 8, host, 8, KVF_ACL_DEVICE_TO_HOST, rig.stream),
        acl.aclrtMemcpyAsync(device, 2 * KIB, host, 2 * KIB, KVF_ACL_HOST_TO_DEVICE, rig.stream),
        acl.aclrtHostRegister((char *)map_pages(8 * KIB) + 64, KIB, 0, &(void *){NULL}),
        acl.aclrtStreamWaitEvent(rig.stream, event),
        acl.aclrtLaunchCallback(close_table, NULL, KVF_ACL_CALLBACK_BLOCK, rig.stream),
        acl.aclrtFree(NULL)};
    assert_cuda(acl.aclrtDestroyEvent(event));
    for (size_t i = 0; i < COUNT_OF(errors); i++) {
        assert_int_not_equal(errors[i], 0);
    }
    assert_int_equal(fake.get("violations"), COUNT_OF(errors));
    fake.set("violations", 0);
}

/* The rig checks that the memory of the other device has been given back. */
TEST(any_change_of_context_may_be_refused_while_another_device_is_given_back)
{
    for (int64_t nth = 1, delivered = true; delivered; nth++) {
        describe_case("change %lld", (long long)nth);
        use_context(small_staging());
        assert_ok(create_on(1, &(kvf_pool){0}));
        int64_t injected = fake.get("injected");
        fake.fail_call("aclrtSetCurrentContext", nth, 1, KVF_ACL_BAD_ALLOC);
        assert_ok(destroy_context());
        fake.fail_call("aclrtSetCurrentContext", 1, 0, 0);
        delivered = fake.get("injected") != injected;
        assert_true(delivered || nth > 2);
        int32_t device = -1;
        assert_cuda(acl.aclrtGetDevice(&device));
        assert_int_equal(device, 0);
    }
}

TEST(each_way_to_say_that_the_device_is_full_means_no_memory)
{
    static const int errors[] = {200000, 207001, 207018};
    for (size_t i = 0; i < COUNT_OF(errors); i++) {
        fake.fail_call("aclrtMalloc", 1, 1, errors[i]);
        assert_error(create_on(0, &(kvf_pool){0}), KVF_ERROR_NO_MEMORY, "aclrtMalloc");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(it_is_found_and_described_without_touching_a_device),
        CASE(a_runtime_that_cannot_be_used_says_why),
        CASE(scattered_pieces_go_in_batches_or_else_in_a_loop),
        CASE(a_chip_that_refuses_the_batch_call_is_asked_once),
        CASE(a_batch_that_fails_half_way_ends_after_its_earlier_entries),
        CASE(what_needs_a_kernel_is_refused),
        CASE(aligned_copies_work_where_the_runtime_asks_for_64_bytes),
        CASE(created_pools_are_the_runtimes_memory_aligned_for_direct_io),
        CASE(borrowed_memory_is_pinned_in_whole_pages_and_cut_at_the_seams),
        CASE(what_the_caller_registered_works_and_stays_registered),
        CASE(another_device_is_used_and_the_callers_stays_current),
        CASE(more_streams_than_relays_are_parked_at_once),
        CASE(a_stream_stores_any_number),
        CASE(the_fake_refuses_what_the_runtime_forbids),
        CASE(any_change_of_context_may_be_refused_while_another_device_is_given_back),
        CASE(each_way_to_say_that_the_device_is_full_means_no_memory),
    };
    return run_suite("ascend", FAKE_DRIVER, tests, COUNT_OF(tests));
}
