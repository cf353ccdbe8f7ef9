/* The measured limits by which copies on a device are planned. Each accelerator has a table. */
#ifndef KVF_CORE_TUNING_H
#define KVF_CORE_TUNING_H

#include "core/util.h"
#include "kvferry.h"

typedef struct kvf_thread_blocks {
    uint8_t wide, narrow, coding; /* for whole words or lines, for parts, for a packed pool */
} kvf_thread_blocks;

typedef struct kvf_tuning {
    /* From these sizes of a piece on, a copy engine is as fast as a kernel. */
    uint64_t long_piece_bytes;         /* across the link */
    uint64_t long_device_piece_bytes;  /* within a device */
    uint64_t long_relayed_piece_bytes; /* beside a drive or the CPU */
    /* From these on it is slower, but worth it for the model's sake. */
    uint64_t balanced_piece_bytes, sparing_piece_bytes;

    uint64_t min_staged_bytes;    /* of a copy through the ring on the device */
    uint64_t offload_burst_bytes; /* after which an offload lets other streams' copies pass */
    /* Of a kernel that crosses the link: by favor, then for an offload and a load. */
    kvf_thread_blocks thread_blocks[KVF_FAVOR_MODEL + 1][2];
} kvf_tuning;

#endif
