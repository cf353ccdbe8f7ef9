/* What a context says about itself and the machine. */
#include "context/context.h"
#include "context/device.h"
#include "core/descriptor.h"
#include "job/job.h"

static const char *why_no_kernels(kvf_context *context)
{
    for (int ordinal = 0; ordinal < context->accel->device_count; ordinal++) {
        const kvf_device *device = context->devices[ordinal];
        if (device != NULL && device->no_kernels != NULL) {
            return device->no_kernels;
        }
    }
    return context->accel->no_kernels;
}

kvf_status kvf_context_query(kvf_context *context, kvf_context_info *info)
{
    KVF_TRY(kvf_context_check(context));
    kvf_context_info found = {.accelerator = KVF_ACCELERATOR_NONE,
                              .cpu_threads = context->settings.cpu_threads,
                              .no_accelerator = context->no_accelerator,
                              .no_kernels = context->no_accelerator,
                              .no_batch = context->no_accelerator,
                              .no_io_uring = kvf_io_why_no_uring(&context->io)};
    if (context->accel != NULL) {
        found.accelerator = context->accel->kind;
        found.driver_version = context->accel->driver_version;
        found.device_count = context->accel->device_count;
        found.no_accelerator = NULL;
        found.no_kernels = why_no_kernels(context);
        found.no_batch = context->accel->no_batch;
    }
    return kvf_write_descriptor(info, &found, "info");
}

kvf_status kvf_device_query(kvf_context *context, int32_t device, kvf_device_info *info)
{
    KVF_TRY(kvf_context_check(context));
    int ordinal = 0;
    KVF_TRY(kvf_device_resolve(context, device, &ordinal));
    kvf_device_info found = {0};
    KVF_TRY(context->accel->ops->describe(context->accel, ordinal, &found));
    return kvf_write_descriptor(info, &found, "info");
}

kvf_status kvf_context_counters(kvf_context *context, uint64_t *values, uint32_t count)
{
    KVF_TRY(kvf_context_check(context));
    if (values == NULL && count > 0) {
        return kvf_fail(KVF_ERROR_INVALID, "values is NULL");
    }
    kvf_jobs_reap(context);
    for (uint32_t i = 0; i < count; i++) {
        values[i] = i < KVF_COUNTER_TOTAL ? context->counters[i] : 0;
    }
    return KVF_OK;
}

kvf_status kvf_address_query(kvf_context *context, uint64_t address, kvf_address_info *info)
{
    KVF_TRY(kvf_context_check(context));
    kvf_address_info found = {.place = KVF_HOST, .device = -1};
    if (context->accel != NULL) {
        kvf_region region = context->accel->ops->locate(context->accel, address, false);
        found.place = region.kind == KVF_ON_DEVICE ? KVF_DEVICE : KVF_HOST;
        found.device = region.device;
        found.pinned = region.kind == KVF_PINNED;
    }
    return kvf_write_descriptor(info, &found, "info");
}
