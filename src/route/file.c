/* Chooses how a copy's file I/O is done. */
#include "route/file_task.h"

/* A thread waits on one direct operation, so these are queue depths. */
#define DIRECT_READ_THREADS 64
#define DIRECT_WRITE_THREADS 32
#define MIN_BUFFERED_THREADS 16
#define MAX_URING_WORKERS 8
#define MIN_TASK_BYTES (16 * KVF_KIB)
#define UNCUT_BYTES (512 * KVF_KIB)

static uint64_t address_bits(const kvf_request *request, int which)
{
    const kvf_side *side = &request->sides[which];
    uint64_t bits = 0;
    for (uint32_t i = 0; side->pool == NULL && i < request->count; i++) {
        bits |= (uint64_t)side->ids[i] |
                (request->lengths != NULL ? request->lengths[i] : request->stored_planes[0].bytes);
    }
    for (uint32_t i = 0; side->in_extents && i < request->count; i++) {
        bits |= side->ids[i] >= 0 ? (uint64_t)side->ids[i] : 0;
    }
    for (uint32_t i = 0; side->pool != NULL && i < request->plane_count; i++) {
        const kvf_view *view = &request->stored_planes[i].views[which];
        bits |= view->base | view->shape.page_stride |
                (side->in_extents ? 0 : view->shape.item_stride) | view->shape.segment_bytes |
                view->shape.segment_stride | request->stored_planes[i].bytes;
    }
    return bits;
}

/* The largest alignment of the files, or 0 if reading any of them is a memcpy. */
static uint32_t drive_alignment(const kvf_request *request)
{
    uint32_t alignment = 0;
    for (const kvf_side *side = request->sides; side < request->sides + KVF_SIDES; side++) {
        for (uint32_t i = 0; i < side->file_count; i++) {
            if (side->files[i].alignment == 0 || side->files[i].in_memory) {
                return 0;
            }
            alignment = (uint32_t)kvf_max(alignment, side->files[i].alignment);
        }
    }
    return alignment;
}

/* One thread cannot keep up with the page cache, or with bouncing unaligned I/O. */
static bool suits_uring(const kvf_request *request, uint32_t alignment)
{
    uint64_t bits = 0;
    for (int side = 0; side < KVF_SIDES && alignment != 0; side++) {
        bits |= request->sides[side].place != KVF_DEVICE ? address_bits(request, side) : 0;
    }
    return alignment != 0 && bits % alignment == 0;
}

static kvf_status choose_back_end(kvf_job *job, uint32_t alignment)
{
    kvf_io wanted = job->options.io;
    job->io = KVF_IO_THREADS;
    if (kvf_request_is_packed(&job->request)) {
        return wanted == KVF_IO_URING
                   ? kvf_fail(KVF_ERROR_UNAVAILABLE,
                              "options.io is io_uring, but a copy with a packed pool needs threads")
                   : KVF_OK;
    }
    if (wanted == KVF_IO_THREADS ||
        (wanted != KVF_IO_URING && !suits_uring(&job->request, alignment))) {
        return KVF_OK;
    }
    const char *missing = kvf_io_why_no_uring(&job->context->io);
    if (missing == NULL) {
        job->io = KVF_IO_URING;
    } else if (wanted == KVF_IO_URING) {
        return kvf_fail(KVF_ERROR_UNAVAILABLE, "options.io is io_uring, but %s", missing);
    } else {
        kvf_fall_back(job->context, KVF_COUNT_NO_URING, missing);
    }
    return KVF_OK;
}

kvf_status kvf_file_executor(kvf_job *job, kvf_work_executor *executor)
{
    const kvf_request *request = &job->request;
    const kvf_side *slow = &request->sides[request->slow];
    bool writes = request->sides[KVF_DST].place == KVF_FILE;
    uint32_t alignment = drive_alignment(request);
    KVF_TRY(choose_back_end(job, alignment));
    uint64_t pieces = slow->ids != NULL
                          ? kvf_estimate_pieces(request, request->stored_planes, !request->slow)
                          : request->count;
    uint32_t threads =
        alignment == 0 ? (uint32_t)kvf_max(job->context->settings.cpu_threads, MIN_BUFFERED_THREADS)
        : writes       ? DIRECT_WRITE_THREADS
                       : DIRECT_READ_THREADS;
    /* Heads are part of an item, and a drive charges by the operation. */
    uint64_t uncut = kvf_request_is_packed(request) ? KVF_MAX_TASK_BYTES : UNCUT_BYTES;
    *executor = (kvf_work_executor){.run = kvf_file_run_threads,
                                    .finish = kvf_file_finish,
                                    .kind = writes ? KVF_WRITING : KVF_READING,
                                    .workers = threads,
                                    .depth = threads,
                                    .min_task_bytes =
                                        kvf_clamp(request->bytes / pieces, MIN_TASK_BYTES, uncut)};
    if (job->io == KVF_IO_URING) {
        executor->run = kvf_file_run_uring;
        executor->workers =
            slow->pool != NULL ? (uint32_t)kvf_min(slow->file_count, MAX_URING_WORKERS) : 1;
        executor->depth = KVF_URING_DEPTH;
    }
    return KVF_OK;
}
