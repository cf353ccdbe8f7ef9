/* Start-up, devices and their default contexts, and the checks that open every call. */
#include "fake_ascend/fake_ascend.h"

typedef struct default_context {
    int holders;
} default_context;

static default_context contexts[FAKE_MAX_DEVICES];
static bool initialised;

static _Thread_local default_context *current;
static _Thread_local const char *running_call;

int fake_acl_device(void)
{
    return current == NULL || current->holders == 0 ? -1 : (int)(current - contexts);
}

int fake_acl_misuse(int error, const char *problem)
{
    kvf_fake_violation("%s: %s", running_call, problem);
    return error;
}

int fake_acl_enter(const char *name, unsigned traits)
{
    running_call = name;
    pthread_mutex_lock(&fake_lock);
    if (!initialised) {
        return fake_acl_misuse(ACL_UNINITIALIZED, "no aclInit");
    }
    if (fake_acl_in_callback()) {
        return fake_acl_misuse(ACL_INTERNAL_ERROR, "called from a callback");
    }
    bool needs_context = (traits & CALL_NEEDS_CONTEXT) != 0;
    if (needs_context && fake_acl_device() < 0) {
        return fake_acl_misuse(KVF_ACL_CONTEXT_NULL, "no context is current");
    }
    FAKE_TRY(traits & CALL_UNSAFE ? fake_acl_check_captures() : 0);
    if (traits & CALL_RELEASES) {
        return 0;
    }
    return needs_context && fake_is_lost(fake_acl_device()) ? KVF_ACL_LOST_HEARTBEAT
                                                            : kvf_fake_count_call(name);
}

void fake_acl_leave(const int *refusal)
{
    (void)refusal;
    pthread_mutex_unlock(&fake_lock);
}

int aclInit(const char *configuration)
{
    (void)configuration;
    FAKE_TRY(kvf_fake_count_call(__func__));
    pthread_mutex_lock(&fake_lock);
    bool repeated = initialised;
    initialised = true;
    pthread_mutex_unlock(&fake_lock);
    return repeated ? KVF_ACL_REPEAT_INITIALIZE : 0;
}

int aclrtGetDeviceCount(uint32_t *count)
{
    FAKE_CALL(0);
    *count = (uint32_t)fake_get(FAKE_DEVICES);
    return 0;
}

static int check_device(int32_t device)
{
    bool exists = device >= 0 && device < fake_get(FAKE_DEVICES) && device < FAKE_MAX_DEVICES;
    return exists ? 0 : fake_acl_misuse(ACL_INVALID_DEVICE, "no such device");
}

int aclrtSetDevice(int32_t device)
{
    FAKE_CALL(CALL_UNSAFE);
    FAKE_TRY(check_device(device));
    current = &contexts[device];
    current->holders++;
    fake_note_device(device);
    fake_add(FAKE_RETAINS, 1);
    return 0;
}

int aclrtResetDevice(int32_t device)
{
    FAKE_CALL(CALL_RELEASES | CALL_UNSAFE);
    FAKE_TRY(check_device(device));
    if (contexts[device].holders == 0) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "more resets than aclrtSetDevice calls");
    }
    contexts[device].holders--;
    current = NULL;
    fake_add(FAKE_RETAINS, -1);
    return 0;
}

int aclrtGetDevice(int32_t *device)
{
    FAKE_CALL(CALL_RELEASES);
    if (fake_acl_device() < 0) {
        return KVF_ACL_CONTEXT_NULL;
    }
    *device = fake_acl_device();
    return 0;
}

int aclrtGetCurrentContext(void **context)
{
    FAKE_CALL(CALL_RELEASES);
    if (fake_acl_device() < 0) {
        return KVF_ACL_CONTEXT_NULL;
    }
    *context = current;
    return 0;
}

int aclrtSetCurrentContext(void *context)
{
    FAKE_CALL(0);
    if ((uintptr_t)context - (uintptr_t)contexts >= sizeof contexts) {
        return fake_acl_misuse(ACL_INVALID_PARAM, "not a context");
    }
    if (((default_context *)context)->holders == 0) {
        return KVF_ACL_CONTEXT_NULL;
    }
    current = context;
    return 0;
}

#ifndef FAKE_ASCEND_OLD
const char *aclrtGetSocName(void)
{
    return "Fake Ascend";
}
#endif
