#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* A larger size is an uninitialised field, not a later version. */
#define MAX_DESCRIPTOR_BYTES 4096

static _Thread_local char last_error[KVF_MESSAGE_BYTES];

const char *kvf_last_error(void)
{
    return last_error;
}

void kvf_set_error(const char *format, ...)
{
    char message[KVF_MESSAGE_BYTES]; /* an argument may be the last error itself */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, strlen(message) + 1);
}

const char *kvf_os_error_text(int os_error)
{
    static _Thread_local char text[96];
    return strerror_r(os_error, text, sizeof text);
}

static kvf_status read_size(const void *theirs, size_t our_size, const char *name, size_t *size)
{
    if (theirs == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "%s is NULL", name);
    }
    memcpy(size, theirs, sizeof *size);
    if (*size < our_size || *size > MAX_DESCRIPTOR_BYTES) {
        return kvf_fail(KVF_ERROR_INVALID, "%s.size is %zu; set it to sizeof, which is %zu", name,
                        *size, our_size);
    }
    return KVF_OK;
}

kvf_status kvf_read_descriptor(void *ours, size_t our_size, const void *theirs, const char *name)
{
    size_t size = 0;
    KVF_TRY(read_size(theirs, our_size, name, &size));
    for (size_t i = our_size; i < size; i++) {
        if (((const char *)theirs)[i] != 0) {
            return kvf_fail(KVF_ERROR_INVALID,
                            "%s sets a field at byte %zu, which kvferry %s does not know", name, i,
                            KVF_VERSION);
        }
    }
    memcpy(ours, theirs, our_size);
    return KVF_OK;
}

kvf_status kvf_write_descriptor(void *theirs, const void *ours, size_t our_size, const char *name)
{
    size_t size = 0;
    KVF_TRY(read_size(theirs, our_size, name, &size));
    memcpy(theirs, ours, our_size);
    memcpy(theirs, &size, sizeof size);
    memset((char *)theirs + our_size, 0, size - our_size);
    return KVF_OK;
}
