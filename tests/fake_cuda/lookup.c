/* Entry points by name and version, and error names. */
#include "fake_cuda/fake_cuda.h"

#include <string.h>

enum { FOUND = 0, NO_SUCH_SYMBOL = 1, VERSION_TOO_LOW = 2, PER_THREAD_DEFAULT_STREAM = 2 };

typedef void (*any_call)(void);

static int other_signature(void)
{
    kvf_fake_violation("an entry point was looked up at a version with another signature");
    return CUDA_ERROR_NOT_SUPPORTED;
}

static const struct entry {
    const char *name;
    int version;
    any_call call;
} entries[] = {{"cuMemcpyBatchAsync", 12080, (any_call)fake_cuda_batch_12080},
               {"cuMemcpyBatchAsync", 13000, (any_call)fake_cuda_batch_13000},
               {"cuCtxGetDevice", 13000, (any_call)other_signature},
               {"cuCtxSynchronize", 13000, (any_call)other_signature},
               {"cuDeviceTotalMem", 2000, (any_call)other_signature},
               {"cuMemAlloc", 2000, (any_call)other_signature},
               {"cuMemFree", 2000, (any_call)other_signature},
               {"cuMemGetInfo", 2000, (any_call)other_signature},
               {"cuStreamBeginCapture", 10000, (any_call)other_signature},
               {"cuStreamGetCtx", 12050, (any_call)other_signature},
#define FAKE_CUDA_ENTRY(name, version, parameters) {#name, version, (any_call)(name)},
               KVF_CUDA_CALLS(FAKE_CUDA_ENTRY) KVF_CUDA_EXTRA_CALLS(FAKE_CUDA_ENTRY)
#undef FAKE_CUDA_ENTRY
};

int cuGetProcAddress_v2(const char *name, void **call, int version, uint64_t flags, int *found)
{
    if (version > fake_get(FAKE_VERSION) || flags >= PER_THREAD_DEFAULT_STREAM) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    struct entry best = {0};
    int status = NO_SUCH_SYMBOL;
    for (size_t i = 0; i < sizeof entries / sizeof entries[0]; i++) {
        if (strcmp(entries[i].name, name) == 0 && entries[i].version <= fake_get(FAKE_VERSION)) {
            status = VERSION_TOO_LOW;
            if (entries[i].version <= version && entries[i].version > best.version) {
                best = entries[i];
            }
        }
    }
    memcpy(call, &best.call, sizeof *call);
    if (found != NULL) {
        *found = best.call != NULL ? FOUND : status;
    }
    return 0;
}

int cuGetErrorName(int error, const char **name)
{
    switch (error) {
    case 0:
        *name = "CUDA_SUCCESS";
        return 0;
#define FAKE_CUDA_CASE(constant, code)                                                             \
    case code:                                                                                     \
        *name = "CUDA_ERROR_" #constant;                                                           \
        return 0;
        FAKE_CUDA_ERRORS(FAKE_CUDA_CASE)
#undef FAKE_CUDA_CASE
    default:
        *name = NULL;
        return CUDA_ERROR_INVALID_VALUE;
    }
}

int cuDriverGetVersion(int *version)
{
    *version = (int)fake_get(FAKE_VERSION);
    return 0;
}
