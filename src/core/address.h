/* The one address formula, shared by host code and kernels. */
#ifndef KVF_CORE_ADDRESS_H
#define KVF_CORE_ADDRESS_H

#include <stdint.h>

#ifdef __CUDACC__
#define KVF_SHARED static __device__ __forceinline__
#else
#define KVF_SHARED static inline
#endif

/* A plane without its base, in canonical form: fields that have no effect are zero. */
typedef struct kvf_shape {
    uint64_t page_items; /* 0: no pages */
    uint64_t page_stride;
    uint64_t item_stride;
    uint64_t segment_bytes; /* 0: an item is contiguous */
    uint64_t segment_stride;
} kvf_shape;

KVF_SHARED uint64_t kvf_item_offset(const kvf_shape *shape, uint64_t item)
{
    if (shape->page_items == 0) {
        return item * shape->item_stride;
    }
    uint64_t page = item / shape->page_items;
    return page * shape->page_stride + (item - page * shape->page_items) * shape->item_stride;
}

KVF_SHARED uint64_t kvf_byte_offset(const kvf_shape *shape, uint64_t byte)
{
    if (shape->segment_bytes == 0) {
        return byte;
    }
    uint64_t segment = byte / shape->segment_bytes;
    return segment * shape->segment_stride + (byte - segment * shape->segment_bytes);
}

#endif
