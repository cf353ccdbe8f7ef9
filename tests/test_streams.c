/* Copies keep the order of their stream, and a submit only enqueues. */
#include "support/gate.h"
#include "support/ways.h"

#include <string.h>

enum { CAPTURE_GLOBAL = 0 };

static void fill_in_stream(buffer *target, unsigned char byte, void *stream)
{
    assert_cuda(cuda.cuMemsetD8Async(target->address, byte, target->bytes, stream));
}

/* So that later work overtakes a copy that it does not wait for. */
static void slow_copies_down(void)
{
    if (rig.is_fake) {
        fake.set("latency_us", 1000);
    }
}

static void assert_pending(kvf_ticket *ticket)
{
    assert_status(kvf_ticket_wait(ticket, 0), KVF_PENDING);
    assert_int_equal(ticket_info(ticket).status, KVF_PENDING);
}

TEST(restored_text_is_not_garbled_by_a_store_that_overtakes_its_producer)
{
    void *unrelated = new_stream(KVF_CU_STREAM_NON_BLOCKING);
    EACH_WAY(path)
    {
        if (path->src != ON_DEVICE) {
            continue;
        }
        request copy = copy_along(path, 16, 16 * KIB);
        buffer *blocks = copy.src->buffers[0];
        assert_copy(&copy);
        buffer_fill(blocks, 0x11);
        gate *closed = gate_close(rig.stream);
        fill_in_stream(blocks, 0x22, rig.stream);

        /* The control: with no dependency on the producer, the store gets the old bytes. */
        request control = copy;
        control.options.stream = unrelated;
        assert_copy(&control);

        memset(blocks->model, 0x22, blocks->bytes);
        kvf_ticket *ticket = start(&copy);
        assert_status(kvf_ticket_wait(ticket, 5 * MILLISECOND), KVF_PENDING);
        gate_open(closed);
        assert_finishes(ticket);
        assert_pool(copy.dst);
    }
}

TEST(a_submit_only_enqueues_and_nothing_moves_before_its_turn)
{
    EACH_WAY(path)
    {
        request copy = copy_along(path, 40, 4 * KIB);
        int64_t synchronisations = rig.is_fake ? fake.get("synchronisations") : 0;
        kvf_ticket *ticket = NULL;
        gate *closed = gate_close(rig.stream);
        assert_ok(submit(&copy, &ticket));
        assert_status(kvf_context_synchronize(rig.context, 3 * MILLISECOND), KVF_PENDING);
        assert_pending(ticket);
        assert_true(!rig.is_fake || fake.get("synchronisations") == synchronisations);
        assert_pool(copy.dst);
        pool_refill(copy.src);
        gate_open(closed);
        reference_copy(&copy);
        assert_finishes(ticket);
        assert_pool(copy.dst);
    }
}

TEST(later_work_on_the_stream_sees_the_copy_finished)
{
    slow_copies_down();
    EACH_WAY(path)
    {
        if (path->dst == IN_FILE || path->dst == PAGEABLE) {
            continue;
        }
        request copy = copy_along(path, 40, 8 * KIB);
        buffer *target = copy.dst->buffers[0];
        buffer *snapshot = buffer_new(ON_DEVICE, target->bytes);
        stall_stream(rig.stream, 3);
        kvf_ticket_release(start(&copy));
        assert_cuda(
            cuda.cuMemcpyAsync(snapshot->address, target->address, target->bytes, rig.stream));
        if (path->src == ON_DEVICE) {
            fill_in_stream(copy.src->buffers[0], 0x33, rig.stream);
        }
        assert_cuda(cuda.cuStreamSynchronize(rig.stream));
        memcpy(snapshot->model, target->model, target->bytes);
        assert_buffer(snapshot);
    }
}

/* Each hop reads what the one before wrote, so any copy out of turn shows at the end. */
TEST(a_chain_through_every_place_keeps_its_order_on_every_kind_of_stream)
{
    static const memory_kind hops[] = {PINNED, ON_DEVICE, ON_DEVICE, IN_FILE,  IN_FILE,   PAGEABLE,
                                       PINNED, IN_FILE,   ON_DEVICE, PAGEABLE, ON_DEVICE, PINNED};
    void *const streams[] = {rig.stream, new_stream(0), KVF_NULL_STREAM, rig.thread_stream};
    model_pool *pools[COUNT_OF(hops)];
    for (size_t i = 0; i < COUNT_OF(hops); i++) {
        pools[i] = pool_new(hops[i], 48, 2, 4 * KIB);
    }
    for (size_t s = 0; s < COUNT_OF(streams); s++) {
        describe_case("stream %zu", s);
        pool_refill(pools[0]);
        stall_stream(streams[s], 5);
        for (size_t i = 1; i < COUNT_OF(hops); i++) {
            request copy = whole_copy(pools[i], pools[i - 1]);
            copy.dst_ids.values = random_ids(48, 48);
            copy.options.stream = streams[s];
            kvf_ticket_release(start(&copy));
        }
        assert_cuda(cuda.cuStreamSynchronize(streams[s]));
        for (size_t i = 0; i < COUNT_OF(hops); i++) {
            assert_pool(pools[i]);
        }
    }
}

TEST(a_batch_does_not_fail_at_index_0_on_a_default_stream)
{
    void *const streams[] = {NULL, KVF_CU_STREAM_LEGACY, rig.thread_stream, rig.stream};
    request copy = whole_copy(pool_new(PINNED, 400, 1, 8), pool_new(ON_DEVICE, 400, 1, 8));
    buffer *blocks = copy.src->buffers[0];
    copy.options.route = KVF_ROUTE_DMA;
    slow_copies_down();
    for (size_t i = 0; i < 2 * COUNT_OF(streams); i++) {
        copy.count = i % 2 == 0 ? 8 : 400;
        copy.dst_ids.values = random_ids(copy.count, 400);
        copy.options.stream = streams[i / 2];
        describe_case("stream %zu, %llu copies", i / 2, (unsigned long long)copy.count);
        stall_stream(copy.options.stream, 5);
        fill_in_stream(blocks, (unsigned char)i, copy.options.stream);
        memset(blocks->model, (int)i, blocks->bytes);
        kvf_ticket_release(start(&copy));
        fill_in_stream(blocks, 0xff, copy.options.stream);
        assert_cuda(cuda.cuStreamSynchronize(copy.options.stream));
        assert_pool(copy.dst);
    }
}

/* `submit` spoils and frees each list at once. The lists outgrow the room that they share, and the
 * copies outnumber the driver's queue, so submits must wait for room until the stall ends. */
TEST(attention_does_not_read_the_blocks_of_another_batch)
{
    enum { JOBS = 250, BATCH = 24 };
    EACH_WAY(path)
    {
        request copy = copy_along(path, JOBS * BATCH, 16);
        const int64_t *ids = random_ids(copy.count, copy.count);
        copy.count = BATCH;
        stall_stream(rig.stream, 20);
        for (int job = 0; job < (path->route == KVF_ROUTE_FILE ? JOBS / 10 : JOBS); job++) {
            copy.dst_ids.values = ids + job * BATCH;
            copy.src_ids.values = ids + (JOBS - 1 - job) * BATCH;
            kvf_ticket_release(start(&copy));
        }
        assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
        assert_pool(copy.dst);
    }
    assert_in_range(counter("host_staging_bytes"), 0, MIB);
    assert_in_range(counter("device_staging_bytes"), 0, MIB);
}

TEST(device_ids_and_base_tables_are_read_in_stream_order)
{
    need_kernels();
    prepare_device_ids();
    buffer *table = buffer_new(ON_DEVICE, 2 * sizeof(uint64_t));
    buffer *ids = buffer_new(ON_DEVICE, sizeof(int64_t));
    request copy = whole_copy(pool_describe(ON_DEVICE, 8, 2, 256), pool_new(PINNED, 8, 2, 256));
    assert_ok(pool_try_open(copy.dst, 0, table));
    buffer *true_table = buffer_new(PINNED, table->bytes);
    memcpy((void *)true_table->address, table->model, table->bytes);
    buffer_fill(table, 0);

    gate *closed = gate_close(rig.stream);
    assert_cuda(cuda.cuMemcpyAsync(table->address, true_table->address, table->bytes, rig.stream));
    fill_in_stream(ids, 0, rig.stream);
    kvf_items dst = {
        sizeof dst, copy.dst->handle, (void *)ids->address, 1, KVF_INT64, KVF_DEVICE, 0, 0};
    kvf_items src = dst;
    src.pool = copy.src->handle;
    copy.options.size = sizeof copy.options;
    kvf_ticket *ticket = NULL;
    assert_ok(kvf_copy(rig.context, &dst, &src, &copy.options, &ticket));
    gate_open(closed);
    assert_finishes(ticket);
    copy.count = 1;
    reference_copy(&copy);
    assert_pool(copy.dst);
}

TEST(device_ids_that_run_past_a_pool_of_39_blocks)
{
    need_kernels();
    static const memory_kind kinds[] = {PINNED, PAGEABLE, ON_DEVICE, IN_FILE};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        describe_case("to %s", kind_name(kinds[i]));
        request copy = whole_copy(pool_new(kinds[i], 39, 2, 132), pool_new(ON_DEVICE, 512, 2, 132));
        copy.count = 3;
        copy.dst_ids = (id_list){(const int64_t[]){0, 38, 39}, KVF_INT32, ON_DEVICE};
        kvf_ticket *ticket = start(&copy);
        assert_fails(ticket, KVF_ERROR_RANGE, "dst.ids[2] is 39", 2);
        copy.dst_ids.values = (const int64_t[]){-1, 5, 511};
        ticket = start(&copy);
        assert_fails(ticket, KVF_ERROR_RANGE, "39 items", 0, 2);
        assert_pool(copy.dst);
        kvf_ticket_release(start(&copy));
        assert_error(kvf_context_synchronize(rig.context, PATIENCE), KVF_ERROR_RANGE, "dst.ids");
        assert_ok(submit(&copy, NULL));
        assert_error(kvf_context_synchronize(rig.context, PATIENCE), KVF_ERROR_RANGE, "dst.ids");
    }
}

TEST(memory_in_the_wrong_place_is_refused)
{
    buffer *host = buffer_new(PAGEABLE, 8 * KIB);
    buffer *device = buffer_new(ON_DEVICE, 8 * KIB);
    kvf_plane plane = {.base = host->address, .item_stride = KIB, .segment_bytes = KIB};
    kvf_pool_desc desc = {
        .size = sizeof desc, .place = KVF_DEVICE, .items = 8, .planes = &plane, .plane_count = 1};
    kvf_pool pool = 0;
    assert_error(kvf_pool_wrap(rig.context, &desc, &pool), KVF_ERROR_INVALID, "not allocated");
    plane.base = device->address;
    desc.items = 1 << 20;
    assert_error(kvf_pool_wrap(rig.context, &desc, &pool), KVF_ERROR_INVALID, "not allocated");
    desc.items = 8;
    desc.place = KVF_HOST;
    assert_error(kvf_pool_wrap(rig.context, &desc, &pool), KVF_ERROR_INVALID, "device memory");
    desc.device = 99;
    assert_error(kvf_pool_create(rig.context, &desc, &pool), KVF_ERROR_INVALID, "99");

    const uint64_t bytes = KIB;
    kvf_spans dst = {sizeof dst, KVF_DEVICE, &host->address, NULL};
    kvf_spans src = {sizeof src, KVF_DEVICE, &device->address, NULL};
    assert_error(kvf_copy_spans(rig.context, &dst, &src, &bytes, 1, NULL, NULL), KVF_ERROR_INVALID,
                 "dst");
    dst.place = src.place = KVF_HOST;
    assert_error(kvf_copy_spans(rig.context, &dst, &src, &bytes, 1, NULL, NULL), KVF_ERROR_INVALID,
                 "src");
    assert_buffer(host);
}

TEST(ids_in_the_wrong_place_are_refused)
{
    need_kernels();
    request copy = whole_copy(pool_new(ON_DEVICE, 4, 1, 64), pool_new(PINNED, 4, 1, 64));
    kvf_items dst = {sizeof dst, copy.dst->handle, scratch(8), 1, KVF_INT64, KVF_DEVICE, 0, 0};
    kvf_items src = {sizeof src, copy.src->handle, scratch(8), 1, KVF_INT64, KVF_HOST, 0, 0};
    assert_error(kvf_copy(rig.context, &dst, &src, NULL, NULL), KVF_ERROR_INVALID, "dst.ids");
    dst.ids = (const char *)device_memory(64) + 4;
    assert_error(kvf_copy(rig.context, &dst, &src, NULL, NULL), KVF_ERROR_INVALID, "aligned");
    dst.id_place = KVF_HOST;
    assert_error(kvf_copy(rig.context, &dst, &src, NULL, NULL), KVF_ERROR_INVALID, "device memory");
    assert_pool(copy.dst);
}

TEST(a_base_table_that_no_kernel_can_read_is_refused)
{
    need_kernels();
    request copy = whole_copy(pool_describe(PINNED, 4, 1, 64), pool_new(PINNED, 4, 1, 64));
    assert_error(pool_try_open(copy.dst, 0, buffer_new(PAGEABLE, 8)), KVF_ERROR_INVALID,
                 "base_entry");
    assert_ok(pool_try_open(copy.dst, 0, buffer_new(ON_DEVICE, 8)));
    assert_refused(&copy, KVF_ERROR_UNAVAILABLE, "base table");
    copy.src = pool_new(IN_FILE, 4, 1, 64);
    assert_refused(&copy, KVF_ERROR_UNAVAILABLE, "base table");
}

static void end_capture(void *stream)
{
    void *graph = NULL;
    assert_cuda(extra.cuStreamEndCapture(stream, &graph));
    assert_cuda(cuda.cuGraphDestroy(graph));
}

TEST(a_capturing_stream_is_refused_and_its_capture_survives)
{
    EACH_WAY(path)
    {
        request copy = copy_along(path, 8, KIB);
        assert_cuda(extra.cuStreamBeginCapture(rig.stream, CAPTURE_GLOBAL));
        kvf_status status = submit(&copy, NULL);
        end_capture(rig.stream);
        assert_error(status, KVF_ERROR_CAPTURE, "capture");
        assert_pool(copy.dst);
        assert_copy(&copy);
    }
}

typedef struct errand {
    request copies[16];
    size_t count, rounds;
    kvf_status status;
    void *context_after;
} errand;

static void *run_errand(void *argument)
{
    errand *job = argument;
    for (size_t i = 0; i < job->count * job->rounds && job->status == KVF_OK; i++) {
        kvf_ticket *ticket = NULL;
        job->status = submit(&job->copies[i % job->count], &ticket);
        while (job->status == KVF_OK && kvf_ticket_wait(ticket, MILLISECOND) == KVF_PENDING) {
        }
        job->status = job->status == KVF_OK ? kvf_ticket_wait(ticket, 0) : job->status;
        kvf_ticket_release(ticket);
    }
    cuda.cuCtxGetCurrent(&job->context_after);
    return NULL;
}

static errand *errand_on(void *stream, size_t rounds)
{
    errand *job = scratch(sizeof *job);
    job->rounds = rounds;
    EACH_WAY(path)
    {
        job->copies[job->count] = copy_along(path, 12, 8 * KIB);
        job->copies[job->count++].options.stream = stream;
    }
    describe_case("several ways");
    return job;
}

static void assert_errand(errand *job)
{
    assert_ok(job->status);
    assert_true(rig.is_ascend || job->context_after == NULL); /* CANN cannot take one away */
    for (size_t i = 0; i < job->count; i++) {
        reference_copy(&job->copies[i]);
        assert_pool(job->copies[i].dst);
    }
}

static void *pin_and_run_errand(void *argument)
{
    errand *job = argument;
    kvf_pool pool = 0;
    kvf_pool_desc desc = {.size = sizeof desc,
                          .items = 64,
                          .planes = &(kvf_plane){.segment_bytes = MIB},
                          .plane_count = 1};
    job->status = kvf_pool_create(rig.context, &desc, &pool);
    return run_errand(job);
}

TEST(start_up_does_not_break_the_graph_capture_of_another_thread)
{
    errand *job = errand_on(new_stream(KVF_CU_STREAM_NON_BLOCKING), 1);
    assert_cuda(extra.cuStreamBeginCapture(rig.stream, CAPTURE_GLOBAL));
    pthread_join(spawn(pin_and_run_errand, job), NULL);
    end_capture(rig.stream);
    assert_errand(job);
}

/* There are more streams than staging rings, and the threads have no current context. */
TEST(many_threads_copy_at_once_and_keep_their_current_device)
{
    enum { THREADS = 9 };
    errand *jobs[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        void *const shared[] = {rig.stream, rig.stream, KVF_NULL_STREAM, rig.thread_stream,
                                rig.thread_stream};
        jobs[i] = errand_on(i < 5 ? shared[i] : new_stream(KVF_CU_STREAM_NON_BLOCKING), 3);
    }
    for (int i = 0; i < THREADS; i++) {
        threads[i] = spawn(run_errand, jobs[i]);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
    for (int i = 0; i < THREADS; i++) {
        assert_errand(jobs[i]);
    }
}

TEST(a_held_stream_does_not_hold_up_another)
{
    void *other = new_stream(KVF_CU_STREAM_NON_BLOCKING);
    EACH_WAY(path)
    {
        request held = copy_along(path, 12, 8 * KIB);
        request moving = copy_along(path, 12, 8 * KIB);
        moving.options.stream = other;
        gate *closed = gate_close(rig.stream);
        kvf_ticket *ticket = start(&held);
        assert_copy(&moving);
        assert_pending(ticket);
        gate_open(closed);
        assert_finishes(ticket);
        assert_pool(held.dst);
    }
}

TEST(a_long_offload_pauses_so_that_other_streams_can_copy)
{
    need_fake();
    need_kernels();
    use_context((kvf_context_desc){0});
    set_device_up();
    EACH_WAY(path)
    {
        if ((path->route != KVF_ROUTE_DMA && path->route != KVF_ROUTE_STAGED) ||
            (path->dst != PINNED && path->src != PINNED)) {
            continue;
        }
        request copy = copy_along(path, 20, MIB);
        int64_t before = fake.calls("cuStreamWriteValue32");
        assert_copy(&copy);
        int64_t pauses = fake.calls("cuStreamWriteValue32") - before - 1; /* one marks the end */
        assert_in_range(pauses, path->dst == PINNED ? 2 : 0, path->dst == PINNED ? 3 : 0);
    }
}

TEST(closing_a_pool_or_the_context_waits_for_a_stalled_stream)
{
    EACH_WAY(path)
    {
        request copy = copy_along(path, 12, 8 * KIB);
        stall_stream(rig.stream, 5);
        kvf_ticket *ticket = keep(start(&copy));
        assert_ok(kvf_pool_close(rig.context, copy.src->handle));
        assert_ok(kvf_ticket_wait(ticket, 0));

        pool_open(copy.src, 0);
        pool_refill(copy.src);
        stall_stream(rig.stream, 5);
        ticket = keep(start(&copy));
        use_context(small_staging());
        assert_pool(copy.dst);
        assert_ok(kvf_ticket_wait(ticket, 0));
        assert_cuda(cuda.cuStreamSynchronize(rig.stream));
    }
}

TEST(a_stream_may_be_destroyed_with_a_copy_in_it)
{
    EACH_WAY(path)
    {
        request copy = copy_along(path, 12, 8 * KIB);
        for (int round = 0; round < 2; round++) {
            assert_cuda(extra.cuStreamCreate(&copy.options.stream, KVF_CU_STREAM_NON_BLOCKING));
            pool_refill(copy.src);
            stall_stream(copy.options.stream, 3);
            kvf_ticket *ticket = start(&copy);
            assert_cuda(cuda.cuStreamDestroy(copy.options.stream));
            assert_finishes(ticket);
            assert_pool(copy.dst);
        }
    }
}

/* Each stream takes a graph, so that of the first is replaced before its launch has run. */
TEST(a_queued_kernel_survives_launches_on_many_other_streams)
{
    need_kernels();
    const way *path = &(way){PINNED, ON_DEVICE, KVF_ROUTE_KERNEL};
    request first = copy_along(path, 12, 512);
    request other = copy_along(path, 12, 512);
    assert_copy(&first);
    pool_refill(first.src);
    void *streams[140];
    for (size_t i = 0; i < COUNT_OF(streams); i++) {
        streams[i] = new_stream(KVF_CU_STREAM_NON_BLOCKING);
    }
    stall_stream(rig.stream, 100);
    kvf_ticket *ticket = start(&first);
    for (size_t i = 0; i < COUNT_OF(streams); i++) {
        other.options.stream = streams[i];
        assert_copy(&other);
    }
    assert_finishes(ticket);
    assert_pool(first.dst);
}

/* The first copy holds up the others, so each is queued while all that it must follow still are. */
TEST(copies_with_no_stream_wait_for_those_that_share_their_items)
{
    model_pool *pools[] = {pool_new(PINNED, 8, 1, KIB), pool_new(PAGEABLE, 8, 1, KIB),
                           pool_new(IN_FILE, 8, 1, KIB)};
    request first = whole_copy(pools[0], pool_new(ON_DEVICE, 8, 1, KIB));
    request apart = whole_copy(pool_new(PAGEABLE, 8, 1, KIB), pool_new(PAGEABLE, 8, 1, KIB));
    for (int round = 0; round < 10; round++) {
        gate *closed = gate_close(rig.stream);
        kvf_ticket_release(start(&first));
        for (size_t i = 1; i < 30; i++) {
            uint64_t dst = i < 3 ? i : random_below(3);
            request copy =
                whole_copy(pools[dst], pools[i < 3 ? 0 : (dst + random_between(1, 2)) % 3]);
            copy.count = i < 3 ? 8 : random_between(1, 3);
            copy.dst_ids.values = random_ids(8, 8);
            copy.src_ids.values = random_ids(8, 8);
            assert_pending(keep(start(&copy)));
        }
        assert_copy(&apart);
        gate_open(closed);
        assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
        for (size_t i = 0; i < COUNT_OF(pools); i++) {
            assert_pool(pools[i]);
        }
        pool_refill(first.src);
    }
}

static kvf_ticket *start_span(buffer *memory, uint64_t to, uint64_t from, void *stream)
{
    memcpy(memory->model + to, memory->model + from, 100);
    to += memory->address;
    from += memory->address;
    kvf_ticket *ticket = NULL;
    assert_ok(
        kvf_copy_spans(rig.context, &(kvf_spans){sizeof(kvf_spans), KVF_HOST, &to, NULL},
                       &(kvf_spans){sizeof(kvf_spans), KVF_HOST, &from, NULL}, &(uint64_t){100}, 1,
                       &(kvf_copy_options){sizeof(kvf_copy_options), .stream = stream}, &ticket));
    return keep(ticket);
}

TEST(spans_with_no_stream_wait_for_those_that_share_their_bytes)
{
    buffer *memory = buffer_new(PAGEABLE, 2000);
    set_device_up();
    gate *closed = gate_close(rig.stream);
    start_span(memory, 200, 0, rig.stream);
    assert_pending(start_span(memory, 400, 299, NULL));
    assert_pending(start_span(memory, 99, 1000, NULL));
    assert_pending(start_span(memory, 499, 1000, NULL));
    assert_ok(kvf_ticket_wait(start_span(memory, 599, 1000, NULL), PATIENCE));
    gate_open(closed);
    assert_ok(kvf_context_synchronize(rig.context, PATIENCE));
    assert_buffer(memory);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(restored_text_is_not_garbled_by_a_store_that_overtakes_its_producer),
        CASE(a_submit_only_enqueues_and_nothing_moves_before_its_turn),
        CASE(later_work_on_the_stream_sees_the_copy_finished),
        CASE(a_chain_through_every_place_keeps_its_order_on_every_kind_of_stream),
        CASE(a_batch_does_not_fail_at_index_0_on_a_default_stream),
        CASE(attention_does_not_read_the_blocks_of_another_batch),
        CASE(device_ids_and_base_tables_are_read_in_stream_order),
        CASE(device_ids_that_run_past_a_pool_of_39_blocks),
        CASE(memory_in_the_wrong_place_is_refused),
        CASE(ids_in_the_wrong_place_are_refused),
        CASE(a_base_table_that_no_kernel_can_read_is_refused),
        CASE(a_capturing_stream_is_refused_and_its_capture_survives),
        CASE(start_up_does_not_break_the_graph_capture_of_another_thread),
        CASE(many_threads_copy_at_once_and_keep_their_current_device),
        CASE(a_held_stream_does_not_hold_up_another),
        CASE(a_long_offload_pauses_so_that_other_streams_can_copy),
        CASE(closing_a_pool_or_the_context_waits_for_a_stalled_stream),
        CASE(a_stream_may_be_destroyed_with_a_copy_in_it),
        CASE(a_queued_kernel_survives_launches_on_many_other_streams),
        CASE(copies_with_no_stream_wait_for_those_that_share_their_items),
        CASE(spans_with_no_stream_wait_for_those_that_share_their_bytes),
    };
    return run_suite("streams", ANY_DRIVER, tests, COUNT_OF(tests));
}
