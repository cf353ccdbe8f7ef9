/* Turns a chunk into pieces that are contiguous on both sides. */
#ifndef KVF_REQUEST_WALK_H
#define KVF_REQUEST_WALK_H

#include "request/chunk.h"

#define KVF_NO_RING (-1)

/* One leg of a copy. A buffer may stand in for one side: it holds `frame` with no gaps, by bundle,
 * then position, then pair, which is the far side's own order. */
typedef struct kvf_hop {
    const kvf_request *request;
    kvf_chunk chunk; /* what to move; part of the frame */
    int ring_side;
    uint64_t ring;
    kvf_chunk frame;
} kvf_hop;

static inline kvf_hop kvf_hop_of(const kvf_request *request, kvf_chunk chunk, int ring_side,
                                 uint64_t ring)
{
    return (kvf_hop){request, chunk, ring_side, ring, chunk};
}

/* The part of a hop that belongs to one position. */
static inline kvf_hop kvf_hop_at(const kvf_hop *hop, uint32_t position)
{
    kvf_hop part = *hop;
    part.chunk.first_position = position;
    part.chunk.end_position = position + 1;
    return part;
}

/* In a buffer's view, items count from the frame's first position. */
kvf_view kvf_hop_ring_view(const kvf_hop *hop, uint32_t pair);

static inline kvf_view kvf_hop_view(const kvf_hop *hop, int side, uint32_t pair)
{
    return side == hop->ring_side ? kvf_hop_ring_view(hop, pair)
                                  : hop->request->pairs[pair].views[side];
}

typedef struct kvf_piece {
    uint64_t at[KVF_SIDES];
    uint64_t bytes;
} kvf_piece;

/* Any status but KVF_OK ends the walk. */
typedef kvf_status (*kvf_sink)(void *state, const kvf_piece *piece);

/* The host must know the ids and bases of each side that is not the buffer. */
kvf_status kvf_walk(const kvf_hop *hop, kvf_sink sink, void *state);

/* Walks one side alone. */
kvf_status kvf_walk_side(const kvf_request *request, int side, kvf_sink sink, void *state);

/* About how many pieces a walk of the whole request gives, in time that its length does not affect.
 */
uint64_t kvf_estimate_pieces(const kvf_request *request, int ring_side);

#endif
