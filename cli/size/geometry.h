/* The parts of a model's cache, from its config.json or from a preset. */
#ifndef KVF_CLI_SIZE_GEOMETRY_H
#define KVF_CLI_SIZE_GEOMETRY_H

#include "flags.h"
#include "kvferry_store.h"
#include "models.h"
#include "size/model_types.h"

/* The first stands for the model's own. */
typedef enum value_type { OWN_TYPE, BF16, FP16, FP8, FP32, OPAQUE } value_type;

/* Layers that keep the same thing. */
typedef struct cache_part {
    const char *name;
    uint64_t layers, planes_per_layer;
    uint64_t plane_bytes; /* of a token, or of a whole state */
    value_type type;
    uint64_t window; /* in tokens; 0: none */
    bool is_state;
} cache_part;

typedef struct geometry {
    const char *name;
    uint64_t block_tokens; /* an engine's usual; 0: there is none */
    cache_part parts[5];
    unsigned part_count;
    bool is_preset;
} geometry;

/* What a command line says of a model. */
typedef struct model_options {
    path_value path; /* a config.json, its folder, or a preset; with none, the first preset */
    unsigned kv_type;
    unsigned type; /* UINT_MAX: the config's own model_type */
    model given;   /* dimensions that replace a preset's */
} model_options;

#define NO_MODEL_OPTIONS ((model_options){.kv_type = OWN_TYPE, .type = UINT_MAX})

/* The choices of --kv-type and their aliases, and those of --model-type. */
const char *value_type_name(unsigned type);
bool is_value_type(kvf_text typed, unsigned type);
const char *model_type_name(unsigned index);

/* Rows for a table of flags. */
/* clang-format off */
#define TYPE_FLAGS(options) \
    {"--kv-type", "the type of the cache (the model's)", .one_of = &(options).kv_type, \
     .choices = value_type_name, .is_alias = is_value_type}, \
    {"--model-type", "read the config as one of this type", .one_of = &(options).type, \
     .choices = model_type_name}
/* clang-format on */

/* Says what is wrong, and returns an exit status. */
int geometry_read(geometry *g, const model_options *options);

const char *part_type_name(const cache_part *part);
kvf_packing part_packing(const cache_part *part);

/* A part's block of `tokens`, as a group of a store. Free its planes afterwards. */
kvf_group_desc part_group(const cache_part *part, uint64_t tokens);

enum { RAW, PACKED, ENCODINGS };

/* As a store would lay that block out. A part that packing would enlarge stays raw. */
kvf_status measure_part(const cache_part *part, uint64_t tokens, uint64_t bytes[ENCODINGS]);

#endif
