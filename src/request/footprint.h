/* What one side of a request touches, as sorted ranges of ids or of bytes. */
#ifndef KVF_REQUEST_FOOTPRINT_H
#define KVF_REQUEST_FOOTPRINT_H

#include "request/request.h"

typedef struct kvf_footprint {
    const kvf_side *side;
    kvf_range *ranges;
    size_t count, capacity;
    bool has_repeat;
    uint64_t repeat; /* something that is touched twice */
} kvf_footprint;

/* Both fill a zeroed footprint, which must be freed whatever they return. */
kvf_status kvf_footprint_of_ids(kvf_footprint *footprint, const kvf_request *request, int which);
kvf_status kvf_footprint_of_bytes(kvf_footprint *footprint, const kvf_request *request, int side);
void kvf_footprint_free(kvf_footprint *footprint);

bool kvf_footprint_meets(const kvf_footprint *footprint, kvf_range range);

/* Whether a side in the same place touches any of these bytes, and where. */
bool kvf_footprint_meets_bytes(const kvf_footprint *footprint, const kvf_request *request, int side,
                               uint64_t *address);

#endif
