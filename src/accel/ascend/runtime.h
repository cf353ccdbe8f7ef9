/* The part of the CANN runtime's ABI that kvferry uses, declared here so that it builds with no
 * toolkit, and its loader. */
#ifndef KVF_ACCEL_ASCEND_RUNTIME_H
#define KVF_ACCEL_ASCEND_RUNTIME_H

#include "core/error.h"
#include "core/util.h"

enum {
    KVF_ACL_SUCCESS = 0,
    KVF_ACL_REPEAT_INITIALIZE = 100002,
    KVF_ACL_CONTEXT_NULL = 107002,
    KVF_ACL_STREAM_CONTEXT = 107003,
    KVF_ACL_TASK_ABORT = 107022,
    KVF_ACL_BAD_ALLOC = 200000,
    KVF_ACL_API_NOT_SUPPORT = 200001,
    KVF_ACL_FEATURE_UNSUPPORTED = 200006,
    KVF_ACL_FEATURE_NOT_SUPPORT = 207000,
    KVF_ACL_MEMORY_ALLOCATION = 207001,
    KVF_ACL_DEVICE_OUT_OF_MEMORY = 207018,
    KVF_ACL_LOST_HEARTBEAT = 507010,
    KVF_ACL_DEVICE_MEMORY_ERROR = 507053,
    KVF_ACL_MULTI_BIT_ECC_ERROR = 507054,
    KVF_ACL_ALREADY_REGISTERED = 507910,

    KVF_ACL_HOST_TO_DEVICE = 1,
    KVF_ACL_DEVICE_TO_HOST = 2,
    KVF_ACL_DEVICE_TO_DEVICE = 3,

    KVF_ACL_LOCATION_HOST = 0,
    KVF_ACL_LOCATION_DEVICE = 1,
    KVF_ACL_LOCATION_UNREGISTERED = 2,

    KVF_ACL_MALLOC_HUGE_FIRST = 0,
    KVF_ACL_REGISTER_MAPPED = 0,
    KVF_ACL_REGISTER_V2_PINNED = 0x10000000,
    KVF_ACL_EVENT_SYNC = 1,
    KVF_ACL_CALLBACK_BLOCK = 1,
    KVF_ACL_CAPTURE_MODE_RELAXED = 2,

    KVF_ACL_COPY_ALIGNMENT = 64, /* what CANN 8.0 asks of both addresses */
    KVF_ACL_PAGE_BYTES = 4096,
};

typedef struct kvf_acl_location {
    uint32_t id;
    int type;
} kvf_acl_location;

typedef struct kvf_acl_batch_attributes {
    kvf_acl_location dst, src;
    uint8_t reserved[16];
} kvf_acl_batch_attributes;

typedef struct kvf_acl_pointer_attributes {
    kvf_acl_location location;
    uint32_t page_bytes;
    uint32_t reserved[4];
} kvf_acl_pointer_attributes;

_Static_assert(sizeof(kvf_acl_batch_attributes) == 32, "aclrtMemcpyBatchAttr");
_Static_assert(sizeof(kvf_acl_pointer_attributes) == 28, "aclrtPtrAttributes");
_Static_assert(sizeof(void *) == sizeof(uint64_t), "lists of addresses pass as lists of pointers");

/* X(name, parameters). Each returns an aclError. */
#define KVF_ACL_REQUIRED_CALLS(X)                                                                  \
    X(aclInit, (const char *configuration))                                                        \
    X(aclrtGetDeviceCount, (uint32_t * count))                                                     \
    X(aclrtSetDevice, (int32_t device))                                                            \
    X(aclrtGetDevice, (int32_t * device))                                                          \
    X(aclrtResetDevice, (int32_t device))                                                          \
    X(aclrtGetCurrentContext, (void **context))                                                    \
    X(aclrtSetCurrentContext, (void *context))                                                     \
    X(aclrtMalloc, (void **address, size_t bytes, int policy))                                     \
    X(aclrtFree, (void *address))                                                                  \
    X(aclrtMallocHost, (void **address, size_t bytes))                                             \
    X(aclrtFreeHost, (void *address))                                                              \
    X(aclrtPointerGetAttributes, (const void *address, kvf_acl_pointer_attributes *attributes))    \
    X(aclrtCreateStream, (void **stream))                                                          \
    X(aclrtDestroyStream, (void *stream))                                                          \
    X(aclrtSynchronizeStream, (void *stream))                                                      \
    X(aclrtStreamQuery, (void *stream, int *busy))                                                 \
    X(aclrtCreateEventExWithFlag, (void **event, uint32_t flags))                                  \
    X(aclrtDestroyEvent, (void *event))                                                            \
    X(aclrtRecordEvent, (void *event, void *stream))                                               \
    X(aclrtStreamWaitEvent, (void *stream, void *event))                                           \
    X(aclrtMemcpyAsync,                                                                            \
      (void *dst, size_t room, const void *src, size_t bytes, int kind, void *stream))             \
    X(aclrtLaunchCallback, (void (*call)(void *), void *argument, int blocking, void *stream))     \
    X(aclrtSubscribeReport, (uint64_t thread, void *stream))                                       \
    X(aclrtUnSubscribeReport, (uint64_t thread, void *stream))                                     \
    X(aclrtProcessReport, (int32_t timeout_ms))

#define KVF_ACL_OPTIONAL_CALLS(X)                                                                  \
    X(aclrtMemcpyBatchAsync,                                                                       \
      (void **dsts, size_t *rooms, void **srcs, size_t *sizes, size_t count,                       \
       kvf_acl_batch_attributes *attributes, size_t *attribute_starts, size_t attribute_count,     \
       size_t *failed, void *stream))                                                              \
    X(aclrtHostRegister, (void *address, uint64_t bytes, int type, void **mapped))                 \
    X(aclrtHostRegisterV2, (void *address, uint64_t bytes, uint32_t flags))                        \
    X(aclrtHostUnregister, (void *address))                                                        \
    X(aclrtMemGetAddressRange, (void *address, void **start, size_t *bytes))                       \
    X(aclmdlRICaptureGetInfo, (void *stream, int *status, void **graph))                           \
    X(aclmdlRICaptureThreadExchangeMode, (int *mode))

typedef struct kvf_acl {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are declarators */
#define KVF_ACL_MEMBER(name, parameters) int(*name) parameters;
    KVF_ACL_REQUIRED_CALLS(KVF_ACL_MEMBER)
    KVF_ACL_OPTIONAL_CALLS(KVF_ACL_MEMBER)
#undef KVF_ACL_MEMBER
    const char *(*aclrtGetSocName)(void); /* optional */
} kvf_acl;

/* Opens the runtime for good and initialises it. It is never finalised, because that would end it
 * for every user in the process. */
kvf_status kvf_acl_load(kvf_acl *acl);

kvf_status kvf_acl_check(const char *call, int error);
#define KVF_ACL_CALL(acl, name, ...) kvf_acl_check(#name, (acl)->name(__VA_ARGS__))

bool kvf_acl_is_unsupported(int error);

/* Runs a call that would break another thread's graph capture unless this one is in relaxed mode.
 */
int kvf_acl_exchange_capture_mode(const kvf_acl *acl, int mode);
#define KVF_ACL_RELAXED(acl, statement)                                                            \
    do {                                                                                           \
        int previous_mode = kvf_acl_exchange_capture_mode(acl, KVF_ACL_CAPTURE_MODE_RELAXED);      \
        statement;                                                                                 \
        kvf_acl_exchange_capture_mode(acl, previous_mode);                                         \
    } while (0)

#endif
