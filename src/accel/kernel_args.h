/* What the copy kernel is told, and which bytes each of its pieces stands for. */
#ifndef KVF_ACCEL_KERNEL_ARGS_H
#define KVF_ACCEL_KERNEL_ARGS_H

#include "core/address.h"

/* Bases travel as launch parameters, so a pool keeps nothing on the device. More parameter bytes
 * make a launch slower, and also a load that runs while the launch waits in its stream. So a kernel
 * has entry points with room for these numbers of planes. */
#define KVF_KERNEL_FEW_PLANES 4
#define KVF_KERNEL_USUAL_PLANES 80
#define KVF_KERNEL_MANY_PLANES 224
#define KVF_KERNEL_THREADS 512

typedef struct kvf_kernel_side {
    kvf_shape shape;
    uint64_t ids;          /* indexed by position */
    uint64_t items;        /* ids are checked against this, also where `in_ring` is set */
    uint64_t entry;        /* the address of the first plane's table entry */
    uint64_t entry_offset; /* what that plane adds to it */
    uint32_t id_bytes;
    uint16_t in_ring;  /* the item is position - first_position, whatever the id */
    uint16_t indirect; /* a base is a kvf_kernel_indirect_base */
} kvf_kernel_side;

/* One bad id, written with a single store so that racing writers leave a whole record. */
typedef struct __attribute__((aligned(16))) kvf_bad_id {
    int64_t id;
    uint32_t position;
    uint32_t side; /* 0: none yet */
} kvf_bad_id;

enum { KVF_BAD_DST = 1, KVF_BAD_SRC = 2, KVF_BAD_BLOCK = 3 /* the source item is damaged */ };

/* For packing and unpacking, whose pieces are blocks. The packed one of `dst` and `src` holds the
 * heads; the tails are at tails + item * item_stride + plane * plane_stride + block * block_stride.
 * With extents, kvf_kernel_tail goes on from that place. */
typedef struct kvf_kernel_packing {
    uint64_t tails, item_stride, plane_stride;
    uint32_t block_stride;
    uint8_t code; /* 0: a plain copy */
    uint8_t unpack;
    uint8_t in_ring;

    uint64_t tail_offsets; /* 0, or by position the uint64 offset of a tails part in the arena */
    uint64_t arena, arena_bytes, max_tail_bytes;
    uint64_t table, table_plane_stride; /* of the item at offset 0, for kvf_kernel_tail_entry */
} kvf_kernel_packing;

/* Pieces are numbered by plane group, then position, then plane, then place in
 * the item: the address order of the host side. A contiguous run is contiguous on both sides; a
 * piece is a cut of one.
 */
typedef struct kvf_kernel_args {
    kvf_kernel_side dst, src;
    uint64_t lengths; /* 0, or uint64 bytes by position, for spans of unequal size */
    uint64_t first_byte, end_byte;
    uint64_t contiguous_bytes, contiguous_pieces;
    uint64_t first_piece, item_pieces; /* those that cover first_byte..end_byte */
    uint64_t pieces;
    uint32_t first_position, positions;
    uint32_t planes, group_planes;
    uint32_t piece_bytes;
    uint32_t tile_pieces;  /* a warp takes this many at once, 32 at most */
    uint32_t align_to_dst; /* which side's cache lines the warps follow */
    uint32_t skip_negative;

    /* If `ids_to_check` is not 0, the bad ones among positions 0..ids_to_check are reported: a bit
     * each in the zeroed uint32 words at `bad_bits`, and any one of them at `bad_id`. */
    uint32_t ids_to_check;
    uint64_t bad_bits, bad_id;

    /* If `done` is not 0, the last block to end stores uint32 1 there, after all other writes.
     * `blocks_done` is a uint32 in device memory that is 0 before and after. */
    uint64_t done, blocks_done;

    /* If not 0, a uint32 in device memory, 0 before and after, from which warps draw their tiles.
     * With fixed shares stores drift apart, and touch more host pages than the device can
     * translate. */
    uint64_t tiles_drawn;
    uint32_t tiles;

    kvf_kernel_packing packing;
} kvf_kernel_args;

typedef struct kvf_kernel_bases {
    uint64_t dst, src;
} kvf_kernel_bases;

/* A kernel's single parameter. The entry points for fewer planes take a prefix of it. */
typedef struct kvf_kernel_launch {
    kvf_kernel_args args;
    kvf_kernel_bases bases[KVF_KERNEL_MANY_PLANES];
} kvf_kernel_launch;

#ifdef __CUDACC__
template <uint32_t planes> struct kvf_kernel_launch_prefix {
    kvf_kernel_args args;
    kvf_kernel_bases bases[planes];
};
#endif

typedef struct kvf_kernel_piece {
    uint64_t dst, src;
    uint32_t bytes; /* 0: nothing to move */
} kvf_kernel_piece;

KVF_SHARED int64_t kvf_kernel_id(const kvf_kernel_side *side, uint32_t position)
{
    return side->id_bytes == 4 ? ((const int32_t *)side->ids)[position]
                               : ((const int64_t *)side->ids)[position];
}

KVF_SHARED kvf_bad_id kvf_kernel_check_id(const kvf_kernel_args *args, uint32_t position)
{
    int64_t dst = kvf_kernel_id(&args->dst, position);
    int64_t src = kvf_kernel_id(&args->src, position);
    kvf_bad_id bad = {0, position, 0};
    if (args->skip_negative && (dst < 0 || src < 0)) {
        return bad;
    }
    if ((uint64_t)dst >= args->dst.items) {
        bad.id = dst;
        bad.side = KVF_BAD_DST;
    } else if ((uint64_t)src >= args->src.items) {
        bad.id = src;
        bad.side = KVF_BAD_SRC;
    }
    return bad;
}

/* How many entries and bytes a plane is from the first, in 16 and 48 signed bits. So planes that
 * lie at different offsets behind their entries still share a launch. */
KVF_SHARED uint64_t kvf_kernel_indirect_base(int64_t entries, int64_t bytes)
{
    return (uint64_t)bytes << 16 | (uint16_t)entries;
}

KVF_SHARED uint64_t kvf_kernel_entry(const kvf_kernel_side *side, uint64_t base)
{
    return side->entry + (uint64_t)(int16_t)base * sizeof(uint64_t);
}

KVF_SHARED uint64_t kvf_kernel_entry_offset(const kvf_kernel_side *side, uint64_t base)
{
    return side->entry_offset + (uint64_t)((int64_t)base >> 16);
}

KVF_SHARED uint64_t kvf_kernel_address(const kvf_kernel_side *side, uint64_t base, uint64_t id,
                                       uint64_t ring_item, uint64_t byte)
{
    if (side->indirect) {
        base =
            *(const uint64_t *)kvf_kernel_entry(side, base) + kvf_kernel_entry_offset(side, base);
    }
    return base + kvf_item_offset(&side->shape, side->in_ring ? ring_item : id) +
           kvf_byte_offset(&side->shape, byte);
}

/* Returns *index % radix and leaves the quotient. Most radices are 1, and division is slow. */
KVF_SHARED uint64_t kvf_next_digit(uint64_t *index, uint64_t radix)
{
    if (radix == 1) {
        return 0;
    }
    uint64_t rest = *index / radix;
    uint64_t digit = *index - rest * radix;
    *index = rest;
    return digit;
}

KVF_SHARED kvf_kernel_piece kvf_kernel_piece_at(const kvf_kernel_args *args,
                                                const kvf_kernel_bases *bases, uint64_t index)
{
    kvf_kernel_piece piece = {0, 0, 0};
    uint64_t contiguous = args->first_piece + kvf_next_digit(&index, args->item_pieces);
    uint64_t plane = kvf_next_digit(&index, args->group_planes);
    uint64_t ring_item = kvf_next_digit(&index, args->positions);
    plane += index * args->group_planes;
    uint32_t position = args->first_position + (uint32_t)ring_item;
    uint64_t dst_id = (uint64_t)kvf_kernel_id(&args->dst, position);
    uint64_t src_id = (uint64_t)kvf_kernel_id(&args->src, position);

    uint64_t cut = kvf_next_digit(&contiguous, args->contiguous_pieces);
    uint64_t first = contiguous * args->contiguous_bytes + cut * args->piece_bytes;
    uint64_t end = cut + 1 == args->contiguous_pieces ? (contiguous + 1) * args->contiguous_bytes
                                                      : first + args->piece_bytes;
    first = first < args->first_byte ? args->first_byte : first;
    end = end > args->end_byte ? args->end_byte : end;
    if (args->lengths != 0) {
        uint64_t length = ((const uint64_t *)args->lengths)[position];
        end = end > length ? length : end;
    }
    if (first < end && dst_id < args->dst.items && src_id < args->src.items) {
        piece.dst = kvf_kernel_address(&args->dst, bases[plane].dst, dst_id, ring_item, first);
        piece.src = kvf_kernel_address(&args->src, bases[plane].src, src_id, ring_item, first);
        piece.bytes = (uint32_t)(end - first);
    }
    return piece;
}

#endif
