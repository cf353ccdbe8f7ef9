/* cuFile, where it accepts a file and where it refuses: exact bytes, and a true report.
 * KVF_TEST_EXPECT_CUFILE=1 makes a refusal by the real library a failure. */
#include "support/gate.h"
#include "support/scenario.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ITEMS = 16, ITEM_BYTES = 64 * 1024 };
enum { NOT_ON_THIS_FILE_SYSTEM = 5030, BAD_VALUE = 5022, NO_DRIVER_MODULE = 5001 };

static bool cufile_accepts(void)
{
    kvf_path_info info = {.size = sizeof info};
    assert_ok(kvf_path_query(rig.context, rig.directory, KVF_PATH_CUFILE, &info));
    const char *expected = getenv("KVF_TEST_EXPECT_CUFILE");
    require(info.no_cufile[0] == '\0' || expected == NULL || strcmp(expected, "1") != 0,
            "cuFile refuses: %s", info.no_cufile);
    return info.no_cufile[0] == '\0';
}

static request through_cufile(bool writes)
{
    model_pool *file = pool_describe(IN_FILE, ITEMS, 2, ITEM_BYTES / 2);
    pool_open(file, KVF_POOL_DIRECT);
    model_pool *device = pool_new(ON_DEVICE, ITEMS, 2, ITEM_BYTES / 2);
    request copy = writes ? whole_copy(file, device) : whole_copy(device, file);
    copy.options.io = KVF_IO_CUFILE;
    (writes ? &copy.src_ids : &copy.dst_ids)->values = random_ids(ITEMS, ITEMS);
    describe_case(writes ? "writing" : "reading");
    return copy;
}

/* Returns whether cuFile did the work. A fallback must be counted. */
static bool assert_exact(const request *copy)
{
    uint64_t fallbacks = counter("fallback_no_cufile");
    pool_refill(copy->src);
    kvf_ticket *ticket = keep(start(copy));
    assert_ok(kvf_ticket_wait(ticket, PATIENCE));
    assert_pool(copy->dst);
    bool used = ticket_info(ticket).io == KVF_IO_CUFILE;
    assert_int_equal(counter("fallback_no_cufile") > fallbacks, !used);
    return used;
}

static int64_t fake_transfers(void)
{
    return fake.calls("cuFileResult");
}

TEST(a_round_trip_is_exact_and_reports_the_path_that_it_took)
{
    bool accepts = cufile_accepts();
    printf("note: cuFile %s files in %s\n", accepts ? "accepts" : "refuses", rig.directory);
    for (int writes = 0; writes <= 1; writes++) {
        request copy = through_cufile(writes);
        int64_t transfers = rig.is_fake ? fake_transfers() : 0;
        assert_int_equal(assert_exact(&copy), accepts);
        assert_true(!rig.is_fake || (accepts && fake_transfers() > transfers));
    }
}

TEST(random_pools)
{
    run_random_pools((scenario){rig.rounds / 8, 40, true, KVF_IO_CUFILE});
}

TEST(random_spans)
{
    run_random_spans((scenario){rig.rounds / 8, 41, true, KVF_IO_CUFILE});
}

TEST(it_keeps_the_order_of_the_stream)
{
    request store = through_cufile(true);
    request load = whole_copy(pool_new(ON_DEVICE, ITEMS, 2, ITEM_BYTES / 2), store.dst);
    load.options = store.options;
    assert_exact(&store);
    buffer *blocks = store.src->buffers[0];
    stall_stream(rig.stream, 20);
    assert_cuda(cuda.cuMemsetD8Async(blocks->address, 0x22, blocks->bytes, rig.stream));
    memset(blocks->model, 0x22, blocks->bytes);
    kvf_ticket_release(start(&store));
    kvf_ticket_release(start(&load));
    assert_cuda(cuda.cuStreamSynchronize(rig.stream));
    assert_pool(load.dst);
}

TEST(the_end_of_the_file_is_an_error)
{
    request copy = through_cufile(false);
    assert_int_equal(ftruncate(copy.src->buffers[0]->fd, (ITEMS - 1) * ITEM_BYTES - 4096), 0);
    kvf_ticket *ticket = NULL;
    assert_ok(submit(&copy, &ticket));
    assert_fails(ticket, KVF_ERROR_IO, "", ITEMS - 2, ITEMS - 1);
    assert_rest_arrived(&copy, ticket);
    assert_exact(&copy);
}

TEST(it_is_used_only_when_asked_for)
{
    need_fake();
    request copy = through_cufile(false);
    copy.options.io = KVF_IO_AUTO;
    assert_copy(&copy);
    assert_int_equal(fake.calls("cuFileDriverOpen") + fake.calls("cuFileHandleRegister"), 0);
}

TEST(gds_on_overlayfs_falls_back_and_says_why)
{
    need_fake();
    fake.set("cufile_refusal", NOT_ON_THIS_FILE_SYSTEM);
    for (int writes = 0; writes <= 1; writes++) {
        request copy = through_cufile(writes);
        assert_false(assert_exact(&copy));
    }
    kvf_path_info info = {.size = sizeof info};
    assert_ok(kvf_path_query(rig.context, rig.directory, KVF_PATH_CUFILE, &info));
    assert_non_null(strstr(info.no_cufile, "5030"));
    assert_ok(kvf_path_query(rig.context, rig.directory, 0, &info));
    assert_string_equal(info.no_cufile, "not probed");
}

TEST(a_cufile_that_does_not_start_falls_back)
{
    need_fake();
    fake.fail_call("cuFileDriverOpen", 1, INT32_MAX, NO_DRIVER_MODULE);
    request copy = through_cufile(false);
    assert_false(assert_exact(&copy));
}

/* Whether the library falls back or fails, it must not pass missing bytes off as done. */
static void assert_truthful(const request *copy)
{
    kvf_ticket *ticket = NULL;
    assert_ok(submit(copy, &ticket));
    kvf_status status = kvf_ticket_wait(keep(ticket), PATIENCE);
    assert_int_not_equal(status, KVF_PENDING);
    assert_int_equal(status != KVF_OK, ticket_info(ticket).failed_count != 0);
    assert_rest_arrived(copy, ticket);
    assert_cuda(cuda.cuStreamSynchronize(rig.stream));
    assert_exact(copy);
}

TEST(every_result_is_checked)
{
    static const struct {
        const char *call;
        int nth, error;
    } faults[] = {{"cuFileResult", 2, 1},
                  {"cuFileResult", 1, 4096},
                  {"cuFileResult", 2, -1},
                  {"cuFileResult", 2, -BAD_VALUE},
                  {NULL, 1, BAD_VALUE},
                  {NULL, 2, BAD_VALUE},
                  {"cuFileHandleRegister", 1, BAD_VALUE}};
    need_fake();
    for (size_t i = 0; i < 2 * COUNT_OF(faults); i++) {
        bool writes = i % 2 != 0;
        request copy = through_cufile(writes);
        const char *call = faults[i / 2].call;
        call = call != NULL ? call : writes ? "cuFileWriteAsync" : "cuFileReadAsync";
        describe_case("%s, fault %zu", call, i);
        int64_t injected = fake.get("injected");
        fake.fail_call(call, faults[i / 2].nth, 1, faults[i / 2].error);
        assert_truthful(&copy);
        assert_int_equal(fake.get("injected"), injected + 1);
    }
}

TEST(a_failed_read_does_not_hand_the_device_the_bytes_of_another_copy)
{
    request earlier = through_cufile(false);
    request copy = through_cufile(false);
    assert_exact(&earlier);
    buffer_fill(copy.dst->buffers[0], 0);
    assert_int_equal(ftruncate(copy.src->buffers[0]->fd, 0), 0);
    kvf_ticket *ticket = NULL;
    assert_ok(submit(&copy, &ticket));
    assert_status(kvf_ticket_wait(keep(ticket), PATIENCE), KVF_ERROR_IO);
    assert_pool(copy.dst);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_round_trip_is_exact_and_reports_the_path_that_it_took),
        CASE(random_pools),
        CASE(random_spans),
        CASE(it_keeps_the_order_of_the_stream),
        CASE(the_end_of_the_file_is_an_error),
        CASE(it_is_used_only_when_asked_for),
        CASE(gds_on_overlayfs_falls_back_and_says_why),
        CASE(a_cufile_that_does_not_start_falls_back),
        CASE(every_result_is_checked),
        CASE(a_failed_read_does_not_hand_the_device_the_bytes_of_another_copy),
    };
    return run_suite("cufile", ANY_DRIVER, tests, COUNT_OF(tests));
}
