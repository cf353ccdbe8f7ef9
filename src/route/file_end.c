/* What follows a copy's last file operation. Only here may a file system report a failed write. */
#include "route/file_task.h"

static void sync_destination(kvf_job *job)
{
    const kvf_side *dst = &job->request.sides[KVF_DST];
    for (uint32_t i = 0; i < dst->file_count; i++) {
        int os_error = 0;
        kvf_status status = kvf_io_sync(&dst->files[i], &os_error);
        if (status != KVF_OK) {
            kvf_job_fail_all(job, status, os_error);
        }
    }
}

/* A close can wait for a server, so it is not left to retirement, under the context's lock. */
static void close_descriptors(kvf_job *job, int which)
{
    const kvf_side *side = &job->request.sides[which];
    for (uint32_t i = 0; side->pool == NULL && i < side->file_count; i++) {
        int os_error = 0;
        kvf_status status = kvf_io_finish(&side->files[i], &os_error);
        if (status != KVF_OK && which == KVF_DST) {
            kvf_job_fail_all(job, status, os_error);
        }
    }
}

void kvf_file_conclude(kvf_job *job)
{
    if ((job->options.flags & KVF_COPY_DURABLE) != 0) {
        sync_destination(job);
    }
    close_descriptors(job, KVF_DST);
    close_descriptors(job, KVF_SRC);
}
