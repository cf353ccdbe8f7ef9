/* Room for a copy's lists: pinned memory, with a twin on the device to upload it to. Blocks are
 * kept until the context ends, because freeing one would synchronise the device. */
#ifndef KVF_CONTEXT_SCRATCH_H
#define KVF_CONTEXT_SCRATCH_H

#include "context/pin.h"

typedef struct kvf_scratch_block {
    kvf_pinned host;
    uint64_t device;
    uint64_t used;
    _Atomic uint32_t leases; /* at 0 the block starts again from its front */
    struct kvf_scratch_block *next;
} kvf_scratch_block;

typedef struct kvf_scratch {
    pthread_mutex_t lock;
    uint64_t budget;
    kvf_scratch_block *blocks;
} kvf_scratch;

typedef struct kvf_lease {
    kvf_scratch_block *block; /* NULL: none */
    uint64_t host, mapped, device;
} kvf_lease;

void kvf_scratch_init(kvf_scratch *scratch, const kvf_context_desc *settings);
void kvf_scratch_close(kvf_device *device);

/* KVF_PENDING: earlier copies hold the whole budget. */
kvf_status kvf_scratch_lease(kvf_device *device, uint64_t bytes, kvf_lease *lease);

/* Takes no lock, so any thread may retire a copy. */
void kvf_scratch_return(kvf_lease *lease);

#endif
