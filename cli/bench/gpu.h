/* The benchmark's own way to the GPU, apart from the library that it measures. */
#ifndef KVF_CLI_BENCH_GPU_H
#define KVF_CLI_BENCH_GPU_H

#include "accel/cuda/driver.h"

typedef enum gpu_kernel {
    KERNEL_WARP_PER_ITEM,
    KERNEL_BLOCK_PER_PIECE,
    KERNEL_EMPTY,
    KERNEL_CHECK,
    KERNEL_TOTAL
} gpu_kernel;

typedef struct gpu {
    kvf_cuda_driver driver;
    int device;
    void *context, *stream, *module;
    void *kernels[KERNEL_TOTAL];
    const char *no_kernels; /* why, or NULL */
    /* NULL where the driver lacks them. */
    int (*cuMemGetInfo)(size_t *free_bytes, size_t *total_bytes);
    int (*cuMemHostAlloc)(void **address, size_t bytes, unsigned flags);
    int (*cuMemFreeHost)(void *address);
} gpu;

/* Makes the device current on this thread. On failure `why` says what is missing. */
bool gpu_open(gpu *g, int ordinal, char *why, size_t why_size);
void gpu_close(gpu *g);

/* 0 where the driver does not say. */
uint64_t gpu_free_bytes(const gpu *g);

/* These use the benchmark's stream, and return a CUresult. */
int gpu_launch(const gpu *g, gpu_kernel kernel, unsigned blocks, unsigned threads,
               void **parameters);
int gpu_enqueue_copy(const gpu *g, uint64_t dst, uint64_t src, uint64_t bytes);

/* Waits for the stream. Returns `error` if that is one, else the stream's. */
int gpu_finish(const gpu *g, int error);

#endif
