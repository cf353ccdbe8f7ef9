/* Each baseline starts from the id lists, as the library does, and walks the host side in the order
 * of its layout. Those that call memcpy merge neighbouring pieces first. */
#include "bench/measure.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* Larger batches are reported to crash some drivers. */
    BATCH_ENTRIES = 32768,
    BLOCK_THREADS = 1024,
    WARP_LANES = 32,
};

typedef struct run {
    uint64_t dst, src, bytes;
} run;

typedef struct run_walk {
    const piece_list *pieces;
    uint32_t next;
    uint32_t stretch_at, stretch; /* the last one found, which the next plane may share */
    run rest;
    const piece_side *pinned; /* the side whose registrations end a run, or NULL */
    uint64_t pinned_base;
} run_walk;

static run_walk walk_runs(const bench *b, const request *r)
{
    run_walk walk = {.pieces = &r->pieces, .pinned_base = b->memory[KVF_HOST].base};
    if (request_touches(r, KVF_HOST) && request_touches(r, KVF_DEVICE)) {
        walk.pinned = r->dst.region.place == KVF_HOST ? &r->pieces.dst : &r->pieces.src;
    }
    return walk;
}

/* How many pieces, from the next one on, have ids that make them neighbours on both sides. */
static uint32_t next_stretch(run_walk *walk)
{
    const piece_list *list = walk->pieces;
    if (list->dst.item_stride != list->bytes || list->src.item_stride != list->bytes) {
        return 1;
    }
    const uint32_t at = walk->next % list->count;
    if (walk->stretch == 0 || walk->stretch_at != at) {
        uint32_t end = at + 1;
        while (end < list->count && list->dst.ids[end] == list->dst.ids[end - 1] + 1 &&
               list->src.ids[end] == list->src.ids[end - 1] + 1) {
            end++;
        }
        walk->stretch_at = at;
        walk->stretch = end - at;
    }
    return walk->stretch;
}

static bool next_run(run_walk *walk, run *found)
{
    run *rest = &walk->rest;
    while (walk->next < piece_total(walk->pieces)) {
        const piece p = piece_at(walk->pieces, walk->next);
        if (rest->bytes == 0) {
            *rest = (run){p.dst, p.src, 0};
        } else if (p.dst != rest->dst + rest->bytes || p.src != rest->src + rest->bytes) {
            break;
        }
        const uint32_t stretch = next_stretch(walk);
        rest->bytes += stretch * walk->pieces->bytes;
        walk->next += stretch;
    }
    *found = *rest;
    if (walk->pinned != NULL) {
        const uint64_t host = walk->pinned == &walk->pieces->dst ? rest->dst : rest->src;
        found->bytes =
            smaller(rest->bytes, PIN_CHUNK_BYTES - (host - walk->pinned_base) % PIN_CHUNK_BYTES);
    }
    *rest = (run){rest->dst + found->bytes, rest->src + found->bytes, rest->bytes - found->bytes};
    return found->bytes != 0;
}

uint64_t count_runs(const bench *b, const request *r)
{
    run_walk walk = walk_runs(b, r);
    uint64_t count = 0;
    for (run each; count <= BATCH_ENTRIES && next_run(&walk, &each);) {
        count++;
    }
    return count;
}

static bool finish(const bench *b, int error, double start, result *timed)
{
    timed->submit_seconds = now() - start;
    error = gpu_finish(&b->gpu, error);
    timed->seconds = now() - start;
    return driver_ok(b, error, timed);
}

static bool run_memcpy_loop(bench *b, const request *r, const method *m, result *timed)
{
    (void)m;
    const double start = now();
    run_walk walk = walk_runs(b, r);
    int error = KVF_CU_SUCCESS;
    for (run each; error == KVF_CU_SUCCESS && next_run(&walk, &each);) {
        error = gpu_enqueue_copy(&b->gpu, each.dst, each.src, each.bytes);
    }
    return finish(b, error, start, timed);
}

static bool run_batch_call(bench *b, const request *r, const method *m, result *timed)
{
    (void)m;
    /* Kept between calls, as an engine would keep them. There is slack for the pieces that are cut
     * at registration boundaries. */
    static uint64_t dsts[2 * BATCH_ENTRIES];
    static uint64_t srcs[2 * BATCH_ENTRIES];
    static size_t sizes[2 * BATCH_ENTRIES];
    const kvf_cuda_driver *driver = &b->gpu.driver;
    if (driver->batch_12080 == NULL && driver->batch_13000 == NULL) {
        return result_stop(timed, UNAVAILABLE, "the driver has no cuMemcpyBatchAsync");
    }
    const double start = now();
    run_walk walk = walk_runs(b, r);
    size_t count = 0;
    for (run each; next_run(&walk, &each); count++) {
        if (count == LENGTH(sizes)) {
            return result_stop(timed, UNAVAILABLE, "too many pieces for one call");
        }
        dsts[count] = each.dst;
        srcs[count] = each.src;
        sizes[count] = each.bytes;
    }
    const int error = kvf_cuda_driver_batch(driver, dsts, srcs, sizes, count, b->gpu.stream);
    return finish(b, error, start, timed);
}

/* Enough warps for one pass over the piece, in the widest word that its size allows. */
static unsigned threads_for(uint64_t piece_bytes)
{
    const uint64_t word = smaller(piece_bytes & -piece_bytes, 16);
    const uint64_t warp_bytes = WARP_LANES * word * 4;
    return (unsigned)smaller((piece_bytes + warp_bytes - 1) / warp_bytes * WARP_LANES,
                             BLOCK_THREADS);
}

static bool run_kernel(bench *b, const request *r, const method *m, result *timed)
{
    const gpu *g = &b->gpu;
    if (g->no_kernels != NULL) {
        return result_stop(timed, UNAVAILABLE, "%s", g->no_kernels);
    }
    const double start = now();
    piece_list pieces = request_on_device(r);
    void *parameters[] = {&pieces};
    int error = r->id_place == KVF_HOST ? request_upload_ids(b, r) : KVF_CU_SUCCESS;
    if (error == KVF_CU_SUCCESS && m->blocks != 0) {
        error = gpu_launch(g, KERNEL_WARP_PER_ITEM, m->blocks, BLOCK_THREADS, parameters);
    } else if (error == KVF_CU_SUCCESS) {
        error = gpu_launch(g, KERNEL_BLOCK_PER_PIECE, piece_total(&pieces),
                           threads_for(pieces.bytes), parameters);
    }
    return finish(b, error, start, timed);
}

static bool run_cpu_loop(bench *b, const request *r, const method *m, result *timed)
{
    (void)m;
    const double start = now();
    run_walk walk = walk_runs(b, r);
    for (run each; next_run(&walk, &each);) {
        memcpy(pointer_to(each.dst), pointer_to(each.src), each.bytes);
    }
    timed->seconds = now() - start;
    return true;
}

const method memcpy_loop = {"loop", BASELINE, run_memcpy_loop, .may_be_slow = true};
const method batch_call = {"batch", BASELINE, run_batch_call, .may_be_slow = true,
                           .most_runs = BATCH_ENTRIES};
const method warp_kernel_2 = {"warp2", BASELINE, run_kernel, .may_be_slow = true, .blocks = 2};
const method warp_kernel_16 = {"warp16", BASELINE, run_kernel, .may_be_slow = true, .blocks = 16};
const method block_kernel = {"block", BASELINE, run_kernel, .may_be_slow = true};
/* Never a prefix, which would fit the CPU's cache. */
const method cpu_loop = {"loop", BASELINE, run_cpu_loop, .may_be_slow = false};
