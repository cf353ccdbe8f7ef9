/* Kernels as the build embeds them, in a form for every driver from CUDA 12.0 on. */
#ifndef KVF_ACCEL_CUDA_IMAGE_H
#define KVF_ACCEL_CUDA_IMAGE_H

#include "accel/cuda/driver.h"

typedef struct kvf_cuda_image {
    int cuda_major;         /* of the compiler; 0 in a build with KVF_KERNELS off */
    const char *fat_binary; /* machine code, which no driver of an earlier major version loads */
    const char *ptx;        /* the same kernels, which the driver compiles and then caches */
} kvf_cuda_image;

/* As cuModuleLoadData. */
int kvf_cuda_image_load(const kvf_cuda_driver *driver, const kvf_cuda_image *image, void **module);

/* Why no driver could load it, or NULL. */
const char *kvf_cuda_image_missing(const kvf_cuda_image *image);

#endif
