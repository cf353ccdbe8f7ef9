/* Modules and launches. Whatever the image, a module has the library's kernels and no other. */
#include "accel/kernel_args.h"
#include "fake_cuda/fake_cuda.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_MODULES = 64, KERNELS = 6 };

static const struct {
    const char *name;
    uint32_t planes;
    bool codes, unpacks;
} kernels[KERNELS] = {{"kvf_copy_few", KVF_KERNEL_FEW_PLANES, false, false},
                      {"kvf_copy_usual", KVF_KERNEL_USUAL_PLANES, false, false},
                      {"kvf_copy_many", KVF_KERNEL_MANY_PLANES, false, false},
                      {"kvf_pack", KVF_KERNEL_MANY_PLANES, true, false},
                      {"kvf_unpack_usual", KVF_KERNEL_USUAL_PLANES, true, true},
                      {"kvf_unpack_many", KVF_KERNEL_MANY_PLANES, true, true}};

typedef struct loaded_module {
    bool open;
    int device;
    bool loaded[KERNELS]; /* a function's handle is the address of its flag */
} loaded_module;

static loaded_module modules[MAX_MODULES];

/* The module of the current context that a module's or function's handle points into. */
static loaded_module *module_at(const void *handle)
{
    size_t index = ((uintptr_t)handle - (uintptr_t)modules) / sizeof modules[0];
    if (index < MAX_MODULES && modules[index].open && modules[index].device == fake_cuda_device()) {
        return &modules[index];
    }
    fake_cuda_misuse(0, "not a module or function of the current context");
    return NULL;
}

static bool is_image(const void *image)
{
    static const char fat_binary[] = "\x50\xed\x55\xba";
    return image != NULL && (strncmp(image, fat_binary, 4) == 0 || strstr(image, ".version"));
}

/* PTX 8.0 came with CUDA 12.0, and 9.0 with 13.0. A fat binary is from the build's nvcc. */
static bool is_too_new(const char *image)
{
    const char *ptx = strstr(image, ".version ");
    long major = ptx != NULL ? 4 + strtol(ptx + strlen(".version "), NULL, 10) : NVCC_MAJOR;
    return major > fake_get(FAKE_VERSION) / 1000;
}

int cuModuleLoadData(void **module, const void *image)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT | CALL_UNSAFE)
    if (!is_image(image)) {
        return fake_cuda_misuse(CUDA_ERROR_INVALID_IMAGE, "neither a fat binary nor PTX");
    }
    if (is_too_new(image)) {
        return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    }
    if (fake_get(FAKE_ARCHITECTURE) < 80) {
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    }
    fake_cuda_stop_and_drain(fake_cuda_device());
    for (size_t i = 0; i < MAX_MODULES; i++) {
        if (!modules[i].open) {
            modules[i] = (loaded_module){.open = true, .device = fake_cuda_device()};
            fake_add(FAKE_MODULES, 1);
            *module = &modules[i];
            return 0;
        }
    }
    return CUDA_ERROR_OUT_OF_MEMORY;
}

int cuModuleUnload(void *module)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT | CALL_UNSAFE | CALL_RELEASES)
    loaded_module *found = module_at(module);
    if (found == NULL) {
        return CUDA_ERROR_INVALID_HANDLE;
    }
    fake_cuda_stop_and_drain(found->device);
    found->open = false;
    fake_add(FAKE_MODULES, -1);
    return fake_cuda_health(found->device);
}

int cuModuleGetFunction(void **function, void *module, const char *name)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT)
    loaded_module *found = module_at(module);
    if (found == NULL) {
        return CUDA_ERROR_INVALID_HANDLE;
    }
    for (size_t i = 0; i < KERNELS; i++) {
        if (strcmp(kernels[i].name, name) == 0) {
            if (!found->loaded[i]) { /* lazy loading */
                fake_cuda_stop_and_drain(found->device);
            }
            found->loaded[i] = true;
            *function = &found->loaded[i];
            return 0;
        }
    }
    return CUDA_ERROR_NOT_FOUND;
}

size_t fake_cuda_parameter_bytes(void *function)
{
    const loaded_module *module = module_at(function);
    if (module == NULL) {
        return 0;
    }
    uint32_t planes = kernels[(const bool *)function - module->loaded].planes;
    return offsetof(kvf_kernel_launch, bases) + planes * sizeof(kvf_kernel_bases);
}

int fake_cuda_launch(const kvf_cu_kernel_node *launch, void *stream)
{
    void **parameters = launch->parameters;
    const loaded_module *module = module_at(launch->function);
    if (module == NULL) {
        return CUDA_ERROR_INVALID_HANDLE;
    }
    if (launch->grid[1] != 1 || launch->grid[2] != 1 || launch->block[1] != 1 ||
        launch->block[2] != 1 || launch->shared_bytes != 0 || parameters == NULL ||
        launch->extra != NULL) {
        return fake_cuda_misuse(CUDA_ERROR_INVALID_VALUE, "not the shape of the copy kernel");
    }
    fake_stream *queue = NULL;
    int error = fake_cuda_queue(stream, &queue);
    if (queue == NULL) {
        return error;
    }
    ptrdiff_t kernel = (const bool *)launch->function - module->loaded;
    const kvf_kernel_packing *packing = &((const kvf_kernel_args *)parameters[0])->packing;
    if (kernels[kernel].codes != (packing->code != 0) ||
        kernels[kernel].unpacks != packing->unpack) {
        return fake_cuda_misuse(CUDA_ERROR_INVALID_VALUE, "the arguments are for another kernel");
    }
    uint32_t planes = kernels[kernel].planes;
    const char *problem =
        fake_kernel_launch(queue, parameters[0], planes, launch->grid[0], launch->block[0]);
    return problem == NULL ? 0 : fake_cuda_misuse(CUDA_ERROR_INVALID_VALUE, problem);
}

int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void *stream, void **parameters, void **extra)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT)
    kvf_cu_kernel_node launch = {.function = function,
                                 .grid = {grid_x, grid_y, grid_z},
                                 .block = {block_x, block_y, block_z},
                                 .shared_bytes = shared_bytes,
                                 .parameters = parameters,
                                 .extra = extra};
    return fake_cuda_launch(&launch, stream);
}
