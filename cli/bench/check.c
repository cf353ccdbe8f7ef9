/* Fills, poisons and verifies the pieces of a request, wherever they are. */
#include "bench/request.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NONE_WRONG UINT32_MAX

enum { MAX_THREADS = 16, SECTOR_BYTES = 4096, CHECK_BLOCKS = 2048, CHECK_THREADS = 256 };

static uint64_t checked_address(piece p, check_step step)
{
    return step == CHECK_FILL ? p.src : p.dst;
}

/* Returns whether the bytes at `at` were, or now are, what the step wants of that piece. */
static bool check_piece(const piece_list *pieces, piece p, check_step step, unsigned char *at)
{
    const uint64_t seed = pieces->seed;
    const uint64_t whole = pieces->bytes / 8 * 8;
    const uint64_t tail = pattern_word(seed, p.src + whole, step);
    if (step != CHECK_VERIFY) {
        for (uint64_t offset = 0; offset < whole; offset += 8) {
            const uint64_t word = pattern_word(seed, p.src + offset, step);
            memcpy(at + offset, &word, 8);
        }
        memcpy(at + whole, &tail, pieces->bytes - whole);
        return true;
    }
    uint64_t difference = 0;
    for (uint64_t offset = 0; offset < whole; offset += 8) {
        uint64_t word = 0;
        memcpy(&word, at + offset, 8);
        difference |= word ^ pattern_word(seed, p.src + offset, step);
    }
    return difference == 0 && memcmp(at + whole, &tail, pieces->bytes - whole) == 0;
}

static bool judge(const piece_list *pieces, uint32_t first_wrong, result *failure)
{
    return first_wrong == NONE_WRONG ||
           result_stop(failure, WRONG_BYTES, "piece %u of %u differs from its source", first_wrong,
                       piece_total(pieces));
}

typedef struct share {
    const piece_list *pieces;
    const region *where;
    check_step step;
    uint32_t first, end;
    uint32_t first_wrong;
    int os_error;
} share;

static void *check_memory(void *argument)
{
    share *s = argument;
    for (uint32_t number = s->first; number < s->end; number++) {
        const piece p = piece_at(s->pieces, number);
        if (!check_piece(s->pieces, p, s->step, pointer_to(checked_address(p, s->step)))) {
            s->first_wrong = number;
            break;
        }
    }
    return NULL;
}

/* Returns an errno. */
static int transfer(int fd, bool write, unsigned char *buffer, uint64_t bytes, uint64_t offset)
{
    for (uint64_t done = 0; done < bytes;) {
        const off_t at = (off_t)(offset + done);
        const ssize_t moved = write ? pwrite(fd, buffer + done, bytes - done, at)
                                    : pread(fd, buffer + done, bytes - done, at);
        if (moved <= 0) {
            return moved == 0 ? ENODATA : errno;
        }
        done += (uint64_t)moved;
    }
    return 0;
}

static void *check_file(void *argument)
{
    share *s = argument;
    const uint64_t bytes = s->pieces->bytes;
    const bool direct = s->where->direct_fd >= 0 && bytes % SECTOR_BYTES == 0;
    const int fd = direct ? s->where->direct_fd : s->where->fd;
    void *buffer = NULL;
    s->os_error = posix_memalign(&buffer, SECTOR_BYTES, bytes);
    for (uint32_t number = s->first; number < s->end && s->os_error == 0; number++) {
        const piece p = piece_at(s->pieces, number);
        const bool write = s->step != CHECK_VERIFY;
        if (write) {
            check_piece(s->pieces, p, s->step, buffer);
        }
        s->os_error = transfer(fd, write, buffer, bytes, checked_address(p, s->step));
        if (!write && s->os_error == 0 && !check_piece(s->pieces, p, s->step, buffer)) {
            s->first_wrong = number;
            break;
        }
    }
    free(buffer);
    return NULL;
}

bool check_on_cpu(const piece_list *pieces, const region *where, check_step step, unsigned threads,
                  result *failure)
{
    const bool in_file = where->place == KVF_FILE;
    void *(*work)(void *) = in_file ? check_file : check_memory;
    const uint64_t total = piece_total(pieces);
    /* Threads that wait for a disk need no core each. */
    const uint64_t wanted = smaller(in_file ? MAX_THREADS : threads, total * pieces->bytes / MIB);
    const uint64_t count = larger(smaller(wanted, smaller(total, MAX_THREADS)), 1);
    share shares[MAX_THREADS];
    pthread_t workers[MAX_THREADS];
    bool started[MAX_THREADS];
    for (uint64_t i = 0; i < count; i++) {
        const uint32_t first = (uint32_t)(total * i / count);
        const uint32_t end = (uint32_t)(total * (i + 1) / count);
        shares[i] = (share){pieces, where, step, first, end, NONE_WRONG, 0};
        started[i] = i + 1 < count && pthread_create(&workers[i], NULL, work, &shares[i]) == 0;
        if (!started[i]) {
            work(&shares[i]);
        }
    }
    uint32_t first_wrong = NONE_WRONG;
    int os_error = 0;
    for (uint64_t i = 0; i < count; i++) {
        if (started[i]) {
            pthread_join(workers[i], NULL);
        }
        first_wrong = (uint32_t)smaller(first_wrong, shares[i].first_wrong);
        os_error = os_error != 0 ? os_error : shares[i].os_error;
    }
    if (in_file && os_error == 0 && step != CHECK_VERIFY && fdatasync(where->fd) != 0) {
        os_error = errno;
    }
    if (os_error != 0) {
        return result_stop(failure, FAILED, "%s: %s", where->path, strerror(os_error));
    }
    return judge(pieces, first_wrong, failure);
}

static int check_by_kernel(const bench *b, const request *r, check_step step, uint32_t *first_wrong)
{
    const gpu *g = &b->gpu;
    piece_list pieces = request_on_device(r);
    uint64_t verdict = r->device_ids + 2 * r->id_count * sizeof *r->ids;
    void *parameters[] = {&pieces, &step, &verdict};
    int error = gpu_enqueue_copy(g, verdict, (uintptr_t)first_wrong, sizeof *first_wrong);
    if (error == KVF_CU_SUCCESS) {
        error = gpu_launch(g, KERNEL_CHECK, CHECK_BLOCKS, CHECK_THREADS, parameters);
    }
    if (error == KVF_CU_SUCCESS) {
        error = gpu_enqueue_copy(g, (uintptr_t)first_wrong, verdict, sizeof *first_wrong);
    }
    return gpu_finish(g, error);
}

/* Where there are no kernels: a batch of pieces at a time, through host memory. */
static int check_by_memcpy(const bench *b, const request *r, check_step step, uint32_t *first_wrong)
{
    const piece_list *pieces = &r->pieces;
    const uint32_t total = piece_total(pieces);
    const uint32_t batch = (uint32_t)larger(smaller(8 * MIB / pieces->bytes, total), 1);
    unsigned char *buffer = allocate(batch, pieces->bytes);
    int error = KVF_CU_SUCCESS;
    for (uint32_t first = 0; first < total && error == KVF_CU_SUCCESS; first += batch) {
        const uint32_t count = (uint32_t)smaller(batch, total - first);
        for (uint32_t i = 0; i < count && error == KVF_CU_SUCCESS; i++) {
            const piece p = piece_at(pieces, first + i);
            unsigned char *at = buffer + i * pieces->bytes;
            if (step == CHECK_VERIFY) {
                error = gpu_enqueue_copy(&b->gpu, (uintptr_t)at, p.dst, pieces->bytes);
                continue;
            }
            check_piece(pieces, p, step, at);
            error =
                gpu_enqueue_copy(&b->gpu, checked_address(p, step), (uintptr_t)at, pieces->bytes);
        }
        error = gpu_finish(&b->gpu, error);
        for (uint32_t i = 0; i < count && step == CHECK_VERIFY; i++) {
            if (!check_piece(pieces, piece_at(pieces, first + i), step,
                             buffer + i * pieces->bytes)) {
                *first_wrong = (uint32_t)smaller(*first_wrong, first + i);
            }
        }
    }
    free(buffer);
    return error;
}

bool check(const bench *b, const request *r, check_step step, result *failure)
{
    const region *where = step == CHECK_FILL ? &r->src.region : &r->dst.region;
    if (where->place != KVF_DEVICE) {
        return check_on_cpu(&r->pieces, where, step, b->machine.library.cpu_threads, failure);
    }
    uint32_t first_wrong = NONE_WRONG;
    const int error = b->gpu.no_kernels == NULL ? check_by_kernel(b, r, step, &first_wrong)
                                                : check_by_memcpy(b, r, step, &first_wrong);
    return driver_ok(b, error, failure) && judge(&r->pieces, first_wrong, failure);
}
