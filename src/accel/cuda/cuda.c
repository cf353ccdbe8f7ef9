/* The accelerator table over the CUDA driver. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "accel/accel.h"
#include "accel/cuda/driver.h"
#include "accel/cuda/image.h"
#include "accel/cuda/launcher.h"
#include "core/error.h"

extern const kvf_cuda_image kvf_cuda_copy_image, kvf_cuda_packing_image;

typedef enum kernel_kind { COPY, PACK, UNPACK } kernel_kind;

/* A launch takes the first of its kind that has room for its planes. */
static const struct {
    const char *name;
    kernel_kind kind;
    uint32_t planes;
} entry_points[] = {{"kvf_copy_few", COPY, KVF_KERNEL_FEW_PLANES},
                    {"kvf_copy_usual", COPY, KVF_KERNEL_USUAL_PLANES},
                    {"kvf_copy_many", COPY, KVF_KERNEL_MANY_PLANES},
                    {"kvf_pack", PACK, KVF_KERNEL_MANY_PLANES},
                    {"kvf_unpack_usual", UNPACK, KVF_KERNEL_USUAL_PLANES},
                    {"kvf_unpack_many", UNPACK, KVF_KERNEL_MANY_PLANES}};

typedef struct cuda_device {
    int handle;
    void *context; /* the primary context, which frameworks use too */
    void *module, *packing_module;
    void *functions[KVF_LENGTH(entry_points)];
    kvf_launcher *launcher;
    char no_kernels[160];
} cuda_device;

typedef struct cuda {
    kvf_accel accel;
    kvf_cuda_driver driver;
    cuda_device devices[KVF_MAX_DEVICES];
} cuda;

static const kvf_cuda_driver *driver_of(kvf_accel *accel)
{
    return &((cuda *)accel)->driver;
}

static cuda_device *device_of(kvf_accel *accel, int device)
{
    return &((cuda *)accel)->devices[device];
}

static bool is_fatal(int error)
{
#define OR_IS(name, code) || error == (code)
    return false KVF_CUDA_FATAL_ERRORS(OR_IS);
}

static kvf_status check(kvf_accel *accel, const char *call, int error)
{
    if (error == KVF_CU_SUCCESS) {
        return KVF_OK;
    }
    kvf_status status = is_fatal(error)                 ? KVF_ERROR_DEVICE_LOST
                        : error == KVF_CU_OUT_OF_MEMORY ? KVF_ERROR_NO_MEMORY
                                                        : KVF_ERROR_DRIVER;
    return kvf_fail(status, "%s failed: %s (%d)", call,
                    kvf_cuda_error_name(driver_of(accel), error), error);
}

#define CALL(name, ...) check(accel, #name, driver_of(accel)->name(__VA_ARGS__))

/* While any thread captures a graph in global mode, allocating, freeing, pinning or querying on
 * another thread breaks that capture, unless the other thread is in relaxed mode. */
static int exchange_capture_mode(kvf_accel *accel, int mode)
{
    driver_of(accel)->cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

#define RELAXED(statement)                                                                         \
    do {                                                                                           \
        int previous_mode = exchange_capture_mode(accel, KVF_CU_CAPTURE_MODE_RELAXED);             \
        statement;                                                                                 \
        exchange_capture_mode(accel, previous_mode);                                               \
    } while (0)

static kvf_status try_to_enter(kvf_accel *accel, int device, void **previous)
{
    void *context = device_of(accel, device)->context;
    void *current = NULL;
    KVF_TRY(CALL(cuCtxGetCurrent, &current));
    /* The driver keeps the stack, so `previous` only says whether to pop. */
    *previous = current == context ? NULL : context;
    return current == context ? KVF_OK : CALL(cuCtxPushCurrent, context);
}

/* What frees memory cannot give up: a registration that outlives its pages would catch the next
 * mapping at that address. */
static kvf_status enter(kvf_accel *accel, int device, void **previous)
{
    kvf_status status = try_to_enter(accel, device, previous);
    for (int i = 1; i < KVF_ACCEL_TRIES && status != KVF_OK && status != KVF_ERROR_DEVICE_LOST;
         i++) {
        status = try_to_enter(accel, device, previous);
    }
    return status;
}

static void leave(kvf_accel *accel, void *previous)
{
    if (previous != NULL) {
        driver_of(accel)->cuCtxPopCurrent(&previous);
    }
}

static kvf_status load_module(kvf_accel *accel, const kvf_cuda_image *image, void **module)
{
    return check(accel, "cuModuleLoadData", kvf_cuda_image_load(driver_of(accel), image, module));
}

/* Looking a kernel up loads it. Left to its first launch, that would synchronise the device. */
static kvf_status load_kernels(kvf_accel *accel, cuda_device *device)
{
    KVF_TRY(load_module(accel, &kvf_cuda_copy_image, &device->module));
    KVF_TRY(load_module(accel, &kvf_cuda_packing_image, &device->packing_module));
    for (size_t i = 0; i < KVF_LENGTH(entry_points); i++) {
        void *module = entry_points[i].kind == COPY ? device->module : device->packing_module;
        KVF_TRY(CALL(cuModuleGetFunction, &device->functions[i], module, entry_points[i].name));
    }
    return KVF_OK;
}

static kvf_status attach(kvf_accel *accel, int ordinal, const char **no_kernels)
{
    cuda_device *device = device_of(accel, ordinal);
    kvf_status status = KVF_OK;
    if (device->context == NULL) {
        KVF_TRY(CALL(cuDeviceGet, &device->handle, ordinal));
        void *context = NULL;
        int error;
        RELAXED(error = driver_of(accel)->cuDevicePrimaryCtxRetain(&context, device->handle));
        status = check(accel, "cuDevicePrimaryCtxRetain", error);
        /* Another process has the device to itself, and may let go. */
        KVF_TRY(error == KVF_CU_DEVICE_UNAVAILABLE ? KVF_ERROR_UNAVAILABLE : status);
        device->context = context;
    }
    if (device->launcher == NULL) {
        device->launcher = kvf_launcher_create(driver_of(accel));
    }
    if (device->launcher == NULL) {
        return kvf_out_of_memory("the kernels' graphs");
    }
    if (accel->no_kernels == NULL && device->module == NULL) {
        void *previous = NULL;
        KVF_TRY(enter(accel, ordinal, &previous));
        RELAXED(status = load_kernels(accel, device));
        leave(accel, previous);
        if (status != KVF_OK) {
            snprintf(device->no_kernels, sizeof device->no_kernels,
                     "the kernels do not load on device %d: %.100s", ordinal, kvf_last_error());
        }
    }
    bool loaded = device->functions[KVF_LENGTH(entry_points) - 1] != NULL;
    *no_kernels = loaded                      ? NULL
                  : accel->no_kernels != NULL ? accel->no_kernels
                                              : device->no_kernels;
    return KVF_OK;
}

static void close_cuda(kvf_accel *accel)
{
    for (int ordinal = 0; ordinal < accel->device_count; ordinal++) {
        cuda_device *device = device_of(accel, ordinal);
        void *previous = NULL;
        if (device->launcher != NULL) {
            RELAXED(kvf_launcher_destroy(device->launcher));
        }
        if (device->module != NULL && enter(accel, ordinal, &previous) == KVF_OK) {
            RELAXED(driver_of(accel)->cuModuleUnload(device->module));
            if (device->packing_module != NULL) {
                RELAXED(driver_of(accel)->cuModuleUnload(device->packing_module));
            }
            leave(accel, previous);
        }
        if (device->context != NULL) {
            RELAXED(driver_of(accel)->cuDevicePrimaryCtxRelease(device->handle));
        }
    }
    free(accel);
}

static int numa_node_of(char *bus_id)
{
    for (char *letter = bus_id; *letter != '\0'; letter++) {
        *letter = (char)tolower((unsigned char)*letter);
    }
    char text[96];
    snprintf(text, sizeof text, "/sys/bus/pci/devices/%s/numa_node", bus_id);
    FILE *file = fopen(text, "re");
    if (file == NULL) {
        return -1;
    }
    long node = fgets(text, sizeof text, file) != NULL ? strtol(text, NULL, 10) : -1;
    fclose(file);
    return (int)node;
}

static kvf_status describe(kvf_accel *accel, int ordinal, kvf_device_info *info)
{
    int device = 0;
    int major = 0;
    int minor = 0;
    size_t memory = 0;
    char bus_id[32] = "";
    KVF_TRY(CALL(cuDeviceGet, &device, ordinal));
    KVF_TRY(CALL(cuDeviceGetName, info->name, sizeof info->name, device));
    KVF_TRY(CALL(cuDeviceTotalMem, &memory, device));
    KVF_TRY(CALL(cuDeviceGetAttribute, &info->multiprocessors, KVF_CU_ATTRIBUTE_MULTIPROCESSORS,
                 device));
    KVF_TRY(CALL(cuDeviceGetAttribute, &major, KVF_CU_ATTRIBUTE_MAJOR, device));
    KVF_TRY(CALL(cuDeviceGetAttribute, &minor, KVF_CU_ATTRIBUTE_MINOR, device));
    KVF_TRY(CALL(cuDeviceGetPCIBusId, bus_id, sizeof bus_id, device));
    info->memory_bytes = memory;
    info->architecture = 10 * major + minor;
    info->numa_node = numa_node_of(bus_id);
    return KVF_OK;
}

static int current_device(kvf_accel *accel)
{
    void *context = NULL;
    int device = -1;
    bool found = driver_of(accel)->cuCtxGetCurrent(&context) == KVF_CU_SUCCESS && context != NULL &&
                 driver_of(accel)->cuCtxGetDevice(&device) == KVF_CU_SUCCESS;
    return found ? device : -1;
}

static bool is_default_stream(const void *stream)
{
    return stream == NULL || stream == KVF_CU_STREAM_LEGACY || stream == KVF_CU_STREAM_PER_THREAD;
}

static int stream_device(kvf_accel *accel, void *stream)
{
    void *context = NULL;
    if (is_default_stream(stream) ||
        driver_of(accel)->cuStreamGetCtx(stream, &context) != KVF_CU_SUCCESS ||
        driver_of(accel)->cuCtxPushCurrent(context) != KVF_CU_SUCCESS) {
        return -1;
    }
    int device = current_device(accel);
    leave(accel, context);
    return device;
}

static kvf_region locate(kvf_accel *accel, uint64_t address, bool with_alias)
{
    unsigned type = 0;
    int device = -1;
    uint64_t start = 0;
    size_t bytes = 0;
    uint64_t mapped = address;
    int names[] = {KVF_CU_POINTER_MEMORY_TYPE, KVF_CU_POINTER_DEVICE_ORDINAL,
                   KVF_CU_POINTER_RANGE_START, KVF_CU_POINTER_RANGE_SIZE,
                   KVF_CU_POINTER_DEVICE_POINTER};
    void *values[] = {&type, &device, &start, &bytes, &mapped};
    kvf_region pageable = {.kind = KVF_PAGEABLE, .device = -1};
    /* Pageable memory is no error to this call, and a refusal must not pass for it lightly. */
    bool answered = false;
    for (int i = 0; i < KVF_ACCEL_TRIES && !answered; i++) {
        answered = driver_of(accel)->cuPointerGetAttributes(with_alias ? 5 : 4, names, values,
                                                            address) == KVF_CU_SUCCESS;
    }
    if (!answered || type == 0) {
        return pageable;
    }
    if (type != KVF_CU_MEMORY_HOST) {
        bool known = address - start < bytes;
        return known ? (kvf_region){KVF_ON_DEVICE, device, {start, start + bytes}, 0} : pageable;
    }
    /* The range of a registration may be given in the device's addresses. */
    uint64_t alias = mapped - address;
    if (address - start >= bytes) {
        start -= alias;
    }
    if (mapped == 0 || (with_alias && address - start >= bytes)) {
        return pageable;
    }
    return (kvf_region){KVF_PINNED, -1, {start, start + bytes}, alias};
}

static kvf_status allocate(kvf_accel *accel, uint64_t bytes, uint64_t *address)
{
    kvf_status status;
    RELAXED(status = CALL(cuMemAlloc, address, bytes));
    return status;
}

static void release(kvf_accel *accel, uint64_t address)
{
    RELAXED(driver_of(accel)->cuMemFree(address));
}

static kvf_status pin(kvf_accel *accel, kvf_range range)
{
    int error;
    RELAXED(error = driver_of(accel)->cuMemHostRegister(
                kvf_pointer(range.start), range.end - range.start,
                KVF_CU_REGISTER_PORTABLE | KVF_CU_REGISTER_DEVICE_MAP));
    kvf_status status = check(accel, "cuMemHostRegister", error);
    return error == KVF_CU_ALREADY_REGISTERED ? KVF_ERROR_RANGE : status;
}

static void unpin(kvf_accel *accel, uint64_t start)
{
    RELAXED(driver_of(accel)->cuMemHostUnregister(kvf_pointer(start)));
}

/* High priority, so that a short scatter kernel does not queue behind the model's blocks. */
static kvf_status stream_create(kvf_accel *accel, void **stream)
{
    int least = 0;
    int greatest = 0;
    KVF_TRY(CALL(cuCtxGetStreamPriorityRange, &least, &greatest));
    return CALL(cuStreamCreateWithPriority, stream, KVF_CU_STREAM_NON_BLOCKING, greatest);
}

static void stream_destroy(kvf_accel *accel, void *stream)
{
    driver_of(accel)->cuStreamDestroy(stream);
}

static kvf_status stream_check(kvf_accel *accel, int device, void *stream)
{
    int capturing = 0;
    int error = driver_of(accel)->cuStreamIsCapturing(stream, &capturing);
    if (error == KVF_CU_CAPTURE_IMPLICIT || (error == KVF_CU_SUCCESS && capturing != 0)) {
        return kvf_fail(KVF_ERROR_CAPTURE, "stream %p is part of a graph capture", stream);
    }
    KVF_TRY(check(accel, "cuStreamIsCapturing", error));
    if (is_default_stream(stream)) {
        return KVF_OK;
    }
    void *context = NULL;
    KVF_TRY(CALL(cuStreamGetCtx, stream, &context));
    if (context != device_of(accel, device)->context) {
        return kvf_fail(KVF_ERROR_INVALID,
                        "stream %p is not of the primary context of device %d, which the copy uses",
                        stream, device);
    }
    return KVF_OK;
}

static kvf_status wait_for_stream(kvf_accel *accel, void *stream)
{
    kvf_status status;
    RELAXED(status = CALL(cuStreamSynchronize, stream));
    return status;
}

static kvf_status query_stream(kvf_accel *accel, void *stream)
{
    int error;
    RELAXED(error = driver_of(accel)->cuStreamQuery(stream));
    return error == KVF_CU_NOT_READY ? KVF_PENDING : check(accel, "cuStreamQuery", error);
}

static kvf_status stream_synchronize(kvf_accel *accel, void *stream)
{
    return kvf_accel_drain(accel, stream, wait_for_stream, query_stream);
}

static kvf_status event_create(kvf_accel *accel, void **event)
{
    return CALL(cuEventCreate, event, KVF_CU_EVENT_DISABLE_TIMING);
}

static void event_destroy(kvf_accel *accel, void *event)
{
    driver_of(accel)->cuEventDestroy(event);
}

static kvf_status event_record(kvf_accel *accel, void *event, void *stream)
{
    return CALL(cuEventRecord, event, stream);
}

static kvf_status event_wait(kvf_accel *accel, void *event, void *stream)
{
    return CALL(cuStreamWaitEvent, stream, event, 0);
}

static kvf_status copy(kvf_accel *accel, const kvf_pieces *pieces, size_t index, void *stream)
{
    return CALL(cuMemcpyAsync, pieces->dst[index], pieces->src[index], pieces->bytes[index],
                stream);
}

static kvf_status copy_batch(kvf_accel *accel, const kvf_pieces *pieces, void *stream)
{
    int error = stream == NULL || stream == KVF_CU_STREAM_LEGACY
                    ? KVF_CU_NOT_SUPPORTED
                    : kvf_cuda_driver_batch(driver_of(accel), pieces->dst, pieces->src,
                                            pieces->bytes, pieces->count, stream);
    kvf_status status = check(accel, "cuMemcpyBatchAsync", error);
    return error == KVF_CU_NOT_SUPPORTED ? KVF_ERROR_UNAVAILABLE : status;
}

static kvf_status zero(kvf_accel *accel, kvf_range range, void *stream)
{
    return CALL(cuMemsetD8Async, range.start, 0, range.end - range.start, stream);
}

static kvf_status launch(kvf_accel *accel, int ordinal, kvf_kernel_launch *parameter,
                         uint32_t blocks, void *stream)
{
    const cuda_device *device = device_of(accel, ordinal);
    const kvf_kernel_args *args = &parameter->args;
    kernel_kind kind = args->packing.code == 0 ? COPY : args->packing.unpack ? UNPACK : PACK;
    size_t entry = 0;
    while (entry_points[entry].kind != kind || entry_points[entry].planes < args->planes) {
        entry++;
    }
    kvf_cu_kernel_node kernel = {.function = device->functions[entry],
                                 .grid = {blocks, 1, 1},
                                 .block = {KVF_KERNEL_THREADS, 1, 1},
                                 .parameters = (void *[]){parameter}};
    return check(accel, "cuGraphLaunch", kvf_launcher_launch(device->launcher, &kernel, stream));
}

static kvf_status write_value(kvf_accel *accel, kvf_flag flag, uint32_t value, void *stream)
{
    return CALL(cuStreamWriteValue32, stream, flag.device_address, value, 0);
}

static kvf_status wait_value(kvf_accel *accel, kvf_flag flag, uint32_t value, void *stream)
{
    return CALL(cuStreamWaitValue32, stream, flag.device_address, value, KVF_CU_WAIT_GEQ);
}

static const kvf_accel_ops cuda_ops = {
    .close = close_cuda,
    .describe = describe,
    .current_device = current_device,
    .stream_device = stream_device,
    .locate = locate,
    .attach = attach,
    .enter = enter,
    .leave = leave,
    .allocate = allocate,
    .release = release,
    .pin = pin,
    .unpin = unpin,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_check = stream_check,
    .stream_synchronize = stream_synchronize,
    .stream_query = query_stream,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_wait = event_wait,
    .copy = copy,
    .copy_batch = copy_batch,
    .zero = zero,
    .launch = launch,
    .write_value = write_value,
    .wait_value = wait_value,
};

static kvf_status start_driver(cuda *self)
{
    kvf_accel *accel = &self->accel;
    char why[KVF_MESSAGE_BYTES];
    if (!kvf_cuda_driver_load(&self->driver, why, sizeof why)) {
        return kvf_fail(KVF_ERROR_UNAVAILABLE, "%s", why);
    }
    int devices = 0;
    KVF_TRY(CALL(cuDeviceGetCount, &devices));
    if (devices <= 0) {
        return kvf_fail(KVF_ERROR_UNAVAILABLE, "the CUDA driver sees no device");
    }
    *accel = (kvf_accel){.ops = &cuda_ops,
                         .tuning = &kvf_hopper_tuning,
                         .kind = KVF_ACCELERATOR_CUDA,
                         .driver_version = self->driver.version,
                         .device_count = (int)kvf_min(devices, KVF_MAX_DEVICES)};
    accel->no_kernels = kvf_cuda_image_missing(&kvf_cuda_copy_image);
    if (self->driver.batch_12080 == NULL && self->driver.batch_13000 == NULL) {
        accel->no_batch = "the batch copy call needs a driver for CUDA 12.8 or later";
    }
    return KVF_OK;
}

kvf_status kvf_cuda_open(kvf_accel **accel)
{
    cuda *self = calloc(1, sizeof *self);
    if (self == NULL) {
        return kvf_out_of_memory("the CUDA driver");
    }
    kvf_status status = start_driver(self);
    if (status != KVF_OK) {
        free(self);
        return status;
    }
    *accel = &self->accel;
    return KVF_OK;
}
