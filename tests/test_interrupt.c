/* The context's interrupt ends each wait of a submit, and the making of a pool. */
#include "support/gate.h"
#include "support/ways.h"

static _Atomic int64_t answers_left;

static int interrupt(void *user)
{
    assert_ptr_equal(user, &answers_left);
    return answers_left-- <= 0;
}

/* It interrupts from the first question after these on. */
static void use_interrupt(int64_t answers)
{
    kvf_context_desc desc = small_staging();
    desc.interrupt = interrupt;
    desc.interrupt_user = &answers_left;
    desc.pin_chunk_bytes = MIB;
    answers_left = INT64_MAX;
    use_context(desc);
    set_device_up();
    answers_left = answers;
}

static void assert_backlog_ends_in_interrupt(const way *path, uint64_t items, uint64_t item_bytes)
{
    use_interrupt(INT64_MAX);
    request copy = copy_along(path, items, item_bytes);
    request last = copy_along(path, items, item_bytes);
    answers_left = 0;
    gate *closed = gate_close(rig.stream);
    kvf_status status = KVF_OK;
    while ((status = submit(&copy, NULL)) == KVF_OK) {
    }
    assert_status(status, KVF_ERROR_INTERRUPTED);
    assert_status(submit(&last, NULL), KVF_ERROR_INTERRUPTED);
    gate_open(closed);
    assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
    reference_copy(&copy);
    assert_pool(copy.dst);
    assert_pool(last.dst);
    for (int i = 0; i < 400; i++) { /* more than a miscount would let through */
        assert_finishes(start(&last));
    }
    assert_pool(last.dst);
}

TEST(a_wait_for_room_in_the_drivers_queue_is_interrupted)
{
    assert_backlog_ends_in_interrupt(&(way){ON_DEVICE, IN_FILE, KVF_ROUTE_FILE}, 2, 64);
    assert_backlog_ends_in_interrupt(&(way){PAGEABLE, ON_DEVICE, KVF_ROUTE_CPU}, 2, 64);
    assert_backlog_ends_in_interrupt(&(way){IN_FILE, PINNED, KVF_ROUTE_FILE}, 2, 64);
}

TEST(a_wait_for_room_in_the_context_is_interrupted)
{
    fake.set("queue_depth", 10 * KVF_MAX_IN_FLIGHT);
    assert_backlog_ends_in_interrupt(&(way){ON_DEVICE, PINNED, KVF_ROUTE_DMA}, 1, 8);
}

TEST(a_wait_for_room_for_ids_is_interrupted)
{
    need_kernels();
    assert_backlog_ends_in_interrupt(&(way){ON_DEVICE, PINNED, KVF_ROUTE_KERNEL}, 1000, 4);
}

TEST(a_copy_that_is_longer_than_the_drivers_queue_is_cut_short)
{
    static const way ways[] = {{ON_DEVICE, IN_FILE, KVF_ROUTE_FILE},
                               {IN_FILE, ON_DEVICE, KVF_ROUTE_FILE}};
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        use_interrupt(500);
        request copy = copy_along(&ways[i], 512, 8 * KIB);
        gate *closed = gate_close(rig.stream);
        kvf_ticket *ticket = start(&copy);
        assert_status(kvf_ticket_submit_status(ticket), KVF_ERROR_INTERRUPTED);
        gate_open(closed);
        await(ticket_info(ticket).status == KVF_ERROR_INTERRUPTED);
        assert_int_equal(ticket_info(ticket).failed_count, 512);
        kvf_ticket_release(ticket);
        assert_ok(kvf_context_synchronize(rig.context, PATIENCE));

        answers_left = INT64_MAX;
        assert_copy(&copy);
    }
}

TEST(an_interrupted_pool_leaves_nothing_pinned)
{
    use_interrupt(2);
    int64_t registrations = fake.get("registrations");
    kvf_pool_desc desc = {.size = sizeof desc,
                          .items = 8,
                          .planes = &(kvf_plane){.segment_bytes = MIB},
                          .plane_count = 1};
    assert_status(kvf_pool_create(rig.context, &desc, &(kvf_pool){0}), KVF_ERROR_INTERRUPTED);
    answers_left = 2;
    assert_status(pool_try_open(pool_describe(PAGEABLE, 8, 1, MIB), KVF_POOL_PIN, NULL),
                  KVF_ERROR_INTERRUPTED);
    assert_int_equal(fake.get("registrations"), registrations);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_wait_for_room_in_the_drivers_queue_is_interrupted),
        CASE(a_wait_for_room_in_the_context_is_interrupted),
        CASE(a_wait_for_room_for_ids_is_interrupted),
        CASE(a_copy_that_is_longer_than_the_drivers_queue_is_cut_short),
        CASE(an_interrupted_pool_leaves_nothing_pinned),
    };
    return run_suite("interrupt", FAKE_DRIVER, tests, COUNT_OF(tests));
}
