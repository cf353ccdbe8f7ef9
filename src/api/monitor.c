/* The thread that notices a lost device, and retires copies that nobody waits for. It calls the
 * driver and may block there, so no stream ever depends on it. */
#include "api/api.h"
#include "context/device.h"
#include "job/job.h"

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

static void tick(void *state)
{
    kvf_context *context = state;
    pthread_mutex_lock(&context->lock);
    kvf_jobs_reap_locked(context);
    const kvf_job *oldest = TAILQ_FIRST(&context->jobs);
    bool slow = oldest != NULL && oldest->sequence < context->sequence_at_tick;
    context->sequence_at_tick = context->next_sequence;
    pthread_mutex_unlock(&context->lock);
    if (slow) {
        check_devices(context);
    }
    kvf_files_close_discarded(&context->io);
}

void kvf_monitor_init(kvf_context *context)
{
    kvf_ticker_init(&context->monitor, "kvf-monitor", TICK, tick, context);
}
