/* Files as a place: the five directions that touch one, on both I/O back ends. */
#include "support/scenario.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static model_pool *direct_file(uint64_t items, uint32_t planes, uint64_t item_bytes)
{
    model_pool *pool = pool_describe(IN_FILE, items, planes, item_bytes);
    pool_open(pool, KVF_POOL_DIRECT);
    return pool;
}

IO_TEST(an_item_may_be_larger_than_all_the_staging_memory)
{
    model_pool *file = direct_file(2, 1, 2 * MIB + 100);
    request store = whole_copy(file, pool_new(ON_DEVICE, 2, 1, 2 * MIB + 100));
    request load = whole_copy(store.src, file);
    load.src_ids = (id_list)IDS(1, 0);
    assert_copy(&store);
    assert_copy(&load);
    assert_in_range(counter("host_staging_bytes"), 1, MIB);
}

IO_TEST(neighbouring_items_merge_into_one_operation)
{
    request copy = whole_copy(pool_new(PINNED, 8, 2, 4 * KIB), direct_file(64, 2, 4 * KIB));
    copy.src_ids = (id_list)IDS(40, 9, 8, 43, 41, 10, 11, 42);
    assert_copy(&copy);
    assert_int_equal(counter("file_operations"), 2);
}

IO_TEST(more_neighbours_than_one_call_takes)
{
    request copy = whole_copy(direct_file(3000, 1, 512), pool_new(PINNED, 3000, 1, 512));
    copy.src_ids.values = random_ids(3000, 3000);
    assert_copy(&copy);
}

/* Each stream writes every third item of 100 bytes, so all of them rewrite the same sectors. */
IO_TEST(copies_that_share_a_sector_keep_each_others_bytes)
{
    enum { STREAMS = 3, EACH = 60 };
    static int64_t ids[STREAMS][EACH];
    model_pool *files[STREAMS];
    request copies[STREAMS];
    for (int s = 0; s < STREAMS; s++) {
        for (int i = 0; i < EACH; i++) {
            ids[s][i] = i * STREAMS + s;
        }
        /* The last has a pool, and so a descriptor, of its own. */
        files[s] = s == 0 ? direct_file(STREAMS * EACH, 1, 100) : scratch(sizeof(model_pool));
        *files[s] = *files[0];
        if (s == STREAMS - 1) {
            pool_open(files[s], KVF_POOL_DIRECT);
        }
        copies[s] = whole_copy(files[s], pool_new(s == 1 ? ON_DEVICE : PINNED, EACH, 1, 100));
        copies[s].count = EACH;
        copies[s].dst_ids.values = ids[s];
        copies[s].options.stream = new_stream(KVF_CU_STREAM_NON_BLOCKING);
    }
    for (int round = 0; round < 10; round++) {
        for (int s = 0; s < STREAMS; s++) {
            pool_refill(copies[s].src);
        }
        for (int s = 0; s < STREAMS; s++) {
            kvf_ticket_release(start(&copies[s]));
        }
        assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
        assert_pool(files[0]);
    }
}

static kvf_status copy_span(const buffer *dst, uint64_t to, int fd, const buffer *src,
                            uint64_t from, uint64_t bytes)
{
    to += dst->address;
    from += src->address;
    kvf_copy_options options = {.size = sizeof options, .io = rig.io};
    kvf_status status =
        kvf_copy_spans(rig.context, &(kvf_spans){sizeof(kvf_spans), place_of(dst->kind), &to, &fd},
                       &(kvf_spans){sizeof(kvf_spans), place_of(src->kind), &from, &fd}, &bytes, 1,
                       &options, NULL);
    return status == KVF_OK ? kvf_context_synchronize(rig.context, PATIENCE) : status;
}

static int open_direct(const buffer *file, int access)
{
    int fd = open_for_test(file->path, access);
    fcntl(fd, F_SETFL, O_DIRECT); /* stays buffered where the file system refuses */
    return fd;
}

IO_TEST(an_unaligned_write_at_the_end_of_a_direct_file_leaves_its_exact_size)
{
    buffer *memory = buffer_new(PAGEABLE, 10000);
    for (int access = O_WRONLY; access <= O_RDWR; access++) {
        buffer *file = buffer_new(IN_FILE, 10000);
        assert_int_equal(ftruncate(file->fd, 1000), 0);
        int fd = open_direct(file, access);
        int flags = fcntl(fd, F_GETFL);
        assert_ok(copy_span(file, 900, fd, memory, 1, 9100));
        memcpy(file->model + 900, memory->model + 1, 9100);
        assert_int_equal(lseek(file->fd, 0, SEEK_END), 10000);
        assert_buffer(file);
        assert_int_equal(fcntl(fd, F_GETFL), flags);
        assert_int_equal(lseek(fd, 0, SEEK_CUR), 0);
    }
}

IO_TEST(a_descriptor_that_appends_does_not_put_bytes_in_the_wrong_place)
{
    buffer *memory = buffer_new(PAGEABLE, 4096);
    buffer *file = buffer_new(IN_FILE, 8192);
    int fd = open_for_test(file->path, O_RDWR | O_APPEND);
    if (copy_span(file, 0, fd, memory, 0, 4096) == KVF_OK) {
        memcpy(file->model, memory->model, 4096);
    }
    assert_buffer(file);
    assert_int_equal(lseek(file->fd, 0, SEEK_END), 8192);
}

IO_TEST(a_pipe_is_not_taken_for_a_file)
{
    buffer *memory = buffer_new(PAGEABLE, 100);
    buffer *file = buffer_new(IN_FILE, 100);
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    kvf_status status = copy_span(file, 0, ends[1], memory, 0, 100);
    close(ends[0]);
    close(ends[1]);
    assert_error(status, KVF_ERROR_IO, strerror(ESPIPE));
}

IO_TEST(file_offsets_past_4_gib)
{
    buffer *memory = buffer_new(ON_DEVICE, 3 * 5000);
    buffer *file = buffer_new(IN_FILE, 8192);
    int fd = open_direct(file, O_RDWR);
    assert_ok(copy_span(file, 4 * GIB + 7, fd, memory, 0, 5000));
    assert_ok(copy_span(file, 8 * GIB, fd, file, 4 * GIB + 7, 5000));
    assert_ok(copy_span(memory, 10000, fd, file, 8 * GIB, 5000));
    memcpy(memory->model + 10000, memory->model, 5000);
    assert_buffer(memory);
    assert_buffer(file);
}

/* ---- Beside a thread that makes the driver stop the world ---- */

typedef struct meddler {
    _Atomic bool stop;
    _Atomic int rounds;
    int error;
} meddler;

static int launch_a_new_kernel(void *stream)
{
    static const char source[] = ".version 7.0\n.target sm_80\n.address_size 64\n"
                                 ".visible .entry idle() { ret; }\n";
    void *module = NULL;
    void *function = NULL;
    int error = cuda.cuModuleLoadData(&module, source);
    if (error == 0 && !rig.is_fake) { /* the fake runs only the library's kernels */
        error |= cuda.cuModuleGetFunction(&function, module, "idle");
        error |= cuda.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL);
    }
    error |= extra.cuCtxSynchronize();
    return error | cuda.cuModuleUnload(module);
}

static void *meddle(void *argument)
{
    meddler *self = argument;
    self->error = extra.cuCtxSetCurrent(rig.primary);
    while (!self->stop) {
        uint64_t memory = 0;
        void *pinned = NULL;
        self->error |= cuda.cuMemAlloc(&memory, 4 * MIB);
        self->error |= cuda.cuMemFree(memory);
        self->error |= extra.cuMemHostAlloc(&pinned, 64 * KIB, 0);
        self->error |= extra.cuMemFreeHost(pinned);
        self->error |=
            rig.is_ascend ? extra.cuCtxSynchronize() : launch_a_new_kernel(rig.side_stream);
        self->rounds++;
        sleep_ms(1);
    }
    return NULL;
}

IO_TEST(disk_copies_survive_a_thread_that_frees_launches_and_synchronises)
{
    enum { ITEMS = 32 };
    model_pool *file = direct_file(ITEMS, 2, 8 * KIB);
    request store = whole_copy(file, pool_new(ON_DEVICE, ITEMS, 2, 8 * KIB));
    request load = whole_copy(pool_new(ON_DEVICE, ITEMS, 2, 8 * KIB), file);
    request back = whole_copy(store.src, load.dst);
    load.dst_ids.values = random_ids(ITEMS, ITEMS);

    meddler *other = scratch(sizeof *other);
    pthread_t thread = spawn(meddle, other);
    kvf_status status = KVF_OK;
    int copies = 0;
    for (; status == KVF_OK && (copies < 10 || other->rounds < 4); copies++) {
        status |= submit(&store, NULL);
        status |= submit(&load, NULL);
        status |= submit(&back, NULL);
        status |= copies % 2 == 0 ? KVF_OK : kvf_context_synchronize(rig.context, PATIENCE);
    }
    other->stop = true;
    pthread_join(thread, NULL);
    assert_ok(status);
    assert_cuda(other->error);
    assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
    while (copies-- > 0) {
        reference_copy(&store);
        reference_copy(&load);
        reference_copy(&back);
    }
    assert_pool(file);
    assert_pool(back.dst);
}

/* ---- The slowest come last: random cases, and probes, which start cuFile ---- */

IO_TEST(random_pools)
{
    run_random_pools((scenario){rig.rounds / 4, 10 + rig.io, true, rig.io});
}

IO_TEST(random_spans)
{
    run_random_spans((scenario){rig.rounds / 4, 20 + rig.io, true, rig.io});
}

TEST(random_pools_with_default_rings_and_the_planners_choice_of_io)
{
    use_context((kvf_context_desc){0});
    run_random_pools((scenario){rig.rounds / 8, 30, true, KVF_IO_AUTO});
}

TEST(a_new_file_is_preallocated_and_a_new_context_finds_its_contents)
{
    model_pool *file = pool_describe(IN_FILE, 17, 2, 4 * KIB);
    file->stripes = 2;
    file->buffers[1] = buffer_new(IN_FILE, 8 * 8 * KIB);
    buffer_refill(file->buffers[0], 9 * 8 * KIB);
    unlink(file->buffers[0]->path);
    assert_int_equal(ftruncate(file->buffers[1]->fd, 0), 0);
    pool_open(file, 0);
    file->buffers[0]->fd = open_for_test(file->buffers[0]->path, O_RDONLY);

    kvf_path_info info = {.size = sizeof info};
    assert_ok(kvf_path_query(rig.context, file->buffers[0]->path, 0, &info));
    assert_true(info.file_system[0] != '\0' && info.free_bytes > 0);
    for (int i = 0; i < 2; i++) {
        struct stat status;
        assert_int_equal(fstat(file->buffers[i]->fd, &status), 0);
        assert_in_range(status.st_size, file->buffers[i]->bytes, 9 * 8 * KIB);
        assert_true(!info.preallocates || status.st_blocks * 512 >= status.st_size);
    }
    request store = whole_copy(file, pool_new(ON_DEVICE, 17, 2, 4 * KIB));
    assert_copy(&store);

    use_context(small_staging());
    pool_open(file, KVF_POOL_READ_ONLY);
    request load = whole_copy(pool_new(ON_DEVICE, 17, 2, 4 * KIB), file);
    assert_copy(&load);
}

TEST(probing_a_directory_leaves_nothing_in_it)
{
    char *directory = new_path();
    assert_int_equal(mkdir(directory, 0700), 0);
    kvf_path_info info = {.size = sizeof info};
    assert_ok(kvf_path_query(rig.context, directory, 0, &info));
    assert_int_equal(rmdir(directory), 0);
    printf("note: %s, direct alignment %u, %s\n", info.file_system, info.direct_alignment,
           kvf_io_name(info.io));
    assert_int_equal(pool_info(pool_new(IN_FILE, 4, 1, 64 * KIB)).direct,
                     info.direct_alignment != 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        IO_CASES(an_item_may_be_larger_than_all_the_staging_memory),
        IO_CASES(neighbouring_items_merge_into_one_operation),
        IO_CASES(more_neighbours_than_one_call_takes),
        IO_CASES(copies_that_share_a_sector_keep_each_others_bytes),
        IO_CASES(an_unaligned_write_at_the_end_of_a_direct_file_leaves_its_exact_size),
        IO_CASES(a_descriptor_that_appends_does_not_put_bytes_in_the_wrong_place),
        IO_CASES(a_pipe_is_not_taken_for_a_file),
        IO_CASES(file_offsets_past_4_gib),
        IO_CASES(disk_copies_survive_a_thread_that_frees_launches_and_synchronises),
        IO_CASES(random_pools),
        IO_CASES(random_spans),
        CASE(random_pools_with_default_rings_and_the_planners_choice_of_io),
        CASE(a_new_file_is_preallocated_and_a_new_context_finds_its_contents),
        CASE(probing_a_directory_leaves_nothing_in_it),
    };
    return run_suite("files", ANY_DRIVER, tests, COUNT_OF(tests));
}
