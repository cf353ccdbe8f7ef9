/* Which block each piece of the packing kernels stands for. */
#ifndef KVF_ACCEL_KERNEL_BLOCKS_H
#define KVF_ACCEL_KERNEL_BLOCKS_H

#include "accel/kernel_args.h"
#include "codec/format.h"

/* A thread takes a group, so a thread block works on this many blocks at once. */
#define KVF_KERNEL_THREAD_GROUPS (KVF_KERNEL_THREADS / KVF_BLOCK_GROUPS)

typedef struct kvf_kernel_block {
    uint64_t item, first_byte; /* the unpacked item's address, and the block's place in it */
    uint64_t head, tail;       /* the second is for kvf_kernel_tail */
    uint32_t position;
    uint32_t bytes; /* 0: an id is bad */
} kvf_kernel_block;

/* Pieces first_piece..first_piece + item_pieces of each item are taken; it has end_byte bytes. */
KVF_SHARED kvf_kernel_block kvf_kernel_block_at(const kvf_kernel_args *args,
                                                const kvf_kernel_bases *bases, uint64_t index,
                                                uint32_t code, int unpack)
{
    kvf_kernel_block block = {0, 0, 0, 0, 0, 0};
    uint64_t number = args->first_piece + kvf_next_digit(&index, args->item_pieces);
    uint64_t plane = kvf_next_digit(&index, args->group_planes);
    uint64_t ring_item = kvf_next_digit(&index, args->positions);
    plane += index * args->group_planes;
    block.position = args->first_position + (uint32_t)ring_item;
    uint64_t dst_id = (uint64_t)kvf_kernel_id(&args->dst, block.position);
    uint64_t src_id = (uint64_t)kvf_kernel_id(&args->src, block.position);
    if (dst_id >= args->dst.items || src_id >= args->src.items) {
        return block;
    }
    uint64_t dst = kvf_kernel_address(&args->dst, bases[plane].dst, dst_id, ring_item, 0);
    uint64_t src = kvf_kernel_address(&args->src, bases[plane].src, src_id, ring_item, 0);
    const kvf_kernel_packing *packing = &args->packing;
    uint64_t tail_item = packing->in_ring ? ring_item : unpack ? src_id : dst_id;

    block.item = unpack ? dst : src;
    block.first_byte = number * kvf_codec_block_bytes(code);
    block.head = (unpack ? src : dst) + number * kvf_head_bytes(code, KVF_BLOCK_GROUPS);
    block.tail = packing->tails + tail_item * packing->item_stride + plane * packing->plane_stride +
                 number * packing->block_stride;
    block.bytes = kvf_codec_block_length(code, args->end_byte, number);
    return block;
}

/* Where the `spilled` bytes of a block's tail lie, or 0 if its table entry is damaged. With
 * extents, `block->tail` is that entry when unpacking, and else the tail's place in a part at
 * offset 0. */
KVF_SHARED uint64_t kvf_kernel_tail(const kvf_kernel_packing *packing,
                                    const kvf_kernel_block *block, uint32_t spilled, int unpack)
{
    if (packing->tail_offsets == 0) {
        return block->tail;
    }
    uint64_t part = ((const uint64_t *)packing->tail_offsets)[block->position];
    if (!unpack) {
        return block->tail + part;
    }
    uint32_t entry = *(const uint32_t *)block->tail;
    return kvf_tail_entry_is_sound(entry, spilled, packing->max_tail_bytes,
                                   packing->arena_bytes - part)
               ? packing->arena + part + entry
               : 0;
}

/* Where kvf_pack marks the tail of a piece, in extents. Few pieces have one. */
KVF_SHARED uint64_t kvf_kernel_tail_entry(const kvf_kernel_args *args, uint64_t index)
{
    uint64_t number = args->first_piece + kvf_next_digit(&index, args->item_pieces);
    uint64_t plane = kvf_next_digit(&index, args->group_planes);
    uint32_t position = args->first_position + (uint32_t)kvf_next_digit(&index, args->positions);
    plane += index * args->group_planes;
    return args->packing.table + (uint64_t)kvf_kernel_id(&args->dst, position) +
           plane * args->packing.table_plane_stride + number * KVF_TAIL_ENTRY_BYTES;
}

#endif
