/* Streams, events, callbacks and graph capture. No stream is ordered against the default one. */
#include "fake_ascend/fake_ascend.h"

#include <time.h>

enum { MAX_EVENTS = 1023, CAPTURE_ACTIVE = 1, CAPTURE_INVALIDATED = 2 };

typedef struct callback {
    void (*call)(void *);
    void *argument;
    fake_stream *stream;
} callback;

/* What CANN adds to the stream with the same index. */
typedef struct stream_state {
    bool created;        /* by the caller, so its address is a handle */
    uint64_t subscriber; /* the thread that runs its callbacks, or 0 */
    const callback *due;
    int capture;
} stream_state;

typedef struct event_state {
    bool open, waitable;
    int device;
    fake_mark mark;
} event_state;

static stream_state states[FAKE_MAX_STREAMS];
static event_state events[MAX_EVENTS];
static fake_stream *default_streams[FAKE_MAX_DEVICES];
static pthread_cond_t callbacks_changed = PTHREAD_COND_INITIALIZER;
static stream_state *capturing;

static _Thread_local bool in_callback;
static _Thread_local int capture_mode;

static stream_state *state_of(const fake_stream *stream)
{
    return &states[stream - fake_streams];
}

bool fake_acl_in_callback(void)
{
    return in_callback;
}

int fake_acl_check_captures(void)
{
    if (capturing != NULL && capture_mode != KVF_ACL_CAPTURE_MODE_RELAXED) {
        capturing->capture = CAPTURE_INVALIDATED;
        return fake_acl_misuse(ACL_INTERNAL_ERROR, "it broke a graph capture");
    }
    return 0;
}

static int find_stream(void *handle, fake_stream **stream)
{
    fake_stream **usual = &default_streams[fake_acl_device()];
    if (handle == NULL) {
        *stream = *usual = *usual != NULL ? *usual : fake_stream_open(fake_acl_device());
        return *stream != NULL ? 0 : ACL_NO_STREAM_RESOURCE;
    }
    *stream = handle;
    if ((uintptr_t)handle - (uintptr_t)fake_streams >= sizeof fake_streams ||
        !state_of(*stream)->created) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "not a stream");
    }
    return (*stream)->device == fake_acl_device() ? 0 : KVF_ACL_STREAM_CONTEXT;
}

int fake_acl_stream(void *handle, fake_stream **stream)
{
    FAKE_TRY(find_stream(handle, stream));
    if (state_of(*stream)->capture != 0) {
        state_of(*stream)->capture = CAPTURE_INVALIDATED;
        return fake_acl_misuse(ACL_INTERNAL_ERROR, "a stream that is capturing was used");
    }
    return 0;
}

int aclrtCreateStream(void **stream)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT);
    fake_stream *opened = fake_stream_open(fake_acl_device());
    if (opened == NULL) {
        return ACL_NO_STREAM_RESOURCE;
    }
    *state_of(opened) = (stream_state){.created = true};
    fake_add(FAKE_STREAMS, 1);
    *stream = opened;
    return 0;
}

int aclrtDestroyStream(void *stream)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT | CALL_RELEASES);
    fake_stream *queue = NULL;
    FAKE_TRY(fake_acl_stream(stream, &queue));
    if (stream == NULL || state_of(queue)->subscriber != 0) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "the default stream, or one still subscribed");
    }
    state_of(queue)->created = false;
    fake_stream_close(queue);
    fake_add(FAKE_STREAMS, -1);
    return 0;
}

int aclrtSynchronizeStream(void *stream)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT | CALL_UNSAFE);
    fake_stream *queue = NULL;
    FAKE_TRY(fake_acl_stream(stream, &queue));
    fake_add(FAKE_SYNCHRONISATIONS, 1);
    fake_mark_wait(fake_stream_mark(queue));
    return fake_is_lost(queue->device) ? KVF_ACL_LOST_HEARTBEAT : 0;
}

int aclrtSynchronizeDevice(void)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT | CALL_UNSAFE);
    fake_add(FAKE_SYNCHRONISATIONS, 1);
    fake_device_drain(fake_acl_device());
    return 0;
}

int aclrtStreamQuery(void *stream, int *busy)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT | CALL_UNSAFE);
    fake_stream *queue = NULL;
    FAKE_TRY(fake_acl_stream(stream, &queue));
    *busy = !fake_mark_reached(fake_stream_mark(queue));
    return 0;
}

int kvf_fake_hold_stream(void *stream, uint32_t *word, uint32_t value)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT | CALL_RELEASES);
    fake_stream *queue = NULL;
    FAKE_TRY(fake_acl_stream(stream, &queue));
    fake_stream_await(queue, word, value, false);
    return 0;
}

/* ---- Events ---- */

static int check_event(const event_state *event)
{
    bool valid = (uintptr_t)event - (uintptr_t)events < sizeof events && event->open &&
                 event->device == fake_acl_device();
    return valid ? 0 : fake_acl_misuse(ACL_PARAM_INVALID, "not an event of this context");
}

int aclrtCreateEventExWithFlag(void **event, uint32_t flags)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT);
    for (event_state *next = events; next < events + MAX_EVENTS; next++) {
        if (!next->open) {
            *next = (event_state){true, (flags & KVF_ACL_EVENT_SYNC) != 0, fake_acl_device(), {0}};
            fake_add(FAKE_EVENTS, 1);
            *event = next;
            return 0;
        }
    }
    return ACL_NO_EVENT_RESOURCE;
}

int aclrtDestroyEvent(void *event)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT | CALL_RELEASES);
    FAKE_TRY(check_event(event));
    ((event_state *)event)->open = false;
    fake_add(FAKE_EVENTS, -1);
    return 0;
}

int aclrtRecordEvent(void *event, void *stream)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT);
    fake_stream *queue = NULL;
    FAKE_TRY(check_event(event));
    FAKE_TRY(fake_acl_stream(stream, &queue));
    ((event_state *)event)->mark = fake_stream_mark(queue);
    return 0;
}

int aclrtStreamWaitEvent(void *stream, void *event)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT);
    fake_stream *queue = NULL;
    FAKE_TRY(check_event(event));
    FAKE_TRY(fake_acl_stream(stream, &queue));
    if (!((event_state *)event)->waitable) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "the event was made without ACL_EVENT_SYNC");
    }
    fake_stream_follow(queue, ((event_state *)event)->mark);
    return 0;
}

/* ---- Callbacks ---- */

static void wait_for_callbacks(int64_t milliseconds)
{
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    int64_t nanoseconds = until.tv_nsec + milliseconds * 1000000;
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    pthread_cond_timedwait(&callbacks_changed, &fake_lock, &until);
}

/* Holds the stream until its subscriber has run the callback. */
static void report(int device, void *payload)
{
    const callback *job = payload;
    stream_state *state = state_of(job->stream);
    pthread_mutex_lock(&fake_lock);
    state->due = job;
    pthread_cond_broadcast(&callbacks_changed);
    while (state->due != NULL && !fake_is_lost(device)) {
        wait_for_callbacks(10);
    }
    state->due = NULL;
    pthread_mutex_unlock(&fake_lock);
}

int aclrtSubscribeReport(uint64_t thread, void *stream)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT);
    fake_stream *queue = NULL;
    FAKE_TRY(fake_acl_stream(stream, &queue));
    if (state_of(queue)->subscriber != 0) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "the stream has a thread already");
    }
    for (size_t i = 0; i < FAKE_MAX_STREAMS; i++) {
        if (states[i].subscriber == thread && fake_streams[i].device != queue->device) {
            return fake_acl_misuse(ACL_PARAM_INVALID, "the thread serves another device");
        }
    }
    state_of(queue)->subscriber = thread;
    return 0;
}

int aclrtUnSubscribeReport(uint64_t thread, void *stream)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT | CALL_RELEASES);
    fake_stream *queue = NULL;
    FAKE_TRY(fake_acl_stream(stream, &queue));
    if (state_of(queue)->subscriber != thread) {
        return fake_acl_misuse(ACL_THREAD_NOT_SUBSCRIBED, "not the stream's thread");
    }
    if (!fake_mark_reached(fake_stream_mark(queue)) && !fake_is_lost(queue->device)) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "the stream still has work");
    }
    state_of(queue)->subscriber = 0;
    return 0;
}

int aclrtLaunchCallback(void (*call)(void *), void *argument, int blocking, void *stream)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT);
    fake_stream *queue = NULL;
    FAKE_TRY(fake_acl_stream(stream, &queue));
    if (state_of(queue)->subscriber == 0) {
        return fake_acl_misuse(ACL_STREAM_NOT_SUBSCRIBED, "the stream has no thread");
    }
    if (blocking != KVF_ACL_CALLBACK_BLOCK) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "the fake models blocking callbacks only");
    }
    fake_stream_run(queue, report, &(callback){call, argument, queue}, sizeof(callback));
    return 0;
}

static int find_due(stream_state **found)
{
    int error = ACL_THREAD_NOT_SUBSCRIBED;
    for (stream_state *state = states; state < states + FAKE_MAX_STREAMS; state++) {
        if (state->subscriber == (uint64_t)pthread_self()) {
            *found = state;
            error = state->due != NULL ? 0 : ACL_REPORT_TIMEOUT;
        }
        if (error == 0) {
            break;
        }
    }
    return error;
}

int aclrtProcessReport(int32_t timeout_ms)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT | CALL_RELEASES);
    if (timeout_ms == 0 || timeout_ms < -1) {
        return fake_acl_misuse(ACL_INVALID_PARAM, "the timeout must be positive or -1");
    }
    stream_state *state = NULL;
    if (find_due(&state) == ACL_REPORT_TIMEOUT) {
        wait_for_callbacks(timeout_ms > 0 ? timeout_ms : INT32_MAX);
    }
    FAKE_TRY(find_due(&state));
    callback job = *state->due;
    pthread_mutex_unlock(&fake_lock);
    in_callback = true;
    job.call(job.argument);
    in_callback = false;
    pthread_mutex_lock(&fake_lock);
    state->due = NULL;
    pthread_cond_broadcast(&callbacks_changed);
    return 0;
}

/* ---- Graph capture: one at a time, in global mode, of nothing ---- */

#ifndef FAKE_ASCEND_OLD
int aclmdlRICaptureBegin(void *stream, int mode)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT);
    fake_stream *queue = NULL;
    FAKE_TRY(fake_acl_stream(stream, &queue));
    if (mode != 0 || capturing != NULL) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "a capture that the fake does not model");
    }
    capturing = state_of(queue);
    capturing->capture = CAPTURE_ACTIVE;
    return 0;
}

int aclmdlRICaptureEnd(void *stream, void **graph)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT | CALL_RELEASES);
    fake_stream *queue = NULL;
    FAKE_TRY(find_stream(stream, &queue));
    bool valid = state_of(queue)->capture == CAPTURE_ACTIVE;
    state_of(queue)->capture = 0;
    *graph = capturing = NULL;
    return valid ? 0 : ACL_INTERNAL_ERROR;
}

int aclmdlRICaptureGetInfo(void *stream, int *status, void **graph)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT);
    fake_stream *queue = NULL;
    FAKE_TRY(find_stream(stream, &queue));
    *status = state_of(queue)->capture;
    *graph = NULL;
    return 0;
}

int aclmdlRICaptureThreadExchangeMode(int *mode)
{
    int previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return 0;
}
#endif
