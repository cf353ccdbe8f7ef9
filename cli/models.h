/* The geometry of a model's KV cache, as a preset or from flags. */
#ifndef KVF_CLI_MODELS_H
#define KVF_CLI_MODELS_H

#include "core/text.h"

typedef struct model {
    const char *name;
    uint64_t layers, planes_per_layer, heads, head_size, element_size;
    uint64_t page_tokens; /* its usual page */
} model;

enum { MAX_MODELS = 16 };

/* The choices of --model, and their aliases. */
const char *preset_name(unsigned preset);
bool is_preset(kvf_text typed, unsigned preset);

/* Each dimension of `given` that is not 0 replaces the model's or the preset's. */
model model_with(model m, const model *given);
model preset_with(unsigned preset, const model *given);

/* One token in one plane. */
static inline uint64_t model_row_bytes(const model *m)
{
    return m->heads * m->head_size * m->element_size;
}

/* Rows for a table of flags. */
/* clang-format off */
#define MODEL_FLAGS(given) \
    {"--layers", "layers of a model of your own", .number = &(given).layers, .least = 1, \
     .most = 4096}, \
    {"--heads", "its KV heads on one rank", .number = &(given).heads, \
     .least = 1, .most = 1024}, \
    {"--head-size", "elements in a head", .number = &(given).head_size, .least = 1, \
     .most = 65536}, \
    {"--element-size", "bytes in an element", .number = &(given).element_size, .least = 1, \
     .most = 16}, \
    {"--planes-per-layer", "2 for K and V, 1 for a latent cache", \
     .number = &(given).planes_per_layer, .least = 1, .most = 4}
/* clang-format on */

#endif
