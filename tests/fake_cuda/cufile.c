/* A fake libcufile.so.0 on top of the fake driver. Besides its calls, the name "cuFileResult" can
 * be failed: a positive error is the number of bytes that a transfer falls short by, and a negative
 * one is its result. */
#include "fake_cuda/fake_cuda.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MAX_HANDLES = 2048,
    MAX_BUFFERS = 256,
    OPAQUE_FD = 1,
    INVALID_FILE_TYPE = 5018,
    CUDA_DRIVER_ERROR = 5011,
    INVALID_VALUE = 5022,
    ALREADY_REGISTERED = 5023,
    HANDLE_NOT_REGISTERED = 5027,
};

typedef struct cufile_error {
    int error, cuda_error;
} cufile_error;

typedef struct cufile_descriptor {
    int type;
    union {
        int fd;
        void *other;
    } handle;
    const void *operations;
} cufile_descriptor;

typedef struct registered_file {
    bool open;
    int caller_fd;
    int buffered_fd; /* cuFile takes any alignment, also with O_DIRECT */
    ino_t inode;
} registered_file;

typedef struct transfer {
    registered_file *file;
    uint64_t base;
    /* As in cuFile, these are used when the stream gets there. */
    const size_t *bytes;
    const off_t *file_offset, *buffer_offset;
    ssize_t *result;
    bool writes;
} transfer;

FAKE_EXPORT cufile_error cuFileDriverOpen(void);
FAKE_EXPORT cufile_error cuFileDriverClose_v2(void);
FAKE_EXPORT cufile_error cuFileHandleRegister(void **handle, cufile_descriptor *descriptor);
FAKE_EXPORT void cuFileHandleDeregister(void *handle);
FAKE_EXPORT cufile_error cuFileBufRegister(const void *base, size_t bytes, int flags);
FAKE_EXPORT cufile_error cuFileBufDeregister(const void *base);
FAKE_EXPORT cufile_error cuFileReadAsync(void *handle, void *base, size_t *bytes,
                                         off_t *file_offset, off_t *buffer_offset, ssize_t *result,
                                         void *stream);
FAKE_EXPORT cufile_error cuFileWriteAsync(void *handle, void *base, size_t *bytes,
                                          off_t *file_offset, off_t *buffer_offset, ssize_t *result,
                                          void *stream);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static registered_file handles[MAX_HANDLES];
static const void *buffers[MAX_BUFFERS];

cufile_error cuFileDriverOpen(void)
{
    return (cufile_error){kvf_fake_count_call(__func__), 0};
}

cufile_error cuFileDriverClose_v2(void)
{
    return (cufile_error){0, 0};
}

static int open_handle(void **handle, int fd)
{
    struct stat status;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode)) {
        return INVALID_FILE_TYPE;
    }
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    for (registered_file *file = handles; file < handles + MAX_HANDLES; file++) {
        if (!file->open) {
            int buffered = open(path, (fcntl(fd, F_GETFL) & O_ACCMODE) | O_CLOEXEC);
            *file = (registered_file){true, fd, buffered, status.st_ino};
            kvf_fake_add("cufile_handles", 1);
            *handle = file;
            return 0;
        }
    }
    return HANDLE_NOT_REGISTERED;
}

cufile_error cuFileHandleRegister(void **handle, cufile_descriptor *descriptor)
{
    int error = kvf_fake_count_call(__func__);
    error = error != 0 ? error : (int)kvf_fake_get("cufile_refusal");
    if (error == 0) {
        pthread_mutex_lock(&lock);
        error = descriptor->type == OPAQUE_FD ? open_handle(handle, descriptor->handle.fd)
                                              : INVALID_VALUE;
        pthread_mutex_unlock(&lock);
    }
    return (cufile_error){error, 0};
}

void cuFileHandleDeregister(void *handle)
{
    registered_file *file = handle;
    pthread_mutex_lock(&lock);
    if (file->open) {
        file->open = false;
        close(file->buffered_fd);
        kvf_fake_add("cufile_handles", -1);
    } else {
        kvf_fake_violation("cuFileHandleDeregister: the handle is not registered");
    }
    pthread_mutex_unlock(&lock);
}

static const void **find_buffer(const void *base)
{
    for (size_t i = 0; i < MAX_BUFFERS; i++) {
        if (buffers[i] == base) {
            return &buffers[i];
        }
    }
    return NULL;
}

static bool replace_buffer(const void *old, const void *with)
{
    pthread_mutex_lock(&lock);
    const void **slot = with != NULL && find_buffer(with) != NULL ? NULL : find_buffer(old);
    if (slot != NULL) {
        *slot = with;
        kvf_fake_add("cufile_buffers", with != NULL ? 1 : -1);
    }
    pthread_mutex_unlock(&lock);
    return slot != NULL;
}

cufile_error cuFileBufRegister(const void *base, size_t bytes, int flags)
{
    int error = kvf_fake_count_call(__func__);
    if (error == 0 && (flags != 0 || kvf_fake_reach(-1, (uintptr_t)base, bytes) == NULL)) {
        kvf_fake_violation("cuFileBufRegister: not device memory, or unknown flags");
        error = INVALID_VALUE;
    }
    if (error == 0 && !replace_buffer(NULL, base)) {
        error = ALREADY_REGISTERED;
    }
    return (cufile_error){error, 0};
}

cufile_error cuFileBufDeregister(const void *base)
{
    if (!replace_buffer(base, NULL)) {
        kvf_fake_violation("cuFileBufDeregister: the buffer is not registered");
        return (cufile_error){INVALID_VALUE, 0};
    }
    return (cufile_error){0, 0};
}

static void run_transfer(int device, void *payload)
{
    const transfer *job = payload;
    pthread_mutex_lock(&lock);
    registered_file file = *job->file;
    pthread_mutex_unlock(&lock);
    struct stat status;
    size_t bytes = *job->bytes;
    void *memory = kvf_fake_reach(device, job->base + (uint64_t)*job->buffer_offset, bytes);
    if (memory == NULL || !file.open || fstat(file.caller_fd, &status) != 0 ||
        status.st_ino != file.inode) {
        kvf_fake_violation("cuFile: the buffer, handle or descriptor of a transfer is gone");
        *job->result = -INVALID_VALUE;
        return;
    }
    int injected = kvf_fake_count_call("cuFileResult");
    if (injected < 0) {
        *job->result = injected;
        return;
    }
    bytes -= (size_t)injected < bytes ? (size_t)injected : bytes;
    *job->result = job->writes ? pwrite(file.buffered_fd, memory, bytes, *job->file_offset)
                               : pread(file.buffered_fd, memory, bytes, *job->file_offset);
}

static cufile_error enqueue(const char *call, transfer job, void *stream)
{
    int error = kvf_fake_count_call(call);
    if (error != 0) {
        return (cufile_error){error, 0};
    }
    error = kvf_fake_cuda_enqueue(stream, run_transfer, &job, sizeof job);
    return (cufile_error){error != 0 ? CUDA_DRIVER_ERROR : 0, error};
}

cufile_error cuFileReadAsync(void *handle, void *base, size_t *bytes, off_t *file_offset,
                             off_t *buffer_offset, ssize_t *result, void *stream)
{
    transfer job = {handle, (uintptr_t)base, bytes, file_offset, buffer_offset, result, false};
    return enqueue(__func__, job, stream);
}

cufile_error cuFileWriteAsync(void *handle, void *base, size_t *bytes, off_t *file_offset,
                              off_t *buffer_offset, ssize_t *result, void *stream)
{
    transfer job = {handle, (uintptr_t)base, bytes, file_offset, buffer_offset, result, true};
    return enqueue(__func__, job, stream);
}
