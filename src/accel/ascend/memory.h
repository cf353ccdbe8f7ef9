/* Memory on CANN. The runtime says what kind of memory an address is, but not always how far that
 * goes, so the ranges that we allocate or register are listed here. */
#ifndef KVF_ACCEL_ASCEND_MEMORY_H
#define KVF_ACCEL_ASCEND_MEMORY_H

#include <pthread.h>

#include "accel/accel.h"
#include "accel/ascend/runtime.h"

typedef struct kvf_acl_memory {
    const kvf_acl *acl;
    pthread_mutex_t lock;
    kvf_range *ranges; /* ascending */
    size_t count;
} kvf_acl_memory;

void kvf_acl_memory_init(kvf_acl_memory *memory, const kvf_acl *acl);
void kvf_acl_memory_close(kvf_acl_memory *memory);

/* All of these need a current context, and do what kvf_accel_ops says. */
kvf_region kvf_acl_locate(kvf_acl_memory *memory, uint64_t address);
kvf_status kvf_acl_allocate(kvf_acl_memory *memory, uint64_t bytes, uint64_t *address);
void kvf_acl_release(kvf_acl_memory *memory, uint64_t address);
kvf_status kvf_acl_allocate_pinned(kvf_acl_memory *memory, uint64_t bytes, kvf_range *range);
void kvf_acl_release_pinned(kvf_acl_memory *memory, uint64_t start);
kvf_status kvf_acl_pin(kvf_acl_memory *memory, kvf_range range);
void kvf_acl_unpin(kvf_acl_memory *memory, uint64_t start);

#endif
