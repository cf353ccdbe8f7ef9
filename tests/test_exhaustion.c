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

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(any_one_allocation_or_thread_may_be_refused),
        CASE(all_may_be_refused_from_any_point_on),
        CASE(creating_a_pool_may_be_refused_at_any_point),
    };
    return run_suite("exhaustion", FAKE_DRIVER, tests, COUNT_OF(tests));
}
