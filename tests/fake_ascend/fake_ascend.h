/* What the entry points of the fake CANN runtime share. It follows Huawei's documents and published
 * source, and has never been compared with a device. */
#ifndef KVF_FAKE_ASCEND_FAKE_ASCEND_H
#define KVF_FAKE_ASCEND_FAKE_ASCEND_H

#include "fake_ascend/extra_calls.h"
#include "fake_device/device.h"

/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are declarators */
#define FAKE_ACL_PROTOTYPE(name, parameters) FAKE_EXPORT int name parameters;
KVF_ACL_REQUIRED_CALLS(FAKE_ACL_PROTOTYPE)
KVF_ACL_OPTIONAL_CALLS(FAKE_ACL_PROTOTYPE)
KVF_ACL_EXTRA_CALLS(FAKE_ACL_PROTOTYPE)
#undef FAKE_ACL_PROTOTYPE
FAKE_EXPORT const char *aclrtGetSocName(void);

/* The runtime promises no more than this of its allocations, so the fake gives no more. */
#define FAKE_ACL_ALIGNMENT 64

enum {
    CALL_NEEDS_CONTEXT = 1u << 0,
    CALL_UNSAFE = 1u << 1,   /* breaks a graph capture, unless the thread is in relaxed mode */
    CALL_RELEASES = 1u << 2, /* is never failed, and works on a lost device */
};

/* Opens an entry point: takes fake_lock until it returns, and returns early if the call fails. */
#define FAKE_CALL(traits)                                                                          \
    __attribute__((cleanup(fake_acl_leave))) const int refusal = fake_acl_enter(__func__, traits); \
    if (refusal != 0) {                                                                            \
        return refusal;                                                                            \
    }

#define FAKE_TRY(call)                                                                             \
    do {                                                                                           \
        int tried = (call);                                                                        \
        if (tried != 0) {                                                                          \
            return tried;                                                                          \
        }                                                                                          \
    } while (0)

int fake_acl_enter(const char *name, unsigned traits);
void fake_acl_leave(const int *refusal);

/* Counts a violation by the running call, and returns `error`. */
int fake_acl_misuse(int error, const char *problem);

int fake_acl_device(void); /* of the current context, or -1 */
bool fake_acl_in_callback(void);
int fake_acl_check_captures(void);

/* The stream behind a handle, which must be of the current context. */
int fake_acl_stream(void *handle, fake_stream **stream);

#endif
