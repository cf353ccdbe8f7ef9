#include "accel/cuda/driver.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "host/library.h"

bool kvf_cuda_driver_find(const kvf_cuda_driver *driver, const char *name, int version, void *call)
{
    void *address = NULL;
    int found = 0;
    if (driver->get_proc_address(name, &address, version, 0, &found) != KVF_CU_SUCCESS) {
        address = NULL;
    }
    memcpy(call, &address, sizeof address);
    return address != NULL;
}

const char *kvf_cuda_error_name(const kvf_cuda_driver *driver, int error)
{
    const char *name = NULL;
    if (driver->cuGetErrorName(error, &name) != KVF_CU_SUCCESS || name == NULL) {
        return "an unknown CUDA error";
    }
    return name;
}

/* Returns the name of the first call that the driver lacks, or NULL. */
static const char *find_required_calls(kvf_cuda_driver *driver)
{
    static const struct {
        const char *name;
        int version;
        size_t member;
    } calls[] = {
#define KVF_CUDA_ROW(name, version, parameters) {#name, version, offsetof(kvf_cuda_driver, name)},
        KVF_CUDA_CALLS(KVF_CUDA_ROW)
#undef KVF_CUDA_ROW
    };
    for (size_t i = 0; i < sizeof calls / sizeof calls[0]; i++) {
        void *member = (char *)driver + calls[i].member;
        if (!kvf_cuda_driver_find(driver, calls[i].name, calls[i].version, member)) {
            return calls[i].name;
        }
    }
    return NULL;
}

bool kvf_cuda_driver_load(kvf_cuda_driver *driver, char *why, size_t why_size)
{
    memset(driver, 0, sizeof *driver);
    /* The driver's state is the process's, and in the child of a fork even cuInit can crash on it.
     */
    static _Atomic pid_t started_by;
    if (started_by != 0 && started_by != getpid()) {
        snprintf(why, why_size,
                 "the CUDA driver was started before a fork, and a child cannot use it");
        return false;
    }
    /* Never closed: the driver keeps threads of its own. */
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library == NULL) {
        snprintf(why, why_size, "no CUDA driver (%s)", dlerror());
        return false;
    }
    const char *lookup = "cuGetProcAddress_v2";
    const char *missing = kvf_library_find(library, lookup, &driver->get_proc_address)
                              ? find_required_calls(driver)
                              : lookup;
    if (missing != NULL) {
        snprintf(why, why_size, "the CUDA driver lacks %s: CUDA 12.0 or later is needed", missing);
        return false;
    }
    started_by = getpid();
    int error = driver->cuInit(0);
    if (error == KVF_CU_SUCCESS) {
        error = driver->cuDriverGetVersion(&driver->version);
    }
    if (error != KVF_CU_SUCCESS) {
        snprintf(why, why_size, "the CUDA driver does not start: %s (%d)",
                 kvf_cuda_error_name(driver, error), error);
        return false;
    }
    if (driver->version >= 13000) {
        kvf_cuda_driver_find(driver, "cuMemcpyBatchAsync", 13000, &driver->batch_13000);
    } else if (driver->version >= 12080) {
        kvf_cuda_driver_find(driver, "cuMemcpyBatchAsync", 12080, &driver->batch_12080);
    }
    return true;
}

int kvf_cuda_driver_batch(const kvf_cuda_driver *driver, uint64_t *dsts, uint64_t *srcs,
                          size_t *sizes, size_t count, void *stream)
{
    kvf_cu_copy_attributes attributes = {.src_access_order = KVF_CU_ACCESS_ORDER_STREAM,
                                         .flags = KVF_CU_PREFER_OVERLAP_WITH_COMPUTE};
    size_t start = 0;
    size_t failed = 0;
    if (driver->batch_13000 != NULL) {
        return driver->batch_13000(dsts, srcs, sizes, count, &attributes, &start, 1, stream);
    }
    if (driver->batch_12080 != NULL) {
        return driver->batch_12080(dsts, srcs, sizes, count, &attributes, &start, 1, &failed,
                                   stream);
    }
    return KVF_CU_NOT_SUPPORTED;
}
