#include "bench/file_baselines.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* Where fio's terse format, version 3, has the KiB/s. */
enum { READ_RATE_FIELD = 6, WRITE_RATE_FIELD = 47 };

static bool run_pread_loop(bench *b, const request *r, const method *m, result *timed)
{
    (void)b;
    (void)m;
    const double start = now();
    for (uint32_t i = 0; i < piece_total(&r->pieces); i++) {
        const piece p = piece_at(&r->pieces, i);
        const ssize_t got =
            pread(r->src.region.fd, pointer_to(p.dst), r->piece_bytes, (off_t)p.src);
        if (got != (ssize_t)r->piece_bytes) {
            return result_stop(timed, FAILED, "pread: %s", strerror(got < 0 ? errno : ENODATA));
        }
    }
    timed->seconds = now() - start;
    return true;
}

/* cuFile cannot sync in stream order, so the sync follows the wait. */
static bool run_cufile(bench *b, const request *r, const method *m, result *timed)
{
    if (!run_kvferry(b, r, m, timed)) {
        return false;
    }
    const double start = now();
    if (r->dst.region.place == KVF_FILE && fdatasync(r->dst.region.fd) != 0) {
        return result_stop(timed, FAILED, "fdatasync: %s", strerror(errno));
    }
    timed->seconds += now() - start;
    return true;
}

/* Runs a program to its end and keeps the start of what it prints. Returns an errno. */
static int capture(const char *const *arguments, char *printed, size_t size, int *status)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) {
        return errno;
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    pid_t child = 0;
    const int error =
        posix_spawnp(&child, arguments[0], &actions, NULL, (char *const *)arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    size_t used = 0;
    for (ssize_t got = 1; got > 0 && used + 1 < size; used += got > 0 ? (size_t)got : 0) {
        got = read(ends[0], printed + used, size - 1 - used);
    }
    printed[used] = '\0';
    close(ends[0]);
    if (error == 0) {
        waitpid(child, status, 0);
    }
    return error;
}

/* Bytes a second, or 0. */
static double reported_rate(const char *printed, int field_number)
{
    const char *at = strstr(printed, "3;fio-");
    for (int i = 0; at != NULL && i < field_number; i++) {
        at = strchr(at + 1, ';');
    }
    return at == NULL ? 0 : strtod(at + 1, NULL) * KIB;
}

/* fio would take a bare colon for the end of a name. */
static void escape_colons(char *escaped, const char *path)
{
    for (; *path != '\0'; path++) {
        if (*path == ':') {
            *escaped++ = '\\';
        }
        *escaped++ = *path;
    }
    *escaped = '\0';
}

static bool run_fio(bench *b, const request *r, const method *m, result *timed)
{
    const bool writes = r->dst.region.place == KVF_FILE;
    const region *file = writes ? &r->dst.region : &r->src.region;
    char name[2 * (PATH_MAX + 16)];
    char sizes[3][24];
    escape_colons(name, file->path);
    snprintf(sizes[0], sizeof sizes[0], "%" PRIu64, r->piece_bytes);
    snprintf(sizes[1], sizeof sizes[1], "%" PRIu64, file->bytes);
    snprintf(sizes[2], sizeof sizes[2], "%" PRIu64, request_bytes(r));
    const char *program = b->options.fio.name != NULL ? b->options.fio.name : "fio";
    /* clang-format off */
    const char *const arguments[] = {
        program, "--output-format=terse", "--terse-version=3", "--name=kvferry", "--thread",
        "--filename", name, "--allow_file_create=0", "--fallocate=none", "--overwrite=1",
        "--ioengine", m->engine, "--direct=1", "--iodepth=64", "--randrepeat=0",
        "--bs", sizes[0], "--size", sizes[1], "--io_size", sizes[2],
        writes ? "--rw=randwrite" : "--rw=randread", writes ? "--end_fsync=1" : "--readonly",
        m == &fio_fixed ? "--fixedbufs" : NULL, NULL};
    /* clang-format on */
    char printed[16384];
    int status = 0;
    const int error = capture(arguments, printed, sizeof printed, &status);
    if (error != 0) {
        return result_stop(timed, UNAVAILABLE, "cannot run %s: %s", program, strerror(error));
    }
    const double rate = reported_rate(printed, writes ? WRITE_RATE_FIELD : READ_RATE_FIELD);
    if (status != 0 || !(rate > 0)) {
        return result_stop(timed, UNAVAILABLE, "fio gives no rate: %.*s",
                           (int)strcspn(printed, "\n"), printed);
    }
    timed->seconds = (double)request_bytes(r) / rate;
    return true;
}

const method pread_loop = {"loop", BASELINE, run_pread_loop, .may_be_slow = true};
const method cufile_calls = {"cufile", BASELINE, run_cufile, .io = KVF_IO_CUFILE};
const method fio_libaio = {"fio-aio", BASELINE, run_fio, .unverified = true, .engine = "libaio"};
const method fio_fixed = {"fio-fixed", BASELINE, run_fio, .unverified = true, .engine = "io_uring"};
const method fio_uring = {"fio-uring", BASELINE, run_fio, .unverified = true, .engine = "io_uring"};
