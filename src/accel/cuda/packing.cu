// The kernels that pack as they gather and unpack as they scatter.
#include "accel/cuda/thread_group.cuh"

namespace
{

constexpr uint32_t escape_mark = 0x10; // in place of a rank

// Turns counts into ranks, and leaves a buffer of zeros with the table in it.
INLINE void rank_symbols(const ThreadGroup &threads, uint32_t values)
{
    Shared &shared = threads.shared;
    for (uint32_t vector = threads.thread; vector < buffer_vectors; vector += thread_group_size) {
        shared.buffer[vector] = make_uint4(0, 0, 0, 0);
    }
    for (uint32_t symbol = threads.thread; symbol < symbol_count; symbol += thread_group_size) {
        if (shared.counts[symbol] != 0) {
            atomicMax(&shared.top_count, shared.counts[symbol]);
            shared.keys[atomicAdd(&shared.key_count, 1)] =
                shared.counts[symbol] << 8 | (255 - symbol);
        }
    }
    threads.sync();
    const uint32_t key_count = shared.key_count;
    // Random bytes have the most symbols to rank, and stay raw whichever come first.
    const bool stays_raw = KVF_TABLE_RANKS * shared.top_count + KVF_MAX_ESCAPES < values;
    for (uint32_t own = threads.thread; own < key_count; own += thread_group_size) {
        const uint32_t key = shared.keys[own];
        uint32_t rank = stays_raw ? KVF_TABLE_RANKS : 0;
        for (uint32_t other = stays_raw ? key_count : 0; other < key_count; other++) {
            rank += shared.keys[other] > key;
        }
        const uint8_t symbol = uint8_t(~key);
        shared.ranks[symbol] = rank < KVF_TABLE_RANKS ? rank : escape_mark;
        if (rank < KVF_TABLE_RANKS) {
            *threads.bytes(KVF_HEADER_BYTES + rank) = symbol;
        }
    }
    threads.sync();
}

template <uint32_t code>
INLINE void write_record(const ThreadGroup &threads, const Group<code> &group,
                         const uint32_t (&ranks)[quads])
{
    uint32_t *field = threads.words(KVF_RECORDS_AT + threads.thread * kvf_record_bytes(code));
    uint32_t parities = 0;
#pragma unroll
    for (uint32_t quad = 0; quad < quads; quad++) {
        parities |= squeeze(ranks[quad]) << 4 * quad;
    }
    *field++ = parities;
#pragma unroll
    for (uint32_t bit = 0; bit < 8; bit++) {
        if (kvf_plain_bits(code) >> bit & 1) {
            uint32_t word = 0;
#pragma unroll
            for (uint32_t quad = 0; quad < quads; quad++) {
                word |= squeeze(group.split(quad).x >> bit) << 4 * quad;
            }
            *field++ = word;
        }
    }
#pragma unroll
    for (uint32_t quad = 0; quad < quads && kvf_value_bytes(code) == 2; quad++) {
        field[quad] = group.split(quad).y;
    }
}

INLINE uint32_t zeros_of(uint32_t ranks)
{
    return ranks >> 1 & 7 * each_byte;
}

INLINE void write_unary(uint32_t *unary, uint32_t bit, const uint32_t (&ranks)[quads])
{
    uint32_t *word = unary + bit / 32;
    uint32_t pending = 0, count = bit % 32;
#pragma unroll
    for (uint32_t quad = 0; quad < quads; quad++) {
        const uint32_t ends = (zeros_of(ranks[quad]) + (each_byte << 8)) * each_byte;
        const uint32_t codes = 1u << (ends & 31) | 1u << (ends >> 8 & 31) |
                               1u << (ends >> 16 & 31) | 1u << (ends >> 24);
        pending |= codes << count;
        const uint32_t carried = __funnelshift_l(codes, 0, count);
        count += (ends >> 24) + 1;
        if (count >= 32) {
            atomicOr(word++, pending);
            pending = carried;
            count -= 32;
        }
    }
    atomicOr(word, pending);
}

template <uint32_t code>
INLINE void write_escapes(uint8_t *escape, uint32_t first_value, const Group<code> &group,
                          const uint32_t (&ranks)[quads])
{
#pragma unroll
    for (uint32_t quad = 0; quad < quads; quad++) {
        for (uint32_t marks = ranks[quad] & escape_mark * each_byte; marks; marks &= marks - 1) {
            const uint32_t index = (__ffs(marks) - 1) / 8;
            const uint32_t value = first_value + 4 * quad + index;
            *escape++ = uint8_t(value);
            *escape++ = uint8_t(value >> 8);
            *escape++ = uint8_t(group.symbols(quad) >> 8 * index);
        }
    }
}

// True: the block has a tail.
template <uint32_t code>
INLINE bool pack(const ThreadGroup &threads, const kvf_kernel_args &args,
                 const kvf_kernel_block &block)
{
    Shared &shared = threads.shared;
    const uint32_t groups = kvf_codec_block_groups(code, block.bytes);
    const bool active = threads.thread < groups;
    move_unpacked<false>(threads, args.src.shape, block);
    if (const uint32_t byte = block.bytes + threads.thread; byte < groups * kvf_group_bytes(code)) {
        *threads.bytes(16 * swizzle(byte / 16) + byte % 16) = 0;
    }
    shared.counts[threads.thread] = shared.counts[threads.thread + thread_group_size] = 0;
    shared.key_count = shared.top_count = 0;
    threads.sync();

    Group<code> group;
    if (active) {
        group.load(threads);
#pragma unroll
        for (uint32_t i = 0; i < KVF_GROUP_VALUES; i++) {
            atomicAdd(&shared.counts[byte_of(group.symbols(i / 4), i % 4)], 1);
        }
    }
    threads.add(shared.checks, group.checksum(threads.thread));
    threads.sync();
    rank_symbols(threads, groups * KVF_GROUP_VALUES);

    uint32_t ranks[quads] = {};
    uint32_t bits = 0, marks = 0;
    if (active) {
#pragma unroll
        for (uint32_t quad = 0; quad < quads; quad++) {
#pragma unroll
            for (uint32_t i = 0; i < 4; i++) {
                ranks[quad] |= uint32_t(shared.ranks[byte_of(group.symbols(quad), i)]) << 8 * i;
            }
            bits = __dp4a(zeros_of(ranks[quad]), each_byte, bits + 4);
            marks = __dp4a(ranks[quad] & escape_mark * each_byte, each_byte, marks);
        }
    }
    uint32_t total;
    const uint32_t before = threads.scan(bits | marks / escape_mark << 16, total);
    const kvf_block_header header =
        kvf_choose_header(code, groups, total & 0xffff, total >> 16, total_of(shared.checks));
    if (threads.thread == 0) {
        *reinterpret_cast<kvf_block_header *>(shared.buffer) = header;
    }
    if (active && header.code == KVF_CODE_RAW) {
        uint2 *raw =
            reinterpret_cast<uint2 *>(threads.words(kvf_raw_stream_bytes(code, threads.thread)));
#pragma unroll
        for (uint32_t i = 0; i < 2 * group.vectors; i++) {
            raw[i] = make_uint2(group.words[2 * i], group.words[2 * i + 1]);
        }
    } else if (active) {
        const uint32_t unary_at = kvf_unary_at(code, groups);
        write_record(threads, group, ranks);
        write_unary(threads.words(unary_at), before & 0xffff, ranks);
        if (marks != 0) {
            write_escapes(threads.bytes(unary_at + 4 * header.unary_words +
                                        KVF_ESCAPE_BYTES * (before >> 16)),
                          threads.thread * KVF_GROUP_VALUES, group, ranks);
        }
    }
    threads.sync();
    const uint32_t head_bytes = kvf_head_bytes(code, groups);
    const uint32_t spilled =
        kvf_spilled_bytes(code, groups, kvf_stream_bytes(code, groups, header));
    if (spilled != 0) {
        move_packed<true>(threads, kvf_kernel_tail(&args.packing, &block, spilled, false),
                          head_bytes, spilled);
    }
    move_packed<true>(threads, block.head, 0, head_bytes);
    return spilled != 0;
}

// The number of low bits of `word` that hold its first `count` set bits.
INLINE uint32_t bits_holding(uint32_t word, uint32_t count)
{
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t step = 16; step != 0; step /= 2) {
        bits += uint32_t(__popc(word << (32 - bits - step))) < count ? step : 0;
    }
    return bits + 1;
}

// Finds where the codes of each group start. False, in every thread: their number is wrong.
INLINE bool find_starts(const ThreadGroup &threads, const uint32_t *unary, uint32_t words,
                        uint32_t groups)
{
    const uint32_t share = (words + thread_group_size - 1) / thread_group_size;
    const uint32_t first = threads.thread * share, end = min(first + share, words);
    uint32_t own = 0, total;
    for (uint32_t word = first; word < end; word++) {
        own += __popc(unary[word]);
    }
    uint32_t before = threads.scan(own, total);
    if (total != groups * KVF_GROUP_VALUES) {
        return false;
    }
    if (threads.thread == 0) {
        threads.shared.starts[0] = 0;
    }
    for (uint32_t word = first; word < end; word++) {
        const uint32_t missing = KVF_GROUP_VALUES - before % KVF_GROUP_VALUES;
        const uint32_t codes = __popc(unary[word]);
        before += codes;
        if (codes >= missing) {
            threads.shared.starts[before / KVF_GROUP_VALUES] =
                32 * word + bits_holding(unary[word], missing);
        }
    }
    threads.sync();
    return true;
}

// False: a code is too long.
INLINE bool read_symbols(const ThreadGroup &threads, const uint32_t *unary, uint32_t parities,
                         uint32_t (&symbols)[quads])
{
    const uint32_t *table = threads.words(KVF_HEADER_BYTES);
    const uint2 even = {__byte_perm(table[0], table[1], 0x6420),
                        __byte_perm(table[2], table[3], 0x6420)};
    const uint2 odd = {__byte_perm(table[0], table[1], 0x7531),
                       __byte_perm(table[2], table[3], 0x7531)};
    uint32_t bit = threads.shared.starts[threads.thread], all_zeros = 0;
#pragma unroll
    for (uint32_t quad = 0; quad < quads; quad++) {
        uint32_t window = __brev(__funnelshift_r(unary[bit / 32], unary[bit / 32 + 1], bit));
        uint32_t selector = 0, length = 0;
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            const uint32_t zeros = __clz(window);
            window = __funnelshift_l(0, window, zeros + 1);
            selector += zeros << 4 * i;
            length += zeros + 1;
            all_zeros |= zeros;
        }
        bit += min(length, 32u);
        const uint32_t is_odd = spread(parities >> 4 * quad) * 0xff;
        symbols[quad] = (__byte_perm(even.x, even.y, selector) & ~is_odd) |
                        (__byte_perm(odd.x, odd.y, selector) & is_odd);
    }
    return all_zeros < KVF_TABLE_RANKS / 2;
}

// False: an escape names no value of the block.
INLINE bool apply_escapes(const ThreadGroup &threads, const uint8_t *escape, uint32_t count,
                          uint32_t groups, uint32_t (&symbols)[quads])
{
    bool valid = true;
    for (uint32_t i = 0; i < count; i++, escape += KVF_ESCAPE_BYTES) {
        const uint32_t value = escape[0] | escape[1] << 8;
        valid &= value < groups * KVF_GROUP_VALUES;
        if (value / KVF_GROUP_VALUES == threads.thread) {
#pragma unroll
            for (uint32_t quad = 0; quad < quads; quad++) {
                const uint32_t mask = value / 4 % quads == quad ? 0xffu << value % 4 * 8 : 0;
                symbols[quad] = (symbols[quad] & ~mask) | (escape[2] * each_byte & mask);
            }
        }
    }
    return valid;
}

template <uint32_t code>
INLINE bool read_group(const ThreadGroup &threads, kvf_block_header header, uint32_t groups,
                       Group<code> &group)
{
    const uint32_t unary_at = kvf_unary_at(code, groups);
    const uint32_t *field = threads.words(KVF_RECORDS_AT + threads.thread * kvf_record_bytes(code));
    uint32_t tops[quads];
    bool valid = read_symbols(threads, threads.words(unary_at), *field++, tops);
    valid &= apply_escapes(threads, threads.bytes(unary_at + 4 * header.unary_words),
                           header.escapes, groups, tops);
#pragma unroll
    for (uint32_t bit = 0; bit < 8; bit++) {
        if (kvf_plain_bits(code) >> bit & 1) {
            const uint32_t word = *field++;
#pragma unroll
            for (uint32_t quad = 0; quad < quads; quad++) {
                tops[quad] |= spread(word >> 4 * quad) << bit;
            }
        }
    }
#pragma unroll
    for (uint32_t quad = 0; quad < quads; quad++) {
        group.join(quad, tops[quad], kvf_value_bytes(code) == 2 ? field[quad] : 0);
    }
    return valid;
}

// False, in every thread: the block is damaged, and nothing was written.
template <uint32_t code>
INLINE bool unpack(const ThreadGroup &threads, const kvf_kernel_args &args,
                   const kvf_kernel_block &block)
{
    Shared &shared = threads.shared;
    const uint32_t groups = kvf_codec_block_groups(code, block.bytes);
    const uint32_t head_bytes = kvf_head_bytes(code, groups);
    const bool active = threads.thread < groups;
    move_packed<false>(threads, block.head, 0, head_bytes);
    threads.sync();
    const kvf_block_header header = *reinterpret_cast<kvf_block_header *>(shared.buffer);
    const uint32_t stream_bytes = kvf_stream_bytes(code, groups, header);
    if (stream_bytes == 0) {
        return false;
    }
    bool valid = true;
    if (stream_bytes > head_bytes) {
        const uint32_t spilled = kvf_spilled_bytes(code, groups, stream_bytes);
        const uint64_t tail = kvf_kernel_tail(&args.packing, &block, spilled, true);
        // Each thread reads the entry for itself, so none may leave the thread group on its word
        // alone.
        valid = tail != 0;
        move_packed<false>(threads, tail, head_bytes, valid ? spilled : 0);
        threads.sync();
    }

    Group<code> group;
    if (header.code != KVF_CODE_RAW) {
        if (!find_starts(threads, threads.words(kvf_unary_at(code, groups)), header.unary_words,
                         groups)) {
            return false;
        }
        valid &= !active || read_group(threads, header, groups, group);
    } else if (active) {
        const uint2 *raw =
            reinterpret_cast<uint2 *>(threads.words(kvf_raw_stream_bytes(code, threads.thread)));
#pragma unroll
        for (uint32_t i = 0; i < 2 * group.vectors; i++) {
            group.words[2 * i] = raw[i].x;
            group.words[2 * i + 1] = raw[i].y;
        }
    }
    threads.add(shared.checks, group.checksum(threads.thread));
    threads.add(shared.damaged, !valid);
    threads.sync();
    if (total_of(shared.damaged) != 0 || total_of(shared.checks) != header.check) {
        return false;
    }
    group.store(threads);
    threads.sync();
    move_unpacked<true>(threads, args.dst.shape, block);
    return true;
}

template <uint32_t code, bool unpacking, typename Launch>
INLINE void code_blocks(const ThreadGroup &threads, const Launch &launch)
{
    const kvf_kernel_args &args = launch.args;
    for (uint64_t index = blockIdx.x * KVF_KERNEL_THREAD_GROUPS + threadIdx.x / thread_group_size;
         index < args.pieces; index += gridDim.x * KVF_KERNEL_THREAD_GROUPS) {
        const kvf_kernel_block block =
            kvf_kernel_block_at(&args, launch.bases, index, code, unpacking);
        if (block.bytes == 0) {
            continue;
        }
        if (!unpacking) {
            if (pack<code>(threads, args, block) && args.packing.table != 0 &&
                threads.thread == 0) {
                *reinterpret_cast<uint32_t *>(kvf_kernel_tail_entry(&args, index)) = KVF_TAIL_MARK;
            }
        } else if (!unpack<code>(threads, args, block) && threads.thread == 0) {
            const kvf_bad_id bad = {kvf_kernel_id(&args.src, block.position), block.position,
                                    KVF_BAD_BLOCK};
            report(args, bad, 1u << block.position % warp_lanes);
        }
        threads.sync();
    }
}

template <bool unpacking, typename Launch> INLINE void run(const Launch &launch)
{
    __shared__ Shared shared[KVF_KERNEL_THREAD_GROUPS];
    const uint32_t index = threadIdx.x / thread_group_size;
    const ThreadGroup threads = {shared[index], threadIdx.x % thread_group_size, 1 + index};
    if (launch.args.packing.code == KVF_CODE_BF16) {
        code_blocks<KVF_CODE_BF16, unpacking>(threads, launch);
    } else if (launch.args.packing.code == KVF_CODE_FP16) {
        code_blocks<KVF_CODE_FP16, unpacking>(threads, launch);
    } else {
        code_blocks<KVF_CODE_FP8, unpacking>(threads, launch);
    }
    check_ids(launch.args, threadIdx.x % warp_lanes);
    if (launch.args.done != 0) {
        announce_end(launch.args);
    }
}

} // namespace

extern "C" __global__ void __launch_bounds__(KVF_KERNEL_THREADS, 2)
    kvf_pack(const __grid_constant__ kvf_kernel_launch launch)
{
    run<false>(launch);
}

extern "C" __global__ void __launch_bounds__(KVF_KERNEL_THREADS, 2) kvf_unpack_usual(
    const __grid_constant__ kvf_kernel_launch_prefix<KVF_KERNEL_USUAL_PLANES> launch)
{
    run<true>(launch);
}

extern "C" __global__ void __launch_bounds__(KVF_KERNEL_THREADS, 2)
    kvf_unpack_many(const __grid_constant__ kvf_kernel_launch launch)
{
    run<true>(launch);
}
