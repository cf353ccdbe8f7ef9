/* A file system may accept a write, and meet the drive only at a later sync or close, or never. */
#include "support/disk.h"
#include "support/model.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

static kvf_ticket *start_write(int fd, uint64_t offset, uint64_t bytes, uint32_t flags)
{
    const buffer *memory = buffer_new(PAGEABLE, bytes);
    kvf_copy_options options = {.size = sizeof options, .io = rig.io, .flags = flags};
    kvf_ticket *ticket = NULL;
    assert_ok(kvf_copy_spans(rig.context, &(kvf_spans){sizeof(kvf_spans), KVF_FILE, &offset, &fd},
                             &(kvf_spans){sizeof(kvf_spans), KVF_HOST, &memory->address, NULL},
                             &bytes, 1, &options, &ticket));
    return ticket;
}

/* The kernel reports lost pages to one sync only, whichever copy wrote them. */
IO_TEST(a_failed_sync_fails_every_durable_copy_that_was_writing_the_file)
{
    buffer *file = buffer_new(IN_FILE, 8 * KIB);
    buffer *other = buffer_new(IN_FILE, 4 * KIB);
    disk_inject((disk_fault){.file = file, .writes = true, .end = 4 * KIB, .stalls = true});
    disk_inject((disk_fault){.file = other, .writes = true, .stalls = true});
    kvf_ticket *under_way = start_write(file->fd, 0, 4 * KIB, KVF_COPY_DURABLE);
    kvf_ticket *not_begun = start_write(file->fd, 0, 4 * KIB, KVF_COPY_DURABLE);
    kvf_ticket *elsewhere = start_write(other->fd, 0, 4 * KIB, KVF_COPY_DURABLE);
    await(disk_seen().stalled == 2);
    disk_refuse((disk_refusals){.sync = EIO});
    kvf_ticket *told = start_write(file->fd, 4 * KIB, 4 * KIB, KVF_COPY_DURABLE);
    assert_fails(told, KVF_ERROR_IO, strerror(EIO), 0);
    disk_refuse((disk_refusals){0});
    disk_resume();
    assert_fails(under_way, KVF_ERROR_IO, strerror(EIO), 0);
    assert_finishes(not_begun);
    assert_finishes(elsewhere);
}

IO_TEST(an_error_at_the_close_of_our_descriptor_fails_the_write)
{
    buffer *file = buffer_new(IN_FILE, 4 * KIB);
    disk_refuse((disk_refusals){.close = EDQUOT});
    kvf_ticket *ticket = start_write(file->fd, 0, 4 * KIB, 0);
    assert_fails(ticket, KVF_ERROR_IO, strerror(EDQUOT), 0);
}

IO_TEST(a_close_that_stalls_holds_up_no_other_copy)
{
    request other = whole_copy(pool_new(PAGEABLE, 2, 1, 64), pool_new(PAGEABLE, 2, 1, 64));
    buffer *file = buffer_new(IN_FILE, 4 * KIB);
    disk_refuse((disk_refusals){.close_stalls = true});
    kvf_ticket *ticket = start_write(file->fd, 0, 4 * KIB, 0);
    await(disk_seen().stalled > 0);
    assert_copy(&other);
    assert_status(kvf_ticket_wait(ticket, 0), KVF_PENDING);
    disk_heal();
    assert_finishes(ticket);
}

IO_TEST(the_end_of_a_direct_file_is_written_with_the_descriptors_o_dsync)
{
    buffer *file = buffer_new(IN_FILE, 4 * KIB);
    int fd = open_for_test(file->path, O_RDWR | O_DSYNC);
    if (fcntl(fd, F_SETFL, O_DIRECT) != 0) {
        skip();
    }
    disk_heal();
    assert_finishes(start_write(fd, 4 * KIB, 100, 0));
    assert_true(disk_seen().writes_since_sync > 0);
    assert_int_equal(disk_seen().writes_without_dsync, 0);
}

enum { COPIES = 12, EACH = 64, ITEMS = COPIES * EACH, ITEM_BYTES = 16384 };

static request direct_copy(bool writes)
{
    model_pool *file = pool_describe(IN_FILE, ITEMS, 1, ITEM_BYTES);
    pool_open(file, KVF_POOL_DIRECT);
    model_pool *memory = pool_new(PAGEABLE, ITEMS, 1, ITEM_BYTES);
    request copy = writes ? whole_copy(file, memory) : whole_copy(memory, file);
    copy.options.io = KVF_IO_THREADS;
    return copy;
}

/* Each stalled copy asks for a quarter of the threads. The last ones come after all are taken. */
TEST(a_copy_passes_stalled_ones_that_hold_every_worker_of_its_kind)
{
    for (int writes = 0; writes <= 1; writes++) {
        request stalled = direct_copy(writes);
        request healthy = direct_copy(writes);
        model_pool *file = writes ? stalled.dst : stalled.src;
        if (!pool_info(file).direct) {
            skip();
        }
        int64_t ids[EACH];
        stalled.count = healthy.count = EACH;
        stalled.dst_ids.values = stalled.src_ids.values = ids;
        disk_inject((disk_fault){.file = file->buffers[0], .writes = writes, .stalls = true});
        for (int64_t copy = 0; copy < COPIES; copy++) {
            /* No two items merge, and no copy waits for an earlier one. */
            for (int64_t i = 0; i < EACH; i++) {
                ids[i] = i * COPIES + copy;
            }
            kvf_ticket_release(start(&stalled));
        }
        await(disk_seen().stalled >= (writes ? 128 : 256));
        assert_copy(&healthy);
        assert_int_equal(counter("in_flight"), COPIES);
        disk_heal();
        assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
        assert_pool(stalled.dst);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        IO_CASES(a_failed_sync_fails_every_durable_copy_that_was_writing_the_file),
        IO_CASES(an_error_at_the_close_of_our_descriptor_fails_the_write),
        IO_CASES(a_close_that_stalls_holds_up_no_other_copy),
        IO_CASES(the_end_of_a_direct_file_is_written_with_the_descriptors_o_dsync),
        CASE(a_copy_passes_stalled_ones_that_hold_every_worker_of_its_kind),
    };
    return run_suite("write_back", NO_DRIVER, tests, COUNT_OF(tests));
}
