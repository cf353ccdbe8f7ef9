#include "api/pipeline.h"

#include "request/packed.h"

/* The first and last frames overlap with nothing, so a short copy gets small ones. */
#define MIN_FRAMES 8
#define MIN_HOST_FRAME_BYTES KVF_MIB
#define MIN_DEVICE_FRAME_BYTES (8 * KVF_MIB)
#define FRAME_UNIT (4 * KVF_KIB)
/* A little under what the driver queues on one stream. */
#define MAX_QUEUED 960

#define ACCEL(call, ...) feed->device->accel->ops->call(feed->device->accel, __VA_ARGS__)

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

kvf_status kvf_pipeline_join_queue(kvf_feed *feed)
{
    kvf_job *job = feed->job;
    job->queued = &feed->device->queued[(uintptr_t)feed->stream % KVF_STREAM_COUNTERS];
    return *job->queued >= MAX_QUEUED ? wait_for_queue(job) : KVF_OK;
}

kvf_status kvf_pipeline_take_ring(kvf_feed *feed, kvf_place place, bool may_share)
{
    kvf_job *job = feed->job;
    kvf_lanes *lanes = place == KVF_HOST ? &feed->device->host_lanes : &feed->device->device_lanes;
    KVF_TRY(kvf_lanes_take(feed->device, lanes, feed->stream, may_share, &job->lane));
    uint64_t wanted = kvf_max(kvf_round_up(job->request.bytes / MIN_FRAMES, FRAME_UNIT),
                              place == KVF_HOST ? MIN_HOST_FRAME_BYTES : MIN_DEVICE_FRAME_BYTES);
    /* On the host, heads need as much room again: for their tails, or to be unpacked. */
    uint64_t room = lanes->slot_bytes / (place == KVF_HOST && job->request.code != 0 ? 2 : 1);
    feed->ring_place = place;
    feed->ring = (kvf_ring){.start = job->lane->ring,
                            .slot_bytes = lanes->slot_bytes,
                            .slots = lanes->slots,
                            .frame_bytes = kvf_min(wanted, room)};
    if (place == KVF_HOST) {
        feed->host_alias = job->lane->pinned.alias;
    }
    kvf_chunker frames;
    kvf_chunker_init(&frames, &job->request, kvf_chunk_whole(&job->request),
                     feed->ring.frame_bytes);
    for (kvf_chunk frame; kvf_chunker_next(&frames, &frame);) {
        feed->ring.frames++;
    }
    return KVF_OK;
}

static kvf_flag flag_of(const kvf_feed *feed, _Atomic uint32_t *word)
{
    return (kvf_flag){word, (uintptr_t)word + feed->device->records.alias};
}

/* What is enqueued still runs, so the workers still fill the slots that it reads: they hold another
 * request's bytes. The steps that follow see to it that the job ends after that. */
static kvf_status note(const kvf_feed *feed, kvf_status status)
{
    if (status != KVF_OK) {
        kvf_job *job = feed->job;
        job->submit_status = status;
        kvf_job_fail_all(job, kvf_device_note(feed->device, status), 0);
        if (job->work != NULL) {
            kvf_work_cancel(job->work, job->request.far == KVF_SRC ? feed->frames_enqueued : 0);
        }
    }
    return status;
}

/* Where the driver refuses to order something, waiting for it here has the same effect. */
static bool or_wait(const kvf_feed *feed, kvf_status status, void *stream)
{
    if (kvf_device_note(feed->device, status) != KVF_OK) {
        note(feed, ACCEL(stream_synchronize, stream));
    }
    return status == KVF_OK;
}

static void park_until_work_ends(const kvf_feed *feed, uint32_t frames, void *stream)
{
    kvf_record *record = feed->job->record;
    kvf_status status = ACCEL(park, flag_of(feed, &record->released), frames, stream);
    if (kvf_device_note(feed->device, status) != KVF_OK) {
        for (int64_t since = kvf_now(); record->released < frames;) {
            kvf_pause(since, 0);
        }
    }
}

/* Between the ring and the device's own side. */
static kvf_status near_hop(kvf_feed *feed, kvf_chunk frame, uint32_t index, void *stream)
{
    const kvf_request *request = &feed->job->request;
    kvf_hop hop = kvf_hop_of(request, frame, request->far, kvf_ring_slot(&feed->ring, index));
    if (feed->job->plan.kernels) {
        return kvf_kernel_enqueue(feed, &hop, stream, index == 0 ? KVF_AUDIT_IDS : 0);
    }
    kvf_request twin;
    hop = kvf_hop_unpacked(&hop, &twin);
    return kvf_dma_enqueue(feed, &hop, stream);
}

static kvf_status far_hop(kvf_feed *feed, kvf_chunk frame, uint32_t index, void *stream)
{
    const kvf_request *request = &feed->job->request;
    kvf_hop hop = kvf_hop_of(request, frame, !request->far, kvf_ring_slot(&feed->ring, index));
    return feed->job->cufile != NULL ? kvf_cufile_enqueue(feed, &hop, stream)
                                     : kvf_dma_enqueue(feed, &hop, stream);
}

/* Workers do the far hop. A load waits for them to fill this frame's slot, a store to empty it. */
static kvf_status pass_host_ring(kvf_feed *feed, kvf_chunk frame, uint32_t index, void *stream)
{
    kvf_record *record = feed->job->record;
    uint32_t lead = feed->job->request.far == KVF_SRC ? 0 : feed->ring.slots;
    if (index >= lead) {
        KVF_TRY(ACCEL(park, flag_of(feed, &record->released), index - lead + 1, stream));
    }
    feed->frames_enqueued++;
    *feed->job->queued += KVF_OPERATIONS_PER_FRAME;
    KVF_TRY(near_hop(feed, frame, index, stream));
    return ACCEL(signal, flag_of(feed, &record->reached), index + 2, stream);
}

/* The far hop runs on the caller's stream and the near one on the slot's, so that both are busy. */
static kvf_status pass_device_ring(kvf_feed *feed, kvf_chunk frame, uint32_t index, void *stream)
{
    kvf_lane *lane = feed->job->lane;
    bool loads = feed->job->request.far == KVF_SRC;
    uint32_t slot = index % feed->ring.slots;
    void *filler = loads ? stream : lane->streams[slot];
    void *emptier = loads ? lane->streams[slot] : stream;
    if (index >= feed->ring.slots) {
        KVF_TRY(ACCEL(event_wait, lane->emptied[slot], filler));
    } else if (!loads) {
        KVF_TRY(ACCEL(event_wait, lane->begun, filler));
    }
    KVF_TRY((loads ? far_hop : near_hop)(feed, frame, index, filler));
    KVF_TRY(kvf_device_order(feed->device, emptier, filler, lane->filled[slot]));
    KVF_TRY((loads ? near_hop : far_hop)(feed, frame, index, emptier));
    bool reused = index + feed->ring.slots < feed->ring.frames;
    return reused ? ACCEL(event_record, lane->emptied[slot], emptier) : KVF_OK;
}

static kvf_status pass_frames(kvf_feed *feed, void *stream)
{
    kvf_job *job = feed->job;
    kvf_lane *lane = job->lane;
    bool on_host = feed->ring_place == KVF_HOST;
    if (lane->used) {
        KVF_TRY(ACCEL(event_wait, lane->idle, stream));
    }
    KVF_TRY(kvf_lists_enqueue(feed, stream));
    KVF_TRY(on_host ? ACCEL(signal, flag_of(feed, &job->record->reached), 1, stream)
                    : ACCEL(event_record, lane->begun, stream));
    kvf_chunker frames;
    kvf_chunker_init(&frames, &job->request, kvf_chunk_whole(&job->request),
                     feed->ring.frame_bytes);
    kvf_chunk frame;
    for (uint32_t index = 0; kvf_chunker_next(&frames, &frame); index++) {
        /* A copy that is cut short still runs, so somebody must hold a ticket to it. */
        KVF_TRY(index > 0 && feed->ticket != NULL ? wait_for_queue(job) : KVF_OK);
        KVF_TRY((on_host ? pass_host_ring : pass_device_ring)(feed, frame, index, stream));
    }
    return KVF_OK;
}

static void through_ring(kvf_feed *feed, void *stream)
{
    kvf_lane *lane = feed->job->lane;
    pthread_mutex_lock(&lane->enqueuing);
    bool failed = note(feed, pass_frames(feed, stream)) != KVF_OK;
    if (feed->ring_place == KVF_HOST) {
        *feed->job->queued += kvf_ring_operations(&feed->ring, feed->frames_enqueued);
    }
    if (failed && lane->used) {
        /* The wait for the lane's last user may be what failed, and its event is about to go. */
        note(feed, ACCEL(event_wait, lane->idle, stream));
    }
    bool stores = feed->job->request.far == KVF_DST;
    if (feed->ring_place == KVF_HOST && (stores || failed)) {
        park_until_work_ends(feed, feed->ring.frames, stream);
    } else if (feed->ring_place == KVF_DEVICE && (!stores || failed)) {
        for (uint32_t slot = 0; slot < kvf_min(feed->ring.slots, feed->ring.frames); slot++) {
            void *beside = lane->streams[slot];
            or_wait(feed, kvf_device_order(feed->device, stream, beside, lane->filled[slot]),
                    beside);
        }
    }
    lane->used = or_wait(feed, ACCEL(event_record, lane->idle, stream), stream);
    pthread_mutex_unlock(&lane->enqueuing);
}

static kvf_status start_host_work(kvf_feed *feed, void *stream)
{
    KVF_TRY(kvf_lists_enqueue(feed, stream));
    return ACCEL(signal, flag_of(feed, &feed->job->record->reached), 1, stream);
}

/* Returns whether a kernel will announce the job's end. */
static bool enqueue_on(kvf_feed *feed, void *stream)
{
    kvf_job *job = feed->job;
    kvf_hop whole = kvf_hop_of(&job->request, kvf_chunk_whole(&job->request), KVF_NO_RING, 0);
    if (job->lane != NULL) {
        through_ring(feed, stream);
    } else if (job->work != NULL) {
        *job->queued += KVF_OPERATIONS_PER_FRAME;
        note(feed, start_host_work(feed, stream));
        park_until_work_ends(feed, 1, stream);
    } else if (job->plan.route == KVF_ROUTE_DMA) {
        note(feed, kvf_dma_enqueue(feed, &whole, stream));
    } else if (note(feed, kvf_lists_enqueue(feed, stream)) == KVF_OK) {
        uint32_t duties = KVF_AUDIT_IDS | KVF_ANNOUNCE_END;
        return note(feed, kvf_kernel_enqueue(feed, &whole, stream, duties)) == KVF_OK;
    }
    return false;
}

static bool needs_detour(const kvf_feed *feed)
{
    const kvf_job *job = feed->job;
    const kvf_accel *accel = feed->device->accel;
    uint64_t pieces = job->plan.route == KVF_ROUTE_DMA          ? feed->facts.pieces
                      : job->plan.route == KVF_ROUTE_STAGED     ? feed->facts.far_pieces
                      : job->lane != NULL && !job->plan.kernels ? feed->facts.near_pieces
                                                                : 0;
    return feed->stream == NULL && accel->no_batch == NULL && !accel->null_stream_batches &&
           pieces > KVF_MAX_UNBATCHED;
}

static void enqueue_on_detour(kvf_feed *feed)
{
    kvf_device *device = feed->device;
    void *detour = device->detour_stream;
    pthread_mutex_lock(&device->detour_lock);
    or_wait(feed, kvf_device_order(device, detour, NULL, device->detour_event), NULL);
    enqueue_on(feed, detour);
    or_wait(feed, kvf_device_order(device, NULL, detour, device->detour_event), detour);
    pthread_mutex_unlock(&device->detour_lock);
}

void kvf_pipeline_enqueue(kvf_feed *feed)
{
    kvf_job *job = feed->job;
    /* First, since this thread may block on a full queue that only the workers can drain. */
    if (job->work != NULL) {
        kvf_work_start(job->work);
    }
    bool announced = false;
    if (needs_detour(feed)) {
        enqueue_on_detour(feed);
    } else {
        announced = enqueue_on(feed, feed->stream);
    }
    kvf_flag done = flag_of(feed, &job->record->done);
    if (!announced && !or_wait(feed, ACCEL(signal, done, 1, feed->stream), feed->stream) &&
        !feed->device->lost) {
        job->record->done = 1;
    }
}
