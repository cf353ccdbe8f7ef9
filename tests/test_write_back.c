/* A file system may accept a write, and meet the drive only at a later sync or close. */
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        IO_CASES(the_end_of_a_direct_file_is_written_with_the_descriptors_o_dsync),
    };
    return run_suite("write_back", NO_DRIVER, tests, COUNT_OF(tests));
}
