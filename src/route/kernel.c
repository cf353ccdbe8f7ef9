/* A stage as kernel launches: one for each group of planes that have the same shape. */
#include "accel/kernel_blocks.h"
#include "request/packed.h"
#include "route/route.h"

#define WARPS_PER_BLOCK (KVF_KERNEL_THREADS / 32)
#define MAX_TILE_PIECES 32
#define WORD_BYTES 16
#define HOST_LINE_BYTES 64
#define MIN_TILE_BYTES 512
#define MAX_TILE_BYTES 8192
#define MAX_CODING_FACTOR 4
/* How far ahead planes are searched for others of their shape. */
#define WINDOW_PLANES 1024

typedef struct plane_views {
    kvf_view views[KVF_SIDES];
    uint64_t bytes;
} plane_views;

static inline plane_views views_of(const kvf_submit_state *submit, const kvf_stage *stage,
                                   uint32_t plane)
{
    plane_views found = {.bytes = stage->planes[plane].bytes};
    for (int side = 0; side < KVF_SIDES; side++) {
        found.views[side] = kvf_stage_view(stage, side, plane);
        if (kvf_submit_place(submit, stage, side) == KVF_HOST && found.views[side].entry == 0) {
            found.views[side].base += submit->host_alias;
        }
    }
    return found;
}

/* Whether a plane can join the launch that `first` leads, and with which base. */
static bool joins(const kvf_view *first, const kvf_view *view, uint64_t *base)
{
    *base = view->base;
    if (!kvf_shape_equal(&first->shape, &view->shape) ||
        (first->entry == 0) != (view->entry == 0)) {
        return false;
    }
    if (view->entry == 0) {
        return true;
    }
    *base =
        kvf_kernel_indirect_base((int64_t)(view->entry - first->entry) / (int64_t)sizeof(uint64_t),
                                 (int64_t)(view->base - first->base));
    kvf_kernel_side side = {.entry = first->entry, .entry_offset = first->base};
    return kvf_kernel_entry(&side, *base) == view->entry &&
           kvf_kernel_entry_offset(&side, *base) == view->base;
}

static kvf_kernel_side describe_side(const kvf_submit_state *submit, const kvf_stage *stage,
                                     const plane_views *planes, int side)
{
    const kvf_view *view = &planes->views[side];
    kvf_kernel_side described = submit->lists[side];
    described.shape = view->shape;
    described.in_ring = side == stage->ring_side;
    described.indirect = view->entry != 0;
    described.entry = view->entry;
    described.entry_offset = view->entry != 0 ? view->base : 0;
    return described;
}

static bool crosses_link(const kvf_submit_state *submit, const kvf_stage *stage)
{
    return kvf_submit_place(submit, stage, stage->request->slow) == KVF_HOST;
}

/* A thread group takes nearly as long over a short codec block as over a whole one. */
static uint64_t coding_factor(const kvf_request *request, uint32_t plane)
{
    uint64_t shortfall = kvf_codec_block_bytes(request->code) / request->raw_planes[plane].bytes;
    return kvf_clamp(shortfall, 1, MAX_CODING_FACTOR);
}

static uint64_t choose_thread_blocks(const kvf_submit_state *submit, const kvf_stage *stage,
                                     uint32_t plane, uint64_t contiguous)
{
    const kvf_job *job = submit->job;
    uint32_t cap =
        job->options.max_blocks != 0 ? job->options.max_blocks : job->context->settings.max_blocks;
    bool codes = kvf_request_is_packed(stage->request);
    uint64_t whole = stage->request->slow == KVF_DST ? HOST_LINE_BYTES : WORD_BYTES;
    kvf_thread_blocks link =
        submit->device->accel->tuning
            ->thread_blocks[job->context->settings.favor][stage->request->slow];
    /* A multiprocessor holds one block that copies, or two that code. */
    uint64_t blocks = !crosses_link(submit, stage)
                          ? (uint64_t)submit->device->info.multiprocessors << codes
                      : codes                   ? link.coding * coding_factor(stage->request, plane)
                      : contiguous % whole == 0 ? link.wide
                                                : link.narrow;
    return cap != 0 ? kvf_min(blocks, cap) : blocks;
}

static uint64_t piece_of_byte(const kvf_kernel_args *args, uint64_t byte)
{
    return byte / args->contiguous_bytes * args->contiguous_pieces +
           byte % args->contiguous_bytes / args->piece_bytes;
}

/* Small copies get small tiles, so that every warp has one. Returns the blocks that have work. */
static uint32_t cut_into_pieces(kvf_kernel_args *args, uint64_t blocks)
{
    uint64_t items = (uint64_t)args->planes * args->positions;
    uint64_t share = items * (args->end_byte - args->first_byte) / (blocks * WARPS_PER_BLOCK);
    uint64_t tile =
        kvf_round_down(kvf_clamp(share, MIN_TILE_BYTES, MAX_TILE_BYTES), MIN_TILE_BYTES);
    args->piece_bytes = (uint32_t)kvf_min(args->contiguous_bytes, tile);
    args->contiguous_pieces = kvf_divide_up(args->contiguous_bytes, args->piece_bytes);
    args->tile_pieces = (uint32_t)kvf_min(tile / args->piece_bytes, MAX_TILE_PIECES);
    args->first_piece = piece_of_byte(args, args->first_byte);
    args->item_pieces = piece_of_byte(args, args->end_byte - 1) - args->first_piece + 1;
    args->pieces = items * args->item_pieces;
    return (uint32_t)kvf_min(blocks,
                             kvf_divide_up(args->pieces, args->tile_pieces * WARPS_PER_BLOCK));
}

/* The same where a piece is a codec block. */
static uint32_t cut_into_codec_blocks(kvf_kernel_args *args, const kvf_stage *stage, uint32_t plane,
                                      uint64_t blocks)
{
    kvf_range numbers = kvf_chunk_codec_blocks(stage->request, &stage->chunk, plane);
    args->end_byte = stage->request->raw_planes[plane].bytes;
    args->first_piece = numbers.start;
    args->item_pieces = numbers.end - numbers.start;
    args->pieces = args->item_pieces * args->planes * args->positions;
    return (uint32_t)kvf_min(blocks, kvf_divide_up(args->pieces, KVF_KERNEL_THREAD_GROUPS));
}

static void add_extents(const kvf_submit_state *submit, kvf_kernel_packing *packing)
{
    const kvf_request *request = &submit->job->request;
    const kvf_pool_state *pool = request->sides[request->slow].pool;
    packing->tail_offsets = submit->tail_offsets;
    packing->arena = pool->arena.start + submit->host_alias;
    packing->arena_bytes = pool->arena.end - pool->arena.start;
    packing->max_tail_bytes = pool->max_tail_bytes;
    /* The table lies in the main part, which an id names; the tails do not. */
    packing->item_stride = packing->unpack ? 1 : 0;
}

/* A launch takes planes of one unpacked size, whose tails are evenly spaced. Only heads pass
 * through a ring on the device: whether a tail is in use is known too late for a DMA. */
static bool add_tails(const kvf_submit_state *submit, const kvf_stage *stage, uint32_t first,
                      uint32_t plane, kvf_kernel_args *args)
{
    const kvf_request *request = stage->request;
    kvf_stage on_host = *stage;
    on_host.ring_side = submit->ring_place == KVF_HOST ? stage->ring_side : KVF_NO_RING;
    kvf_view heads = kvf_stage_view(&on_host, request->slow, plane);
    kvf_tails tails = kvf_stage_tails(&on_host, request->slow, plane);
    uint64_t start = heads.base + tails.to_tails + submit->host_alias;
    uint64_t table =
        submit->tail_offsets != 0
            ? heads.base + kvf_to_table(request, request->slow, plane) + submit->host_alias
            : 0;
    kvf_kernel_packing *packing = &args->packing;
    if (plane == first) {
        *packing = (kvf_kernel_packing){.tails = start,
                                        .table = table,
                                        .item_stride = heads.shape.item_stride,
                                        .block_stride = tails.block_stride,
                                        .code = (uint8_t)request->code,
                                        .unpack = request->slow == KVF_SRC,
                                        .in_ring = on_host.ring_side != KVF_NO_RING};
        if (submit->tail_offsets != 0) {
            add_extents(submit, packing);
        }
    } else if (args->planes == 1) {
        packing->plane_stride = start - packing->tails;
        packing->table_plane_stride = table - packing->table;
    }
    return request->raw_planes[plane].bytes == request->raw_planes[first].bytes &&
           start == packing->tails + args->planes * packing->plane_stride &&
           table == packing->table + args->planes * packing->table_plane_stride;
}

static uint64_t counters_of(const kvf_submit_state *submit)
{
    return submit->device->kernel_counters + submit->job->slot * sizeof(kvf_kernel_counters);
}

/* Launches that cross the link run one after the other, so they can share a counter. */
static void deal_tiles(const kvf_submit_state *submit, const kvf_stage *stage,
                       kvf_kernel_args *args, uint32_t blocks)
{
    if (stage->request->slow != KVF_DST || !crosses_link(submit, stage)) {
        return;
    }
    uint64_t tiles = kvf_divide_up(args->pieces, args->tile_pieces);
    if (tiles > (uint64_t)blocks * WARPS_PER_BLOCK && tiles <= INT32_MAX) {
        args->tiles = (uint32_t)tiles;
        args->tiles_drawn = counters_of(submit) + offsetof(kvf_kernel_counters, tiles_drawn);
    }
}

static void apply_flags(const kvf_submit_state *submit, kvf_kernel_args *args, uint32_t flags)
{
    const kvf_job *job = submit->job;
    uint64_t alias = submit->device->records.alias;
    if (job->bad_bits != NULL) {
        bool checks = (flags & KVF_CHECK_IDS) != 0 && kvf_request_has_device_ids(&job->request);
        args->ids_to_check = checks ? job->request.count : 0;
        args->bad_bits = submit->bad_bits;
        args->bad_id = (uintptr_t)&job->record->bad_id + alias;
    }
    if ((flags & KVF_ANNOUNCE_END) != 0) {
        args->done = (uintptr_t)&job->record->done + alias;
        args->blocks_done = counters_of(submit) + offsetof(kvf_kernel_counters, blocks_done);
    }
}

/* Takes the planes from `first` on that are shaped like it, and marks them in `taken`. */
static uint32_t gather_planes(const kvf_submit_state *submit, const kvf_stage *stage,
                              uint32_t first, uint32_t *taken, kvf_kernel_launch *launch)
{
    const kvf_chunk *chunk = &stage->chunk;
    plane_views leader = views_of(submit, stage, first);
    kvf_kernel_args *args = &launch->args;
    *args = (kvf_kernel_args){.dst = describe_side(submit, stage, &leader, KVF_DST),
                              .src = describe_side(submit, stage, &leader, KVF_SRC),
                              .lengths = submit->lengths,
                              .first_byte = chunk->first_byte,
                              .end_byte = kvf_min(leader.bytes, chunk->end_byte),
                              .first_position = chunk->first_position,
                              .positions = kvf_chunk_positions(chunk),
                              .align_to_dst = stage->request->slow == KVF_DST,
                              .skip_negative = stage->request->skip_negative};
    args->contiguous_bytes = kvf_contiguous_bytes(&args->dst.shape, &args->src.shape, leader.bytes);
    uint32_t end = (uint32_t)kvf_min(chunk->end_plane, first + WINDOW_PLANES);
    for (uint32_t plane = first; plane < end && args->planes < KVF_KERNEL_MANY_PLANES; plane++) {
        plane_views member = plane == first ? leader : views_of(submit, stage, plane);
        kvf_kernel_bases *bases = &launch->bases[args->planes];
        if (!kvf_bit(taken, plane % WINDOW_PLANES) && member.bytes == leader.bytes &&
            joins(&leader.views[KVF_DST], &member.views[KVF_DST], &bases->dst) &&
            joins(&leader.views[KVF_SRC], &member.views[KVF_SRC], &bases->src) &&
            (!kvf_request_is_packed(stage->request) ||
             add_tails(submit, stage, first, plane, args))) {
            kvf_set_bit(taken, plane % WINDOW_PLANES);
            args->planes++;
            args->group_planes += plane < stage->planes[first].group_end;
        }
    }
    args->group_planes = (uint32_t)kvf_gcd(args->planes, args->group_planes);
    return args->planes;
}

kvf_status kvf_kernel_enqueue(const kvf_submit_state *submit, const kvf_stage *stage, void *stream,
                              uint32_t flags)
{
    kvf_device *device = submit->device;
    kvf_kernel_launch launch;
    uint32_t taken[WINDOW_PLANES / 32] = {0};
    uint32_t left = stage->chunk.end_plane - stage->chunk.first_plane;
    for (uint32_t plane = stage->chunk.first_plane; left > 0; plane++) {
        if (!kvf_bit(taken, plane % WINDOW_PLANES)) {
            left -= gather_planes(submit, stage, plane, taken, &launch);
            uint64_t most =
                choose_thread_blocks(submit, stage, plane, launch.args.contiguous_bytes);
            uint32_t blocks = 0;
            if (kvf_request_is_packed(stage->request)) {
                blocks = cut_into_codec_blocks(&launch.args, stage, plane, most);
            } else {
                blocks = cut_into_pieces(&launch.args, most);
                deal_tiles(submit, stage, &launch.args, blocks);
            }
            apply_flags(submit, &launch.args, left == 0 ? flags : 0);
            KVF_TRY(device->accel->ops->launch(device->accel, device->ordinal, &launch, blocks,
                                               stream));
            kvf_count(device->context, KVF_COUNT_KERNEL_LAUNCHES, 1);
        }
        taken[plane % WINDOW_PLANES / 32] &= ~(1u << plane % 32);
    }
    return KVF_OK;
}
