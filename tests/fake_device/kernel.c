/* The kernels on the CPU. They share the address arithmetic of the real ones, and lose the
 * device at the first address that those could not use. */
#include "accel/kernel_blocks.h"
#include "codec/block.h"
#include "codec/compact.h"
#include "fake_device/device.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>

enum { WARP_LANES = 32, LINE_BYTES = 128 };

typedef struct kernel_run {
    kvf_kernel_launch launch;
    uint32_t blocks;
    int device;
    uint64_t tables[2][KVF_KERNEL_MANY_PLANES]; /* the entries, where the CPU can read them */
    fake_region recent[2];                      /* spares most pieces a look-up */
} kernel_run;

static void fault(const kernel_run *run, const char *what, uint64_t address, uint64_t bytes)
{
    if (!fake_is_lost(run->device)) {
        kvf_fake_violation("a kernel on device %d cannot use %s: %" PRIu64 " bytes at %#" PRIx64,
                           run->device, what, bytes, address);
        kvf_fake_lose_device(run->device);
    }
}

static void *reach(const kernel_run *run, const char *what, uint64_t address, uint64_t bytes,
                   uint64_t alignment)
{
    void *memory = address % alignment == 0 ? kvf_fake_reach(run->device, address, bytes) : NULL;
    if (memory == NULL) {
        fault(run, what, address, bytes);
    }
    return memory;
}

/* Only entries first..end need to exist. */
static uint64_t translate_list(const kernel_run *run, const char *what, uint64_t list,
                               uint64_t entry_bytes, uint64_t first, uint64_t end)
{
    uint64_t skipped = first * entry_bytes;
    return (uintptr_t)reach(run, what, list + skipped, (end - first) * entry_bytes, entry_bytes) -
           skipped;
}

static void translate_entry(const kernel_run *run, const kvf_kernel_side *side, uint64_t *table,
                            uint32_t plane, uint64_t *base)
{
    if (side->indirect) {
        const uint64_t *entry = reach(run, "a table entry", kvf_kernel_entry(side, *base), 8, 8);
        table[plane] = entry != NULL ? *entry : 0;
        uint64_t bytes = kvf_kernel_entry_offset(side, *base) - side->entry_offset;
        *base = kvf_kernel_indirect_base(plane, (int64_t)bytes);
    }
}

static void translate_arguments(kernel_run *run)
{
    kvf_kernel_args *args = &run->launch.args;
    uint64_t end = args->pieces == 0 ? 0 : (uint64_t)args->first_position + args->positions;
    if (args->lengths != 0 && end != 0) {
        args->lengths = translate_list(run, "lengths", args->lengths, 8, args->first_position, end);
    }
    if (args->packing.tail_offsets != 0 && end != 0) {
        args->packing.tail_offsets = translate_list(run, "tail offsets", args->packing.tail_offsets,
                                                    8, args->first_position, end);
    }
    uint64_t first = args->ids_to_check != 0 ? 0 : args->first_position;
    end = end > args->ids_to_check ? end : args->ids_to_check;
    if (end != 0) {
        args->dst.ids = translate_list(run, "ids", args->dst.ids, args->dst.id_bytes, first, end);
        args->src.ids = translate_list(run, "ids", args->src.ids, args->src.id_bytes, first, end);
    }
    for (uint32_t plane = 0; args->pieces != 0 && plane < args->planes; plane++) {
        translate_entry(run, &args->dst, run->tables[0], plane, &run->launch.bases[plane].dst);
        translate_entry(run, &args->src, run->tables[1], plane, &run->launch.bases[plane].src);
    }
    args->dst.entry = (uintptr_t)run->tables[0];
    args->src.entry = (uintptr_t)run->tables[1];
}

static char *reach_piece(kernel_run *run, int side, uint64_t address, uint64_t bytes)
{
    fake_region *region = &run->recent[side];
    if (!fake_region_holds(region, address, bytes) &&
        !fake_memory_reach(run->device, address, bytes, region)) {
        fault(run, side == 0 ? "a destination" : "a source", address, bytes);
        return NULL;
    }
    return region->backing + (address - region->start);
}

/* The real kernel divides by a reciprocal, which is exact only for small enough tiles. */
static void check_tile(const kernel_run *run, uint64_t longest)
{
    uint64_t pitch = (longest + 2 * (LINE_BYTES - 1ull)) / LINE_BYTES * LINE_BYTES;
    if (pitch >= 1u << 16 || run->launch.args.tile_pieces * pitch * pitch >= 1ull << 31) {
        kvf_fake_violation("a tile of %u pieces of %" PRIu64 " bytes is too big for the kernel",
                           run->launch.args.tile_pieces, longest);
    }
}

static void move_pieces(kernel_run *run)
{
    const kvf_kernel_args *args = &run->launch.args;
    uint64_t start = fake_random();
    uint32_t longest = 0;
    for (uint64_t i = 0; i < args->pieces; i++) {
        kvf_kernel_piece piece =
            kvf_kernel_piece_at(args, run->launch.bases, (start + i) % args->pieces);
        if (piece.bytes == 0) {
            continue;
        }
        char *dst = reach_piece(run, 0, piece.dst, piece.bytes);
        const char *src = reach_piece(run, 1, piece.src, piece.bytes);
        if (dst == NULL || src == NULL) {
            return;
        }
        memmove(dst, src, piece.bytes);
        longest = piece.bytes > longest ? piece.bytes : longest;
    }
    check_tile(run, longest);
}

static void report(const kernel_run *run, kvf_bad_id bad, uint32_t bits)
{
    const kvf_kernel_args *args = &run->launch.args;
    uint32_t *word =
        reach(run, "the bad bits", args->bad_bits + bad.position / WARP_LANES * 4, 4, 4);
    kvf_bad_id *record = reach(run, "the bad id", args->bad_id, sizeof bad, sizeof bad);
    if (word != NULL && record != NULL) {
        *word |= bits;
        *record = bad;
    }
}

static void move_unpacked(kernel_run *run, const kvf_kernel_block *block, uint8_t *raw)
{
    const kvf_kernel_args *args = &run->launch.args;
    const bool scatters = args->packing.unpack;
    const kvf_shape *shape = scatters ? &args->dst.shape : &args->src.shape;
    for (uint64_t done = 0, bytes; done < block->bytes; done += bytes) {
        uint64_t byte = block->first_byte + done;
        bytes = block->bytes - done;
        if (shape->segment_bytes != 0 &&
            bytes > shape->segment_bytes - byte % shape->segment_bytes) {
            bytes = shape->segment_bytes - byte % shape->segment_bytes;
        }
        void *item = reach_piece(run, !scatters, block->item + kvf_byte_offset(shape, byte), bytes);
        if (item != NULL) {
            memcpy(scatters ? item : raw + done, scatters ? raw + done : item, bytes);
        }
    }
}

/* False: the block's table entry is damaged. An unused tail of a compact item is its head. */
static bool find_tail(const kernel_run *run, kvf_kernel_block block, uint8_t *head, uint8_t **tail)
{
    const kvf_kernel_packing *packing = &run->launch.args.packing;
    const bool compact = packing->tail_offsets != 0 && packing->unpack;
    uint32_t bytes =
        compact ? kvf_codec_block_spill(packing->code, block.bytes, head)
                : kvf_tail_bytes(packing->code, kvf_codec_block_groups(packing->code, block.bytes));
    *tail = bytes == 0 ? head : NULL;
    if (bytes != 0 && compact) {
        block.tail = (uintptr_t)reach(run, "a tail's entry", block.tail, KVF_TAIL_ENTRY_BYTES,
                                      KVF_TAIL_ENTRY_BYTES);
    }
    if (bytes == 0 || fake_is_lost(run->device)) {
        return true;
    }
    uint64_t address = kvf_kernel_tail(packing, &block, bytes, packing->unpack);
    *tail = address != 0 ? reach(run, "a tail", address, bytes, 16) : head;
    return address != 0;
}

static void mark_tail(const kernel_run *run, uint64_t index)
{
    uint8_t *entry = reach(run, "a tail's entry", kvf_kernel_tail_entry(&run->launch.args, index),
                           KVF_TAIL_ENTRY_BYTES, KVF_TAIL_ENTRY_BYTES);
    if (entry != NULL) {
        kvf_mark_tail(entry);
    }
}

static void code_block(kernel_run *run, const kvf_kernel_block *block, uint64_t index)
{
    const kvf_kernel_args *args = &run->launch.args;
    const kvf_codec codec = kvf_codec_for(args->packing.code);
    uint32_t groups = kvf_codec_block_groups(codec.code, block->bytes);
    uint8_t *head = reach(run, "a head", block->head, kvf_head_bytes(codec.code, groups), 16);
    uint8_t *tail = NULL;
    bool found = head != NULL && find_tail(run, *block, head, &tail);
    uint8_t raw[KVF_MAX_CODEC_BLOCK_BYTES];
    if (tail == NULL) {
        return;
    }
    if (!args->packing.unpack) {
        move_unpacked(run, block, raw);
        kvf_pack_block(codec, head, tail, raw, block->bytes);
        if (args->packing.table != 0 &&
            kvf_codec_block_spill(codec.code, block->bytes, head) != 0) {
            mark_tail(run, index);
        }
    } else if (found && kvf_unpack_block(codec, raw, block->bytes, head, tail)) {
        move_unpacked(run, block, raw);
    } else {
        kvf_bad_id bad = {kvf_kernel_id(&args->src, block->position), block->position,
                          KVF_BAD_BLOCK};
        report(run, bad, 1u << block->position % WARP_LANES);
    }
}

static void code_blocks(kernel_run *run)
{
    const kvf_kernel_args *args = &run->launch.args;
    uint64_t start = fake_random();
    for (uint64_t i = 0; i < args->pieces && !fake_is_lost(run->device); i++) {
        uint64_t index = (start + i) % args->pieces;
        kvf_kernel_block block = kvf_kernel_block_at(args, run->launch.bases, index,
                                                     args->packing.code, args->packing.unpack);
        if (block.bytes != 0) {
            code_block(run, &block, index);
        }
    }
}

static void check_ids(const kernel_run *run)
{
    const kvf_kernel_args *args = &run->launch.args;
    for (uint32_t first = 0; first < args->ids_to_check; first += WARP_LANES) {
        uint32_t bits = 0;
        kvf_bad_id found = {0, 0, 0};
        for (uint32_t lane = 0; lane < WARP_LANES && first + lane < args->ids_to_check; lane++) {
            kvf_bad_id bad = kvf_kernel_check_id(args, first + lane);
            found = bits == 0 ? bad : found;
            bits |= (uint32_t)(bad.side != 0) << lane;
        }
        if (bits != 0) {
            report(run, found, bits);
        }
    }
}

static void announce_end(const kernel_run *run)
{
    const kvf_kernel_args *args = &run->launch.args;
    if (run->blocks > 1) {
        const uint32_t *counter = reach(run, "the block counter", args->blocks_done, 4, 4);
        if (counter != NULL && *counter != 0) {
            kvf_fake_violation("a kernel's block counter starts at %u", *counter);
        }
    }
    _Atomic uint32_t *done = reach(run, "the done flag", args->done, 4, 4);
    if (!fake_is_lost(run->device)) {
        atomic_store_explicit(done, 1, memory_order_release);
    }
}

static void run_kernel(int device, void *payload)
{
    kernel_run *run = payload;
    run->device = device;
    fake_linger();
    translate_arguments(run);
    if (!fake_is_lost(device)) {
        (run->launch.args.packing.code != 0 ? code_blocks : move_pieces)(run);
        check_ids(run);
    }
    if (run->launch.args.done != 0) {
        announce_end(run);
    }
}

static bool has_id_width(const kvf_kernel_side *side)
{
    return side->id_bytes == 4 || side->id_bytes == 8;
}

static const char *check_arguments(const kvf_kernel_args *args, uint32_t max_planes)
{
    if (args->planes > max_planes) {
        return "more planes than the entry point holds";
    }
    if (args->pieces + args->ids_to_check != 0 &&
        !(has_id_width(&args->dst) && has_id_width(&args->src))) {
        return "ids are neither 4 nor 8 bytes wide";
    }
    if (args->pieces == 0) {
        return NULL;
    }
    bool copies = args->packing.code == 0;
    if (copies && (args->tile_pieces == 0 || args->tile_pieces > WARP_LANES)) {
        return "a tile must have 1 to 32 pieces";
    }
    if (args->group_planes == 0 || (copies && args->contiguous_pieces == 0) ||
        args->planes % args->group_planes != 0 ||
        args->pieces != args->item_pieces * args->positions * args->planes) {
        return "the piece count does not match its factors";
    }
    return NULL;
}

const char *fake_kernel_launch(fake_stream *stream, const void *parameter, uint32_t max_planes,
                               uint32_t blocks, uint32_t threads)
{
    if (blocks == 0 || threads == 0 || threads > KVF_KERNEL_THREADS || threads % WARP_LANES != 0) {
        return "the kernel needs at least one block, of 1 to 32 whole warps";
    }
    kernel_run run = {.blocks = blocks};
    memcpy(&run.launch, parameter,
           offsetof(kvf_kernel_launch, bases) + max_planes * sizeof(kvf_kernel_bases));
    const char *problem = check_arguments(&run.launch.args, max_planes);
    if (run.launch.args.packing.code != 0 && threads != KVF_KERNEL_THREADS) {
        problem = "a block must have all of its teams";
    }
    if (problem == NULL) {
        fake_raise(FAKE_LARGEST_GRID, blocks);
        fake_raise(FAKE_LARGEST_ENTRY_POINT, max_planes);
        fake_stream_run(stream, run_kernel, &run, sizeof run);
    }
    return problem;
}
