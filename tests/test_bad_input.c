/* A bad request is refused with its cause, and changes no byte. */
#include "support/model.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/descriptor.h"

static const int64_t first_ids[] = {0, 1, 2};

static request good_copy(void)
{
    request copy = whole_copy(pool_new(PAGEABLE, 39, 2, 100), pool_new(PAGEABLE, 512, 2, 100));
    copy.count = 3;
    return copy;
}

/* Makes a good descriptor, applies the change to it, and expects the refusal. */
#define REFUSES(change, status, words)                                                             \
    do {                                                                                           \
        GOOD;                                                                                      \
        change;                                                                                    \
        assert_error(CALL, status, words);                                                         \
    } while (0)
#define INVALID(change, words) REFUSES(change, KVF_ERROR_INVALID, words)

TEST(a_bad_context_descriptor)
{
    kvf_context *context = NULL;
#define GOOD kvf_context_desc desc = {.size = sizeof desc, .accelerator = KVF_ACCELERATOR_NONE}
#define CALL kvf_context_create(&desc, &context)
    INVALID(desc.size = 0, "size is 0");
    INVALID(desc.size = SIZE_MAX, "size");
    INVALID(desc.accelerator = 77, "77");
    INVALID(desc.flags = 1u << 20, "flags");
    INVALID(desc.favor = 9, "favor is 9");
    INVALID(desc.cpu_threads = 1000000, "1000000");
    INVALID(desc.device_staging_bytes = 4096, "device_staging_bytes is 4096");
    INVALID(desc.host_staging_bytes = UINT64_MAX, "host_staging_bytes");
    INVALID(desc.pin_chunk_bytes = 1, "pin_chunk_bytes");
#undef GOOD
#undef CALL
    assert_null(context);
}

TEST(a_descriptor_of_a_later_version_works_if_its_new_fields_are_zero)
{
    struct {
        kvf_context_desc known;
        uint64_t later;
    } desc = {{.size = sizeof desc, .accelerator = KVF_ACCELERATOR_NONE}, 1};
    assert_ok(destroy_context());
    assert_error(kvf_context_create(&desc.known, &rig.context), KVF_ERROR_INVALID, "does not know");
    desc.later = 0;
    assert_ok(kvf_context_create(&desc.known, &rig.context));
}

TEST(a_descriptor_of_an_earlier_version_works)
{
    struct {
        kvf_spans first;
        uint64_t added;
    } ours = {.added = 7}, theirs = {{sizeof theirs.first, KVF_FILE, NULL, NULL}, 9};
    assert_ok(kvf_read_sized(&ours, sizeof ours, KVF_FIRST_SIZE(ours.first), &theirs, "src"));
    assert_int_equal(ours.first.place, KVF_FILE);
    assert_int_equal(ours.added, 0);

    ours.first.place = KVF_DEVICE;
    assert_ok(kvf_write_sized(&theirs, &ours, sizeof ours, KVF_FIRST_SIZE(ours.first), "info"));
    assert_int_equal(theirs.first.place, KVF_DEVICE);
    assert_int_equal(theirs.first.size, sizeof theirs.first);
    assert_int_equal(theirs.added, 9);
}

TEST(null_arguments)
{
    request copy = good_copy();
    kvf_items items = {sizeof items, copy.dst->handle, first_ids, 3, KVF_INT64, KVF_HOST, 0, 0};
    kvf_pool pool = 0;
    const kvf_status answers[] = {
        kvf_context_create(NULL, NULL),
        kvf_context_synchronize(NULL, 0),
        kvf_context_query(rig.context, NULL),
        kvf_context_counters(rig.context, NULL, 1),
        kvf_address_query(rig.context, 1, NULL),
        kvf_path_query(rig.context, NULL, 0, &(kvf_path_info){.size = sizeof(kvf_path_info)}),
        kvf_path_query(rig.context, rig.directory, 0, NULL),
        kvf_pool_wrap(rig.context, NULL, &pool),
        kvf_pool_create(NULL, NULL, &pool),
        kvf_pool_query(rig.context, copy.dst->handle, NULL),
        kvf_pool_close(rig.context, 0),
        kvf_copy(NULL, &items, &items, NULL, NULL),
        kvf_copy(rig.context, NULL, &items, NULL, NULL),
        kvf_copy(rig.context, &items, NULL, NULL, NULL),
        kvf_copy_spans(rig.context, NULL, NULL, NULL, 1, NULL, NULL),
        kvf_ticket_wait(NULL, 0),
        kvf_ticket_query(NULL, &(kvf_ticket_info){.size = sizeof(kvf_ticket_info)}),
        kvf_ticket_query(keep(start(&copy)), NULL),
    };
    for (size_t i = 0; i < COUNT_OF(answers); i++) {
        describe_case("call %zu", i);
        assert_status(answers[i], KVF_ERROR_INVALID);
    }
    kvf_ticket_release(NULL);
    assert_ok(kvf_context_close(NULL));
}

TEST(a_bad_pool_descriptor)
{
    static char memory[1000];
    kvf_pool pool = 0;
#define GOOD                                                                                       \
    kvf_plane plane = {.base = (uintptr_t)memory, .item_stride = 100, .segment_bytes = 100};       \
    kvf_pool_desc desc = {.size = sizeof desc, .items = 10, .planes = &plane, .plane_count = 1}
#define CALL kvf_pool_wrap(rig.context, &desc, &pool)
    INVALID(desc.place = 9, "place is 9");
    INVALID(desc.place = KVF_FILE, "kvf_pool_create");
    INVALID(desc.items = 0, "items is 0");
    INVALID(desc.items = INT64_MAX, "overflows");
    INVALID(desc.planes = NULL, "planes is NULL");
    INVALID(desc.plane_count = 0, "plane_count is 0");
    INVALID(desc.plane_count = KVF_MAX_PLANES + 1, "65536");
    INVALID(desc.path_count = 1, "not a file");
    INVALID(desc.flags = KVF_POOL_GROW, "flags");
    INVALID(plane.base = 0, "null");
    INVALID(plane.base = UINT64_MAX - 500, "overflows");
    INVALID(plane.segment_bytes = 0, "segment_bytes is 0");
    INVALID(plane.segment_bytes = KVF_MAX_ITEM_BYTES + 1, "overflows");
    INVALID(plane.segments = 1ull << 62, "overflows");
    INVALID(plane.item_stride = (uint64_t)-100, "overflows");
    INVALID((plane.segments = 3, plane.segment_stride = 1ull << 63), "overflows");
    INVALID((plane.page_items = 2, plane.page_stride = 1ull << 62), "overflows");
    REFUSES(desc.place = KVF_DEVICE, KVF_ERROR_UNAVAILABLE, "no accelerator");
    REFUSES(plane.base_entry = plane.base, KVF_ERROR_UNAVAILABLE, "no accelerator");
#undef CALL
#define CALL kvf_pool_create(rig.context, &desc, &pool)
    INVALID(desc.items = 1ull << 60, "overflows");
    INVALID((desc.flags = KVF_POOL_GROW, desc.initial_items = 11), "initial_items is 11");
    INVALID(desc.place = KVF_FILE, "path");
    INVALID((desc.place = KVF_FILE, desc.path_count = 1), "paths");
    REFUSES(desc.items = 1ull << 45, KVF_ERROR_NO_MEMORY, "bytes");
    REFUSES(desc.place = KVF_DEVICE, KVF_ERROR_UNAVAILABLE, "no accelerator");
#undef GOOD
#undef CALL
    assert_int_equal(pool, 0);
}

TEST(a_bad_copy_descriptor)
{
    request copy = good_copy();
#define GOOD                                                                                       \
    kvf_items dst = {sizeof dst, copy.dst->handle, first_ids, 3, KVF_INT64, KVF_HOST, 0, 0};       \
    kvf_items src = {sizeof src, copy.src->handle, first_ids, 3, KVF_INT64, KVF_HOST, 0, 0};       \
    kvf_copy_options options = {.size = sizeof options}
#define CALL kvf_copy(rig.context, &dst, &src, &options, NULL)
    INVALID(dst.size = 8, "dst.size is 8");
    INVALID(options.size = 0, "options.size is 0");
    INVALID(src.count = 2, "2");
    INVALID(dst.count = 0, "3");
    INVALID(dst.count = src.count = KVF_MAX_COUNT + 1, "67108864");
    INVALID(dst.count = src.count = UINT64_MAX, "count");
    INVALID(src.ids = NULL, "src.ids");
    INVALID(dst.id_type = 5, "dst.id_type");
    INVALID(src.id_place = KVF_FILE, "src.id_place");
    INVALID(dst.first_plane = src.first_plane = 3, "plane");
    INVALID(dst.first_plane = src.first_plane = 2, "first_plane is 2");
    INVALID(dst.plane_count = src.plane_count = 3, "plane");
    INVALID((dst.first_plane = 1, dst.plane_count = UINT32_MAX), "plane");
    INVALID(dst.plane_count = 1, "plane");
    INVALID(options.route = 42, "route");
    INVALID(options.io = 42, "io");
    INVALID(options.flags = 1u << 30, "flags");
    REFUSES(options.route = KVF_ROUTE_DMA, KVF_ERROR_UNAVAILABLE, "dma");
    REFUSES(options.route = KVF_ROUTE_FILE, KVF_ERROR_UNAVAILABLE, "file");
    REFUSES(src.id_place = KVF_DEVICE, KVF_ERROR_UNAVAILABLE, "");
#undef GOOD
#undef CALL
    assert_int_equal(counter("copies"), 0);
    assert_int_equal(counter("refused_copies"), 20);
    assert_pool(copy.dst);
    assert_copy(&copy);
}

TEST(ids_that_run_past_a_pool_of_39_blocks)
{
    request copy = good_copy();
    for (kvf_id_type type = KVF_INT64; type <= KVF_INT32; type++) {
        copy.dst_ids = (id_list){(const int64_t[]){0, 38, 39}, type, PAGEABLE};
        assert_refused(&copy, KVF_ERROR_RANGE, "dst.ids[2] is 39");
        assert_refused(&copy, KVF_ERROR_RANGE, "39 items");
        copy.dst_ids.values = (const int64_t[]){0, -1, 2};
        assert_refused(&copy, KVF_ERROR_RANGE, "dst.ids[1] is -1");
        copy.dst_ids.values = (const int64_t[]){511, 1, 2};
        assert_refused(&copy, KVF_ERROR_RANGE, "dst.ids[0] is 511");
    }
    copy.dst_ids = (id_list){0};
    copy.src_ids = (id_list)IDS(0, 1, (1LL << 32) + 2);
    assert_refused(&copy, KVF_ERROR_RANGE, "src.ids[2] is 4294967298");
    copy.src_ids = (id_list)IDS(0, INT64_MIN, 2);
    assert_refused(&copy, KVF_ERROR_RANGE, "src.ids[1]");
}

TEST(negative_ids_are_skipped_on_request)
{
    request copy = good_copy();
    copy.options.flags = KVF_COPY_SKIP_NEGATIVE;
    copy.dst_ids = (id_list)IDS(5, 5, -1);
    copy.src_ids = (id_list)IDS(-7, 1, 2);
    assert_copy(&copy);
    assert_int_equal(counter("bytes"), 200);
    copy.dst_ids = (id_list)IDS(-1, -1, -1);
    assert_finishes(start(&copy));
    copy.dst_ids = (id_list)IDS(-1, 39, 0);
    assert_refused(&copy, KVF_ERROR_RANGE, "dst.ids[1] is 39");
}

TEST(an_empty_request_succeeds)
{
    request copy = good_copy();
    kvf_items dst = {.size = sizeof dst, .pool = copy.dst->handle};
    kvf_items src = {.size = sizeof src, .pool = copy.src->handle};
    kvf_spans spans = {.size = sizeof spans};
    kvf_ticket *tickets[2];
    assert_ok(kvf_copy(rig.context, &dst, &src, NULL, &tickets[0]));
    assert_ok(kvf_copy_spans(rig.context, &spans, &spans, NULL, 0, NULL, &tickets[1]));
    for (size_t i = 0; i < COUNT_OF(tickets); i++) {
        assert_ok(kvf_ticket_wait(keep(tickets[i]), 0));
        assert_int_equal(ticket_info(tickets[i]).route, KVF_ROUTE_AUTO);
        assert_int_equal(ticket_info(tickets[i]).bytes, 0);
    }
    assert_pool(copy.dst);
}

TEST(planes_that_do_not_match)
{
    request copy = good_copy();
    copy.src = pool_new(PAGEABLE, 39, 3, 100);
    assert_refused(&copy, KVF_ERROR_INVALID, "planes");
    copy.src = pool_describe(PAGEABLE, 39, 2, 100);
    copy.src->planes[1].segment_bytes = 96;
    pool_open(copy.src, 0);
    assert_refused(&copy, KVF_ERROR_INVALID, "96");
    copy.plane_count = 1;
    assert_copy(&copy);
}

TEST(each_side_has_a_plane_range_of_its_own)
{
    request copy = whole_copy(pool_new(PAGEABLE, 3, 2, 100), pool_new(PAGEABLE, 3, 5, 100));
    kvf_items dst = {sizeof dst, copy.dst->handle, first_ids, 3, KVF_INT64, KVF_HOST, 0, 0};
    kvf_items src = {sizeof src, copy.src->handle, first_ids, 3, KVF_INT64, KVF_HOST, 2, 2};
    assert_ok(kvf_copy(rig.context, &dst, &src, NULL, NULL));
    assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
    memcpy(copy.dst->buffers[0]->model + copy.dst->planes[0].base,
           copy.src->buffers[0]->model + copy.src->planes[2].base, 600);
    assert_pool(copy.dst);
}

TEST(a_closed_foreign_or_read_only_pool)
{
    request copy = good_copy();
    assert_ok(kvf_pool_close(rig.context, copy.dst->handle));
    assert_refused(&copy, KVF_ERROR_INVALID, "closed");
    assert_error(kvf_pool_close(rig.context, copy.dst->handle), KVF_ERROR_INVALID, "closed");
    pool_open(copy.dst, KVF_POOL_READ_ONLY);
    assert_refused(&copy, KVF_ERROR_INVALID, "read-only");
    use_context(small_staging());
    pool_open(copy.dst, 0);
    assert_refused(&copy, KVF_ERROR_INVALID, "not a pool of this context");
}

TEST(a_byte_that_is_written_twice)
{
    request copy = good_copy();
    copy.dst_ids = (id_list)IDS(7, 3, 7);
    assert_refused(&copy, KVF_ERROR_INVALID, "dst.ids[0] and dst.ids[2] are both 7");
    copy.dst = pool_new(PAGEABLE, 100000, 2, 1);
    copy.src = pool_new(PAGEABLE, 3, 2, 1);
    assert_refused(&copy, KVF_ERROR_INVALID, "dst.ids[0] and dst.ids[2] are both 7");

    copy = good_copy();
    copy.dst = pool_describe(PAGEABLE, 39, 2, 100);
    copy.dst->planes[0].item_stride = 99;
    pool_open(copy.dst, 0);
    copy.dst_ids = (id_list)IDS(7, 3, 8);
    assert_refused(&copy, KVF_ERROR_INVALID, "overlap");
    copy.dst_ids = (id_list)IDS(7, 3, 9);
    assert_copy(&copy);
}

TEST(a_byte_that_is_read_and_written)
{
    request copy = good_copy();
    copy.src = copy.dst;
    copy.dst_ids = (id_list)IDS(10, 11, 2);
    copy.src_ids = (id_list)IDS(2, 20, 21);
    assert_refused(&copy, KVF_ERROR_INVALID, "overlap");

    model_pool *shifted = scratch(sizeof *shifted);
    *shifted = *copy.dst;
    shifted->planes[0].base += 50;
    pool_open(shifted, 0);
    copy.src = shifted;
    copy.src_ids = (id_list)IDS(9, 20, 21);
    assert_refused(&copy, KVF_ERROR_INVALID, "overlap");
    copy.src_ids = (id_list)IDS(8, 20, 21);
    assert_copy(&copy);
}

TEST(two_pools_over_one_file_are_checked_for_overlap)
{
    request copy = {pool_new(IN_FILE, 8, 1, 100), scratch(sizeof(model_pool)), .count = 2};
    *copy.src = *copy.dst;
    pool_open(copy.src, 0);
    copy.src_ids = (id_list)IDS(1, 2);
    assert_refused(&copy, KVF_ERROR_INVALID, "overlap");
    copy.src_ids = (id_list)IDS(2, 3);
    assert_copy(&copy);
}

TEST(bad_spans)
{
    buffer *memory = buffer_new(PAGEABLE, 1000);
    buffer *file = buffer_new(IN_FILE, 1000);
    const uint64_t at = memory->address;
    const int32_t fds[] = {file->fd, open_for_test(file->path, O_RDWR)};
#define GOOD                                                                                       \
    uint64_t to[] = {at, at + 100}, from[] = {at + 500, at + 600}, bytes[] = {100, 100};           \
    kvf_spans dst = {sizeof dst, KVF_HOST, to, NULL}, src = {sizeof src, KVF_HOST, from, NULL}
#define CALL kvf_copy_spans(rig.context, &dst, &src, bytes, 2, NULL, NULL)
#define TO_FILE(first, second)                                                                     \
    dst.place = KVF_FILE, dst.fds = fds, to[0] = (first), to[1] = (second)
    INVALID(dst.place = 3, "dst.place");
    INVALID(src.starts = NULL, "src.starts");
    INVALID(src.place = KVF_FILE, "src.fds");
    INVALID(to[1] = 0, "null");
    INVALID(bytes[1] = (uint64_t)-100, "sizes[1]");
    INVALID(from[1] = UINT64_MAX - 50, "[1]");
    INVALID(to[1] = at + 99, "overlap");
    INVALID(from[0] = at + 199, "overlap");
    INVALID((TO_FILE(0, KVF_MAX_FILE_BYTES)), "[1]");
    INVALID((TO_FILE(0, (uint64_t)-4096)), "[1]");
    INVALID((TO_FILE(0, 99)), "overlap");
    REFUSES(dst.place = KVF_DEVICE, KVF_ERROR_UNAVAILABLE, "no accelerator");
#undef CALL
#define CALL kvf_copy_spans(rig.context, &dst, &src, count > 2 ? bytes : NULL, count, NULL, NULL)
    INVALID(uint64_t count = 2, "sizes is NULL");
    INVALID(uint64_t count = KVF_MAX_COUNT + 1, "67108864");
#undef GOOD
#undef CALL
    assert_buffer(memory);
    assert_buffer(file);
}

static kvf_status open_files(const char *const *paths, uint32_t count, uint64_t items,
                             uint32_t flags)
{
    kvf_pool pool = 0;
    kvf_pool_desc desc = {.size = sizeof desc,
                          .place = KVF_FILE,
                          .items = items,
                          .planes = &(kvf_plane){.segment_bytes = 4096},
                          .plane_count = 1,
                          .flags = flags,
                          .paths = paths,
                          .path_count = count};
    return kvf_pool_create(rig.context, &desc, &pool);
}

TEST(a_missing_directory_is_named_and_leaves_no_file)
{
    char missing[600];
    snprintf(missing, sizeof missing, "%s/kv.bin", new_path());
    const char *paths[] = {new_path(), missing};
    assert_error(open_files(paths, 2, 8, 0), KVF_ERROR_IO, missing);
    assert_int_equal(access(paths[0], F_OK), -1);
    kvf_path_info info = {.size = sizeof info};
    assert_error(kvf_path_query(rig.context, missing, 0, &info), KVF_ERROR_IO, "No such file");
    assert_int_equal(kvf_last_os_error(), ENOENT);
    assert_error(kvf_path_query(rig.context, rig.directory, 2, &info), KVF_ERROR_INVALID, "flags");
    assert_int_equal(kvf_last_os_error(), 0);
}

TEST(a_path_that_cannot_hold_the_pool)
{
    const char *paths[] = {new_path(), NULL};
    assert_error(open_files(paths, 1, 8, KVF_POOL_READ_ONLY), KVF_ERROR_IO, paths[0]);
    assert_error(open_files(paths, 2, 8, 0), KVF_ERROR_INVALID, "paths[1]");
    assert_error(open_files(paths, KVF_MAX_FILES + 1, 8, 0), KVF_ERROR_INVALID, "1024");
    assert_error(open_files(paths, 1, 1ull << 40, 0), KVF_ERROR_INVALID, "bytes");
    assert_error(open_files(paths, 1, 8, KVF_POOL_BUFFERED | KVF_POOL_DIRECT), KVF_ERROR_INVALID,
                 "flags");
    paths[1] = paths[0];
    assert_error(open_files(paths, 2, 8, 0), KVF_ERROR_INVALID, "same file");
    assert_int_equal(access(paths[0], F_OK), -1);
    assert_error(open_files(&rig.directory, 1, 8, 0), KVF_ERROR_IO, rig.directory);

    assert_int_equal(mkfifo(paths[0], 0600), 0);
    assert_error(open_files(paths, 1, 8, KVF_POOL_READ_ONLY), KVF_ERROR_IO, paths[0]);
}

TEST(an_existing_file_is_never_truncated)
{
    buffer *file = buffer_new(IN_FILE, 5 * 4096 + 1);
    const char *path = file->path;
    assert_error(open_files(&path, 1, 6, 0), KVF_ERROR_INVALID, "20481");
    assert_error(open_files(&path, 1, 6, 0), KVF_ERROR_INVALID, "24576");
    assert_ok(open_files(&path, 1, 2, 0));
    assert_ok(destroy_context());
    assert_int_equal(lseek(file->fd, 0, SEEK_END), file->bytes);
    assert_buffer(file);
}

TEST(a_copy_whose_size_overflows)
{
    enum { PLANES = 4096, IDS = 4096 };
    kvf_plane *planes = scratch(PLANES * sizeof *planes);
    for (uint32_t i = 0; i < PLANES; i++) {
        planes[i] = (kvf_plane){.base = 4096, .segment_bytes = KVF_MAX_ITEM_BYTES};
    }
    kvf_pool_desc desc = {.size = sizeof desc, .items = 1, .planes = planes, .plane_count = PLANES};
    kvf_items items = {.size = sizeof items, .ids = scratch(IDS * sizeof(int64_t)), .count = IDS};
    assert_ok(kvf_pool_wrap(rig.context, &desc, &items.pool));
    assert_error(kvf_copy(rig.context, &items, &items, NULL, NULL), KVF_ERROR_INVALID, "overflows");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_bad_context_descriptor),
        CASE(a_descriptor_of_a_later_version_works_if_its_new_fields_are_zero),
        CASE(a_descriptor_of_an_earlier_version_works),
        CASE(null_arguments),
        CASE(a_bad_pool_descriptor),
        CASE(a_bad_copy_descriptor),
        CASE(ids_that_run_past_a_pool_of_39_blocks),
        CASE(negative_ids_are_skipped_on_request),
        CASE(an_empty_request_succeeds),
        CASE(planes_that_do_not_match),
        CASE(each_side_has_a_plane_range_of_its_own),
        CASE(a_closed_foreign_or_read_only_pool),
        CASE(a_byte_that_is_written_twice),
        CASE(a_byte_that_is_read_and_written),
        CASE(two_pools_over_one_file_are_checked_for_overlap),
        CASE(bad_spans),
        CASE(a_missing_directory_is_named_and_leaves_no_file),
        CASE(a_path_that_cannot_hold_the_pool),
        CASE(an_existing_file_is_never_truncated),
        CASE(a_copy_whose_size_overflows),
    };
    return run_suite("bad_input", NO_DRIVER, tests, COUNT_OF(tests));
}
