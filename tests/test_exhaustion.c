/* Memory and threads run out at every point in turn. Nothing may crash, hang, lie or leak. */
#include "support/shortage.h"
#include "support/ways.h"

#include <stdatomic.h>
#include <unistd.h>

/* Requests are counted only while `armed`, and those from the `nth` to the `last` fail. */
static _Atomic bool armed;
static _Atomic int64_t requests, nth, last;

bool runs_out(void)
{
    if (!armed) {
        return false;
    }
    int64_t turn = ++requests;
    return turn >= nth && turn <= last;
}

static void disarm(void *unused)
{
    (void)unused;
    armed = false;
}

static void arm(int64_t first, int64_t count)
{
    requests = 0;
    nth = first;
    last = first + count - 1;
    armed = true;
}

enum { ITEMS = 6, ITEM_BYTES = 4104 };

/* Submits the copy, and allocates nothing itself. */
typedef kvf_status (*attempt)(const request *copy, kvf_ticket **ticket);

static kvf_status open_context(void)
{
    kvf_context_desc desc = small_staging();
    desc.size = sizeof desc;
    desc.cpu_threads = 2;
    return kvf_context_create(&desc, &rig.context);
}

static kvf_status as_pools(const request *copy, kvf_ticket **ticket)
{
    int64_t ids[2][ITEMS];
    kvf_items sides[2];
    for (int side = 0; side < 2; side++) {
        model_pool *pool = side == 0 ? copy->dst : copy->src;
        kvf_status status =
            pool_try_open(pool, pool->buffers[0]->kind == PINNED ? KVF_POOL_PIN : 0, NULL);
        if (status != KVF_OK) {
            return status;
        }
        for (int i = 0; i < ITEMS; i++) {
            ids[side][i] = id_at(side == 0 ? &copy->dst_ids : &copy->src_ids, i);
        }
        sides[side] = (kvf_items){sizeof(kvf_items), pool->handle, ids[side], .count = ITEMS};
    }
    return kvf_copy(rig.context, &sides[0], &sides[1], &copy->options, ticket);
}

static kvf_status as_spans(const request *copy, kvf_ticket **ticket)
{
    uint64_t starts[2][ITEMS];
    uint64_t bytes[ITEMS];
    int32_t fds[2][ITEMS];
    kvf_spans sides[2];
    for (int side = 0; side < 2; side++) {
        const model_pool *pool = side == 0 ? copy->dst : copy->src;
        for (int i = 0; i < ITEMS; i++) {
            uint64_t id = (uint64_t)id_at(side == 0 ? &copy->dst_ids : &copy->src_ids, i);
            starts[side][i] =
                pool->buffers[0]->address + pool->planes[0].base + id * pool->planes[0].item_stride;
            fds[side][i] = pool->buffers[0]->fd;
            bytes[i] = ITEM_BYTES;
        }
        sides[side] = (kvf_spans){sizeof(kvf_spans), place_of(pool->buffers[0]->kind), starts[side],
                                  fds[side]};
    }
    return kvf_copy_spans(rig.context, &sides[0], &sides[1], bytes, ITEMS, &copy->options, ticket);
}

static void assert_true_outcome(const request *copy, kvf_status status, kvf_ticket *ticket)
{
    if (ticket == NULL) {
        assert_error(status, KVF_ERROR_NO_MEMORY, "");
        assert_pool(copy->dst);
        return;
    }
    require(status == KVF_OK || status == KVF_ERROR_NO_MEMORY || status == KVF_ERROR_IO,
            "it is %s: %s", kvf_status_name(status), kvf_last_error());
    assert_int_equal(status != KVF_OK, ticket_info(ticket).failed_count != 0);
    assert_rest_arrived(copy, ticket);
    kvf_ticket_release(ticket);
    pool_refill(copy->dst);
}

static void run_out_at_each_point(attempt submit_copy, int64_t count, kvf_io io)
{
    defer_early(disarm, NULL);
    EACH_WAY(path)
    {
        request copy = copy_along(path, ITEMS, ITEM_BYTES);
        copy.plane_count = submit_copy == as_spans;
        copy.options.io = io;
        copy.options.stream = count == 1 ? rig.stream : NULL;
        copy.options.size = sizeof copy.options;
        assert_ok(destroy_context());
        int64_t pages = mapped_pages;
        for (int64_t point = 1, reached = true; reached; point++) {
            describe_case("to %s from %s by %s, point %lld", kind_name(path->dst),
                          kind_name(path->src), kvf_route_name(path->route), (long long)point);
            kvf_ticket *ticket = NULL;
            arm(point, count);
            kvf_status status = open_context();
            status = status == KVF_OK ? submit_copy(&copy, &ticket) : status;
            status = status == KVF_OK ? kvf_ticket_wait(ticket, PATIENCE) : status;
            armed = false;
            reached = requests >= point;
            assert_cuda(extra.cuCtxSynchronize());
            assert_true_outcome(&copy, status, ticket);
            assert_true(reached || status == KVF_OK);
            assert_ok(destroy_context());
            assert_int_equal(mapped_pages, pages);
        }
        use_context(small_staging());
    }
}

TEST(any_one_allocation_or_thread_may_be_refused)
{
    run_out_at_each_point(as_pools, 1, KVF_IO_AUTO);
    run_out_at_each_point(as_spans, 1, KVF_IO_CUFILE);
}

TEST(all_may_be_refused_from_any_point_on)
{
    run_out_at_each_point(as_pools, INT32_MAX, KVF_IO_CUFILE);
    run_out_at_each_point(as_spans, INT32_MAX, KVF_IO_AUTO);
}

TEST(creating_a_pool_may_be_refused_at_any_point)
{
    defer_early(disarm, NULL);
    const char *path = new_path();
    const kvf_pool_desc descs[] = {{.place = KVF_HOST},
                                   {.place = KVF_HOST, .flags = KVF_POOL_GROW, .initial_items = 1},
                                   {.place = KVF_DEVICE},
                                   {.place = KVF_FILE, .paths = &path, .path_count = 1}};
    assert_ok(destroy_context());
    int64_t pages = mapped_pages;
    for (size_t i = 0; i < COUNT_OF(descs); i++) {
        kvf_pool_desc desc = descs[i];
        desc.size = sizeof desc;
        desc.items = 9;
        desc.planes = &(kvf_plane){.segment_bytes = MIB};
        desc.plane_count = 1;
        for (int64_t point = 1, reached = true; reached; point++) {
            describe_case("pool %zu, point %lld", i, (long long)point);
            assert_ok(open_context());
            arm(point, 1);
            kvf_status status = kvf_pool_create(rig.context, &desc, &(kvf_pool){0});
            armed = false;
            reached = requests >= point;
            assert_status(status, status != KVF_OK && reached ? KVF_ERROR_NO_MEMORY : KVF_OK);
            assert_ok(destroy_context());
            assert_int_equal(mapped_pages, pages);
            unlink(path);
        }
    }
}

static kvf_status copy_all(kvf_pool dst, kvf_pool src, const kvf_copy_options *options)
{
    static const int64_t ids[ITEMS] = {4, 0, 1, 5, 3, 2};
    kvf_ticket *ticket = NULL;
    kvf_status status =
        kvf_copy(rig.context, &(kvf_items){sizeof(kvf_items), dst, ids, .count = ITEMS},
                 &(kvf_items){sizeof(kvf_items), src, ids, .count = ITEMS}, options, &ticket);
    status = status == KVF_OK ? kvf_ticket_wait(ticket, PATIENCE) : status;
    kvf_ticket_release(ticket);
    return status;
}

static kvf_status through_packed_pool(const request *copy, const char *path)
{
    bool in_file = copy->options.route == KVF_ROUTE_FILE;
    kvf_pool_desc desc = {sizeof desc,
                          in_file ? KVF_FILE : KVF_HOST,
                          .items = ITEMS,
                          .planes = copy->src->planes,
                          .plane_count = copy->src->plane_count,
                          .paths = &path,
                          .path_count = in_file,
                          .packed = KVF_PACKING_BF16};
    kvf_pool packed = 0;
    kvf_status status = kvf_pool_create(rig.context, &desc, &packed);
    status = status == KVF_OK ? copy_all(packed, copy->src->handle, &copy->options) : status;
    return status == KVF_OK ? copy_all(copy->dst->handle, packed, &copy->options) : status;
}

static void fail_packing_at_each_point(kvf_route route, bool in_driver)
{
    request copy = whole_copy(pool_describe(ON_DEVICE, ITEMS, 2, ITEM_BYTES),
                              pool_describe(ON_DEVICE, ITEMS, 2, ITEM_BYTES));
    copy.options = (kvf_copy_options){sizeof copy.options, rig.stream, .route = route};
    const char *path = new_path();
    for (int64_t point = 1, reached = true; reached; point++) {
        describe_case("route %s, %s %lld", kvf_route_name(route), in_driver ? "call" : "allocation",
                      (long long)point);
        use_context(small_staging());
        pool_open(copy.dst, 0);
        pool_open(copy.src, 0);
        pool_refill(copy.dst);
        int64_t injected = fake.get("injected");
        fake.fail_call(NULL, point, in_driver, KVF_CU_INVALID_VALUE);
        arm(point, !in_driver);
        kvf_status status = through_packed_pool(&copy, path);
        armed = false;
        fake.fail_call(NULL, 1, 0, 0);
        reached = in_driver ? fake.get("injected") != injected : requests >= point;
        require(status == KVF_OK ||
                    (reached && status != KVF_PENDING && status != KVF_ERROR_DAMAGED),
                "it is %s: %s", kvf_status_name(status), kvf_last_error());
        if (status == KVF_OK) {
            reference_copy(&copy);
            assert_pool(copy.dst);
        }
        unlink(path);
    }
}

TEST(any_one_allocation_or_driver_call_of_a_packed_round_trip_may_fail)
{
    need_kernels();
    defer_early(disarm, NULL);
    for (kvf_route route = KVF_ROUTE_STAGED; route <= KVF_ROUTE_FILE; route++) {
        fail_packing_at_each_point(route, false);
        fail_packing_at_each_point(route, true);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(any_one_allocation_or_thread_may_be_refused),
        CASE(all_may_be_refused_from_any_point_on),
        CASE(creating_a_pool_may_be_refused_at_any_point),
        CASE(any_one_allocation_or_driver_call_of_a_packed_round_trip_may_fail),
    };
    return run_suite("exhaustion", FAKE_DRIVER, tests, COUNT_OF(tests));
}
