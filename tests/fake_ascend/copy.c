/* Single and batched copies. */
#include "fake_ascend/fake_ascend.h"

#include <stdatomic.h>
#include <string.h>

static int resolve(const void *address, size_t bytes, bool wants_host, char **found, bool *pageable)
{
    bool on_host = false;
    bool plain = false;
    fake_region region;
    *found = fake_memory_resolve((uintptr_t)address, bytes, &on_host, &plain);
    *pageable |= plain;
    if (*found == NULL) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "a copy leaves its allocation or registration");
    }
    if (on_host != wants_host) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "an address is not where the kind says");
    }
    if (!on_host && fake_memory_find((uintptr_t)address, 1, &region) &&
        region.device != fake_acl_device()) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "memory of another device");
    }
    bool must_align = fake_get(FAKE_VERSION) <= ACL_VERSION_8_0;
    return must_align && (uintptr_t)address % KVF_ACL_COPY_ALIGNMENT != 0 ? ACL_ADDRESS_UNALIGNED
                                                                          : 0;
}

/* An aligned word is one write on the link, which arrives after the earlier ones. */
static void copy_word(int device, void *payload)
{
    (void)device;
    const fake_copy *piece = payload;
    uint32_t word = 0;
    memcpy(&word, piece->src, sizeof word);
    atomic_store_explicit((_Atomic uint32_t *)piece->dst, word, memory_order_release);
}

static int enqueue(void *dst, size_t room, const void *src, size_t bytes, int kind,
                   fake_stream *stream)
{
    if (bytes == 0 || bytes > room) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "no bytes, or more than the destination's room");
    }
    if (kind < KVF_ACL_HOST_TO_DEVICE || kind > KVF_ACL_DEVICE_TO_DEVICE) {
        return fake_acl_misuse(KVF_ACL_FEATURE_NOT_SUPPORT, "a kind that PCIe cards refuse");
    }
    char *to = NULL;
    char *from = NULL;
    bool pageable = false;
    FAKE_TRY(resolve(dst, bytes, kind == KVF_ACL_DEVICE_TO_HOST, &to, &pageable));
    FAKE_TRY(resolve(src, bytes, kind == KVF_ACL_HOST_TO_DEVICE, &from, &pageable));
    fake_copy piece = {to, from, bytes};
    if (bytes == sizeof(uint32_t) && (uintptr_t)to % bytes == 0) {
        fake_stream_run(stream, copy_word, &piece, sizeof piece);
    } else {
        fake_stream_copy(stream, &piece, 1);
    }
    if (pageable) {
        fake_add(FAKE_PAGEABLE_COPIES, 1);
        fake_add(FAKE_SYNCHRONISATIONS, 1);
        fake_mark_wait(fake_stream_mark(stream));
    }
    return 0;
}

int aclrtMemcpyAsync(void *dst, size_t room, const void *src, size_t bytes, int kind, void *stream)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT);
    fake_stream *queue = NULL;
    FAKE_TRY(fake_acl_stream(stream, &queue));
    return enqueue(dst, room, src, bytes, kind, queue);
}

int aclrtMemsetAsync(void *dst, size_t room, int32_t byte, size_t bytes, void *stream)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT);
    char *to = NULL;
    fake_stream *queue = NULL;
    FAKE_TRY(fake_acl_stream(stream, &queue));
    FAKE_TRY(resolve(dst, kvf_max(room, bytes), false, &to, &(bool){false}));
    fake_stream_fill(queue, to, byte, bytes);
    return 0;
}

#ifndef FAKE_ASCEND_OLD
static int kind_of(const kvf_acl_batch_attributes *attributes, int *kind)
{
    static const uint8_t zeros[sizeof attributes->reserved];
    bool to_device = attributes->dst.type == KVF_ACL_LOCATION_DEVICE;
    const kvf_acl_location *device = to_device ? &attributes->dst : &attributes->src;
    const kvf_acl_location *host = to_device ? &attributes->src : &attributes->dst;
    if (device->type != KVF_ACL_LOCATION_DEVICE || host->type != KVF_ACL_LOCATION_HOST) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "a batch goes between the host and a device");
    }
    if ((int)device->id != fake_acl_device() ||
        memcmp(attributes->reserved, zeros, sizeof zeros) != 0) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "a wrong device id, or reserved bytes in use");
    }
    *kind = to_device ? KVF_ACL_HOST_TO_DEVICE : KVF_ACL_DEVICE_TO_HOST;
    return 0;
}

static int check_attributes(const kvf_acl_batch_attributes *attributes, const size_t *starts,
                            size_t attribute_count, size_t count, int *kind)
{
    if (attribute_count == 0 || starts[0] != 0 || starts[attribute_count - 1] >= count) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "the attributes do not cover the entries");
    }
    FAKE_TRY(kind_of(&attributes[0], kind));
    for (size_t i = 1; i < attribute_count; i++) {
        int next = 0;
        FAKE_TRY(kind_of(&attributes[i], &next));
        if (next != *kind || starts[i] <= starts[i - 1]) {
            return fake_acl_misuse(ACL_PARAM_INVALID, "two directions, or starts that do not rise");
        }
    }
    return 0;
}

/* A loop, as in the runtime: a failure leaves the earlier entries in flight. Tests fail an entry
 * under the name "batch entry". Entries are unordered, so the loop runs backwards. */
int aclrtMemcpyBatchAsync(void **dsts, size_t *rooms, void **srcs, size_t *sizes, size_t count,
                          kvf_acl_batch_attributes *attributes, size_t *attribute_starts,
                          size_t attribute_count, size_t *failed, void *stream)
{
    FAKE_CALL(CALL_NEEDS_CONTEXT);
    if (count == 0 || count > ACL_BATCH_LIMIT || failed == NULL) {
        return fake_acl_misuse(ACL_PARAM_INVALID, "no entries, too many, or no failure index");
    }
    int kind = 0;
    fake_stream *queue = NULL;
    FAKE_TRY(check_attributes(attributes, attribute_starts, attribute_count, count, &kind));
    FAKE_TRY(fake_acl_stream(stream, &queue));
    fake_raise(FAKE_LARGEST_BATCH, (int64_t)count);
    for (size_t i = count; i-- > 0;) {
        *failed = i;
        FAKE_TRY(kvf_fake_count_call("batch entry"));
        FAKE_TRY(enqueue(dsts[i], rooms[i], srcs[i], sizes[i], kind, queue));
    }
    *failed = SIZE_MAX;
    return 0;
}
#endif
