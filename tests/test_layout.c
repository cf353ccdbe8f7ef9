/* The proof that a pool's items are apart, which spares each copy an exact and slow check. */
#include "core/layout.h"
#include "support/rig.h"

enum { MOST_PLANES = 64, ROOM = 4096 };

static bool may_overlap(const kvf_plane *planes, uint32_t count, uint64_t items)
{
    kvf_layout layout;
    assert_ok(kvf_layout_init(&layout, planes, count, items));
    bool found = layout.may_overlap;
    kvf_layout_free(&layout);
    return found;
}

static bool really_overlaps(const kvf_plane *planes, uint32_t count, uint64_t items)
{
    bool taken[ROOM] = {0};
    for (const kvf_plane *p = planes; p < planes + count; p++) {
        for (uint64_t i = 0; i < items * p->segments * p->segment_bytes; i++) {
            uint64_t segment = i / p->segment_bytes;
            uint64_t item = segment / p->segments;
            uint64_t at = p->base + item / p->page_items * p->page_stride +
                          item % p->page_items * p->item_stride +
                          segment % p->segments * p->segment_stride + i % p->segment_bytes;
            require(at < ROOM, "the case is too large");
            if (taken[at]) {
                return true;
            }
            taken[at] = true;
        }
    }
    return false;
}

/* A tensor of six axes in any order: three are the planes, and the rest a plane's own. */
TEST(every_view_of_a_dense_tensor_is_proved_apart)
{
    enum { PAGES, ITEMS, SEGMENTS, OUTER, MIDDLE, INNER, AXES };
    for (uint64_t round = 0; round < 5 * rig.rounds; round++) {
        int64_t order[AXES] = {PAGES, ITEMS, SEGMENTS, OUTER, MIDDLE, INNER};
        uint64_t counts[AXES];
        uint64_t strides[AXES];
        uint64_t bytes = random_between(1, 3);
        shuffle(order, AXES);
        for (uint64_t i = 0, stride = bytes; i < AXES; i++) {
            counts[order[i]] = random_between(1, 4);
            strides[order[i]] = stride + random_below(2);
            stride = strides[order[i]] * counts[order[i]];
        }
        kvf_plane planes[MOST_PLANES];
        uint32_t count = (uint32_t)(counts[OUTER] * counts[MIDDLE] * counts[INNER]);
        for (uint32_t i = 0; i < count; i++) {
            planes[i] = (kvf_plane){.base = i % counts[INNER] * strides[INNER] +
                                            i / counts[INNER] % counts[MIDDLE] * strides[MIDDLE] +
                                            i / counts[INNER] / counts[MIDDLE] * strides[OUTER],
                                    .page_items = counts[ITEMS],
                                    .page_stride = strides[PAGES],
                                    .item_stride = strides[ITEMS],
                                    .segments = counts[SEGMENTS],
                                    .segment_bytes = bytes,
                                    .segment_stride = strides[SEGMENTS]};
        }
        describe_case("round %llu", (unsigned long long)round);
        assert_false(may_overlap(planes, count, counts[PAGES] * counts[ITEMS]));
    }
}

TEST(columns_of_unequal_width_are_proved_apart)
{
    kvf_plane planes[] = {
        {.item_stride = 528, .segments = 4, .segment_bytes = 128, .segment_stride = 132},
        {.base = 128,
         .item_stride = 528,
         .segments = 4,
         .segment_bytes = 4,
         .segment_stride = 132}};
    assert_false(may_overlap(planes, 2, 9));
    planes[1].segment_bytes = 5;
    assert_true(may_overlap(planes, 2, 9));
}

TEST(what_overlaps_is_never_proved_apart)
{
    uint64_t proved = 0;
    uint64_t rounds = 100 * rig.rounds;
    for (uint64_t round = 0; round < rounds; round++) {
        kvf_plane planes[4];
        uint32_t count = (uint32_t)random_between(1, COUNT_OF(planes));
        uint64_t items = random_between(1, 6);
        for (uint32_t i = 0; i < count; i++) {
            planes[i] = i > 0 && !one_in(8) ? planes[0]
                                            : (kvf_plane){.page_items = random_between(1, 3),
                                                          .page_stride = random_below(80),
                                                          .item_stride = random_below(30),
                                                          .segments = random_between(1, 3),
                                                          .segment_stride = random_below(12)};
            planes[i].base = random_below(40);
            planes[i].segment_bytes = random_between(1, 3);
        }
        if (!may_overlap(planes, count, items)) {
            describe_case("round %llu", (unsigned long long)round);
            assert_false(really_overlaps(planes, count, items));
            proved += count > 1;
        }
    }
    assert_true(proved > rounds / 50);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(every_view_of_a_dense_tensor_is_proved_apart),
        CASE(columns_of_unequal_width_are_proved_apart),
        CASE(what_overlaps_is_never_proved_apart),
    };
    return run_suite("layout", NO_DRIVER, tests, COUNT_OF(tests));
}
