/* A stream is a bounded queue and a thread that runs it. */
#include "fake_device/device.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define LONGEST_POLL_US 200

struct fake_operation {
    fake_operation *next;
    fake_mark after;
    fake_work work;
    _Alignas(max_align_t) char payload[];
};

pthread_mutex_t fake_lock = PTHREAD_MUTEX_INITIALIZER;
fake_stream fake_streams[FAKE_MAX_STREAMS];

static size_t started_streams;
static _Thread_local bool on_stream_thread;

bool fake_on_stream_thread(void)
{
    return on_stream_thread;
}

fake_mark fake_stream_mark(fake_stream *stream)
{
    return (fake_mark){stream, stream->submitted};
}

bool fake_mark_reached(fake_mark mark)
{
    return mark.stream == NULL || mark.stream->completed >= mark.count;
}

void fake_mark_wait(fake_mark mark)
{
    while (!fake_mark_reached(mark)) {
        pthread_cond_wait(&mark.stream->progress, &fake_lock);
    }
}

void fake_device_drain(int device)
{
    fake_mark marks[FAKE_MAX_STREAMS];
    size_t count = 0;
    for (size_t i = 0; i < started_streams; i++) {
        if (fake_streams[i].device == device) {
            marks[count++] = fake_stream_mark(&fake_streams[i]);
        }
    }
    for (size_t i = 0; i < count; i++) {
        fake_mark_wait(marks[i]);
    }
}

static void perform(int device, fake_operation *operation)
{
    int64_t jitter = fake_get(FAKE_JITTER_US);
    if (jitter > 0 && fake_random() % 4 == 0) {
        fake_sleep_us((int64_t)(fake_random() % (uint64_t)jitter));
    }
    if (!fake_is_lost(device)) {
        operation->work(device, operation->payload);
    }
}

static void *serve(void *argument)
{
    fake_stream *stream = argument;
    on_stream_thread = true;
    pthread_mutex_lock(&fake_lock);
    for (;;) {
        while (stream->head == NULL) {
            pthread_cond_wait(&stream->work, &fake_lock);
        }
        fake_operation *operation = stream->head;
        fake_mark_wait(operation->after);
        if (operation->work != NULL) {
            int device = stream->device;
            pthread_mutex_unlock(&fake_lock);
            perform(device, operation);
            pthread_mutex_lock(&fake_lock);
        }
        stream->head = operation->next;
        free(operation);
        stream->completed++;
        pthread_cond_broadcast(&stream->progress);
    }
    return NULL;
}

static bool start(fake_stream *stream)
{
    sigset_t all;
    sigset_t saved;
    pthread_t thread;
    pthread_cond_init(&stream->work, NULL);
    pthread_cond_init(&stream->progress, NULL);
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    bool started = pthread_create(&thread, NULL, serve, stream) == 0;
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    if (started) {
        pthread_setname_np(thread, "fake-stream");
        pthread_detach(thread);
        started_streams++;
    }
    return started;
}

fake_stream *fake_stream_open(int device)
{
    for (size_t i = 0; i < FAKE_MAX_STREAMS; i++) {
        fake_stream *stream = &fake_streams[i];
        if (!stream->open && stream->head == NULL && (i < started_streams || start(stream))) {
            stream->open = true;
            stream->device = device;
            return stream;
        }
    }
    return NULL;
}

void fake_stream_close(fake_stream *stream)
{
    stream->open = false;
}

static fake_operation *new_operation(fake_work work, size_t payload_bytes)
{
    fake_operation *operation = fake_allocate(sizeof *operation + payload_bytes);
    operation->work = work;
    return operation;
}

static void push(fake_stream *stream, fake_operation *operation)
{
    while (stream->submitted - stream->completed >= (uint64_t)fake_get(FAKE_QUEUE_DEPTH)) {
        pthread_cond_wait(&stream->progress, &fake_lock);
    }
    *(stream->head == NULL ? &stream->head : &stream->tail->next) = operation;
    stream->tail = operation;
    stream->submitted++;
    pthread_cond_signal(&stream->work);
}

void fake_stream_run(fake_stream *stream, fake_work work, const void *payload, size_t bytes)
{
    fake_operation *operation = new_operation(work, bytes);
    memcpy(operation->payload, payload, bytes);
    push(stream, operation);
}

void fake_stream_follow(fake_stream *stream, fake_mark mark)
{
    if (!fake_mark_reached(mark)) {
        fake_operation *operation = new_operation(NULL, 0);
        operation->after = mark;
        push(stream, operation);
    }
}

typedef struct copy_list {
    size_t count;
    fake_copy copies[];
} copy_list;

static void run_copies(int device, void *payload)
{
    (void)device;
    copy_list *list = payload;
    fake_linger();
    for (size_t left = list->count; left > 0; left--) {
        fake_copy *next = &list->copies[fake_random() % left];
        memcpy(next->dst, next->src, next->bytes);
        *next = list->copies[left - 1];
    }
}

void fake_stream_copy(fake_stream *stream, const fake_copy *copies, size_t count)
{
    fake_operation *operation =
        new_operation(run_copies, sizeof(copy_list) + count * sizeof *copies);
    copy_list *list = (copy_list *)operation->payload;
    list->count = count;
    memcpy(list->copies, copies, count * sizeof *copies);
    push(stream, operation);
}

typedef struct fill {
    void *dst;
    size_t bytes;
    int byte;
} fill;

static void run_fill(int device, void *payload)
{
    (void)device;
    const fill *job = payload;
    memset(job->dst, job->byte, job->bytes);
}

void fake_stream_fill(fake_stream *stream, void *dst, int byte, size_t bytes)
{
    fake_stream_run(stream, run_fill, &(fill){dst, bytes, byte}, sizeof(fill));
}

typedef struct word_job {
    _Atomic uint32_t *word;
    uint32_t value;
    bool exactly;
} word_job;

static void run_write(int device, void *payload)
{
    (void)device;
    const word_job *job = payload;
    atomic_store_explicit(job->word, job->value, memory_order_release);
}

void fake_stream_write(fake_stream *stream, uint32_t *word, uint32_t value)
{
    word_job job = {(_Atomic uint32_t *)word, value, false};
    fake_stream_run(stream, run_write, &job, sizeof job);
}

static void run_await(int device, void *payload)
{
    const word_job *job = payload;
    for (int64_t pause = 1; !fake_is_lost(device); pause += pause < LONGEST_POLL_US ? 4 : 0) {
        uint32_t ahead = atomic_load_explicit(job->word, memory_order_acquire) - job->value;
        if (job->exactly ? ahead == 0 : (int32_t)ahead >= 0) {
            return;
        }
        fake_sleep_us(pause);
    }
}

void fake_stream_await(fake_stream *stream, uint32_t *word, uint32_t value, bool exactly)
{
    word_job job = {(_Atomic uint32_t *)word, value, exactly};
    fake_stream_run(stream, run_await, &job, sizeof job);
}
