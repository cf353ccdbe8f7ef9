/* Vectored I/O that stops short. */
#ifndef KVF_STORE_PARTS_H
#define KVF_STORE_PARTS_H

#include <sys/uio.h>

/* Drops the first `bytes` of the list. */
static inline void kvf_parts_advance(struct iovec **parts, size_t *count, size_t bytes)
{
    for (; *count > 0 && bytes >= (*parts)->iov_len; ++*parts, --*count) {
        bytes -= (*parts)->iov_len;
    }
    if (*count > 0) {
        **parts = (struct iovec){(char *)(*parts)->iov_base + bytes, (*parts)->iov_len - bytes};
    }
}

#endif
