#include "codec/samples.h"

#include "codec/format.h"

static uint32_t next(uint64_t *state)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 32);
}

void fill_sample(uint8_t *bytes, size_t count, uint32_t code, sample_kind kind, uint64_t seed)
{
    const uint32_t shift = code == KVF_CODE_BF16 ? 7 : code == KVF_CODE_FP16 ? 10 : 3;
    const uint32_t width = kvf_value_bytes(code);
    const uint32_t field = (1u << (8 * width - 1)) - (1u << shift);
    const uint32_t base = next(&seed);
    const uint32_t variety = 1 + next(&seed) % 24;
    for (size_t at = 0; at < count; at += width) {
        uint32_t exponent = base + (uint32_t)__builtin_ctz(next(&seed) | 1u << 20);
        if (kind == SAMPLE_FLAT) {
            exponent = base + next(&seed) % variety;
        } else if (kind == SAMPLE_RANDOM ||
                   (kind == SAMPLE_OUTLIERS && next(&seed) % (4 * variety) == 0)) {
            exponent = next(&seed);
        }
        uint32_t value = (next(&seed) & ~field) | (exponent << shift & field);
        if (kind == SAMPLE_CONSTANT) {
            value = variety % 2 * (base & 0xff) * 0x101;
        }
        for (size_t i = 0; i < width && at + i < count; i++) {
            bytes[at + i] = (uint8_t)(value >> 8 * i);
        }
    }
}
