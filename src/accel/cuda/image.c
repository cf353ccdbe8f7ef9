#include "accel/cuda/image.h"

enum { UNSUPPORTED_PTX_VERSION = 222 };

int kvf_cuda_image_load(const kvf_cuda_driver *driver, const kvf_cuda_image *image, void **module)
{
    if (driver->version / 1000 >= image->cuda_major) {
        int error = driver->cuModuleLoadData(module, image->fat_binary);
        /* That one means no machine code for this GPU, and a driver a little older than nvcc. */
        if (error != UNSUPPORTED_PTX_VERSION) {
            return error;
        }
    }
    return driver->cuModuleLoadData(module, image->ptx);
}

const char *kvf_cuda_image_missing(const kvf_cuda_image *image)
{
    return image->cuda_major == 0 ? "kvferry was built with KVF_KERNELS=OFF, without nvcc" : NULL;
}
