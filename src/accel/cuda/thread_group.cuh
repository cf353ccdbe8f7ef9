// Each 128 threads take one codec block. Each thread holds one group in registers, so one
// buffer in shared memory serves the packed and the unpacked form in turn.
#ifndef KVF_ACCEL_CUDA_THREAD_GROUP_CUH
#define KVF_ACCEL_CUDA_THREAD_GROUP_CUH

#include "accel/cuda/reports.cuh"
#include "accel/kernel_blocks.h"

#define INLINE __device__ __forceinline__

constexpr uint32_t thread_group_size = KVF_BLOCK_GROUPS;
constexpr uint32_t thread_group_warps = thread_group_size / warp_lanes;
constexpr uint32_t quads = KVF_GROUP_VALUES / 4; // words that hold a byte of each value of a group
constexpr uint32_t each_byte = 0x01010101u;
constexpr uint32_t symbol_count = 256;
// Damaged unary codes can lead a thread this far past the end of a stream.
constexpr uint32_t overrun_bytes = 48;
constexpr uint32_t buffer_vectors = (KVF_MAX_SLOT_BYTES + overrun_bytes) / 16;

struct Shared {
    uint4 buffer[buffer_vectors];
    union {
        uint32_t counts[symbol_count];          // packing
        uint32_t starts[thread_group_size + 1]; // unpacking: the first unary bit of each group
    };
    uint32_t keys[symbol_count]; // of the symbols that occur; a greater key has a lower rank
    uint32_t key_count, top_count;
    uint8_t ranks[symbol_count];
    uint32_t scanned[thread_group_warps], checks[thread_group_warps], damaged[thread_group_warps];
};

struct ThreadGroup {
    Shared &shared;
    uint32_t thread, barrier;

    INLINE void sync() const
    {
        __barrier_sync_count(barrier, thread_group_size);
    }
    INLINE uint32_t *words(uint32_t byte) const
    {
        return reinterpret_cast<uint32_t *>(shared.buffer) + byte / 4;
    }
    INLINE uint8_t *bytes(uint32_t byte) const
    {
        return reinterpret_cast<uint8_t *>(shared.buffer) + byte;
    }
    // The sum over earlier threads. It includes a sync.
    INLINE uint32_t scan(uint32_t own, uint32_t &total) const
    {
        uint32_t sum = own;
#pragma unroll
        for (uint32_t step = 1; step < warp_lanes; step *= 2) {
            const uint32_t earlier = __shfl_up_sync(all_lanes, sum, step);
            sum += thread % warp_lanes >= step ? earlier : 0;
        }
        if (thread % warp_lanes == warp_lanes - 1) {
            shared.scanned[thread / warp_lanes] = sum;
        }
        sync();
        total = 0;
#pragma unroll
        for (uint32_t warp = 0; warp < thread_group_warps; warp++) {
            sum += warp < thread / warp_lanes ? shared.scanned[warp] : 0;
            total += shared.scanned[warp];
        }
        return sum - own;
    }
    // After the next sync, total_of(sums) has what every thread added.
    INLINE void add(uint32_t (&sums)[thread_group_warps], uint32_t own) const
    {
        const uint32_t sum = __reduce_add_sync(all_lanes, own);
        if (thread % warp_lanes == 0) {
            sums[thread / warp_lanes] = sum;
        }
    }
};

INLINE uint32_t total_of(const uint32_t (&sums)[thread_group_warps])
{
    return sums[0] + sums[1] + sums[2] + sums[3];
}

// Where an unpacked vector lies in the buffer, so that the groups of a warp spread over the banks.
INLINE uint32_t swizzle(uint32_t vector)
{
    return vector ^ (vector >> 3 & 3);
}

// Bit 0 of four bytes as a nibble, and the reverse.
INLINE uint32_t squeeze(uint32_t bytes)
{
    return (bytes & each_byte) * 0x10204080u >> 28;
}

INLINE uint32_t spread(uint32_t bits)
{
    return (bits & 15) * 0x00204081u & each_byte;
}

INLINE uint32_t byte_of(uint32_t word, uint32_t index)
{
    return __byte_perm(word, 0, 0x4440 + index);
}

// A group of values as they are in memory.
template <uint32_t code> struct Group {
    static constexpr uint32_t vectors = code == KVF_CODE_FP8 ? 2 : 4;
    uint32_t words[4 * vectors] = {};

    INLINE void load(const ThreadGroup &threads)
    {
#pragma unroll
        for (uint32_t i = 0; i < vectors; i++) {
            const uint4 vector = threads.shared.buffer[swizzle(threads.thread * vectors + i)];
            memcpy(words + 4 * i, &vector, sizeof vector);
        }
    }
    INLINE void store(const ThreadGroup &threads) const
    {
#pragma unroll
        for (uint32_t i = 0; i < vectors; i++) {
            threads.shared.buffer[swizzle(threads.thread * vectors + i)] =
                make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
        }
    }
    INLINE uint32_t checksum(uint32_t group) const
    {
        uint32_t sum = 0;
#pragma unroll
        for (uint32_t i = 0; i < 4 * vectors; i++) {
            sum += kvf_check_term(words[i], group * 4 * vectors + i);
        }
        return sum;
    }
    // The top and the low bytes of four values.
    INLINE uint2 split(uint32_t quad) const
    {
        if constexpr (code == KVF_CODE_FP8) {
            return make_uint2(words[quad], 0);
        } else {
            const uint32_t high = __byte_perm(words[2 * quad], words[2 * quad + 1], 0x7531);
            const uint32_t low = __byte_perm(words[2 * quad], words[2 * quad + 1], 0x6420);
            return code == KVF_CODE_FP16
                       ? make_uint2(high, low)
                       : make_uint2((high << 1 & ~each_byte) | (low >> 7 & each_byte),
                                    (low << 1 & ~each_byte) | (high >> 7 & each_byte));
        }
    }
    INLINE void join(uint32_t quad, uint32_t tops, uint32_t lows)
    {
        if constexpr (code == KVF_CODE_FP8) {
            words[quad] = tops;
        } else {
            constexpr uint32_t signs = each_byte << 7;
            const bool rotated = code == KVF_CODE_BF16;
            const uint32_t high = rotated ? (tops >> 1 & ~signs) | (lows << 7 & signs) : tops;
            const uint32_t low = rotated ? (lows >> 1 & ~signs) | (tops << 7 & signs) : lows;
            words[2 * quad] = __byte_perm(low, high, 0x5140);
            words[2 * quad + 1] = __byte_perm(low, high, 0x7362);
        }
    }
    INLINE uint32_t symbols(uint32_t quad) const
    {
        return split(quad).x & ~(kvf_plain_bits(code) * each_byte);
    }
};

// Moves a block's unpacked bytes between the buffer and an item of any shape and alignment.
template <bool scatter>
INLINE void move_unpacked(const ThreadGroup &threads, const kvf_shape &shape,
                          const kvf_kernel_block &block)
{
    const auto address = [&](uint32_t byte) {
        return block.item + kvf_byte_offset(&shape, block.first_byte + byte);
    };
    if ((block.item | block.bytes | shape.segment_bytes | shape.segment_stride) % 16 != 0) {
        for (uint32_t byte = threads.thread; byte < block.bytes; byte += thread_group_size) {
            uint8_t &buffered = *threads.bytes(16 * swizzle(byte / 16) + byte % 16);
            uint8_t &global = *reinterpret_cast<uint8_t *>(address(byte));
            (scatter ? global : buffered) = scatter ? buffered : global;
        }
        return;
    }
    constexpr uint32_t rounds = KVF_MAX_CODEC_BLOCK_BYTES / 16 / thread_group_size;
    uint4 held[rounds];
#pragma unroll
    for (uint32_t i = 0; i < rounds; i++) {
        const uint32_t vector = threads.thread + i * thread_group_size;
        if (vector < block.bytes / 16) {
            uint4 *global = reinterpret_cast<uint4 *>(address(16 * vector));
            if (scatter) {
                __stcs(global, threads.shared.buffer[swizzle(vector)]);
            } else {
                held[i] = __ldcs(global);
            }
        }
    }
#pragma unroll
    for (uint32_t i = 0; i < rounds && !scatter; i++) {
        const uint32_t vector = threads.thread + i * thread_group_size;
        if (vector < block.bytes / 16) {
            threads.shared.buffer[swizzle(vector)] = held[i];
        }
    }
}

// Moves a head or a tail between the buffer, from byte `at`, and memory. Warps follow its lines.
template <bool store>
INLINE void move_packed(const ThreadGroup &threads, uint64_t address, uint32_t at, uint32_t bytes)
{
    constexpr uint32_t rounds = 4; // no head is longer than that, less a line
    uint4 *buffered = threads.shared.buffer + at / 16, *global = reinterpret_cast<uint4 *>(address);
    const uint32_t first = threads.thread - uint32_t(address) % 128 / 16;
    uint4 held[rounds];
#pragma unroll
    for (uint32_t i = 0; i < rounds; i++) {
        const uint32_t vector = first + i * thread_group_size;
        if (vector < bytes / 16) {
            if (store) {
                __stcs(global + vector, buffered[vector]);
            } else {
                held[i] = __ldcs(global + vector);
            }
        }
    }
#pragma unroll
    for (uint32_t i = 0; i < rounds && !store; i++) {
        const uint32_t vector = first + i * thread_group_size;
        if (vector < bytes / 16) {
            buffered[vector] = held[i];
        }
    }
}

#endif
