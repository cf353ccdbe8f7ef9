/* The thread's last error, and descriptors that grow between versions. */
#ifndef KVF_CORE_ERROR_H
#define KVF_CORE_ERROR_H

#include "kvferry.h"

#define KVF_MESSAGE_BYTES 384

void kvf_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* A macro, so that the analyser sees which status comes back. */
#define kvf_fail(status, ...) (kvf_set_error(__VA_ARGS__), (status))
#define kvf_out_of_memory(what) kvf_fail(KVF_ERROR_NO_MEMORY, "out of memory for %s", what)

#define KVF_TRY(call)                                                                              \
    do {                                                                                           \
        kvf_status tried = (call);                                                                 \
        if (tried != KVF_OK) {                                                                     \
            return tried;                                                                          \
        }                                                                                          \
    } while (0)

/* A thread-safe strerror. */
const char *kvf_os_error_text(int os_error);

/* Copies the caller's descriptor. A larger one is accepted when its unknown fields are zero. */
kvf_status kvf_read_descriptor(void *ours, size_t our_size, const void *theirs, const char *name);

/* Fills the caller's struct and keeps its size field. Fields that we do not know become zero. */
kvf_status kvf_write_descriptor(void *theirs, const void *ours, size_t our_size, const char *name);

#endif
