/* A hop on worker threads, from memory to memory. */
#include <string.h>

#include "host/cpu_copy.h"
#include "route/file_task.h"

/* About what waking a thread costs. */
#define MIN_TASK_BYTES (128 * KVF_KIB)
/* A smaller copy may well be read again from the cache. */
#define MIN_STREAMING_BYTES (4 * KVF_MIB)

static kvf_status copy_cached(void *state, const kvf_piece *piece)
{
    (void)state;
    memcpy(kvf_pointer(piece->at[KVF_DST]), kvf_pointer(piece->at[KVF_SRC]), piece->bytes);
    return KVF_OK;
}

static kvf_status copy_streaming(void *state, const kvf_piece *piece)
{
    (void)state;
    kvf_copy_streaming(kvf_pointer(piece->at[KVF_DST]), kvf_pointer(piece->at[KVF_SRC]),
                       piece->bytes);
    return KVF_OK;
}

static void copy_tasks(kvf_shift *shift)
{
    kvf_sink sink = shift->job->request.bytes < MIN_STREAMING_BYTES ? copy_cached : copy_streaming;
    for (kvf_task task; kvf_shift_take(shift, &task); kvf_shift_finish(shift, &task)) {
        kvf_walk(&task.hop, sink, NULL);
        kvf_copy_fence();
    }
}

kvf_crew kvf_cpu_crew(const kvf_job *job)
{
    uint32_t threads = job->context->settings.cpu_threads;
    return (kvf_crew){.run = job->request.code != 0 ? kvf_file_run_threads : copy_tasks,
                      .kind = KVF_COPYING,
                      .workers = threads,
                      .depth = threads,
                      .min_task_bytes = MIN_TASK_BYTES};
}
