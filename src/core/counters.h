/* The context's counters. Their order is part of the ABI: add new ones at the end. */
#ifndef KVF_CORE_COUNTERS_H
#define KVF_CORE_COUNTERS_H

/* X(constant, name, the warning for its first count if it is a fallback) */
#define KVF_COUNTERS(X)                                                                            \
    X(COPIES, "copies", NULL)                                                                      \
    X(BYTES, "bytes", NULL)                                                                        \
    X(REFUSED, "refused_copies", NULL)                                                             \
    X(FAILED_COPIES, "failed_copies", NULL)                                                        \
    X(FAILED_ITEMS, "failed_items", NULL)                                                          \
    X(IN_FLIGHT, "in_flight", NULL)                                                                \
    X(DMA, "dma_copies", NULL)                                                                     \
    X(STAGED, "staged_copies", NULL)                                                               \
    X(KERNEL, "kernel_copies", NULL)                                                               \
    X(CPU, "cpu_copies", NULL)                                                                     \
    X(FILE, "file_copies", NULL)                                                                   \
    X(DMA_PIECES, "dma_pieces", NULL)                                                              \
    X(KERNEL_LAUNCHES, "kernel_launches", NULL)                                                    \
    X(FILE_OPERATIONS, "file_operations", NULL)                                                    \
    X(DEVICE_STAGING, "device_staging_bytes", NULL)                                                \
    X(HOST_STAGING, "host_staging_bytes", NULL)                                                    \
    X(PINNED, "pinned_bytes", NULL)                                                                \
    X(PAGEABLE, "fallback_pageable", "host memory is not pinned, so it goes through staging")      \
    X(NO_BATCH, "fallback_no_batch", "no batch copy call, so pieces are enqueued one by one")      \
    X(STAGING_BUSY, "fallback_staging_busy", "no staging ring was free for a stream")              \
    X(UNBOUND, "fallback_numa_unbound", "host memory could not be bound to the device's node")     \
    X(PIN_STOPPED, "fallback_pin_stopped", "a pool stays pinned in part")                          \
    X(BUFFERED, "fallback_buffered", "O_DIRECT does not work, so the page cache is used")          \
    X(SPARSE, "fallback_sparse", "fallocate does not work, so a file is left sparse")              \
    X(BOUNCE, "fallback_unaligned", "direct I/O is not aligned, so it goes through a buffer")      \
    X(NO_URING, "fallback_no_io_uring", "io_uring is unavailable, so threads do the I/O")          \
    X(NO_CUFILE, "fallback_no_cufile", "cuFile is not used, so I/O goes through host memory")      \
    X(NO_KERNEL, "fallback_no_kernel", "no kernel can move small pieces, so a slower route does")  \
    X(UNCHECKED, "fallback_unchecked_files",                                                       \
      "a pool cannot check its files, which take no attribute")

typedef enum kvf_counter {
#define KVF_COUNTER_CONSTANT(constant, name, warning) KVF_COUNT_##constant,
    KVF_COUNTERS(KVF_COUNTER_CONSTANT)
#undef KVF_COUNTER_CONSTANT
        KVF_COUNTER_TOTAL
} kvf_counter;

#endif
