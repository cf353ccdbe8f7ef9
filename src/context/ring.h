/* Staging rings. A ring serves one stream while that stream has copies in it, so that one stream's
 * stall does not hold up another. Its copies run one after the other, each with the whole ring. */
#ifndef KVF_CONTEXT_RING_H
#define KVF_CONTEXT_RING_H

#include "context/pin.h"

#define KVF_MAX_RINGS 7
#define KVF_MAX_SLOTS 8
#define KVF_RING_STREAMS 2

typedef struct kvf_staging_ring {
    pthread_mutex_t enqueuing; /* held while a copy is put on its stream */
    _Atomic uint32_t users;
    void *owner; /* the stream of the latest copy */
    bool ready;

    uint64_t ring;
    kvf_pinned pinned; /* its memory, on the host */
    void *idle;        /* an event: the latest copy has left the ring */
    bool used;

    /* A device ring runs its kernels beside the caller's stream, which carries the DMA. A busy GPU
     * has room only between two of the model's kernels. One stream gets a single kernel into such a
     * gap; two that take turns get in all that are ready. Further waiting streams slow a load. */
    void *streams[KVF_RING_STREAMS];
    void *begun; /* an event: the caller's stream has reached the latest copy */
    bool offered_to_cufile, known_to_cufile;
    void *filled[KVF_MAX_SLOTS], *emptied[KVF_MAX_SLOTS];
} kvf_staging_ring;

typedef struct kvf_staging_rings {
    pthread_mutex_t lock;
    kvf_place place;
    uint32_t count, slots;
    uint64_t slot_bytes;
    uint32_t next_shared;
    kvf_staging_ring rings[KVF_MAX_RINGS];
} kvf_staging_rings;

void kvf_rings_init(kvf_staging_rings *rings, kvf_place place, uint64_t staging_bytes);
void kvf_rings_close(kvf_device *device, kvf_staging_rings *rings);

/* Allocates the ring. What a failed attempt made is kept for the next. */
kvf_status kvf_ring_allocate(kvf_device *device, const kvf_staging_rings *rings,
                             kvf_staging_ring *staging);

#endif
