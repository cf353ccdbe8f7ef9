/* Making a pool's file: its name is durable, and a kill at any step leaves a file that works. */
#include "support/model.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { ITEMS = 8, ITEM_BYTES = 8192 };

static int steps_to_live; /* 0: for good */
static int directory_error;
static ino_t synced_directory;

static bool is_last_step(void)
{
    return steps_to_live > 0 && --steps_to_live == 0;
}

static void take_step(void)
{
    if (is_last_step()) {
        raise(SIGKILL);
    }
}

WRAPPED(int, fsync, (int fd))
{
    take_step();
    struct stat facts;
    if (fstat(fd, &facts) == 0 && S_ISDIR(facts.st_mode)) {
        synced_directory = facts.st_ino;
    }
    errno = directory_error;
    return directory_error != 0 ? -1 : __real_fsync(fd);
}

WRAPPED(int, fdatasync, (int fd))
{
    take_step();
    return __real_fdatasync(fd);
}

WRAPPED(int, ftruncate64, (int fd, off_t bytes))
{
    take_step();
    return __real_ftruncate64(fd, bytes);
}

WRAPPED(ssize_t, pwritev64, (int fd, const struct iovec *parts, int count, off_t offset))
{
    take_step();
    return __real_pwritev64(fd, parts, count, offset);
}

static uint64_t allocated_bytes;
static bool disk_is_small, lacks_attributes;

WRAPPED(int, fstatvfs64, (int fd, struct statvfs *system))
{
    int result = __real_fstatvfs64(fd, system);
    system->f_bfree = disk_is_small ? GIB / system->f_frsize : system->f_bfree;
    return result;
}

WRAPPED(int, fsetxattr, (int fd, const char *name, const void *value, size_t bytes, int flags))
{
    take_step();
    errno = ENOTSUP;
    return lacks_attributes ? -1 : __real_fsetxattr(fd, name, value, bytes, flags);
}

WRAPPED(int, fallocate64, (int fd, int mode, off_t offset, off_t bytes))
{
    allocated_bytes += (uint64_t)bytes;
    if (disk_is_small) {
        return 0;
    }
    if (is_last_step()) {
        __real_fallocate64(fd, mode, offset, bytes / 2);
        raise(SIGKILL);
    }
    return __real_fallocate64(fd, mode, offset, bytes);
}

static kvf_status create(kvf_context *context, const char *const paths[2], kvf_packing packed,
                         kvf_pool *pool)
{
    kvf_pool_desc desc = {.size = sizeof desc,
                          .place = KVF_FILE,
                          .items = ITEMS,
                          .planes = &(kvf_plane){.segment_bytes = ITEM_BYTES},
                          .plane_count = 1,
                          .paths = paths,
                          .path_count = 2,
                          .packed = packed};
    return kvf_pool_create(context, &desc, pool);
}

static bool is_killed_at(int step, const char *const paths[2], kvf_packing packed)
{
    assert_ok(destroy_context());
    pid_t child = fork();
    if (child == 0) {
        kvf_context *context = NULL;
        kvf_context_desc desc = {.size = sizeof desc, .accelerator = KVF_ACCELERATOR_NONE};
        steps_to_live = step;
        _exit(kvf_context_create(&desc, &context) != KVF_OK ||
              create(context, paths, packed, &(kvf_pool){0}) != KVF_OK);
    }
    int outcome = 0;
    assert_int_equal(waitpid(child, &outcome, 0), child);
    assert_true(WIFSIGNALED(outcome) ? WTERMSIG(outcome) == SIGKILL : outcome == 0);
    use_context(small_staging());
    return WIFSIGNALED(outcome);
}

static void assert_keeps_items(kvf_pool file)
{
    model_pool *source = pool_new(PAGEABLE, ITEMS, 1, ITEM_BYTES);
    model_pool *target = pool_new(PAGEABLE, ITEMS, 1, ITEM_BYTES);
    model_pool middle = *source;
    middle.handle = file;
    request store = whole_copy(&middle, source);
    request load = whole_copy(target, &middle);
    assert_ok(submit(&store, NULL));
    assert_finishes(start(&load));
    assert_pool(target);
}

TEST(a_kill_at_any_step_of_making_a_file_leaves_one_that_opens)
{
    for (kvf_packing packed = KVF_PACKING_NONE; packed <= KVF_PACKING_BF16; packed++) {
        int step = 0;
        for (bool killed = true; killed;) {
            describe_case("packing %s, step %d", kvf_packing_name(packed), ++step);
            const char *paths[] = {new_path(), new_path()};
            killed = is_killed_at(step, paths, packed);
            kvf_pool pool = 0;
            assert_ok(create(rig.context, paths, packed, &pool));
            assert_keeps_items(pool);
        }
        assert_true(step - 1 >= (packed == KVF_PACKING_NONE ? 7 : 11));
    }
}

TEST(a_short_file_that_is_no_label_is_not_taken_for_an_unfinished_one)
{
    for (uint64_t bytes = 8; bytes <= 4096; bytes *= 8) {
        const buffer *other = buffer_new(IN_FILE, bytes);
        const char *paths[] = {other->path, buffer_new(IN_FILE, MIB)->path};
        assert_error(create(rig.context, paths, KVF_PACKING_BF16, &(kvf_pool){0}),
                     KVF_ERROR_INVALID, bytes < 4096 ? "too small" : "not a packed pool");
        assert_int_equal(lseek(other->fd, 0, SEEK_END), bytes);
        assert_buffer(other);
    }
}

TEST(the_directory_of_a_new_file_is_synced_where_it_can_be)
{
    static const int errors[] = {0, EINVAL, EIO};
    struct stat directory;
    assert_int_equal(stat(rig.directory, &directory), 0);
    for (size_t i = 0; i < COUNT_OF(errors); i++) {
        const char *paths[] = {new_path(), new_path()};
        synced_directory = 0;
        directory_error = errors[i];
        kvf_status status = create(rig.context, paths, KVF_PACKING_NONE, &(kvf_pool){0});
        directory_error = 0;
        assert_int_equal(synced_directory, directory.st_ino);
        if (errors[i] == EIO) {
            assert_error(status, KVF_ERROR_IO, "cannot sync the directory");
            assert_int_equal(access(paths[0], F_OK), -1);
        } else {
            assert_ok(status);
        }
    }
}

static void make_and_close(const char *const paths[2], kvf_packing packed)
{
    kvf_pool pool = 0;
    assert_ok(create(rig.context, paths, packed, &pool));
    assert_ok(kvf_pool_close(rig.context, pool));
}

TEST(a_packed_file_that_was_cut_short_is_not_taken_for_an_unfinished_one)
{
    static const off_t sizes[] = {4097, 4096, 1000, 49, 47};
    const char *paths[] = {new_path(), new_path()};
    make_and_close(paths, KVF_PACKING_BF16);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        assert_int_equal(truncate(paths[1], sizes[i]), 0);
        assert_error(create(rig.context, paths, KVF_PACKING_BF16, &(kvf_pool){0}),
                     KVF_ERROR_INVALID, "too small");
    }
}

TEST(a_packed_file_is_not_opened_as_a_plain_one)
{
    const char *paths[] = {new_path(), new_path()};
    make_and_close(paths, KVF_PACKING_BF16);
    assert_error(create(rig.context, paths, KVF_PACKING_NONE, &(kvf_pool){0}), KVF_ERROR_INVALID,
                 "is a packed pool");
}

TEST(a_stripe_that_is_missing_is_made_anew_only_with_the_rest)
{
    for (int i = 0; i < 4; i++) {
        kvf_packing packed = i < 2 ? KVF_PACKING_NONE : KVF_PACKING_BF16;
        const char *paths[] = {new_path(), new_path()};
        const char *lost = paths[i % 2];
        make_and_close(paths, packed);
        assert_int_equal(unlink(lost), 0);
        assert_error(create(rig.context, paths, packed, &(kvf_pool){0}), KVF_ERROR_IO,
                     "is missing");
        assert_int_equal(access(lost, F_OK), -1);
        assert_int_equal(unlink(paths[!(i % 2)]), 0);
        make_and_close(paths, packed);
    }
}

/* A power cut can keep the size of a later file, and lose that of the first. */
TEST(a_first_stripe_that_holds_only_its_label_still_belongs_to_the_rest)
{
    const char *paths[] = {new_path(), new_path()};
    make_and_close(paths, KVF_PACKING_BF16);
    assert_int_equal(truncate(paths[0], 48), 0);
    kvf_pool pool = 0;
    assert_ok(create(rig.context, paths, KVF_PACKING_BF16, &pool));
    assert_keeps_items(pool);
}

TEST(a_file_that_cannot_fit_is_refused_before_it_fills_the_disk)
{
    const char *path = new_path();
    kvf_pool_desc desc = {.size = sizeof desc,
                          .place = KVF_FILE,
                          .items = 2,
                          .planes = &(kvf_plane){.segment_bytes = GIB},
                          .plane_count = 1,
                          .paths = &path,
                          .path_count = 1};
    allocated_bytes = 0;
    disk_is_small = true;
    kvf_status status = kvf_pool_create(rig.context, &desc, &(kvf_pool){0});
    disk_is_small = false;
    assert_error(status, KVF_ERROR_IO, strerror(ENOSPC));
    assert_in_range(allocated_bytes, 0, GIB / 2);
    assert_int_equal(access(path, F_OK), -1);
}

TEST(a_file_system_with_no_attributes_is_counted_and_works)
{
    const char *paths[] = {new_path(), new_path()};
    kvf_pool pool = 0;
    lacks_attributes = true;
    kvf_status status = create(rig.context, paths, KVF_PACKING_NONE, &pool);
    lacks_attributes = false;
    assert_ok(status);
    assert_int_equal(counter("fallback_unchecked_files"), 1);
    assert_keeps_items(pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_kill_at_any_step_of_making_a_file_leaves_one_that_opens),
        CASE(a_short_file_that_is_no_label_is_not_taken_for_an_unfinished_one),
        CASE(the_directory_of_a_new_file_is_synced_where_it_can_be),
        CASE(a_packed_file_that_was_cut_short_is_not_taken_for_an_unfinished_one),
        CASE(a_packed_file_is_not_opened_as_a_plain_one),
        CASE(a_stripe_that_is_missing_is_made_anew_only_with_the_rest),
        CASE(a_first_stripe_that_holds_only_its_label_still_belongs_to_the_rest),
        CASE(a_file_that_cannot_fit_is_refused_before_it_fills_the_disk),
        CASE(a_file_system_with_no_attributes_is_counted_and_works),
    };
    return run_suite("new_files", NO_DRIVER, tests, COUNT_OF(tests));
}
