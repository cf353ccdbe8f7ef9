#include "route/pipeline.h"

#include "request/packed.h"

/* The first and last chunks overlap with nothing, so a short copy gets small ones. */
#define MIN_CHUNKS 8
#define MIN_HOST_CHUNK_BYTES KVF_MIB
#define MIN_DEVICE_CHUNK_BYTES (8 * KVF_MIB)
#define CHUNK_UNIT (4 * KVF_KIB)
/* A little under what the driver queues on one stream. */
#define MAX_QUEUED 960

#define ACCEL(call, ...) submit->device->accel->ops->call(submit->device->accel, __VA_ARGS__)

/* A call that blocks on the driver's full queue cannot be interrupted, so the wait is here. */
static kvf_status wait_for_queue(const kvf_job *job)
{
    if (job->context->settings.interrupt == NULL) {
        return KVF_OK;
    }
    for (int64_t since = kvf_now();; kvf_pause(since, 0)) {
        KVF_TRY(kvf_context_check_interrupt(job->context));
        if (job->queued == NULL || *job->queued < MAX_QUEUED) {
            return KVF_OK;
        }
    }
}

kvf_status kvf_pipeline_join_queue(kvf_submit_state *submit)
{
    kvf_job *job = submit->job;
    job->queued = &submit->device->queued[(uintptr_t)submit->stream % KVF_STREAM_COUNTERS];
    return *job->queued >= MAX_QUEUED ? wait_for_queue(job) : KVF_OK;
}

kvf_status kvf_pipeline_take_ring(kvf_submit_state *submit, kvf_place place, bool may_share)
{
    kvf_job *job = submit->job;
    kvf_staging_rings *rings =
        place == KVF_HOST ? &submit->device->host_rings : &submit->device->device_rings;
    KVF_TRY(kvf_rings_take(submit->device, rings, submit->stream, may_share, &job->staging));
    uint64_t wanted = kvf_max(kvf_round_up(job->request.bytes / MIN_CHUNKS, CHUNK_UNIT),
                              place == KVF_HOST ? MIN_HOST_CHUNK_BYTES : MIN_DEVICE_CHUNK_BYTES);
    /* On the host, heads need as much room again: for their tails, or to be unpacked. */
    uint64_t room =
        rings->slot_bytes / (place == KVF_HOST && kvf_request_is_packed(&job->request) ? 2 : 1);
    submit->ring_place = place;
    submit->ring = (kvf_ring_layout){.start = job->staging->ring,
                                     .slot_bytes = rings->slot_bytes,
                                     .slots = rings->slots,
                                     .chunk_bytes = kvf_min(wanted, room)};
    if (place == KVF_HOST) {
        submit->host_alias = job->staging->pinned.alias;
    }
    kvf_chunker chunks;
    kvf_chunker_init(&chunks, &job->request, kvf_chunk_whole(&job->request),
                     submit->ring.chunk_bytes);
    for (kvf_chunk chunk; kvf_chunker_next(&chunks, &chunk);) {
        submit->ring.chunks++;
    }
    return KVF_OK;
}

/* What is enqueued still runs, so the workers still fill the slots that it reads: they hold another
 * request's bytes. The steps that follow see to it that the job ends after that. */
static kvf_status note(const kvf_submit_state *submit, kvf_status status)
{
    if (status != KVF_OK) {
        kvf_job *job = submit->job;
        job->submit_status = status;
        kvf_job_fail_all(job, kvf_device_note(submit->device, status), 0);
        if (job->work != NULL) {
            kvf_work_cancel(job->work, job->request.slow == KVF_SRC ? submit->chunks_enqueued : 0);
        }
    }
    return status;
}

/* Where the driver refuses to order something, waiting for it here has the same effect. */
static bool or_wait(const kvf_submit_state *submit, kvf_status status, void *stream)
{
    if (kvf_device_note(submit->device, status) != KVF_OK) {
        note(submit, ACCEL(stream_synchronize, stream));
    }
    return status == KVF_OK;
}

static void make_stream_wait_for_work(const kvf_submit_state *submit, uint32_t chunks, void *stream)
{
    kvf_record *record = submit->job->record;
    kvf_status status =
        ACCEL(wait_value, kvf_submit_flag(submit, &record->released), chunks, stream);
    if (kvf_device_note(submit->device, status) != KVF_OK) {
        for (int64_t since = kvf_now(); record->released < chunks;) {
            kvf_pause(since, 0);
        }
    }
}

/* Between the ring and the device's own side. */
static kvf_status fast_stage(kvf_submit_state *submit, kvf_chunk chunk, uint32_t index,
                             void *stream)
{
    const kvf_request *request = &submit->job->request;
    kvf_stage stage =
        kvf_stage_of(request, chunk, request->slow, kvf_ring_slot(&submit->ring, index));
    if (submit->job->plan.kernels) {
        return kvf_kernel_enqueue(submit, &stage, stream, index == 0 ? KVF_CHECK_IDS : 0);
    }
    stage = kvf_stage_raw(stage);
    return kvf_dma_enqueue(submit, &stage, stream);
}

static kvf_status slow_stage(kvf_submit_state *submit, kvf_chunk chunk, uint32_t index,
                             void *stream)
{
    const kvf_request *request = &submit->job->request;
    kvf_stage stage =
        kvf_stage_of(request, chunk, !request->slow, kvf_ring_slot(&submit->ring, index));
    return submit->job->io == KVF_IO_CUFILE ? kvf_cufile_enqueue(submit, &stage, stream)
                                            : kvf_dma_enqueue(submit, &stage, stream);
}

/* Workers do the slow stage. A load waits for them to fill the slot, an offload to empty it. */
static kvf_status pass_host_ring(kvf_submit_state *submit, kvf_chunk chunk, uint32_t index,
                                 void *stream)
{
    kvf_record *record = submit->job->record;
    uint32_t lead = submit->job->request.slow == KVF_SRC ? 0 : submit->ring.slots;
    if (index >= lead) {
        KVF_TRY(ACCEL(wait_value, kvf_submit_flag(submit, &record->released), index - lead + 1,
                      stream));
    }
    submit->chunks_enqueued++;
    *submit->job->queued += KVF_OPERATIONS_PER_CHUNK;
    KVF_TRY(fast_stage(submit, chunk, index, stream));
    return ACCEL(write_value, kvf_submit_flag(submit, &record->reached), index + 2, stream);
}

/* The slow stage runs on the caller's stream and the fast one on the ring's, so they overlap. */
static kvf_status pass_device_ring(kvf_submit_state *submit, kvf_chunk chunk, uint32_t index,
                                   void *stream)
{
    kvf_staging_ring *staging = submit->job->staging;
    bool loads = submit->job->request.slow == KVF_SRC;
    uint32_t slot = index % submit->ring.slots;
    void *beside = staging->streams[index % KVF_RING_STREAMS];
    void *filler = loads ? stream : beside;
    void *emptier = loads ? beside : stream;
    if (index >= submit->ring.slots) {
        KVF_TRY(ACCEL(event_wait, staging->emptied[slot], filler));
    } else if (!loads) {
        KVF_TRY(ACCEL(event_wait, staging->begun, filler));
    }
    KVF_TRY((loads ? slow_stage : fast_stage)(submit, chunk, index, filler));
    KVF_TRY(kvf_device_order(submit->device, emptier, filler, staging->filled[slot]));
    KVF_TRY((loads ? fast_stage : slow_stage)(submit, chunk, index, emptier));
    bool reused = index + submit->ring.slots < submit->ring.chunks;
    return reused || submit->job->checkpoints != NULL
               ? ACCEL(event_record, staging->emptied[slot], emptier)
               : KVF_OK;
}

/* After chunk `index`. The kernels of a load are on several streams, so the latest waits for the
 * others; the caller's stream must not, or its DMA would pause. */
static kvf_status report_ring_progress(kvf_submit_state *submit, uint32_t index, uint32_t end_plane,
                                       void *stream)
{
    const kvf_job *job = submit->job;
    const uint32_t slots = submit->ring.slots;
    if (job->request.slow == KVF_SRC) {
        stream = job->staging->streams[index % KVF_RING_STREAMS];
        for (uint32_t back = 1; back < KVF_RING_STREAMS && back <= index; back++) {
            KVF_TRY(ACCEL(event_wait, job->staging->emptied[(index - back) % slots], stream));
        }
    }
    kvf_checkpoints_record(job->checkpoints, submit->device, end_plane, stream);
    return KVF_OK;
}

static kvf_status pass_chunks(kvf_submit_state *submit, void *stream)
{
    kvf_job *job = submit->job;
    kvf_staging_ring *staging = job->staging;
    bool on_host = submit->ring_place == KVF_HOST;
    if (staging->used) {
        KVF_TRY(ACCEL(event_wait, staging->idle, stream));
    }
    KVF_TRY(kvf_lists_enqueue(submit, stream));
    KVF_TRY(on_host ? ACCEL(write_value, kvf_submit_flag(submit, &job->record->reached), 1, stream)
                    : ACCEL(event_record, staging->begun, stream));
    kvf_chunker chunks;
    kvf_chunker_init(&chunks, &job->request, kvf_chunk_whole(&job->request),
                     submit->ring.chunk_bytes);
    kvf_chunk chunk;
    uint32_t checkpoint = kvf_request_next_checkpoint(&job->request, 0);
    for (uint32_t index = 0; kvf_chunker_next(&chunks, &chunk); index++) {
        /* A copy that is cut short still runs, so somebody must hold a ticket to it. */
        KVF_TRY(index > 0 && submit->ticket != NULL ? wait_for_queue(job) : KVF_OK);
        KVF_TRY((on_host ? pass_host_ring : pass_device_ring)(submit, chunk, index, stream));
        if (!on_host && chunks.group >= checkpoint && !kvf_chunker_done(&chunks)) {
            KVF_TRY(report_ring_progress(submit, index, chunks.group, stream));
            while (checkpoint <= chunks.group) {
                checkpoint = kvf_request_next_checkpoint(&job->request, checkpoint);
            }
        }
    }
    return KVF_OK;
}

static void through_ring(kvf_submit_state *submit, void *stream)
{
    kvf_staging_ring *staging = submit->job->staging;
    pthread_mutex_lock(&staging->enqueuing);
    bool failed = note(submit, pass_chunks(submit, stream)) != KVF_OK;
    if (submit->ring_place == KVF_HOST) {
        *submit->job->queued += kvf_ring_operations(&submit->ring, submit->chunks_enqueued);
    }
    if (failed && staging->used) {
        /* The wait for the ring's last user may be what failed, and its event is about to go. */
        note(submit, ACCEL(event_wait, staging->idle, stream));
    }
    bool offloads = submit->job->request.slow == KVF_DST;
    if (submit->ring_place == KVF_HOST && (offloads || failed)) {
        make_stream_wait_for_work(submit, submit->ring.chunks, stream);
    } else if (submit->ring_place == KVF_DEVICE && (!offloads || failed)) {
        for (uint32_t turn = 0; turn < kvf_min(KVF_RING_STREAMS, submit->ring.chunks); turn++) {
            void *beside = staging->streams[turn];
            or_wait(submit, kvf_device_order(submit->device, stream, beside, staging->filled[turn]),
                    beside);
        }
    }
    staging->used = or_wait(submit, ACCEL(event_record, staging->idle, stream), stream);
    pthread_mutex_unlock(&staging->enqueuing);
}

static kvf_status start_host_work(kvf_submit_state *submit, void *stream)
{
    KVF_TRY(kvf_lists_enqueue(submit, stream));
    return ACCEL(write_value, kvf_submit_flag(submit, &submit->job->record->reached), 1, stream);
}

/* By DMA or by kernels, with no ring. */
static kvf_status enqueue_in_place(kvf_submit_state *submit, void *stream)
{
    const kvf_job *job = submit->job;
    const kvf_request *request = &job->request;
    const bool by_dma = job->plan.route == KVF_ROUTE_DMA;
    KVF_TRY(by_dma ? KVF_OK : kvf_lists_enqueue(submit, stream));
    for (kvf_chunk batch = kvf_chunk_whole(request);; batch.first_plane = batch.end_plane) {
        batch.end_plane = kvf_request_next_checkpoint(request, batch.first_plane);
        kvf_stage stage = kvf_stage_of(request, batch, KVF_NO_RING, 0);
        bool is_last = batch.end_plane == request->plane_count;
        KVF_TRY(by_dma ? kvf_dma_enqueue(submit, &stage, stream)
                       : kvf_kernel_enqueue(submit, &stage, stream,
                                            is_last ? KVF_CHECK_IDS | KVF_ANNOUNCE_END : 0));
        if (is_last) {
            return KVF_OK;
        }
        kvf_checkpoints_record(job->checkpoints, submit->device, batch.end_plane, stream);
    }
}

/* Returns whether a kernel will announce the job's end. */
static bool enqueue_on(kvf_submit_state *submit, void *stream)
{
    kvf_job *job = submit->job;
    if (job->staging != NULL) {
        through_ring(submit, stream);
    } else if (job->work != NULL) {
        *job->queued += KVF_OPERATIONS_PER_CHUNK;
        note(submit, start_host_work(submit, stream));
        make_stream_wait_for_work(submit, 1, stream);
    } else {
        return note(submit, enqueue_in_place(submit, stream)) == KVF_OK && job->plan.kernels;
    }
    return false;
}

static bool needs_side_stream(const kvf_submit_state *submit)
{
    const kvf_job *job = submit->job;
    const kvf_accel *accel = submit->device->accel;
    uint64_t pieces = job->plan.route == KVF_ROUTE_DMA             ? submit->facts.pieces
                      : job->plan.route == KVF_ROUTE_STAGED        ? submit->facts.slow_pieces
                      : job->staging != NULL && !job->plan.kernels ? submit->facts.fast_pieces
                                                                   : 0;
    return kvf_batch_refuses_stream(accel, submit->stream) && pieces > KVF_MAX_UNBATCHED;
}

static void enqueue_on_side_stream(kvf_submit_state *submit)
{
    kvf_device *device = submit->device;
    void *side_stream = device->side_stream;
    pthread_mutex_lock(&device->side_stream_lock);
    or_wait(submit, kvf_device_order(device, side_stream, NULL, device->side_event), NULL);
    enqueue_on(submit, side_stream);
    or_wait(submit, kvf_device_order(device, NULL, side_stream, device->side_event), side_stream);
    pthread_mutex_unlock(&device->side_stream_lock);
}

void kvf_pipeline_enqueue(kvf_submit_state *submit)
{
    kvf_job *job = submit->job;
    /* First, since this thread may block on a full queue that only the workers can drain. */
    if (job->work != NULL) {
        kvf_work_start(job->work);
    }
    bool announced = false;
    if (needs_side_stream(submit)) {
        enqueue_on_side_stream(submit);
    } else {
        announced = enqueue_on(submit, submit->stream);
    }
    if (job->checkpoints != NULL) {
        kvf_checkpoints_record(job->checkpoints, submit->device, job->request.plane_count,
                               submit->stream);
    }
    kvf_flag done = kvf_submit_flag(submit, &job->record->done);
    if (!announced &&
        !or_wait(submit, ACCEL(write_value, done, 1, submit->stream), submit->stream) &&
        !submit->device->lost) {
        job->record->done = 1;
    }
}
