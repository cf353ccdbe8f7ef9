/* Memory and threads run out at every point in turn. Nothing may crash, hang, lie or leak. */
#include "support/ways.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Requests are counted only while `armed`, and those from the `nth` to the `last` fail. */
static _Atomic bool armed;
static _Atomic int64_t requests, nth, last;
static _Atomic int64_t mapped_pages;

static bool runs_out(void)
{
    if (!armed) {
        return false;
    }
    int64_t turn = ++requests;
    bool fails = turn >= nth && turn <= last;
    errno = fails ? ENOMEM : errno;
    return fails;
}

static int64_t pages_of(size_t bytes)
{
    return (int64_t)((bytes + (size_t)getpagesize() - 1) / (size_t)getpagesize());
}

/* NOLINTBEGIN(bugprone-macro-parentheses): these are declarators */
#define FALLIBLE(type, name, parameters, arguments, failure)                                       \
    WRAPPED(type, name, parameters)                                                                \
    {                                                                                              \
        return runs_out() ? failure : __real_##name arguments;                                     \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

FALLIBLE(void *, malloc, (size_t bytes), (bytes), NULL)
FALLIBLE(void *, calloc, (size_t count, size_t bytes), (count, bytes), NULL)
FALLIBLE(void *, realloc, (void *old, size_t bytes), (old, bytes), NULL)
FALLIBLE(void *, aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes), NULL)
FALLIBLE(int, posix_memalign, (void **to, size_t alignment, size_t bytes), (to, alignment, bytes),
         ENOMEM)
FALLIBLE(int, pthread_create,
         (pthread_t * thread, const pthread_attr_t *with, void *(*run)(void *), void *argument),
         (thread, with, run, argument), EAGAIN)

WRAPPED(void *, mmap64, (void *at, size_t bytes, int protection, int flags, int fd, off_t offset))
{
    void *start = runs_out() ? MAP_FAILED : __real_mmap64(at, bytes, protection, flags, fd, offset);
    mapped_pages += start != MAP_FAILED ? pages_of(bytes) : 0;
    return start;
}

WRAPPED(int, munmap, (void *start, size_t bytes))
{
    mapped_pages -= pages_of(bytes);
    return __real_munmap(start, bytes);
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

static kvf_status open_and_submit(const request *copy, kvf_ticket **ticket)
{
    kvf_context_desc desc = small_staging();
    desc.size = sizeof desc;
    desc.cpu_threads = 2;
    kvf_status status = kvf_context_create(&desc, &rig.context);
    status = status == KVF_OK ? pool_try_open(copy->dst, 0, NULL) : status;
    status = status == KVF_OK ? pool_try_open(copy->src, 0, NULL) : status;
    if (status != KVF_OK) {
        return status;
    }
    const int64_t in_sequence[] = {0, 1, 2, 3, 4, 5};
    kvf_items dst = {sizeof dst, copy->dst->handle, copy->dst_ids.values, copy->count, 0, 0, 0, 0};
    kvf_items src = {sizeof src, copy->src->handle, copy->src_ids.values, copy->count, 0, 0, 0, 0};
    dst.ids = dst.ids != NULL ? dst.ids : in_sequence;
    src.ids = src.ids != NULL ? src.ids : in_sequence;
    return kvf_copy(rig.context, &dst, &src, &copy->options, ticket);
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

static void run_out_at_each_point(int64_t count)
{
    defer_early(disarm, NULL);
    EACH_WAY(path)
    {
        request copy = copy_along(path, 6, 4 * KIB + 8);
        copy.options.size = sizeof copy.options;
        assert_ok(destroy_context());
        int64_t pages = mapped_pages;
        for (int64_t point = 1, reached = true; reached; point++) {
            describe_case("to %s from %s by %s, point %lld", kind_name(path->dst),
                          kind_name(path->src), kvf_route_name(path->route), (long long)point);
            kvf_ticket *ticket = NULL;
            arm(point, count);
            kvf_status status = open_and_submit(&copy, &ticket);
            status = status == KVF_OK ? kvf_ticket_wait(ticket, PATIENCE) : status;
            armed = false;
            reached = requests >= point;
            assert_cuda(cuda.cuStreamSynchronize(rig.stream));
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
    run_out_at_each_point(1);
}

TEST(all_may_be_refused_from_any_point_on)
{
    run_out_at_each_point(1000000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(any_one_allocation_or_thread_may_be_refused),
        CASE(all_may_be_refused_from_any_point_on),
    };
    return run_suite("exhaustion", FAKE_DRIVER, tests, COUNT_OF(tests));
}
