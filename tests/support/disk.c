#include "support/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { MAX_FAULTS = 4 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t resumed = PTHREAD_COND_INITIALIZER;
static struct {
    disk_fault faults[MAX_FAULTS];
    ino_t inodes[MAX_FAULTS];
    size_t count;
    disk_refusals refusals;
    disk_tally tally;
    uint64_t resumptions;
    int stall_pipe[2]; /* a stalled io_uring entry waits for this to close */
} disk;

typedef struct verdict {
    int error;
    uint64_t most_bytes;
    bool stalls;
    uint64_t resumptions;
} verdict;

static void heal_at_end(void *unused)
{
    (void)unused;
    disk_heal();
}

static void close_pipe(void *fd)
{
    close((int)(intptr_t)fd);
}

void disk_inject(disk_fault fault)
{
    struct stat status;
    assert_int_equal(fstat(fault.file->fd, &status), 0);
    require(disk.count < MAX_FAULTS, "too many faults");
    int ends[2] = {disk.stall_pipe[0], disk.stall_pipe[1]};
    if (fault.stalls && ends[1] == 0) {
        assert_int_equal(pipe(ends), 0);
        defer(close_pipe, (void *)(intptr_t)ends[0]);
    }
    defer_early(heal_at_end, NULL);
    pthread_mutex_lock(&lock);
    memcpy(disk.stall_pipe, ends, sizeof ends);
    fault.end = fault.end != 0 ? fault.end : UINT64_MAX;
    disk.inodes[disk.count] = status.st_ino;
    disk.faults[disk.count++] = fault;
    pthread_mutex_unlock(&lock);
}

void disk_refuse(disk_refusals refusals)
{
    defer_early(heal_at_end, NULL);
    pthread_mutex_lock(&lock);
    disk.refusals = refusals;
    pthread_mutex_unlock(&lock);
}

void disk_resume(void)
{
    pthread_mutex_lock(&lock);
    int pipe_end = disk.stall_pipe[1];
    disk.stall_pipe[1] = 0;
    for (size_t i = 0; i < disk.count; i++) {
        disk.faults[i].stalls = false;
    }
    disk.resumptions++;
    disk.refusals.close_stalls = false;
    pthread_cond_broadcast(&resumed);
    pthread_mutex_unlock(&lock);
    if (pipe_end != 0) {
        close(pipe_end);
    }
}

void disk_heal(void)
{
    disk_resume();
    pthread_mutex_lock(&lock);
    disk.count = 0;
    disk.refusals = (disk_refusals){0};
    disk.tally = (disk_tally){0};
    pthread_mutex_unlock(&lock);
}

disk_tally disk_seen(void)
{
    pthread_mutex_lock(&lock);
    disk_tally tally = disk.tally;
    pthread_mutex_unlock(&lock);
    return tally;
}

static disk_refusals refusals(void)
{
    pthread_mutex_lock(&lock);
    disk_refusals copy = disk.refusals;
    pthread_mutex_unlock(&lock);
    return copy;
}

static int fail_with(int error)
{
    errno = error;
    return -1;
}

WRAPPED(int, open64, (const char *path, int flags, mode_t mode))
{
    int error = (flags & O_DIRECT) != 0 ? refusals().direct_open : 0;
    return error != 0 ? fail_with(error) : __real_open64(path, flags, mode);
}

WRAPPED(int, fcntl64, (int fd, int command, long argument))
{
    int error = command == F_SETFL && (argument & O_DIRECT) != 0 ? refusals().direct_open : 0;
    return error != 0 ? fail_with(error) : __real_fcntl64(fd, command, argument);
}

WRAPPED(int, fallocate64, (int fd, int mode, off_t offset, off_t bytes))
{
    int error = refusals().fallocate;
    return error != 0 ? fail_with(error) : __real_fallocate64(fd, mode, offset, bytes);
}

WRAPPED(int, fdatasync, (int fd))
{
    pthread_mutex_lock(&lock);
    int error = disk.refusals.sync;
    disk.tally.syncs++;
    disk.tally.writes_since_sync = 0;
    pthread_mutex_unlock(&lock);
    return error != 0 ? fail_with(error) : __real_fdatasync(fd);
}

WRAPPED(int, close, (int fd))
{
    if (gettid() == getpid()) {
        return __real_close(fd);
    }
    pthread_mutex_lock(&lock);
    disk_refusals refused = disk.refusals;
    disk.tally.stalled += refused.close_stalls;
    for (uint64_t before = disk.resumptions; refused.close_stalls && disk.resumptions == before;) {
        pthread_cond_wait(&resumed, &lock);
    }
    pthread_mutex_unlock(&lock);
    int result = __real_close(fd);
    return refused.close != 0 ? fail_with(refused.close) : result;
}

static void apply(disk_fault *fault, uint64_t offset, verdict *found)
{
    disk.tally.hits++;
    disk.tally.stalled += fault->stalls;
    found->stalls |= fault->stalls;
    if (fault->partial && offset < fault->start) {
        found->most_bytes = fault->start - offset;
    } else if (fault->error != 0) {
        found->error = fault->error;
    } else if (fault->most_bytes != 0) {
        found->most_bytes = fault->most_bytes;
    }
    if (fault->times != 0 && --fault->times == 0) {
        fault->end = 0;
    }
}

static verdict judge(int fd, bool writes, const struct iovec *parts, int count, uint64_t offset)
{
    struct stat status = {0};
    fstat(fd, &status);
    int flags = __real_fcntl64(fd, F_GETFL, 0);
    bool direct = (flags & O_DIRECT) != 0;
    uint64_t end = offset;
    for (int i = 0; i < count; i++) {
        end += parts[i].iov_len;
    }
    pthread_mutex_lock(&lock);
    verdict found = {direct ? disk.refusals.direct_io : 0, UINT64_MAX, false, disk.resumptions};
    disk.tally.writes_since_sync += writes;
    disk.tally.writes_without_dsync += writes && (flags & O_DSYNC) == 0;
    for (size_t i = 0; i < disk.count; i++) {
        disk_fault *fault = &disk.faults[i];
        if (disk.inodes[i] == status.st_ino && fault->writes == writes && offset < fault->end &&
            fault->start < end) {
            apply(fault, offset, &found);
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static int cut(struct iovec *kept, const struct iovec *parts, int count, uint64_t most_bytes)
{
    int used = 0;
    for (; used < count && used < IOV_MAX && most_bytes > 0; used++) {
        kept[used] = parts[used];
        kept[used].iov_len = parts[used].iov_len < most_bytes ? parts[used].iov_len : most_bytes;
        most_bytes -= kept[used].iov_len;
    }
    return used;
}

typedef ssize_t (*transfer_call)(int fd, const struct iovec *parts, int count, off_t offset);

static ssize_t transfer(transfer_call call, bool writes, int fd, const struct iovec *parts,
                        int count, off_t offset)
{
    verdict found = judge(fd, writes, parts, count, (uint64_t)offset);
    pthread_mutex_lock(&lock);
    while (found.stalls && disk.resumptions == found.resumptions) {
        pthread_cond_wait(&resumed, &lock);
    }
    pthread_mutex_unlock(&lock);
    if (found.error != 0) {
        return fail_with(found.error);
    }
    if (found.most_bytes == UINT64_MAX) {
        return call(fd, parts, count, offset);
    }
    struct iovec kept[IOV_MAX];
    return call(fd, kept, cut(kept, parts, count, found.most_bytes), offset);
}

WRAPPED(ssize_t, preadv64, (int fd, const struct iovec *parts, int count, off_t offset))
{
    ssize_t result = transfer(__real_preadv64, false, fd, parts, count, offset);
    errno = result == 0 ? EINTR : errno; /* stale, as it may well be at the end of a file */
    return result;
}

WRAPPED(ssize_t, pwritev64, (int fd, const struct iovec *parts, int count, off_t offset))
{
    return transfer(__real_pwritev64, true, fd, parts, count, offset);
}

WRAPPED(int, io_uring_queue_init, (unsigned entries, struct io_uring *ring, unsigned flags))
{
    int error = refusals().uring;
    return error != 0 ? -error : __real_io_uring_queue_init(entries, ring, flags);
}

typedef struct changed_entry {
    uint64_t user_data;
    int error;
    struct iovec *kept;
} changed_entry;

/* A failing entry gets a bad descriptor. A stalled one reads a pipe, and so comes back short. */
static changed_entry change(struct io_uring_sqe *entry)
{
    const struct iovec *parts = (const struct iovec *)(uintptr_t)entry->addr;
    int count = (int)entry->len;
    verdict found = judge(entry->fd, entry->opcode == IORING_OP_WRITEV, parts, count, entry->off);
    changed_entry changed = {entry->user_data, found.error, NULL};
    pthread_mutex_lock(&lock);
    disk.tally.uring_entries++;
    if (found.stalls && disk.resumptions == found.resumptions) {
        entry->opcode = IORING_OP_READV;
        entry->fd = disk.stall_pipe[0];
        entry->off = 0;
    } else if (found.error != 0) {
        entry->fd = -1;
    } else if (found.most_bytes != UINT64_MAX) {
        changed.kept = calloc((size_t)count, sizeof *parts);
        entry->len = (unsigned)cut(changed.kept, parts, count, found.most_bytes);
        entry->addr = (uintptr_t)changed.kept;
    }
    pthread_mutex_unlock(&lock);
    return changed;
}

static void put_error(struct io_uring *ring, const changed_entry *changed)
{
    unsigned head = 0;
    struct io_uring_cqe *completion = NULL;
    io_uring_for_each_cqe(ring, head, completion)
    {
        if (completion->user_data == changed->user_data && completion->res == -EBADF) {
            completion->res = -changed->error;
        }
    }
}

WRAPPED(int, io_uring_submit_and_wait, (struct io_uring * ring, unsigned wanted))
{
    int error = refusals().uring_submit;
    if (error != 0) {
        return -error;
    }
    unsigned count = ring->sq.sqe_tail - ring->sq.sqe_head;
    changed_entry *changed = calloc(count + 1, sizeof *changed);
    for (unsigned i = 0; i < count; i++) {
        changed[i] = change(&ring->sq.sqes[(ring->sq.sqe_head + i) & *ring->sq.kring_mask]);
    }
    int result = __real_io_uring_submit_and_wait(ring, wanted);
    for (unsigned i = 0; i < count; i++) {
        if (changed[i].error != 0) {
            put_error(ring, &changed[i]);
        }
        free(changed[i].kept);
    }
    free(changed);
    return result;
}
