// The baseline kernels, and the one that fills and verifies device memory.
#include "pieces.h"

namespace
{

constexpr uint32_t warp_lanes = 32;
constexpr uint32_t loads_in_flight = 4;

template <typename Word>
__device__ __forceinline__ void move(piece p, uint64_t bytes, uint32_t thread, uint32_t threads)
{
    Word *dst = reinterpret_cast<Word *>(p.dst);
    const Word *src = reinterpret_cast<const Word *>(p.src);
    const uint64_t words = bytes / sizeof(Word);
    for (uint64_t first = thread; first < words; first += loads_in_flight * threads) {
        Word held[loads_in_flight];
#pragma unroll
        for (uint32_t i = 0; i < loads_in_flight; i++) {
            if (first + i * threads < words) {
                held[i] = __ldcs(src + first + i * threads);
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < loads_in_flight; i++) {
            if (first + i * threads < words) {
                __stcs(dst + first + i * threads, held[i]);
            }
        }
    }
}

__device__ __forceinline__ void move_piece(const piece_list &list, uint32_t number, uint32_t thread,
                                           uint32_t threads)
{
    const piece p = piece_at(&list, number);
    const uint64_t low_bits = p.dst | p.src | list.bytes;
    if (low_bits % 16 == 0) {
        move<uint4>(p, list.bytes, thread, threads);
    } else if (low_bits % 8 == 0) {
        move<uint2>(p, list.bytes, thread, threads);
    } else if (low_bits % 4 == 0) {
        move<uint32_t>(p, list.bytes, thread, threads);
    } else {
        move<uint8_t>(p, list.bytes, thread, threads);
    }
}

// Returns whether the bytes at `at` were, or now are, the first `bytes` of `word`.
__device__ bool check_word(uint64_t at, uint64_t word, uint64_t bytes, bool write)
{
    if (bytes >= 8 && at % 8 == 0) {
        uint64_t *whole = reinterpret_cast<uint64_t *>(at);
        if (write) {
            *whole = word;
        }
        return *whole == word;
    }
    bool same = true;
    for (uint32_t i = 0; i < 8 && i < bytes; i++, word >>= 8) {
        uint8_t *byte = reinterpret_cast<uint8_t *>(at + i);
        if (write) {
            *byte = uint8_t(word);
        }
        same &= *byte == uint8_t(word);
    }
    return same;
}

} // namespace

extern "C" __global__ void __launch_bounds__(1024) bench_warp_per_item(const piece_list list)
{
    const uint32_t warps = gridDim.x * blockDim.x / warp_lanes;
    for (uint32_t number = (blockIdx.x * blockDim.x + threadIdx.x) / warp_lanes;
         number < piece_total(&list); number += warps) {
        move_piece(list, number, threadIdx.x % warp_lanes, warp_lanes);
    }
}

extern "C" __global__ void __launch_bounds__(1024) bench_block_per_piece(const piece_list list)
{
    move_piece(list, blockIdx.x, threadIdx.x, blockDim.x);
}

extern "C" __global__ void bench_empty()
{
}

// Lowers *first_wrong to the number of each piece that does not hold its pattern.
extern "C" __global__ void bench_check(const piece_list list, check_step step,
                                       uint32_t *first_wrong)
{
    const uint64_t piece_words = (list.bytes + 7) / 8;
    const uint64_t words = piece_words * piece_total(&list);
    for (uint64_t word = blockIdx.x * blockDim.x + threadIdx.x; word < words;
         word += gridDim.x * blockDim.x) {
        const uint32_t number = uint32_t(word / piece_words);
        const uint64_t offset = (word - number * piece_words) * 8;
        const piece p = piece_at(&list, number);
        if (!check_word((step == CHECK_FILL ? p.src : p.dst) + offset,
                        pattern_word(list.seed, p.src + offset, step), list.bytes - offset,
                        step != CHECK_VERIFY)) {
            atomicMin(first_wrong, number);
        }
    }
}
