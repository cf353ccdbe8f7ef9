#include "core/monitor.h"

#include "core/device.h"
#include "core/job.h"

#define TICK (50 * KVF_MILLISECOND)

/* Only for work that outlasts a tick, so that a healthy process sees no calls from here. */
static void check_devices(kvf_context *context)
{
    for (int ordinal = 0; ordinal < KVF_MAX_DEVICES; ordinal++) {
        kvf_device *device = context->devices[ordinal];
        if (device != NULL) {
            kvf_device_check_health(device);
        }
    }
}

static void *monitor(void *state)
{
    kvf_context *context = state;
    pthread_mutex_lock(&context->lock);
    while (!context->stopping) {
        uint64_t submitted = context->next_sequence;
        kvf_condition_wait(&context->monitor_wake, &context->lock, kvf_deadline(TICK));
        kvf_jobs_reap_locked(context);
        const kvf_job *oldest = TAILQ_FIRST(&context->jobs);
        bool slow = oldest != NULL && oldest->sequence < submitted;
        pthread_mutex_unlock(&context->lock);
        if (slow) {
            check_devices(context);
        }
        kvf_files_close_discarded(&context->io);
        pthread_mutex_lock(&context->lock);
    }
    pthread_mutex_unlock(&context->lock);
    return NULL;
}

kvf_status kvf_monitor_start(kvf_context *context)
{
    if (!context->monitor_started) {
        KVF_TRY(kvf_thread_start(&context->monitor, "kvf-monitor", monitor, context));
        context->monitor_started = true;
    }
    return KVF_OK;
}

void kvf_monitor_stop(kvf_context *context)
{
    pthread_mutex_lock(&context->lock);
    context->stopping = true;
    pthread_cond_signal(&context->monitor_wake);
    pthread_mutex_unlock(&context->lock);
    if (context->monitor_started) {
        pthread_join(context->monitor, NULL);
    }
}
