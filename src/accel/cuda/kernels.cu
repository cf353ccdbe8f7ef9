// The copy kernel. Each lane of a warp works out where one piece lies; then the whole warp moves
// that tile of pieces as one range of words, many loads in flight before the first store.
#include "accel/cuda/reports.cuh"

namespace
{

constexpr uint32_t line_bytes = 128;
constexpr uint32_t loads_in_flight = 8;

// A tile laid out as rows of `pitch` bytes, one a piece, so that the words of a warp fall on whole
// cache lines of the host side: a line that is split costs two transactions on the link.
struct Tile {
    uint64_t dst, src;   // of this lane's row
    uint32_t first, end; // this lane's piece within its row
    uint32_t pitch;
    uint32_t lead; // bytes from the start of a line to the first row
    uint32_t bytes;
};

__device__ __forceinline__ Tile lay_out(const kvf_kernel_piece &piece, uint32_t pieces,
                                        bool align_to_dst, uint32_t lane)
{
    const uint64_t address = align_to_dst ? piece.dst : piece.src;
    const uint64_t start = __shfl_sync(all_lanes, address, 0);
    const uint32_t longest = __reduce_max_sync(all_lanes, piece.bytes);
    const bool contiguous =
        __all_sync(all_lanes, piece.bytes == 0 || address == start + lane * longest);

    Tile tile;
    tile.first = contiguous ? 0 : uint32_t(address) % line_bytes;
    tile.end = tile.first + piece.bytes;
    tile.dst = piece.dst - tile.first;
    tile.src = piece.src - tile.first;
    const uint32_t widest = __reduce_max_sync(all_lanes, tile.end);
    const uint32_t unit = widest <= line_bytes / 2 ? 16 : line_bytes;
    tile.pitch = contiguous ? longest : (widest + unit - 1) & ~(unit - 1);
    tile.lead = contiguous ? uint32_t(start) % line_bytes : 0;
    tile.bytes = pieces * tile.pitch;
    return tile;
}

template <typename Word> __device__ __forceinline__ void move(const Tile &tile, uint32_t lane)
{
    constexpr uint32_t step = warp_lanes * sizeof(Word);
    // Exact for offset * pitch < 2^31, which the tile sizes keep to.
    const uint32_t reciprocal = 0x80000000u / tile.pitch + 1;
    const uint32_t bounds = tile.first | tile.end << 8;

    for (uint32_t batch = 0; batch < tile.bytes + tile.lead; batch += loads_in_flight * step) {
        const uint32_t start = batch + lane * uint32_t(sizeof(Word)) - tile.lead;
        Word words[loads_in_flight];
        uint32_t loaded = 0;
#pragma unroll
        for (uint32_t i = 0; i < loads_in_flight; i++) {
            const uint32_t offset = start + i * step;
            const uint32_t row = __umulhi(2 * offset, reciprocal);
            const uint32_t column = offset - row * tile.pitch;
            const uint32_t range = __shfl_sync(all_lanes, bounds, row);
            const uint64_t src = __shfl_sync(all_lanes, tile.src, row);
            if (offset < tile.bytes && column >= (range & 0xff) && column < range >> 8) {
                words[i] = __ldcs(reinterpret_cast<const Word *>(src + column));
                loaded |= 1u << i;
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < loads_in_flight; i++) {
            const uint32_t offset = start + i * step;
            const uint32_t row = __umulhi(2 * offset, reciprocal);
            const uint64_t dst = __shfl_sync(all_lanes, tile.dst, row);
            if (loaded >> i & 1) {
                __stcs(reinterpret_cast<Word *>(dst + (offset - row * tile.pitch)), words[i]);
            }
        }
    }
}

__device__ __forceinline__ void move_tile(const kvf_kernel_args &args,
                                          const kvf_kernel_bases *bases, uint64_t first_piece,
                                          uint32_t lane)
{
    kvf_kernel_piece piece = {0, 0, 0};
    if (lane < args.tile_pieces && first_piece + lane < args.pieces) {
        piece = kvf_kernel_piece_at(&args, bases, first_piece + lane);
    }
    const uint32_t pieces = warp_lanes - __clz(__ballot_sync(all_lanes, piece.bytes != 0));
    if (pieces == 0) {
        return;
    }
    const Tile tile = lay_out(piece, pieces, args.align_to_dst, lane);
    // Bases may come from a table, so only here is the widest word known.
    const uint32_t low_bits = __reduce_or_sync(
        all_lanes, uint32_t(piece.dst) | uint32_t(piece.src) | piece.bytes | tile.lead);
    if (low_bits % 16 == 0) {
        move<uint4>(tile, lane);
    } else if (low_bits % 8 == 0) {
        move<uint2>(tile, lane);
    } else if (low_bits % 4 == 0) {
        move<uint32_t>(tile, lane);
    } else if (low_bits % 2 == 0) {
        move<uint16_t>(tile, lane);
    } else {
        move<uint8_t>(tile, lane);
    }
}

__device__ __forceinline__ void copy(const kvf_kernel_args &args, const kvf_kernel_bases *bases)
{
    const uint32_t lane = threadIdx.x % warp_lanes;
    const uint32_t warps = gridDim.x * blockDim.x / warp_lanes;
    uint64_t tile = (blockIdx.x * blockDim.x + threadIdx.x) / warp_lanes;
    while (tile * args.tile_pieces < args.pieces) {
        uint32_t drawn = 0;
        if (args.tiles_drawn != 0 && lane == 0) {
            drawn = atomicInc(reinterpret_cast<uint32_t *>(args.tiles_drawn), args.tiles - 1);
        }
        move_tile(args, bases, tile * args.tile_pieces, lane);
        tile = warps + (args.tiles_drawn != 0 ? __shfl_sync(all_lanes, drawn, 0) : tile);
    }
    check_ids(args, lane);
    if (args.done != 0) {
        announce_end(args);
    }
}

} // namespace

extern "C" __global__ void __launch_bounds__(KVF_KERNEL_THREADS)
    kvf_copy_few(const __grid_constant__ kvf_kernel_launch_prefix<KVF_KERNEL_FEW_PLANES> launch)
{
    copy(launch.args, launch.bases);
}

extern "C" __global__ void __launch_bounds__(KVF_KERNEL_THREADS)
    kvf_copy_usual(const __grid_constant__ kvf_kernel_launch_prefix<KVF_KERNEL_USUAL_PLANES> launch)
{
    copy(launch.args, launch.bases);
}

extern "C" __global__ void __launch_bounds__(KVF_KERNEL_THREADS)
    kvf_copy_many(const __grid_constant__ kvf_kernel_launch launch)
{
    copy(launch.args, launch.bases);
}
