/* Pools and copies with their models, and the reference copy that every route must agree with. */
#ifndef KVF_SUPPORT_MODEL_H
#define KVF_SUPPORT_MODEL_H

#include "support/buffer.h"

#define MAX_TEST_PLANES 300
#define MAX_STRIPES 3
#define GUARD_BYTES 4096u

typedef struct model_pool {
    kvf_pool handle;
    uint64_t items;
    uint64_t hidden_items; /* real items before the modelled ones; only for pools with no pages */
    uint32_t plane_count;
    kvf_plane planes[MAX_TEST_PLANES]; /* bases are offsets in the buffer */
    uint32_t stripes;                  /* 1 in memory */
    buffer *buffers[MAX_STRIPES];
} model_pool;

uint64_t plane_item_bytes(const kvf_plane *plane);

/* Describes planes of equal size: one after another between guards, or item-major in a file. */
model_pool *pool_describe(memory_kind kind, uint64_t items, uint32_t planes, uint64_t item_bytes);
/* Wraps or opens it in rig.context. With a `table`, its bases are read from there. */
kvf_status pool_try_open(model_pool *pool, uint32_t flags, buffer *table);
void pool_open(model_pool *pool, uint32_t flags);
model_pool *pool_new(memory_kind kind, uint64_t items, uint32_t planes, uint64_t item_bytes);
/* A pool of one plane that the library allocates. */
model_pool *pool_created(kvf_pool_desc desc, uint64_t item_bytes);
kvf_pool_info pool_info(const model_pool *pool);
void pool_refill(model_pool *pool);
void assert_pool(const model_pool *pool);

typedef struct id_list {
    const int64_t *values; /* NULL: 0, 1, 2 and so on */
    kvf_id_type type;
    memory_kind kind; /* PAGEABLE: host ids. ON_DEVICE or PINNED: device ids. */
} id_list;

#define IDS(...)                                                                                   \
    {                                                                                              \
        .values = (const int64_t[])                                                                \
        {                                                                                          \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    }

typedef struct request {
    model_pool *dst, *src;
    uint64_t count;
    id_list dst_ids, src_ids;
    uint32_t first_plane, plane_count;
    kvf_copy_options options; /* the size is filled in */
} request;

/* Every item of `dst`, in sequence, on the test's stream if a device takes part. */
request whole_copy(model_pool *dst, model_pool *src);
int64_t id_at(const id_list *ids, uint64_t position);
int64_t *random_ids(uint64_t count, uint64_t items); /* all different */
/* The first use of a device loads kernels, which waits for its streams, and pins memory. */
void set_device_up(void);
/* Makes room for device ids now, for a test that is about to hold a stream. */
void prepare_device_ids(void);

/* Host ids are spoiled and freed as soon as the call returns. */
kvf_status submit(const request *copy, kvf_ticket **ticket);
/* Applies the copy to the models, and returns the bytes moved. Bad ids are left out. */
uint64_t reference_copy(const request *copy);
/* Submits, and applies the reference copy. */
kvf_ticket *start(const request *copy);
/* Copies and checks both pools. Returns the route, or AUTO if a forced route declined. */
kvf_route try_copy(const request *copy);
kvf_route assert_copy(const request *copy);
/* Checks that the copy was refused with no byte changed. */
void assert_refused(const request *copy, kvf_status status, const char *words);
/* Checks a copy that failed: all but the positions on its ticket are done. */
void assert_rest_arrived(const request *copy, kvf_ticket *ticket);

#endif
