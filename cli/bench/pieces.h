/* Where the pieces of a request lie and what they hold, for both the CPU and the benchmark's
 * kernels. It shares nothing with the library, so that it can judge it. */
#ifndef KVF_CLI_BENCH_PIECES_H
#define KVF_CLI_BENCH_PIECES_H

#include <stdint.h>

#ifdef __CUDACC__
#define SHARED __host__ __device__ inline
#else
#define SHARED static inline
#endif

typedef struct piece_side {
    uint64_t base, plane_stride, item_stride;
    const int64_t *ids;
} piece_side;

/* A piece is one item of one plane. */
typedef struct piece_list {
    piece_side dst, src;
    uint64_t bytes; /* of one piece */
    uint64_t seed;
    uint32_t count, planes;
    uint32_t item_major; /* number the pieces item by item, not plane by plane */
} piece_list;

typedef struct piece {
    uint64_t dst, src;
} piece;

typedef enum check_step { CHECK_FILL, CHECK_POISON, CHECK_VERIFY } check_step;

SHARED uint32_t piece_total(const piece_list *list)
{
    return list->count * list->planes;
}

SHARED piece piece_at(const piece_list *list, uint32_t number)
{
    const uint32_t position = list->item_major ? number / list->planes : number % list->count;
    const uint32_t plane = list->item_major ? number % list->planes : number / list->count;
    const piece found = {
        list->dst.base + plane * list->dst.plane_stride +
            (uint64_t)list->dst.ids[position] * list->dst.item_stride,
        list->src.base + plane * list->src.plane_stride +
            (uint64_t)list->src.ids[position] * list->src.item_stride,
    };
    return found;
}

/* A bijection, so no two words of one source are alike. */
SHARED uint64_t scramble(uint64_t value)
{
    value *= 0x9e3779b97f4a7c15u;
    return value ^ value >> 29;
}

/* The word that starts at source address `from`. Poison differs from it in every bit. */
SHARED uint64_t pattern_word(uint64_t seed, uint64_t from, check_step step)
{
    const uint64_t word = scramble(seed + from);
    return step == CHECK_POISON ? ~word : word;
}

#endif
