/* Drivers that are old, refuse a call or lose their device. Only the fake can play them. */
#include "support/ascend.h"
#include "support/gate.h"
#include "support/ways.h"

#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    UNKNOWN_ERROR = 999,
    ILLEGAL_ADDRESS = 700,
    NO_BINARY_FOR_GPU = 209,
    AI_CORE_FAULT = 507015
};

static request scattered_load(uint64_t count, uint64_t bytes)
{
    request copy =
        whole_copy(pool_new(ON_DEVICE, 2 * count, 1, bytes), pool_new(PINNED, count, 1, bytes));
    int64_t *ids = scratch(count * sizeof *ids);
    for (uint64_t i = 0; i < count; i++) {
        ids[i] = (int64_t)(2 * i);
    }
    copy.count = count;
    copy.dst_ids.values = ids;
    copy.options.route = KVF_ROUTE_DMA;
    return copy;
}

TEST(one_binary_does_not_segfault_on_cuda_13_or_fail_to_load_before_12_8)
{
    static const int versions[] = {12000, 12040, 12080, 12090, 13000, 13020};
    for (size_t i = 0; i < COUNT_OF(versions); i++) {
        describe_case("driver %d", versions[i]);
        bool batches = versions[i] >= 12080;
        fake.set("version", versions[i]);
        use_context(small_staging());
        assert_int_equal(context_info().driver_version, versions[i]);
        assert_int_equal(context_info().no_batch == NULL, batches);
        int64_t calls = fake.calls("cuMemcpyBatchAsync");
        request two = scattered_load(2, 4 * KIB);
        request many = scattered_load(64, 4 * KIB);
        assert_copy(&two);
        assert_copy(&many);
        assert_int_equal(fake.calls("cuMemcpyBatchAsync") > calls, batches);
        assert_int_equal(counter("fallback_no_batch") > 0, !batches);
    }
}

static void assert_no_accelerator(const char *cause)
{
    kvf_context_desc desc = {.size = sizeof desc, .accelerator = KVF_ACCELERATOR_CUDA};
    assert_ok(destroy_context());
    assert_error(kvf_context_create(&desc, &rig.context), KVF_ERROR_UNAVAILABLE, cause);
    assert_ok(kvf_context_create(NULL, &rig.context));
    assert_int_equal(context_info().accelerator, KVF_ACCELERATOR_NONE);
    assert_non_null(strstr(context_info().no_accelerator, cause));
    request copy = whole_copy(pool_new(PAGEABLE, 2, 1, 4 * KIB), pool_new(PAGEABLE, 2, 1, 4 * KIB));
    assert_copy(&copy);
    fake.reset();
}

TEST(a_driver_that_cannot_be_used_leaves_the_host_working)
{
    fake.set("version", 11040);
    assert_no_accelerator("12.0");
    fake.set("devices", 0);
    assert_no_accelerator("NO_DEVICE");
    fake.fail_call("cuInit", 1, 2, UNKNOWN_ERROR);
    assert_no_accelerator("999");
}

TEST(copies_that_touch_no_device_make_no_device_busy)
{
    request copy = whole_copy(pool_new(IN_FILE, 8, 1, KIB), pool_new(PAGEABLE, 8, 1, KIB));
    assert_copy(&copy);
    copy.dst = pool_new(PAGEABLE, 8, 1, KIB);
    assert_copy(&copy);
    assert_int_equal(fake.get("devices_touched"), 0);
}

TEST(big_batches_are_split_and_a_switch_turns_the_batch_call_off)
{
    request copy = scattered_load(20000, 64);
    assert_copy(&copy);
    assert_in_range(fake.get("largest_batch"), 2, 8192);

    use_context((kvf_context_desc){.flags = KVF_CONTEXT_NO_BATCH});
    int64_t calls = fake.calls("cuMemcpyBatchAsync");
    copy = scattered_load(4097, 64);
    assert_copy(&copy);
    assert_int_equal(fake.calls("cuMemcpyBatchAsync"), calls);
}

TEST(a_batch_call_that_is_not_supported_falls_back_to_single_copies)
{
    fake.fail_call("cuMemcpyBatchAsync", 1, 1000, KVF_CU_NOT_SUPPORTED);
    request copy = scattered_load(64, KIB);
    assert_copy(&copy);
    assert_true(counter("fallback_no_batch") > 0);
}

TEST(kernels_that_do_not_load_leave_the_other_routes)
{
    need_kernels();
    fake.fail_call("cuModuleLoadData", 1, 1, NO_BINARY_FOR_GPU);
    request copy = scattered_load(64, 100);
    assert_non_null(context_info().no_kernels);
    copy.options.route = KVF_ROUTE_KERNEL;
    assert_refused(&copy, KVF_ERROR_UNAVAILABLE, "NO_BINARY_FOR_GPU");
    copy.options.route = KVF_ROUTE_AUTO;
    assert_copy(&copy);
    assert_int_equal(counter("fallback_no_kernel"), 1);
    EACH_WAY(path)
    {
        copy = copy_along(path, 40, 4 * KIB);
        copy.options.route = KVF_ROUTE_AUTO;
        assert_copy(&copy);
    }
}

TEST(every_kernel_obeys_the_block_cap)
{
    need_kernels();
    for (uint32_t own_cap = 0; own_cap <= 3; own_cap += 3) {
        use_context((kvf_context_desc){.max_blocks = 2, .host_staging_bytes = 16 * MIB});
        EACH_WAY(path)
        {
            request copy = copy_along(path, 1000, 512);
            copy.options.max_blocks = own_cap;
            assert_copy(&copy);
        }
        assert_int_equal(fake.get("largest_grid"), own_cap != 0 ? own_cap : 2);
    }
}

TEST(what_a_context_favors_decides_how_much_of_the_device_a_store_takes)
{
    static const kvf_favor favors[] = {KVF_FAVOR_MODEL, KVF_FAVOR_BALANCE, KVF_FAVOR_COPY};
    need_kernels();
    for (size_t i = 0; i < COUNT_OF(favors); i++) {
        use_context((kvf_context_desc){.favor = favors[i]});
        request copy = copy_along(&(way){PINNED, ON_DEVICE, KVF_ROUTE_KERNEL}, 1000, 512);
        assert_copy(&copy);
        assert_int_equal(fake.get("largest_grid"), 2u << i);
    }
}

TEST(the_child_of_a_fork_leaves_the_parents_driver_alone)
{
    pid_t child = fork();
    if (child == 0) {
        kvf_context *context = NULL;
        kvf_context_desc desc = {.size = sizeof desc, .accelerator = KVF_ACCELERATOR_CUDA};
        bool refused = kvf_context_create(&desc, &context) == KVF_ERROR_UNAVAILABLE;
        _exit(refused && strstr(kvf_last_error(), "before a fork") != NULL ? 7 : 1);
    }
    int outcome = 0;
    assert_int_equal(waitpid(child, &outcome, 0), child);
    assert_true(WIFEXITED(outcome));
    assert_int_equal(WEXITSTATUS(outcome), 7);
}

TEST(kernels_are_launched_as_graphs_unless_there_is_no_memory_for_one)
{
    need_kernels();
    EACH_WAY(path)
    {
        request copy = copy_along(path, 100, 512);
        assert_copy(&copy);
    }
    assert_true(fake.calls("cuGraphLaunch") > fake.calls("cuGraphCreate"));
    assert_int_equal(fake.calls("cuLaunchKernel"), 0);

    use_context((kvf_context_desc){0});
    fake.fail_call("cuGraphInstantiateWithFlags", 1, 1, KVF_CU_OUT_OF_MEMORY);
    request copy = copy_along(&(way){PINNED, ON_DEVICE, KVF_ROUTE_KERNEL}, 100, 512);
    assert_copy(&copy);
    assert_copy(&copy);
    assert_int_equal(fake.calls("cuLaunchKernel"), 1);
}

/* More waiting streams, or longer parameters, slow a real GPU's load. */
TEST(a_staged_load_adds_two_streams_and_takes_the_smallest_entry_point)
{
    need_kernels();
    request copy = whole_copy(pool_new(ON_DEVICE, 4, 64, 512), pool_new(PINNED, 4, 64, 512));
    copy.options.route = KVF_ROUTE_DMA;
    assert_copy(&copy);
    int64_t streams = fake.get("streams");
    copy.options.route = KVF_ROUTE_STAGED;
    assert_copy(&copy);
    assert_int_equal(fake.get("streams") - streams, 2);
    assert_int_equal(fake.get("largest_entry_point"), 80);
}

TEST(the_no_kernel_mode_holds_on_every_way)
{
    EACH_WAY(path)
    {
        request copy = copy_along(path, 100, 512);
        copy.options = (kvf_copy_options){.stream = rig.stream, .flags = KVF_COPY_NO_KERNELS};
        assert_copy(&copy);
        assert_int_equal(fake.get("largest_grid"), 0);
    }
}

TEST(one_failed_copy_does_not_take_the_engine_down)
{
    request copies[3];
    kvf_ticket *tickets[3];
    for (int i = 0; i < 3; i++) {
        copies[i] = scattered_load(16, 4 * KIB);
    }
    gate *closed = gate_close(rig.stream);
    fake.fail_call("cuMemcpyBatchAsync", 2, 1, KVF_CU_INVALID_VALUE);
    for (int i = 0; i < 3; i++) {
        assert_ok(submit(&copies[i], &tickets[i]));
        keep(tickets[i]);
    }
    assert_ok(kvf_ticket_submit_status(tickets[0]));
    assert_status(kvf_ticket_submit_status(tickets[1]), KVF_ERROR_DRIVER);
    gate_open(closed);
    assert_ok(kvf_ticket_wait(tickets[0], PATIENCE));
    assert_error(kvf_ticket_wait(tickets[1], PATIENCE), KVF_ERROR_DRIVER, "INVALID_VALUE");
    assert_int_equal(ticket_info(tickets[1]).failed_count, 16);
    assert_ok(kvf_ticket_wait(tickets[2], PATIENCE));
    for (int i = 0; i < 3; i++) {
        assert_rest_arrived(&copies[i], tickets[i]);
    }
}

/* Returns whether the fault was delivered. Whatever is reported must be true, and final. */
static bool copy_with_fault(request *copy, const char *call, int64_t nth)
{
    kvf_ticket *ticket = NULL;
    int64_t injected = fake.get("injected");
    fake.fail_call(call, nth, call == NULL ? 1 : INT32_MAX, UNKNOWN_ERROR);
    kvf_status status = submit(copy, &ticket);
    fake.fail_call(call, 1, 0, 0);
    if (status == KVF_OK) {
        status = kvf_ticket_wait(ticket, PATIENCE);
        require(status == KVF_OK || status == KVF_ERROR_DRIVER, "it is %s",
                kvf_status_name(status));
        assert_int_equal(status != KVF_OK, ticket_info(ticket).failed_count != 0);
        assert_rest_arrived(copy, ticket);
        kvf_ticket_release(ticket);
    } else {
        assert_pool(copy->dst);
    }
    pool_refill(copy->dst);
    assert_cuda(cuda.cuStreamSynchronize(copy->options.stream));
    assert_pool(copy->dst);
    return fake.get("injected") != injected;
}

/* With no name, one call fails. With one, that call keeps failing to the end of the submit. */
static void fail_each_call_in_turn(void *stream, const char *call)
{
    EACH_WAY(path)
    {
        request copy = copy_along(path, 10, 8 * KIB);
        copy.options.stream = stream;
        for (int64_t nth = 1, delivered = true; delivered; nth++) {
            describe_case("to %s from %s by %s, call %lld", kind_name(path->dst),
                          kind_name(path->src), kvf_route_name(path->route), (long long)nth);
            delivered = copy_with_fault(&copy, call, nth);
            assert_copy(&copy);
        }
    }
}

TEST(any_one_driver_call_of_a_copy_may_fail)
{
    fail_each_call_in_turn(rig.stream, NULL);
}

TEST(any_one_driver_call_on_the_null_stream_may_fail)
{
    fail_each_call_in_turn(KVF_NULL_STREAM, NULL);
}

TEST(any_one_failed_call_of_a_copy_with_no_ticket_goes_to_its_own_submit)
{
    EACH_WAY(path)
    {
        request copy = copy_along(path, 10, 8 * KIB);
        for (int64_t nth = 1, delivered = true; delivered; nth++) {
            pool_refill(copy.dst);
            int64_t injected = fake.get("injected");
            fake.fail_call(NULL, nth, 1, UNKNOWN_ERROR);
            kvf_status status = submit(&copy, NULL);
            fake.fail_call(NULL, 1, 0, 0);
            delivered = fake.get("injected") != injected;
            assert_true(status == KVF_OK || counter("in_flight") == 0);
            assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
            if (status == KVF_OK) {
                reference_copy(&copy);
                assert_pool(copy.dst);
            }
        }
    }
}

enum { SECRET = 0xaa };

/* Leaves its bytes in every slot of the ring that the path uses. */
static request secret_copy(const way *path)
{
    request copy = copy_along(path, 20, 8 * KIB);
    buffer_fill(copy.src->buffers[0], SECRET);
    return copy;
}

static request plain_copy(const way *path)
{
    request copy = copy_along(path, 20, 8 * KIB);
    buffer_fill(copy.src->buffers[0], 1);
    buffer_fill(copy.dst->buffers[0], 2);
    return copy;
}

static void assert_no_secret(const model_pool *pool)
{
    const buffer *bytes = pool->buffers[0];
    buffer_fetch(bytes, bytes->model);
    assert_null(memchr(bytes->model, SECRET, bytes->bytes));
}

TEST(any_one_failed_call_leaves_no_bytes_of_another_copy)
{
    EACH_WAY(path)
    {
        request secret = secret_copy(path);
        request copy = plain_copy(path);
        for (int64_t nth = 1, delivered = true; delivered; nth++) {
            assert_finishes(start(&secret));
            int64_t injected = fake.get("injected");
            kvf_ticket *ticket = NULL;
            fake.fail_call(NULL, nth, 1, UNKNOWN_ERROR);
            kvf_status status = submit(&copy, &ticket);
            fake.fail_call(NULL, 1, 0, 0);
            delivered = fake.get("injected") != injected;
            if (status == KVF_OK) {
                assert_int_not_equal(kvf_ticket_wait(keep(ticket), PATIENCE), KVF_PENDING);
            }
            assert_no_secret(copy.dst);
        }
    }
}

TEST(a_refused_look_up_of_an_address_does_not_hide_a_seam_or_a_device)
{
    request copy = copy_along(&(way){ON_DEVICE, PINNED_IN_PIECES, KVF_ROUTE_DMA}, 10, 8 * KIB);
    for (int64_t nth = 1, delivered = true; delivered; nth++) {
        describe_case("look-up %lld", (long long)nth);
        pool_refill(copy.src);
        int64_t injected = fake.get("injected");
        fake.fail_call("cuPointerGetAttributes", nth, 1, UNKNOWN_ERROR);
        pool_open(copy.dst, 0);
        assert_copy(&copy);
        delivered = fake.get("injected") != injected;
    }
}

TEST(the_calls_that_order_a_stream_may_keep_failing)
{
    fail_each_call_in_turn(rig.stream, "cuStreamWaitValue32");
    fail_each_call_in_turn(rig.stream, "cuStreamWriteValue32");
    fail_each_call_in_turn(KVF_NULL_STREAM, "cuEventRecord");
    fail_each_call_in_turn(KVF_NULL_STREAM, "cuStreamWaitEvent");
}

TEST(any_one_driver_call_of_the_set_up_may_fail)
{
    model_pool *device = pool_describe(ON_DEVICE, 10, 1, 8 * KIB);
    model_pool *host = pool_describe(PAGEABLE, 10, 1, 8 * KIB);
    request copy = whole_copy(device, host);
    for (int64_t nth = 1, delivered = true; delivered; nth++) {
        describe_case("call %lld", (long long)nth);
        use_context(small_staging());
        int64_t injected = fake.get("injected");
        fake.fail_call(NULL, nth, 1, UNKNOWN_ERROR);
        if (pool_try_open(device, 0, NULL) != KVF_OK) {
            pool_open(device, 0);
        }
        pool_open(host, 0);
        fake.fail_call(NULL, 1, 0, 0);
        delivered = fake.get("injected") != injected;
        pool_refill(host);
        assert_copy(&copy);
    }
}

/* The rig checks that every allocation, registration and module has been given back. */
TEST(any_one_driver_call_of_the_tear_down_may_fail)
{
    model_pool *host = pool_describe(PAGEABLE, 10, 1, 8 * KIB);
    for (int64_t nth = 1, delivered = true; delivered; nth++) {
        describe_case("call %lld", (long long)nth);
        assert_cuda(extra.cuCtxSetCurrent(rig.primary));
        use_context(small_staging());
        pool_created((kvf_pool_desc){.place = KVF_DEVICE, .items = 10}, 8 * KIB);
        pool_open(host, KVF_POOL_PIN);
        if (!rig.is_ascend) { /* CANN cannot take a thread's context away */
            assert_cuda(extra.cuCtxSetCurrent(NULL));
        }
        int64_t injected = fake.get("injected");
        fake.fail_call(NULL, nth, 1, UNKNOWN_ERROR);
        assert_ok(destroy_context());
        fake.fail_call(NULL, 1, 0, 0);
        delivered = fake.get("injected") != injected;
    }
}

TEST(a_lost_device_is_fatal_and_releases_every_waiter)
{
    EACH_WAY(path)
    {
        set_device_up();
        request copy = copy_along(path, 10, 16 * KIB);
        gate *closed = gate_close(rig.stream);
        kvf_ticket *tickets[] = {keep(start(&copy)), keep(start(&copy))};
        fake.lose_device(0);
        for (size_t i = 0; i < COUNT_OF(tickets); i++) {
            assert_error(kvf_ticket_wait(tickets[i], PATIENCE), KVF_ERROR_DEVICE_LOST,
                         rig.is_ascend ? "507010" : "ILLEGAL");
            assert_int_equal(ticket_info(tickets[i]).failed_count, 10);
        }
        assert_error(submit(&copy, NULL), KVF_ERROR_DEVICE_LOST, "lost");
        request on_host = whole_copy(pool_new(PAGEABLE, 2, 1, 64), pool_new(IN_FILE, 2, 1, 64));
        assert_copy(&on_host);
        gate_open(closed);
        assert_ok(destroy_context());
        assert_int_equal(cuda.cuStreamSynchronize(rig.stream),
                         rig.is_ascend ? KVF_ACL_LOST_HEARTBEAT : ILLEGAL_ADDRESS);
        assert_int_equal(fake.get("violations"), 0);
        fake.reset();
        assert_cuda(extra.cuCtxSynchronize());
        use_context(small_staging());
    }
}

/* Its streams still run, which shows what they would have read. */
TEST(a_lost_device_need_not_give_a_fatal_code)
{
    const way path = {ON_DEVICE, IN_FILE, KVF_ROUTE_FILE};
    request secret = secret_copy(&path);
    request copy = plain_copy(&path);
    assert_finishes(start(&secret));
    gate *closed = gate_close(rig.stream);
    kvf_ticket *ticket = keep(start(&copy));
    fake.fail_call(NULL, 1, INT32_MAX, rig.is_ascend ? AI_CORE_FAULT : UNKNOWN_ERROR);
    assert_error(kvf_ticket_wait(ticket, PATIENCE), KVF_ERROR_DEVICE_LOST,
                 rig.is_ascend ? "507015" : "999");
    fake.fail_call(NULL, 1, 0, 0);
    gate_open(closed);
    assert_cuda(cuda.cuStreamSynchronize(rig.stream));
    assert_no_secret(copy.dst);
}

TEST(a_device_that_answers_again_is_not_lost)
{
    request copy = scattered_load(4, KIB);
    gate *closed = gate_close(rig.stream);
    kvf_ticket *ticket = start(&copy);
    for (int round = 0; round < 3; round++) {
        int64_t calls = fake.calls("cuStreamQuery");
        fake.fail_call("cuStreamQuery", 1, 8, UNKNOWN_ERROR);
        await(fake.calls("cuStreamQuery") > calls + 9);
    }
    gate_open(closed);
    assert_finishes(ticket);
}

/* The stream can be made neither to report the end of a copy, nor to be waited for. */
static kvf_ticket *submit_unreported(const request *copy)
{
    kvf_ticket *ticket = NULL;
    fake.fail_call("cuStreamWriteValue32", 1, INT32_MAX, UNKNOWN_ERROR);
    fake.fail_call("cuStreamSynchronize", 1, INT32_MAX, UNKNOWN_ERROR);
    assert_ok(submit(copy, &ticket));
    fake.fail_call("cuStreamSynchronize", 1, 0, 0);
    return keep(ticket);
}

TEST(a_ticket_does_not_end_before_its_writes_where_synchronising_keeps_failing)
{
    request copy = scattered_load(4, KIB);
    for (int64_t refused_queries = 0; refused_queries <= 5; refused_queries += 5) {
        stall_stream(rig.stream, 30);
        fake.fail_call("cuStreamQuery", 1, refused_queries, UNKNOWN_ERROR);
        assert_status(kvf_ticket_wait(submit_unreported(&copy), PATIENCE), KVF_ERROR_DRIVER);
        assert_cuda(cuda.cuStreamQuery(rig.stream));
    }
}

TEST(a_driver_that_says_nothing_about_a_stream_has_lost_its_device)
{
    request copy = scattered_load(4, KIB);
    fake.fail_call("cuStreamQuery", 1, INT32_MAX, UNKNOWN_ERROR);
    assert_error(kvf_ticket_wait(submit_unreported(&copy), PATIENCE), KVF_ERROR_DEVICE_LOST,
                 "whether a stream is busy");
}

TEST(a_device_that_another_process_has_to_itself_is_unavailable_and_not_lost)
{
    request copy = whole_copy(pool_describe(ON_DEVICE, 4, 1, KIB), pool_new(PINNED, 4, 1, KIB));
    fake.fail_call("cuDevicePrimaryCtxRetain", 1, 1, KVF_CU_DEVICE_UNAVAILABLE);
    assert_error(pool_try_open(copy.dst, 0, NULL), KVF_ERROR_UNAVAILABLE, "(46)");
    pool_open(copy.dst, 0);
    assert_copy(&copy);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(one_binary_does_not_segfault_on_cuda_13_or_fail_to_load_before_12_8),
        CASE(a_driver_that_cannot_be_used_leaves_the_host_working),
        CASE(copies_that_touch_no_device_make_no_device_busy),
        CASE(big_batches_are_split_and_a_switch_turns_the_batch_call_off),
        CASE(a_batch_call_that_is_not_supported_falls_back_to_single_copies),
        CASE(kernels_that_do_not_load_leave_the_other_routes),
        CASE(kernels_are_launched_as_graphs_unless_there_is_no_memory_for_one),
        CASE(every_kernel_obeys_the_block_cap),
        CASE(what_a_context_favors_decides_how_much_of_the_device_a_store_takes),
        CASE(the_child_of_a_fork_leaves_the_parents_driver_alone),
        CASE(a_staged_load_adds_two_streams_and_takes_the_smallest_entry_point),
        CASE(the_no_kernel_mode_holds_on_every_way),
        CASE(one_failed_copy_does_not_take_the_engine_down),
        CASE(any_one_driver_call_of_a_copy_may_fail),
        CASE(any_one_driver_call_on_the_null_stream_may_fail),
        CASE(any_one_failed_call_of_a_copy_with_no_ticket_goes_to_its_own_submit),
        CASE(any_one_failed_call_leaves_no_bytes_of_another_copy),
        CASE(a_refused_look_up_of_an_address_does_not_hide_a_seam_or_a_device),
        CASE(the_calls_that_order_a_stream_may_keep_failing),
        CASE(any_one_driver_call_of_the_set_up_may_fail),
        CASE(any_one_driver_call_of_the_tear_down_may_fail),
        CASE(a_lost_device_is_fatal_and_releases_every_waiter),
        CASE(a_lost_device_need_not_give_a_fatal_code),
        CASE(a_device_that_answers_again_is_not_lost),
        CASE(a_ticket_does_not_end_before_its_writes_where_synchronising_keeps_failing),
        CASE(a_driver_that_says_nothing_about_a_stream_has_lost_its_device),
        CASE(a_device_that_another_process_has_to_itself_is_unavailable_and_not_lost),
    };
    return run_suite("driver_faults", FAKE_DRIVER, tests, COUNT_OF(tests));
}
