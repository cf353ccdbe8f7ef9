#include "core/descriptor.h"

#include <string.h>

#include "core/error.h"
#include "core/util.h"

/* A larger size is an uninitialised field, not a later version. */
#define MAX_DESCRIPTOR_BYTES 8192

/* A later field would lie in the padding, where an older program leaves anything. */
#define ENDS_WITHOUT_PADDING(type, last)                                                           \
    _Static_assert(KVF_END_OF(type, last) % _Alignof(type) == 0, #type " ends in padding");
KVF_DESCRIPTORS(ENDS_WITHOUT_PADDING)

static kvf_status read_size(const void *theirs, size_t first_size, const char *name, size_t *size)
{
    if (theirs == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "%s is NULL", name);
    }
    memcpy(size, theirs, sizeof *size);
    if (*size < first_size || *size > MAX_DESCRIPTOR_BYTES) {
        return kvf_fail(KVF_ERROR_INVALID, "%s.size is %zu; set it to sizeof, which is %zu or more",
                        name, *size, first_size);
    }
    return KVF_OK;
}

static void copy_and_pad(void *dst, size_t dst_size, const void *src, size_t src_size)
{
    memcpy(dst, src, kvf_min(dst_size, src_size));
    if (dst_size > src_size) {
        memset((char *)dst + src_size, 0, dst_size - src_size);
    }
}

kvf_status kvf_read_sized(void *ours, size_t our_size, size_t first_size, const void *theirs,
                          const char *name)
{
    size_t size = 0;
    KVF_TRY(read_size(theirs, first_size, name, &size));
    for (size_t i = our_size; i < size; i++) {
        if (((const char *)theirs)[i] != 0) {
            return kvf_fail(KVF_ERROR_INVALID,
                            "%s sets a field at byte %zu, which kvferry %s does not know", name, i,
                            KVF_VERSION);
        }
    }
    copy_and_pad(ours, our_size, theirs, size);
    memcpy(ours, &our_size, sizeof our_size);
    return KVF_OK;
}

kvf_status kvf_write_sized(void *theirs, const void *ours, size_t our_size, size_t first_size,
                           const char *name)
{
    size_t size = 0;
    KVF_TRY(read_size(theirs, first_size, name, &size));
    copy_and_pad(theirs, size, ours, our_size);
    memcpy(theirs, &size, sizeof size);
    return KVF_OK;
}
