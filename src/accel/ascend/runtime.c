#include "accel/ascend/runtime.h"

#include "host/library.h"

/* Returns the name of a required call that the library lacks, or NULL. */
static const char *find_calls(kvf_acl *acl, void *library)
{
    static const struct {
        const char *name;
        size_t member;
        bool required;
    } calls[] = {
#define REQUIRED_ROW(name, parameters) {#name, offsetof(kvf_acl, name), true},
#define OPTIONAL_ROW(name, parameters) {#name, offsetof(kvf_acl, name), false},
        KVF_ACL_REQUIRED_CALLS(REQUIRED_ROW) KVF_ACL_OPTIONAL_CALLS(OPTIONAL_ROW)
            OPTIONAL_ROW(aclrtGetSocName, (void))};
    for (size_t i = 0; i < KVF_LENGTH(calls); i++) {
        if (!kvf_library_find(library, calls[i].name, (char *)acl + calls[i].member) &&
            calls[i].required) {
            return calls[i].name;
        }
    }
    return NULL;
}

/* CANN's libraries have no version in their names. The second is the older home of the calls. */
static kvf_status open_library(kvf_acl *acl)
{
    static const char *const names[] = {"libacl_rt.so", "libascendcl.so"};
    const char *missing = NULL;
    for (size_t i = 0; i < KVF_LENGTH(names); i++) {
        void *library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
        if (library != NULL) {
            missing = find_calls(acl, library);
            if (missing == NULL) {
                return KVF_OK;
            }
        }
    }
    return missing != NULL ? kvf_fail(KVF_ERROR_UNAVAILABLE, "the CANN runtime lacks %s", missing)
                           : kvf_fail(KVF_ERROR_UNAVAILABLE, "no CANN runtime (%s)", dlerror());
}

kvf_status kvf_acl_load(kvf_acl *acl)
{
    KVF_TRY(open_library(acl));
    int error = acl->aclInit(NULL);
    if (error != KVF_ACL_SUCCESS && error != KVF_ACL_REPEAT_INITIALIZE) {
        return kvf_fail(KVF_ERROR_UNAVAILABLE, "the CANN runtime does not start: error %d", error);
    }
    return KVF_OK;
}

static kvf_status status_of(int error)
{
    switch (error) {
    case KVF_ACL_TASK_ABORT:
    case KVF_ACL_LOST_HEARTBEAT:
    case KVF_ACL_DEVICE_MEMORY_ERROR:
    case KVF_ACL_MULTI_BIT_ECC_ERROR:
        return KVF_ERROR_DEVICE_LOST;
    case KVF_ACL_BAD_ALLOC:
    case KVF_ACL_MEMORY_ALLOCATION:
    case KVF_ACL_DEVICE_OUT_OF_MEMORY:
        return KVF_ERROR_NO_MEMORY;
    default:
        return KVF_ERROR_DRIVER;
    }
}

kvf_status kvf_acl_check(const char *call, int error)
{
    if (error == KVF_ACL_SUCCESS) {
        return KVF_OK;
    }
    if (error == KVF_ACL_STREAM_CONTEXT) {
        return kvf_fail(KVF_ERROR_INVALID,
                        "%s failed: the stream is not of the default context of the copy's device",
                        call);
    }
    return kvf_fail(status_of(error), "%s failed: CANN error %d", call, error);
}

bool kvf_acl_is_unsupported(int error)
{
    return error == KVF_ACL_FEATURE_NOT_SUPPORT || error == KVF_ACL_FEATURE_UNSUPPORTED ||
           error == KVF_ACL_API_NOT_SUPPORT;
}

int kvf_acl_exchange_capture_mode(const kvf_acl *acl, int mode)
{
    if (acl->aclmdlRICaptureThreadExchangeMode != NULL) {
        acl->aclmdlRICaptureThreadExchangeMode(&mode);
    }
    return mode;
}
