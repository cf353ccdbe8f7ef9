#include "job/work.h"

#include <stdlib.h>
#include <string.h>

#define TASKS_PER_DEPTH 4
#define TASK_UNIT (4 * KVF_KIB) /* so that cutting an aligned item keeps it aligned */

struct kvf_work {
    kvf_work_item work_item; /* first, so that it points at the work */
    kvf_watch watch;
    kvf_job *job;
    kvf_work_executor executor;
    kvf_ring_layout ring;
    int ring_side;
    uint64_t task_bytes;

    /* The job's request; or, where ids are on the device, `resolved`, a copy that knows them. */
    const kvf_request *request;
    kvf_request resolved;
    uint64_t id_lists[KVF_SIDES];

    _Atomic uint32_t end_chunk; /* lower than the ring's once the work is cancelled */
    pthread_mutex_t lock;
    kvf_chunker chunks, tasks; /* the tasks are those of `chunk`, the latest to open */
    kvf_stage chunk;
    uint32_t opened, released;
    uint32_t unfinished[KVF_MAX_SLOTS]; /* tasks, by slot */
    uint32_t workers;                   /* posted or running */
    uint32_t awaited;                   /* what the watcher waits for; 0: it does not */
    uint32_t awaiting_chunk;            /* the chunk that can then open */
};

static kvf_workers *workers_of(const kvf_work *work)
{
    return &work->job->context->workers[work->executor.kind];
}

/* What the stream must have reached before the next chunk can open. */
static uint32_t gate(const kvf_work *work)
{
    if (work->ring_side == KVF_SRC) {
        return work->opened + 2;
    }
    return work->opened < work->ring.slots ? 1 : work->opened - work->ring.slots + 2;
}

static bool is_lost(const kvf_work *work)
{
    return work->job->device != NULL && work->job->device->lost;
}

static bool is_wanted(const kvf_work *work, uint32_t chunk)
{
    return chunk < work->end_chunk && !is_lost(work);
}

static bool has_tasks_left(const kvf_work *work)
{
    return is_wanted(work, work->opened - !kvf_chunker_done(&work->tasks));
}

static bool has_task_ready(const kvf_work *work)
{
    const kvf_record *record = work->job->record;
    return has_tasks_left(work) &&
           (!kvf_chunker_done(&work->tasks) || record == NULL || record->reached >= gate(work));
}

static void resolve_ids(kvf_work *work)
{
    kvf_request *request = &work->resolved;
    for (uint32_t position = 0; position < request->count; position++) {
        int64_t ids[KVF_SIDES];
        for (int i = 0; i < KVF_SIDES; i++) {
            const kvf_side *side = &work->job->request.sides[i];
            kvf_kernel_side list = {.ids = work->id_lists[i], .id_bytes = side->id_bytes};
            ids[i] = side->ids != NULL ? side->ids[position] : kvf_kernel_id(&list, position);
        }
        bool kept = !request->skip_negative || (ids[KVF_DST] >= 0 && ids[KVF_SRC] >= 0);
        for (int i = 0; i < KVF_SIDES && kept; i++) {
            kept = (uint64_t)ids[i] < request->sides[i].items;
            if (!kept) {
                kvf_job_fail(work->job, position, kvf_request_bad_id(request, i, position, ids[i]),
                             0);
            }
        }
        for (int i = 0; i < KVF_SIDES; i++) {
            request->sides[i].ids[position] = kept ? ids[i] : -1;
        }
    }
    kvf_request_find_runs(request);
}

static void open_chunk(kvf_work *work)
{
    kvf_record_fence();
    if (work->opened == 0 && work->request == &work->resolved) {
        resolve_ids(work);
    }
    kvf_chunk chunk = {0};
    kvf_chunker_next(&work->chunks, &chunk);
    work->chunk = kvf_stage_of(work->request, chunk, work->ring_side,
                               kvf_ring_slot(&work->ring, work->opened++));
    kvf_chunker_init(&work->tasks, work->request, chunk, work->task_bytes);
}

bool kvf_work_take_task(kvf_worker_state *worker_state, kvf_task *task)
{
    kvf_work *work = worker_state->job->work;
    if (worker_state->took_any && kvf_workers_contended(workers_of(work))) {
        return false;
    }
    pthread_mutex_lock(&work->lock);
    bool ready = has_task_ready(work);
    if (ready) {
        if (kvf_chunker_done(&work->tasks)) {
            open_chunk(work);
        }
        *task = (kvf_task){work->chunk, work->opened - 1};
        kvf_chunker_next(&work->tasks, &task->stage.chunk);
        work->unfinished[task->chunk % work->ring.slots]++;
        worker_state->took_any = true;
    }
    pthread_mutex_unlock(&work->lock);
    return ready;
}

static void release_stream(const kvf_work *work, uint32_t chunks)
{
    if (work->job->record != NULL) {
        kvf_record_fence();
        work->job->record->released = chunks;
    }
}

static void count_as_passed(const kvf_work *work, int64_t operations)
{
    if (work->job->queued != NULL) {
        *work->job->queued -= operations;
    }
}

void kvf_work_finish_task(kvf_worker_state *worker_state, const kvf_task *task)
{
    kvf_work *work = worker_state->job->work;
    pthread_mutex_lock(&work->lock);
    work->unfinished[task->chunk % work->ring.slots]--;
    uint32_t handed_out = work->opened - !kvf_chunker_done(&work->tasks);
    while (work->released < handed_out &&
           work->unfinished[work->released % work->ring.slots] == 0) {
        count_as_passed(work, KVF_OPERATIONS_PER_CHUNK);
        if (++work->released < work->ring.chunks) {
            release_stream(work, work->released);
        }
    }
    bool was_last = work->released == work->ring.chunks;
    pthread_mutex_unlock(&work->lock);
    if (was_last) {
        if (work->executor.finish != NULL) {
            work->executor.finish(work->job);
        }
        release_stream(work, work->ring.chunks);
    }
}

/* Calls in workers or the watcher, as needed, and unlocks. Returns whether the work has ended. */
static bool carry_on(kvf_work *work)
{
    /* The first answer is kept, so that a stop between two cannot leave the work with nobody. */
    bool tasks_left = has_tasks_left(work);
    if (has_task_ready(work)) {
        if (work->workers < work->executor.workers) {
            kvf_workers_post(workers_of(work), &work->work_item,
                             work->executor.workers - work->workers);
            work->workers = work->executor.workers;
        }
    } else if (tasks_left && work->awaited == 0) {
        work->awaited = gate(work);
        work->awaiting_chunk = work->opened;
        kvf_watcher_add(&work->job->context->watcher, &work->watch);
    }
    bool ended = work->workers == 0 && work->awaited == 0;
    pthread_mutex_unlock(&work->lock);
    return ended;
}

static void end(kvf_work *work)
{
    /* A device that only seems lost goes on to read slots that hold another request's bytes. */
    if (work->ring_side == KVF_DST && work->released < work->ring.chunks && is_lost(work)) {
        memset(kvf_pointer(work->ring.start), 0, work->ring.slots * work->ring.slot_bytes);
    }
    count_as_passed(work, kvf_ring_operations(&work->ring, work->released));
    release_stream(work, work->ring.chunks);
    kvf_job_work_ended(work->job);
}

static void run_worker(kvf_work_item *work_item)
{
    kvf_work *work = (kvf_work *)work_item;
    kvf_worker_state worker_state = {.job = work->job};
    work->executor.run(&worker_state);
    work_item->running--;
    pthread_mutex_lock(&work->lock);
    work->workers--;
    if (carry_on(work)) {
        end(work);
    }
}

static bool poll_stream(void *state)
{
    kvf_work *work = state;
    if (work->job->record->reached < work->awaited && is_wanted(work, work->awaiting_chunk)) {
        return false;
    }
    pthread_mutex_lock(&work->lock);
    work->awaited = 0;
    if (carry_on(work)) {
        end(work);
    }
    return true;
}

void kvf_work_start(kvf_work *work)
{
    pthread_mutex_lock(&work->lock);
    /* Only a lost device ends it here, and jobs that start under the context's lock have none. */
    if (carry_on(work)) {
        end(work);
    }
}

void kvf_work_run_here(kvf_work *work)
{
    work->work_item.running = work->workers = 1;
    run_worker(&work->work_item);
}

bool kvf_work_has_begun(kvf_work *work)
{
    pthread_mutex_lock(&work->lock);
    bool begun = work->opened > 0;
    pthread_mutex_unlock(&work->lock);
    return begun;
}

void kvf_work_cancel(kvf_work *work, uint32_t end_chunk)
{
    work->end_chunk = end_chunk;
}

static kvf_status make_resolved_request(kvf_work *work, const uint64_t id_lists[KVF_SIDES])
{
    work->resolved = *work->request;
    work->request = &work->resolved;
    work->resolved.buffer = NULL;
    KVF_TRY(kvf_request_reserve(&work->resolved, work->job->context));
    for (int i = 0; i < KVF_SIDES; i++) {
        kvf_side *side = &work->resolved.sides[i];
        side->ids = kvf_request_new_list(&work->resolved, sizeof *side->ids);
        work->id_lists[i] = id_lists[i];
    }
    return KVF_OK;
}

kvf_status kvf_work_create(kvf_job *job, const kvf_work_executor *executor,
                           const kvf_ring_layout *ring, const uint64_t id_lists[KVF_SIDES])
{
    const kvf_request *request = &job->request;
    kvf_work *work = job->work = malloc(sizeof *work);
    if (work == NULL) {
        return kvf_out_of_memory("a copy");
    }
    *work = (kvf_work){
        .work_item.run = run_worker,
        .watch = {.poll = poll_stream, .state = work},
        .job = job,
        .executor = *executor,
        .ring = ring != NULL
                    ? *ring
                    : (kvf_ring_layout){.slots = 1, .chunk_bytes = UINT64_MAX, .chunks = 1},
        .ring_side = ring != NULL ? !request->slow : KVF_NO_RING,
        .request = request,
        .lock = PTHREAD_MUTEX_INITIALIZER};
    work->end_chunk = work->ring.chunks;
    uint64_t open_bytes =
        ring != NULL ? kvf_min(request->bytes, ring->slots * ring->chunk_bytes) : request->bytes;
    work->task_bytes = kvf_round_up(kvf_clamp(open_bytes / (TASKS_PER_DEPTH * executor->depth),
                                              executor->min_task_bytes, KVF_MAX_TASK_BYTES),
                                    TASK_UNIT);
    work->executor.workers =
        (uint32_t)kvf_min(executor->workers, kvf_divide_up(open_bytes, work->task_bytes));
    if (kvf_request_has_device_ids(request)) {
        KVF_TRY(make_resolved_request(work, id_lists));
    }
    kvf_chunker_init(&work->chunks, work->request, kvf_chunk_whole(request),
                     work->ring.chunk_bytes);
    KVF_TRY(kvf_workers_prepare(workers_of(work)));
    return job->device != NULL ? kvf_watcher_prepare(&job->context->watcher) : KVF_OK;
}

void kvf_work_free(kvf_work *work)
{
    if (work == NULL) {
        return;
    }
    kvf_request_free_lists(&work->resolved, work->job->context);
    pthread_mutex_destroy(&work->lock);
    free(work);
}
