#include "job/turn.h"

#include <stdlib.h>

#include "job/work.h"
#include "request/footprint.h"

struct kvf_turn {
    kvf_footprint footprints[KVF_SIDES];
    kvf_job *awaited; /* the latest earlier copy that conflicts, or NULL */
};

kvf_status kvf_turn_create(kvf_job *job)
{
    /* A copy that is being submitted at this moment on another thread is not an earlier one. */
    if (job->context->counters[KVF_COUNT_IN_FLIGHT] == 0) {
        return KVF_OK;
    }
    job->turn = calloc(1, sizeof *job->turn);
    if (job->turn == NULL) {
        return kvf_out_of_memory("a copy");
    }
    for (int side = 0; side < KVF_SIDES; side++) {
        kvf_footprint *footprint = &job->turn->footprints[side];
        KVF_TRY(job->request.sides[side].pool != NULL
                    ? kvf_footprint_of_ids(footprint, &job->request, side)
                    : kvf_footprint_of_bytes(footprint, &job->request, side));
    }
    return job->context->accel != NULL ? kvf_watcher_prepare(&job->context->watcher) : KVF_OK;
}

void kvf_turn_free(kvf_turn *turn)
{
    if (turn != NULL) {
        kvf_footprint_free(&turn->footprints[KVF_DST]);
        kvf_footprint_free(&turn->footprints[KVF_SRC]);
        free(turn);
    }
}

static bool touches(const kvf_footprint *footprint, const kvf_request *request, int which)
{
    const kvf_side *side = &request->sides[which];
    if (side->pool != footprint->side->pool || side->place != footprint->side->place) {
        return false;
    }
    if (side->pool == NULL) {
        uint64_t address = 0;
        return kvf_footprint_meets_bytes(footprint, request, which, &address);
    }
    for (uint32_t i = 0; side->ids != NULL && i < request->count; i += kvf_side_run(side, i)) {
        uint64_t id = (uint64_t)side->ids[i];
        if (side->ids[i] >= 0 &&
            kvf_footprint_meets(footprint, (kvf_range){id, id + kvf_side_run(side, i)})) {
            return true;
        }
    }
    return side->ids == NULL;
}

static bool conflicts(const kvf_job *job, const kvf_job *earlier)
{
    /* With no accelerator, a stream is only a name for a queue. */
    if (job->options.stream != NULL && job->options.stream == earlier->options.stream) {
        return true;
    }
    const kvf_footprint *own = job->turn->footprints;
    return touches(&own[KVF_DST], &earlier->request, KVF_DST) ||
           touches(&own[KVF_DST], &earlier->request, KVF_SRC) ||
           touches(&own[KVF_SRC], &earlier->request, KVF_DST);
}

/* Nothing tells us when a stream's copy ends, so the watcher looks while a copy waits for one. */
static bool poll_streams(void *state)
{
    kvf_context *context = state;
    pthread_mutex_lock(&context->lock);
    kvf_jobs_reap_locked(context);
    context->polling_streams = context->awaiting_streams > 0;
    bool done = !context->polling_streams;
    pthread_mutex_unlock(&context->lock);
    return done;
}

static bool await_conflict_before(kvf_job *job, kvf_job *later)
{
    kvf_context *context = job->context;
    kvf_job *earlier = TAILQ_PREV(later, kvf_job_list, link);
    while (earlier != NULL && !conflicts(job, earlier)) {
        earlier = TAILQ_PREV(earlier, kvf_job_list, link);
    }
    job->turn->awaited = earlier;
    if (earlier == NULL) {
        return false;
    }
    earlier->holds_up = true;
    context->awaiting_streams += earlier->device != NULL;
    if (earlier->device != NULL && !context->polling_streams) {
        context->polling_streams = true;
        context->stream_watch = (kvf_watch){.poll = poll_streams, .state = context};
        kvf_watcher_add(&context->watcher, &context->stream_watch);
    }
    return true;
}

bool kvf_turn_is_now(kvf_job *job)
{
    kvf_context *context = job->context;
    pthread_mutex_lock(&context->lock);
    bool waits = job->turn != NULL && await_conflict_before(job, job);
    pthread_mutex_unlock(&context->lock);
    return !waits;
}

void kvf_turns_pass(kvf_job *retiring)
{
    for (kvf_job *job = TAILQ_NEXT(retiring, link); job != NULL; job = TAILQ_NEXT(job, link)) {
        if (job->turn != NULL && job->turn->awaited == retiring) {
            job->context->awaiting_streams -= retiring->device != NULL;
            if (!await_conflict_before(job, retiring)) {
                kvf_work_start(job->work);
            }
        }
    }
}
