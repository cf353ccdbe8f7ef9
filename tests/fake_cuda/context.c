/* Devices, primary contexts, and the checks that open every call. */
#include "fake_cuda/fake_cuda.h"

#include <stdio.h>
#include <unistd.h>

enum { STACK_DEPTH = 16, MULTIPROCESSORS = 132, ATTRIBUTE_HOST_POINTER_USABLE = 91 };

typedef struct primary_context {
    int retains;
} primary_context;

static primary_context contexts[FAKE_MAX_DEVICES];
static pid_t initialised_in;
static bool stopped;
static pthread_cond_t resumed = PTHREAD_COND_INITIALIZER;

static _Thread_local primary_context *stack[STACK_DEPTH];
static _Thread_local int depth;
static _Thread_local const char *running_call;

int fake_cuda_device(void)
{
    return depth == 0 ? -1 : (int)(stack[depth - 1] - contexts);
}

void *fake_cuda_context(int device)
{
    return &contexts[device];
}

int fake_cuda_health(int device)
{
    return fake_is_lost(device) ? CUDA_ERROR_ILLEGAL_ADDRESS : 0;
}

int fake_cuda_misuse(int error, const char *problem)
{
    kvf_fake_violation("%s: %s", running_call, problem);
    return error;
}

static int check_context(unsigned traits)
{
    int device = fake_cuda_device();
    if (device < 0) {
        return fake_cuda_misuse(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    }
    if (contexts[device].retains == 0) {
        return fake_cuda_misuse(CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context was released");
    }
    return traits & CALL_RELEASES ? 0 : fake_cuda_health(device);
}

int fake_cuda_enter(const char *name, unsigned traits)
{
    running_call = name;
    pthread_mutex_lock(&fake_lock);
    if (initialised_in != getpid()) {
        return fake_cuda_misuse(CUDA_ERROR_NOT_INITIALIZED, "no cuInit in this process");
    }
    if (fake_on_stream_thread()) {
        return fake_cuda_misuse(CUDA_ERROR_NOT_PERMITTED, "called from a host function");
    }
    while (stopped && !(traits & CALL_UNBLOCKED)) {
        pthread_cond_wait(&resumed, &fake_lock);
    }
    int error = traits & CALL_NEEDS_CONTEXT ? check_context(traits) : 0;
    if (error == 0 && traits & CALL_UNSAFE) {
        error = fake_cuda_check_captures();
    }
    return error != 0 || traits & CALL_RELEASES ? error : kvf_fake_count_call(name);
}

void fake_cuda_leave(const int *refusal)
{
    (void)refusal;
    pthread_mutex_unlock(&fake_lock);
}

void fake_cuda_stop_and_drain(int device)
{
    fake_add(FAKE_SYNCHRONISATIONS, 1);
    stopped = true;
    fake_device_drain(device);
    stopped = false;
    pthread_cond_broadcast(&resumed);
}

int cuInit(unsigned flags)
{
    int error = flags != 0 ? CUDA_ERROR_INVALID_VALUE : kvf_fake_count_call(__func__);
    if (error != 0 || fake_get(FAKE_DEVICES) == 0) {
        return error != 0 ? error : CUDA_ERROR_NO_DEVICE;
    }
    pthread_mutex_lock(&fake_lock);
    initialised_in = initialised_in == 0 ? getpid() : initialised_in;
    error = initialised_in == getpid() ? 0 : CUDA_ERROR_NOT_INITIALIZED;
    pthread_mutex_unlock(&fake_lock);
    return error;
}

static int check_device(int device)
{
    bool exists = device >= 0 && device < fake_get(FAKE_DEVICES) && device < FAKE_MAX_DEVICES;
    return exists ? 0 : CUDA_ERROR_INVALID_DEVICE;
}

int cuDeviceGetCount(int *count)
{
    FAKE_CALL(CALL_UNBLOCKED)
    *count = (int)fake_get(FAKE_DEVICES);
    return 0;
}

int cuDeviceGet(int *device, int ordinal)
{
    FAKE_CALL(CALL_UNBLOCKED)
    *device = ordinal;
    return check_device(ordinal);
}

int cuDeviceGetName(char *name, int length, int device)
{
    FAKE_CALL(CALL_UNBLOCKED)
    snprintf(name, (size_t)length, "Fake GPU %d", device);
    return check_device(device);
}

int cuDeviceGetPCIBusId(char *id, int length, int device)
{
    FAKE_CALL(CALL_UNBLOCKED)
    snprintf(id, (size_t)length, "FFFF:F%X:00.0", (unsigned)device);
    return check_device(device);
}

int cuDeviceTotalMem(size_t *bytes, int device)
{
    FAKE_CALL(CALL_UNBLOCKED)
    *bytes = (size_t)fake_get(FAKE_MEMORY_BYTES);
    return check_device(device);
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    FAKE_CALL(CALL_UNBLOCKED)
    switch (attribute) {
    case KVF_CU_ATTRIBUTE_MULTIPROCESSORS:
        *value = MULTIPROCESSORS;
        break;
    case KVF_CU_ATTRIBUTE_MAJOR:
        *value = (int)fake_get(FAKE_ARCHITECTURE) / 10;
        break;
    case KVF_CU_ATTRIBUTE_MINOR:
        *value = (int)fake_get(FAKE_ARCHITECTURE) % 10;
        break;
    case ATTRIBUTE_HOST_POINTER_USABLE:
        *value = fake_get(FAKE_ALIASES) == 0;
        break;
    default:
        return fake_cuda_misuse(CUDA_ERROR_INVALID_VALUE, "the fake lacks this attribute");
    }
    return check_device(device);
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
    FAKE_CALL(0)
    if (check_device(device) != 0) {
        return CUDA_ERROR_INVALID_DEVICE;
    }
    contexts[device].retains++;
    fake_add(FAKE_RETAINS, 1);
    fake_note_device(device);
    *context = &contexts[device];
    return 0;
}

int cuDevicePrimaryCtxRelease(int device)
{
    FAKE_CALL(CALL_RELEASES)
    if (check_device(device) != 0 || contexts[device].retains == 0) {
        return fake_cuda_misuse(CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    }
    fake_add(FAKE_RETAINS, -1);
    if (--contexts[device].retains == 0) {
        fake_cuda_stop_and_drain(device);
    }
    return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    FAKE_CALL(CALL_UNBLOCKED)
    if (check_device(device) != 0) {
        return CUDA_ERROR_INVALID_DEVICE;
    }
    *flags = 0;
    *active = contexts[device].retains > 0;
    return 0;
}

static int push(void *context)
{
    if ((uintptr_t)context - (uintptr_t)contexts >= sizeof contexts || depth == STACK_DEPTH) {
        return fake_cuda_misuse(CUDA_ERROR_INVALID_CONTEXT, "not a context, or pushes pile up");
    }
    stack[depth++] = context;
    return 0;
}

int cuCtxPushCurrent(void *context)
{
    FAKE_CALL(CALL_UNBLOCKED)
    return push(context);
}

int cuCtxPopCurrent(void **context)
{
    FAKE_CALL(CALL_UNBLOCKED | CALL_RELEASES)
    if (depth == 0) {
        return fake_cuda_misuse(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    }
    depth--;
    if (context != NULL) {
        *context = stack[depth];
    }
    return 0;
}

int cuCtxSetCurrent(void *context)
{
    FAKE_CALL(CALL_UNBLOCKED | CALL_RELEASES)
    depth -= depth > 0;
    return context == NULL ? 0 : push(context);
}

int cuCtxGetCurrent(void **context)
{
    FAKE_CALL(CALL_UNBLOCKED)
    *context = depth == 0 ? NULL : stack[depth - 1];
    return 0;
}

int cuCtxGetDevice(int *device)
{
    FAKE_CALL(CALL_UNBLOCKED)
    if (depth == 0) {
        return CUDA_ERROR_INVALID_CONTEXT;
    }
    *device = fake_cuda_device();
    return 0;
}

int cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT)
    if (least != NULL) {
        *least = 0;
    }
    if (greatest != NULL) {
        *greatest = -5;
    }
    return 0;
}

int cuCtxSynchronize(void)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT)
    int device = fake_cuda_device();
    if (fake_cuda_break_captures(device)) {
        return fake_cuda_misuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream is capturing");
    }
    fake_add(FAKE_SYNCHRONISATIONS, 1);
    fake_device_drain(device);
    return fake_cuda_health(device);
}
