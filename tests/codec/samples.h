/* Seeded values of the kinds that take a codec down each of its paths. */
#ifndef KVF_TESTS_CODEC_SAMPLES_H
#define KVF_TESTS_CODEC_SAMPLES_H

#include <stddef.h>
#include <stdint.h>

typedef enum sample_kind {
    SAMPLE_NARROW,   /* fits the heads, as KV does */
    SAMPLE_CONSTANT, /* one byte, often zero */
    SAMPLE_FLAT,     /* up to 24 exponents, evenly: long codes and tails */
    SAMPLE_OUTLIERS, /* narrow, with any exponent now and then: escapes */
    SAMPLE_RANDOM,
    SAMPLE_KINDS
} sample_kind;

void fill_sample(uint8_t *bytes, size_t count, uint32_t code, sample_kind kind, uint64_t seed);

#endif
