#include "bench/gpu.h"

#include "accel/cuda/image.h"

#include <stdio.h>

extern const kvf_cuda_image bench_image;

static const char *load_kernels(gpu *g)
{
    static const char *const names[KERNEL_TOTAL] = {
        [KERNEL_WARP_PER_ITEM] = "bench_warp_per_item",
        [KERNEL_BLOCK_PER_PIECE] = "bench_block_per_piece",
        [KERNEL_EMPTY] = "bench_empty",
        [KERNEL_CHECK] = "bench_check",
    };
    const char *missing = kvf_cuda_image_missing(&bench_image);
    if (missing != NULL) {
        return missing;
    }
    int error = kvf_cuda_image_load(&g->driver, &bench_image, &g->module);
    for (int i = 0; error == KVF_CU_SUCCESS && i < KERNEL_TOTAL; i++) {
        error = g->driver.cuModuleGetFunction(&g->kernels[i], g->module, names[i]);
    }
    return error == KVF_CU_SUCCESS ? NULL : "the driver does not load the benchmark's kernels";
}

bool gpu_open(gpu *g, int ordinal, char *why, size_t why_size)
{
    *g = (gpu){0};
    const kvf_cuda_driver *driver = &g->driver;
    if (!kvf_cuda_driver_load(&g->driver, why, why_size)) {
        return false;
    }
    int error = driver->cuDeviceGet(&g->device, ordinal);
    if (error == KVF_CU_SUCCESS) {
        error = driver->cuDevicePrimaryCtxRetain(&g->context, g->device);
    }
    if (error == KVF_CU_SUCCESS) {
        error = driver->cuCtxPushCurrent(g->context);
    }
    if (error == KVF_CU_SUCCESS) {
        error = driver->cuStreamCreateWithPriority(&g->stream, KVF_CU_STREAM_NON_BLOCKING, 0);
    }
    if (error != KVF_CU_SUCCESS) {
        snprintf(why, why_size, "GPU %d does not open: %s", ordinal,
                 kvf_cuda_error_name(driver, error));
        gpu_close(g);
        return false;
    }
    kvf_cuda_driver_find(driver, "cuMemGetInfo", 3020, (void *)&g->cuMemGetInfo);
    kvf_cuda_driver_find(driver, "cuMemHostAlloc", 2020, (void *)&g->cuMemHostAlloc);
    kvf_cuda_driver_find(driver, "cuMemFreeHost", 2000, (void *)&g->cuMemFreeHost);
    g->no_kernels = load_kernels(g);
    return true;
}

void gpu_close(gpu *g)
{
    if (g->module != NULL) {
        g->driver.cuModuleUnload(g->module);
    }
    if (g->stream != NULL) {
        g->driver.cuStreamDestroy(g->stream);
    }
    if (g->context != NULL) {
        g->driver.cuCtxPopCurrent(&g->context);
        g->driver.cuDevicePrimaryCtxRelease(g->device);
    }
    *g = (gpu){0};
}

uint64_t gpu_free_bytes(const gpu *g)
{
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    if (g->cuMemGetInfo == NULL || g->cuMemGetInfo(&free_bytes, &total_bytes) != KVF_CU_SUCCESS) {
        return 0;
    }
    return free_bytes;
}

int gpu_launch(const gpu *g, gpu_kernel kernel, unsigned blocks, unsigned threads,
               void **parameters)
{
    return g->driver.cuLaunchKernel(g->kernels[kernel], blocks, 1, 1, threads, 1, 1, 0, g->stream,
                                    parameters, NULL);
}

int gpu_enqueue_copy(const gpu *g, uint64_t dst, uint64_t src, uint64_t bytes)
{
    return g->driver.cuMemcpyAsync(dst, src, bytes, g->stream);
}

int gpu_finish(const gpu *g, int error)
{
    const int waited = g->driver.cuStreamSynchronize(g->stream);
    return error != KVF_CU_SUCCESS ? error : waited;
}
