/* The way of a request: validate, plan, take what the route needs, and start. Up to its admission a
 * job can be refused; from there on, a failure goes to its ticket. */
#include <inttypes.h>

#include "api/extents.h"
#include "core/descriptor.h"
#include "job/dependencies.h"
#include "route/pipeline.h"

/* Waking a worker and then the waiter takes longer than copying this much. */
#define MAX_INLINE_BYTES (256 * KVF_KIB)

static kvf_status read_options(kvf_job *job, const kvf_copy_options *given)
{
    kvf_copy_options *options = &job->options;
    if (given != NULL) {
        KVF_TRY(kvf_read_descriptor(options, given, "options"));
    }
    if ((unsigned)options->route > KVF_ROUTE_FILE) {
        return kvf_fail(KVF_ERROR_INVALID, "options.route is %d, which names none",
                        (int)options->route);
    }
    if ((unsigned)options->io > KVF_IO_CUFILE) {
        return kvf_fail(KVF_ERROR_INVALID, "options.io is %d, which names none", (int)options->io);
    }
    if ((options->flags & ~(KVF_COPY_SKIP_NEGATIVE | KVF_COPY_NO_KERNELS | KVF_COPY_DURABLE)) !=
        0) {
        return kvf_fail(KVF_ERROR_INVALID, "options.flags is %#x, with unknown bits",
                        options->flags);
    }
    if (options->progress > KVF_MAX_PLANES) {
        return kvf_fail(KVF_ERROR_INVALID,
                        "options.progress is %" PRIu64 "; a layer has at most %u planes",
                        options->progress, KVF_MAX_PLANES);
    }
    kvf_request_set_layers(&job->request, job->context, (uint32_t)options->progress);
    job->request.skip_negative = (options->flags & KVF_COPY_SKIP_NEGATIVE) != 0;
    return KVF_OK;
}

static bool needs_stream(const kvf_job *job)
{
    const kvf_side *sides = job->request.sides;
    return sides[KVF_DST].place == KVF_DEVICE || sides[KVF_SRC].place == KVF_DEVICE ||
           kvf_request_has_device_ids(&job->request) ||
           (job->options.stream != NULL && job->context->accel != NULL);
}

/* That of the device memory; where there is none, or on two devices, the stream decides. */
static int choose_device(const kvf_job *job, void *stream)
{
    kvf_accel *accel = job->context->accel;
    const kvf_side *sides = job->request.sides;
    int dst = sides[KVF_DST].device;
    int src = sides[KVF_SRC].device;
    if (accel == NULL || (dst < 0) != (src < 0) || (dst >= 0 && dst == src)) {
        return dst >= 0 ? dst : src;
    }
    int device = accel->ops->stream_device(accel, stream);
    for (int side = 0; side < KVF_SIDES && device < 0; side++) {
        uint64_t ids = sides[side].device_ids;
        device = ids != 0 ? accel->ops->locate(accel, ids, false).device : -1;
    }
    device = device >= 0 ? device : accel->ops->current_device(accel);
    return dst < 0 || device == src ? device : dst;
}

typedef struct pin_check {
    kvf_probe *probe;
    int side;
    kvf_pin_state pin_state;
    kvf_range known;
} pin_check;

static kvf_status probe_piece(void *state, const kvf_piece *piece)
{
    pin_check *check = state;
    kvf_range range = {piece->at[check->side], piece->at[check->side] + piece->bytes};
    if (!kvf_range_holds(check->known, range)) {
        kvf_probe_pin_state(check->probe, range, &check->pin_state);
        check->known = check->probe->latest;
    }
    return check->pin_state.pageable ? KVF_ERROR_UNAVAILABLE : KVF_OK;
}

/* Both parts of each item, as far as a table could lead. */
static kvf_pin_state probe_packed_extents(kvf_submit_state *submit, const kvf_side *side)
{
    const kvf_request *request = &submit->job->request;
    const kvf_pool_state *pool = side->pool;
    kvf_pin_state pin_state = {0};
    for (uint32_t i = 0; i < request->count && !pin_state.pageable; i++) {
        if (side->ids[i] >= 0) {
            uint64_t heads = pool->arena.start + (uint64_t)side->ids[i];
            uint64_t tails = pool->arena.start + side->tail_offsets[kvf_request_origin(request, i)];
            uint64_t tails_end = kvf_min(tails + pool->max_tail_bytes, pool->arena.end);
            kvf_probe_pin_state(submit->probe, (kvf_range){heads, heads + pool->extent_bytes},
                                &pin_state);
            kvf_probe_pin_state(submit->probe, (kvf_range){tails, tails_end}, &pin_state);
        }
    }
    return pin_state;
}

/* A pool that is pinned throughout answers at once; else the items of this copy decide. */
static kvf_pin_state probe_host_side(kvf_submit_state *submit)
{
    const kvf_request *request = &submit->job->request;
    const kvf_side *side = &request->sides[request->slow];
    if (side->pool != NULL) {
        kvf_pin_state whole =
            kvf_pool_pin_state(side->pool, submit->probe, submit->device->ordinal);
        if (!(whole.pageable || whole.mixed_alias) || side->ids == NULL || side->indirect) {
            return whole;
        }
        if (kvf_request_is_packed(request)) {
            return side->tail_offsets != NULL ? probe_packed_extents(submit, side) : whole;
        }
    }
    kvf_pin_state hull = {0};
    kvf_probe_pin_state(submit->probe, side->hull, &hull);
    if (hull.seen && !hull.pageable && !hull.mixed_alias) {
        return hull;
    }
    pin_check check = {.probe = submit->probe, .side = request->slow};
    kvf_walk_side(request, request->slow, probe_piece, &check);
    return check.pin_state;
}

static void gather_facts(kvf_submit_state *submit)
{
    const kvf_job *job = submit->job;
    const kvf_request *request = &job->request;
    const kvf_side *slow = &request->sides[request->slow];
    const kvf_side *fast = &request->sides[!request->slow];
    kvf_facts *facts = &submit->facts;
    *facts = (kvf_facts){.forced = job->options.route,
                         .favor = job->context->settings.favor,
                         .dst = request->sides[KVF_DST].place,
                         .src = request->sides[KVF_SRC].place,
                         .bytes = request->bytes,
                         .device_ids = kvf_request_has_device_ids(request),
                         .slow_table = slow->indirect,
                         .fast_table = fast->indirect,
                         .packed = kvf_request_is_packed(request),
                         .two_devices = slow->device >= 0 && slow->device != fast->device};
    if (fast->place != KVF_DEVICE) {
        return;
    }
    facts->tuning = submit->device->accel->tuning;
    facts->no_batch = submit->device->accel->no_batch != NULL;
    facts->by_layer = kvf_request_next_checkpoint(request, 0) < request->plane_count;
    facts->no_kernels = (job->options.flags & KVF_COPY_NO_KERNELS) != 0
                            ? "the copy asks for no kernels"
                            : submit->device->no_kernels;
    bool slow_known = slow->ids != NULL && !slow->indirect;
    bool fast_known = fast->ids != NULL && !fast->indirect;
    if (slow_known && slow->place == KVF_HOST) {
        facts->slow_pieces = kvf_estimate_pieces(request, request->stored_planes, !request->slow);
    }
    if (slow_known && fast_known) {
        facts->pieces = kvf_estimate_pieces(request, request->stored_planes, KVF_NO_RING);
    }
    if (slow->place == KVF_HOST) {
        kvf_pin_state pin_state = probe_host_side(submit);
        facts->pageable = pin_state.pageable;
        facts->mixed_alias = pin_state.mixed_alias;
        submit->host_alias = pin_state.alias;
    }
    if (fast_known && kvf_may_use_workers(facts)) {
        facts->fast_pieces = kvf_estimate_pieces(request, request->raw_planes, request->slow);
    }
}

static kvf_status plan(kvf_submit_state *submit)
{
    kvf_job *job = submit->job;
    gather_facts(submit);
    KVF_TRY(kvf_plan_copy(&submit->facts, &job->plan));
    if (job->plan.route != KVF_ROUTE_STAGED) {
        return KVF_OK;
    }
    bool forced = job->options.route == KVF_ROUTE_STAGED;
    kvf_status status = kvf_pipeline_take_ring(submit, KVF_DEVICE, forced);
    if (forced || (status != KVF_PENDING && status != KVF_ERROR_NO_MEMORY)) {
        return status;
    }
    /* Engines fill the device, so a ring may not fit; the copy works without one. */
    if (status == KVF_ERROR_NO_MEMORY) {
        kvf_fall_back(job->context, KVF_COUNT_STAGING_BUSY, kvf_last_error());
    }
    submit->facts.ring_busy = true;
    return kvf_plan_copy(&submit->facts, &job->plan);
}

static kvf_status prepare_host_route(kvf_submit_state *submit)
{
    kvf_job *job = submit->job;
    bool is_file = job->plan.route == KVF_ROUTE_FILE;
    for (int i = 0; i < KVF_SIDES && is_file; i++) {
        const kvf_side *side = &job->request.sides[i];
        if (side->place == KVF_FILE && side->pool != NULL) {
            KVF_TRY(kvf_pool_prepare_io(side->pool, side->ids, job->request.count, i == KVF_DST));
        }
    }
    if (is_file && job->options.io == KVF_IO_CUFILE && kvf_cufile_accepts(submit)) {
        KVF_TRY(kvf_pipeline_take_ring(submit, KVF_DEVICE, true));
        KVF_TRY(kvf_lists_prepare(submit));
        return kvf_cufile_prepare(submit);
    }
    kvf_work_executor executor = kvf_cpu_executor(job);
    if (is_file) {
        KVF_TRY(kvf_file_executor(job, &executor));
    }
    if (submit->device != NULL) {
        KVF_TRY(kvf_pipeline_join_queue(submit));
    }
    if (job->request.sides[!job->request.slow].place == KVF_DEVICE) {
        KVF_TRY(kvf_pipeline_take_ring(submit, KVF_HOST, true));
    }
    KVF_TRY(submit->device != NULL ? kvf_lists_prepare(submit) : kvf_dependencies_create(job));
    return kvf_work_create(job, &executor, job->staging != NULL ? &submit->ring : NULL,
                           submit->id_lists);
}

static kvf_status prepare(kvf_submit_state *submit)
{
    kvf_job *job = submit->job;
    if (submit->device != NULL) {
        int ordinal = submit->device->ordinal;
        KVF_TRY(submit->device->accel->ops->stream_check(submit->device->accel, ordinal,
                                                         submit->stream));
        KVF_TRY(kvf_lists_check(submit, &ordinal));
        if (job->options.progress != 0) {
            KVF_TRY(kvf_checkpoints_take(
                submit->device, kvf_request_count_checkpoints(&job->request), &job->checkpoints));
        }
    }
    KVF_TRY(plan(submit));
    return kvf_route_uses_workers(job->plan.route) ? prepare_host_route(submit)
                                                   : kvf_lists_prepare(submit);
}

static void give_ticket(kvf_job *job, kvf_ticket **ticket)
{
    job->context->holders++;
    job->ticketed = true;
    *ticket = job;
}

static void hand_out(kvf_job *job, kvf_ticket **ticket)
{
    kvf_count(job->context, KVF_COUNT_COPIES, 1);
    if (ticket != NULL) {
        give_ticket(job, ticket);
    }
}

/* The job may be gone as soon as it is let run, so its failure is kept before that. */
static void keep_early_failure(kvf_submit_state *submit)
{
    if (submit->ticket == NULL && submit->job->submit_status != KVF_OK) {
        give_ticket(submit->job, &submit->own_ticket);
    }
}

static void start(kvf_submit_state *submit)
{
    kvf_job *job = submit->job;
    kvf_context *context = job->context;
    kvf_count(context, KVF_COUNT_BYTES, job->request.bytes);
    kvf_count(context, KVF_COUNT_DMA + (job->plan.route - KVF_ROUTE_DMA), 1);
    if (job->plan.lacks_kernel && (job->options.flags & KVF_COPY_NO_KERNELS) == 0) {
        kvf_fall_back(context, KVF_COUNT_NO_KERNEL,
                      kvf_route_declines(&submit->facts, KVF_ROUTE_KERNEL));
    }
    if (submit->facts.pageable) {
        kvf_fall_back(context, KVF_COUNT_PAGEABLE, NULL);
    }
    kvf_log(context, KVF_LOG_DEBUG, "%" PRIu64 " bytes take the %s route: %s", job->request.bytes,
            kvf_route_name(job->plan.route), job->plan.reason);
    if (submit->device != NULL) {
        kvf_pipeline_enqueue(submit);
    }
    keep_early_failure(submit);
    if (submit->device != NULL) {
        atomic_store_explicit(&job->enqueuing, false, memory_order_release);
    } else if (!kvf_dependencies_are_met(job)) {
        return;
    } else if (job->plan.route == KVF_ROUTE_CPU && job->request.bytes <= MAX_INLINE_BYTES) {
        kvf_work_run_here(job->work);
    } else {
        kvf_work_start(job->work);
    }
}

static kvf_status route(kvf_job *job, kvf_ticket **ticket, kvf_ticket **own_ticket)
{
    KVF_TRY(kvf_request_arrange(&job->request));
    KVF_TRY(kvf_request_check_overlap(&job->request));
    kvf_probe probe;
    kvf_probe_init(&probe, job->context->accel, true);
    kvf_submit_state submit = {.job = job, .probe = &probe, .ticket = ticket};
    void *previous = NULL;
    if (needs_stream(job)) {
        submit.stream = job->options.stream != KVF_NULL_STREAM ? job->options.stream : NULL;
        KVF_TRY(kvf_device_enter(job->context, choose_device(job, submit.stream), &submit.device,
                                 &previous));
        job->device = submit.device;
    }
    kvf_status status = prepare(&submit);
    status = status == KVF_OK ? kvf_job_admit(job) : status;
    if (status == KVF_OK) {
        hand_out(job, ticket);
        start(&submit);
        *own_ticket = submit.own_ticket;
    }
    if (submit.device != NULL) {
        kvf_device_note(submit.device, status);
        kvf_device_leave(submit.device, previous);
    }
    return status;
}

static kvf_status submit_job(kvf_job *job, kvf_status status, kvf_ticket **ticket)
{
    kvf_context *context = job->context;
    if (status == KVF_OK && job->request.bytes == 0) {
        hand_out(job, ticket);
        kvf_job_discard(job);
        return KVF_OK;
    }
    kvf_ticket *own_ticket = NULL;
    status = status == KVF_OK ? route(job, ticket, &own_ticket) : status;
    if (status != KVF_OK) {
        kvf_count(context, KVF_COUNT_REFUSED, 1);
        kvf_job_discard(job);
    } else if (own_ticket != NULL) {
        status = kvf_ticket_wait(own_ticket, KVF_FOREVER);
        kvf_ticket_release(own_ticket);
    }
    return status;
}

kvf_status kvf_copy(kvf_context *context, const kvf_items *dst, const kvf_items *src,
                    const kvf_copy_options *options, kvf_ticket **ticket)
{
    KVF_TRY(kvf_context_check(context));
    kvf_job *job = NULL;
    KVF_TRY(kvf_job_create(context, &job));
    kvf_status status = read_options(job, options);
    if (status == KVF_OK) {
        status = kvf_request_from_items(&job->request, context, dst, src);
    }
    return submit_job(job, status, ticket);
}

kvf_status kvf_copy_spans(kvf_context *context, const kvf_spans *dst, const kvf_spans *src,
                          const uint64_t *sizes, uint64_t count, const kvf_copy_options *options,
                          kvf_ticket **ticket)
{
    KVF_TRY(kvf_context_check(context));
    kvf_job *job = NULL;
    KVF_TRY(kvf_job_create(context, &job));
    kvf_status status = read_options(job, options);
    if (status == KVF_OK && job->options.progress != 0) {
        status = kvf_fail(KVF_ERROR_INVALID, "options.progress is set, but spans have no planes");
    }
    if (status == KVF_OK) {
        status = kvf_request_from_spans(&job->request, context, dst, src, sizes, count);
    }
    return submit_job(job, status == KVF_OK ? kvf_job_keep_files(job) : status, ticket);
}

static kvf_status copy_extents(kvf_context *context, int side, const kvf_extent_items *extents,
                               const kvf_items *other, const kvf_copy_options *options,
                               kvf_ticket **ticket)
{
    KVF_TRY(kvf_context_check(context));
    if (extents == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "%s is NULL", kvf_side_name(side));
    }
    kvf_job *job = NULL;
    KVF_TRY(kvf_job_create(context, &job));
    kvf_status status = read_options(job, options);
    if (status == KVF_OK) {
        status = kvf_request_from_extents(&job->request, context, side, extents->pool,
                                          extents->offsets, extents->tail_offsets, other);
    }
    return submit_job(job, status, ticket);
}

kvf_status kvf_copy_to_extents(kvf_context *context, const kvf_extent_items *dst,
                               const kvf_items *src, const kvf_copy_options *options,
                               kvf_ticket **ticket)
{
    return copy_extents(context, KVF_DST, dst, src, options, ticket);
}

kvf_status kvf_copy_from_extents(kvf_context *context, const kvf_items *dst,
                                 const kvf_extent_items *src, const kvf_copy_options *options,
                                 kvf_ticket **ticket)
{
    return copy_extents(context, KVF_SRC, src, dst, options, ticket);
}
