/* Order among copies with no stream, however they name their bytes and however many wait. */
#include "core/interval_set.h"
#include "support/disk.h"
#include "support/model.h"

#include <string.h>

enum { ITEMS = 64, ITEM_BYTES = 512, VIEWS = 3 };

/* The same bytes as whole items, as half items, and as spans. */
typedef struct views {
    model_pool *pools[2];
} views;

static views views_of(memory_kind kind)
{
    views made = {{pool_new(kind, ITEMS, 1, ITEM_BYTES), scratch(sizeof(model_pool))}};
    model_pool *halves = made.pools[1];
    *halves = *made.pools[0];
    halves->items *= 2;
    halves->planes[0].item_stride = halves->planes[0].segment_bytes = ITEM_BYTES / 2;
    pool_open(halves, 0);
    return made;
}

static kvf_ticket *copy_as_spans(const model_pool *dst, int64_t to, const model_pool *src,
                                 int64_t from)
{
    const buffer *target = dst->buffers[0];
    const buffer *source = src->buffers[0];
    uint64_t offsets[] = {dst->planes[0].base + to * ITEM_BYTES,
                          src->planes[0].base + from * ITEM_BYTES};
    uint64_t starts[] = {target->address + offsets[0], source->address + offsets[1]};
    kvf_ticket *ticket = NULL;
    assert_ok(kvf_copy_spans(
        rig.context,
        &(kvf_spans){sizeof(kvf_spans), place_of(target->kind), &starts[0], &target->fd},
        &(kvf_spans){sizeof(kvf_spans), place_of(source->kind), &starts[1], &source->fd},
        &(uint64_t){ITEM_BYTES}, 1, NULL, &ticket));
    memcpy(target->model + offsets[0], source->model + offsets[1], ITEM_BYTES);
    return ticket;
}

static kvf_ticket *copy_item(uint64_t view, const views *dst, int64_t to, const views *src,
                             int64_t from)
{
    if (view == 2) {
        return copy_as_spans(dst->pools[0], to, src->pools[0], from);
    }
    request copy = {.dst = dst->pools[view], .src = src->pools[view], .count = view + 1};
    copy.dst_ids.values = (const int64_t[]){to << view, (to << view) + 1};
    copy.src_ids.values = (const int64_t[]){from << view, (from << view) + 1};
    return start(&copy);
}

/* A load of the first `count` items that stands still until disk_resume. */
static void stall_load_into(model_pool *pool, uint64_t count)
{
    request load =
        whole_copy(pool, pool_new(IN_FILE, pool->items, 1, pool->planes[0].segment_bytes));
    load.count = count;
    load.options.io = KVF_IO_THREADS;
    disk_inject((disk_fault){.file = load.src->buffers[0], .stalls = true});
    kvf_ticket_release(start(&load));
}

static void assert_random_backlog_keeps_order(uint64_t length, uint64_t view_count)
{
    const views places[] = {views_of(PAGEABLE), views_of(PAGEABLE), views_of(IN_FILE)};
    stall_load_into(places[0].pools[0], ITEMS);
    stall_load_into(places[1].pools[0], ITEMS / 2);
    uint64_t first_view = random_below(VIEWS);
    for (uint64_t i = 0; i < length; i++) {
        uint64_t dst = random_below(COUNT_OF(places));
        const views *src = &places[(dst + random_between(1, 2)) % COUNT_OF(places)];
        kvf_ticket_release(copy_item((first_view + random_below(view_count)) % VIEWS, &places[dst],
                                     (int64_t)random_below(ITEMS), src,
                                     (int64_t)random_below(ITEMS)));
    }
    disk_heal();
    assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        assert_pool(places[i].pools[0]);
    }
}

TEST(random_backlogs_keep_order_through_pools_and_spans_over_the_same_bytes)
{
    for (uint64_t round = 0; round < 18; round++) {
        describe_case("round %llu", (unsigned long long)round);
        assert_random_backlog_keeps_order(round % 2 == 0 ? 12 : 300, round % VIEWS + 1);
    }
}

TEST(other_bytes_of_the_same_memory_pass_a_stalled_copy)
{
    views cache = views_of(PAGEABLE);
    views out = views_of(PAGEABLE);
    stall_load_into(cache.pools[0], 1);
    for (int64_t id = 1; id < ITEMS; id++) {
        assert_finishes(copy_item(id % VIEWS, &out, id, &cache, id));
    }
    for (uint64_t view = 0; view < VIEWS; view++) {
        assert_status(kvf_ticket_wait(keep(copy_item(view, &out, (int64_t)view, &cache, 0)), 0),
                      KVF_PENDING);
    }
}

TEST(other_items_pass_a_long_backlog)
{
    views cache = views_of(PAGEABLE);
    views out = views_of(PAGEABLE);
    stall_load_into(cache.pools[0], 1);
    for (int64_t id = 1; id < ITEMS; id++) {
        kvf_ticket_release(copy_item(0, &out, id, &cache, 0));
    }
    assert_finishes(copy_item(0, &out, 0, &cache, 1));
    assert_int_equal(counter("in_flight"), ITEMS);
}

TEST(with_no_accelerator_a_stream_keeps_its_order_behind_a_long_backlog)
{
    static char streams[2];
    views cache = views_of(PAGEABLE);
    views out = views_of(PAGEABLE);
    stall_load_into(cache.pools[0], 1);
    request copy = {
        .dst = out.pools[0], .src = cache.pools[0], .count = 1, .options.stream = streams};
    kvf_ticket_release(start(&copy));
    for (int64_t id = 2; id < ITEMS; id++) {
        kvf_ticket_release(copy_item(0, &out, id, &cache, 0));
    }
    copy.dst_ids.values = copy.src_ids.values = &(int64_t){1};
    copy.options.stream = streams + 1;
    assert_finishes(start(&copy));
    copy.options.stream = streams;
    assert_status(kvf_ticket_wait(keep(start(&copy)), 0), KVF_PENDING);
}

static uint64_t comparisons;

WRAPPED(bool, kvf_footprint_meets, (const void *footprint, kvf_range range))
{
    comparisons++;
    return __real_kvf_footprint_meets(footprint, range);
}

TEST(a_submit_does_not_read_the_whole_backlog)
{
    enum { COPIES = 2000 };
    request copy = whole_copy(pool_new(PAGEABLE, COPIES, 1, 8), pool_new(PAGEABLE, COPIES, 1, 8));
    stall_load_into(copy.src, COPIES);
    copy.count = 1;
    comparisons = 0;
    for (int64_t id = 0; id < COPIES; id++) {
        copy.dst_ids.values = copy.src_ids.values = &id;
        kvf_ticket_release(start(&copy));
    }
    assert_in_range(comparisons, COPIES, 40 * COPIES);
    assert_int_equal(counter("in_flight"), COPIES + 1);
    disk_resume();
    assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
    assert_pool(copy.dst);
}

static kvf_range random_range(void)
{
    uint64_t start = random_below(20000);
    return (kvf_range){start, start + random_between(1, one_in(10) ? 300 : 4)};
}

TEST(a_set_of_intervals_agrees_with_a_scan)
{
    enum { NODES = 3000 };
    kvf_interval *nodes = scratch(NODES * sizeof *nodes);
    kvf_interval_set set = {0};
    for (uint64_t sequence = 1; sequence < 3 * NODES; sequence++) {
        kvf_interval *node = &nodes[random_below(NODES)];
        if (node->sequence != 0) {
            kvf_interval_set_remove(&set, node);
            node->sequence = 0;
        } else {
            *node = (kvf_interval){.range = random_range(), .sequence = sequence};
            kvf_interval_set_insert(&set, node);
        }
        kvf_range range = random_range();
        uint64_t limit = sequence - random_below(kvf_min(sequence, 500));
        uint64_t newest = 0;
        for (node = nodes; node < nodes + NODES; node++) {
            bool meets = node->range.start < range.end && range.start < node->range.end;
            newest = meets && node->sequence <= limit ? kvf_max(newest, node->sequence) : newest;
        }
        const kvf_interval *found = kvf_interval_set_newest(&set, range, limit, NULL);
        assert_int_equal(found != NULL ? found->sequence : 0, newest);
    }
    assert_non_null(set.buckets);
    for (kvf_interval *node = nodes; node < nodes + NODES; node++) {
        if (node->sequence != 0) {
            kvf_interval_set_remove(&set, node);
        }
    }
    assert_null(set.rest);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(random_backlogs_keep_order_through_pools_and_spans_over_the_same_bytes),
        CASE(other_bytes_of_the_same_memory_pass_a_stalled_copy),
        CASE(other_items_pass_a_long_backlog),
        CASE(with_no_accelerator_a_stream_keeps_its_order_behind_a_long_backlog),
        CASE(a_submit_does_not_read_the_whole_backlog),
        CASE(a_set_of_intervals_agrees_with_a_scan),
    };
    return run_suite("order", NO_DRIVER, tests, COUNT_OF(tests));
}
