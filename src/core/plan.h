/* The planner: a pure function from facts about a request to its route. */
#ifndef KVF_CORE_PLAN_H
#define KVF_CORE_PLAN_H

#include "core/tuning.h"

/* The slow side is a file before the host before a device, and else the destination. */
typedef struct kvf_facts {
    const kvf_tuning *tuning; /* NULL: neither side is on a device */
    kvf_route forced;
    kvf_favor favor;
    kvf_place dst, src;
    uint64_t bytes;
    /* Contiguous on both sides, on the slow one, on the fast one; 0 where the host cannot know. */
    uint64_t pieces, slow_pieces, fast_pieces;
    bool device_ids; /* on either side */
    bool slow_table; /* bases in a table */
    bool fast_table;
    bool pageable;    /* some of the host side is not pinned */
    bool mixed_alias; /* a kernel cannot reach all of the host side from one base */
    bool two_devices;
    bool by_layer;          /* it goes in several batches of layers */
    bool packed;            /* the slow side is, if the fast one is a device */
    bool ring_busy;         /* other streams hold every ring on the device */
    bool no_batch;          /* the driver takes one piece a call */
    const char *no_kernels; /* why, or NULL */
} kvf_facts;

typedef struct kvf_plan {
    kvf_route route;
    bool kernels;       /* whether the route launches any */
    const char *reason; /* static */
    bool lacks_kernel;  /* one would have been chosen */
} kvf_plan;

static inline bool kvf_route_uses_workers(kvf_route route)
{
    return route == KVF_ROUTE_CPU || route == KVF_ROUTE_FILE;
}

/* If not, the plan does not depend on `fast_pieces`. */
bool kvf_may_use_workers(const kvf_facts *facts);

/* Why the route cannot serve the request, or NULL. */
const char *kvf_route_declines(const kvf_facts *facts, kvf_route route);

kvf_status kvf_plan_copy(const kvf_facts *facts, kvf_plan *plan);

#endif
