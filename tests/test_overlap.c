/* A copy is refused exactly when it would write a byte twice, or write one that it reads. Layouts
 * with arbitrary strides in a small memory are compared with a count of each byte's uses. */
#include "support/model.h"

#include <fcntl.h>
#include <string.h>

enum { MEMORY_BYTES = 4096, MAX_SPANS = 40 };
enum { WRITTEN = 1, READ = 2 };

typedef struct uses {
    uint8_t of_byte[MEMORY_BYTES];
    bool clash;
} uses;

static void use(uses *seen, uint64_t start, uint64_t bytes, uint8_t kind)
{
    require(start + bytes <= MEMORY_BYTES, "the case leaves the memory");
    for (uint64_t at = start; at < start + bytes; at++) {
        seen->clash |= (seen->of_byte[at] & (kind == WRITTEN ? WRITTEN | READ : WRITTEN)) != 0;
        seen->of_byte[at] |= kind;
    }
}

static void use_items(uses *seen, const request *copy, const model_pool *pool, const id_list *ids,
                      uint8_t kind)
{
    for (const kvf_plane *plane = pool->planes; plane < pool->planes + pool->plane_count; plane++) {
        uint64_t page = plane->page_items != 0 ? plane->page_items : pool->items;
        for (uint64_t i = 0; i < copy->count * plane->segments; i++) {
            uint64_t id = (uint64_t)id_at(ids, i / plane->segments);
            use(seen,
                plane->base + id / page * plane->page_stride + id % page * plane->item_stride +
                    i % plane->segments * plane->segment_stride,
                plane->segment_bytes, kind);
        }
    }
}

/* Near a multiple of the segment, where layouts begin and cease to overlap. */
static uint64_t random_stride(uint64_t segment_bytes)
{
    return segment_bytes * (random_below(4) << random_below(5)) + (one_in(6) ? random_below(3) : 0);
}

static void open_tangled_pool(model_pool *pool, buffer *memory, uint32_t planes, kvf_plane plane)
{
    *pool = (model_pool){.items = 6, .plane_count = planes, .stripes = 1, .buffers = {memory}};
    uint64_t plane_stride = random_stride(plane.segment_bytes);
    uint64_t base = one_in(2) ? random_below(32) : random_below(1000);
    for (uint32_t i = 0; i < planes; i++) {
        if (i == 0 || one_in(8)) {
            plane.page_items = random_below(5);
            plane.page_stride = random_stride(plane.segment_bytes);
            plane.item_stride = random_stride(plane.segment_bytes);
            plane.segment_stride = random_stride(plane.segment_bytes);
        }
        plane.base = base + i * plane_stride + one_in(10);
        pool->planes[i] = plane;
    }
    pool_open(pool, 0);
}

static void assert_both_outcomes(uint64_t refused, uint64_t rounds)
{
    assert_in_range(refused, rounds / 10, rounds - rounds / 10);
}

TEST(random_pools)
{
    static model_pool pools[2];
    buffer *memory = buffer_new(PAGEABLE, MEMORY_BYTES);
    uint64_t rounds = 25 * rig.rounds;
    uint64_t refused = 0;
    for (uint64_t round = 0; round < rounds; round++) {
        describe_case("seed %llu, round %llu", (unsigned long long)rig.seed,
                      (unsigned long long)round);
        kvf_plane plane = {.segments = random_between(1, 3)};
        plane.segment_bytes = random_between(1, 4);
        uint32_t planes = (uint32_t)random_between(1, 3);
        int sides = one_in(3) ? 1 : 2;
        int64_t ids[2][6] = {{0, 1, 2, 3, 4, 5}};
        shuffle(ids[0], 6);
        for (int side = 0; side < sides; side++) {
            open_tangled_pool(&pools[side], memory, planes, plane);
        }
        request copy = {&pools[0], &pools[sides - 1], .count = random_between(1, 4),
                        .dst_ids.values = ids[0], .src_ids.values = ids[1]};
        for (uint64_t i = 0; i < copy.count; i++) {
            ids[1][i] = one_in(4) ? (int64_t)random_below(6) : ids[0][5 - i];
        }
        uses seen = {0};
        use_items(&seen, &copy, copy.dst, &copy.dst_ids, WRITTEN);
        use_items(&seen, &copy, copy.src, &copy.src_ids, READ);
        refused += seen.clash;
        if (seen.clash) {
            assert_refused(&copy, KVF_ERROR_INVALID, "overlap");
        } else {
            assert_copy(&copy);
        }
        for (int side = 0; side < sides; side++) {
            assert_ok(kvf_pool_close(rig.context, pools[side].handle));
        }
        buffer_refill(memory, MEMORY_BYTES);
    }
    assert_both_outcomes(refused, rounds);
}

/* Mostly on a grid, as an engine's blocks are. */
static uint64_t random_start(uint64_t longest, uint64_t odds_of_a_shift)
{
    return random_below(MEMORY_BYTES / longest - 1) * longest +
           (one_in(odds_of_a_shift) ? random_below(longest) : 0);
}

static void copy_random_spans(memory_kind kind, uint64_t rounds)
{
    buffer *memory = buffer_new(kind, MEMORY_BYTES);
    const int32_t two_fds[] = {memory->fd,
                               kind == IN_FILE ? open_for_test(memory->path, O_RDWR) : -1};
    uint64_t refused = 0;
    for (uint64_t round = 0; round < rounds; round++) {
        describe_case("seed %llu, round %llu", (unsigned long long)rig.seed,
                      (unsigned long long)round);
        uint64_t starts[2][MAX_SPANS];
        uint64_t bytes[MAX_SPANS];
        int32_t fds[2][MAX_SPANS];
        uint64_t count = random_between(1, MAX_SPANS);
        uint64_t longest = random_between(1, 1 + 4000 / (count * count + 8));
        uint64_t odds = one_in(2) ? 3 : 1000;
        bool equal = one_in(2);
        uses seen = {0};
        for (uint64_t i = 0; i < count; i++) {
            bytes[i] = equal ? longest : random_between(0, longest);
            for (int side = 0; side < 2; side++) {
                uint64_t start = random_start(longest, odds);
                use(&seen, start, bytes[i], side == 0 ? WRITTEN : READ);
                starts[side][i] = memory->address + start;
                fds[side][i] = RANDOM_OF(two_fds);
            }
        }
        kvf_spans dst = {sizeof dst, place_of(kind), starts[0], fds[0]};
        kvf_spans src = {sizeof src, place_of(kind), starts[1], fds[1]};
        assert_status(kvf_copy_spans(rig.context, &dst, &src, bytes, count, NULL, NULL),
                      seen.clash ? KVF_ERROR_INVALID : KVF_OK);
        assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
        for (uint64_t i = 0; i < count && !seen.clash; i++) {
            memcpy(memory->model + (starts[0][i] - memory->address),
                   memory->model + (starts[1][i] - memory->address), bytes[i]);
        }
        assert_buffer(memory);
        buffer_refill(memory, MEMORY_BYTES);
        refused += seen.clash;
    }
    assert_both_outcomes(refused, rounds);
}

TEST(random_spans_in_memory)
{
    copy_random_spans(PAGEABLE, 10 * rig.rounds);
}

TEST(random_spans_in_one_file_behind_two_descriptors)
{
    copy_random_spans(IN_FILE, 100 + rig.rounds);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(random_pools),
        CASE(random_spans_in_memory),
        CASE(random_spans_in_one_file_behind_two_descriptors),
    };
    return run_suite("overlap", NO_DRIVER, tests, COUNT_OF(tests));
}
