/* What tests call on the fake CANN runtime, and the library does not. */
#ifndef KVF_FAKE_ASCEND_EXTRA_CALLS_H
#define KVF_FAKE_ASCEND_EXTRA_CALLS_H

#include "accel/ascend/runtime.h"

enum {
    ACL_INVALID_PARAM = 100000,
    ACL_UNINITIALIZED = 100001,
    ACL_PARAM_INVALID = 107000,
    ACL_INVALID_DEVICE = 107001,
    ACL_ADDRESS_UNALIGNED = 107008,
    ACL_THREAD_NOT_SUBSCRIBED = 107011,
    ACL_STREAM_NOT_SUBSCRIBED = 107015,
    ACL_REPORT_TIMEOUT = 107012,
    ACL_NO_EVENT_RESOURCE = 207007,
    ACL_NO_STREAM_RESOURCE = 207008,
    ACL_INTERNAL_ERROR = 507000,
    ACL_NOT_REGISTERED = 507911,

    ACL_BATCH_LIMIT = 4096,
};

/* With the setting VERSION at or under this, copies must be aligned as CANN 8.0 asks. */
#define ACL_VERSION_8_0 8000

/* kvf_fake_hold_stream stands for a long kernel: the stream waits until the word reaches `value`.
 */
#define KVF_ACL_EXTRA_CALLS(X)                                                                     \
    X(aclrtSynchronizeDevice, (void))                                                              \
    X(aclrtMemsetAsync, (void *dst, size_t room, int32_t byte, size_t bytes, void *stream))        \
    X(aclmdlRICaptureBegin, (void *stream, int mode))                                              \
    X(aclmdlRICaptureEnd, (void *stream, void **graph))                                            \
    X(kvf_fake_hold_stream, (void *stream, uint32_t *word, uint32_t value))

#endif
